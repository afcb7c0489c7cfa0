"""Draws the outcome's parameters and the stretches, from the normal law about one Newton step.

The hidden values move with their stretches, which mixes far faster than moving either given the other.
"""

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.imputation.model import Problem, further_names, rows_log_likelihood
from censjax.core.inference.resampling import bootstrap_weights
from censjax.core.likelihood.families import Family

# The parts of a step that are tried. The whole one is best unless the chain is far from the peak.
_SHARES = np.array([1.0, 0.3, 0.05, 0.0])
# A draw is refused if the posterior falls by this much more than twice what its normal law expects, as it can where a
# rare category separates the outcome.
_SURPRISE = 10.0


def next_params(family: Family, problem: Problem, values: Array, params: Array, key: Array) -> Array:
    index, linear = _linearised(family, problem, values, params)
    width, names, weights = linear.shape[1], further_names(family), problem.weights

    def total(further: Array, index: Array, weights: Array = weights) -> Array:
        return weights @ rows_log_likelihood(family, dict(zip(names, further, strict=True)), problem.outcome, index)

    def slopes(shift: Array, weights: Array = weights) -> tuple[Array, Array]:
        """In the further parameters and in each row's index, after a shift of the former and of every index."""
        return jax.grad(total, (0, 1))(params[width:] + shift[:-1], index + shift[-1], weights)

    def posterior(move: Array) -> Array:
        moved = params + move
        value = total(moved[width:], index + linear @ move[:width]) - jnp.sum((moved / problem.doubt) ** 2) / 2
        return jnp.nan_to_num(value, nan=-jnp.inf, posinf=-jnp.inf)

    still = jnp.zeros(len(names) + 1)
    (own, by_row), (own_bend, row_bend) = slopes(still), jax.jacfwd(slopes)(still)
    crossed = linear.T @ row_bend[:, :-1]
    hessian = jnp.block([[(linear.T * row_bend[:, -1]) @ linear, crossed], [crossed.T, own_bend[:, :-1]]])
    curvature, axes = jnp.linalg.eigh(jnp.diag(problem.doubt**-2) - hessian)
    curvature, (key, other) = jnp.maximum(jnp.abs(curvature), problem.doubt.max() ** -2), jax.random.split(key)

    def solved(pull: Array) -> Array:
        return axes @ (pull @ axes / curvature)

    steps = _SHARES[:, None] * solved(jnp.append(by_row @ linear, own) - params / problem.doubt**2)
    heights, normal = jax.vmap(posterior)(steps), jax.random.normal(key, params.shape)
    step, noise = steps[jnp.argmax(heights)], axes @ (normal / jnp.sqrt(curvature))
    if problem.clusters is not None:
        own, by_row = slopes(still, weights * (bootstrap_weights(other, len(index), problem.clusters) - 1))
        noise = solved(jnp.append(by_row @ linear, own) + normal / problem.doubt)
    plausible = heights.max() - posterior(step + noise) < curvature @ (noise @ axes) ** 2 + _SURPRISE
    return params + step + jnp.where(plausible, noise, 0.0)


def _linearised(family: Family, problem: Problem, values: Array, params: Array) -> tuple[Array, Array]:
    """The index (n,), and its slopes (n, m) in the outcome's parameters and in the log stretches."""
    (coefficients, stretches, _), (design, pullback) = problem.parts(family, params), jax.vjp(problem.design, values)
    columns = [design @ problem.whitener]
    if (gaps := problem.continuous) is not None and len(stretches):
        place = gaps.rows, gaps.variables[:, None]
        moves = pullback(jnp.broadcast_to(coefficients, design.shape))[0][place] * (values[place] - gaps.limits)
        columns.append(jnp.zeros((len(design), len(stretches))).at[gaps.rows, gaps.tails].set(moves, mode="drop"))
    return design @ coefficients, jnp.concatenate(columns, axis=1)

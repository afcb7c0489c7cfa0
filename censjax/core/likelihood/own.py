"""Maximum likelihood for a user's own per-row log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, like, namespace, require_x64
from censjax.core.inference.intervals import Profiles, ProfileSets, profile_sets
from censjax.core.inference.sandwich import Clusters, meat
from censjax.core.likelihood.stacked import in_blocks, sum_blocks
from censjax.core.solve.implicit import follow
from censjax.core.solve.newton import Derivatives, Solution, Status, equilibrate, maximise_sum
from censjax.core.solve.solvers import Solver, approach
from censjax.core.user_functions import as_traced, flatten, on_flat_parameters


class MLEFit(NamedTuple):
    """The result of `fit_mle`. `loglik` has the weights scaled to mean 1. The other fields are as in `SELFit`."""

    params: Any
    cov: Array
    loglik: Array
    converged: Array
    status: Array
    steps: Array
    sets: ProfileSets | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnLikelihood:
    """An objective for either driver, in the parameters `scale * θ`.

    Attributes:
        loglik: maps flat parameters, one row of `data` and `constants` to a scalar.
        weights: (n,) with 0 on any padding.
    """

    loglik: Callable[..., Array] = field(metadata={"static": True})
    constants: tuple[Array, ...]
    data: Any
    weights: Array
    scale: Array

    def __call__(self, params: Array, memory: None = None) -> Derivatives:
        return like(params, _derivatives(self, params))

    def row(self, params: Array, row: Any) -> Array:
        return jnp.reshape(self.loglik(self.scale * params, row, *self.constants), ())

    def scores(self, params: Array) -> Array:
        """(p, n) each row's weighted gradient."""
        return like(params, _scores(self, params))

    def reweighted(self, factors: Array) -> "OwnLikelihood":
        return replace(self, weights=self.weights * jnp.pad(factors, (0, len(self.weights) - len(factors))))

    def solve(self, start: Array, solver: Solver) -> tuple["OwnLikelihood", Solution]:
        """Rescale the parameters to a curvature of 1 a row at `start`, which is in the user's units, and maximise."""
        xp = namespace(start)
        rows = xp.asarray(self.weights).sum()
        scale = 1 / equilibrate(xp.nan_to_num(self(start).hessian) / rows)[1]
        # A tiny curvature is a plateau, not a hint of huge units.
        scaled = replace(self, scale=xp.minimum(scale, 1e3 * (1 + xp.abs(start))))
        start = approach(solver, scaled, start / scaled.scale, None, rows)
        return scaled, scaled.judged(maximise_sum(scaled, start, None, rows, radius=10.0))

    def judged(self, solution: Solution) -> Solution:
        """Withdraw convergence where the data do not determine a parameter."""
        xp = namespace(solution.params)
        curvature = xp.linalg.eigvalsh(equilibrate(xp.nan_to_num(-solution.derivatives.hessian))[0])
        # Where a parameter runs off to infinity, the scores vanish faster than the curvature does.
        vanished = (information := -xp.diagonal(solution.derivatives.hessian)) < 1e-6
        if xp is jnp or vanished.any():
            vanished &= (self.scores(solution.params) ** 2).sum(axis=1) < 1e-6 * information
        return solution.failing((curvature[0] < 1e-12) | vanished.any(), Status.NOT_IDENTIFIED)

    def first_order(self, params: Array) -> tuple[Array, Array]:
        """The value and the gradient."""
        return like(params, _first_order(self, params))

    def total(self, params: Array, data: Any, weights: Array) -> Array:
        """The weighted sum over some rows."""
        return weights @ jax.vmap(self.row, in_axes=(None, 0))(params, data)


@jax.jit
def _derivatives(model: OwnLikelihood, params: Array) -> Derivatives:
    def of_block(block: tuple[Any, Array]) -> tuple[Array, Array, Array]:
        def gradient(params: Array) -> tuple[Array, tuple[Array, Array]]:
            value, slopes = jax.value_and_grad(model.total)(params, *block)
            return slopes, (value, slopes)

        hessian, (value, slopes) = jax.jacfwd(gradient, has_aux=True)(params)
        return value, slopes, hessian

    return Derivatives(*sum_blocks(of_block, in_blocks(model.data, model.weights, 0)))


@jax.jit
def _scores(model: OwnLikelihood, params: Array) -> Array:
    return jax.vmap(jax.grad(model.row), in_axes=(None, 0), out_axes=1)(params, model.data) * model.weights


@jax.jit
def _first_order(model: OwnLikelihood, params: Array) -> tuple[Array, Array]:
    blocks = in_blocks(model.data, model.weights, 0)
    return sum_blocks(lambda block: jax.value_and_grad(model.total)(params, *block), blocks)


def invert_hessian(hessian: Array) -> Array:
    """(-H)⁻¹, whatever the parameters' units."""
    scaled, scale = equilibrate(-hessian)
    return namespace(hessian).linalg.inv(scaled) / scale / scale[:, None]


def fit_mle(
    loglik: Callable[[Any, Any], Array],
    start: Any,
    data: Any,
    weights: Array | None = None,
    *,
    clusters: Clusters | None = None,
    solver: Solver = "newton",
    profiles: Profiles | None = None,
) -> MLEFit:
    """Maximise the sum over rows of `loglik(params, row)`. The other arguments are as in `fit_sel`."""
    require_x64()
    return _fit(start, data, weights, clusters, loglik=as_traced(loglik, start, data), solver=solver, profiles=profiles)


@partial(jax.jit, static_argnames=("loglik", "solver", "profiles"))
def _fit(
    start: Any,
    data: Any,
    weights: Array | None,
    clusters: Clusters | None,
    *,
    loglik: Callable[[Any, Any], Array],
    solver: Solver,
    profiles: Profiles | None,
) -> MLEFit:
    function, constants, flat, data = on_flat_parameters(loglik, start, data)
    weights = jnp.ones(len(jax.tree.leaves(data)[0])) if weights is None else weights / weights.mean()
    model = OwnLikelihood(function, constants, data, weights, jnp.ones_like(flat))
    frozen, found = jax.lax.stop_gradient(model).solve(jax.lax.stop_gradient(flat), solver)
    model = replace(model, scale=frozen.scale)
    solution = follow(lambda params, _, model: model(params), invert_hessian, model, found)

    inverse = invert_hessian(solution.derivatives.hessian)
    params = model.scale * solution.params
    cov = meat([(model.scale[:, None] * inverse @ model.scores(solution.params), slice(None))], clusters)
    sets = profile_sets(profiles, frozen, found, params, jnp.diag(model.scale), inverse, cov)
    outcome = (solution.derivatives.value, solution.converged, solution.status, solution.steps)
    return MLEFit(flatten(start)[1](params), cov, *outcome, sets)

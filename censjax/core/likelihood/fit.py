"""Fits any model to traced arrays: scale, start, climb, attach the derivatives and form the sandwich."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.inference.intervals import Profiles, ProfileSets, profile_sets
from censjax.core.inference.sandwich import Clusters, bread, meat
from censjax.core.likelihood.assembler import Block, ParameterLayout, block_scores
from censjax.core.likelihood.integrals import integration_rule
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.recorded import Recorded
from censjax.core.likelihood.rows import AnyRow, Row
from censjax.core.likelihood.scaling import Columns, Scaling
from censjax.core.likelihood.search import FLAT, NOISY_ROWS, climb, maximum
from censjax.core.likelihood.stacked import StackedLikelihood
from censjax.core.solve.implicit import follow
from censjax.core.solve.newton import Solution
from censjax.core.solve.solvers import Solver, approach


class ArrayFit(NamedTuple):
    """A fit in internal units. `coef` holds each βt and then γ, and `parked` marks each η at its boundary."""

    coef: Array
    cov: Array
    loglik: Array
    integration_error: Array
    sets: ProfileSets | None
    solution: Solution
    parked: Array
    layout: ParameterLayout
    scaling: Scaling


def fit_arrays(
    model: Model,
    y: Recorded,
    x: Recorded,
    designs: dict[str, Array],
    weights: Array,
    clusters: Clusters | None,
    *,
    censored_outcome: bool = False,
    points: int = 32,
    seed: Array = 0,
    solver: Solver = "newton",
    profiles: Profiles | None = None,
) -> ArrayFit:
    """x is (K, n), and each design (k, n). The shapes are the regressors and then the basis, in the data's units."""
    rows, count, weights = len(weights), model.regressors, weights / weights.mean()
    layout = model.layout({name: len(design) for name, design in designs.items()})
    centred = _has_constant(designs["gamma"]) & _has_constant(designs[model.design("theta")])
    centre, spread = jax.lax.stop_gradient(jax.vmap(Recorded.standard, (0, None, None))(x, weights, centred))
    x, shared = x.standardised(centre[:, None], spread[:, None]), {"centre": centre, "spread": spread}
    seen = jnp.append(~x.hidden @ weights, ~y.hidden @ weights)
    scaling, start = _scaled(model, *jax.lax.stop_gradient((y, x, designs, weights, shared, seen / rows)))

    # Here the pattern is data, so each row brings its own order and kind.
    sides = (False, True) if censored_outcome else (model.family.latent_normal and not model.family.has_units,)
    any_row = AnyRow(tuple(Row(model, hidden, side) for hidden in range(count + 1) for side in sides))
    sample = scaling.block(model, Pattern((True,) * count, sides[-1]), y, x, designs, weights).sharing(shared)
    sample.columns["kind"] = 1.0 * len(sides) * x.hidden.sum(axis=0) + y.hidden
    if count > 1:
        order = jnp.argsort(x.hidden, axis=0, stable=True)
        sample.columns["order"] = 1.0 * (order[:, None] == np.arange(count)[:, None])
        sample.columns["scramble"] = jax.random.uniform(jax.random.key(seed), (rows,))
    noisy = any(row.approximate for row in any_row.rows)

    def with_rule(variant: Array) -> Block:
        rules = integration_rule(points, 0), integration_rule(points, 1)
        return sample.sharing(jax.tree.map(lambda *both: jnp.stack(both)[variant], *rules) if noisy else {})

    data = StackedLikelihood.masked(any_row, layout, with_rule(0), max(row.cost for row in any_row.rows))
    frozen, tolerated = jax.lax.stop_gradient(data), rows if model.closed_form or not count else NOISY_ROWS

    def search(start: Array) -> Solution:
        return climb(frozen, layout, approach(solver, frozen, start, None, rows), tolerated)

    found, parked = maximum(search, layout, scaling, layout.join(start))
    solution = follow(lambda params, _, data: data(params), partial(bread, flat=FLAT), data, found)

    offset, jacobian = (jnp.roll(part, -len(scaling.y_fit), axis=0) for part in scaling.outcome_map(layout))
    inverse, coef = bread(solution.derivatives.hessian, FLAT), offset + jacobian @ solution.params

    def influence(variant: Array) -> Array:
        return jacobian @ inverse @ block_scores(any_row, layout, solution.params, with_rule(variant))

    moves = jax.lax.map(influence, jnp.arange(2)) if noisy else [influence(0)]
    cov, loglik = meat([(moves[0], slice(None))], clusters), solution.derivatives.value
    error = jnp.abs((moves[1] - moves[0]).sum(axis=1)) if noisy else jnp.zeros_like(coef)
    sets = profile_sets(profiles, frozen, found, coef, jacobian, inverse, cov, radius=1.0)
    loglik += scaling.log_jacobian(seen[-1], seen[:-1])
    return ArrayFit(coef, cov, loglik, error, sets, solution, parked, layout, scaling)


def _has_constant(design: Array) -> Array:
    return ((design == design[:, :1]) & (design != 0)).all(axis=1).any()


def _scaled(
    model: Model, y: Recorded, x: Recorded, designs: dict[str, Array], weights: Array, shared: dict, seen_shares: Array
) -> tuple[Scaling, dict[str, Array]]:
    """The map is a constant to JAX, since the fit does not depend on it."""
    count, centre, spread = model.regressors, shared["centre"], shared["spread"]
    features = jnp.concatenate([jnp.ones((1, len(weights))), x.guess()])
    if model.basis:
        features = jax.vmap(lambda values: jnp.array([1.0, *model.features(values, shared)]), 1, 1)(features[1:])
    axes = np.eye(len(features))
    shapes = [centre[j] * axes[0] + spread[j] * axes[1 + j] for j in range(count)] + list(axes[1 + count :])
    values = [centre[j] + spread[j] * features[1 + j] for j in range(count)] + list(features[1 + count :])
    terms = [value[None] * designs.get(model.design(f"beta_{t}"), 1.0) for t, value in enumerate(values)]
    y_spread = y.standard(weights)[1] if not model.limits_only else 0.0
    columns = Columns(features, model.family.guess(y, y_spread), jnp.concatenate([features[:0], *terms]), designs)

    def weighted(weights: Array) -> Columns:
        return jax.tree.map(lambda column: column * jnp.sqrt(weights), columns)

    # With limits alone, the rows that show the regressors are many and give a consistent start.
    everyone, shown = weighted(weights), weighted(weights * ~x.hidden.any(axis=0) if model.limits_only else weights)
    scaling = Scaling.of(model, everyone, everyone, shapes, centre, spread)
    return scaling, scaling.starting_values(model, shown, everyone, seen_shares)

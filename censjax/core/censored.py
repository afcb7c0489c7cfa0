"""The normal censored-regressor model as pure functions of arrays."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, choose, require_x64
from censjax.core.assembler import Block, Layout, block_scores, over_rows
from censjax.core.inference.intervals import Profiles, ProfileSets, profile_sets
from censjax.core.inference.sandwich import Clusters, bread, meat
from censjax.core.masked import ByKind, traced_derivatives
from censjax.core.normal_model import hidden_row, normal_layout, seen_row
from censjax.core.normal_search import (
    FLAT,
    at_boundary,
    climb,
    starting_values,
    well_inside,
    without_independent_censoring,
)
from censjax.core.scaling import Columns, Scaling
from censjax.core.solve.implicit import follow
from censjax.core.solve.newton import Derivatives, Solution
from censjax.core.solve.solvers import Solver, approach
from censjax.errors import DataError

_ANY_ROW = ByKind((seen_row, hidden_row))


class CensoredParams(NamedTuple):
    """The parameters of y = βx + W'γ + ε and x = Z'θ + v. `eta` is None unless the model is mixed."""

    beta: Array
    gamma: Array
    theta: Array
    log_sigma_e: Array
    log_sigma_v: Array
    eta: Array | None = None


class CensoredFit(NamedTuple):
    """The result of `fit_censored`.

    Attributes:
        coef: (1 + k,) β, then γ.
        cov: (1 + k, 1 + k) the sandwich covariance of `coef`.
        params: every parameter.
        loglik: the log-likelihood, with the weights scaled to mean 1.
        converged: whether `status` is `Status.CONVERGED`.
        status: a `Status`.
        steps: the number of passes over the data.
        boundary: True if a mixed model found no independent censoring and this is the bound-only fit.
        sets: the profile confidence sets, if `profiles` asked for any.
    """

    coef: Array
    cov: Array
    params: CensoredParams
    loglik: Array
    converged: Array
    status: Array
    steps: Array
    boundary: Array
    sets: ProfileSets | None = None


def censored_loglik(
    params: CensoredParams,
    y: Array,
    x: Array,
    side: Array,
    W: Array,
    Z: Array | None = None,
    *,
    Q: Array | None = None,
    pile: Array | None = None,
) -> Array:
    """Each row's log-likelihood, (n,). The model is mixed if `params.eta` is not None.

    The other arguments are those of `fit_censored`.
    """
    require_x64()
    layout, _, sample = _gather(y, x, side, W, Z, Q, pile, None, mixed=params.eta is not None)
    flat = layout.join(params._asdict())
    hidden, seen = (over_rows(row, layout, flat, sample) for row in (hidden_row, seen_row))
    return jnp.where(sample.columns["side"] == 0, seen, hidden)


def fit_censored(
    y: Array,
    x: Array,
    side: Array,
    W: Array,
    Z: Array | None = None,
    mixed: bool = False,
    weights: Array | None = None,
    *,
    Q: Array | None = None,
    pile: Array | None = None,
    clusters: Clusters | None = None,
    solver: Solver = "newton",
    profiles: Profiles | None = None,
) -> CensoredFit:
    """Fit the normal model by maximum likelihood. Failure is reported in the result's `status`.

    Args:
        y: (n,) the outcome.
        x: (n,) the regressor. A censored row holds its limit.
        side: (n,) -1 where x is below its limit, +1 where above, and 0 where it is seen.
        W: (n, k) the controls, with the constant.
        Z: the regressors of x's equation. By default W.
        mixed: whether x may also be hidden independently of its value. Static under `jit`.
        weights: (n,) sampling weights.
        Q: the regressors of the independent-censoring equation. By default Z.
        pile: the side, -1 or +1, at which independently censored rows are recorded.
            By default -1 if any row has that side, and otherwise +1.
        clusters: the sampling design for `cov`.
        solver: see `solvers.approach`.
        profiles: the profile confidence sets to find, by their places in `coef`.
    """
    require_x64()
    return _fit(y, x, side, W, Z, Q, pile, weights, clusters, mixed=bool(mixed), solver=solver, profiles=profiles)


def _gather(
    y: Array, x: Array, side: Array, W: Array, Z: Array, Q: Array, pile: Array, weights: Array, *, mixed: bool
) -> tuple[Layout, dict[str, str], Block]:
    """Check the shapes, and arrange the arrays as the assembler takes them."""
    y, x, side = (jnp.asarray(column, dtype=float) for column in (y, x, side))
    weights = jnp.ones_like(y) if weights is None else jnp.asarray(weights, dtype=float)
    given = {"W": W, "Z": Z, "Q": Q if mixed else None}
    matrices = {name: jnp.asarray(matrix, dtype=float).T for name, matrix in given.items() if matrix is not None}
    for name, column in {"y": y, "x": x, "side": side, "weights": weights}.items():
        if column.ndim != 1 or len(column) != len(y):
            raise DataError(f"{name} must have one value a row, but its shape is {column.shape}.")
    for name, matrix in matrices.items():
        if matrix.ndim != 2 or matrix.shape[1] != len(y):
            raise DataError(f"{name} must have the shape ({len(y)}, k), not {matrix.T.shape}.")

    designs = {"gamma": "W", "theta": "W" if Z is None else "Z"}
    if mixed:
        designs["eta"] = designs["theta"] if Q is None else "Q"
    pile = jnp.where(jnp.any(side < 0), -1, 1) if pile is None else pile
    columns = {"y": y, "x": x, "side": side, "pile": 1.0 * (side == pile), "kind": 1.0 * (side != 0)}
    layout = normal_layout(designs, {name: len(matrix) for name, matrix in matrices.items()})
    return layout, designs, Block(matrices, columns, weights / weights.mean())


def _weighted(columns: Columns, weights: Array) -> Columns:
    return jax.lax.stop_gradient(jax.tree.map(lambda column: column * jnp.sqrt(weights), columns))


@partial(jax.jit, static_argnames=("mixed", "solver", "profiles"))
def _fit(
    y: Array,
    x: Array,
    side: Array,
    W: Array,
    Z: Array,
    Q: Array,
    pile: Array,
    weights: Array,
    clusters: Clusters | None,
    *,
    mixed: bool,
    solver: Solver,
    profiles: Profiles | None,
) -> CensoredFit:
    layout, designs, sample = _gather(y, x, side, W, Z, Q, pile, weights, mixed=mixed)
    rows, seen_weights = len(sample.weights), sample.weights * (sample.columns["side"] == 0)

    raw = Columns(jnp.ones(rows), sample.columns["y"], sample.columns["x"], sample.designs)
    scaling = Scaling.of(_weighted(raw, sample.weights), designs)
    scaled = scaling.apply(raw, designs)
    sample = Block(scaled.designs, sample.columns | {"y": scaled.y, "x": scaled.x}, sample.weights)
    start = starting_values(layout, designs, _weighted(scaled, sample.weights), _weighted(scaled, seen_weights))

    def evaluate(params: Array, memory: None, sample: Block) -> Derivatives:
        return traced_derivatives(_ANY_ROW, layout, params, sample)

    frozen = jax.tree_util.Partial(evaluate, sample=jax.lax.stop_gradient(sample))

    def search(start: Array) -> Solution:
        return climb(frozen, layout, approach(solver, frozen, start, None, rows), rows)

    if mixed:
        bound_start = without_independent_censoring(layout, start, scaling.constants[designs["eta"]])

        def next_search(state: tuple[Array, Solution, Solution]) -> tuple[Array, Solution, Solution]:
            turn, free, _ = state
            latest = search(jnp.where(turn == 0, start, bound_start))
            return turn + 1, choose(turn == 0, latest, free), latest

        def needed(state: tuple[Array, Solution, Solution]) -> Array:
            return (state[0] == 0) | ((state[0] == 1) & ~well_inside(layout, state[1]))

        # A loop compiles one search for both fits, and skips the second where it can.
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(search, start))
        turns, free, bound_only = jax.lax.while_loop(needed, next_search, (jnp.asarray(0), blank, blank))
        boundary = (turns == 2) & at_boundary(layout, free, bound_only)
        found = choose(boundary, bound_only, free)
    else:
        found, boundary = search(start), jnp.asarray(False)
    solution = follow(evaluate, partial(bread, flat=FLAT), sample, found)

    offset, jacobian = scaling.restoring(layout)
    flat = offset + jacobian @ solution.params
    outcome = slice(layout.slices["gamma"].stop)
    inverse = bread(solution.derivatives.hessian, FLAT)
    scores = block_scores(_ANY_ROW, layout, solution.params, sample)
    cov = meat([(jacobian[outcome] @ inverse @ scores, slice(None))], clusters)
    parts = layout.split(flat)
    return CensoredFit(
        coef=flat[outcome],
        cov=cov,
        params=CensoredParams(**{i.name: parts[i.name] if i.design else parts[i.name][0] for i in layout.indices}),
        loglik=solution.derivatives.value + scaling.log_jacobian(rows, seen_weights.sum()),
        converged=solution.converged,
        status=solution.status,
        steps=solution.steps,
        boundary=boundary,
        sets=profile_sets(profiles, frozen, found, flat[outcome], jacobian[outcome], inverse, cov, radius=1.0),
    )

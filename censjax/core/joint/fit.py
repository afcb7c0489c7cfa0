"""The joint normal model as a pure function of arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, require_x64
from censjax.core.assembler import Block, block_scores
from censjax.core.inference.sandwich import Clusters, bread, meat
from censjax.core.joint.integrals import legendre
from censjax.core.joint.model import FAMILIES, MOST_HIDDEN, JointModel, JointRow
from censjax.core.joint.natural import JointParams, natural
from censjax.core.joint.scaling import Bounds, Standardised, outcome_map, scale
from censjax.core.likelihood import block_rows
from censjax.core.masked import ByKind, traced_derivatives
from censjax.core.normal_search import FLAT, climb
from censjax.core.solve.implicit import follow
from censjax.core.solve.linear import whitener
from censjax.core.solve.newton import Derivatives
from censjax.core.solve.solvers import Solver, approach
from censjax.errors import DataError, OptionError, check_choice

NOISY_ROWS = 10**8
"""A quadrature's value jumps a little when its nodes move. A search tolerates that as it would this many rows'
rounding, and still ends within 0.001 standard errors of the maximum."""


class JointFit(NamedTuple):
    """The result of `fit_joint`.

    Attributes:
        coef: the slopes of each regressor and then of each feature of the basis, and then γ.
        cov: the sandwich covariance of `coef`.
        params: the other parameters.
        loglik: the log-likelihood, with the weights scaled to mean 1.
        integration_error: by how much other nodes and draws move `coef`. If it matters, raise `points`.
        converged: whether `status` is `Status.CONVERGED`.
        status: a `Status`.
        steps: the number of passes over the data.
    """

    coef: Array
    cov: Array
    params: JointParams
    loglik: Array
    integration_error: Array
    converged: Array
    status: Array
    steps: Array


@dataclass(frozen=True)
class _InDataUnits:
    basis: Callable[[Array], Array]

    def __call__(self, x: Array, row: Mapping[str, Array]) -> list[Array]:
        return list(jnp.atleast_1d(self.basis(row["centre"] + row["spread"] * jnp.asarray(x))))


def fit_joint(
    y: Array | tuple[Array, Array],
    x: tuple[Array, Array] | None,
    W: Array,
    Z: Array | None = None,
    *,
    family: str = "gaussian",
    endogenous: Sequence[int] = (),
    basis: Callable[[Array], Array] | None = None,
    modifiers: Mapping[int, Array] | None = None,
    weights: Array | None = None,
    clusters: Clusters | None = None,
    points: int = 32,
    seed: int = 0,
    solver: Solver = "newton",
) -> JointFit:
    """Fit a regression on jointly normal censored regressors. Failure is reported in the result's `status`.

    Args:
        y: (n,) the outcome or, if it is censored, a tuple of its lower and upper ends.
        x: the lower and upper ends of the regressors, each (n,) or (n, K), or None for a tobit. They are equal where
            a value is seen, and infinite where an end is open. A missing value has both ends open, and a NaN
            ends the fit as `NOT_FINITE`.
        W: (n, k) the controls, with the constant.
        Z: the regressors of x's equations, with the constant and any instruments. By default W.
        family: "gaussian", "logit", "probit" or "poisson".
        endogenous: the places in x of the regressors that are correlated with the outcome's error.
        basis: maps one row's regressors (K,) to further features, such as squares or products.
        modifiers: by the place of a regressor or feature, a design (n, m) in which its slope is linear.
        weights: (n,) sampling weights.
        clusters: the sampling design for `cov`.
        points: the nodes of a quadrature. A simulation has about twice as many draws.
        seed: for the simulation, which three or more hidden values in a row need.
        solver: see `solvers.approach`.

    `family`, `endogenous`, `basis`, `points` and `solver` are static under `jit`.
    """
    require_x64()
    check_choice("family", family, FAMILIES)
    censored = isinstance(y, tuple)
    if censored and family != "gaussian":
        raise OptionError(f'A censored outcome is not supported with family="{family}".')
    outcome = Bounds(*(jnp.asarray(end, dtype=float) for end in (y if censored else (y, y))))
    if outcome.low.ndim != 1 or outcome.high.shape != outcome.low.shape:
        raise DataError(f"y must have one value a row, but its shape is {outcome.low.shape}.")
    rows = len(outcome.low)

    def matrix(name: str, values: Array) -> Array:
        values = jnp.asarray(values, dtype=float)
        if values.ndim not in (1, 2) or len(values) != rows:
            raise DataError(f"{name} must have {rows} rows, but its shape is {values.shape}.")
        return jnp.atleast_2d(values.T)

    bounds = Bounds(*(matrix("x", end) for end in (np.zeros((2, rows, 0)) if x is None else x)))
    count = len(bounds.low)
    if count > MOST_HIDDEN or bounds.high.shape != bounds.low.shape:
        raise DataError(f"The two ends of x must have one shape, with at most {MOST_HIDDEN} regressors.")
    if not set(endogenous) <= set(range(count)) or (endogenous and Z is None):
        raise OptionError("endogenous must hold places in x, and needs a Z with the instruments.")
    features = count + (jax.eval_shape(basis, jnp.zeros(count)).size if basis else 0)
    if not set(modifiers or ()) <= set(range(features)):
        raise OptionError(f"The keys of modifiers must be places among the {features} regressors and features.")
    given = {"W": W, "Z": Z} | {f"B{t}": design for t, design in (modifiers or {}).items()}
    matrices = {name: matrix(name, design) for name, design in given.items() if design is not None}
    names = tuple(f"B{t}" if f"B{t}" in matrices else None for t in range(features))
    model = JointModel(family, count, names, tuple(endogenous), basis and _InDataUnits(basis), points=points)
    weights = jnp.ones(rows) if weights is None else matrix("weights", weights)[0]
    return _fit(outcome, bounds, matrices, weights, clusters, seed, model=model, censored=censored, solver=solver)


def _valid(family: str, y: Bounds, x: Bounds) -> Array:
    """Whether the model can give these values. Otherwise a NaN would pass for an open end."""
    ordered = [((ends.low < ends.high) | (~ends.hidden & jnp.isfinite(ends.low))).all() for ends in (y, x)]
    whole = (y.low % 1 == 0) & (y.low >= 0) & ((y.low <= 1) | (family == "poisson"))
    return ordered[0] & ordered[1] & (whole.all() | (family == "gaussian"))


@partial(jax.jit, static_argnames=("model", "censored", "solver"))
def _fit(
    y: Bounds,
    bounds: Bounds,
    matrices: dict[str, Array],
    weights: Array,
    clusters: Clusters | None,
    seed: Array,
    *,
    model: JointModel,
    censored: bool,
    solver: Solver,
) -> JointFit:
    rows, count, weights = len(weights), model.regressors, weights / weights.mean()
    weights = weights * jnp.where(_valid(model.family, y, bounds), 1.0, jnp.nan)
    designs, x = {"gamma": "W", "theta": "Z" if "Z" in matrices else "W"}, Standardised.of(bounds, weights)
    # Centring x leaves the model as it is only if its equations have a constant.
    proxies = jax.lax.stop_gradient(matrices[designs["theta"]])
    centre = x.centre * (jnp.sum((whitener(proxies, rows) @ proxies.mean(axis=1)) ** 2) > 1 - 1e-12)
    x = x._replace(values=x.values + (x.centre - centre) / x.spread, centre=centre)
    shared = {"centre": x.centre[:, 0], "spread": x.spread[:, 0]}
    features = jax.vmap(lambda values: jnp.array([1.0, *model.features(values, shared)]), 1, 1)(x.values)
    shapes = jnp.eye(len(features))[1:].at[:count].multiply(x.spread).at[:count, 0].set(shared["centre"])
    sample, start, scaling = scale(model, y, x, matrices, designs, shared | {"shapes": shapes}, features, weights)
    layout = model.layout({name: len(matrix) for name, matrix in matrices.items()}, designs)

    # Here the pattern is data, so each row brings its own order and kind.
    order = jnp.argsort(bounds.hidden, axis=0, stable=True)[:, None] == np.arange(count)[:, None]
    sides = (False, True) if censored else (model.family == "probit",)
    functions = tuple(JointRow(model, k, side) for k in range(count + 1) for side in sides)
    any_row, size = ByKind(functions), block_rows(rows) // max(row.cost for row in functions)
    kind = 1.0 * len(sides) * bounds.hidden.sum(axis=0) + y.hidden

    def with_rule(variant: Array) -> Block:
        shift = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), variant), (max(count, 1), rows))
        rule = jax.tree.map(lambda *rules: jnp.stack(rules)[variant], legendre(model.points), legendre(model.points, 1))
        columns = sample.columns | {"order": order * 1.0, "shift": shift, "kind": kind}
        return sample._replace(columns=columns, shared={**(sample.shared or {}), **rule})

    def evaluate(params: Array, memory: None, data: Block) -> Derivatives:
        return traced_derivatives(any_row, layout, params, data, size)

    data = with_rule(0)
    frozen = jax.tree_util.Partial(evaluate, data=jax.lax.stop_gradient(data))
    noisy = not model.closed_form and count > 0
    first = approach(solver, frozen, layout.join(start), None, rows)
    solution = follow(
        evaluate, partial(bread, flat=FLAT), data, climb(frozen, layout, first, NOISY_ROWS if noisy else rows)
    )

    offset, jacobian = (jnp.roll(part, -len(matrices["W"]), axis=0) for part in outcome_map(scaling, layout))
    lever = jacobian @ bread(solution.derivatives.hessian, FLAT)
    variants = jnp.arange(1 + any(row.approximate for row in functions))
    influence = jax.lax.map(lambda v: lever @ block_scores(any_row, layout, solution.params, with_rule(v)), variants)
    return JointFit(
        coef=offset + jacobian @ solution.params,
        cov=meat([(influence[0], slice(None))], clusters),
        params=natural(model, layout, solution.params, scaling),
        loglik=solution.derivatives.value + scaling.log_jacobian(~y.hidden @ weights, ~bounds.hidden @ weights),
        integration_error=jnp.abs((influence[-1] - influence[0]).sum(axis=1)),
        converged=solution.converged,
        status=solution.status,
        steps=solution.steps,
    )

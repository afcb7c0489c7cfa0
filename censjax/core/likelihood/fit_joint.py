"""The joint normal model as a pure function of arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, require_x64
from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood.families import family_named
from censjax.core.likelihood.fit import fit_arrays
from censjax.core.likelihood.model import MOST_HIDDEN, Model
from censjax.core.likelihood.natural import JointParams, natural
from censjax.core.likelihood.recorded import Recorded
from censjax.core.solve.solvers import Solver
from censjax.errors import DataError, OptionError

Ends = tuple[Array, Array]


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
    outcome, censored = family_named(family), isinstance(y, tuple)
    if censored and not outcome.censorable:
        raise OptionError(f'A censored outcome has no meaning with family="{family}".')
    low, high = (jnp.asarray(end, dtype=float) for end in (y if censored else (y, y)))
    if low.ndim != 1 or high.shape != low.shape:
        raise DataError(f"y must have one value a row, but its shape is {low.shape}.")
    rows = len(low)

    def matrix(name: str, values: Array) -> Array:
        values = jnp.asarray(values, dtype=float)
        if values.ndim not in (1, 2) or len(values) != rows:
            raise DataError(f"{name} must have {rows} rows, but its shape is {values.shape}.")
        return jnp.atleast_2d(values.T)

    x_low, x_high = (matrix("x", end) for end in (np.zeros((2, rows, 0)) if x is None else x))
    count = len(x_low)
    if count > MOST_HIDDEN or x_high.shape != x_low.shape:
        raise DataError(f"The two ends of x must have one shape, with at most {MOST_HIDDEN} regressors.")
    if not set(endogenous) <= set(range(count)) or (endogenous and Z is None):
        raise OptionError("endogenous must hold places in x, and needs a Z with the instruments.")
    features = count + (jax.eval_shape(basis, jnp.zeros(count)).size if basis else 0)
    if not set(modifiers or ()) <= set(range(features)):
        raise OptionError(f"The keys of modifiers must be places among the {features} regressors and features.")
    given = {"gamma": W, "theta": Z} | {f"beta_{t}": design for t, design in (modifiers or {}).items()}
    labels = {"gamma": "W", "theta": "Z"}
    matrices = {n: matrix(labels.get(n, "A modifier"), design) for n, design in given.items() if design is not None}
    equations = tuple(({"theta": "gamma"} | {name: name for name in matrices}).items())
    model = Model(
        outcome, count, features, equations, endogenous=tuple(endogenous), basis=basis and _InDataUnits(basis)
    )
    weights = jnp.ones(rows) if weights is None else matrix("weights", weights)[0]
    return _fit((low, high), (x_low, x_high), matrices, weights, clusters, seed, model, censored, points, solver)


@partial(jax.jit, static_argnums=(6, 7, 8, 9))
def _fit(
    y: Ends,
    x: Ends,
    designs: dict[str, Array],
    weights: Array,
    clusters: Clusters | None,
    seed: Array,
    model: Model,
    censored: bool,
    points: int,
    solver: Solver,
) -> JointFit:
    # Without this check a NaN would pass for an open end.
    valid = [((low < high) | ((low == high) & jnp.isfinite(low))).all() for low, high in (y, x)]
    valid.append((model.family.supports(y[0]) | (y[0] < y[1])).all())
    weights = weights * jnp.where(jnp.array(valid).all(), 1.0, jnp.nan)
    options = {"censored_outcome": censored, "points": points, "seed": seed, "solver": solver}
    fit = fit_arrays(model, Recorded.between(*y), Recorded.between(*x), designs, weights, clusters, **options)
    solution, parts = fit.solution, fit.layout.split(fit.solution.params)
    params = natural(model, {name: part[0] for name, part in parts.items()}, fit.scaling)
    maps = {i.name: fit.scaling.equation_map(i) for i in fit.layout.indices if i.name.startswith("theta_")}
    theta = jnp.array([offset + matrix @ parts[name] for name, (offset, matrix) in maps.items()]) if maps else None
    outcome = solution.converged, solution.status, solution.steps
    return JointFit(fit.coef, fit.cov, params._replace(theta=theta), fit.loglik, fit.integration_error, *outcome)

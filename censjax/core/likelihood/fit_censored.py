"""The normal censored-regressor model as pure functions of arrays."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, require_x64
from censjax.core.inference.intervals import Profiles, ProfileSets
from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood.assembler import Block, over_rows
from censjax.core.likelihood.families import Gaussian
from censjax.core.likelihood.fit import fit_arrays
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.recorded import Recorded
from censjax.core.likelihood.rows import Row
from censjax.core.solve.solvers import Solver
from censjax.errors import DataError

# The indices of the fields of `CensoredParams`.
_INDICES = ("beta_0", "gamma", "theta_0", "log_sigma_e", "log_sigma_v_0", "eta_0")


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
    model, y, x, designs, ones = _gather(y, x, side, W, Z, Q, pile, None, mixed=params.eta is not None)
    layout, columns = model.layout({n: len(d) for n, d in designs.items()}), {"x_side": x.side, "x_pile": x.pile}
    sample = Block(designs, columns | {"y": y.value, "x": x.value}, ones, {})
    flat = layout.join(dict(zip(_INDICES, params, strict=True)))
    return jnp.where(x.side[0] == 0, *(over_rows(Row(model, hidden, False), layout, flat, sample) for hidden in (0, 1)))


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
) -> tuple[Model, Recorded, Recorded, dict[str, Array], Array]:
    """Check the shapes, and describe the model."""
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

    matrices["gamma"] = matrices.pop("W")
    designs = {"gamma": "gamma", "theta": "gamma" if Z is None else "Z"}
    designs |= {"eta": designs["theta"] if Q is None else "Q"} if mixed else {}
    model = Model(Gaussian(), 1, 1, tuple(designs.items()), mixed=(0,) * mixed, bare=True, limits_only=True)
    pile = side == (jnp.where(jnp.any(side < 0), -1, 1) if pile is None else pile)
    return model, Recorded.of(y), Recorded.of(x[None], side, pile=pile), matrices, weights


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
    fit = fit_arrays(
        *_gather(y, x, side, W, Z, Q, pile, weights, mixed=mixed), clusters, solver=solver, profiles=profiles
    )
    solution, values = fit.solution, {"beta_0": fit.coef[0], "gamma": fit.coef[1:]}
    for index in fit.layout.indices[2:]:
        offset, matrix = fit.scaling.equation_map(index)
        restored = offset + matrix @ solution.params[fit.layout.slices[index.name]]
        values[index.name] = restored if index.design else restored[0]
    params, outcome = CensoredParams(*map(values.get, _INDICES)), (solution.converged, solution.status, solution.steps)
    return CensoredFit(fit.coef, fit.cov, params, fit.loglik, *outcome, fit.parked.any(), fit.sets)

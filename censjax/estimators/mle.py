"""`mle`: maximum likelihood for a regression with a censored regressor."""

from typing import Any

import jax
import numpy as np

from censjax.core.normal_search import FLAT
from censjax.core.sandwich import bread, flat_directions, meat
from censjax.errors import check_choice
from censjax.estimators.convergence import require_convergence
from censjax.estimators.normal_fit import NormalFit, fit_normal
from censjax.inputs.censored_data import CensoredReader
from censjax.inputs.censored_sample import CensoredSample, prepare
from censjax.inputs.expressions import caller_scope
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table
from censjax.results.censored import MLEResult
from censjax.results.result import Coefficients
from censjax.results.surface import Surface

_BOUNDARY_NOTE = (
    "The likelihood is highest at the boundary with no independent censoring, so this is the bound-only fit."
)


def mle(
    formula: str,
    data: Any,
    *,
    dist: str = "normal",
    proxy: str | None = None,
    censoring: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    cov_type: str = "robust",
    missing_codes: MissingCodes = None,
    allow_unconverged: bool = False,
) -> MLEResult:
    """Fit a linear regression in which one regressor is censored.

    Args:
        formula: such as "y ~ log(cens(x, lower=1, upper=100)) + w".
        data: a pandas, polars or Arrow frame, or a dict of columns.
        dist: the law of the censored regressor given the other regressors.
        proxy: the right side of the censored regressor's equation. By default the other regressors.
        censoring: the right side of the mixed model's censoring equation. By default the other regressors.
        weights: the column of sampling weights.
        cluster: the column of cluster ids, which are nested in strata.
        strata: the column of stratum ids.
        cov_type: "robust" for the sandwich, or "hessian".
        missing_codes: values that mean missing: a list for all variables, or a dict of lists by column.
        allow_unconverged: return a fit that did not converge, instead of raising.
    """
    check_choice("dist", dist, ("normal",))
    survey = SurveyOptions(weights, cluster, strata, cov_type)
    sample = prepare(CensoredReader(formula, Table(data, missing_codes), caller_scope(), survey, proxy, censoring))
    with jax.enable_x64(True):
        fit = fit_normal(sample)
        return _label(fit, sample, require_convergence(fit.solution, allow_unconverged))


def _label(fit: NormalFit, sample: CensoredSample, notes: tuple[str, ...]) -> MLEResult:
    data, layout, solution = sample.data, fit.likelihood.layout, fit.solution
    inverse = bread(solution.derivatives.hessian, FLAT)
    internal = inverse
    if data.survey.cov_type == "robust":
        internal = inverse @ meat(fit.likelihood.scores(solution.params), data.survey.clusters) @ inverse
    offset, jacobian = sample.scaling.restoring(layout)
    estimates, covariance = offset + jacobian @ solution.params, jacobian @ internal @ jacobian.T
    places = layout.split(np.arange(layout.size))

    def part(names: Any, chosen: np.ndarray) -> Coefficients:
        return Coefficients(tuple(names), estimates[chosen], covariance[np.ix_(chosen, chosen)])

    equations = {"regressor": part(data.equations["theta"], places["theta"])}
    mixed = "eta" in places and not fit.boundary
    if mixed:
        flat = flat_directions(solution.derivatives.hessian, FLAT)
        equations["censoring"], separation = _without_runaways(
            part(data.equations["eta"], places["eta"]), jacobian[places["eta"]], flat
        )
        notes += separation
    logs = part(("sigma_e", "sigma_v"), np.concatenate([places["log_sigma_e"], places["log_sigma_v"]]))
    sigmas = np.exp(logs.estimates)
    equations["scale"] = Coefficients(logs.names, sigmas, logs.covariance * np.outer(sigmas, sigmas))

    place_of = {data.regressor: places["beta"][0]} | dict(zip(data.equations["gamma"], places["gamma"], strict=True))
    outcome = np.array([place_of[name] for name in data.order])
    weights = data.survey.weights
    return MLEResult(
        title="Regression with a censored regressor, by maximum likelihood",
        outcome=data.outcome,
        llf=float(solution.derivatives.value + sample.scaling.log_jacobian(len(weights), weights @ (data.side == 0))),
        converged=bool(solution.converged),
        rows=data.rows,
        notes=data.notes + notes + ((_BOUNDARY_NOTE,) if fit.boundary else ()),
        regressor=data.regressor,
        dist="normal",
        mixed=mixed,
        boundary=fit.boundary,
        _coefficients=part(data.order, outcome),
        _equations=equations,
        _survey=data.survey,
        _surface=Surface(fit.likelihood, solution, offset[outcome], jacobian[outcome], inverse, radius=1.0),
    )


def _without_runaways(
    eta: Coefficients, jacobian: np.ndarray, flat: np.ndarray
) -> tuple[Coefficients, tuple[str, ...]]:
    """Blank the errors of the censoring coefficients whose maximum is at infinity, and name them."""
    runaway = np.linalg.norm(jacobian @ flat, axis=1) > 1e-2 * np.linalg.norm(jacobian, axis=1)
    if not runaway.any():
        return eta, ()
    names = [name for name, lost in zip(eta.names, runaway, strict=True) if lost and name != "Intercept"]
    note = (
        f"Separation in the censoring equation, by {', '.join(names) or 'the intercept'}: independent censoring "
        "is absent or certain for some rows, so those coefficients have no finite estimate. The outcome "
        "equation's estimates and errors hold."
    )
    blank = np.where(runaway, np.nan, 1.0)
    return Coefficients(eta.names, eta.estimates * blank, eta.covariance * np.outer(blank, blank)), (note,)

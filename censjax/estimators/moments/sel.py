"""`sel`: moment restrictions with missing endogenous variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from censjax.core.arrays import to_numpy
from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.core.sel.problem import unsorted_moments
from censjax.core.solve.solvers import Solver
from censjax.errors import OptionError, check_choice
from censjax.estimators.convergence import require_convergence
from censjax.estimators.moments.baseline import Baseline
from censjax.estimators.moments.conditional import Engine, SolvedSEL, solve_function, solve_linear
from censjax.estimators.moments.linear import LinearFit, fit_linear
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.estimators.moments.regression import leverages
from censjax.estimators.moments.systems import Systems
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.moments.bandwidths import Bandwidth, Smoothing
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel, RowCallable, read_function_model
from censjax.inputs.moments.linear_model import LinearModel, read_linear_model
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table
from censjax.results.moments.result import SELResult
from censjax.results.moments.state import SELState
from censjax.results.result import Coefficients
from censjax.results.surface import HostObjective, Surface
from censjax.runtime.progress import fitting


def sel(
    model: str | RowCallable,
    data: Any,
    *,
    given: Sequence[str] | str | None = None,
    start: Any = None,
    moments: str = "auto",
    missing: str = "efficient",
    response: str = "observed",
    auxiliary: Sequence[str] | str | None = None,
    nuisance: str = "auto",
    kernel: str | None = None,
    bandwidth: Bandwidth = "auto",
    anchors: str | int | None = "auto",
    solver: Solver = "newton",
    devices: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    cov_type: str = "robust",
    missing_codes: MissingCodes = None,
    allow_unconverged: bool = False,
) -> SELResult:
    """Fit a conditional moment restriction. Missing outcomes and endogenous regressors are modelled, not dropped.

    Args:
        model: a formula such as "y ~ w + [x ~ z]", or a JAX function of the parameters and one row's
            values that returns a scalar or a vector.
        data: a pandas, polars or Arrow frame, or a dict of columns.
        given: for a function, the exogenous columns, given which its mean is zero.
        start: for a function, a dict or other pytree of starting values.
        moments: for a formula, "auto" identifies an endogenous regressor by its excluded instruments alone, as
            precisely as is safe. "linear" takes the moments of two-stage least squares, and "conditional" the full
            restriction. A function, a stated bandwidth or kernel, or instruments with no controls get the last.
        missing: "efficient" for the transformed moment, "ipw" for inverse-probability weighting, or "drop".
        response: "observed" if response may depend on all that is always seen, or "exogenous".
        auxiliary: columns outside the model that predict response or the missing values.
        nuisance: how π and μ are estimated: "auto", "kernel" or "series".
        kernel: "gaussian", "epanechnikov", "triangular" or "uniform". With a fixed bandwidth the default is Gaussian.
        bandwidth: "auto", or a fixed one in the variables' own units: a number, or a list or dict of them.
        anchors: "auto", a count, or None for the exact sum over all rows.
        devices: "local" shares the anchors among this host's devices. With "all", every host of a
            `jax.distributed` job makes the same call, with the same data.
        solver, weights, cluster, strata, cov_type, missing_codes, allow_unconverged: as in `mle`.
    """
    survey, smoothing = SurveyOptions(weights, cluster, strata, cov_type), Smoothing(bandwidth, kernel, anchors)
    options, table = NuisanceOptions(missing, response, nuisance), Table(data, missing_codes)
    if missing == "drop" and (auxiliary is not None or (response, nuisance) != ("observed", "auto")):
        raise OptionError('missing="drop" uses no auxiliary, response or nuisance option. Leave them out.')
    if missing == "ipw" and cov_type == "hessian":
        raise OptionError('cov_type="hessian" cannot allow for the estimated weights of missing="ipw". Use "robust".')

    check_choice("moments", moments, ("auto", "linear", "conditional"))
    engine, smoothed = Engine(solver, devices), smoothing.is_fixed or kernel is not None
    if moments == "linear" and (smoothed or callable(model)):
        raise OptionError('moments="linear" needs a formula, and takes no bandwidth or kernel.')

    with fitting():
        if callable(model):
            function, sample = read_function_model(model, start, given, table, auxiliary, survey, missing != "drop")
            solved = solve_function(function, sample, smoothing, options, engine)
            return _conditional(function, sample, solved, options, "as for any moment function", allow_unconverged)
        if given is not None or start is not None:
            raise OptionError("given and start belong to a moment function. A formula implies both.")
        read, sample = read_linear_model(model, table, caller_scope(), auxiliary, survey, missing != "drop")
        curves = nuisance_fit = None
        if sample.incomplete:
            curves = Systems(read, sample, None).curves()
            nuisance_fit = estimate_nuisance(sample, options, np.array(list(read.incomplete.values())), curves)
        if reason := _why_conditional(moments, smoothed, read):
            solved = solve_linear(read, sample, nuisance_fit, smoothing, engine)
            return _conditional(read, sample, solved, options, reason, allow_unconverged)
        return linear_result(fit_linear(Systems(read, sample, nuisance_fit), moments == "auto", curves), options)


def _why_conditional(moments: str, smoothed: bool, model: LinearModel) -> str | None:
    if moments != "auto":
        return "as asked" if moments == "conditional" else None
    if smoothed:
        return "as a bandwidth or a kernel is stated"
    only_constant = len(model.controls) == model.has_constant
    return "as there are instruments and no controls" if model.endogenous and only_constant else None


def linear_result(fit: LinearFit, options: NuisanceOptions) -> SELResult:
    """Label a fit by linear or efficient moments."""
    systems, surface = fit.systems, fit.ratios.surface
    model, data, nuisance = systems.model, systems.data, systems.nuisance
    state = SELState(model, data, nuisance.missing if nuisance else None, surface, Baseline(systems, fit))
    return SELResult(
        title="Linear model, by moment restrictions",
        outcome=model.outcome,
        llf=0.0,
        converged=True,
        notes=data.notes + (nuisance.notes if nuisance else ()),
        moments="linear" if fit.weighting is None else "efficient",
        moments_reason=fit.reason,
        neighbourhoods="one, of all rows",
        anchors=None,
        _coefficients=fit.ratios.coefficients,
        _survey=fit.survey,
        **_shared(state, nuisance, options),
    )


def _conditional(
    model: LinearModel | FunctionModel,
    data: MomentData,
    solved: SolvedSEL,
    options: NuisanceOptions,
    reason: str,
    allow_unconverged: bool,
) -> SELResult:
    solution, nuisance, untransformed, baseline = solved.solution, solved.nuisance, None, None
    notes = data.notes + (nuisance.notes if nuisance else ()) + require_convergence(solution, allow_unconverged)
    if isinstance(model, LinearModel):
        baseline = Baseline(Systems(model, data, nuisance), None)
        untransformed = model.residuals(solution.params)[None] if nuisance else None
    elif nuisance:
        untransformed = np.asarray(unsorted_moments(solved.problem.moments, solution.params))
    scores = _scores(solved, data, untransformed)
    if baseline and solved.arrangement.adapts and not nuisance:
        # A balanced kernel is close to 2SLS, and its residuals shrink alike. With missing values μ's leverage serves.
        scores *= baseline.systems.complete.reduced_form.enlargement

    # Later tests run on one device, so that they need no other host.
    problem = to_numpy(solved.problem._replace(near=replace(solved.problem.near, scan=None)))
    surface = Surface.around(HostObjective(problem), solution, solved.offset, solved.jacobian)
    influence = solved.jacobian @ surface.bread @ scores
    sandwich = meat([(influence, slice(None))], data.survey.clusters)
    sandwich *= data.survey.inflation(int(data.observed.sum()), len(influence))
    covariance = sandwich if data.survey.is_sandwich else surface.hessian_covariance
    names = tuple(model.regressors) if isinstance(model, LinearModel) else model.parameters.names
    state = SELState(model, data, nuisance.missing if nuisance else None, surface, baseline, influence, untransformed)
    return SELResult(
        title="Conditional moment restriction, by smoothed empirical likelihood",
        outcome=model.outcome if isinstance(model, LinearModel) else "moment function",
        llf=min(float(solution.derivatives.value), 0.0),
        converged=bool(solution.converged),
        notes=notes,
        moments="conditional",
        moments_reason=reason,
        neighbourhoods=solved.arrangement.description,
        anchors=solved.arrangement.anchors,
        _coefficients=Coefficients(names, surface.coefficients, covariance),
        _survey=data.survey,
        **_shared(state, nuisance, options),
    )


def _shared(state: SELState, nuisance: Nuisance | None, options: NuisanceOptions) -> dict[str, Any]:
    """The members of a result that do not depend on its moments."""
    data = state.data
    method = {"efficient": "efficient transformed moment", "ipw": "inverse-probability weighting"}.get(options.missing)
    seen = (data.everything if options.response == "observed" else data.given).variables
    return {
        "rows": data.rows,
        "missing_data": nuisance and f"{method}; response given {', '.join(seen) or 'nothing'}; {nuisance.description}",
        "_surface": state.surface,
        "_linearised": options.missing == "ipw" and nuisance is not None,
        "_state": state,
    }


def _scores(solved: SolvedSEL, data: MomentData, untransformed: np.ndarray | None) -> np.ndarray:
    """Each row's score (p, n), with what the estimation of π and μ adds to it."""
    near, params, count = solved.arrangement.near, solved.solution.params, len(data.observed)
    # A balanced kernel is so wide that its Hessian feels the least fault in the model, so its scores must too.
    memory = solved.solution.derivatives.memory if solved.arrangement.adapts else None
    if solved.nuisance is None:
        return near.restore(solved.problem.scores(params, 0.0, memory), count)
    (observed, probability, regression), weights, extra = solved.nuisance.missing, data.survey.weights, 0.0
    probability = np.where(observed, probability, 1.0)
    if isinstance(regression, SeriesSmoother):
        # A row pulls μ towards itself, so its residual is taken as if it had been left out.
        own, seen = np.minimum(leverages(regression), 0.5), np.where(observed, np.asarray(untransformed), 0.0)
        extra = near.arrange((seen - regression(seen)) * own / (1 - own) / probability)
    scores = near.restore(solved.problem.scores(params, extra, memory), count)
    return solved.nuisance.allow_for_weights(scores, weights) if regression is None else scores

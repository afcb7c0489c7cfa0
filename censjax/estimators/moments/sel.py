"""`sel`: smoothed empirical likelihood for conditional moments, with missing endogenous variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from censjax.core.arrays import to_numpy
from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.core.sel.problem import unsorted_moments
from censjax.core.solve.solvers import Solver
from censjax.errors import OptionError
from censjax.estimators.convergence import require_convergence
from censjax.estimators.moments.conditional import Engine, SolvedSEL, solve_function, solve_linear
from censjax.estimators.moments.nuisance import NuisanceOptions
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

    read: LinearModel | FunctionModel
    with fitting():
        if callable(model):
            read, sample = read_function_model(model, start, given, table, auxiliary, survey, missing != "drop")
            solved = solve_function(read, sample, smoothing, options, Engine(solver, devices))
        elif given is None and start is None:
            read, sample = read_linear_model(model, table, caller_scope(), auxiliary, survey, missing != "drop")
            solved = solve_linear(read, sample, smoothing, options, Engine(solver, devices))
        else:
            raise OptionError("given and start belong to a moment function. A formula implies both.")
        return _label(read, sample, solved, options, require_convergence(solved.solution, allow_unconverged))


def _label(
    model: LinearModel | FunctionModel,
    data: MomentData,
    solved: SolvedSEL,
    options: NuisanceOptions,
    notes: tuple[str, ...],
) -> SELResult:
    solution, nuisance, untransformed = solved.solution, solved.nuisance, None
    if nuisance and isinstance(model, LinearModel):
        untransformed = model.residuals(solution.params)[None]
    elif nuisance:
        untransformed = np.asarray(unsorted_moments(solved.problem.moments, solution.params))
    scores = _scores(solved, data, untransformed)

    # Later tests run on one device, so that they need no other host.
    problem = to_numpy(solved.problem._replace(near=replace(solved.problem.near, devices=None)))
    surface = Surface.around(HostObjective(problem), solution, solved.offset, solved.jacobian)
    influence = solved.jacobian @ surface.bread @ scores
    covariance = meat([(influence, slice(None))], data.survey.clusters)
    names = tuple(model.regressors) if isinstance(model, LinearModel) else model.parameters.names
    method = {"efficient": "efficient transformed moment", "ipw": "inverse-probability weighting"}.get(options.missing)
    seen = [*data.given.variables, *(data.always_seen.variables if options.response == "observed" else ())]
    return SELResult(
        title="Conditional moment restriction, by smoothed empirical likelihood",
        outcome=model.outcome if isinstance(model, LinearModel) else "moment function",
        llf=min(float(solution.derivatives.value), 0.0),
        converged=bool(solution.converged),
        rows=data.rows,
        notes=data.notes + (nuisance.notes if nuisance else ()) + notes,
        neighbourhoods=solved.arrangement.description,
        anchors=solved.arrangement.anchors,
        missing_data=f"{method}; response given {', '.join(seen) or 'nothing'}; {nuisance.description}"
        if nuisance
        else None,
        _coefficients=Coefficients(
            names, surface.coefficients, covariance if data.survey.cov_type == "robust" else surface.hessian_covariance
        ),
        _survey=data.survey,
        _surface=surface,
        _influence=influence,
        _linearised=options.missing == "ipw" and nuisance is not None,
        _state=SELState(
            model, data, to_numpy(nuisance.missing) if nuisance else None, untransformed, surface, influence
        ),
    )


def _scores(solved: SolvedSEL, data: MomentData, untransformed: np.ndarray | None) -> np.ndarray:
    """Each row's score (p, n), with what the estimation of π and μ adds to it."""
    near, params, count = solved.arrangement.near, solved.solution.params, len(data.observed)
    if solved.nuisance is None:
        return near.restore(solved.problem.scores(params), count)
    (observed, probability, regression), weights, extra = solved.nuisance.missing, data.survey.weights, 0.0
    probability = np.where(observed, probability, 1.0)
    if isinstance(regression, SeriesSmoother):
        # A row pulls μ towards itself, so its residual is taken as if it had been left out.
        own, seen = np.minimum(regression.leverages(), 0.5), np.where(observed, np.asarray(untransformed), 0.0)
        extra = near.arrange((seen - regression(seen)) * own / (1 - own) / probability)
    scores = near.restore(solved.problem.scores(params, extra), count)
    if regression is None:
        # With plain weighting, estimating π removes from the scores whatever response's own residual explains.
        surprise = observed - solved.nuisance.missing.probability
        scores -= weights * surprise * solved.nuisance.projection(scores / (weights * probability))
    return scores

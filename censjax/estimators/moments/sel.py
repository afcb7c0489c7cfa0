"""`sel`: moment restrictions with missing endogenous variables."""

from collections.abc import Sequence
from typing import Any, Unpack

from censjax.core.solve.solvers import Solver
from censjax.errors import OptionError, check_choice
from censjax.estimators.moments.conditional import Engine, solve_function, solve_linear
from censjax.estimators.moments.labelling import conditional_result, linear_result
from censjax.estimators.moments.linear import fit_linear
from censjax.estimators.moments.nuisance import NuisanceOptions
from censjax.estimators.moments.resident import fit_on_device, suits_device
from censjax.estimators.moments.systems import Systems
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.moments.bandwidths import Bandwidth, Smoothing
from censjax.inputs.moments.function_model import RowCallable, read_function_model
from censjax.inputs.moments.linear_model import LinearModel, read_linear_model
from censjax.inputs.options import FitOptions, read_options
from censjax.results.moments.result import SELResult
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
    divergence: str = "empirical",
    solver: Solver = "newton",
    devices: str | None = None,
    allow_unconverged: bool = False,
    **shared: Unpack[FitOptions],
) -> SELResult:
    """Fit a conditional moment restriction. Missing outcomes and endogenous regressors are modelled, not dropped.

    Args:
        model: a formula such as "y ~ w + [x ~ z] | person", or a JAX function of the parameters and one row's
            values that returns a scalar or a vector.
        data: a pandas, polars or Arrow frame, or a dict of columns.
        given: for a function, the exogenous columns, given which its mean is zero.
        start: for a function, a dict or other pytree of starting values.
        moments: for a formula, "auto" identifies an endogenous regressor by its excluded instruments alone, as
            precisely as is safe. "linear" takes the moments of two-stage least squares, and "conditional" the full
            restriction. A function, a stated bandwidth, kernel or divergence, or instruments with no controls get the
            last.
        missing: "efficient" for the transformed moment, "ipw" for inverse-probability weighting, or "drop".
        response: "observed" if response may depend on all that is always seen, or "exogenous".
        auxiliary: columns outside the model that predict response or the missing values.
        nuisance: how π and μ are estimated: "auto", "kernel" or "series".
        kernel: "gaussian", "epanechnikov", "triangular" or "uniform". With a fixed bandwidth the default is Gaussian.
        bandwidth: "auto", or a fixed one in the variables' own units: a number, or a list or dict of them.
        anchors: "auto", a count, or None for the exact sum over all rows.
        divergence: what each neighbourhood minimises: "empirical" likelihood, "euclidean" likelihood or
            "exponential" tilting.
        devices: "local" shares the anchors among this host's devices. With "all", every host of a
            `jax.distributed` job makes the same call, with the same data.
        solver, allow_unconverged, shared: as in `mle`.
    """
    (survey, missing_codes), smoothing = read_options(sel, shared), Smoothing(bandwidth, kernel, anchors)
    options, table = NuisanceOptions(missing, response, nuisance), survey.table(data, missing_codes)
    if missing == "drop" and (auxiliary is not None or (response, nuisance) != ("observed", "auto")):
        raise OptionError('missing="drop" uses no auxiliary, response or nuisance option. Leave them out.')
    if missing == "ipw" and survey.cov_type == "hessian":
        raise OptionError('cov_type="hessian" cannot allow for the estimated weights of missing="ipw". Use "robust".')

    check_choice("moments", moments, ("auto", "linear", "conditional"))
    engine, smoothed = Engine(solver, devices, divergence), smoothing.is_fixed or kernel is not None
    if moments == "linear" and (smoothed or callable(model)):
        raise OptionError('moments="linear" needs a formula, and takes no bandwidth or kernel.')
    if divergence != "empirical" and moments == "linear":
        raise OptionError('divergence= belongs to the conditional moments, so it cannot go with moments="linear".')
    if divergence == "euclidean" and survey.cov_type == "hessian":
        raise OptionError('The Euclidean objective is no likelihood, so cov_type="hessian" is wrong. Use "robust".')

    with fitting():
        if callable(model):
            if shared.get("offset") is not None:
                raise OptionError("offset= belongs to a formula. Add the offset inside your function.")
            function, sample = read_function_model(model, start, given, table, auxiliary, survey, missing != "drop")
            with function.moment.blamed_if_not_smooth():
                solved = solve_function(function, sample, smoothing, options, engine)
                reason = "as for any moment function"
                fit = conditional_result(function, sample, solved, options, reason, allow_unconverged)
            if fit.converged:
                function.moment.require_no_jumps(function.columns, fit.params.to_numpy(), fit.bse.to_numpy())
            return fit._replicated()
        if given is not None or start is not None:
            raise OptionError("given and start belong to a moment function. A formula implies both.")
        formula, scope = parse_formula(model).less(shared.get("offset")), caller_scope()
        if formula.effects:
            from censjax.estimators.moments.absorbed import absorbed_sel, with_dummies

            smooths = moments == "conditional" or smoothed or divergence != "empirical" or nuisance == "kernel"
            if not smooths and missing != "ipw":
                return absorbed_sel(formula, table, scope, auxiliary, survey, options)._replicated()
            formula = with_dummies(formula, table, survey)
        read, sample = read_linear_model(formula, table, scope, auxiliary, survey, missing != "drop")
        if why := _why_conditional(moments, smoothed, divergence, read):
            solved = solve_linear(read, sample, Systems.of(read, sample, options).nuisance, smoothing, engine)
            return conditional_result(read, sample, solved, options, why, allow_unconverged)._replicated()
        if suits_device(sample, options):
            return fit_on_device(read, sample, options, moments == "auto")
        solved_linear = fit_linear(Systems.of(read, sample, options), moments == "auto")
        if not survey.is_replicated:
            return linear_result(solved_linear, options)
        from censjax.estimators.moments.replicates import quick_moves

        return linear_result(solved_linear, options)._replicated(quick_moves(solved_linear))


def _why_conditional(moments: str, smoothed: bool, divergence: str, model: LinearModel) -> str | None:
    if moments != "auto":
        return "as asked" if moments == "conditional" else None
    if smoothed:
        return "as a bandwidth or a kernel is stated"
    if divergence != "empirical":
        return "as a divergence is stated"
    only_constant = len(model.controls) == model.has_constant
    return "as there are instruments and no controls" if model.endogenous and only_constant else None

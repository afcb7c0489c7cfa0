"""`mle`: maximum likelihood for a regression with censored regressors or a censored outcome."""

from numbers import Integral
from typing import Any

from censjax.core.joint.model import FAMILIES
from censjax.core.mixture import component_count
from censjax.core.solve.solvers import Solver, check_solver
from censjax.errors import FormulaError, OptionError, check_choice
from censjax.estimators.convergence import require_convergence
from censjax.estimators.joint.evidence import JointEvidence
from censjax.estimators.joint.labelled import joint_result
from censjax.estimators.law_choice import GUARD_NOTE, LawEvidence, guarded, objection
from censjax.estimators.law_equations import side_equations
from censjax.estimators.mixture_search import MAX_COMPONENTS
from censjax.inputs.censored_data import CensoredModel, CensoredReader
from censjax.inputs.censored_parts import prepare_parts
from censjax.inputs.censored_sample import CensoredSample, prepare
from censjax.inputs.files.parquet import Stream
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.joint.data import JointReader
from censjax.inputs.joint.sample import prepare_joint
from censjax.inputs.joint.variables import has_one_plain_regressor
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table
from censjax.results.censored import MLEResult
from censjax.results.fitted_law import FittedLaw
from censjax.results.joint import JointResult
from censjax.results.surface import Surface
from censjax.runtime.devices import check_devices
from censjax.runtime.progress import fitting

_BOUNDARY_NOTE = (
    "The likelihood is highest at the boundary with no independent censoring, so this is the bound-only fit."
)


def mle(
    formula: str,
    data: Any,
    *,
    dist: str = "auto",
    family: str = "gaussian",
    missing: str = "drop",
    proxy: str | None = None,
    censoring: str | None = None,
    regressor_variance: str | None = None,
    error_variance: str | None = None,
    components: int | None = None,
    solver: Solver = "newton",
    seed: int = 0,
    devices: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    cov_type: str = "robust",
    missing_codes: MissingCodes = None,
    allow_unconverged: bool = False,
) -> MLEResult | JointResult:
    """Fit a regression with censored or bracketed variables.

    A linear regression on one exogenous `cens` regressor gives an `MLEResult`. Only it takes `mixed=True`,
    `censoring`, the two variances, `devices` and a stream. Every other model gives a `JointResult`.

    Args:
        formula: such as "y ~ log(cens(x, lower=1, upper=100)) + w". It may hold several `cens` and
            `interval` markers, on either side, in products, polynomials and splines, and in [x ~ z].
        data: a pandas, polars or Arrow frame, a dict of columns, or a `stream` of Parquet files.
        dist: the law of the censored regressor given the other regressors: "normal", "mixture" (of normals)
            or "free" (complete cases). "auto" uses the normal law if the data support it and otherwise the
            free one, and reports errors that do not rest on normality. Where complete cases are inconsistent or
            absent, it chooses between the normal law and a mixture, and the estimates rest on that choice.
        family: the outcome's law: "gaussian", "logit", "probit" or "poisson".
        missing: "drop" leaves out a row whose censored regressor is missing. "keep" takes it as missing at random.
        proxy: the right side of the censored regressor's equation. By default the other regressors.
        censoring: the right side of the mixed model's censoring equation. By default the other regressors.
        regressor_variance: the right side for the censored regressor's log standard deviation.
        error_variance: the right side for the error's log standard deviation.
        components: the size of the mixture, from 1 to 4. By default the BIC chooses it.
        solver: "newton", "lbfgs", an optax optimiser or a jaxopt solver. Newton's method confirms the others' result.
        seed: for the simulation that three or more hidden values in a row need.
        devices: "local" shares the rows among this host's devices. With "all", every host of a `jax.distributed`
            job makes the same call, each with its own rows as `data`.
        weights: the column of sampling weights.
        cluster: the column of cluster ids, which are nested in strata.
        strata: the column of stratum ids.
        cov_type: "robust" for the sandwich, or "hessian".
        missing_codes: values that mean missing: a list for all variables, or a dict of lists by column.
        allow_unconverged: return a fit that did not converge, instead of raising.
    """
    check_choice("dist", dist, ("auto", "normal", "mixture", "free"))
    check_choice("components", components, (None, *range(1, MAX_COMPONENTS + 1)))
    if components is not None and dist != "mixture":
        raise OptionError('components= needs dist="mixture".')
    model = CensoredModel(formula, proxy, censoring, regressor_variance, error_variance, missing_codes)
    survey = SurveyOptions(weights, cluster, strata, cov_type)
    check_devices(devices)
    check_solver(solver)
    if not isinstance(seed, Integral) or seed < 0:
        raise OptionError(f"seed must be a whole number that is not negative, not {seed!r}.")
    if needs_joint_model(formula, family, missing):
        stream = data if isinstance(data, Stream) else None
        variances = {"regressor_variance": regressor_variance, "error_variance": error_variance}
        refuse_in_joint_model({"censoring": censoring, **variances, "devices": devices, "data=stream(...)": stream})
        reader = JointReader(formula, family, proxy, missing, Table(data, missing_codes), caller_scope(), survey)
        joint = prepare_joint(reader, anchor=dist in ("auto", "free"))
        return joint_result(JointEvidence(joint, components and int(components), solver, seed), dist, allow_unconverged)
    if isinstance(data, Stream) or devices == "all":
        sample = prepare_parts(model, data, caller_scope(), survey, devices)
    else:
        sample = exogenous_sample(CensoredReader(model, Table(data, missing_codes), caller_scope(), survey))
        sample = sample.sharded() if devices else sample
    law = "mixture" if dist == "mixture" else "normal"
    evidence = LawEvidence(sample, law, components and int(components), solver)
    result = mle_result(evidence, dist, allow_unconverged)
    if devices == "all":
        # The summary's tests need every host. Running them now lets one host print it alone.
        result.summary()
    return result


def needs_joint_model(formula: str, family: str, missing: str) -> bool:
    check_choice("family", family, FAMILIES)
    check_choice("missing", missing, ("drop", "keep"))
    return family != "gaussian" or missing == "keep" or not has_one_plain_regressor(parse_formula(formula))


def refuse_in_joint_model(options: dict[str, Any]) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise OptionError(
            f"{name} is not supported with this model. It needs a continuous, uncensored outcome and one exogenous "
            'cens() regressor that enters linearly, with missing="drop".'
        )


def exogenous_sample(reader: CensoredReader) -> CensoredSample:
    if reader.endogenous:
        raise FormulaError("This estimator does not take instruments in [x ~ z].")
    return prepare(reader)


def mle_result(evidence: LawEvidence, dist: str, allow_unconverged: bool = False) -> MLEResult:
    """Fit the law that `dist` names or chooses, and label it."""
    sample, data, automatic = evidence.sample, evidence.sample.data, dist == "auto"
    with fitting():
        reason = "it was asked for"
        if automatic:
            against = objection(evidence)
            dist, reason = ("free", against) if against else ("normal", "no test rejects it")
        fit = evidence.free if dist == "free" else evidence.modelled
        notes = require_convergence(fit.solution, allow_unconverged) + ((_BOUNDARY_NOTE,) if fit.boundary else ())
        equations, separation = side_equations(fit)
        guard = automatic and dist == "normal"
        return MLEResult(
            title="Regression with a censored regressor, by maximum likelihood",
            outcome=data.outcome,
            llf=fit.loglik,
            converged=bool(fit.solution.converged),
            rows=data.rows,
            notes=data.notes + notes + separation + ((GUARD_NOTE,) if guard else ()),
            regressor=data.regressor,
            dist=dist,
            reason=reason,
            automatic=automatic,
            components=0 if dist == "free" else component_count(fit.layout),
            mixed="censoring" in equations,
            boundary=fit.boundary,
            _coefficients=guarded(evidence.contrast) if guard else fit.coefficients,
            _equations=equations,
            _survey=data.survey,
            _surface=Surface(fit.likelihood, fit.solution, *fit.outcome_map, fit.inverse, radius=1.0),
            _evidence=evidence,
            _law=FittedLaw(sample, fit.layout, fit.solution.params, fit.covariance),
        )

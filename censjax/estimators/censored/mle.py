"""`mle`: maximum likelihood for a regression with censored regressors or a censored outcome."""

from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Unpack

from censjax.core.likelihood.laws import LAWS
from censjax.core.likelihood.laws.mixture import MAX_COMPONENTS
from censjax.core.solve.solvers import Solver, check_solver
from censjax.errors import OptionError, check_choice
from censjax.estimators.censored.evidence import Evidence
from censjax.estimators.censored.labelling import mle_result
from censjax.inputs.censored.incidental import SmallGroupsError
from censjax.inputs.censored.parts import prepare_parts
from censjax.inputs.censored.sample import prepare
from censjax.inputs.censored.specification import ModelOptions, Specification
from censjax.inputs.files.parquet import Stream
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.options import FitOptions, read_options
from censjax.results.censored.result import MLEResult
from censjax.runtime.devices import check_devices


def mle(
    formula: str,
    data: Any,
    *,
    dist: str = "auto",
    quantile: float | None = None,
    family: str = "gaussian",
    entry: str | None = None,
    missing: str = "drop",
    proxy: str | None = None,
    censoring: str | None = None,
    regressor_variance: str | None = None,
    error_variance: str | None = None,
    components: int | None = None,
    solver: Solver = "newton",
    seed: int = 0,
    devices: str | None = None,
    allow_unconverged: bool = False,
    **shared: Unpack[FitOptions],
) -> MLEResult:
    """Fit a regression with censored or bracketed variables.

    Args:
        formula: such as "y ~ log(cens(x, lower=1, upper=100)) + w". It may hold several `cens` and
            `interval` markers, on either side, in products, polynomials and splines, and in [x ~ z]. Fixed
            effects follow a bar, as in "y ~ cens(x, upper=100) | person + year".
        data: a pandas, polars or Arrow frame, a dict of columns, or a `stream` of Parquet files.
        dist: the law of the hidden values given the other regressors: "normal", "mixture" (of normals), "flexible"
            (in mean, scale and shape) or "free" (complete cases). "auto" assumes the least: complete cases for
            exogenous censored regressors, a quantile regression for an outcome whose limits are known on every row,
            and "flexible" elsewhere.
        quantile: the outcome's quantile to fit. By default a censored outcome gets the median or, if too few rows
            have theirs inside the limits, a quantile further from them.
        family: the outcome's law: "gaussian", "logit", "probit" or "poisson", or for the time to an event
            "weibull" or "cox", as in "cens(time, flag=alive, upper=time) ~ ...".
        entry: the column of the times at which rows come under observation, if that is after time 0.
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
        allow_unconverged: return a fit that did not converge, instead of raising.
        shared: the options of every fit, such as `weights`, `cluster` and `strata`. See `help(censjax.FitOptions)`.
    """
    survey, missing_codes = read_options(mle, shared)
    check_choice("dist", dist, ("auto", *LAWS, "free", "flexible"))
    check_choice("components", components, (None, *range(1, MAX_COMPONENTS + 1)))
    if components is not None and dist != "mixture":
        raise OptionError('components= needs dist="mixture".')
    if quantile is not None and not (isinstance(quantile, Real) and 0 < quantile < 1):
        raise OptionError(f"quantile must lie between 0 and 1, not {quantile!r}. For the median it is 0.5.")
    if quantile is not None and dist != "auto":
        raise OptionError(f'A quantile regression assumes no law, so quantile= cannot go with dist="{dist}".')
    sides = proxy, censoring, regressor_variance, error_variance
    options = ModelOptions(
        formula,
        family,
        missing,
        *sides,
        missing_codes,
        hold_limits=dist == "auto",
        offset=shared.get("offset"),
        entry=entry,
    )
    specification = Specification(options, caller_scope())
    check_devices(devices)
    check_solver(solver)
    if not isinstance(seed, Integral) or seed < 0:
        raise OptionError(f"seed must be a whole number that is not negative, not {seed!r}.")
    if isinstance(data, Stream) or devices == "all":
        sample = prepare_parts(specification, data, survey, dist, devices)
    else:
        table = survey.table(data, missing_codes)
        absorbed = partial(_absorbed, specification, table, survey, "quantile" if quantile else dist, allow_unconverged)
        if parse_formula(formula).effects and (fit := absorbed()):
            return fit
        try:
            sample, _ = prepare(specification, table, survey, dist)
        except SmallGroupsError as error:
            if error.effects and (fit := absorbed(error.effects)):
                return fit
            raise
        sample = replace(sample, reduction=sample.reduction.sharded()) if devices else sample
    evidence = Evidence(sample, components and int(components), solver, int(seed), quantile and float(quantile))
    result = mle_result(evidence, "quantile" if quantile else dist, allow_unconverged)
    if devices == "all":
        # The summary's tests need every host. Running them now lets one host print it alone.
        result.summary()
    return result


def _absorbed(*arguments: Any) -> MLEResult | None:
    from censjax.estimators.censored.absorbed import absorbed_mle

    return absorbed_mle(*arguments)

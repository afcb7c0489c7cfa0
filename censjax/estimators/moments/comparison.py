"""The treatments of missing endogenous variables, side by side."""

from contextlib import suppress
from typing import Any

from censjax.errors import OptionError
from censjax.estimators.moments.baseline import Baseline
from censjax.estimators.moments.labelling import linear_result
from censjax.estimators.moments.nuisance import NuisanceOptions
from censjax.estimators.moments.resident import ResidentChecks
from censjax.estimators.moments.sel import sel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.results.comparison import Comparison
from censjax.results.result import Result

_FOR_MISSING_ROWS = ("response", "auxiliary", "nuisance")


def compare_missing(formula: str, data: Any, **options: Any) -> Comparison:
    """Complete-case 2SLS, validation-sample SEL, inverse-probability weighting and efficient SEL."""
    if "missing" in options or options.get("cov_type") == "hessian":
        raise OptionError(
            "compare tries every treatment of missing values, with robust errors. Leave those options out."
        )
    validation = sel(formula, data, missing="drop", **{k: v for k, v in options.items() if k not in _FOR_MISSING_ROWS})
    model, checks = validation._state.model, validation._state.checks
    checks = checks.on_host() if isinstance(checks, ResidentChecks) else checks
    assert isinstance(model, LinearModel) and isinstance(checks, Baseline)
    efficient = sel(formula, data, **options)

    fits: dict[str, Result] = {"validation": validation}
    notes = efficient.notes
    if absorbed := validation._survey.absorbed:
        notes += ("With absorbed effects, validation is 2SLS, and plain inverse-probability weighting is left out.",)
    elif checks.two_stage:
        fits = {"2sls": linear_result(checks.two_stage, NuisanceOptions("drop"))._replicated()} | fits
    else:
        notes += ("2SLS is left out, since it needs an instrument for each endogenous regressor.",)
    tests = []
    if efficient.missing_data:
        fits |= {} if absorbed else {"ipw": sel(formula, data, missing="ipw", **options)}
        fits["efficient"] = efficient
        with suppress(OptionError):
            tests.append(efficient.response_test())
            notes += ("2sls and validation use the complete cases, and are biased if that test's hypothesis fails.",)
    elif not efficient.rows.missing_share or not absorbed:
        notes += ("Nothing is missing, so the three forms of SEL are the same.",)
    return Comparison(
        title="Treatments of missing endogenous variables",
        term=(*model.endogenous, *reversed(model.regressors))[0],
        baseline="validation",
        tests=tuple(tests),
        notes=notes,
        _fits=fits,
        _facts={"Outcome": model.outcome, "Rows": f"{validation.nobs:,} complete of {efficient.nobs:,}"},
    )

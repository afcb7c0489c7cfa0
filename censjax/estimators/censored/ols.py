"""`ols`: least squares with a censored regressor, and the test for the bias of ignoring the censoring."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from censjax.errors import FormulaError, OptionError, check_choice
from censjax.estimators.censored.refit import LeastSquaresRecipe
from censjax.estimators.censored.treatments import METHODS, Treatments
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import prepare
from censjax.inputs.censored.specification import ModelOptions, Selection, Specification
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.limits import check_memory
from censjax.inputs.options import FitOptions, read_options
from censjax.inputs.rank import compress_columns, redundancy_note, redundant
from censjax.results.censored.ols import OLSResult
from censjax.results.result import Test

_TWO_STAGE_BIAS = {
    "naive": "Naive 2SLS is BIASED: the instruments are correlated with what the censoring hides.",
    "complete_case": "Complete-case 2SLS is BIASED: dropping rows by an endogenous regressor selects on the error.",
}


def ols(
    formula: str,
    data: Any,
    *,
    method: str | None = None,
    substitute: float | str | None = None,
    known_mean: float | str | None = None,
    assume: str | None = None,
    proxy: str | None = None,
    censoring: str | None = None,
    **shared: Unpack[FitOptions],
) -> OLSResult:
    """Fit a regression with a censored regressor by least squares. The options not listed are those of `mle`.

    Args:
        method: "complete_case" (the default), "naive", "dummy", "dummy_interacted", "substitute", "tail_mean"
            or "proxy". With instruments there is no default: "naive" and "complete_case" give biased 2SLS.
        substitute: for "substitute", a number or a column, in the censored column's own units.
            By default the limit, moved outwards by a factor of √2.
        known_mean: for "tail_mean" and "proxy", the mean of the hidden values on the formula's scale,
            as a number or a column. Without it the mean is estimated, and the errors allow for that.
        assume: what the estimate of that mean rests on: a "normal" regressor (the default), or censoring
            that is "independent" of the regressor's value.
    """
    survey, missing_codes = read_options(ols, shared)
    check_choice("method", method, (None, *METHODS))
    check_choice("assume", assume, (None, "normal", "independent"))
    uses_mean = method in ("tail_mean", "proxy")
    estimates_mean = uses_mean and known_mean is None
    for option, value, applies in (
        ("substitute", substitute, method == "substitute"),
        ("known_mean", known_mean, uses_mean),
        ("assume", assume, estimates_mean),
        ("proxy", proxy, estimates_mean),
        ("censoring", censoring, estimates_mean and assume != "independent"),
    ):
        if value is not None and not applies:
            raise OptionError(f"{option}= has no effect with method={method or 'complete_case'!r} and these options.")

    options = ModelOptions(
        formula, proxy=proxy, censoring=censoring, missing_codes=missing_codes, offset=shared.get("offset")
    )
    specification = Specification(options, caller_scope())
    if specification.endogenous and method not in ("naive", "complete_case"):
        raise OptionError(
            "With a censored endogenous regressor, least squares has no consistent form. To see a biased 2SLS "
            'estimate, ask for method="naive" or method="complete_case".'
        )
    table, method = survey.table(data, missing_codes), method or "complete_case"
    if parse_formula(formula).effects and not specification.endogenous:
        from censjax.estimators.censored.absorbed import LeastSquaresWithin, can_absorb

        if can_absorb(method, known_mean):
            return LeastSquaresWithin.of(specification, table, survey, substitute, known_mean).result(method)
    sample, selection = prepare(specification, table, survey, "free")
    check_memory(sample.moments.rows, len(sample.order), "ols")
    return ols_result(Treatments(sample, substitute, known_mean, assume or "normal"), selection, method)


def ols_result(treatments: Treatments, selection: Selection, method: str) -> OLSResult:
    sample, data, regressor = treatments.sample, treatments.data, treatments.regressor
    lawless = method in ("complete_case", "naive")
    used = method if lawless or not data.complete.all() else "naive"
    stated, names, dropped = treatments.stated(used, selection), [], []
    if used in ("dummy", "dummy_interacted") and stated is not None:
        design = treatments.dummy_design(used, stated)
        dropped = redundant(*compress_columns(design, data.survey.weights))
        names = [name for name in design if name not in dropped]
    (fit, influence), endogenous = treatments.fitted(used, stated, names), sample.model.endogenous
    notes = (redundancy_note(dropped),) if dropped else ()
    dummies = tuple(name for name in fit.names if name not in sample.order)
    subject = "Regression" + " with censored data" * bool(regressor)
    return OLSResult(
        title=f"{subject}, by {'BIASED 2SLS' if endogenous else 'least squares'}",
        outcome=data.names[-1],
        llf=np.nan if endogenous or method == "proxy" else fit.loglik,
        converged=True,
        rows=sample.complete_account if method == "complete_case" else data.rows,
        notes=data.notes + notes + ((_TWO_STAGE_BIAS[method],) if endogenous else ()),
        regressor=regressor,
        method=method,
        description=METHODS[method] + treatments.source(method),
        _coefficients=treatments.coefficients(fit, influence),
        _find_influence=partial(replace(treatments).influence, used, stated, fit.names),
        _recipe=LeastSquaresRecipe(sample, lawless, replace(treatments), used, stated, fit.names),
        _regressors=CensoredRegressors(sample.specification, sample, method == "naive", dummies),
        _survey=data.survey.among([fit.weights > 0]).of_regression(fit.rows, len(fit.names)),
        _surface=fit.surface,
    )._replicated(None if endogenous or used == "proxy" or (used == "tail_mean" and stated is None) else fit.moves)


def censoring_bias_test(
    formula: str,
    data: Any,
    *,
    terms: Sequence[str] | str | None = None,
    **shared: Unpack[FitOptions],
) -> Test:
    """The Hausman test that taking the limits for true values biases no coefficient, or none of `terms`."""
    survey, missing_codes = read_options(censoring_bias_test, shared)
    specification = Specification(ModelOptions(formula, offset=shared.get("offset")), caller_scope())
    if specification.endogenous:
        raise FormulaError("This test rests on complete cases, which are inconsistent with an endogenous regressor.")
    table = survey.table(data, missing_codes)
    if parse_formula(formula).effects:
        from censjax.estimators.censored.absorbed import LeastSquaresWithin

        contrast = LeastSquaresWithin.of(specification, table, survey).bias_contrast()
    else:
        contrast = Treatments(prepare(specification, table, survey, "free")[0]).bias_contrast()
    return contrast.test(contrast.complete.names if terms is None else terms)

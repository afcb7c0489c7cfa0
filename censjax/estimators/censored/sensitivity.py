"""`sensitivity`: how an estimate moves with the censoring limit, or with the chance of independent censoring."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from censjax.errors import DataError, OptionError, check_choice
from censjax.estimators.censored.default import default_evidence
from censjax.estimators.censored.evidence import Evidence
from censjax.estimators.censored.labelling import mle_result
from censjax.inputs.censored.incidental import SmallGroupsError
from censjax.inputs.censored.sample import Sample, prepare
from censjax.inputs.censored.specification import ModelOptions, Selection, Specification
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.options import FitOptions, read_options
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table


def sensitivity(
    formula: str,
    data: Any,
    *,
    lower: Sequence[float] | None = None,
    upper: Sequence[float] | None = None,
    independent: Sequence[float] | None = None,
    variable: str | None = None,
    term: str | None = None,
    family: str = "gaussian",
    missing: str = "drop",
    proxy: str | None = None,
    censoring: str | None = None,
    regressor_variance: str | None = None,
    error_variance: str | None = None,
    **shared: Unpack[FitOptions],
) -> pd.DataFrame:
    """Refit a model at each of several values. The options not listed are those of `mle`.

    Args:
        lower, upper: limits, in the column's own units, to use in place of the formula's.
        independent: probabilities at which to fix independent censoring, for every row.
        variable: whose limit or censoring moves, if the formula marks several.
        term: the coefficient to report. By default the first that holds a censored regressor, or else the first slope.

    Returns:
        One row a value, with the default's coefficient (`estimate`, and the `law` chosen),
        under the normal law and from complete cases. A fit that fails, or does not exist, leaves NaN.
    """
    survey, missing_codes = read_options(sensitivity, shared)
    given = {n: v for n, v in (("lower", lower), ("upper", upper), ("independent", independent)) if v is not None}
    if len(given) != 1:
        raise OptionError("Give exactly one of lower=, upper= and independent=, as a list of values.")
    ((option, listed),) = given.items()
    values = np.atleast_1d(listed)
    if values.ndim != 1 or not values.size or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise OptionError(f"{option} must be a list of finite numbers, not {listed!r}.")
    if option == "independent" and not ((values >= 0) & (values < 1)).all():
        raise OptionError("independent= takes probabilities from 0 to under 1.")

    options = ModelOptions(formula, family, missing, proxy, censoring, regressor_variance, error_variance)
    options, table, scope = (
        replace(options, offset=shared.get("offset")),
        survey.table(data, missing_codes),
        caller_scope(),
    )
    specification, rows = Specification(options, scope), []
    j, written = specification.limited(variable), specification.select(table, survey)
    for value in values.tolist():
        change: Any = {"independent": (j, value)} if option == "independent" else {"moved_limit": (j, option, value)}
        moved = Specification(replace(options, **change), scope)
        _refuse_uncovered_codes(written, moved.select(table, survey), j, value)
        absorbed = parse_formula(formula).effects and _absorbed_row(moved, table, survey, j, term)
        rows.append(absorbed or _row(*prepare(moved, table, survey, "auto"), j, term))
    return pd.DataFrame(rows, index=pd.Index(values, name=option))


def _refuse_uncovered_codes(written: Selection, moved: Selection, j: int, value: float) -> None:
    """A limit may move outwards only if the data hold true values beyond the written one."""
    for side in (-1, 1):
        was, now = (written.mask.keep & (selection.readings[j].side == side) for selection in (written, moved))
        freed = was & ~now
        if freed.any() and np.ptp(moved.readings[j].values[was]) == 0:
            raise DataError(
                f"The censored rows all hold one code, so a limit of {value:g} would take "
                f"{freed.sum():,} of them for true values."
            )


def _absorbed_row(
    specification: Specification, table: Table, survey: SurveyOptions, j: int, term: str | None
) -> dict[str, Any] | None:
    """The default alone, if it absorbs the formula's effects."""
    from censjax.estimators.censored.absorbed import absorbed_default

    if (fit := absorbed_default(specification, table, survey)) is None:
        return None
    names, selection = tuple(fit.params.index), specification.select(table, survey)
    own = specification.markers[j].name
    check_choice("term", name := term or (own if own in names else names[0]), names)
    censored = np.mean(selection.mask.select(selection.readings[j].side) != 0)
    return {"censored": censored, "estimate": fit.params[name], "std_error": fit.bse[name], "law": fit.dist}


def _row(sample: Sample, selection: Selection, j: int, term: str | None) -> dict[str, Any]:
    evidence = Evidence(sample)
    default = mle_result(default_evidence(evidence, selection), "auto")
    own = [name for name in sample.interest if name == sample.data.names[j]]
    check_choice("term", name := term or [*own, *sample.interest, *sample.order[1:], *sample.order][0], sample.order)
    row = {"censored": np.mean(sample.data.variables[j].side != 0), "estimate": default.params[name]}
    row |= {"std_error": default.bse[name], "law": default.dist}
    row |= {"quantile": default.quantile or np.nan} if sample.moments.kinds[-1, 1:].any() else {}
    for label, dist in (("normal", "normal"), ("complete_case", "free")):
        found = dict.fromkeys([label, f"{label}_std_error", "normal_llf"][: 2 + (dist == "normal")], np.nan)
        exists = dist == "normal" or (default.regressors and not sample.unanchored)
        with suppress(SmallGroupsError):
            if exists and (fit := mle_result(evidence, dist, allow_unconverged=True)).converged:
                found = dict(zip(found, (fit.params[name], fit.bse[name], fit.llf), strict=False))
        row |= found
    return row

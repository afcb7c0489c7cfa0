"""`sensitivity`: how an estimate moves with the censoring limit, or with the chance of independent censoring."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import DataError, OptionError
from censjax.estimators.law_choice import LawEvidence
from censjax.estimators.mle import exogenous_sample, mle_result
from censjax.inputs.censored_data import CensoredModel, CensoredReader
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table


def sensitivity(
    formula: str,
    data: Any,
    *,
    lower: Sequence[float] | None = None,
    upper: Sequence[float] | None = None,
    independent: Sequence[float] | None = None,
    proxy: str | None = None,
    censoring: str | None = None,
    regressor_variance: str | None = None,
    error_variance: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    cov_type: str = "robust",
    missing_codes: MissingCodes = None,
) -> pd.DataFrame:
    """Refit a model at each of several values. The options not listed are those of `mle`.

    Args:
        lower, upper: limits, in the column's own units, to use in place of the formula's.
        independent: probabilities at which to fix independent censoring, for every row.

    Returns:
        One row a value, with the censored regressor's coefficient by default (`estimate`, and the `law` chosen),
        under the normal law and from complete cases. A normal fit that fails leaves NaN.
    """
    given = {n: v for n, v in (("lower", lower), ("upper", upper), ("independent", independent)) if v is not None}
    if len(given) != 1:
        raise OptionError("Give exactly one of lower=, upper= and independent=, as a list of values.")
    ((option, listed),) = given.items()
    values = np.atleast_1d(listed)
    if values.ndim != 1 or not values.size or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise OptionError(f"{option} must be a list of finite numbers, not {listed!r}.")
    if option == "independent" and (censoring is not None or not ((values >= 0) & (values < 1)).all()):
        raise OptionError("independent= takes probabilities from 0 to under 1, and replaces censoring=.")

    model = CensoredModel(formula, proxy, censoring, regressor_variance, error_variance)
    table, scope, survey = Table(data, missing_codes), caller_scope(), SurveyOptions(weights, cluster, strata, cov_type)
    written, rows = CensoredReader(model, table, scope, survey), []
    for value in values.tolist():
        moved = (
            replace(model, independent=value)
            if option == "independent"
            else replace(model, moved_limit=(option, value))
        )
        reader = CensoredReader(moved, table, scope, survey)
        _refuse_uncovered_codes(written, reader, value)
        rows.append(_row(LawEvidence(exogenous_sample(reader))))
    return pd.DataFrame(rows, index=pd.Index(values, name=option))


def _refuse_uncovered_codes(written: CensoredReader, moved: CensoredReader, value: float) -> None:
    """A limit may move outwards only if the data hold true values beyond the written one."""
    for side in (-1, 1):
        was, now = (written.mask.keep & (reader.reading.side == side) for reader in (written, moved))
        freed = was & ~now
        if freed.any() and np.ptp(moved.reading.values[was]) == 0:
            raise DataError(
                f"The censored rows all hold one code, so a limit of {value:g} would take "
                f"{freed.sum():,} of them for true values."
            )


def _row(evidence: LawEvidence) -> dict[str, Any]:
    data, default = evidence.sample.data, mle_result(evidence, "auto")
    name = data.regressor
    row = {"censored": np.mean(data.side != 0), "estimate": default.params[name], "std_error": default.bse[name]}
    row["law"] = default.dist
    for label, dist in (("normal", "normal"), ("complete_case", "free")):
        fit = mle_result(evidence, dist, allow_unconverged=True)
        found = {label: fit.params[name], f"{label}_std_error": fit.bse[name]}
        if dist == "normal":
            found["normal_llf"] = fit.llf
        row |= found if fit.converged else dict.fromkeys(found, np.nan)
    return row

"""`pool`: Rubin's rules, for the fits of a survey's implicates or of any other imputed copies."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from censjax.errors import ConvergenceError, OptionError
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.records import dumps
from censjax.inputs.rows import RowAccount
from censjax.inputs.survey import Survey
from censjax.results.estimate import Estimate
from censjax.results.moments.ratios import Ratios
from censjax.results.pooled import PooledResult, Variances
from censjax.results.result import Coefficients, Result

_WEAK = (
    "The instruments are weak in some copies. Rubin's rules take the estimates to be normal, so the intervals mislead."
)
_SAME = "Every copy gave the same estimates, so nothing in this model was imputed, or one copy was fitted each time."


class _Copy(NamedTuple):
    """What is kept of one fit. `estimand` holds the facts on which all the copies must agree."""

    estimates: pd.Series
    covariance: pd.DataFrame
    estimand: dict[str, Any]
    method: str
    rows: RowAccount
    survey: Survey
    notes: tuple[str, ...] = ()
    regressors: Any = None


def pool(fits: Iterable[Any]) -> PooledResult:
    """Combine the fits of one model to several imputed copies of the data, by Rubin's rules.

    Args:
        fits: two or more, in a list, a dict or a generator. They may be censjax's, or those of statsmodels or
            linearmodels.
    """
    if not isinstance(fits, Iterable) or isinstance(fits, str | pd.DataFrame):
        raise OptionError(f"pool takes a list of fits, one for each imputed copy, not a {type(fits).__name__}.")
    copies = [_read(fit, place) for place, fit in enumerate(fits.values() if isinstance(fits, Mapping) else fits, 1)]
    _check_alike(copies)
    names, count = list(copies[0].estimates.index), len(copies)
    estimates = np.array([copy.estimates[names] for copy in copies])
    within = np.mean([copy.covariance.loc[names, names] for copy in copies], axis=0)
    between = np.atleast_2d(np.cov(estimates.T)) * (1 + 1 / count)
    complete_df = min((copy.survey.df for copy in copies if copy.survey.df), default=None)
    variances = Variances(within, between, count, complete_df)
    coefficients = Coefficients(tuple(map(str, names)), estimates.mean(axis=0), within + between)

    sizes = [sum(copy.rows.used.values()) for copy in copies]
    smallest, df = copies[int(np.argmin(sizes))], max(int(variances.df(np.eye(len(names))).min()), 1)
    notes = [
        *dict.fromkeys(note for copy in copies for note in copy.notes),
        *[_SAME] * (not np.ptp(estimates, axis=0).any()),
    ]
    if min(sizes) < max(sizes):
        notes.append(f"The copies use {min(sizes):,} to {max(sizes):,} rows. The counts shown are the smallest copy's.")
    description = f"{smallest.survey.description.partition('; t with')[0]}, plus the variance between the copies"
    return PooledResult(
        title="Pooled fits of imputed data",
        outcome=smallest.estimand["outcome"],
        llf=np.nan,
        converged=True,
        rows=smallest.rows,
        notes=tuple(notes),
        family=smallest.estimand.get("family", ""),
        _coefficients=coefficients,
        _survey=replace(smallest.survey, source=None, df=df, description=description),
        _surface=Ratios(coefficients, np.zeros(len(names)), 0.0, df).surface,
        _variances=variances,
        _regressors=_shared_regressors(copies),
        _estimator=" or ".join(dict.fromkeys(copy.method for copy in copies)),
    )


def _read(fit: Any, place: int) -> _Copy:
    if not getattr(fit, "converged", True) or not (getattr(fit, "mle_retvals", None) or {}).get("converged", True):
        raise ConvergenceError(f"Fit {place} did not converge, so it cannot be pooled.")
    copy = _own(fit) if isinstance(fit, Estimate) else _foreign(fit, place)
    if not np.isfinite(copy.estimates).all() or not np.isfinite(copy.covariance.to_numpy()).all():
        raise OptionError(f"Fit {place} has estimates or errors that are not finite, so it cannot be pooled.")
    return copy


def _own(fit: Estimate) -> _Copy:
    estimand = {name: getattr(fit, name, None) for name in ("outcome", "quantile")}
    estimand["family"] = getattr(fit, "family", "gaussian")
    notes = fit.notes + (_WEAK,) * getattr(fit, "weak_instruments", False)
    facts = fit.table_facts()
    survey = fit._survey if isinstance(fit, Result) else _design(facts["Standard errors"], fit.df_inference)
    regressors = None if "Absorbed" in fit.facts() else getattr(fit, "_regressors", None)
    # A variance equation changes a binary outcome's chance, which the coefficients alone then do not give.
    if isinstance(regressors, CensoredRegressors) and regressors.specification.options.error_variance:
        regressors = None
    own = fit.rows, survey, notes, regressors and regressors.without_rows()
    return _Copy(fit.params, fit.cov_params(), estimand, facts["Method"], *own)


def _design(kind: str, df: int | None) -> Survey:
    """For a fit whose rows are not at hand."""
    none = np.zeros(0)
    return Survey(none, None, None, kind, df, none.astype(bool), pd.RangeIndex(0), kind)


def _shared_regressors(copies: list[_Copy]) -> Any:
    """The first copy's, if every copy learnt the same levels and knots."""
    if all(copy.regressors for copy in copies):
        with suppress(OptionError):
            if len({dumps(copy.regressors.encoder.memory) for copy in copies}) == 1:
                return copies[0].regressors
    return None


def _foreign(fit: Any, place: int) -> _Copy:
    """A result of statsmodels, or one of linearmodels, whose covariance is an attribute."""
    if not hasattr(fit, "params") or not (hasattr(fit, "cov_params") or hasattr(fit, "cov")):
        raise OptionError(f"pool takes fits with params and cov_params(), but item {place} is a {type(fit).__name__}.")
    model, covariance = getattr(fit, "model", None), fit.cov_params() if hasattr(fit, "cov_params") else fit.cov
    names = list(fit.params.index if isinstance(fit.params, pd.Series) else getattr(model, "exog_names", None) or ())
    if np.shape(fit.params) != (len(names),):
        raise OptionError(f"Fit {place} does not have one name for each coefficient. Fit it from a frame or a formula.")
    outcome = getattr(model, "endog_names", None)
    outcome = outcome if isinstance(outcome, str) else "y"
    rows = int(getattr(fit, "nobs", None) or len(getattr(model, "endog", ())))
    takes_t = getattr(fit, "use_t", False) or getattr(fit, "debiased", False)
    df = int(getattr(fit, "df_resid_inference", fit.df_resid)) if takes_t else None
    survey = _design(str(getattr(fit, "cov_type", "its own")), df)
    estimates, method = pd.Series(np.asarray(fit.params), names), type(model).__name__
    covariance = pd.DataFrame(np.asarray(covariance), names, names)
    estimand = {"outcome": outcome, "kind of model": method}
    return _Copy(estimates, covariance, estimand, method, RowAccount((("fitted", rows),), ()), survey)


def _check_alike(copies: list[_Copy]) -> None:
    if len(copies) < 2:
        raise OptionError(f"pool needs the fits of at least 2 copies, and got {len(copies)}.")
    first = copies[0]
    for place, copy in enumerate(copies[1:], 2):
        for fact in (fact for fact, value in first.estimand.items() if copy.estimand.get(fact) != value):
            advice = " Pass the same quantile= to each fit." * (fact == "quantile")
            raise OptionError(
                f"Fits 1 and {place} differ in their {fact}: {first.estimand[fact]!r} and "
                f"{copy.estimand.get(fact)!r}. Only fits of one model can be pooled.{advice}"
            )
        if odd := first.estimates.index.symmetric_difference(copy.estimates.index, sort=False).tolist():
            raise OptionError(
                f"Only one of fits 1 and {place} has {', '.join(map(str, odd))}. Every copy must give the same "
                "coefficients. If a rare category is absent from some, merge it with another."
            )

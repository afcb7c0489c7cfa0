"""The result of a model for the time to an event."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.likelihood.families import Cox
from censjax.core.likelihood.quantile import OutcomeIndex
from censjax.errors import OptionError
from censjax.inputs.censored.follow_up import FollowUp
from censjax.results.censored.predictions import FittedRows, labelled
from censjax.results.censored.result import MLEResult, named


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SurvivalResult(MLEResult):
    """A fit with `family="weibull"` or `family="cox"`. Its coefficients are log hazard ratios.

    `predict` gives the mean time of a Weibull model, and the relative hazard of a Cox model.
    """

    @property
    def events(self) -> int:
        """The rows in the fit whose time is seen."""
        counts, likelihood = self._sample.moments.counts, self._fit.likelihood
        return sum(count for pattern, count in counts.items() if likelihood.counts(pattern) and not pattern.outcome)

    def survival(self, times: Any, data: Any = None) -> pd.DataFrame:
        """The chance of outliving each of the `times`, in a column each. A row that hides a regressor gets NaN."""
        times = np.atleast_1d(times)
        if times.ndim != 1 or times.dtype.kind not in "iuf" or not np.isfinite(times).all():
            raise OptionError("times must be a list of finite numbers.")
        rows, family, follow_up = FittedRows.of(self._fit, data, False), self._fit.model.family, self._follow_up
        if isinstance(family, Cox) and follow_up.pooled:
            baseline = family.ratios(self._scalars) @ follow_up.pooled.until(times)
        else:
            baseline = np.maximum(times, 0.0) ** family.reported(self._scalars)["shape"]
        chances = np.exp(-_relative_hazards(rows)[:, None] * baseline)
        return named(labelled(rows.data, chances, pd.Index(times, name="time")), self.dist)

    def residuals(
        self, data: Any = None, interval: bool | str = False, alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """For a Cox model these are martingale residuals: a row's event less its cumulative hazard."""
        if not isinstance(family := self._fit.model.family, Cox):
            return super().residuals(data, interval, alpha)
        if interval:
            raise OptionError("A Cox model has martingale residuals, which have no intervals.")
        rows = FittedRows.of(self._fit, data)
        baseline = family.ratios(self._scalars) @ (rows.data.timing["exposure"] - rows.data.timing.get("entry", 0.0))
        values = ~rows.data.y.hidden - _relative_hazards(rows) * baseline
        return named(labelled(rows.data, values[:, None], ["residual"]).iloc[:, 0], self.dist)

    def marginal_effects(self, over: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The average derivatives of a Weibull model's mean time."""
        if self.family == "cox":
            raise OptionError("A Cox model has no mean time to take effects on. Use tidy(exponentiate=True).")
        return super().marginal_effects(over, alpha)

    @property
    def _has_plain_residuals(self) -> bool:
        return not isinstance(self._fit.model.family, Cox)

    @property
    def _follow_up(self) -> FollowUp:
        follow_up = self._sample.specification.follow_up
        assert follow_up is not None
        return follow_up

    @property
    def _scalars(self) -> dict[str, np.ndarray]:
        return {name: part[0] for name, part in self._fit.parts.items()}

    def _facts(self) -> Mapping[str, str]:
        entry = self._sample.specification.options.entry
        return {"Events": f"{self.events:,}", **({"Entry": entry} if entry else {}), **super()._facts()}

    def _beside_the_normal_law(self) -> str:
        return "" if self._all_seen else super()._beside_the_normal_law()


def _relative_hazards(rows: FittedRows) -> np.ndarray:
    return np.exp(rows.evaluate(lambda row: None if row.hidden else OutcomeIndex(row)).ravel())

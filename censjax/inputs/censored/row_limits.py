"""Limits that differ by row: completing them where only the censored rows state one, and controlling for them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import namespace
from censjax.inputs.censored.observations import Limit
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.formula.markers import Reading

_MOST_KNOTS = 8
# Limits that differ by less than this share of the variable's spread are one limit, stored with rounding.
_SAME = 1e-6


def usual_limits(reading: Reading, kept: np.ndarray) -> dict[int, float]:
    """By side, the median of the limits, in the column's own units, if some rows do not state theirs."""
    stated = {end: limit[kept] for end, limit in reading.limits.items() if np.ndim(limit)}
    known = {end: limit[~np.isnan(limit)] for end, limit in stated.items() if np.isnan(limit).any()}
    return {end: float(np.quantile(limit, 0.5, method="nearest")) for end, limit in known.items() if len(limit)}


def with_common_limits(reading: Reading, usual: dict[int, float]) -> Reading:
    """Give every row the usual limit. A row that contradicts it gets NaN, which says that no limit is common."""
    limits, xp = dict(reading.limits), namespace(reading.values)
    for end, at in usual.items():
        own = limits.get(end, np.nan)
        agrees = xp.where(xp.isnan(own), end * (reading.values - at) <= 0, xp.isclose(own, at, rtol=_SAME, atol=0))
        limits[end] = xp.where(agrees | xp.isnan(reading.values), at, np.nan)
    return replace(reading, limits=limits)


def with_usual_limits(reading: Reading, usual: dict[int, float]) -> Reading:
    """Give every row the usual limit, so that only the transform around the marker makes the limits differ."""
    return replace(reading, limits={**reading.limits, **usual})


class LimitCurve(NamedTuple):
    """A linear spline in a regressor's limit. `open_rows` says whether some rows have no limit at all."""

    centre: float
    knots: np.ndarray
    open_rows: bool

    @classmethod
    def of(cls, limit: Limit, complete: np.ndarray, spread: float) -> "LimitCurve | None":
        """None if the complete rows share one limit."""
        if not np.ndim(limit.value):
            return None
        limited = _limited(limit)[complete]
        if not len(values := limit.value[complete][limited]):
            return None
        varies = np.ptp(values) > _SAME * spread
        if not varies and limited.all():
            return None
        # The knots grow in number with the rows, so that what the spline misses stays small beside the errors.
        levels = np.linspace(0, 1, 2 + min(int(len(values) ** 0.25 / 2), _MOST_KNOTS))
        knots = np.unique(np.quantile(values, levels, method="averaged_inverted_cdf"))[:-1]
        return cls(float(np.median(values)), knots if varies else knots[:0], not limited.all())

    def design(self, limit: Limit, name: str, rows: int) -> NamedColumns:
        xp = namespace(limit)
        limited = xp.broadcast_to(_limited(limit), (rows,))
        values = xp.where(limited, limit.value, self.centre)
        columns = [values - self.centre] * bool(len(self.knots)) + [xp.maximum(values - k, 0.0) for k in self.knots[1:]]
        return {f"{name}[{place}]": column for place, column in enumerate(columns + [1.0 * limited] * self.open_rows)}


def _limited(limit: Limit) -> np.ndarray:
    return (limit.side != 0) & namespace(limit).isfinite(limit.value)

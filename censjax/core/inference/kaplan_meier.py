"""The weighted Kaplan-Meier estimate of a law whose low values are hidden by limits that differ by row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A chance that misses a level by less than this is rounding, and reaches it.
_ROUNDING = 1e-11


class StepLaw(NamedTuple):
    """A law with the chance `edges[i + 1] - edges[i]` at `points[i]`. An infinite point holds what a limit hides.

    Attributes:
        influence: gives each row's weighted effect (n,) on one of the edges.
    """

    points: np.ndarray
    edges: np.ndarray
    influence: Callable[[int], np.ndarray]

    def place(self, level: float) -> int:
        """That of the least point with at least this chance at or below it, for a level in (0, 1]."""
        return int(np.searchsorted(self.edges[1:], max(level - _ROUNDING, _ROUNDING)))

    def mirrored(self) -> "StepLaw":
        """The law of minus the variable."""
        last = len(self.edges) - 1
        return StepLaw(-self.points[::-1], 1 - self.edges[::-1], lambda edge: -self.influence(last - edge))


def reverse_kaplan_meier(values: np.ndarray, hidden: np.ndarray, weights: np.ndarray) -> StepLaw:
    """A `hidden` row (n,) has its limit for a value, and lies below a measured row with that same value."""
    points = np.unique(values[~hidden])
    # A row is at risk from the first point at or above its value. One that is above them all never is.
    first, count = np.searchsorted(points, values), len(points)
    found, censored = (np.bincount(first, weights * own, count + 1)[:count] for own in (~hidden, hidden))
    lower = np.cumsum(censored) + np.r_[0.0, np.cumsum(found)[:-1]][:count]
    at_risk = lower + found
    below = np.cumprod((lower / at_risk)[::-1])[::-1]

    def influence(edge: int) -> np.ndarray:
        if not 0 < edge <= count or not below[point := edge - 1]:
            return np.zeros(len(values))
        inverse = np.r_[np.zeros(point), 1 / lower[point:], 0.0]
        gains = np.cumsum((inverse * np.r_[found / at_risk, 0.0])[::-1])[::-1]
        return below[point] * weights * (gains[first] - ~hidden * inverse[first])

    return StepLaw(np.r_[-np.inf, points], np.r_[0.0, below, 1.0], influence)

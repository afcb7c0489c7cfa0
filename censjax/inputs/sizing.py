"""How large SEL's automatic neighbourhoods should be."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

SMALLEST = 20
"""The fewest complete rows, for each moment, that an automatic neighbourhood holds."""


@dataclass(frozen=True)
class Sizing:
    """What the size of the neighbourhoods depends on.

    Attributes:
        weights: (n,) the sampling weights.
        observed: (n,) True on the complete rows.
        moments: q.
        parameters: p.
        features: (f, n) what the neighbourhoods should resolve, such as the size of the residuals.
    """

    weights: np.ndarray
    observed: np.ndarray
    moments: int
    parameters: int
    features: np.ndarray

    @cached_property
    def effective_rows(self) -> float:
        """Kish's effective number of complete rows."""
        weights = self.weights * self.observed
        return float(weights.sum() ** 2 / (weights @ weights))

    @property
    def smallest(self) -> float:
        """The fewest rows, complete or not, that a neighbourhood should hold."""
        return SMALLEST * self.moments * len(self.weights) / self.effective_rows

    @property
    def resolution(self) -> float:
        """About how many independent neighbourhoods to aim at. Each acts like one more instrument."""
        return max(0.5 * (self.effective_rows / self.moments) ** 0.4, 2.0)

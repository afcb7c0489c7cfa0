"""How large SEL's automatic neighbourhoods should be."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from censjax.core.inference.sandwich import Grouping

SMALLEST = 20
"""The fewest effective rows, for each moment, that an automatic neighbourhood holds."""


@dataclass(frozen=True)
class Sizing:
    """What the size of the neighbourhoods depends on.

    Attributes:
        weights: (n,) the sampling weights.
        observed: (n,) True on the complete rows.
        moments: q.
        parameters: p.
        marks: (n,) a column that no recoding changes, which settles what the conditioning variables leave open.
        design_effect: how many rows of a neighbourhood are worth one, because they share clusters.
        residuals: (q, n) the moments at a pilot estimate, if there is one yet.
        first_stage: (f, n) what the excluded instruments add to a linear fit of the endogenous regressors,
            as canonical variates with the strongest first.
        unexplained: (f, n) what a linear first stage leaves of the same combinations.
        cautious: whether to use the widest neighbourhoods, after a fit with others has failed.
    """

    weights: np.ndarray
    observed: np.ndarray
    moments: int
    parameters: int
    marks: np.ndarray
    design_effect: float = 1.0
    residuals: np.ndarray | None = None
    first_stage: np.ndarray | None = None
    unexplained: np.ndarray | None = None
    cautious: bool = False

    @property
    def features(self) -> np.ndarray:
        """(f, n) what the neighbourhoods should resolve."""
        sizes = None if self.residuals is None else np.abs(self.residuals)
        return np.vstack([np.empty((0, len(self.weights))), *(f for f in (sizes, self.unexplained) if f is not None)])

    @cached_property
    def skew_effect(self) -> float:
        """A skewed moment needs more rows: its local mean and variance move together, which biases the estimate."""
        worst = 0.0
        for moment in () if self.residuals is None else self.residuals:
            squares = moment * moment
            worst = max(worst, (squares @ moment) ** 2 * len(moment) / max(squares.sum() ** 3, 1e-300))
        return 1 + min(max(worst - 1, 0.0), 40.0) / 4

    @cached_property
    def effective_rows(self) -> float:
        """Kish's effective number of complete rows, less what clusters and skew cost."""
        weights = self.weights * self.observed
        return float(weights.sum() ** 2 / (weights @ weights) / self.design_effect / self.skew_effect)

    def effective_counts(self, cells: np.ndarray) -> np.ndarray:
        """The effective rows of each cell, for each moment."""
        return np.bincount(cells, self.observed) * self.effective_rows / self.observed.sum() / self.moments

    @property
    def smallest(self) -> float:
        """The fewest rows, complete or not, that a neighbourhood should hold."""
        return len(self.weights) * min(SMALLEST * self.moments / self.effective_rows, 0.25)

    @property
    def resolution(self) -> float:
        """About how many independent neighbourhoods to aim at. Each acts like one more instrument."""
        return 2.0 if self.cautious else max(0.5 * (self.effective_rows / self.moments) ** 0.4, 2.0)


def design_effect(columns: Iterable[np.ndarray], clusters: Grouping | None) -> float:
    """1 + (m - 1) r, for clusters of m rows and the largest correlation r of a conditioning variable within them."""
    if clusters is None:
        return 1.0
    sizes = np.bincount(clusters.ids)
    rows, correlation = len(clusters.ids), 0.0
    for column in columns if rows > len(sizes) else ():
        within = column - (np.bincount(clusters.ids, column) / sizes)[clusters.ids]
        if column.var() > 0:
            correlation = max(correlation, 1 - within @ within / (rows - len(sizes)) / column.var())
    return float(1 + (sizes @ sizes / rows - 1) * correlation)

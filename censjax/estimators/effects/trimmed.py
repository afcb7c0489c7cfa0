"""Honoré's trimmed least squares, for a censored outcome in small groups.

Two rows of one group have the same effect. Their residuals are censored at different points, so both are censored again
to the range that they share. If their errors are alike, the difference of the two then has a mean of zero, whatever
the errors' law. With no censoring this is least squares within the groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from censjax.core.solve.newton import Derivatives
from censjax.errors import DataError
from censjax.estimators.effects.slopes import Slopes, climb, whitened
from censjax.inputs.effects import Factor
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.within import Within

MOST_PAIRS = 200_000_000


def trimmed_least_squares(
    y: np.ndarray, ends: tuple[np.ndarray, np.ndarray], design: NamedColumns, groups: Factor, weights: np.ndarray
) -> Slopes:
    """`ends` (n,) are those of the range in which each row's outcome is seen."""
    sizes = groups.totals()
    if (pairs := sizes @ (sizes - 1) // 2) > MOST_PAIRS:
        raise DataError(f"The levels of {groups.name} hold {pairs:,} pairs of rows, and the limit is {MOST_PAIRS:,}.")
    (columns, jacobian), left = whitened(design, weights), Within([groups], weights)(y)
    scale = np.sqrt(left**2 @ weights / weights.sum())
    # With the largest groups first, the rows that have a partner so many places on are a first part of them all.
    order = np.lexsort((groups.codes, -sizes[groups.codes]))
    outcomes = np.array([left, *(end - y + left for end in ends)])[:, order] / scale
    rooted = weights / np.sqrt(groups.totals(weights))[groups.codes]
    objective = TrimmedSquares(
        outcomes, columns[:, order], groups.codes[order], sizes[groups.codes[order]], rooted[order]
    )
    surface = climb(objective, columns @ (left * weights) / weights.sum() / scale, len(y), scale * jacobian, design)
    scores = np.empty_like(columns)
    scores[:, order] = objective.scores(surface.best.params)
    return Slopes(surface, surface.jacobian @ surface.bread @ scores, np.nan)


@dataclass(frozen=True)
class TrimmedSquares:
    """An objective, on rows that are sorted by group.

    Attributes:
        outcomes: (3, n) the outcome, and its lower and upper ends.
        sizes: (n,) of each row's group. They do not rise.
        weights: (n,) whose products weigh the pairs.
    """

    outcomes: np.ndarray
    design: np.ndarray
    codes: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        value, gradient, hessian = 0.0, np.zeros(len(params)), np.zeros((len(params),) * 2)
        for _, gaps, (values, slopes, curvatures) in self._pairs(params):
            value, gradient, hessian = (
                value + values.sum(),
                gradient + gaps @ slopes,
                hessian + gaps * curvatures @ gaps.T,
            )
        return Derivatives(value, gradient, hessian)

    def scores(self, params: np.ndarray) -> np.ndarray:
        """(k, n) with half of each pair's for each of its rows. Only their totals over whole groups have a meaning."""
        scores = np.zeros_like(self.design)
        for both, gaps, (_, slopes, _) in self._pairs(params):
            for rows in both:
                scores[:, rows] += gaps * slopes / 2
        return scores

    def _pairs(self, params: np.ndarray) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]]:
        """For each distance: the pairs' rows, the gaps (k, P) in their designs, and their weighted terms (3, P)."""
        for distance in range(1, int(self.sizes[0])):
            last = np.count_nonzero(self.sizes > distance)
            first = np.flatnonzero(self.codes[: last - distance] == self.codes[distance:last])
            gaps = self.design[:, first] - self.design[:, (second := first + distance)]
            terms = _terms(self.outcomes[:, first], self.outcomes[:, second], params @ gaps)
            yield (first, second), gaps, terms * (self.weights[first] * self.weights[second])


def _terms(first: np.ndarray, second: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """(3, P) the objective of some pairs, with its slope and curvature in the gap between their indices."""
    inside = np.clip(gap, first[1] - second[2], first[2] - second[1])
    value, slope, curvature = inside**2 / 2, inside, np.ones(len(gap))
    for sign, own, other in ((-1, first, second), (1, second, first)):
        moved = own[0] + sign * inside
        clipped = np.clip(moved, other[1], other[2])
        value, slope = value - clipped * (moved - clipped / 2), slope - sign * clipped
        # A row at a limit that it shares is inside the range on one side of a zero gap, and so counts as half there.
        curvature -= (np.sign(moved - other[1]) + np.sign(other[2] - moved)) / 2
    return np.array([value, slope, curvature * (inside == gap)])

"""A censored quantile regression's maximum, with its covariance and the rows that support it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from censjax.core.inference.sandwich import bread
from censjax.core.likelihood.quantile import Window, window_share
from censjax.core.likelihood.search import FLAT
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.quantile import QuantileLikelihood

# The pooled density counts for as much as this many rows of a group's own windows.
_PRIOR_ROWS = 2.0
# A row is clear of its limits if its quantile lies this many standard errors, or a whole bandwidth, inside them.
_CLEAR = 2.0
# In standard deviations of the residuals, and in multiples of the rows that a window should hold.
_NARROW, _OVERFULL = 0.2, 2.0


class Windows(NamedTuple):
    """Sums over the windows.

    Attributes:
        density: of the outcome at its quantile, pooled over the rows.
        rows: the effective number whose quantile lies inside the limits.
        gram: (p, p) their cross-products, in which those near a limit count for less.
    """

    density: float
    rows: float
    gram: np.ndarray


class Support(NamedTuple):
    """The effective number of rows that are clear of the limits, and their least share of any contrast's variation."""

    rows: float
    share: float


@dataclass(frozen=True)
class QuantileFit(LikelihoodFit):
    likelihood: QuantileLikelihood

    @property
    def level(self) -> float:
        return float(self.likelihood.setting["level"])

    @property
    def name(self) -> str:
        return "median regression" if self.level == 0.5 else f"{self.level:g} quantile regression"

    @property
    def bandwidth(self) -> float:
        return float(self.likelihood.setting["bandwidth"])

    @property
    def loglik(self) -> float:
        return np.nan

    @property
    def is_regression(self) -> bool:
        return False

    @property
    def jackknifed(self) -> bool:
        return False

    @cached_property
    def windows(self) -> Windows:
        def summand(window: Window, q: np.ndarray, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
            reach = window.reach(q)
            faded, triangle = weights * reach / self.bandwidth, np.maximum(reach - np.abs(window.y - q), 0.0)
            sums = weights @ triangle, weights @ reach**2, faded.sum(), faded @ weights
            return np.append(sums, (design * faded) @ design.T)

        (mass, area, total, squares), gram = np.split(self.likelihood.total(summand, self.solution.params), [4])
        return Windows(mass / max(area, 1e-300), total**2 / max(squares, 1e-300), gram.reshape(self.layout.size, -1))

    @property
    def on_a_heap(self) -> bool:
        """Whether ties overfill windows that are narrow beside the residuals."""
        wanted = window_share(self.level, self.windows.rows, self.layout.size)
        return bool(self.bandwidth < _NARROW and 2 * self.bandwidth * self.windows.density > _OVERFULL * wanted)

    @property
    def inverse(self) -> np.ndarray:
        return self._second_pass[0]

    @property
    def support(self) -> Support:
        return self._second_pass[1]

    @cached_property
    def covariance(self) -> np.ndarray:
        if (survey := self.sample.data.survey).is_sandwich:
            return self.sandwich * survey.inflation(self.rows_used)
        # The objective is no log-likelihood, so its curvature gives the covariance only up to a factor.
        return self.inverse * np.trace(np.linalg.lstsq(self.inverse, self.sandwich)[0]) / self.layout.size

    @cached_property
    def _second_pass(self) -> tuple[np.ndarray, Support]:
        (density, _, gram), level, bandwidth = self.windows, self.level, self.bandwidth
        density, lever = max(density, 1e-12), bread(-gram, FLAT)

        def summand(window: Window, q: np.ndarray, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
            leverage = np.einsum("ib,ib->b", lever @ design, design)
            # A small group has few rows in its windows, or none, so it borrows the pooled density.
            borrowed = _PRIOR_ROWS * leverage / (_PRIOR_ROWS * leverage + 2 * bandwidth * density)
            curvature = (1 - borrowed) * window.curvature(q, level) + borrowed * 2 * window.reach(q) * density
            margin = np.minimum(_CLEAR * np.sqrt(level * (1 - level) * np.abs(leverage)) / density, window.width)
            clear = weights * (window.room(q) >= np.where(leverage > 0, margin, window.width))
            grams = [(design * factor) @ design.T for factor in (weights * curvature / bandwidth, clear, weights)]
            return np.append([clear.sum(), clear @ weights], grams)

        (total, squares), grams = np.split(self.likelihood.total(summand, self.solution.params), [2])
        information, clear, everyone = grams.reshape(3, *gram.shape)
        share = linalg.eigvalsh(clear, everyone)[0]
        return bread(-information, FLAT), Support(total**2 / max(squares, 1e-300), share)

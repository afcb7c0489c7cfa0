"""A censored quantile regression's maximum, with its covariance and the rows that support it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import Array, is_traced, namespace
from censjax.core.inference.sandwich import bread
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.quantile import Window, window_share
from censjax.core.likelihood.search import FLAT
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.quantile import QuantileLikelihood, Summand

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
        bandwidth: Array = self.likelihood.setting["bandwidth"]
        return bandwidth if is_traced(bandwidth) else float(bandwidth)

    @property
    def loglik(self) -> float:
        return np.nan

    @property
    def is_regression(self) -> bool:
        return False

    @property
    def jackknifed(self) -> bool:
        return False

    def adapted(self, block: Block) -> Block:
        curves = self.likelihood.curves
        return curves(block) if curves else block

    def total(self, summand: Summand) -> np.ndarray:
        return self.likelihood.total(summand, self.solution.params)

    @cached_property
    def windows(self) -> Windows:
        def summand(window: Window, q: np.ndarray, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
            reach, xp = window.reach(q), namespace(q)
            faded, triangle = weights * reach / self.bandwidth, xp.maximum(reach - xp.abs(window.y - q), 0.0)
            sums = weights @ triangle, weights @ reach**2, faded.sum(), faded @ weights
            return xp.append(xp.array(sums), (design * faded) @ design.T)

        xp = namespace(self.solution.params)
        (mass, area, total, squares), gram = xp.split(self.total(summand), [4])
        return Windows(
            mass / xp.maximum(area, 1e-100), total**2 / xp.maximum(squares, 1e-100), gram.reshape(self.layout.size, -1)
        )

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
        ratios = namespace(self.inverse).linalg.pinv(self.inverse, hermitian=True) @ self.sandwich
        return self.inverse * ratios.trace() / self.layout.size

    @cached_property
    def _second_pass(self) -> tuple[np.ndarray, Support]:
        (density, _, gram), level, bandwidth = self.windows, self.level, self.bandwidth
        small = namespace(gram)
        density, lever = small.maximum(density, 1e-12), bread(-gram, FLAT)

        def summand(window: Window, q: np.ndarray, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
            xp = namespace(q)
            leverage = xp.einsum("ib,ib->b", lever @ design, design)
            # A small group has few rows in its windows, or none, so it borrows the pooled density.
            borrowed = _PRIOR_ROWS * leverage / (_PRIOR_ROWS * leverage + 2 * bandwidth * density)
            curvature = (1 - borrowed) * window.curvature(q, level) + borrowed * 2 * window.reach(q) * density
            margin = xp.minimum(_CLEAR * xp.sqrt(level * (1 - level) * xp.abs(leverage)) / density, window.width)
            clear = weights * (window.room(q) >= xp.where(leverage > 0, margin, window.width))
            grams = [(design * factor) @ design.T for factor in (weights * curvature / bandwidth, clear, weights)]
            return xp.append(xp.array([clear.sum(), clear @ weights]), xp.array(grams))

        (total, squares), grams = small.split(self.total(summand), [2])
        information, clear, everyone = grams.reshape(3, *gram.shape)
        white = small.linalg.inv(small.linalg.cholesky(everyone))
        share = small.linalg.eigvalsh(white @ clear @ white.T)[0]
        return bread(-information, FLAT), Support(total**2 / small.maximum(squares, 1e-100), share)

"""A censored quantile regression's objective over a reduction, and the sums that describe its windows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Pattern
from censjax.core.likelihood.quantile import OutcomeIndex, QuantileRow, Window
from censjax.core.likelihood.rows import Row
from censjax.runtime.kernels import block_scores
from censjax.runtime.likelihood import Likelihood

Summand = Callable[[Window, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps a block's windows, fitted quantiles (B,), design (p, B) and weights (B,) to its share of a sum."""


@dataclass(frozen=True)
class QuantileLikelihood(Likelihood):
    """`setting` holds the shared columns of `QuantileRow`."""

    setting: dict[str, np.ndarray] = field(default_factory=dict)

    def row(self, pattern: Pattern) -> Row:
        return QuantileRow(self.model, 0, False)

    def total(self, summand: Summand, params: np.ndarray) -> np.ndarray:
        """Add up a quantity over the rows that show every regressor."""

        def of_block(row: Row, block: Block) -> np.ndarray:
            design = block.designs["gamma"]
            if self.model.regressors:
                unweighted = block._replace(weights=namespace(block.weights).ones_like(block.weights))
                design = block_scores(OutcomeIndex(row), self.layout, params, unweighted)
            return fetched(summand(Window.of(block.columns | block.shared), params @ design, design, block.weights))

        return self.reduction.total(sum((part for part, _ in self.terms(of_block)), np.zeros(())))

    def _rule_of(self, row: Row) -> dict[str, np.ndarray]:
        return self.setting

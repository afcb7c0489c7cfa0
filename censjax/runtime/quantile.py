"""A censored quantile regression's objective over a reduction, and the sums that describe its windows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.flexible.series import Sizes, curves
from censjax.core.likelihood.assembler import Block, Index
from censjax.core.likelihood.model import Pattern
from censjax.core.likelihood.quantile import OutcomeIndex, QuantileRow, Window
from censjax.core.likelihood.rows import Row
from censjax.runtime.kernels import block_scores
from censjax.runtime.likelihood import Likelihood

Summand = Callable[[Window, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps a block's windows, fitted quantiles (B,), design (p, B) and weights (B,) to its share of a sum."""


@dataclass(frozen=True)
class Curves:
    """Further columns for a quantile, made from the whitened controls.

    Attributes:
        measured: (c, k) picks the standardised controls that have curves.
        count: the curves in each.
        recipe: (m, k + c count) combines the controls and those curves.
    """

    measured: np.ndarray
    count: int
    recipe: np.ndarray

    def design(self, controls: np.ndarray) -> np.ndarray:
        sizes = Sizes(self.count * len(self.measured), self.count, 0)
        return self.recipe @ namespace(controls, self.measured).vstack(
            [controls, *curves(controls[:0], self.measured @ controls, sizes)]
        )

    def after(self, matrix: np.ndarray) -> "Curves":
        """The same curves of controls in other units, which this matrix (k, k) takes to the old ones."""
        own = self.recipe[:, : len(matrix)] @ matrix, self.recipe[:, len(matrix) :]
        return Curves(self.measured @ matrix, self.count, namespace(matrix).hstack(own))

    def __call__(self, block: Block) -> Block:
        return block._replace(designs=block.designs | {"curves": self.design(block.designs["gamma"])})


@dataclass(frozen=True)
class QuantileLikelihood(Likelihood):
    """`setting` holds the shared columns of `QuantileRow`."""

    setting: dict[str, np.ndarray] = field(default_factory=dict)
    curves: Curves | None = None

    def with_curves(self, added: Curves) -> "QuantileLikelihood":
        """Their coefficients come last."""
        layout = replace(self.layout, indices=(*self.layout.indices, Index("curves", "curves", len(added.recipe))))
        return replace(self, layout=layout, reduction=self.reduction.changed(added), curves=added)

    def row(self, pattern: Pattern) -> Row:
        return QuantileRow(self.model, 0, False)

    def total(self, summand: Summand, params: np.ndarray) -> np.ndarray:
        """Add up a quantity over the rows that show every regressor."""

        def of_block(row: Row, block: Block) -> np.ndarray:
            if self.model.regressors:
                unweighted = block._replace(weights=namespace(block.weights).ones_like(block.weights))
                design = block_scores(OutcomeIndex(row), self.layout, params, unweighted)
            else:
                design = namespace(block.designs).vstack([block.designs[index.design] for index in self.layout.indices])
            return fetched(summand(Window.of(block.columns | block.shared), params @ design, design, block.weights))

        return self.reduction.total(sum((part for part, _ in self.terms(of_block)), np.zeros(())))

    def _rule_of(self, row: Row) -> dict[str, np.ndarray]:
        return self.setting

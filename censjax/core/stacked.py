"""A likelihood's blocks as one pytree, for work that has to be compiled whole."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import numpy as np

from censjax.core.arrays import Array
from censjax.core.assembler import Block, Layout, RowFunction, block_derivatives, unpack
from censjax.core.likelihood import Likelihood
from censjax.core.newton import Derivatives


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedLikelihood:
    """A traceable objective. Each group's blocks, and their positions in the sample, lie along a first axis."""

    layout: Layout = field(metadata={"static": True})
    rows: tuple[RowFunction, ...] = field(metadata={"static": True})
    blocks: tuple[Block, ...]
    positions: tuple[Array, ...]

    @classmethod
    def of(cls, likelihood: Likelihood) -> "StackedLikelihood":
        groups = [group for group in likelihood.groups if group.rows.blocks]
        stacks = [jax.tree.map(lambda *parts: np.stack(parts), *group.rows.blocks) for group in groups]
        blocks = [
            stack._replace(weights=stack.weights * group.factor) for stack, group in zip(stacks, groups, strict=True)
        ]
        positions = [np.stack(group.rows.positions) for group in groups]
        return cls(likelihood.layout, tuple(group.row for group in groups), tuple(blocks), tuple(positions))

    def __call__(self, params: Array, memory: None = None) -> Derivatives:
        parts = (
            jax.lax.map(partial(block_derivatives, row, self.layout, params), blocks).sum(axis=0)
            for row, blocks in zip(self.rows, self.blocks, strict=True)
        )
        return Derivatives(*unpack(sum(parts), self.layout))

    def reweighted(self, factors: Array) -> "StackedLikelihood":
        """Multiply the rows' weights by `factors` (n,)."""
        pairs = zip(self.blocks, self.positions, strict=True)
        return replace(self, blocks=tuple(b._replace(weights=b.weights * factors[places]) for b, places in pairs))

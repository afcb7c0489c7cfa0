"""A likelihood's blocks as one pytree, for work that is compiled whole or sharded over devices."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import jax
from jax.sharding import PartitionSpec

from censjax.core.arrays import Array
from censjax.core.assembler import Block, Layout, RowFunction, block_derivatives, unpack
from censjax.core.solve.newton import Derivatives
from censjax.runtime.devices import AXIS, mesh

if TYPE_CHECKING:
    from censjax.core.likelihood import Likelihood


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedLikelihood:
    """A traceable objective. Each group's blocks, and their positions in the sample, lie along a first axis.

    Attributes:
        sharded: whether that axis is split over this host's devices.
    """

    layout: Layout = field(metadata={"static": True})
    rows: tuple[RowFunction, ...] = field(metadata={"static": True})
    sharded: bool = field(metadata={"static": True})
    blocks: tuple[Block, ...]
    positions: tuple[Array, ...]
    factors: tuple[Array, ...]

    @classmethod
    def of(cls, likelihood: "Likelihood") -> "StackedLikelihood":
        likelihood.require_whole("This option")
        groups = [group for group in likelihood.groups if group.rows.blocks]
        blocks, positions = zip(*(group.rows.stacked for group in groups), strict=True)
        rows, factors = tuple(group.row for group in groups), tuple(group.factor for group in groups)
        return cls(likelihood.layout, rows, likelihood.sharded, blocks, positions, factors)

    def __call__(self, params: Array, memory: None = None) -> Derivatives:
        return Derivatives(*unpack(self.packed(params), self.layout))

    @jax.jit
    def packed(self, params: Array) -> Array:
        """The sum of `block_derivatives` over every block."""

        def total(params: Array, factors: tuple[Array, ...], stacks: tuple[Block, ...]) -> Array:
            local = sum(
                factor * jax.lax.map(partial(block_derivatives, row, self.layout, params), blocks).sum(axis=0)
                for row, factor, blocks in zip(self.rows, factors, stacks, strict=True)
            )
            return jax.lax.psum(local, AXIS) if self.sharded else local

        if self.sharded:
            whole, split = PartitionSpec(), PartitionSpec(AXIS)
            total = jax.shard_map(
                total, mesh=mesh("local"), in_specs=(whole, whole, split), out_specs=whole, check_vma=False
            )
        return total(params, self.factors, self.blocks)

    def reweighted(self, factors: Array) -> "StackedLikelihood":
        """Multiply the rows' weights by `factors` (n,)."""
        pairs = zip(self.blocks, self.positions, strict=True)
        return replace(self, blocks=tuple(b._replace(weights=b.weights * factors[places]) for b, places in pairs))

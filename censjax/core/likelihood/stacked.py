"""The sum over rows inside a compiled program, for blocks that lie along a first axis."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, block_rows
from censjax.core.likelihood.assembler import Block, ParameterLayout, RowFunction, block_derivatives, unpack
from censjax.core.solve.newton import Derivatives


def in_blocks(columns: Any, weights: Array, axis: int, cost: int = 1) -> tuple[Any, Array]:
    """Cut arrays whose rows lie along `axis`, 0 or -1, into blocks. Padding repeats the last row, with weight 0."""
    rows = len(weights)
    count = -(-rows // (block_rows(rows) // cost))

    def cut(array: Array, mode: str = "edge") -> Array:
        place = axis % array.ndim
        padded = jnp.pad(array, [(0, -rows % count * (i == place)) for i in range(array.ndim)], mode=mode)
        shape = (*array.shape[:place], count, -(-rows // count), *array.shape[place + 1 :])
        return jnp.moveaxis(padded.reshape(shape), place, 0)

    return jax.tree.map(cut, columns), cut(weights, "constant")


def sum_blocks(function: Callable[[Any], Any], blocks: Any) -> Any:
    return jax.tree.map(lambda terms: terms.sum(axis=0), jax.lax.map(function, blocks))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def run_sum(
    function: Callable, row: RowFunction, layout: ParameterLayout, size: int, params: Array, rows: Block, count: Array
) -> Array:
    """Add up a function of the assembler's over the first `count` blocks of `size` rows."""

    def of_block(place: Array) -> Array:
        own = rows._replace(shared={})
        block = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, place * size, size, array.ndim - 1), own)
        return function(row, layout, params, block.sharing(rows.shared))

    nothing = jnp.zeros_like(jax.eval_shape(of_block, count))
    return jax.lax.fori_loop(0, count, lambda place, total: total + of_block(place), nothing)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedLikelihood:
    """A traceable objective. Each field after `layout` and `spread` has one entry for each group of blocks.

    Attributes:
        spread: if given, turns a function of (what is common, some blocks) into its sum over several devices.
        constants: further shared columns.
    """

    layout: ParameterLayout = field(metadata={"static": True})
    spread: Callable | None = field(metadata={"static": True})
    rows: tuple[RowFunction, ...] = field(metadata={"static": True})
    constants: tuple[dict[str, Array], ...]
    blocks: tuple[Block, ...]
    positions: tuple[Array, ...] = ()

    @classmethod
    def masked(cls, row: RowFunction, layout: ParameterLayout, sample: Block, cost: int) -> "StackedLikelihood":
        """From a whole sample with one row function."""
        (designs, columns), weights = in_blocks((sample.designs, sample.columns), sample.weights, -1, cost)
        return cls(layout, None, (row,), (sample.shared,), (Block(designs, columns, weights, {}),))

    def __call__(self, params: Array, memory: None = None) -> Derivatives:
        return Derivatives(*unpack(self.packed(params), self.layout))

    @jax.jit
    def packed(self, params: Array) -> Array:
        """The sum of `block_derivatives` over every block."""

        def total(common: tuple[Array, tuple[dict, ...]], stacks: tuple[Block, ...]) -> Array:
            def of_group(row: RowFunction, constants: dict[str, Array], blocks: Block) -> Array:
                return sum_blocks(
                    lambda b: block_derivatives(row, self.layout, common[0], b.sharing(constants)), blocks
                )

            return sum(map(of_group, self.rows, common[1], stacks))

        return (self.spread(total) if self.spread else total)((params, self.constants), self.blocks)

    def reweighted(self, factors: Array) -> "StackedLikelihood":
        """Multiply the rows' weights by `factors` (n,)."""
        pairs = zip(self.blocks, self.positions, strict=True)
        return replace(self, blocks=tuple(b._replace(weights=b.weights * factors[places]) for b, places in pairs))

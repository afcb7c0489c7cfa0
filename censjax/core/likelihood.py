"""A sample's log-likelihood, as a sum over groups of blocks that each have a row function."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, on_accelerator
from censjax.core.assembler import Block, Layout, RowFunction, block_derivatives, block_scores, block_values, unpack
from censjax.core.newton import Derivatives

_CPU_BLOCK_ROWS = 4096
_ACCELERATOR_BLOCK_ROWS = 2**20
_BLOCKS_PER_TASK = 8


def block_rows(rows: int) -> int:
    """Rows to a block. On a CPU one size fits the cache and serves every sample with one compilation."""
    if not on_accelerator():
        return _CPU_BLOCK_ROWS
    return min(_ACCELERATOR_BLOCK_ROWS, max(_CPU_BLOCK_ROWS, 1 << (rows - 1).bit_length()))


@dataclass(frozen=True)
class Rows:
    """Rows of one kind, in blocks of NumPy arrays, with each block's positions in the sample."""

    blocks: Sequence[Block]
    positions: Sequence[np.ndarray]

    @cached_property
    def on_device(self) -> Sequence[Block]:
        return jax.device_put(self.blocks) if on_accelerator() else self.blocks

    def __getstate__(self) -> dict[str, Any]:
        # Device arrays would lose their 64 bits if unpickled in 32-bit mode.
        return {"blocks": self.blocks, "positions": self.positions}


class Group(NamedTuple):
    """Rows that share a row function. Their sum is multiplied by `factor`."""

    row: RowFunction
    rows: Rows
    factor: float = 1.0


@dataclass(frozen=True)
class Likelihood:
    """An objective for the Python driver, over rows that have been gathered by kind."""

    layout: Layout
    groups: tuple[Group, ...]

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        def total(group: Group, blocks: Sequence[Block]) -> np.ndarray:
            parts = [block_derivatives(group.row, self.layout, params, block) for block in blocks]
            return group.factor * np.sum([np.asarray(part) for part in parts], axis=0)

        return Derivatives(*unpack(sum(self._each_run(total)), self.layout))

    def scores(self, params: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each block's weighted scores (p, B) with its positions, as `sandwich.meat` takes them."""
        for group in self.groups:
            for block, positions in zip(group.rows.on_device, group.rows.positions, strict=True):
                yield np.asarray(block_scores(group.row, self.layout, params, block)), positions

    def thinned(self, blocks: int) -> "Likelihood":
        """Estimate this likelihood from at most so many blocks of each group."""

        def thin(group: Group) -> Group:
            kept = Rows(group.rows.blocks[:blocks], group.rows.positions[:blocks])
            return Group(group.row, kept, group.factor * len(group.rows.blocks) / len(kept.blocks))

        return Likelihood(self.layout, tuple(thin(group) for group in self.groups if group.rows.blocks))

    @property
    def block_count(self) -> int:
        return sum(len(group.rows.blocks) for group in self.groups)

    def _each_run(self, work: Callable[[Group, Sequence[Block]], np.ndarray]) -> list[np.ndarray]:
        """Apply `work` to runs of blocks. The runs, and so the rounding, do not depend on the cores."""
        runs = [
            (group, group.rows.on_device[first : first + _BLOCKS_PER_TASK])
            for group in self.groups
            for first in range(0, len(group.rows.blocks), _BLOCKS_PER_TASK)
        ]
        if self.block_count <= _BLOCKS_PER_TASK or on_accelerator():
            return [work(*run) for run in runs]
        device = jax.config.jax_default_device

        def in_thread(run: tuple[Group, Sequence[Block]]) -> np.ndarray:
            # JAX's settings are local to a thread.
            with jax.enable_x64(True), jax.default_device(device), np.errstate(all="ignore"):
                return work(*run)

        # XLA gives a cache-sized block one core, so the blocks themselves are spread over the cores.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            return list(pool.map(in_thread, runs))


def each_row(function: Callable, layout: Layout, params: np.ndarray, sample: Block) -> Any:
    """Apply a function of one row to any number of rows, in blocks of one size. Results have rows first."""
    rows = len(sample.weights)
    size, parts = block_rows(rows), []
    for first in range(0, rows, size):
        chosen = np.minimum(np.arange(first, first + size), rows - 1)
        block = jax.tree.map(lambda array, chosen=chosen: array[..., chosen], sample)
        parts.append(block_values(function, layout, params, block))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:rows], *parts)


def masked_derivatives(
    layout: Layout, groups: Sequence[tuple[RowFunction, Array]], params: Array, sample: Block
) -> Derivatives:
    """The traceable sum, in which every group gets all rows and a mask (n,) picks its own."""
    rows = len(sample.weights)
    count = -(-rows // block_rows(rows))

    def cut(array: Array) -> Array:
        # Padding repeats the last row, so it is as finite as the data are.
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -rows % count)], mode="edge")
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, -1), -2, 0)

    def total(piece: tuple[Block, list[Array]]) -> Array:
        block, masks = piece
        return sum(
            block_derivatives(row, layout, params, block._replace(weights=block.weights * mask))
            for (row, _), mask in zip(groups, masks, strict=True)
        )

    masks = [jnp.pad(mask, (0, -rows % count)).reshape(count, -1) for _, mask in groups]
    return Derivatives(*unpack(jax.lax.map(total, (jax.tree.map(cut, sample), masks)).sum(axis=0), layout))


def masked_scores(layout: Layout, groups: Sequence[tuple[RowFunction, Array]], params: Array, sample: Block) -> Array:
    """Each row's weighted score, (p, n), for the groups of `masked_derivatives`."""
    return sum(
        block_scores(row, layout, params, sample._replace(weights=sample.weights * mask)) for row, mask in groups
    )

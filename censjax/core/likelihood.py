"""A sample's log-likelihood, as a sum over groups of blocks that each have a row function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from censjax.core.arrays import Array, on_accelerator
from censjax.core.assembler import (
    Block,
    Layout,
    RowFunction,
    block_derivatives,
    block_gradient,
    block_scores,
    block_values,
    unpack,
)
from censjax.core.solve.newton import Derivatives
from censjax.core.stacked import StackedLikelihood
from censjax.errors import OptionError
from censjax.runtime.devices import AXIS, in_threads, mesh

T = TypeVar("T")

_CPU_BLOCK_ROWS = 4096
_ACCELERATOR_BLOCK_ROWS = 2**20


def block_rows(rows: int) -> int:
    """Rows to a block. On a CPU one size fits the cache and serves every sample with one compilation."""
    if not on_accelerator():
        return _CPU_BLOCK_ROWS
    return min(_ACCELERATOR_BLOCK_ROWS, max(_CPU_BLOCK_ROWS, 1 << (rows - 1).bit_length()))


class Source(Protocol):
    """A sample that this process cannot hold whole, because it is streamed or other hosts have the rest."""

    def __iter__(self) -> Iterator[Sequence["Rows"]]:
        """This host's parts in turn, each with its rows by kind."""

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up a quantity over the hosts."""


@dataclass(frozen=True)
class Rows:
    """Rows of one kind, in blocks of NumPy arrays, with each block's positions in the sample.

    Attributes:
        sharded: whether passes split the blocks over this host's devices.
        source: if given, the blocks are only a subsample, and the rows are item `kind` of each of its parts.
    """

    blocks: Sequence[Block]
    positions: Sequence[np.ndarray]
    sharded: bool = False
    source: Source | None = None
    kind: int = 0

    @cached_property
    def stacked(self) -> tuple[Block, Array]:
        """The blocks and their positions along a first axis. This is the one copy that goes to the devices."""
        spare = -len(self.blocks) % (jax.local_device_count() if self.sharded else 1)
        blank = self.blocks[0]._replace(weights=0 * self.blocks[0].weights)
        pairs = [*zip(self.blocks, self.positions, strict=True), *[(blank, self.positions[0])] * spare]
        place = NamedSharding(mesh("local"), PartitionSpec(AXIS)) if self.sharded else None
        return jax.tree.map(lambda *parts: jax.device_put(np.stack(parts), place), *pairs)

    def nearest_copy(self, block: int) -> Block:
        if on_accelerator() and not self.sharded:
            return jax.tree.map(lambda array: array[block], self.stacked[0])
        return self.blocks[block]

    def __getstate__(self) -> dict[str, Any]:
        # Device arrays would lose their 64 bits if unpickled in 32-bit mode.
        return {name: value for name, value in vars(self).items() if name != "stacked"}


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
        own = np.sum([part._packed(params) for part in self.parts()], axis=0)
        return Derivatives(*unpack(self.total(own), self.layout))

    def first_order(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient of a sample that is in memory."""
        packed = self._sum(block_gradient, params)
        return packed[0], packed[1:]

    def scores(self, params: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each block's weighted scores (p, B) with its positions, as `sandwich.meat` takes them."""

        def of_block(group: Group, place: int) -> tuple[np.ndarray, np.ndarray]:
            scores = block_scores(group.row, self.layout, params, group.rows.nearest_copy(place))
            return np.asarray(scores), group.rows.positions[place]

        return self.each_block(of_block)

    def each_block(self, work: Callable[[Group, int], T]) -> Iterator[T]:
        """Apply `work` to every block of this host, given as a group and a place in it. Results come in order."""
        for part in self.parts():
            tasks = [(group, place) for group in part.groups for place in range(len(group.rows.blocks))]
            yield from in_threads(work, tasks)

    def thinned(self, blocks: int) -> "Likelihood":
        """Estimate this likelihood from at most so many blocks of each group."""

        def thin(group: Group) -> Group:
            kept = Rows(group.rows.blocks[:blocks], group.rows.positions[:blocks])
            return Group(group.row, kept, group.factor * len(group.rows.blocks) / len(kept.blocks))

        return Likelihood(self.layout, tuple(thin(group) for group in self.groups if group.rows.blocks))

    @property
    def block_count(self) -> int:
        return sum(len(group.rows.blocks) for group in self.groups)

    @property
    def source(self) -> Source | None:
        return self.groups[0].rows.source

    @property
    def sharded(self) -> bool:
        return self.groups[0].rows.sharded

    def parts(self) -> Iterator["Likelihood"]:
        """Likelihoods that are held in memory, and add up to this host's share."""
        if self.source is None:
            yield self
            return
        for kinds in self.source:
            yield Likelihood(self.layout, tuple(Group(g.row, kinds[g.rows.kind], g.factor) for g in self.groups))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up this host's share of a quantity and the other hosts'."""
        return values if self.source is None else self.source.total(values)

    def require_whole(self, purpose: str) -> None:
        if self.source is not None:
            raise OptionError(f"{purpose} needs the whole sample in memory, but it is streamed or spread over hosts.")

    def _packed(self, params: np.ndarray) -> np.ndarray:
        if self.block_count and (on_accelerator() or self.sharded):
            return np.asarray(StackedLikelihood.of(self).packed(params))
        return np.zeros(1 + len(params) + len(params) ** 2) + self._sum(block_derivatives, params)

    def _sum(self, function: Callable[..., Array], params: np.ndarray) -> Array:
        def of_block(group: Group, place: int) -> np.ndarray:
            return group.factor * np.asarray(function(group.row, self.layout, params, group.rows.blocks[place]))

        return sum(self.each_block(of_block))


def each_row(function: Callable, layout: Layout, params: np.ndarray, sample: Block) -> Any:
    """Apply a function of one row to any number of rows, in blocks of one size. Results have rows first."""
    rows = len(sample.weights)
    size, parts = block_rows(rows), []
    for first in range(0, rows, size):
        chosen = np.minimum(np.arange(first, first + size), rows - 1)
        block = jax.tree.map(lambda array, chosen=chosen: array[..., chosen], sample)
        parts.append(block_values(function, layout, params, block))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:rows], *parts)

"""Applies a function to every block of a sample's rows: in threads, on devices, from a stream or over hosts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from censjax.core.arrays import Array, on_accelerator
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Pattern
from censjax.errors import OptionError
from censjax.runtime.devices import in_threads, put_in_shards
from censjax.runtime.forks import computing

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Rows of one pattern, in blocks of NumPy arrays, with each block's positions in the sample.

    Attributes:
        factor: how many of the sample's rows each of these stands for.
        sharded: whether passes split the blocks over this host's devices.
    """

    pattern: Pattern
    blocks: Sequence[Block]
    positions: Sequence[np.ndarray]
    factor: float = 1.0
    sharded: bool = False

    @cached_property
    def stacked(self) -> tuple[Block, Array]:
        """The blocks and their positions along a first axis. This is the one copy that goes to the devices."""
        spare = -len(self.blocks) % (jax.local_device_count() if self.sharded else 1)
        blocks = [block._replace(weights=self.factor * block.weights) for block in self.blocks]
        blank = blocks[0]._replace(weights=0 * blocks[0].weights)
        pairs = [*zip(blocks, self.positions, strict=True), *[(blank, self.positions[0])] * spare]
        put = put_in_shards if self.sharded else jax.device_put
        with computing():
            return jax.tree.map(lambda *parts: put(np.stack(parts)), *pairs)

    def __getstate__(self) -> dict[str, Any]:
        # Device arrays would lose their 64 bits if unpickled in 32-bit mode.
        return {name: value for name, value in vars(self).items() if name != "stacked"}


class Source(Protocol):
    """A sample that this process cannot hold whole, because it is streamed or other hosts have the rest."""

    def __iter__(self) -> Iterator[tuple[Group, ...]]:
        """This host's parts in turn."""

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up a quantity over the hosts."""


@dataclass(frozen=True)
class Reduction:
    """A sample's rows, wherever they are. With a `source`, the `groups` are only a subsample."""

    groups: tuple[Group, ...]
    source: Source | None = None

    def map(self, work: Callable[[Group, int], T], wanted: Callable[[Pattern], bool]) -> Iterator[T]:
        """Apply `work`, in 64 bits, to this host's blocks, each given as a group and a place. Results come in order."""

        def run(group: Group, place: int) -> T:
            with computing():
                return work(group, place)

        for part in self.parts():
            groups = [group for group in part.groups if wanted(group.pattern)]
            yield from in_threads(run, [(group, place) for group in groups for place in range(len(group.blocks))])

    def parts(self) -> Iterator["Reduction"]:
        """Those that are held in memory, and add up to this host's share."""
        return iter([self]) if self.source is None else map(Reduction, self.source)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up this host's share of a quantity and the other hosts'."""
        return values if self.source is None else self.source.total(values)

    def thinned(self, blocks: int) -> "Reduction":
        """A subsample with at most so many blocks of each group."""
        factors = [group.factor * max(len(group.blocks) / blocks, 1.0) for group in self.groups]
        pairs = zip(self.groups, factors, strict=True)
        return Reduction(tuple(Group(g.pattern, g.blocks[:blocks], g.positions[:blocks], f) for g, f in pairs))

    def sharded(self) -> "Reduction":
        return replace(self, groups=tuple(replace(group, sharded=True) for group in self.groups))

    @property
    def on_devices(self) -> bool:
        """Whether a pass runs as one program on stacked blocks, and not block by block in threads."""
        return on_accelerator() or self.groups[0].sharded

    def require_whole(self, purpose: str) -> None:
        if self.source is not None:
            raise OptionError(f"{purpose} needs the whole sample in memory, but it is streamed or spread over hosts.")

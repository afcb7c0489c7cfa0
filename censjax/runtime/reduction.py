"""Applies a function to every block of a sample's rows: in threads, on devices, from a stream or over hosts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, starmap
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from censjax.core.arrays import ACCELERATED_ROWS, CACHED_ROWS, Array, namespace, on_accelerator
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Pattern
from censjax.errors import OptionError
from censjax.runtime.devices import in_threads, put_in_shards
from censjax.runtime.forks import computing

T = TypeVar("T")


MANY_ROWS = 80_000
"""From this many rows on, programs that are compiled for the designs' own widths repay their compilation."""


class Run(NamedTuple):
    """Blocks side by side, of which the first `length` hold rows. One call serves them all."""

    rows: Block
    size: int
    length: int

    def blocks(self) -> list[Block]:
        return [self.rows.cut(slice(place * self.size, (place + 1) * self.size)) for place in range(self.length)]

    def in_eighths(self) -> "Run":
        size = max(self.size // 8, 16)
        return Run(self.rows, size, self.length * self.size // size)


@dataclass(frozen=True)
class Group:
    """Rows of one pattern, in blocks of NumPy arrays, with each block's positions in the sample.

    Attributes:
        factor: how many of the sample's rows each of these stands for.
        sharded: whether passes split the blocks over this host's devices.
        runs: the same blocks again, if the sample has `MANY_ROWS`.
    """

    pattern: Pattern
    blocks: Sequence[Block]
    positions: Sequence[np.ndarray]
    factor: float = 1.0
    sharded: bool = False
    runs: Sequence[Run] = ()

    def first(self, count: int) -> "Group":
        """At most so many blocks, which stand for them all."""
        left = accumulate((-run.length for run in self.runs), initial=count)
        runs = [run._replace(length=min(run.length, n)) for run, n in zip(self.runs, left, strict=False) if n > 0]
        factor = self.factor * max(len(self.blocks) / count, 1.0)
        return Group(self.pattern, self.blocks[:count], self.positions[:count], factor, runs=runs)

    @cached_property
    def stacked(self) -> tuple[Block, Array]:
        """The blocks and their positions along a first axis. This is the one copy that goes to the devices."""
        count, run = _joins(len(self.blocks), jax.local_device_count() if self.sharded else 1)
        blocks = [block._replace(weights=self.factor * block.weights, shared={}) for block in self.blocks]
        blank = blocks[0]._replace(weights=0 * blocks[0].weights), self.positions[0]
        pairs = [*zip(blocks, self.positions, strict=True), *[blank] * (count * run - len(blocks))]
        put = put_in_shards if self.sharded else jax.device_put

        def joined(*parts: np.ndarray) -> Array:
            whole = np.empty((count, *parts[0].shape[:-1], run * parts[0].shape[-1]), parts[0].dtype)
            for place, own in enumerate(whole):
                np.concatenate(parts[place * run : (place + 1) * run], axis=-1, out=own)
            return put(whole)

        with computing():
            stack, positions = jax.tree.map(joined, *pairs)
            return stack.sharing({n: put(np.stack([c] * count)) for n, c in self.blocks[0].shared.items()}), positions

    @property
    def resident(self) -> "Group":
        """The same rows in the few large blocks that lie on an accelerator. Without one they stay as they are."""
        if self.sharded or self.is_in_jax or not on_accelerator():
            return self
        with computing():
            places = range(len(self.stacked[1]))
            blocks, positions = zip(*(jax.tree.map(itemgetter(place), self.stacked) for place in places), strict=True)
        return Group(self.pattern, blocks, positions)

    @property
    def is_in_jax(self) -> bool:
        return namespace(self.blocks[0].weights) is not np

    def changed(self, change: Callable[[Block], Block]) -> "Group":
        runs = [run._replace(rows=change(run.rows)) for run in self.runs]
        return replace(self, blocks=list(map(change, self.blocks)), runs=runs)

    def __getstate__(self) -> dict[str, Any]:
        # Device arrays would lose their 64 bits if unpickled in 32-bit mode. The runs would store each row twice.
        return {name: value for name, value in vars(self).items() if name not in ("stacked", "runs")}


def _joins(blocks: int, devices: int) -> tuple[int, int]:
    """How many stacked blocks there are, and how many blocks each one joins.

    An accelerator takes long runs. Their few lengths let similar samples share a program, for a sixteenth in padding.
    """
    longest = ACCELERATED_ROWS // CACHED_ROWS if on_accelerator() else 1
    count = -(-blocks // (longest * devices)) * devices
    step = 1 << max((run := -(-blocks // count)).bit_length() - 5, 0)
    return count, -(-run // step) * step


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

    def map(
        self, work: Callable[[Group, int], T], wanted: Callable[[Pattern], bool], resident: bool = False
    ) -> Iterator[T]:
        """Apply `work`, in 64 bits, to this host's blocks, each given as a group and a place. Results come in order.

        With `resident`, a sample that lies on an accelerator gives its blocks there, as JAX arrays.
        """

        def run(group: Group, place: int) -> T:
            with computing():
                return work(group, place)

        for part in self.parts():
            groups = [group for group in part.groups if wanted(group.pattern)]
            groups = [group.resident for group in groups] if resident and self.source is None else groups
            tasks = [(group, place) for group in groups for place in range(len(group.blocks))]
            yield from starmap(run, tasks) if any(group.is_in_jax for group in groups) else in_threads(run, tasks)

    def parts(self) -> Iterator["Reduction"]:
        """Those that are held in memory, and add up to this host's share."""
        return iter([self]) if self.source is None else map(Reduction, self.source)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add up this host's share of a quantity and the other hosts'."""
        return values if self.source is None else self.source.total(values)

    def thinned(self, blocks: int) -> "Reduction":
        """A subsample with at most so many blocks of each group."""
        whole = self.source is None and not self.groups[0].sharded
        if whole and all(len(group.blocks) <= blocks for group in self.groups):
            return self
        return Reduction(tuple(group.first(blocks) for group in self.groups))

    def changed(self, change: Callable[[Block], Block]) -> "Reduction":
        """The same rows, with every block passed through a function."""
        return Reduction(_changed(self.groups, change), self.source and _ChangedSource(self.source, change))

    def sharded(self) -> "Reduction":
        return replace(self, groups=tuple(replace(group, sharded=True) for group in self.groups))

    @property
    def on_devices(self) -> bool:
        """Whether a pass runs as one program on stacked blocks, and not block by block in threads."""
        return on_accelerator() or self.groups[0].sharded

    def require_whole(self, purpose: str) -> None:
        if self.source is not None:
            raise OptionError(f"{purpose} needs the whole sample in memory, but it is streamed or spread over hosts.")


@dataclass(frozen=True)
class _ChangedSource:
    source: Source
    change: Callable[[Block], Block]

    def __iter__(self) -> Iterator[tuple[Group, ...]]:
        return (_changed(groups, self.change) for groups in self.source)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.source.total(values)


def _changed(groups: tuple[Group, ...], change: Callable[[Block], Block]) -> tuple[Group, ...]:
    return tuple(group.changed(change) for group in groups)

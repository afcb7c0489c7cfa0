"""Passes over many rows. NumPy takes them in blocks that fit the cache, and JAX all at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import add
from typing import Any, TypeAlias, TypeVar

import numpy as np

from censjax.core.arrays import fetched
from censjax.runtime.devices import in_threads

T = TypeVar("T")
ByBlock: TypeAlias = Callable[[Any], np.ndarray]
"""An array (..., n) that is computed for some rows at a time, which a slice or their positions name."""

_BLOCK = 8192
_ROWS_FOR_THREADS = 50_000
_whole = ContextVar("whole", default=False)


@contextmanager
def in_one_block() -> Iterator[None]:
    """The setting for rows that are traced or lie on a device."""
    token = _whole.set(True)
    try:
        yield
    finally:
        _whole.reset(token)


def blocks(count: int, size: int = _BLOCK) -> Iterator[slice]:
    return iter([slice(None)]) if _whole.get() else (slice(first, first + size) for first in range(0, count, size))


def summed(count: int, part: Callable[[slice], Any], size: int = _BLOCK) -> Any:
    """Add up an array, or each of a tuple of them, over the blocks of `count` rows."""
    parts = map(part, blocks(count, size))
    total = next(parts)
    for more in parts:
        total = tuple(map(add, total, more)) if isinstance(total, tuple) else total + more
    return fetched(total) if _whole.get() else total


def filled(height: int, count: int, part: ByBlock, threaded: bool = False) -> np.ndarray:
    """The whole array (height, count). `threaded` is for a `part` that starts no pass of its own."""
    if _whole.get():
        return part(slice(None)).reshape(height, count)
    result = np.empty((height, count))

    def fill(rows: slice) -> None:
        result[:, rows] = part(rows)

    list(each(count, fill) if threaded else map(fill, blocks(count)))
    return result


def each(count: int, part: Callable[[slice], T]) -> Iterator[T]:
    """What `part` makes of every block in turn, on all cores if the rows are many. It must start no pass itself."""
    if _whole.get() or count < _ROWS_FOR_THREADS:
        return map(part, blocks(count))
    return in_threads(part, list(zip(blocks(count, _BLOCK // 2))))

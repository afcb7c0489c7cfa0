"""Passes over many rows. NumPy takes them in blocks that fit the cache, and JAX all at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import add
from typing import Any, TypeAlias

import numpy as np

from censjax.core.arrays import fetched

ByBlock: TypeAlias = Callable[[Any], np.ndarray]
"""An array (..., n) that is computed for some rows at a time, which a slice or their positions name."""

_BLOCK = 8192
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


def filled(height: int, count: int, part: ByBlock) -> np.ndarray:
    """The whole array (height, count)."""
    if _whole.get():
        return part(slice(None)).reshape(height, count)
    result = np.empty((height, count))
    for rows in blocks(count):
        result[:, rows] = part(rows)
    return result

"""Passes of NumPy code over many rows, in blocks that fit the cache."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

ByBlock: TypeAlias = Callable[[Any], np.ndarray]
"""An array (..., n) that is computed for some rows at a time, which a slice or their positions name."""

_BLOCK = 8192


def blocks(count: int, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def summed(count: int, part: Callable[[slice], Any], size: int = _BLOCK) -> Any:
    """Add up an array, or each of a tuple of them, over the blocks of `count` rows."""
    parts = map(part, blocks(count, size))
    total = next(parts)
    for more in parts:
        total = tuple(map(np.add, total, more)) if isinstance(total, tuple) else total + more
    return total


def filled(height: int, count: int, part: ByBlock) -> np.ndarray:
    """The whole array (height, count)."""
    result = np.empty((height, count))
    for rows in blocks(count):
        result[:, rows] = part(rows)
    return result

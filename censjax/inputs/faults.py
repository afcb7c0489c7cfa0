"""Checks of rows that serve both a table, where a fault is raised, and traced columns, where it becomes a status."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from censjax.core.arrays import Array, namespace

_noted: ContextVar[list[Array]] = ContextVar("faults")


@contextmanager
def noting_faults() -> Iterator[list[Array]]:
    """Collects the masks (n,) of the traced rows that are at fault."""
    token = _noted.set(masks := list[Array]())
    try:
        yield masks
    finally:
        _noted.reset(token)


def faulty(rows: Array) -> bool:
    """Whether some rows are at fault. Traced ones are noted instead, and the work goes on."""
    if namespace(rows) is np:
        return bool(np.any(rows))
    _noted.get().append(rows)
    return False


def possibly(rows: Array) -> bool:
    """Whether any row is marked or, being traced, may be."""
    return namespace(rows) is not np or bool(np.any(rows))


def ever(rows: Array, memory: dict[Any, bool], key: str) -> bool:
    """Whether any row is marked. For traced rows it is what the first table showed, and any other is at fault."""
    if namespace(rows) is not np:
        return memory.get(key, False) or faulty(rows)
    memory.setdefault(key, found := bool(np.any(rows)))
    return found

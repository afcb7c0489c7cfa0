"""Keeps NumPy's BLAS threads, which spin after each call, from crowding out a fit's own threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import RLock

from threadpoolctl import ThreadpoolController

# The lock is re-entrant because garbage collection may close a generator that holds a limit.
_lock, _limits, _holders = RLock(), ExitStack(), 0


@cache
def _libraries() -> list[ThreadpoolController]:
    found = ThreadpoolController().select(user_api="blas")
    return [found.select(filepath=library["filepath"]) for library in found.info()]


@contextmanager
def blas_threads_at_most(count: int) -> Iterator[None]:
    """The limit holds for the whole process, so of several fits at once the first sets it and the last lifts it."""
    global _holders
    with _lock:
        if not _holders:
            for library in _libraries():
                if library.info()[0]["num_threads"] > count:
                    _limits.enter_context(library.limit(limits=count))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limits.close()

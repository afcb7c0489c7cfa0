"""Keeps compiled code between runs, since compiling is most of a small fit's time."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MAX_CACHE_BYTES = 256_000_000

_FAULT = r"Error (?:reading|writing) persistent compilation cache entry for '(\w*)"


@contextmanager
def compile_cache() -> Iterator[None]:
    """Use JAX's cache in the user's own folder, unless they have set one up or the folder is not private."""
    folder = platformdirs.user_cache_path("censjax", appauthor=False)
    if jax.config.jax_compilation_cache_dir is not None or not _is_private(folder):
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        # JAX can bound the cache only if filelock is installed.
        "jax_compilation_cache_max_size": MAX_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        with _mending(folder):
            yield
    finally:
        _apply(before)


def _apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _is_private(folder: Path) -> bool:
    """JAX runs what it finds there, so no one else may be able to write to it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


@contextmanager
def _mending(folder: Path) -> Iterator[None]:
    """JAX warns of a damaged entry and compiles again, but never replaces it. Delete the entry and say nothing."""
    usual = warnings.showwarning

    def show(message: Any, *details: Any, **more: Any) -> None:
        if fault := re.match(_FAULT, str(message)):
            for entry in folder.glob(f"{fault[1]}-*"):
                with suppress(OSError):
                    entry.unlink()
        else:
            usual(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _FAULT)
        warnings.showwarning = show
        yield

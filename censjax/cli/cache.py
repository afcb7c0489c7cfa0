"""Lets JAX keep the compiled code that is not among censjax's own programs, since the process is the command's own."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from censjax.runtime.cache import MAX_CACHE_BYTES, cache_folder

_FAULT = r"Error (?:reading|writing) persistent compilation cache entry for '(\w*)"


@contextmanager
def compile_cache() -> Iterator[None]:
    """Use JAX's cache in the user's own folder, unless they have set one up or the folder is not private."""
    if jax.config.jax_compilation_cache_dir is not None or (folder := cache_folder()) is None:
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

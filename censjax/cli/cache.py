"""Keeps compiled code between runs, since compiling is most of a small fit's time."""

import os

import jax
import platformdirs

MAX_CACHE_BYTES = 256_000_000


def use_compile_cache() -> None:
    """Turn on JAX's cache in the user's own folder, unless they have set one up or the folder is not private."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    folder = platformdirs.user_cache_path("censjax", appauthor=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return
    # JAX runs what it finds there, so no one else may be able to write to it.
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX can bound the cache only if filelock is installed.
    jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

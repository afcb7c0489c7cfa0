"""Keeps censjax's own compiled programs between processes, so that they need neither tracing nor compiling."""

import hashlib
import inspect
import os
import pickle
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from censjax.core.arrays import is_traced, on_accelerator
from censjax.runtime.cache import load, store
from censjax.runtime.forks import computing

# Read on import, since an upgrade may replace the files under a running process.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
_SETTINGS = ("jax_disable_most_optimizations", "jax_default_matmul_precision", "jax_exec_time_optimization_effort")


class Program:
    """A jitted function whose first `static` arguments are static, for calls in 64 bits on NumPy arrays."""

    def __init__(self, jitted: Any, static: int) -> None:
        self._jitted, self._static = jitted, static
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._locks: dict[tuple[Any, ...], Lock] = {}

    def __call__(self, *arguments: Any) -> Any:
        with computing():
            statics, arrays = arguments[: self._static], arguments[self._static :]
            if (
                on_accelerator()
                or jax.config.jax_default_device is not None
                or jax.config.jax_disable_jit
                or is_traced(arrays)
            ):
                return self._jitted(*arguments)
            leaves, tree = jax.tree.flatten(arrays)
            shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
            if (key := (statics, tree, shapes)) not in self._compiled:
                # Other threads wait for this program, and go on to compile different ones.
                with self._locks.setdefault(key, Lock()):
                    if key not in self._compiled:
                        self._compiled[key] = self._found(arguments, f"{tree} {shapes}")
            return self._compiled[key](*arrays)

    def _found(self, arguments: tuple[Any, ...], shapes: str) -> Callable[..., Any]:
        try:
            words = [_described((self._jitted, *arguments[: self._static])), shapes, _machine()]
        except _ForeignCodeError:
            return self._jitted.lower(*arguments).compile()
        words += [os.environ.get("XLA_FLAGS", ""), *(str(jax.config.values.get(name)) for name in _SETTINGS)]
        key = hashlib.sha256("\n".join(words).encode()).hexdigest()
        if (payload := load(key)) is not None:
            # Whatever keeps an entry from loading, compiling again is the remedy.
            with suppress(Exception):
                return _loaded(payload)
        compiled = self._jitted.lower(*arguments).compile()
        with suppress(ValueError, jax.errors.JaxRuntimeError):
            payload = pickle.dumps(serialize_executable.serialize(compiled))
            # A program that came from JAX's own cache is serialised without its code, which shows only when it runs.
            if jax.config.jax_compilation_cache_dir:
                jax.block_until_ready(_loaded(payload)(*arguments[self._static :]))
            store(key, payload)
        return compiled


def _loaded(payload: bytes) -> Callable[..., Any]:
    program, takes, gives = pickle.loads(payload)
    return serialize_executable.deserialize_and_load(program, takes, gives, execution_devices=jax.local_devices()[:1])


class _ForeignCodeError(Exception):
    """A static argument holds code that is not censjax's, so the source's hash does not vouch for it."""


def _described(value: Any) -> str:
    """Words that are the same in every process for the same static argument, and differ for any other."""
    if value is None or isinstance(value, str | int | float | np.number | np.bool_):
        return repr(value)
    value = inspect.unwrap(value)
    kind = value if isinstance(value, FunctionType | type) else type(value)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if kind is not tuple and (not name.startswith("censjax.") or "<" in name):
        raise _ForeignCodeError
    if kind is value:
        return name
    if not isinstance(value, tuple) and not is_dataclass(value):
        raise _ForeignCodeError
    parts = value if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]
    return f"{name}({', '.join(map(_described, parts))})"


@cache
def _machine() -> str:
    """The versions and the processor. Where its features cannot be read, the machine's name stands in for them."""
    processor = f"{platform.machine()} {platform.node()}"
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        processor = next(line for line in lines if line.startswith(("flags", "Features")))
    versions = platform.python_version(), jax.__version__, jaxlib.__version__
    return f"{_SOURCE} {versions} {processor} {jax.process_index()}"

"""Reads the variables behind a Python function, to tell without calling it whether it may have changed."""

import hashlib
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_LIBRARIES = tuple(str(Path(folder, "_")).removesuffix("_") for folder in _FOLDERS)
_FIXED = (type(None), int, float, complex, str, bytes, np.generic, np.ufunc, BuiltinFunctionType)


def in_library(file: str) -> bool:
    """Whether a source file is Python's, an installed package's or censjax's, whose variables stay as they are."""
    return file.startswith(_LIBRARIES)


def global_names(code: CodeType) -> set[str]:
    """The names that some code may look up in its module, or as attributes."""
    return set(code.co_names).union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def surroundings(function: Any) -> list[Any]:
    """All that a function can read. Compare two such lists with `unchanged`."""
    return list(_reached(function, set(), set()))


def unchanged(before: list[Any], now: list[Any]) -> bool:
    pairs = zip(before, now, strict=True)
    return len(before) == len(now) and all(
        a is b or (type(a) is bytes and type(b) is bytes and a == b) for a, b in pairs
    )


def _reached(value: Any, names: set[str], seen: set[int]) -> Iterator[Any]:
    """Objects that cannot change, digests of arrays, and for anything that cannot be read a new object each time."""
    yield value
    if id(value) in seen or isinstance(value, _FIXED):
        return
    inner: list[Any] = []
    if isinstance(value, FunctionType):
        seen.add(id(value))
        names = set() if in_library(value.__code__.co_filename) else global_names(value.__code__)
        inner = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            # A variable that has not been assigned yet leaves its cell empty.
            with suppress(ValueError):
                inner.append(cell.cell_contents)
        inner += [value.__globals__[name] for name in sorted(names & value.__globals__.keys())]
    elif isinstance(value, ModuleType):
        own = () if in_library(getattr(value, "__file__", None) or "") else sorted(names & vars(value).keys())
        inner = [vars(value)[name] for name in own]
        # Modules may import each other in a circle, so those inside one are not followed.
        yield from (object() for item in inner if isinstance(item, ModuleType))
        inner = [item for item in inner if not isinstance(item, ModuleType)]
    elif isinstance(value, partial):
        inner = [value.func, value.args, value.keywords]
    elif type(value) in (list, tuple, dict):
        seen.add(id(value))
        inner = [*value, *value.values()] if isinstance(value, dict) else list(value)
    elif type(value) is np.ndarray and value.dtype != object:
        yield hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, jax.core.Tracer) or not (isinstance(value, jax.Array) or _is_from_jax(value)):
        yield object()
    for item in inner:
        yield from _reached(item, names, seen)


def _is_from_jax(value: Any) -> bool:
    """Such as `jnp.exp` or `jax.nn.softplus`, as opposed to the user's own function under `jax.jit`."""
    return callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in ("jax", "censjax")

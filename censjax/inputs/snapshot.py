"""Copies a user's function together with the variables that it reads, so that it stays as it was at a fit."""

import copy
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from censjax.core.closures import global_names, in_library


def snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy that no later assignment can change. The functions of libraries are taken as they are."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is partial:
        arguments = [snapshot(argument, copies) for argument in value.args]
        return partial(snapshot(value.func, copies), *arguments, **snapshot(value.keywords, copies))
    if type(value) is dict:
        copies[id(value)] = entries = {}
        entries.update({key: snapshot(entry, copies) for key, entry in value.items()})
        return entries
    if isinstance(value, MethodType):
        return MethodType(snapshot(value.__func__, copies), snapshot(value.__self__, copies))
    if isinstance(value, FunctionType):
        return value if in_library(value.__code__.co_filename) else _detached(value, copies)
    # JAX's arrays cannot change, and a copy of a jitted function would be compiled again.
    if type(value).__module__.startswith("jax"):
        return value
    # Modules, open files and locks cannot be copied.
    with suppress(Exception):
        return copy.deepcopy(value)
    return value


def _detached(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    names: dict[str, Any] = {}
    twin = copies[id(function)] = FunctionType(function.__code__, names, function.__name__, None, cells)
    twin.__defaults__ = tuple(snapshot(value, copies) for value in function.__defaults__ or ())
    twin.__kwdefaults__ = {name: snapshot(value, copies) for name, value in (function.__kwdefaults__ or {}).items()}
    vars(twin).update(vars(function))
    for name in {"__name__", "__package__", *global_names(function.__code__)} & function.__globals__.keys():
        names[name] = snapshot(function.__globals__[name], copies)
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        # A variable that has not been assigned yet leaves its cell empty.
        with suppress(ValueError):
            cell.cell_contents = snapshot(original.cell_contents, copies)
    return twin

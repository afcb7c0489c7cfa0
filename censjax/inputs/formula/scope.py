"""The caller's functions and constants that a formula may use, as they were at the fit."""

import numbers
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import cloudpickle


class Scope(Mapping[str, Any]):
    """Names with their values. A value is copied when it is first used, and only the used ones are pickled."""

    def __init__(self, visible: Mapping[str, Any] | None = None) -> None:
        self._visible, self._used = dict(visible or {}), dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if name not in self._used:
            # This imports JAX, for which a fault in a formula on the command line need not wait.
            from censjax.inputs.snapshot import snapshot

            self._used[name] = snapshot(self._visible[name])
        return self._used[name]

    @property
    def used(self) -> dict[str, Any]:
        return dict(self._used)

    def __contains__(self, name: object) -> bool:
        return name in self._visible

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible)

    def __len__(self) -> int:
        return len(self._visible)

    def __getstate__(self) -> bytes:
        # Plain pickle cannot store a module, a lambda or a notebook's function.
        return cloudpickle.dumps(self._used)

    def __setstate__(self, packed: bytes) -> None:
        self._visible = cloudpickle.loads(packed)
        self._used = dict(self._visible)


def caller_scope() -> Scope:
    """The functions, modules and scalars of the code that called censjax.

    Arrays are left out: a variable must be a column, so that one row mask covers everything.
    """
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "censjax":
        frame = frame.f_back
    visible, usable = {**frame.f_globals, **frame.f_locals}, (ModuleType, numbers.Real, str)
    return Scope({name: value for name, value in visible.items() if callable(value) or isinstance(value, usable)})

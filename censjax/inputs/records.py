"""Writes plain values and arrays as strict JSON, and reads them back. No text can name a class or a function."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import OptionError

Record = dict[str, Any]

_KINDS = {"f": float, "i": np.int64, "u": np.uint64, "b": bool, "U": str}
# The types that JSON lacks are dicts with one of these keys.
_READERS: dict[str, Any] = {
    "$float": float,
    "$bytes": bytes.fromhex,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$index": lambda labels: pd.Index(labels, tupleize_cols=False),
    "$series": lambda parts: pd.Series(parts[1], index=parts[0]),
    "$array": lambda parts: np.array(parts[2], dtype=_KINDS[parts[0]]).reshape(parts[1]),
}


def dumps(record: Record) -> str:
    """One line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(_plain(value), allow_nan=False)}" for key, value in record.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_typed)


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple):
        return {"$tuple": _plain(list(value))}
    if isinstance(value, set | frozenset):
        return {"$set": _plain(sorted(value, key=repr))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in _READERS for key in value):
            return {key: _plain(item) for key, item in value.items()}
        return {"$dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, pd.Index):
        return {"$index": [_plain(as_label(label)) for label in value.tolist()]}
    if isinstance(value, pd.Series):
        return {"$series": [_plain(value.index), _plain(value.to_numpy())]}
    if isinstance(value, np.ndarray) and value.dtype.kind in _KINDS:
        return {"$array": [value.dtype.kind, list(value.shape), _plain(value.ravel().tolist())]}
    raise OptionError(f"It holds a {type(value).__name__}, which has no plain form.")


def as_label(level: Any) -> Any:
    """Levels are matched by their text, so that of an interval or a date stands for it."""
    return level if isinstance(level, int | float | str) else str(level)


def _typed(entries: dict[str, Any]) -> Any:
    key = next(iter(entries), None)
    return _READERS[key](entries[key]) if len(entries) == 1 and key in _READERS else entries

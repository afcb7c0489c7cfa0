"""Takes what an encoder has learnt to a record and back.

A file is text from anywhere. So its formula may use only the listed functions, and is evaluated with an empty scope.
The caller's constants come back as columns.
"""

import builtins
from collections.abc import Iterable, Mapping
from dataclasses import fields
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from censjax.errors import OptionError
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.functions import BUILT_IN, function_named
from censjax.inputs.formula.listed import require_listed
from censjax.inputs.formula.scope import Scope
from censjax.inputs.formula.syntax import Formula, expressions
from censjax.inputs.records import Record
from censjax.inputs.table import MissingCodes, Table

# A statistic with more values than this may well be part of a column.
_MOST_IN_A_STATISTIC = 101


def require_plain(formulas: Iterable[Formula], further: Iterable[Term] = ()) -> None:
    parts = [getattr(formula, field.name) for formula in formulas for field in fields(formula)]
    items = [item for part in parts for item in (part if isinstance(part, tuple) else [part])]
    require_listed(expressions([*(item for item in items if isinstance(item, Term)), *further]))


def encoder_record(encoder: Encoder) -> Record:
    constants = {}
    for name, value in encoder.scope.used.items():
        if isinstance(value, Real | str):
            constants[name] = value if isinstance(value, str) else float(value)
        elif _would_change(name, value, encoder.scope):
            raise OptionError(f"Its formula uses your own {name}, and a saved fit holds no code.")
    for code, state in encoder.memory.items():
        for part in state.values():
            if "only_for" in part:
                raise OptionError(f"{code} depends on the other rows, so it has no value for new ones.")
            if np.size(part.get("statistic", 0)) > _MOST_IN_A_STATISTIC:
                raise OptionError(f"{code} keeps values of the fitted rows, and a saved fit holds none.")
    return {"constants": constants, "text": encoder._text, "memory": encoder.memory}


def restored_encoder(record: Record) -> Encoder:
    return Encoder(Scope(), dict(record["memory"]), set(record["text"]))


def _would_change(name: str, value: Any, scope: Scope) -> bool:
    """Whether the name would mean something else with an empty scope. An unknown function is refused as unlisted."""
    if name in BUILT_IN:
        return value is not BUILT_IN[name] and (not callable(value) or function_named(name, scope) is value)
    return isinstance(value, ModuleType) or value is not getattr(builtins, name, value)


class TableWithConstants(Table):
    """New rows, with a further column for each constant that they do not have themselves."""

    def __init__(self, data: Any, missing_codes: MissingCodes, constants: Mapping[str, float | str]) -> None:
        super().__init__(data, missing_codes, new=True)
        self._constants = {name: value for name, value in constants.items() if name not in self}
        self._places |= {name: [-1] for name in self._constants}
        self.read.stored.update({name: pd.Series(np.full(self.rows, value)) for name, value in self._constants.items()})

    def coded(self, name: str, *, measured: bool = True) -> np.ndarray:
        return super().coded(name, measured=measured) & (name not in self._constants)

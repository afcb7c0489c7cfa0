"""Chooses which of a file's columns to load."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import pandas as pd

from censjax.errors import OptionError
from censjax.inputs.table import Table

Columns: TypeAlias = Sequence[str] | str | Callable[[list[str]], Sequence[str]] | None
"""Names, a function from the file's names to those that are wanted, or None for all."""


def table_of_names(names: Sequence[str]) -> Table:
    """A table with no values, in which to look up names as a fit would."""
    return Table(pd.DataFrame(index=[0], columns=list(names)))


def select(names: Sequence[str], columns: Columns) -> list[int]:
    """The positions of the wanted columns. A column without a name is never wanted."""
    named = [name for name in names if name]
    if columns is None:
        return [place for place, name in enumerate(names) if name]
    wanted = columns(named) if callable(columns) else [columns] if isinstance(columns, str) else list(columns)
    if not wanted:
        raise OptionError("columns names no column to read.")
    table = table_of_names(named)
    for name in wanted:
        # This refuses a name that is absent or repeated.
        table.stored(name)
    return [names.index(name) for name in dict.fromkeys(wanted)]

"""Turns the columns that a fit read into plain arrays of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from censjax.core.arrays import Array, is_traced
from censjax.core.inference.sandwich import Grouping
from censjax.errors import DataError
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import Source, Survey
from censjax.inputs.table import Table
from censjax.inputs.text import label_of

MARKS = "subset="
"""The column that stands for a subset which was given as True or False for each row."""

_EXACT_FLOATS = 2**53


def side_column(name: str) -> str:
    """The column that says which of some laboratory results were written with "<" or ">"."""
    return f"side({name})"


@dataclass(frozen=True)
class Vocabulary:
    """How each column becomes numbers. A label that is no number stands as its place among the fit's labels."""

    survey: Survey

    @property
    def source(self) -> Source:
        assert self.survey.source is not None
        return self.survey.source

    @cached_property
    def labels(self) -> dict[str, pd.Index]:
        """Those of each column that holds categories."""
        (read, options, _), table = self.source, self._table(self.source.columns.stored)
        ids = [name for name in options.id_columns if not _are_numbers(table.ids(name))]
        return {name: self._categories(table, name).categories for name in (*sorted(read.labelled), *ids)}

    @cached_property
    def remarks(self) -> dict[str, Any]:
        """What each parser says of its column besides the numbers. It is None if that differs by row."""
        read, table = self.source.columns, self._table(self.source.columns.stored)
        said = {name: table.parsed(name, parse)[1] for name, parse in read.parsers.items()}
        return {name: None if np.ndim(own) else own for name, own in said.items()}

    @cached_property
    def names(self) -> list[str]:
        subset = self.source.options.subset
        sides = [side_column(name) for name, said in self.remarks.items() if said is None]
        return [*self.source.columns.stored, *sides, *[MARKS] * bool(subset and subset.condition is None)]

    @cached_property
    def own(self) -> dict[str, np.ndarray]:
        """The fit's columns."""
        (read, options, _), marks = self.source, {}
        if options.subset and options.subset.marks is not None:
            marks[MARKS] = options.subset.marks.to_numpy(float, na_value=np.nan)[self.source.origin]
        return self._converted(self._table({**read.stored, **marks}))

    @cached_property
    def design(self) -> tuple[np.ndarray, Grouping | None]:
        """Some of the fit's rows that show all of its clusters, and their grouping."""
        options, survey = self.source.options, self.survey
        if len(options.ways) != 1 or (survey.cov_type == "HC1" and options.strata is None):
            return survey.kept, survey.clusters
        # A cluster that had no row in the fit may have one in another sample.
        table, design = self._table(self.source.columns.stored), replace(options, weights=None, freq_weights=None)
        design.drop_unusable(table, mask := RowMask(table.rows))
        return mask.keep, design.read(table, mask).clusters

    def keys(self, name: str) -> np.ndarray:
        """The number that stands for each of a column's labels."""
        labels = self.labels[name]
        return labels.to_numpy(float) if _are_numbers(labels) else np.arange(len(labels), dtype=float)

    def numeric(self, data: Any) -> dict[str, Array]:
        """The columns of a frame or a dict. If all are arrays of numbers already, they are passed on as they are."""
        read, options, _ = self.source
        if isinstance(data, Mapping):
            for name in (name for name in read.stored if name not in data):
                raise DataError(f"The data have no column {name!r}.")
            if is_traced(dict(data)) or all(_is_numeric(data.get(name)) for name in self.names):
                for name in (name for name in self.names if not _is_numeric(data.get(name))):
                    raise DataError(f"The column {name!r} must be an array of numbers, as columns() gives it.")
                if options.freq_weights is None or is_traced(dict(data)):
                    return {name: data[name] for name in self.names}
                origin = options.table({options.freq_weights: data[options.freq_weights]}, None).origin
                return self._once({name: np.asarray(data[name])[origin] for name in self.names})
        table = self._table(data)
        return self._converted(table if options.freq_weights is None else table.repeated(options.counts(table)))

    def _table(self, data: Any) -> Table:
        return Table(data, self.source.columns.missing_codes, new=True)

    def _converted(self, table: Table) -> dict[str, np.ndarray]:
        parsers, columns = self.source.columns.parsers, dict[str, np.ndarray]()
        for name in self.names:
            if name in parsers and name not in self.labels:
                columns[name], said = table.parsed(name, parsers[name])
                columns |= {side_column(name): 1.0 * said} if self.remarks[name] is None else {}
            elif name in self.labels:
                known, found = (
                    dict(zip(map(label_of, self.labels[name]), self.keys(name), strict=True)),
                    self._categories(table, name),
                )
                # A new label gets a number that no known one has.
                keys = [known.get(label_of(label), -np.inf) for label in found.categories]
                columns[name] = np.array([*keys, np.nan])[found.codes]
            elif name not in columns:
                # Missing codes stay, since a flag tells them from blanks.
                stored = table.stored(name)
                columns[name] = Table({name: stored}).numbers(name) if _are_numbers(stored) else table.numbers(name)
        return self._once(columns)

    def _once(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Rows that have been repeated by their frequencies each count once."""
        name = self.source.options.freq_weights
        return columns if name is None else columns | {name: np.sign(columns[name])}

    def _categories(self, table: Table, name: str) -> pd.Categorical:
        is_label = name in self.source.columns.labelled
        return pd.Categorical(table.values(name, labels=True) if is_label else table.ids(name))


def _are_numbers(values: pd.Series | pd.Index) -> bool:
    """Whether floats hold them exactly."""
    kind = values.dtype.kind
    return kind in "fb" or (kind in "iu" and not (np.abs(values.to_numpy(float, na_value=0)) >= _EXACT_FLOATS).any())


def _is_numeric(column: Any) -> bool:
    return isinstance(column, jax.Array) or (type(column) is np.ndarray and column.dtype.kind in "fiub")

"""Reads single columns of any data frame as floats or as categories."""

import copy
import datetime
import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from pyarrow import ArrowException

from censjax.errors import DataError, OptionError
from censjax.inputs.containers import open_container
from censjax.inputs.text import dates_error, label_of, numbers_or_labels, parse_numbers, stripped_text

Column: TypeAlias = Any
"""A float64 array with NaN for missing values, or a `pandas.Categorical`."""

MissingCodes: TypeAlias = Collection[Any] | Mapping[str, Any] | float | None

# pandas.read_sas decodes the zeros of a transport file as 2**-260, which a later file may hold with fewer digits.
_SAS_ZERO = (4.99e-79, 5.41e-79)
# Floats hold every whole number below this.
_EXACT_FLOATS = 2**53


Parser: TypeAlias = Callable[[pd.Series, str], tuple[np.ndarray, Any]]
"""Maps a named column of text to its numbers (n,), and to what else the text says."""


class Labelled(NamedTuple):
    """A traced column of labels, as each row's place (n,) in a series of them."""

    places: Any
    labels: pd.Series


class ReadColumns(NamedTuple):
    """The columns that have been read so far, with the names of those that were taken for labels or parsed."""

    stored: dict[str, pd.Series]
    labelled: set[str]
    parsers: dict[str, Parser]
    missing_codes: Any


class Table:
    """A user's data. Rows are matched by position, so the frame's index plays no part.

    Attributes:
        index: the rows' labels, for results that have one value a row.
        origin: (n,) the row of the data that each one comes from, or a slice of them all.
    """

    def __init__(self, data: Any, missing_codes: MissingCodes = None, *, new: bool = False) -> None:
        """`new` data, for a model that has been fitted, need not have every column that has missing codes."""
        names, self.index, self._column = open_container(data)
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._places.setdefault(str(name), []).append(place)
        self._missing_codes: Any = missing_codes
        self.read = ReadColumns({}, set(), {}, missing_codes)
        self._values: dict[str, Column] = {}
        self._codes: dict[str, np.ndarray] = {}
        self.rows = self.given_rows = len(self.index)
        self.origin: np.ndarray | slice = slice(None)
        if self.rows == 0:
            raise DataError("The data have no rows.")
        for name in missing_codes if isinstance(missing_codes, Mapping) and not new else ():
            self.require(name)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    @property
    def missing_codes(self) -> MissingCodes:
        return self._missing_codes

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def repeated(self, counts: np.ndarray) -> "Table":
        """The same table with each row so many times."""
        table, origin = copy.copy(self), np.repeat(np.arange(self.rows), counts)
        table.rows, table.index, table.origin = len(origin), self.index[origin], origin
        table.read, table._values, table._codes = ReadColumns({}, set(), {}, self._missing_codes), {}, {}
        return table

    def require(self, name: str) -> None:
        if not isinstance(name, str):
            raise OptionError(f"Expected the name of a column, but got {type(name).__name__}.")
        if name not in self:
            lowered = {known.lower(): known for known in self._places}
            close = difflib.get_close_matches(name.lower(), lowered, n=1)
            hint = f" Did you mean {lowered[close[0]]!r}?" if close else ""
            raise DataError(f"The data have no column {name!r}.{hint}")

    def stored(self, name: str) -> pd.Series:
        """A column in its own type, with any missing codes still in it."""
        self.require(name)
        if len(places := self._places[name]) > 1:
            raise DataError(f"The data have {len(places)} columns named {name!r}.")
        if name not in self.read.stored:
            try:
                series = _with_true_zeros(self._column(places[0]))
            except (ArrowException, UnicodeError) as error:
                raise DataError(f"Column {name!r} cannot be read: {error}") from error
            self.read.stored[name] = series if isinstance(self.origin, slice) else pd.Series(series.array[self.origin])
        return self.read.stored[name]

    def series(self, name: str, *, measured: bool = True) -> pd.Series:
        """A column in its own type, with missing codes blanked.

        A plain list of codes applies only to `measured` columns, since 99 is a fine cluster id or weight.
        """
        series = self.stored(name)
        if self._missing_codes is None or not (coded := self.coded(name, measured=measured)).any():
            return series
        return (series.convert_dtypes() if series.dtype.kind in "iub" else series).mask(coded)

    def coded(self, name: str, *, measured: bool = True) -> np.ndarray:
        """(n,) True where a column holds a missing code."""
        codes = codes_of(self._missing_codes, name, measured)
        return _is_coded(self.stored(name), codes) if codes else np.zeros(self.rows, dtype=bool)

    def values(self, name: str, *, labels: bool = False) -> Column:
        """A variable of the model. With `labels`, text, dates and long ids are categorical."""
        if labels and not _fits_floats(series := self.series(name)):
            self.read.labelled.add(name)
            return _categories(series)
        if name not in self._values:
            self._values[name] = _read(self.series(name), name)
            self.read.labelled.update([name] * isinstance(self._values[name], pd.Categorical))
        return self._values[name]

    def parsed(self, name: str, parse: Parser) -> tuple[np.ndarray, Any]:
        """A column of text that stands for numbers, such as laboratory results."""
        self.read.parsers[name] = parse
        return parse(self.series(name), name)

    def ids(self, name: str) -> pd.Series:
        """A column that only tells groups apart, such as clusters. Its values are exact, or missing."""
        series = self.series(name, measured=False)
        if series.dtype.kind == "f" and (series.abs() >= 2.0 ** (np.finfo(series.dtype.type).nmant + 1)).any():
            raise DataError(
                f"The ids in {name!r} are too long for the floats that hold them, so some may have merged. "
                "Load the column as text or as whole numbers."
            )
        return stripped_text(series) if pd.api.types.is_string_dtype(series.dtype) else series

    def codes(self, name: str) -> np.ndarray:
        """(n,) a number from 0 for each of a column's `ids`, and -1 where it is missing."""
        self.require(name)
        if name not in self._codes:
            self._codes[name] = pd.factorize(self.ids(name))[0]
        return self._codes[name]

    def numeric_variables(self) -> dict[str, np.ndarray]:
        """Those that have been read so far."""
        return {name: column for name, column in self._values.items() if isinstance(column, np.ndarray)}

    def numbers(self, name: str, *, measured: bool = True) -> np.ndarray:
        """A column that must be numeric."""
        column = self.values(name) if measured else _read(self.series(name, measured=False), name)
        if isinstance(column, pd.Categorical):
            example = next(iter(column.categories), None)
            raise DataError(f"Column {name!r} must hold numbers, but holds categories such as {example!r}.")
        return column


def codes_of(codes: Any, name: str, measured: bool) -> list[Any]:
    """The missing codes that apply to a column."""
    codes = codes.get(name) if isinstance(codes, Mapping) else codes if measured else None
    return [] if codes is None else list(codes) if pd.api.types.is_list_like(codes) else [codes]


def is_missing(column: Column) -> np.ndarray:
    # Reading a file does not need JAX, which this would import.
    from censjax.core.arrays import namespace

    if isinstance(column, Labelled):
        return namespace(column).asarray(column.labels.isna().to_numpy())[column.places]
    return np.asarray(pd.isna(column)) if (xp := namespace(column)) is np else xp.isnan(column)


def take(column: Column, rows: np.ndarray | slice) -> Column:
    """Select rows. A category that no selected row has is no longer a level."""
    return column[rows].remove_unused_categories() if isinstance(column, pd.Categorical) else column[rows]


def as_stored(number: float, column: np.ndarray) -> float:
    """A typed number as it stands in a column, which differs if that column was ever kept in 32 bits."""
    with np.errstate(over="ignore"):
        short = float(np.float32(number))
        rounded = short != number and (column == short).any()
        return short if rounded and np.array_equal(column.astype(np.float32), column, equal_nan=True) else number


def without_sas_zeros(values: np.ndarray) -> np.ndarray:
    low, high = _SAS_ZERO
    # As whole numbers, the bits of zeros and tiny values are the smallest, so one quick pass clears most columns.
    if not len(values) or values.view(np.uint64).min() > np.float64(high).view(np.uint64):
        return values
    tiny = (values > low) & (values <= high)
    return np.where(tiny, 0.0, values) if tiny.any() else values


def _with_true_zeros(series: pd.Series) -> pd.Series:
    if series.dtype.kind != "f":
        return series
    values = _floats(series)
    return series if (mended := without_sas_zeros(values)) is values else pd.Series(mended)


class _Held:
    """A series's memory, for a NumPy view. pandas spares it from edits only while the series itself is held."""

    def __init__(self, series: pd.Series) -> None:
        self._series, self.__array_interface__ = series, series.to_numpy().__array_interface__


def _floats(series: pd.Series) -> np.ndarray:
    return np.asarray(_Held(series)) if series.dtype == float else series.to_numpy(float, copy=True, na_value=np.nan)


def _is_coded(series: pd.Series, codes: list[Any]) -> np.ndarray:
    """A code matches as a number or as text, however either is stored."""
    texts = pd.Index([label_of(code).strip() for code in codes], dtype="string")
    numbers = [number for number in parse_numbers(texts) if not np.isnan(number)]
    if _fits_floats(series):
        values = _floats(series)
        # Parts of a column may have been kept in 32 bits. No real value equals such a fraction by chance.
        fractions = [float(np.float32(number)) for number in numbers if number % 1 > 0]
        return np.isin(values, [*numbers, *fractions, *(as_stored(number, values) for number in numbers)])
    places, distinct = pd.factorize(series)
    written = stripped_text(pd.Series(distinct))
    short = [number for number in numbers if abs(number) < _EXACT_FLOATS]
    coded = written.isin(texts).to_numpy() | distinct.isin(codes) | np.isin(parse_numbers(written), short)
    return np.append(coded, False)[places]


def _fits_floats(series: pd.Series) -> bool:
    if series.dtype.kind in "iu":
        return not (np.abs(_floats(series)) >= _EXACT_FLOATS).any()
    return series.dtype.kind in "fb"


def _categories(series: pd.Series) -> pd.Categorical:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.array.copy()
    return pd.Categorical(series if series.dtype.kind in "iu" else stripped_text(series))


def _read(series: pd.Series, name: str) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.array.copy()
    if series.dtype.kind in "fiub":
        return _floats(series)
    example = next(iter(series.dropna()), "")
    if isinstance(example, datetime.date | datetime.time | datetime.timedelta | pd.Period):
        raise dates_error(name, example)
    if not isinstance(example, str | pd.Interval):
        raise DataError(f"Column {name!r} holds values of the type {type(example).__name__}, not real numbers or text.")
    column = numbers_or_labels(series, name)
    return column if isinstance(column, pd.Categorical) else without_sas_zeros(column)

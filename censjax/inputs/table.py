"""Reads single columns of any data frame as floats or as categories."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from censjax.errors import DataError, OptionError
from censjax.inputs.files.parquet import Stream

Column: TypeAlias = Any
"""A float64 array with NaN for missing values, or a `pandas.Categorical`."""

MissingCodes: TypeAlias = Collection[Any] | Mapping[str, Any] | float | None

# pandas.read_sas decodes the zeros of a transport file as this number.
_SAS_ZERO = 2.0**-260


class Table:
    """A user's data. Rows are matched by position, so the frame's index plays no part."""

    def __init__(self, data: Any, missing_codes: MissingCodes = None, *, new: bool = False) -> None:
        """`new` data, for a model that has been fitted, need not have every column that has missing codes."""
        self._frame = _as_frame(data)
        self._names = {str(name): name for name in self._frame.columns}
        self._missing_codes = missing_codes
        self._values: dict[str, Column] = {}
        self.rows = len(self._frame)
        if self.rows == 0:
            raise DataError("The data have no rows.")
        for name in missing_codes if isinstance(missing_codes, Mapping) and not new else ():
            self.require(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def index(self) -> pd.Index:
        """The rows' labels, for results that have one value a row."""
        return self._frame.index if isinstance(self._frame, pd.DataFrame) else pd.RangeIndex(self.rows)

    def require(self, name: str) -> None:
        if not isinstance(name, str):
            raise OptionError(f"Expected the name of a column, but got {type(name).__name__}.")
        if name not in self:
            lowered = {known.lower(): known for known in self._names}
            close = difflib.get_close_matches(name.lower(), lowered, n=1)
            hint = f" Did you mean {lowered[close[0]]!r}?" if close else ""
            raise DataError(f"The data have no column {name!r}.{hint}")

    def series(self, name: str, *, measured: bool = True) -> pd.Series:
        """A column in its own type, with missing codes blanked.

        A plain list of codes applies only to `measured` columns, since 99 is a fine cluster id or weight.
        """
        self.require(name)
        series = self._frame[self._names[name]]
        if isinstance(series, pd.DataFrame):
            raise DataError(f"The data have {series.shape[1]} columns named {name!r}.")
        if not isinstance(series, pd.Series):
            series = pd.Series(series.to_numpy()) if series.dtype != nw.Enum else _enum_as_categorical(series)
        codes = self._missing_codes
        codes = codes.get(name) if isinstance(codes, Mapping) else codes if measured else None
        if codes is None:
            return series
        codes = list(codes) if pd.api.types.is_list_like(codes) else [codes]  # type: ignore[arg-type]
        return series.mask(series.isin(codes) | series.isin([str(code) for code in codes]))

    def values(self, name: str, *, labels: bool = False) -> Column:
        """A variable of the model. With `labels`, text is categorical even if it looks like numbers."""
        if labels and not pd.api.types.is_numeric_dtype(series := self.series(name)):
            return _categories(series)
        if name not in self._values:
            self._values[name] = _read(self.series(name), name)
        return self._values[name]

    def numeric_variables(self) -> dict[str, np.ndarray]:
        """Those that have been read so far."""
        return {name: column for name, column in self._values.items() if isinstance(column, np.ndarray)}

    def numbers(self, name: str, *, measured: bool = True) -> np.ndarray:
        """A column that must be numeric."""
        column = self.values(name) if measured else _read(self.series(name, measured=False), name)
        if isinstance(column, pd.Categorical):
            example = column.categories[0]
            raise DataError(f"Column {name!r} must hold numbers, but holds categories such as {example!r}.")
        return column


def is_missing(column: Column) -> np.ndarray:
    return np.asarray(pd.isna(column))


def take(column: Column, rows: np.ndarray | slice) -> Column:
    """Select rows. A category that no selected row has is no longer a level."""
    return column[rows].remove_unused_categories() if isinstance(column, pd.Categorical) else column[rows]


def label_of(value: Any) -> str:
    """A level as text, in which 2, 2.0 and "2" are alike."""
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


def stripped_text(series: pd.Series) -> pd.Series:
    """A column as text, with blank cells missing."""
    text = series.astype("string").str.strip()
    return text.mask((text == "").fillna(False))


def parse_numbers(text: pd.Series) -> np.ndarray:
    """Floats, with NaN where the text is no number."""
    return pd.to_numeric(text, errors="coerce").to_numpy(dtype=float, na_value=np.nan)


def _as_frame(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, Stream):
        raise DataError("Only mle, with one censored regressor, can stream its data. Load them with read().")
    try:
        if isinstance(data, Mapping):
            return pd.DataFrame({k: v if isinstance(v, pd.Series) else np.asarray(v) for k, v in data.items()})
        return nw.from_native(data, eager_only=True)
    except (TypeError, ValueError) as error:
        kind = type(data).__name__
        raise DataError(f"data must be a data frame or a dict of equally long columns; this {kind} is not.") from error


def _enum_as_categorical(series: Any) -> pd.Series:
    return pd.Series(pd.Categorical(series.to_numpy(), categories=list(series.dtype.categories)))


def _categories(series: pd.Series) -> pd.Categorical:
    return series.array if isinstance(series.dtype, pd.CategoricalDtype) else pd.Categorical(stripped_text(series))


def _read(series: pd.Series, name: str) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.array
    if series.dtype == object:
        series = series.convert_dtypes()
    if series.dtype.kind in "mMc":
        raise DataError(f"Column {name!r} has the type {series.dtype}. Convert it to real numbers first.")
    if pd.api.types.is_numeric_dtype(series) or series.dtype.kind == "b":
        return _checked(series.to_numpy(dtype=float, na_value=np.nan), name)

    text = stripped_text(series)
    numbers, present = parse_numbers(text), text.notna().to_numpy()
    words = present & np.isnan(numbers)
    if not words.any():
        return _checked(numbers, name)
    if 2 * words.sum() <= present.sum():
        raise DataError(
            f"Column {name!r} is mostly numbers, but {words.sum():,} of its values are text, such as "
            f"{text[words].iloc[0]!r}. List such values in missing_codes, put a lab result inside cens(), "
            f"or write C({name}) if the column is categorical."
        )
    return pd.Categorical(text)


def _checked(values: np.ndarray, name: str) -> np.ndarray:
    sas_zeros = values == _SAS_ZERO
    return np.where(sas_zeros, 0.0, values) if sas_zeros.any() else values

"""Turns a column of any container into a pandas series of the same type, by Arrow's own conversions."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from censjax.errors import DataError

# As floats, which a missing value would make them, long ids could merge.
_EXACT = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}


class Container(NamedTuple):
    """A user's columns, each converted only when it is asked for."""

    names: list[Any]
    index: pd.Index
    column: Callable[[int], pd.Series]


def open_container(data: Any) -> Container:
    if isinstance(data, pd.DataFrame):
        return Container(list(data.columns), data.index, lambda place: _typed(_own(data.iloc[:, place])))
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if hasattr(data, "part_rows"):
        raise DataError("Only mle can fit a stream. Load the data with read().")
    try:
        frame = nw.from_native(pa.table(data) if isinstance(data, pa.RecordBatch) else data, eager_only=True)
    except (TypeError, ValueError) as error:
        kind = type(data).__name__
        raise DataError(f"data must be a data frame or a dict of equally long columns; this {kind} is not.") from error
    return Container(frame.columns, pd.RangeIndex(len(frame)), lambda place: _from_narwhals(frame[:, place]))


def from_arrow(column: pa.Array | pa.ChunkedArray) -> pd.Series:
    kind = column.type
    if pa.types.is_dictionary(kind):
        # Each chunk has its own dictionary, which may itself hold a null, or a label twice.
        chunks, codes = getattr(column, "chunks", [column]), []
        places, levels = pd.factorize(from_arrow(pa.chunked_array([chunk.dictionary for chunk in chunks])))
        for chunk in chunks:
            own, places = np.split(places, [len(chunk.dictionary)])
            codes.append(np.append(own, -1)[chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
        return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), levels, kind.ordered))
    if pa.types.is_decimal(kind):
        # Arrow's direct cast can miss the nearest float, and so a limit.
        column = column.cast(pa.string())
        column = column if kind.scale == 0 else column.cast(pa.float64())
    elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        column = column.cast(pa.large_string())
    elif pa.types.is_null(kind):
        column = column.cast(pa.float64())
    return column.to_pandas(date_as_object=False, types_mapper=_EXACT.get if column.null_count else None)


def _own(series: pd.Series) -> pd.Series:
    """A series that no later edit of the user's frame reaches. From version 3, pandas copies at that edit."""
    return series if int(pd.__version__.partition(".")[0]) >= 3 else series.copy()


def _typed(series: pd.Series) -> pd.Series:
    if series.dtype != object and not isinstance(series.dtype, pd.ArrowDtype):
        return series
    # Objects of several types, such as numbers among words, are read as text.
    with suppress(pa.ArrowException, OverflowError):
        return from_arrow(pa.array(series, from_pandas=True))
    return series.astype("string")


def _from_narwhals(series: Any) -> pd.Series:
    if series.dtype == nw.Object:
        return _typed(pd.Series(series.to_list(), dtype=object))
    column = _typed(from_arrow(series.to_native() if series.implementation.is_pyarrow() else series.to_arrow()))
    if series.implementation.is_polars() and series.dtype == nw.Categorical:
        # polars sorts such labels as text, whatever order they came in.
        return column.cat.reorder_categories(column.cat.categories.sort_values())
    return column


def _from_mapping(data: Mapping[Any, Any]) -> Container:
    columns = list(data.values())
    single = [np.isscalar(c) or c is None or getattr(c, "shape", None) == () for c in columns]
    lengths = {len(c) if hasattr(c, "__len__") else -1 for c, one in zip(columns, single, strict=True) if not one}
    if len(lengths) != 1 or -1 in lengths or any(getattr(c, "ndim", 1) > 1 or isinstance(c, Mapping) for c in columns):
        raise DataError("data must be a data frame or a dict of equally long columns; this dict is not.")
    (rows,), indexes = lengths, [column.index for column in columns if isinstance(column, pd.Series)]
    index = indexes[0] if indexes and all(map(indexes[0].equals, indexes)) else pd.RangeIndex(rows)
    return Container(list(data), index, lambda p: _as_series(np.full(rows, columns[p]) if single[p] else columns[p]))


def _as_series(column: Any) -> pd.Series:
    if isinstance(column, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return _typed(_own(pd.Series(column)))
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return _typed(from_arrow(column))
    if nw.dependencies.is_into_series(column):
        return _from_narwhals(nw.from_native(column, series_only=True))
    if isinstance(column, np.ma.MaskedArray):
        return _typed(pd.Series(pd.array(column.data)).mask(np.ma.getmaskarray(column)))
    if hasattr(column, "__array__"):
        return _typed(pd.Series(np.array(column), copy=False))
    return _typed(pd.Series(list(column), dtype=object))

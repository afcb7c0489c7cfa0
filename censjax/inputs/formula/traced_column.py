"""Lets a formula's expressions, which are written for pandas and NumPy, run on a JAX array."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partialmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import special

from censjax.core.arrays import Array
from censjax.inputs.formula.functions import Category
from censjax.inputs.table import Labelled

_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}
_ROW_BY_ROW = ("where", "clip", "round", "around", "nan_to_num", "isin", "select", "interp", "digitize", "polyval")


class TracedColumn(np.lib.mixins.NDArrayOperatorsMixin):
    """Numbers (n,) with the part of a series' interface that works row by row. The rest raises an exception."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        raise TypeError("a column has no single truth value")

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise TypeError("it needs the column's values")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = _LOGICAL.get(ufunc.__name__, ufunc.__name__)
        twin = getattr(jnp, name, None) or getattr(special, name, None)
        return _applied(twin, *inputs) if twin and method == "__call__" and not options else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        known = function.__name__ in _ROW_BY_ROW
        return _applied(getattr(jnp, function.__name__), *arguments, **options) if known else NotImplemented

    def isna(self) -> "TracedColumn":
        return _applied(jnp.isnan, self)

    def notna(self) -> "TracedColumn":
        return ~self.isna()

    isnull, notnull = isna, notna

    def fillna(self, value: Any) -> "TracedColumn":
        return self.where(self.notna(), value)

    def where(self, cond: Any, other: Any = np.nan) -> "TracedColumn":
        return _applied(jnp.where, cond, self, other)

    def clip(self, lower: Any = None, upper: Any = None) -> "TracedColumn":
        return _applied(jnp.clip, self, lower, upper)

    def between(self, left: Any, right: Any) -> "TracedColumn":
        return (self >= left) & (self <= right)

    def isin(self, values: Any) -> "TracedColumn":
        return _applied(jnp.isin, self, list(values))

    def abs(self) -> "TracedColumn":
        return abs(self)

    def round(self, decimals: int = 0) -> "TracedColumn":
        return _applied(jnp.round, self, decimals)

    def astype(self, kind: Any) -> "TracedColumn":
        return TracedColumn(self.array.astype(kind))

    def through(self, transform: Callable[[np.ndarray], Any], state: Mapping[str, Any]) -> Any:
        """A transform that has learnt, such as `scale` or `bs`. Each is a piecewise polynomial, found by trying it."""
        if "knots" in state:
            edges = np.unique(state["knots"])
        elif "ddof" in state or "alpha" in state:
            norms = state.get("norms2", {0: 1.0, 1: (state.get("scale") or 1.0) ** 2})
            centre = state["alpha"][0] if "alpha" in state else state["center"] or 0.0
            edges = centre + 2 * np.sqrt(norms[1] / norms[0]) * np.array([-1.0, 1.0])
        else:
            raise TypeError("JAX has no form of this transform")
        example, x = transform(edges), self.array
        degree = state.get("degree", len(as_rows(example)))
        if state.get("cyclic"):
            x = edges[0] + (x - edges[0]) % np.ptp(edges)

        nodes = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))

        def piece(low: float, high: float) -> np.ndarray:
            """Its middle, its half-width and then its coefficients, for each of the transform's columns."""
            values = as_rows(transform((low + high + (high - low) * nodes) / 2))
            ends = np.outer([low + high, high - low], np.full(len(values), 0.5))
            return np.vstack([ends, np.linalg.solve(np.vander(nodes), values.T)])

        inner = list(map(piece, edges[:-1], edges[1:]))
        outer = [inner[0], inner[-1]]
        # A basis that refuses to go beyond its knots continues as its end pieces.
        with suppress(ValueError):
            outer = [piece(edges[0] - np.ptp(edges), edges[0]), piece(edges[-1], edges[-1] + np.ptp(edges))]
        place = jnp.searchsorted(edges[:-1], x, side="right", method="compare_all") + (x > edges[-1])
        middle, half, *coefficients = jnp.asarray(np.stack([outer[0], *inner, outer[1]], axis=-1))[..., place]
        values = jnp.zeros_like(middle)
        for coefficient in coefficients:
            values = values * ((x - middle) / half) + coefficient
        is_column = not isinstance(example, dict) and np.ndim(example) == 1
        return TracedColumn(values[0]) if is_column else TracedBasis(values, example)


class TracedLabels:
    """A column of labels beside other columns in an expression. It can be compared with constants."""

    def __init__(self, column: Labelled) -> None:
        self.places, self.labels = column

    def __len__(self) -> int:
        return len(self.places)

    def _by_label(self, method: str, *arguments: Any) -> TracedColumn:
        return TracedColumn(jnp.asarray(getattr(self.labels, method)(*arguments).to_numpy(bool))[self.places])

    __eq__, __ne__ = partialmethod(_by_label, "eq"), partialmethod(_by_label, "ne")
    __lt__, __le__ = partialmethod(_by_label, "lt"), partialmethod(_by_label, "le")
    __gt__, __ge__ = partialmethod(_by_label, "gt"), partialmethod(_by_label, "ge")
    isin, isna, notna = (
        partialmethod(_by_label, "isin"),
        partialmethod(_by_label, "isna"),
        partialmethod(_by_label, "notna"),
    )


class TracedBasis(NamedTuple):
    """Several columns (k, n), with an `example` of the NumPy form, which knows their names."""

    array: Array
    example: Any


def evaluate_traced(evaluate: Callable[[dict[str, Any]], Any], columns: Mapping[str, Any]) -> Any:
    """An expression of traced columns: an array, a `TracedBasis`, a `Labelled` or a `Category` of one of those."""
    (name, first), *others = columns.items()
    if isinstance(first, Labelled) and not others:
        # A function of one column of labels is a table, with one entry a label.
        return _by_row(evaluate({name: first.labels.array}), first.places)
    found = evaluate({n: TracedLabels(c) if isinstance(c, Labelled) else TracedColumn(c) for n, c in columns.items()})
    if isinstance(found, Category):
        return replace(found, data=found.data.array)
    return found.array if isinstance(found, TracedColumn) else found


def _by_row(table: Any, places: Array) -> Any:
    if isinstance(table, Category):
        return replace(table, data=Labelled(places, pd.Series(table.data)))
    if isinstance(table, dict) or np.ndim(table) == 2:
        return TracedBasis(jnp.asarray(as_rows(table))[:, places], table)
    if (values := pd.Series(table).infer_objects()).dtype.kind not in "fiub":
        return Labelled(places, values)
    return jnp.asarray(values.to_numpy(float, na_value=np.nan))[places]


def as_rows(value: Any) -> np.ndarray:
    """(k, n) from one column, a matrix or a dict of columns."""
    return np.array(list(value.values())) if isinstance(value, dict) else np.atleast_2d(np.asarray(value).T)


def _applied(function: Callable[..., Array], *arguments: Any, **options: Any) -> TracedColumn:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            items = list(map(plain, value))
            return items if function is jnp.select else jnp.asarray(items)
        return value.array if isinstance(value, TracedColumn) else value

    return TracedColumn(function(*map(plain, arguments), **{name: plain(value) for name, value in options.items()}))

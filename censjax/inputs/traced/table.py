"""Traced columns with the interfaces of a `Table`, a `RowMask` and `SurveyOptions`, so that one reader serves both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from censjax.core.arrays import Array
from censjax.core.inference.sandwich import Clusters
from censjax.errors import DataError
from censjax.inputs.faults import faulty
from censjax.inputs.rows import RowAccount
from censjax.inputs.survey import Survey
from censjax.inputs.table import Column, Labelled, Parser, codes_of, is_missing
from censjax.inputs.text import label_of, parse_numbers
from censjax.inputs.traced.vocabulary import MARKS, Vocabulary, side_column

# Up to this many values, comparing with them all is faster than bisection.
_FEW = 32


class TracedTable:
    """The numeric columns (n,) that a vocabulary names."""

    def __init__(self, vocabulary: Vocabulary, columns: Mapping[str, Array]) -> None:
        self.vocabulary, self.columns = vocabulary, {name: jnp.asarray(c, dtype=float) for name, c in columns.items()}
        shapes = {column.shape for column in self.columns.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1:
            listed = ", ".join(f"{name} {column.shape}" for name, column in self.columns.items())
            raise DataError(f"The columns must be equally long vectors, but are {listed}. For a batch, use jax.vmap.")
        (self.rows,) = min(shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def require(self, name: str) -> None:
        """Every column that the fit read is here, so any other name is a constant."""

    def stored(self, name: str) -> pd.Series:
        """The fit's own column, for the sake of its type."""
        return self.vocabulary.source.columns.stored[name]

    def coded(self, name: str, *, measured: bool = True) -> Array:
        codes = codes_of(self.vocabulary.source.columns.missing_codes, name, measured)
        if not codes or name in self.vocabulary.labels:
            return np.zeros(self.rows, dtype=bool)
        return jnp.isin(self.columns[name], parse_numbers(pd.Index(map(label_of, codes), dtype="string")))

    def numbers(self, name: str, *, measured: bool = True) -> Array:
        # Selecting the NaN anew keeps its derivative at zero.
        column = self.columns[name]
        return jnp.where(jnp.isnan(column) | self.coded(name, measured=measured), np.nan, column)

    def values(self, name: str, *, labels: bool = False) -> Column:
        column, vocabulary = self.numbers(name), self.vocabulary
        if name not in vocabulary.source.columns.labelled:
            return column
        keys, known = vocabulary.keys(name), vocabulary.labels[name]
        places = looked_up([jnp.where(jnp.isnan(column), keys[0], column)], [keys], np.arange(len(keys)))
        stored = self.stored(name).dtype
        levels = pd.Categorical.from_codes([*range(len(keys)), -1], known, getattr(stored, "ordered", False))
        return Labelled(jnp.where(jnp.isnan(column), len(keys), places), pd.Series(levels, name=name))

    def parsed(self, name: str, parse: Parser) -> tuple[Array, Any]:
        if name in self.vocabulary.labels:
            places, labels = self.values(name)
            numbers, said = parse(labels, name)
            return jnp.asarray(numbers)[places], jnp.asarray(said)[places] if np.ndim(said) else said
        said = self.vocabulary.remarks[name]
        return self.numbers(name), self.columns[side_column(name)].astype(np.int8) if said is None else said


class TracedMask:
    """Collects the rows to drop. They keep their places, and a kept row's values stand in for theirs."""

    def __init__(self, rows: int) -> None:
        self.keep: Array = jnp.ones(rows, dtype=bool)
        self.count = rows

    def drop(self, rows: Array, cause: str = "") -> None:
        self.keep = self.keep & ~rows

    def drop_missing(self, columns: Mapping[str, Column]) -> None:
        for column in columns.values():
            self.drop(is_missing(column))

    def select(self, column: Column, among: Array = True) -> Column:
        """So no dropped row's NaN reaches a sum or a gradient. Only rows `among` those given count as kept."""
        if isinstance(column, Labelled):
            return column._replace(places=self.select(column.places, among))
        column, usable = jnp.asarray(column), self.keep & among
        return jnp.where(usable, column, column[jnp.argmax(usable)])

    def select_all(self, columns: Mapping[str, Column], among: Array = True) -> dict[str, Column]:
        return {name: self.select(column, among) for name, column in columns.items()}

    def account(self, used: Mapping[str, Any]) -> RowAccount:
        return RowAccount((), ())


@dataclass(frozen=True)
class TracedDesign:
    """A fit's subpopulation, weights and clusters.

    Attributes:
        factors: (n,) on the sampling weights.
        separated: by column, the values whose rows the fit dropped because they predicted something perfectly.
    """

    factors: Array
    separated: Mapping[str, np.ndarray]

    def mask(self, table: Any) -> TracedMask:
        options, mask = table.vocabulary.source.options, TracedMask(table.rows)
        if MARKS in table:
            mask.drop(table.columns[MARKS] != 1)
        elif options.subset is not None:
            options.subset.drop_others(table, mask)
        for name, values in self.separated.items():
            mask.drop(jnp.isin(table.columns[name], values))
        return mask

    def drop_unusable(self, table: TracedTable, mask: TracedMask, effects: Sequence = ()) -> None:
        options, weights = table.vocabulary.source.options, self._weights(table)
        mask.drop(jnp.isnan(weights) | (weights == 0))
        mask.drop_missing({name: table.numbers(name, measured=False) for name in options.id_columns})
        faulty((weights < 0) | jnp.isinf(weights))

    def read(self, table: TracedTable, mask: TracedMask) -> Survey:
        """Call it when all rows have been dropped."""
        vocabulary = table.vocabulary
        options, (rows, clusters) = vocabulary.source.options, vocabulary.design
        if clusters is not None and options.ways:
            ids = [mask.select(table.columns[name]) for name in options.id_columns]
            known = [vocabulary.own[name][rows] for name in options.id_columns]
            clusters = clusters._replace(ids=looked_up(ids, known, clusters.ids))
        elif options.strata is not None:
            # Each row is a unit. Those that have no stratum, and so no score, are put apart.
            strata = jnp.nan_to_num(table.numbers(options.strata, measured=False), nan=np.inf, posinf=np.inf)
            clusters = Clusters(jnp.arange(table.rows), jnp.unique(strata, return_inverse=True, size=table.rows)[1])
        survey = replace(vocabulary.survey, clusters=clusters, kept=mask.keep)
        return reweighted(survey, jnp.where(mask.keep, self._weights(table), 0.0))

    def _weights(self, table: TracedTable) -> Array:
        options, weights = table.vocabulary.source.options, self.factors
        if options.freq_weights is not None:
            weights = weights * (counts := table.numbers(options.freq_weights, measured=False))
            faulty((counts != 1) & (counts != 0))
        return weights if options.weights is None else weights * table.numbers(options.weights, measured=False)


def reweighted(survey: Survey, weights: Array) -> Survey:
    """With these weights, scaled to a mean of 1 over the rows that have any."""
    return replace(survey, weights=weights * (jnp.count_nonzero(weights) / weights.sum()))


def looked_up(columns: Sequence[Array], known: Sequence[np.ndarray], results: np.ndarray) -> Array:
    """Each row's result (n,), which is that of a `known` row with the same values. A row that has none is at fault."""
    places, examples = 0, np.zeros(len(results), dtype=int)
    for number, (column, own) in enumerate(zip(columns, known, strict=True)):
        values, codes = np.unique(own, return_inverse=True)
        pairs, examples = np.unique(examples * len(values) + codes, return_inverse=True)
        places = places * len(values) + _place(column, values)
        places = _place(places, pairs) if number else places
    table = np.empty(examples.max() + 1, dtype=results.dtype)
    table[examples] = results
    return jnp.asarray(table)[places]


def _place(column: Array, values: np.ndarray) -> Array:
    method = "compare_all" if len(values) <= _FEW else "scan_unrolled"
    place = jnp.minimum(jnp.searchsorted(values, column, method=method), len(values) - 1).astype(int)
    faulty(jnp.asarray(values)[place] != column)
    return place

"""Sorts conditioning variables into discrete and continuous ones, and gives them coordinates."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from censjax.core.arrays import Array, namespace
from censjax.inputs.moments.basis import Basis, orthonormal, whitened
from censjax.inputs.table import Column

FEW_VALUES = 10
"""A numeric variable with at most this many distinct values is discrete."""

# A rarer level has too few rows to show an interaction.
_COMMON_SHARE = 0.03
_COMMON_ROWS = 20


class Feature(NamedTuple):
    """A column (n,) from which curves and interactions can be built, with the variables that it comes from.

    Attributes:
        levels: the code or value of one variable that a dummy marks. Of several, it marks the rows that have none.
    """

    variables: tuple[str, ...]
    values: np.ndarray
    levels: tuple[float, ...] = ()

    def of(self, variables: Mapping[str, Array]) -> "Feature":
        """The same feature of other rows, whose categories are given as codes."""
        if not self.levels:
            return self._replace(values=variables[self.variables[0]])
        marked: Array = sum(variables[name] == level for name, level in zip(self.variables, self.levels, strict=True))
        return self._replace(values=marked == (len(self.levels) == 1))


@dataclass(frozen=True)
class Conditioning:
    """Variables to condition on, with no missing values.

    Attributes:
        variables: each one once.
        terms: numeric columns, without a constant, that span the variables as a regression would use them.
    """

    rows: int
    variables: Mapping[str, Column]
    terms: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, rows: int, variables: Mapping[str, Column]) -> "Conditioning":
        terms: dict[str, np.ndarray] = {}
        for name, column in variables.items():
            if hasattr(column, "categories"):
                levels = enumerate(column.categories[1:], 1)
                terms |= {f"{name}[{level}]": (column.codes == code).astype(float) for code, level in levels}
            else:
                terms[name] = column
        return cls(rows, variables, terms)

    def joined(self, other: "Conditioning") -> "Conditioning":
        return Conditioning(self.rows, {**self.variables, **other.variables}, {**self.terms, **other.terms})

    @cached_property
    def discrete(self) -> dict[str, np.ndarray]:
        """The discrete variables, as codes from 0 in rising order."""
        codes = {name: _codes_if_discrete(column) for name, column in self.variables.items()}
        return {name: code for name, code in codes.items() if code is not None}

    @cached_property
    def continuous(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in self.variables.items() if name not in self.discrete}

    @cached_property
    def cells(self) -> np.ndarray:
        """(n,) an id from 0 for each combination of the discrete variables."""
        return self.cells_of(self.discrete)

    def cells_of(self, names: Iterable[str]) -> np.ndarray:
        """The same for some of them."""
        return combine((self.discrete[name] for name in names), self.rows)

    @property
    def cell_count(self) -> int:
        return int(self.cells.max()) + 1

    @property
    def counted(self) -> np.ndarray:
        """(n,) 1 for a row of the fit. Only traced rows can have a 0."""
        return np.ones(self.rows)

    def basis(self, weights: np.ndarray, columns: Callable[["Conditioning"], Mapping[str, np.ndarray]]) -> Basis:
        """Of a constant and some of its columns."""
        return orthonormal(columns(self), weights)

    @cached_property
    def features(self) -> list[Feature]:
        """The numeric variables, and a dummy for every common level, so that no level is singled out as the base."""
        numbers, dummies, levels = [], [], list[Feature]()
        least = max(_COMMON_SHARE * self.rows, _COMMON_ROWS)
        for name, column in self.variables.items():
            if isinstance(column, pd.Categorical) and len(column.categories) > 2:
                common = np.flatnonzero(np.bincount(column.codes) >= least)
                levels += [Feature((name,), column.codes == code, (int(code),)) for code in common]
            elif name in self.discrete and self.discrete[name].max() <= 1:
                level = 1 if isinstance(column, pd.Categorical) else column.max()
                dummies.append(Feature((name,), self.discrete[name] == 1, (level,)))
            else:
                numbers.append(Feature((name,), column))
        dummies += _omitted_levels(dummies)
        return numbers + levels + [d for d in dummies if least <= np.count_nonzero(d.values) <= self.rows - least]

    def coordinates(self, knee: float, among: Collection[str] | None = None) -> np.ndarray:
        """Uncorrelated coordinates (d, n) of the variables and terms, with their tails drawn in from `knee` sd on.

        Another order, base level, sign or origin of the variables only rotates them. With `among`, they
        hold those variables alone.
        """
        ones, xp = self.counted, namespace(self.counted)

        def alone(own: Conditioning) -> Mapping[str, np.ndarray]:
            return Conditioning.of(
                own.rows, {n: c for n, c in own.variables.items() if among is None or n in among}
            ).terms

        bare = alone(self)
        columns = [bounded(column, knee, ones) for column in bare.values()]
        if among is None and not self.terms.keys() <= bare.keys():
            # A square or a product changes with its variables' origins, but what it adds to their span does not.
            basis, names, _ = self.basis(ones, lambda own: {**alone(own), **own.terms})
            added = basis[np.array([name != "Intercept" and name not in bare for name in names])]
            size = xp.sqrt((added**2).sum(axis=0) / max(len(added), 1)) / knee + 1e-12
            columns += list(added * xp.arcsinh(size) / size)
        stacked = xp.array(columns).reshape(-1, self.rows)
        stacked -= (stacked @ ones / ones.sum())[:, None]
        return whitened(stacked, ones)


def _omitted_levels(dummies: list[Feature]) -> list[Feature]:
    """The base level of each set of dummies that exclude each other, as those of a factor coded by hand do."""
    bits = np.array([np.packbits(dummy.values) for dummy in dummies])
    apart = np.array([~(row & bits).any(axis=1) for row in bits], dtype=bool).reshape(len(bits), len(bits))
    apart |= np.eye(len(bits), dtype=bool)
    sets = {tuple(np.flatnonzero(row)) for row in apart if row.sum() > 1 and apart[np.ix_(row, row)].all()}
    factors = [[dummies[place] for place in places] for places in sorted(sets)]
    return [
        Feature(tuple(d.variables[0] for d in f), ~np.any([d.values for d in f], axis=0), tuple(d.levels[0] for d in f))
        for f in factors
    ]


def combine(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """Number the distinct rows of some columns from 0, in sorted order."""
    ids = np.zeros(rows, dtype=np.int64)
    for column in columns:
        codes, levels = pd.factorize(column, sort=True)
        ids = pd.factorize(ids * len(levels) + codes, sort=True)[0]
    return ids


def _codes_if_discrete(column: Column) -> np.ndarray | None:
    if isinstance(column, pd.Categorical):
        return column.codes
    # In a handful of rows every variable has few values, but only a repeating one is discrete.
    most = max(2, min(FEW_VALUES, len(column) // 5))
    first = np.unique(column[:1000])
    if len(first) > most:
        return None
    # Comparing with a few known values is several times as fast as hashing.
    codes = sum(((column > value).view(np.int8) for value in first[:-1]), np.zeros(len(column), dtype=np.int8))
    if np.array_equal(first.take(codes), column):
        return codes
    codes, levels = pd.factorize(column, sort=True)
    return codes if len(levels) <= most else None


def bounded(column: np.ndarray, knee: float, counted: np.ndarray | None = None) -> np.ndarray:
    """A column in standard units, with its tails drawn in logarithmically from about `knee` on."""
    if (xp := namespace(column)) is not np:
        centred = column - xp.average(column, weights=counted)
        return knee * xp.arcsinh(centred / (knee * xp.average(centred**2, weights=counted) ** 0.5))
    centred = column - column.mean()
    spread = np.sqrt(centred @ centred / len(column))
    return knee * np.arcsinh(centred / (knee * spread)) if spread > 1e-13 * np.abs(column).max() else 0 * centred

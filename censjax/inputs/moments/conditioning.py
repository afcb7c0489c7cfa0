"""Sorts conditioning variables into discrete and continuous ones, and gives them coordinates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from censjax.inputs.table import Column

FEW_VALUES = 10
"""A numeric variable with at most this many distinct values is discrete."""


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
            if isinstance(column, pd.Categorical):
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
        return combine(self.discrete.values(), self.rows)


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
    if len(pd.unique(column[:1000])) > most:
        return None
    codes, levels = pd.factorize(column, sort=True)
    return codes if len(levels) <= most else None


def bounded(column: np.ndarray, knee: float) -> np.ndarray:
    """A column in standard units, with its tails drawn in logarithmically from about `knee` on."""
    centred = column - column.mean()
    spread = np.sqrt(centred @ centred / len(column))
    return knee * np.arcsinh(centred / (knee * spread)) if spread > 1e-13 * np.abs(column).max() else 0 * centred


def whitened(columns: np.ndarray) -> np.ndarray:
    """Uncorrelated coordinates (d', n) of unit variance that span standardised columns (d, n), which it centres."""
    columns -= columns.mean(axis=1, keepdims=True)
    gram = columns @ columns.T / columns.shape[1]
    # Gram-Schmidt, unlike an eigendecomposition, gives axes that rounding cannot swap or flip.
    axes = np.zeros((0, len(gram)))
    for axis in np.eye(len(gram)):
        axis = axis - axes @ gram @ axis @ axes
        if (variance := axis @ gram @ axis) > 1e-6:
            axes = np.vstack([axes, axis / np.sqrt(variance)])
    return axes @ columns

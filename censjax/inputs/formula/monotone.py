"""Carries a censored column through the transform that surrounds its marker."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from censjax.core.arrays import namespace
from censjax.errors import DataError, FormulaError
from censjax.inputs.faults import faulty, possibly
from censjax.inputs.formula.design import Memory, require_finite
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.table import Column

_STAND_IN = "_censored_"
_GRID = 64


@dataclass(frozen=True)
class Transform:
    """The function around a marker, on the kept rows. `others` are the further columns that it uses."""

    marker: Marker
    others: Mapping[str, Column]
    scope: Scope
    memory: Memory

    def __call__(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        if self._is_identity:
            return values
        columns = {name: column if isinstance(rows, slice) else column[rows] for name, column in self.others.items()}
        result = self._outer.evaluate(columns | {_STAND_IN: values}, self.scope, self.memory)
        xp = namespace(result)
        if np.shape(result) != values.shape or xp.asarray(result).dtype.kind != "f":
            raise FormulaError(
                f"{self.marker.name} must be one numeric column that rises or falls with the censored one."
            )
        return xp.asarray(result, dtype=float)

    def regressor(self, values: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the regressor as it enters the formula, and each row's side on that scale."""
        marker, result, xp = self.marker, self(values), namespace(values)
        if not self._is_identity and faulty(undefined := ~xp.isfinite(result) & (side != 0)):
            limit = values[undefined][0]
            raise DataError(
                f"{marker.name} is undefined at the limit {limit:g}: a limit of 0 or less has no logarithm, for "
                f"example. Censor at a limit where it is defined, or model {marker.variable.label} untransformed."
            )
        require_finite(result, marker.name)
        if self._is_identity or not possibly(side):
            return result, side

        new_side = xp.where(side != 0, self._outward(values, result, side, xp.ptp(values)), 0)
        if (xp is np and self._turns(values, side)) or faulty(abs(new_side) != abs(side)):
            raise FormulaError(
                f"{marker.name} does not rise or fall steadily with {marker.variable.label}, so a limit on "
                f"{marker.variable.label} is no limit on it."
            )
        return result, new_side.astype(np.int8)

    def limit(self, limit: np.ndarray, side: int, values: np.ndarray) -> tuple[Any, Any]:
        """A limit and its side on the formula's scale, each a number or (n,). Side 0 means that a row has none."""
        xp = namespace(values)
        if self._is_identity:
            return limit.copy(), xp.where(xp.isinf(limit), 0, side)
        limit = xp.broadcast_to(limit, values.shape)
        with np.errstate(invalid="ignore"):
            moved = self(limit)
            new_side = self._outward(limit, moved, side, xp.ptp(values))
        return moved, xp.where(xp.isnan(limit), side, xp.where(xp.isfinite(moved), xp.nan_to_num(new_side), 0))

    def _turns(self, values: np.ndarray, side: np.ndarray) -> bool:
        """Whether the curve both rises and falls for one of a few rows, over the seen values and the hidden ranges."""
        grid, sampled = _grid(values, side), np.linspace(0, len(values) - 1, 16).astype(int)
        with np.errstate(invalid="ignore"):
            steps = np.diff(self(np.tile(grid, len(sampled)), np.repeat(sampled, len(grid))).reshape(len(sampled), -1))
        return bool(((steps > 0).any(axis=1) & (steps < 0).any(axis=1)).any())

    @cached_property
    def _outer(self) -> Expression:
        return self.marker.factor.replacing(self.marker.call, ast.Name(_STAND_IN))

    @property
    def _is_identity(self) -> bool:
        return self.marker.factor.tree is self.marker.call

    def _outward(self, limits: np.ndarray, moved: np.ndarray, side: Any, span: float) -> np.ndarray:
        # A step towards the seen values stays inside the transform's domain.
        xp = namespace(limits)
        inward = limits - side * 1e-6 * xp.maximum(xp.abs(limits), 1e-6 * (span + (span == 0)))
        return xp.sign(moved - self(inward))


def _grid(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    reach = np.geomspace(1e-3, 10, _GRID) * (high - low)
    # A column with only positive values is taken to stay positive below its limit.
    below = low / np.geomspace(1.01, 100, _GRID) if low > 0 else low - reach
    beyond = [part for part, direction in ((below, -1), (high + reach, 1)) if (side == direction).any()]
    return np.unique(np.concatenate([np.linspace(low, high, _GRID), *beyond]))

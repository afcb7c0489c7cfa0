"""Carries a censored column through the transform that surrounds its marker."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from censjax.errors import DataError, FormulaError
from censjax.inputs.design import require_finite
from censjax.inputs.expressions import Scope
from censjax.inputs.markers import Marker
from censjax.inputs.table import Column

_STAND_IN = "_censored_"
_GRID = 64


def transform(
    marker: Marker, values: np.ndarray, side: np.ndarray, others: Mapping[str, Column], scope: Scope
) -> tuple[np.ndarray, np.ndarray]:
    """Return the regressor as it enters the formula, and each row's side on that scale."""
    outer = marker.factor.replacing(marker.call, ast.Name(_STAND_IN))
    if outer.column:
        return require_finite(values, marker.name), side
    state: dict[str, Any] = {}

    def apply(values: np.ndarray, others: Mapping[str, Column]) -> np.ndarray:
        result = outer.evaluate({**others, _STAND_IN: values}, scope, state)
        if np.shape(result) != values.shape or np.asarray(result).dtype.kind != "f":
            raise FormulaError(f"{marker.name} must be one numeric column that rises or falls with the censored one.")
        return np.asarray(result, dtype=float)

    result = apply(values, others)
    if (undefined := ~np.isfinite(result) & (side != 0)).any():
        limit = values[undefined][0]
        raise DataError(
            f"{marker.name} is undefined at the limit {limit:g}: a limit of 0 or less has no logarithm, for "
            f"example. Censor at a limit where it is defined, or model {marker.variable.label} untransformed."
        )
    require_finite(result, marker.name)
    if not side.any():
        return result, side

    # The curve is traced for a few rows, over the seen values and on into the hidden ranges.
    grid, sampled = _grid(values, side), np.linspace(0, len(values) - 1, 16).astype(int)
    repeated = {name: column[np.repeat(sampled, len(grid))] for name, column in others.items()}
    with np.errstate(invalid="ignore"):
        steps = np.diff(apply(np.tile(grid, len(sampled)), repeated).reshape(len(sampled), -1))
    # A step towards the seen values stays inside the transform's domain.
    inward = apply(values - side * 1e-6 * np.maximum(np.abs(values), 1e-6 * np.ptp(values)), others)
    new_side = np.where(side != 0, np.sign(result - inward), 0)
    if ((steps > 0).any(axis=1) & (steps < 0).any(axis=1)).any() or (np.abs(new_side) != np.abs(side)).any():
        raise FormulaError(
            f"{marker.name} does not rise or fall steadily with {marker.variable.label}, so a limit on "
            f"{marker.variable.label} is no limit on it."
        )
    return result, new_side.astype(np.int8)


def _grid(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    reach = np.geomspace(1e-3, 10, _GRID) * (high - low)
    # A column with only positive values is taken to stay positive below its limit.
    below = low / np.geomspace(1.01, 100, _GRID) if low > 0 else low - reach
    beyond = [part for part, direction in ((below, -1), (high + reach, 1)) if (side == direction).any()]
    return np.unique(np.concatenate([np.linspace(low, high, _GRID), *beyond]))

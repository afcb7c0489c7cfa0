"""Reads the `cens(...)` marker: which rows are censored, at what limit and on which side."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import DataError, FormulaError, OptionError
from censjax.inputs.formula.design import Memory
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.rows import Missing, RowMask
from censjax.inputs.table import Column, Table, parse_numbers, stripped_text

LEAST_SQUARES = ", so this is ordinary least squares"

_ARGUMENTS = ("x", "lower", "upper", "flag", "mixed")
_NOT_DETECTED = ("nd", "n.d.", "bdl", "bql", "blq", "<lod", "<loq", "<dl", "not detected")


@dataclass(frozen=True)
class Reading:
    """A censored column in its own units.

    Attributes:
        values: (n,) with a censored row's limit in place of its value.
        side: (n,) -1 below the limit, +1 above it, 0 seen.
        pile: the side at which the mixed model's independently censored rows are recorded.
        limits: by side, a number or (n,) with NaN where a row's limit is not known.
    """

    values: np.ndarray
    side: np.ndarray
    pile: int
    limits: Mapping[int, Any]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Marker:
    """A factor such as `log(cens(x, lower=1))`."""

    factor: Expression
    call: ast.Call
    arguments: Mapping[str, Expression]

    @classmethod
    def find(cls, factor: Expression) -> "Marker | None":
        calls = factor.calls("cens")
        if not calls:
            return None
        if len(calls) > 1:
            raise FormulaError(f"{factor.code} holds cens() more than once.")
        (call,) = calls
        arguments = {str(keyword.arg): keyword.value for keyword in call.keywords}
        unknown = [name for name in arguments if name not in _ARGUMENTS[1:]]
        if unknown or len(call.args) != 1:
            problem = f"has no argument {unknown[0]!r}" if unknown else "takes one column and then named arguments"
            raise FormulaError(f"cens() {problem}. Write cens(x, lower=, upper=, flag=, mixed=).")
        given = {name: Expression(node) for name, node in ({"x": call.args[0]} | arguments).items()}
        return cls(factor, call, {name: value for name, value in given.items() if value.code != "None"})

    @property
    def name(self) -> str:
        """The coefficient's name: the factor without its marker."""
        return self.factor.replacing(self.call, self.call.args[0]).label

    @property
    def variable(self) -> Expression:
        return self.arguments["x"]

    def with_limit(self, argument: str, limit: float) -> "Marker":
        """The same marker with its `lower` or `upper` limit moved."""
        if "flag" in self.arguments:
            raise OptionError(f"A flag says which rows of {self.variable.label} are censored, so no limit can move.")
        return replace(self, arguments={**self.arguments, argument: Expression(ast.Constant(float(limit)))})

    def is_mixed(self, scope: Scope) -> bool:
        mixed = self.arguments["mixed"].evaluate({}, scope) if "mixed" in self.arguments else False
        if not isinstance(mixed, bool | np.bool_):
            raise FormulaError(f"In cens(), mixed must be True or False, not {mixed!r}.")
        return bool(mixed)

    def read(
        self,
        table: Table,
        scope: Scope,
        mask: RowMask,
        fitting: bool = True,
        keep_missing: bool = False,
        memory: Memory | None = None,
    ) -> Reading:
        """Classify all of the table's rows, and drop from `mask` those that cannot be classified.

        Data that are not for `fitting` may well have no censored row. A missing value that is kept stays NaN.
        """
        label = self.variable.label
        lower, upper, flag = (self._numbers(name, table, scope, memory) for name in ("lower", "upper", "flag"))
        values, written_side = self._values(table, scope, lower, memory)
        limits = {side: limit for side, limit in ((-1, lower), (1, upper)) if limit is not None}
        if fitting and not limits and written_side is None:
            raise FormulaError(f"cens({label}) needs a limit: lower=, upper= or both.")
        if len(limits) == 2 and (crossed := mask.keep & (limits[-1] >= limits[1])).any():
            raise DataError(f"The lower limit of {label!r} is not below its upper limit in {crossed.sum():,} rows.")

        side = np.zeros(table.rows, dtype=np.int8)
        for direction, limit in limits.items():
            side += np.int8(direction) * _at_or_beyond(values, limit, direction)
        notes: tuple[str, ...] = ()
        if flag is not None:
            unflagged = int(np.count_nonzero(mask.keep & (side != 0) & (flag == 0)))
            side = self._flagged_side(flag, values, limits, mask)
            if unflagged:
                notes = (f"{unflagged:,} rows of {label} at or beyond a limit are not flagged, and count as seen.",)

        written = np.zeros(table.rows, dtype=bool) if written_side is None else written_side != 0
        absent = np.isnan(values) & (side == 0) & ~written
        if not keep_missing:
            mask.drop(absent, Missing(f"{label} is missing"))
        mask.drop(np.isnan(values) & written, Missing(f"the limit of {label} is missing"))
        observed = values
        for direction, limit in limits.items():
            at_limit = (side == direction) & ~written
            # With a flag, a row that is seen needs no limit.
            needed = at_limit if flag is not None else ~written & ~absent
            mask.drop(np.isnan(limit) & needed, Missing(f"the limit of {label} is missing"))
            values = np.where(at_limit, limit, values)
        if written_side is not None:
            side = np.where(written, written_side, side)
            for direction in np.unique(written_side[written]).tolist():
                limits[direction] = np.where(written_side == direction, values, limits.get(direction, np.nan))
        if fitting:
            idle = {end: limit for end, limit in limits.items() if not (mask.keep & (side == end)).any()}
            piles = _missed_piles(label, observed[mask.keep & ~absent & (side == 0)], idle) if idle else ()
            notes += piles if side[mask.keep].any() else (f"No row of {label} is censored{LEAST_SQUARES}.", *piles)
        has_floor = -1 in limits and not np.all(limits[-1] == -np.inf)
        return Reading(values, side, -1 if has_floor or (side < 0).any() else 1, limits, notes)

    def _numbers(self, argument: str, table: Table, scope: Scope, memory: Memory | None = None) -> Any:
        """An argument as a scalar or a column, or None if it was not given."""
        if argument not in self.arguments:
            return None
        expression = self.arguments[argument]
        if isinstance(expression.tree, ast.Constant) and isinstance(expression.tree.value, str):
            return table.numbers(expression.tree.value)
        columns = {name: table.values(name) for name in expression.columns(table, scope)}
        if expression.column in columns:
            return table.numbers(expression.label)
        # An argument is evaluated on all the rows, and the same code in a term only on the kept ones.
        state = None if memory is None else memory.setdefault(f"{argument}={expression.code}", {})
        try:
            result = np.asarray(expression.evaluate(columns, scope, state), dtype=float)
        except (TypeError, ValueError) as error:
            raise FormulaError(f"In cens(), {expression.code} must give numbers: {error}") from error
        if result.shape not in ((), (table.rows,)) or (result.ndim == 0 and np.isnan(result)):
            raise FormulaError(f"In cens(), {expression.code} must be a number or a column.")
        absent = np.any([pd.isna(column) for column in columns.values()], axis=0)
        if argument == "x" and (undefined := np.isnan(result) & ~absent).any():
            raise DataError(
                f"{expression.code} is undefined in {undefined.sum():,} rows. Put the transform outside cens()."
            )
        # A comparison such as `code == 1` would turn a missing value into False.
        return np.where(absent, np.nan, result)

    def _values(
        self, table: Table, scope: Scope, lower: Any, memory: Memory | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The variable's values and, if it is text such as "<0.05", the side that each row states."""
        name = self.variable.column
        if name and not pd.api.types.is_numeric_dtype(series := table.series(name)):
            values, side = _read_lab_results(stripped_text(series), name, lower)
        else:
            values, side = np.broadcast_to(self._numbers("x", table, scope, memory), table.rows), None
        # log(0) inside the marker is a fine way to be below a limit, but inf in the data is a fault.
        if name and np.isinf(values).any():
            raise DataError(f"{name!r} is infinite in {np.isinf(values).sum():,} rows.")
        return values, side

    def _flagged_side(self, flag: Any, values: np.ndarray, limits: Mapping[int, Any], mask: RowMask) -> np.ndarray:
        label, flag = self.arguments["flag"].label, np.broadcast_to(flag, values.shape)
        invalid = ~np.isin(flag, (0, 1)) & ~np.isnan(flag)
        if invalid.any():
            raise DataError(f"The flag {label!r} must be 0, 1, True or False, but holds {flag[invalid][0]:g}.")
        mask.drop(np.isnan(flag) & ~np.isnan(values), Missing(f"{label} is missing"))
        if len(limits) < 2:
            return np.where(flag == 1, next(iter(limits), 0), 0).astype(np.int8)
        if (blank := mask.keep & (flag == 1) & np.isnan(values)).any():
            raise DataError(
                f"{blank.sum():,} rows that {label!r} flags have no value, so with two limits their side is unknown. "
                "Store the limit in those rows."
            )
        to_lower, to_upper = (np.nan_to_num(np.abs(values - limits[side]), nan=np.inf) for side in (-1, 1))
        return np.where(flag == 1, np.where(to_lower <= to_upper, -1, 1), 0).astype(np.int8)

    def other_columns(self, table: Table, scope: Scope) -> dict[str, Column]:
        """The columns that the transform around the marker uses, as `size` in `log(cens(x, ...) / size)`."""
        outside = self.factor.replacing(self.call, ast.Constant(0))
        return {name: table.values(name) for name in outside.columns(table, scope)}


def _at_or_beyond(values: np.ndarray, limit: Any, direction: int) -> np.ndarray:
    beyond = values <= limit if direction < 0 else values >= limit
    # A code that was stored in 32 bits differs from the number that the user types.
    with np.errstate(over="ignore"):
        return beyond | (values == np.asarray(limit).astype(np.float32))


def _read_lab_results(text: pd.Series, name: str, lower: Any) -> tuple[np.ndarray, np.ndarray | None]:
    def where(condition: pd.Series) -> np.ndarray:
        return condition.to_numpy(dtype=bool, na_value=False)

    side = where(text.str.match("[>≥]")).astype(np.int8) - where(text.str.match("[<≤]"))
    values = parse_numbers(text.str.replace(r"^[<>≤≥]=?\s*", "", regex=True))
    undetected = where(text.str.lower().isin(_NOT_DETECTED))
    unreadable = np.isnan(values) & where(text.notna()) & ~undetected
    if unreadable.any():
        raise DataError(
            f"Column {name!r} holds {text[unreadable].iloc[0]!r}, which is neither a number nor a limit such as "
            "'<0.05'. If it means that there is no value, list it in missing_codes."
        )
    if undetected.any():
        if lower is None:
            example = text[undetected].iloc[0]
            raise DataError(f"Column {name!r} holds {example!r} with no limit. State one: cens({name}, lower=...).")
        values, side = np.where(undetected, lower, values), np.where(undetected, -1, side)
    return values, side if side.any() else None


def _missed_piles(label: str, values: np.ndarray, limits: Mapping[int, Any]) -> tuple[str, ...]:
    """Point out a pile of values at an end whose limit catches no row. One that the limit just misses is an error."""
    distinct, counts = np.unique(values, return_counts=True)
    notes: tuple[str, ...] = ()
    for direction, limit in limits.items() if len(values) else ():
        end = 0 if direction < 0 else -1
        if counts[end] >= max(3, 3 * np.median(counts)):
            pile = f"{counts[end]:,} rows pile up at {distinct[end]:.12g}"
            if np.ndim(limit) == 0 and 0 < abs(limit - distinct[end]) <= 1e-3 * abs(distinct[end]):
                raise DataError(f"No row of {label!r} reaches the limit {limit:.12g}, but {pile}. Use that limit.")
            which = "lower" if direction < 0 else "upper"
            notes += (f"No row of {label} is at its {which} limit, but {pile}: check the limit.",)
    return notes

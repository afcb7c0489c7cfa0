"""Finds the censored and bracketed variables of a formula, and reads the ends between which their values lie."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from censjax.core.joint.scaling import Bounds
from censjax.errors import DataError, FormulaError
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.markers import LEAST_SQUARES, Marker
from censjax.inputs.formula.monotone import Transform
from censjax.inputs.formula.syntax import Formula, expressions
from censjax.inputs.rows import Missing, RowMask
from censjax.inputs.table import Table

BASES = ("poly", "bs", "cr", "cs", "cc")


class Bracket(Marker):
    """A factor such as `log(interval(lo, hi))`."""

    @property
    def name(self) -> str:
        return self.factor.label

    @property
    def variable(self) -> Expression:
        return Expression(self.call)

    def ends(self, table: Table, scope: Scope) -> Bounds:
        """An end that is missing is open."""
        low, high = (np.broadcast_to(self._numbers(end, table, scope), table.rows) for end in ("lower", "upper"))
        return Bounds(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))


def find_marker(factor: Expression) -> Marker | None:
    brackets = factor.calls("interval")
    if len(brackets) + len(factor.calls("cens")) > 1:
        raise FormulaError(
            f"{factor.code} holds a marker more than once. Write a product of censored regressors as a:b, and a "
            "power as I(cens(x, ...) ** 2)."
        )
    if not brackets:
        return Marker.find(factor)
    (call,) = brackets
    if len(call.args) != 2 or call.keywords:
        raise FormulaError(f"interval() takes the two ends and nothing else, as in interval(lo, hi): {factor.code}.")
    return Bracket(factor, call, dict(zip(("lower", "upper"), map(Expression, call.args), strict=True)))


def has_one_plain_regressor(formula: Formula) -> bool:
    """Whether the formula asks for no more than one exogenous `cens` regressor that enters linearly."""
    marked = [(term, m) for term in formula.regressors for f in expressions([term]) if (m := find_marker(f))]
    if any(map(find_marker, expressions([formula.outcome]))) or len(marked) > 1:
        return False
    return not any(
        formula.endogenous or len(term.factors) > 1 or isinstance(m, Bracket) or any(map(m.factor.calls, BASES))
        for term, m in marked
    )


def on_common_scale(markers: Iterable[Marker]) -> Marker:
    """One variable's marker, inside the largest transform that all its uses share. Its law is modelled there."""
    first, *others = markers
    if any(ast.unparse(other.call) != ast.unparse(first.call) for other in others):
        raise FormulaError(f"{first.variable.label} is marked in different ways. Repeat the same marker each time.")
    shared = [{ast.unparse(node) for node in _wrappers(other.factor.tree, other.call)} for other in others]
    nodes = [n for n in _wrappers(first.factor.tree, first.call) if all(ast.unparse(n) in codes for codes in shared)]
    return type(first)(Expression(nodes[0]), first.call, first.arguments)


def _wrappers(node: ast.AST, call: ast.Call) -> Iterator[ast.expr]:
    """The expressions around a marker that hold no basis of polynomials or splines, from the outside in."""
    if any(inner is call for inner in ast.walk(node)):
        if isinstance(node, ast.expr) and not any(map(Expression(node).calls, BASES)):
            yield node
        for child in ast.iter_child_nodes(node):
            yield from _wrappers(child, call)


@dataclass(frozen=True)
class Variable:
    """A marked variable, with its ends in its own units for all the table's rows."""

    marker: Marker
    ends: Bounds
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, marker: Marker, table: Table, scope: Scope, mask: RowMask, keep_missing: bool) -> "Variable":
        if not isinstance(marker, Bracket):
            if marker.is_mixed(scope):
                raise FormulaError(
                    f"mixed=True on {marker.name} is not supported here. It needs a continuous, uncensored outcome "
                    'and one exogenous regressor that enters linearly, with missing="drop".'
                )
            reading = marker.read(table, scope, mask, keep_missing=keep_missing)
            values, side, absent = reading.values, reading.side, np.isnan(reading.values)
            ends = Bounds(np.where((side < 0) | absent, -np.inf, values), np.where((side > 0) | absent, np.inf, values))
            return cls(marker, ends, tuple(note.replace(LEAST_SQUARES, "") for note in reading.notes))

        ends, label = marker.ends(table, scope), marker.variable.label
        if (crossed := mask.keep & ((ends.low > ends.high) | (ends.low == np.inf) | (ends.high == -np.inf))).any():
            raise DataError(f"In {crossed.sum():,} rows of {label} the lower end is above the upper, or no value fits.")
        ends = _with_vacuous_ends_open(marker, ends, table, scope, mask)
        if not keep_missing:
            mask.drop(np.isinf(ends.low) & np.isinf(ends.high), Missing(f"{label} is missing"))
        return cls(marker, ends)

    def bounds(self, table: Table, scope: Scope, mask: RowMask) -> Bounds:
        """The kept rows' ends on the formula's scale."""
        ends = Bounds(*map(mask.select, self.ends))
        known = np.isfinite(ends.low) | np.isfinite(ends.high)
        if not known.any():
            raise DataError(f"{self.marker.name!r} is missing in every row.")
        if self.marker.factor.tree is self.marker.call:
            return ends
        ends, others = Bounds(ends.low[known], ends.high[known]), self.marker.other_columns(table, scope)
        transform = Transform(self.marker, {n: mask.select(c)[known] for n, c in others.items()}, scope, {})
        # A closed bracket is checked as though its middle were a limit, so that the transform must be monotone.
        values, side = transform.regressor(ends.recorded, np.where(np.isinf(ends.low), -1, ends.hidden * 1))
        moved = np.array([np.where(side < 0, -np.inf, values), np.where(side > 0, np.inf, values)])
        if (closed := ends.hidden & np.isfinite(ends.low) & np.isfinite(ends.high)).any():
            images = np.array([transform(end[closed], closed) for end in ends])
            if (
                np.isnan(images).any()
                or not ((images.min(0) < values[closed]) & (values[closed] < images.max(0))).all()
            ):
                raise DataError(f"{self.marker.name} is undefined, or does not rise or fall steadily, in a bracket.")
            moved[:, closed] = np.sort(images, axis=0)
        result = np.full((2, len(known)), np.inf) * [[-1], [1]]
        result[:, known] = moved
        return Bounds(*result)


def _with_vacuous_ends_open(marker: Bracket, ends: Bounds, table: Table, scope: Scope, mask: RowMask) -> Bounds:
    """Open both ends of a bracket that covers the whole domain of its transform, as (0, inf) does for a logarithm."""
    rows = np.flatnonzero(mask.keep & (np.isinf(ends.low) != np.isinf(ends.high)))
    if not len(rows):
        return ends
    transform = Transform(marker, marker.other_columns(table, scope), scope, {})
    limit, inward = ends.recorded[rows], np.where(np.isinf(ends.low[rows]), -1.0, 1.0)
    vacuous = np.zeros(table.rows, dtype=bool)
    vacuous[rows] = np.isinf(transform(limit, rows)) & np.isfinite(transform(limit + inward, rows))
    return Bounds(np.where(vacuous, -np.inf, ends.low), np.where(vacuous, np.inf, ends.high))

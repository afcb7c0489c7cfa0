"""Finds the censored and bracketed variables of a formula, and reads the ends between which their values lie."""

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError, FormulaError, IdentificationError, OptionError
from censjax.inputs.censored.observations import Limit
from censjax.inputs.faults import faulty, possibly
from censjax.inputs.formula.design import Memory
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.functions import BUILT_IN
from censjax.inputs.formula.markers import Marker, Reading
from censjax.inputs.formula.monotone import Transform
from censjax.inputs.formula.names import free_names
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

    def with_limit(self, argument: str, limit: float) -> Marker:
        raise OptionError(f"{self.name} gives each row its own bracket, so it has no limit to move.")

    def read(
        self,
        table: Table,
        scope: Scope,
        mask: RowMask,
        fitting: bool = True,
        keep_missing: bool = False,
        memory: Memory | None = None,
    ) -> Reading:
        """The reading's `limits` are the two ends. One that is missing is open."""
        low, high = (self._column(end, table, scope, memory) for end in ("lower", "upper"))
        xp = namespace(low, high)
        low = xp.where(xp.isnan(low), -np.inf, low)
        high = xp.where(xp.isnan(high), np.inf, high)
        label = self.variable.label
        if faulty(crossed := mask.keep & ((low > high) | (low == np.inf) | (high == -np.inf))):
            raise DataError(f"In {crossed.sum():,} rows of {label} the lower end is above the upper, or no value fits.")
        value, side, radius, _ = Recorded.between(low, high)
        absent, opened = xp.isinf(radius), mask.keep & (side != 0)
        if possibly(opened) and self.factor.tree is not self.call:
            # A bracket that covers the whole domain of its transform, as (0, inf) does for a logarithm, says nothing.
            state = {} if xp is np or memory is None else memory[f"around {self.name}"]
            transform, rows = (
                Transform(self, self.other_columns(table, scope), scope, state),
                np.flatnonzero(opened) if xp is np else slice(None),
            )
            whole = xp.isinf(transform(value[rows], rows)) & xp.isfinite(transform(value[rows] + side[rows], rows))
            if xp is np:
                absent[rows] = whole
            else:
                absent |= opened & whole
        if not keep_missing:
            mask.drop(absent, Missing(f"{label} is missing"))
        return Reading(xp.where(absent, np.nan, value), (side * ~absent).astype(np.int8), 0, {-1: low, 1: high}, ())


class Exact(Marker):
    """An endogenous regressor with no marker. It is always seen, and has a law only for the sake of its error."""

    @classmethod
    def around(cls, factor: Expression, exogenous: Collection[str], scope: Scope) -> "Exact":
        """The variable is the factor's one endogenous column, or the whole factor if it has several."""
        names = {node.id: node for node in free_names(factor.tree) if node.id not in exogenous}
        nodes = [node for name, node in names.items() if name not in scope and name not in BUILT_IN] or [
            *names.values()
        ]
        node: Any = nodes[0] if len(nodes) == 1 else factor.tree
        return cls(factor, node, {"x": Expression(node)})

    @property
    def name(self) -> str:
        return self.factor.label

    def read(
        self,
        table: Table,
        scope: Scope,
        mask: RowMask,
        fitting: bool = True,
        keep_missing: bool = False,
        memory: Memory | None = None,
    ) -> Reading:
        values = self._column("x", table, scope, memory)
        mask.drop_missing({} if keep_missing else {self.variable.label: values})
        return Reading(values, np.zeros(table.rows, dtype=np.int8), 1, {}, ())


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


def on_formula_scale(
    marker: Marker, reading: Reading, table: Table, mask: RowMask, encoder: Encoder
) -> tuple[Recorded, tuple[Limit, ...]]:
    """Carry the kept rows through the transform around the marker. Also returns the limits, if it has any."""
    values, raw_side = mask.select(reading.values), mask.select(reading.side)
    ends = {end: mask.select(at) if np.ndim(at) else np.asarray(at) for end, at in reading.limits.items()}
    xp = namespace(values)
    if not possibly(~(absent := xp.isnan(values))):
        return Recorded.of(np.zeros_like(values), radius=np.inf), ()
    # A missing value borrows a known one, so that it passes through the transform.
    values = (
        xp.where(absent, np.median(values[~absent]) if xp is np else values[xp.argmin(absent)], values)
        if possibly(absent)
        else values
    )
    transform = encoder.transform(marker, mask.select_all(marker.other_columns(table, encoder.scope)))
    if not isinstance(marker, Bracket):
        value, side = transform.regressor(values, raw_side)
        limits = tuple(Limit(*transform.limit(at, end, values)) for end, at in ends.items())
        radius = xp.where(absent, np.inf, 0.0) if possibly(absent) else 0.0
        return Recorded.of(value, side, radius, raw_side == reading.pile), limits

    # A closed bracket is checked as though its middle were a limit, so that the transform must be monotone.
    closed = (raw_side == 0) & (ends[-1] < ends[1]) & ~absent
    value, side = transform.regressor(values, raw_side + closed)
    low, high = xp.where((side < 0) | absent, -np.inf, value), xp.where((side > 0) | absent, np.inf, value)
    if possibly(closed):
        images = [transform(xp.where(closed, end, values)) for end in ends.values()]
        low, high = xp.where(closed, xp.minimum(*images), low), xp.where(closed, xp.maximum(*images), high)
        if faulty(closed & ~((low <= value) & (value <= high) & (low < high))):
            raise DataError(f"{marker.name} is undefined, or does not rise or fall steadily, in a bracket.")
    return Recorded.between(low, high), ()


def require_variation(name: str, variable: Recorded) -> None:
    """Refuse a variable whose recorded values give it no scale."""
    value, side, *_ = (part[~variable.missing] for part in variable) if variable.missing.any() else variable
    if not len(value):
        raise DataError(f"{name!r} is missing in every row.")
    if side.all() and np.ptp(side) == 0:
        raise DataError(f"Every row of {name!r} is censored on the same side, so nothing locates its values.")
    if np.ptp(value) == 0:
        if side.all():
            raise no_scale(name, "one threshold")
        raise IdentificationError(f"{name!r} is not identified: it is recorded at the same value in every row.")


def no_scale(name: str, threshold: str) -> IdentificationError:
    return IdentificationError(
        f"The scale of {name!r} is not identified: the data say only on which side of {threshold} it lies, and "
        "stretching it about that threshold would change its coefficients but no observation. It needs some exact "
        "values, a second threshold, or thresholds that vary apart from the other regressors."
    )

"""Runs an expression so that any later rows are treated as the first ones were.

Each part whose value is not a column, such as `w.mean()`, is kept from the first run. So is the state of a transform
such as `center` or `bs`. What still depends on other rows, such as `w.rank()`, is refused on any other data.
"""

import ast
import builtins
import copy
import hashlib
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import CensjaxError, FormulaError
from censjax.inputs.formula.functions import BUILT_IN, Category, function_named
from censjax.inputs.formula.names import BINDERS, free_names
from censjax.inputs.formula.traced_column import TracedColumn, TracedLabels
from censjax.inputs.table import as_stored

State = dict[str, dict[str, Any]]
"""What one expression has learnt, by the place in its tree."""

_WHOLE = "whole"
_SPELLINGS = {
    "factor": "C(g)",
    "Q": "`a name`",
    "ns": "cr(x, df=4)",
    "ln": "log(x)",
    "ifelse": "np.where(test, a, b)",
}


def evaluate(tree: ast.expr, code: str, columns: Mapping[str, Any], scope: Mapping[str, Any], state: State) -> Any:
    first = _WHOLE not in state
    program = _Program(tree, columns, scope, state)
    try:
        if state.get(_WHOLE) and state[_WHOLE]["only_for"] != program.digest():
            raise FormulaError(
                f"{code} depends on the other rows in a way that cannot be kept from the fit, so it has no value "
                "for new rows or at a limit. Store it as a column, or spell it out, as in I((w - w.mean()) / w.std())."
            )
        result = program.run(program.columns, first)
    except CensjaxError:
        raise
    except Exception as error:
        raise FormulaError(f"Cannot evaluate {code}: {error}") from error
    if first:
        state[_WHOLE] = {} if program.is_row_by_row(result) else {"only_for": program.digest()}
    return result


def has_learnt(state: State) -> bool:
    """Whether an expression would have been another function of its row, had it first met other rows."""
    return any(part.keys() - {"constant", "levels", "layout"} for part in state.values())


class _Program:
    """An expression compiled with its names resolved, so that a column and a function may share a name."""

    def __init__(self, tree: ast.expr, columns: Mapping[str, Any], scope: Mapping[str, Any], state: State) -> None:
        self._scope, self._state, self._given = scope, state, columns
        self._names: dict[str, Any] = {"_part_": self._part, "_like_": _like, "_is_in_": _is_in, "_truth_": _truth}
        self.columns: dict[str, pd.Series] = {}
        self._first, self._rows, self._opaque, self._places = False, -1, False, 0
        tree = copy.deepcopy(tree)
        self._free = set(free_names(tree))
        self._body = ast.fix_missing_locations(ast.Expression(self._rewritten(tree, inside_binder=False)))

    def run(self, columns: Mapping[str, pd.Series], first: bool) -> Any:
        self._first, self._rows = first, next(map(len, columns.values()), -1)
        with np.errstate(all="ignore"):
            return eval(compile(self._body, "<formula>", "eval"), {**self._names, **columns})

    def digest(self) -> bytes:
        if not all(isinstance(column, pd.Series) for column in self.columns.values()):
            return b""
        hashes = (pd.util.hash_pandas_object(column).to_numpy().tobytes() for column in self.columns.values())
        return hashlib.sha256(b"".join(hashes)).digest()

    def is_row_by_row(self, result: Any) -> bool:
        """Whether some small groups of rows get the values alone that they got among all the rows."""
        rows = self._rows
        if not self._opaque or rows < 2 or len(whole := _by_row(result)) != rows:
            return True
        # A function that trims outliers changes only the extreme rows.
        numeric = [np.nan_to_num(column.to_numpy()) for column in self.columns.values() if column.dtype == float]
        extremes = [place for column in numeric for place in (column.argmin(), column.argmax())]
        spread = np.unique([*np.linspace(0, rows - 1, 192).astype(int), *extremes])
        ranked = spread[next(iter(self.columns.values())).array[spread].argsort()]
        for group in (group for group in (*np.array_split(ranked, 3), ranked[-2:], spread[:2]) if len(group)):
            part = {name: column.iloc[group].reset_index(drop=True) for name, column in self.columns.items()}
            try:
                alone = _by_row(self.run(part, first=False))
            except Exception:
                return False
            if alone.shape != whole[group].shape or not _agree(alone, whole[group]):
                return False
        return True

    def _rewritten(self, node: Any, inside_binder: bool) -> Any:
        if node in self._free:
            return self._value(node.id)
        self._places += 1
        place = str(self._places)
        reads_columns = any(name in self._free and name.id in self._given for name in free_names(node))
        if isinstance(node, ast.Attribute) and node.value in self._free:
            owner = self._scope.get(node.value.id, BUILT_IN.get(node.value.id))
            if isinstance(owner, ModuleType) and hasattr(owner, node.attr):
                return self._kept(self._bind(getattr(owner, node.attr)), place, False, inside_binder)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "isin" and len(node.args) == 1:
            operands = (self._rewritten(operand, inside_binder) for operand in (node.func.value, *node.args))  # type: ignore[attr-defined]
            self._opaque = True
            return _call("_is_in_", *operands)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            node.func = self._function(node.func, inside_binder)
        for field, value in ast.iter_fields(node):
            inside = inside_binder or isinstance(node, BINDERS)
            if isinstance(value, list):
                setattr(node, field, [self._rewritten(v, inside) if isinstance(v, ast.AST) else v for v in value])
            elif isinstance(value, ast.AST):
                setattr(node, field, self._rewritten(value, inside))
        if isinstance(node, ast.Compare) and len(node.comparators) == 1:
            # Each side is evaluated once: lambda a, b: like(b, a) == like(a, b).
            a, b = ast.Name("a", ast.Load()), ast.Name("b", ast.Load())
            test = ast.Compare(_call("_like_", b, a), node.ops, [_call("_like_", a, b)])
            return ast.Call(_lambda(test, "a", "b"), [node.left, *node.comparators], [])
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
            node.left, node.right = _call("_truth_", node.left), _call("_truth_", node.right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert):
            node.operand = _call("_truth_", node.operand)
        if isinstance(node, ast.Call):
            self._note_call(node, place, reads_columns)
        self._opaque |= reads_columns and isinstance(node, (ast.Attribute, ast.Subscript, *BINDERS))
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript) and not isinstance(
            getattr(node, "ctx", None), ast.Store
        ):
            return self._kept(node, place, reads_columns, inside_binder)
        return node

    def _note_call(self, call: ast.Call, place: str, reads_columns: bool) -> None:
        function: Any = self._names.get(getattr(call.func, "id", ""))
        if getattr(function, "__is_stateful_transform__", False):
            call.func = self._bind(partial(_transformed, function, self._state.setdefault(f"{place} transform", {})))
        elif reads_columns and not isinstance(function, np.ufunc) and function not in (Category, BUILT_IN["I"]):
            self._opaque = True

    def _bind(self, value: Any) -> ast.Name:
        self._names[name := f"_value{len(self._names)}_"] = value
        return ast.Name(name, ast.Load())

    def _value(self, name: str) -> ast.Name:
        if name not in self._given:
            if name not in self._scope and name not in BUILT_IN:
                raise FormulaError(f"The name {name!r} is neither a column nor a constant here.")
            return self._bind(self._scope[name] if name in self._scope else BUILT_IN[name])
        key = f"_column_{name.encode().hex()}_"
        column = self._given[name]
        is_traced = isinstance(column, TracedColumn | TracedLabels)
        self.columns[key] = column if is_traced else pd.Series(column, copy=False, name=name)
        return ast.Name(key, ast.Load())

    def _function(self, name: ast.Name, inside_binder: bool) -> ast.Name:
        function = function_named(name.id, self._scope) or getattr(builtins, name.id, None)
        if function is None and not inside_binder:
            hint = f" Write {_SPELLINGS[name.id]}." if name.id in _SPELLINGS else ""
            raise FormulaError(f"The formula calls {name.id}(), but there is no such function.{hint}")
        return name if function is None else self._bind(function)

    def _kept(self, node: Any, place: str, reads_columns: bool, inside_binder: bool) -> Any:
        if inside_binder or callable(self._names.get(getattr(node, "id", ""))):
            return node
        kind = "statistic" if reads_columns else "constant"
        return _call("_part_", ast.Constant(place), ast.Constant(kind), _lambda(node))

    def _part(self, place: str, kind: str, compute: Callable[[], Any]) -> Any:
        if place in self._state:
            return self._state[place][kind]
        before, value = set(self._state), compute()
        if self._first and _is_data(value) and not _has_rows(value, self._rows):
            # Its own parts, such as the rows in `w[w > 0].mean()`, are never needed again.
            for inner in self._state.keys() - before:
                del self._state[inner]
            self._state[place] = {kind: copy.deepcopy(value)}
        return value


def _transformed(function: Callable[..., Any], state: dict[str, Any], *arguments: Any, **options: Any) -> Any:
    if arguments and isinstance(arguments[0], TracedColumn):
        return arguments[0].through(lambda x: function(x, *arguments[1:], _state=state, **options), state)
    return function(*arguments, _state=state, **options)


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _lambda(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, []), body)


def _is_data(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | list | tuple | dict) or (
        hasattr(value, "__array__") and not isinstance(value, type)
    )


def _has_rows(value: Any, rows: int) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) == rows or any(_has_rows(item, rows) for item in items)
    return rows in getattr(value, "shape", ())


def _by_row(result: Any) -> np.ndarray:
    result = result.data if isinstance(result, Category) else result
    return np.column_stack(list(result.values())) if isinstance(result, dict) else np.atleast_1d(np.asarray(result))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind in "fiub" and b.dtype.kind in "fiub":
        return np.allclose(a, b, rtol=1e-10, atol=0, equal_nan=True)
    return np.array_equal(a.astype(str), b.astype(str))


def _like(column: Any, value: Any) -> Any:
    """A constant in the type of the column that it is compared with, since `2 == '2'` is silently false."""
    column = column.labels if isinstance(column, TracedLabels) else column
    if isinstance(value, list | tuple | set):
        return [_like(column, item) for item in value] if isinstance(column, pd.Series) else value
    if not isinstance(column, pd.Series) or not isinstance(value, str | numbers.Real):
        return value
    labels = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if isinstance(value, str) and value and labels.dtype.kind in "fiu" and column.notna().any():
        try:
            return float(value)
        except ValueError:
            raise FormulaError(f"{column.name} holds numbers, so it never equals {value!r}.") from None
    if not isinstance(value, str) and labels is not column and pd.api.types.is_string_dtype(labels):
        return next(iter(labels[pd.to_numeric(labels, errors="coerce") == value]), value)
    return as_stored(value, column.to_numpy()) if isinstance(value, float) and column.dtype == float else value


def _truth(value: Any) -> Any:
    """Booleans are read as 0 and 1, and must be booleans again for `&`, `|` and `~`."""
    if isinstance(value, pd.Series) and value.dtype.kind in "fO" and (value.isin([0, 1]) | value.isna()).all():
        return value == 1
    return value


def _is_in(column: Any, values: Any) -> Any:
    return column.isin(_like(column, values))

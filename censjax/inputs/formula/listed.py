"""Keeps a formula that arrives as text, such as on the command line, to arithmetic and listed functions."""

import ast
from collections.abc import Iterable

import numpy as np

from censjax.errors import FormulaError
from censjax.inputs.formula.expressions import Expression
from censjax.inputs.formula.functions import BUILT_IN

_FUNCTIONS = {*BUILT_IN, "cens", "interval", "len", "min", "max", "round"}
_STATISTICS = {"mean", "median", "std", "var", "min", "max", "sum", "quantile", "clip", "round", "where", "isin"}
_MEMBERS = {
    "np": {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
    | {*_STATISTICS, "percentile", "select", "digitize", "nan_to_num", "array", "pi", "e", "inf", "nan"},
    "contr": {"treatment", "SAS", "sum", "helmert", "diff", "poly", "custom"},
}
_METHODS = {
    *_STATISTICS,
    *("abs", "astype", "between", "eq", "ne", "fillna", "isna", "isnull", "notna", "notnull", "map", "replace", "rank"),
    *("str", "contains", "startswith", "endswith", "lower", "upper", "strip"),
}
_PLAIN = (
    *(ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Subscript, ast.Slice),
)


def require_listed(factors: Iterable[Expression]) -> None:
    """The factors must then be evaluated with an empty scope, so that each name is a column or built in."""
    for factor in factors:
        for node in ast.walk(factor.tree):
            if isinstance(node, ast.expr) and not _is_listed(node):
                part = Expression(node.func if isinstance(node, ast.Call) else node).code
                hint = f" If it is a column, write `{part}`." if isinstance(node, ast.Attribute) else ""
                raise FormulaError(
                    f"{part} is not allowed here, where a formula may use only columns, arithmetic and the listed "
                    f"functions, such as log, bs and np.where.{hint}"
                )


def _is_listed(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) or getattr(node.func, "id", None) in _FUNCTIONS
    if isinstance(node, ast.Attribute):
        return node.attr in _MEMBERS.get(getattr(node.value, "id", ""), _METHODS)
    return isinstance(node, _PLAIN)

"""Inspects and evaluates the Python expressions inside a formula."""

import ast
import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from censjax.errors import CensjaxError, FormulaError
from censjax.inputs.limits import check_level_count
from censjax.inputs.table import Table

Scope = Mapping[str, Any]
"""The functions and constants that a formula may use beside the columns."""

_QUOTED = re.compile(r"`([^`]*)`")
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)_")


def caller_scope() -> Scope:
    """The built-in transforms, under the functions, modules and scalars of the code that called censjax.

    Arrays are left out: a variable must be a column, so that one row mask covers everything.
    """
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "censjax":
        frame = frame.f_back
    usable = (ModuleType, numbers.Real, str)
    visible = {**frame.f_globals, **frame.f_locals}
    own = {name: value for name, value in visible.items() if callable(value) or isinstance(value, usable)}
    return {
        "sqrt": np.sqrt,
        "log1p": np.log1p,
        "abs": np.abs,
        "inf": np.inf,
        **own,
        **TRANSFORMS,
        "C": _category,
    }


def _category(data: Any, *args: Any, **kwargs: Any) -> Any:
    """formulaic's `C`, with whole numbers labelled alike whatever type they were stored in."""
    data = pd.Series(data)
    if data.dtype.kind == "f" and (data % 1 == 0).all():
        data = data.astype(np.int64)
    check_levels(data, str(data.name))
    return C(data, *args, **kwargs)


def check_levels(column: Any, name: str) -> None:
    check_level_count(len(column.unique()), name)


@dataclass(frozen=True)
class Expression:
    """Python code in which column names may stand in backticks."""

    tree: ast.expr

    @classmethod
    def parse(cls, code: str) -> "Expression":
        aliased = _QUOTED.sub(lambda match: f"_quoted_{match[1].encode().hex()}_", code)
        try:
            return cls(ast.parse(aliased.strip(), mode="eval").body)
        except SyntaxError as error:
            raise FormulaError(f"Cannot read {code!r}: {error.msg}.") from error

    @property
    def code(self) -> str:
        return _ALIAS.sub(lambda match: f"`{bytes.fromhex(match[1]).decode()}`", ast.unparse(self.tree))

    @property
    def column(self) -> str | None:
        """The name, if the expression is nothing but a name."""
        return self.code.strip("`") if isinstance(self.tree, ast.Name) else None

    @property
    def label(self) -> str:
        return self.column or self.code

    def calls(self, function: str) -> list[ast.Call]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == function]

    def replacing(self, old: ast.expr, new: ast.expr) -> "Expression":
        code = ast.unparse(self.tree).replace(ast.unparse(old), f"({ast.unparse(new)})")
        return Expression(ast.parse(code, mode="eval").body)

    def columns(self, table: Table, scope: Scope) -> list[str]:
        """The columns that it reads. A name that is neither a column nor in scope is an error."""
        names = list(dict.fromkeys(_free_names(self.tree)))
        for name in names:
            if name not in scope:
                table.require(name)
        modules = {node.value.id for node in ast.walk(self.tree) if _is_module_access(node, scope)}  # type: ignore[attr-defined]
        return [name for name in names if name in table and name not in modules]

    def evaluate(self, columns: Mapping[str, Any], scope: Scope, state: dict[str, Any] | None = None) -> Any:
        """Run it. `state` keeps what transforms such as `center` learn on their first call."""
        series = {name: pd.Series(column, copy=False, name=name) for name, column in columns.items()}
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(self.code, LayeredMapping(series, scope), {}, {} if state is None else state, None)
        except CensjaxError:
            raise
        except Exception as error:
            raise FormulaError(f"Cannot evaluate {self.code}: {error}") from error


def _is_module_access(node: ast.AST, scope: Scope) -> bool:
    return (
        isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and isinstance(scope.get(node.value.id), ModuleType)
    )


def _free_names(node: ast.AST) -> Iterator[str]:
    """The names that are used as values, not called as functions."""
    if isinstance(node, ast.Name):
        yield Expression(node).label
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)):
            yield from _free_names(child)

"""Inspects the Python expressions inside a formula, by their syntax trees."""

import ast
import copy
import keyword
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.arrays import namespace
from censjax.errors import FormulaError
from censjax.inputs.formula.evaluation import State, evaluate
from censjax.inputs.formula.functions import BUILT_IN
from censjax.inputs.formula.names import free_names, unaliased, with_aliases
from censjax.inputs.formula.scope import Scope, caller_scope
from censjax.inputs.formula.traced_column import TracedColumn, TracedLabels, evaluate_traced
from censjax.inputs.limits import check_level_count
from censjax.inputs.table import Labelled, Table

__all__ = ["Expression", "Scope", "caller_scope", "check_levels"]

_BLANK_TESTS = ("isna", "isnull", "notna", "notnull", "fillna", "isnan", "isfinite", "nan_to_num")
_LOOKUPS = ("isin", "eq", "ne", "map", "replace")


def check_levels(column: Any, name: str) -> None:
    check_level_count(len(column.unique()), name)


@dataclass(frozen=True)
class Expression:
    """Python code in which column names may stand in backticks. In the tree, a name holds its own text."""

    tree: ast.expr

    @classmethod
    def parse(cls, code: str) -> "Expression":
        try:
            tree = ast.parse(with_aliases(code).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise FormulaError(f"Cannot read {code!r}: {getattr(error, 'msg', error)}.") from error
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = unaliased(node.id)
            is_xor = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor)
            if is_xor and not isinstance(node.right, ast.Compare):  # type: ignore[attr-defined]
                raise FormulaError(f"In {code}, ^ is not a power. Write ** instead, as in I(x**2).")
        return cls(tree)

    @cached_property
    def code(self) -> str:
        tree = copy.deepcopy(self.tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and (not node.id.isidentifier() or keyword.iskeyword(node.id)):
                node.id = f"`{node.id}`"
        return ast.unparse(tree)

    @property
    def column(self) -> str | None:
        """The name, if the expression is nothing but a name."""
        return self.tree.id if isinstance(self.tree, ast.Name) else None

    @property
    def label(self) -> str:
        return self.column or self.code

    def calls(self, function: str) -> list[ast.Call]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == function]

    def replacing(self, old: ast.expr, new: ast.expr) -> "Expression":
        """A copy with `new` in the place of every subtree that equals `old`."""
        wanted = ast.dump(old)
        places = [node for node in ast.walk(self.tree) if type(node) is type(old) and ast.dump(node) == wanted]
        return Expression(copy.deepcopy(self.tree, {id(node): copy.deepcopy(new) for node in places}))

    def columns(self, table: Table, scope: Mapping[str, Any]) -> list[str]:
        """The columns that it reads. A name that is neither a column nor in scope is an error."""
        if self.column in table:
            return [self.label]
        modules = []
        for node in (node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)):
            if (dotted := ast.unparse(node)) in table and dotted + "(" not in self.code:
                raise FormulaError(f"In {self.code}, write the column {dotted} in backticks: `{dotted}`.")
            if isinstance(node.value, ast.Name):
                owner = scope.get(node.value.id, BUILT_IN.get(node.value.id))
                modules += [node.value] * (isinstance(owner, ModuleType) and hasattr(owner, node.attr))
        names = dict.fromkeys(node.id for node in free_names(self.tree) if node not in modules)
        for name in names:
            if name not in scope and name not in BUILT_IN:
                table.require(name)
        return [name for name in names if name in table]

    @property
    def labelled(self) -> set[str]:
        """The names that it treats as text, as in `C(s)`, `s == '02'` and `s.str[0]`."""
        found: list[ast.expr] = [call.args[0] for call in self.calls("C") if call.args]
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Attribute) and node.attr in ("str", "cat"):
                found.append(node.value)
        found += [subject for subject, texts in self._comparisons() if texts]
        return {node.id for node in found if isinstance(node, ast.Name)}

    @property
    def tested_for_blanks(self) -> set[str]:
        """The names whose missing values it handles itself, as in `v.isna()` and `s == ''`."""
        found = [subject for subject, texts in self._comparisons() if "" in texts]
        for call in (node for node in ast.walk(self.tree) if isinstance(node, ast.Call)):
            if re.sub(r".*\.", "", ast.unparse(call.func)) in _BLANK_TESTS:
                found += [call.func] if getattr(call.func, "attr", "") == "fillna" else [call.func, *call.args]
        return {name.id for node in found for name in free_names(node)}

    def _comparisons(self) -> Iterator[tuple[ast.expr, list[str]]]:
        """What is compared or looked up, with the pieces of text that it meets."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _LOOKUPS:
                sides = [node.func.value, *node.args]
            else:
                continue
            items = [item for side in sides for item in getattr(side, "elts", getattr(side, "keys", [side]))]
            texts = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
            yield from ((side, texts) for side in sides)

    def evaluate(self, columns: Mapping[str, Any], scope: Mapping[str, Any], state: State | None = None) -> Any:
        """Run it. An empty `state` is filled with what it learns from these rows, and a filled one is reused."""
        if namespace(list(columns.values())) is not np:
            read = {node.id: columns[node.id] for node in free_names(self.tree) if node.id in columns}
            return (
                evaluate_traced(lambda own: self.evaluate(own, scope, state), read)
                if read
                else self.evaluate({}, scope, state)
            )
        columns = dict(columns)
        # Empty text is stored as missing.
        for subject, texts in self._comparisons():
            if "" in texts and isinstance(subject, ast.Name) and subject.id in columns:
                columns[subject.id] = _with_empty_text(columns[subject.id])
        return evaluate(self.tree, self.code, columns, scope, {} if state is None else state)


def _with_empty_text(column: Any) -> Any:
    if isinstance(column, TracedColumn):
        raise FormulaError("A column of numbers is compared with empty text.")
    if isinstance(column, TracedLabels):
        return TracedLabels(Labelled(column.places, pd.Series(_with_empty_text(column.labels))))
    return pd.Series(column).astype(object).fillna("").to_numpy()

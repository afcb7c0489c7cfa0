"""The subpopulation that `subset=` picks out of a table."""

import ast
import re
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.arrays import namespace
from censjax.errors import DataError, OptionError
from censjax.inputs.formula.evaluation import State, has_learnt
from censjax.inputs.formula.expressions import Expression, Scope, caller_scope
from censjax.inputs.formula.names import NAME_OR_TEXT
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table, is_missing

_WORDS = {"&": " and ", "|": " or "}


@dataclass(frozen=True, eq=False)
class Subset:
    """A condition on the columns or, if that is None, `marks` with one truth value for each row of the data."""

    condition: Expression | None
    scope: Scope
    marks: pd.Series | None = None
    _state: State = field(default_factory=dict)

    @classmethod
    def of(cls, subset: Any) -> "Subset":
        if isinstance(subset, str):
            return cls(parse_condition(subset), caller_scope())
        if np.ndim(subset) != 1:
            raise OptionError('subset must be a condition such as "age >= 65", or one True or False for each row.')
        return cls(None, Scope(), Table({"subset": subset}).stored("subset"))

    @property
    def is_row_by_row(self) -> bool:
        """Whether any part of the rows can be judged alone, as far as those met so far show."""
        return self.condition is not None and not has_learnt(self._state)

    def drop_others(self, table: Table, mask: RowMask) -> None:
        """A row for which the condition cannot be judged is outside, as in R and unlike in Stata."""
        if self.condition is None:
            assert self.marks is not None
            if len(self.marks) != table.given_rows:
                raise DataError(f"subset has {len(self.marks):,} values, and the data have {table.given_rows:,} rows.")
            mask.drop(~_truths(self.marks, "subset")[table.origin], "outside the subset")
            return
        condition, labelled = self.condition, self.condition.labelled
        columns = {name: table.values(name, labels=name in labelled) for name in condition.columns(table, self.scope)}
        found = condition.evaluate(columns, self.scope, self._state)
        if np.shape(found) != (table.rows,):
            raise OptionError(f"subset must give True or False for each row, and {condition.code} does not.")
        inside = _truths(pd.Series(found), condition.code) if namespace(found) is np else found == 1
        for name in columns.keys() - condition.tested_for_blanks:
            inside = inside & ~is_missing(columns[name])
        mask.drop(~inside, "outside the subset")


def parse_condition(text: str) -> Expression:
    """As in pandas' `query`, & and | bind more loosely than comparisons, which may be chained."""
    worded = re.sub(rf"{NAME_OR_TEXT.pattern}|&+|\|+", lambda match: _WORDS.get(match[0][0], match[0]), text)
    return Expression(_ByRow().visit(Expression.parse(worded).tree))


class _ByRow(ast.NodeTransformer):
    """Turns Python's logic on single values into the same logic on columns."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _joined(ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr(), [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return ast.UnaryOp(ast.Invert() if isinstance(node.op, ast.Not) else node.op, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        sides = [*map(self.visit, [node.left, *node.comparators])]
        return _joined(ast.BitAnd(), [*map(_compared, sides, node.ops, sides[1:])])


def _compared(left: ast.expr, operator: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(operator, ast.In | ast.NotIn):
        return ast.Compare(left, [operator], [right])
    member = ast.Call(ast.Attribute(left, "isin", ast.Load()), [right], [])
    return member if isinstance(operator, ast.In) else ast.UnaryOp(ast.Invert(), member)


def _joined(operator: ast.operator, parts: list[ast.expr]) -> ast.expr:
    # Going through the text gives each part nodes of its own, even the middle of a chain.
    return reduce(lambda a, b: ast.BinOp(a, operator, b), (Expression.parse(Expression(p).code).tree for p in parts))


def _truths(values: pd.Series, name: str) -> np.ndarray:
    if values.dtype.kind in "fiub":
        numbers = values.to_numpy(float, na_value=np.nan)
        if not (wrong := (numbers != 0) & (numbers != 1) & ~np.isnan(numbers)).any():
            return numbers == 1
        values = values[wrong]
    raise OptionError(f"subset must give True or False for each row, and {name} gives {values.tolist()[0]!r}.")

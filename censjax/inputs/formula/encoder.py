"""A formula's meaning, frozen at the fit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from censjax.inputs.formula.design import Memory, NamedColumns, evaluate_outcome, evaluate_terms, needed, read_variables
from censjax.inputs.formula.evaluation import State, has_learnt
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.markers import Marker, Reading
from censjax.inputs.formula.monotone import Transform
from censjax.inputs.formula.syntax import Terms, expressions
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Column, Table


class Spline(NamedTuple):
    """A basis "bs", "cr" or "cc". The knots include the ends, which "bs" repeats `degree` more times."""

    function: str
    knots: np.ndarray
    degree: int


@dataclass(frozen=True)
class Encoder:
    """Turns any table into a formula's columns.

    The first evaluation of an expression learns its levels, knots and statistics. Every later one reuses them.
    """

    scope: Scope
    _memory: Memory = field(default_factory=dict)
    _text: set[str] = field(default_factory=set)

    @property
    def memory(self) -> Memory:
        return self._memory

    def restarted(self) -> "Encoder":
        """An encoder with the same constants and functions, which has learnt nothing."""
        return Encoder(self.scope)

    def read(self, terms: Iterable[Term], table: Table, mask: RowMask | None) -> dict[str, Column]:
        """The raw columns of some terms, over all the table's rows. Rows that lack one are dropped from `mask`."""
        terms = tuple(terms)
        variables = read_variables(terms, table, self.scope, self._text)
        self._text.update(name for name, column in variables.items() if isinstance(column, pd.Categorical))
        if mask is not None:
            mask.drop_missing(needed(terms, variables))
        return variables

    def design(self, terms: Terms, variables: Mapping[str, Column], rows: int) -> dict[Term, NamedColumns]:
        return evaluate_terms(terms, variables, rows, self.scope, self._memory)

    def outcome(self, term: Term, variables: Mapping[str, Column], rows: int) -> tuple[str, np.ndarray]:
        return evaluate_outcome(term, variables, rows, self.scope, self._memory)

    def reading(
        self, marker: Marker, table: Table, mask: RowMask, fitting: bool = True, keep_missing: bool = False
    ) -> Reading:
        return marker.read(table, self.scope, mask, fitting, keep_missing, self._memory)

    def transform(self, marker: Marker, others: Mapping[str, Column]) -> Transform:
        """The function around a marker. `others` are the further columns that it uses."""
        return Transform(marker, others, self.scope, self._memory.setdefault(f"around {marker.name}", {}))

    def evaluate(self, expression: Expression, columns: Mapping[str, Column], key: str | None = None) -> Any:
        """Run any expression. What it learns is kept under `key`, which by default is its code."""
        return expression.evaluate(columns, self.scope, self._memory.setdefault(key or expression.code, {}))

    def state(self, key: str) -> State:
        """What the expression with this key has learnt."""
        return self._memory.get(key, {})

    def level_count(self, term: Term) -> int:
        """The combinations of levels in a term that has been evaluated, which is 1 if it holds no category."""
        codings = (self.state(factor.code).get("coding", {}) for factor in expressions([term]))
        return prod(len(coding["levels"]) for coding in codings if coding.get("levels") is not None)

    def splines(self, key: Expression | str) -> list[Spline]:
        """The bases in an expression that has been evaluated."""
        parts = self._memory[key if isinstance(key, str) else key.code].values()
        return [Spline(part["function"], np.array(part["knots"]), part["degree"]) for part in parts if "knots" in part]

    @property
    def learnt(self) -> list[str]:
        """The expressions that learnt from whole columns, levels aside, so that no part of the rows can stand in."""
        return [code for code, state in self._memory.items() if has_learnt(state)]

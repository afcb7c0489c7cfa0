"""Reads the `cens(...)` marker and the columns that it names."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.arrays import namespace
from censjax.errors import DataError, FormulaError, OptionError
from censjax.inputs.faults import ever, faulty, possibly
from censjax.inputs.formula.design import Memory
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.sides import ARGUMENT, Flag, RawVariable, Reading
from censjax.inputs.laboratory import read_entry
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Column, Table, is_missing, without_sas_zeros
from censjax.inputs.text import is_placeholder, parse_numbers, stripped_text

__all__ = ["Marker", "Reading"]

_ARGUMENTS = ("x", "lower", "upper", "flag", "mixed")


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

    @cached_property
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
        memory = {} if memory is None else memory
        state = memory.setdefault(Expression(self.call).code, {})
        layout = state.setdefault("marker", {"layout": {}})["layout"]
        values, written, blank = self._values(table, scope, memory)
        limits = {end: self._numbers(name, table, scope, memory) for end, name in ARGUMENT.items()}
        limits = {end: limit for end, limit in limits.items() if limit is not None}
        for end in ARGUMENT.keys() - limits.keys():
            if faulty(bare := (written == end) & (values != values)):
                name, example = self.variable.code, table.stored(self.variable.label).iloc[bare.argmax()]
                raise DataError(
                    f"Column {name!r} holds {example!r} with no limit. State one: cens({name}, {ARGUMENT[end]}=...)."
                )
        flag = self._flag(table, scope, memory, layout) if "flag" in self.arguments else None
        if flag and flag.worded:
            limits |= {
                end: values
                for end in ARGUMENT.keys() - limits.keys()
                if ever(flag.marks == end, layout, f"remark {end}")
            }
        itself = set(self.variable.columns(table, scope))
        own = frozenset(
            end
            for end, limit in limits.items()
            if flag and np.ndim(limit)
            if limit is values
            or itself.intersection(self.arguments[ARGUMENT[end]].columns(table, scope))
            or _repeats_values(limit, values, flag, layout, f"own {end}")
        )
        variable, mixed = self.variable, self.is_mixed(scope)
        raw = RawVariable(variable.label, variable.code, values, written, limits, own, flag, mixed, blank, layout)
        return raw.read(mask, fitting, keep_missing)

    def _argument(self, argument: str, table: Table) -> Expression:
        """A column may also be named in quotes, as in lower="limit"."""
        tree = self.arguments[argument].tree
        if isinstance(tree, ast.Constant) and isinstance(tree.value, str):
            table.require(tree.value)
            return Expression(ast.Name(tree.value))
        return self.arguments[argument]

    def _numbers(self, argument: str, table: Table, scope: Scope, memory: Memory | None = None) -> Any:
        """An argument as a scalar or a column, or None if it was not given. A row that lacks an input is NaN."""
        if argument not in self.arguments:
            return None
        expression = self._argument(argument, table)
        if expression.column in table:
            return table.numbers(expression.label)
        tested = expression.tested_for_blanks
        labelled = expression.labelled | (tested if argument == "flag" else set())
        columns = {name: table.values(name, labels=name in labelled) for name in expression.columns(table, scope)}
        # An argument is evaluated on all the rows, and the same code in a term only on the kept ones.
        state = None if memory is None else memory.setdefault(f"{argument}={expression.code}", {})
        result = expression.evaluate(columns, scope, state)
        try:
            result = result.to_numpy(float, na_value=np.nan) if isinstance(result, pd.Series) else result
            result = (xp := namespace(result)).asarray(result, dtype=float)
        except (TypeError, ValueError) as error:
            raise FormulaError(f"In cens(), {expression.code} must give numbers: {error}") from error
        if result.shape not in ((), (table.rows,)) or (result.ndim == 0 and np.isnan(result)):
            raise FormulaError(f"In cens(), {expression.code} must be a number or a column.")
        absent = reduce(or_, (is_missing(column) for name, column in columns.items() if name not in tested), np.False_)
        if argument == "x" and not tested and faulty(undefined := xp.isnan(result) & ~absent):
            raise DataError(
                f"{expression.code} is undefined in {undefined.sum():,} rows. Put the transform outside cens()."
            )
        # A comparison such as `code == 1` would turn a missing value into False.
        return xp.where(absent, np.nan, result)

    def _column(self, argument: str, table: Table, scope: Scope, memory: Memory | None) -> np.ndarray:
        numbers = self._numbers(argument, table, scope, memory)
        return namespace(numbers).broadcast_to(numbers, (table.rows,))

    def _values(self, table: Table, scope: Scope, memory: Memory) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The variable's values, the side that text such as "<0.05" states, and which cells are empty."""
        name, side = self.variable.column, np.zeros(table.rows, dtype=np.int8)
        if name and table.stored(name).dtype.kind == "O":
            values, side = table.parsed(name, _read_results)
        else:
            values = self._column("x", table, scope, memory)
        xp = namespace(values)
        # log(0) inside the marker is a fine way to be below a limit, but inf in the data is a fault.
        if name and faulty(xp.isinf(values)):
            raise DataError(f"{name!r} is infinite in {np.isinf(values).sum():,} rows.")
        blank = xp.isnan(values) & (side == 0)
        return values, side, blank & ~table.coded(name) if name and possibly(blank) else blank

    def _flag(self, table: Table, scope: Scope, memory: Memory, layout: dict[Any, bool]) -> Flag:
        expression = self._argument("flag", table)
        names, worded = expression.columns(table, scope), False
        texts = [name for name in names if table.stored(name).dtype.kind == "O"]
        if expression.column in texts:
            marks, worded = table.parsed(expression.label, _read_remarks)
        else:
            marks = self._column("flag", table, scope, memory)
        xp = namespace(marks)
        if faulty(invalid := (marks != 0) & (xp.abs(marks) != 1) & ~xp.isnan(marks)):
            raise DataError(
                f"The flag {expression.label!r} must be 0, 1, True or False, or -1 for below and 1 for above, but "
                f"holds {marks[invalid][0]:g}. For other codes write a test, such as flag=(code == 2)."
            )
        if possibly(blank := xp.isnan(marks)) or expression.tested_for_blanks:
            coded = reduce(or_, map(table.coded, names), np.zeros(table.rows, dtype=bool))
            # A remark is left blank for a measured value. Among many zeros, a blank is a missing flag.
            remark = worded or bool(set(texts) & expression.labelled)
            if xp is np:
                layout.setdefault("remark", bool(remark or (blank & ~coded).sum() >= (marks == 0).sum()))
            marks = xp.where(blank & ~coded & layout.get("remark", remark), 0, marks)
            # A test for blanks is not meant for missing codes, if there are true blanks for it to find.
            for name in expression.tested_for_blanks.intersection(names):
                has_blanks = (is_missing(table.values(name, labels=True)) & ~table.coded(name)).any()
                marks = xp.where(table.coded(name) & has_blanks, np.nan, marks)
        layout["signed"] = layout.get("signed", False) or worded or ever(marks == -1, layout, "signed")
        return Flag(expression.code, marks, layout["signed"], worded)

    def other_columns(self, table: Table, scope: Scope) -> dict[str, Column]:
        """The columns that the transform around the marker uses, as `size` in `log(cens(x, ...) / size)`."""
        if self.factor.tree is self.call:
            return {}
        outside = self.factor.replacing(self.call, ast.Constant(0))
        return {name: table.values(name, labels=name in outside.labelled) for name in outside.columns(table, scope)}


def _repeats_values(limit: np.ndarray, values: np.ndarray, flag: Flag, layout: dict[Any, bool], key: str) -> bool:
    if key not in layout:
        layout[key] = np.array_equal(limit, values, equal_nan=True) and not flag.marks.all()
    return layout[key]


def _read_results(series: pd.Series, name: str) -> tuple[np.ndarray, np.ndarray]:
    places, texts = pd.factorize(stripped_text(series))
    values, sides = np.append(parse_numbers(texts), np.nan), np.zeros(len(texts) + 1, dtype=np.int8)
    words = np.flatnonzero(np.isnan(values[:-1]))
    for place, text in zip(words, texts[words], strict=True):
        entry = read_entry(text)
        if entry is None or (np.isnan(entry.number) and not entry.side):
            advice = "Write a result beyond a limit as '<0.05', '>5' or 'ND', with a decimal point and no unit"
            if is_placeholder(text):
                advice = "If it marks a non-detect, write 'ND'. If nothing was measured, list it in missing_codes"
            raise DataError(f"Column {name!r} holds {text!r}, which is neither a number nor a limit. {advice}.")
        values[place], sides[place] = entry
    return without_sas_zeros(values)[places], sides[places]


def _read_remarks(series: pd.Series, name: str) -> tuple[np.ndarray, bool]:
    """A flag that is stored as text, and whether it is in words or signs and not in digits."""
    flag = Expression(ast.Name(name))
    places, texts = pd.factorize(stripped_text(series).str.lower().replace({"true": "1", "false": "0"}))
    marks = np.append(parse_numbers(texts), np.nan)
    words = np.flatnonzero(np.isnan(marks[:-1]))
    for place in words:
        if (entry := read_entry(texts[place])) is None:
            example = stripped_text(series).iloc[np.argmax(places == place)]
            raise DataError(
                f"The flag {flag.label!r} holds {example!r}, which says neither '<' nor '>'. Name the remarks that "
                f"mean censored, as in flag={flag.code}.isin(['<', 'ND'])."
            )
        marks[place] = entry.side
    if len(words) not in (0, len(texts)):
        raise DataError(f"The flag {flag.label!r} holds both numbers and text, such as {texts[words[0]]!r}.")
    return without_sas_zeros(marks)[places], len(words) > 0

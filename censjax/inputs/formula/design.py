"""Evaluates a formula's terms as named numeric columns."""

import ast
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import C

from censjax.core.arrays import namespace
from censjax.errors import DataError, FormulaError
from censjax.inputs.faults import faulty
from censjax.inputs.formula.evaluation import State
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.functions import BUILT_IN, Category, function_named
from censjax.inputs.formula.names import free_names
from censjax.inputs.formula.syntax import INTERCEPT, Terms, expression_of, expressions
from censjax.inputs.limits import check_level_count, check_size
from censjax.inputs.table import Column, Table
from censjax.inputs.text import label_of

NamedColumns = dict[str, np.ndarray]
"""Coefficient names, in order, with their float64 columns (n,)."""

Memory = dict[Any, Any]
"""What each expression has learnt from the data, such as levels, means and knots. New data reuse it."""


def read_variables(terms: Iterable[Term], table: Table, scope: Scope, text: Collection[str] = ()) -> dict[str, Column]:
    """The raw columns that some terms use. Those in `text` are labels, even if they look like numbers."""
    factors = expressions(terms)
    labelled = {name for factor in factors if not factor.column for name in factor.labelled}
    names = dict.fromkeys(name for factor in factors for name in _columns(factor, table, scope))
    for name in labelled.intersection(factor.column for factor in factors).difference(text):
        if isinstance(table.values(name, labels=True), pd.Categorical) and isinstance(table.values(name), np.ndarray):
            raise FormulaError(f"The text {name!r} is used both as a number and as a label. Store it as one of them.")
    return {name: table.values(name, labels=name in labelled or name in text) for name in names}


def needed(terms: Iterable[Term], variables: Mapping[str, Column]) -> dict[str, Column]:
    """The variables without which a row is of no use: all but those whose blanks the terms deal with themselves."""
    factors = expressions(terms)
    tested = [set() if factor.column else factor.tested_for_blanks for factor in factors]
    used = ({node.id for node in free_names(factor.tree)} - own for factor, own in zip(factors, tested, strict=True))
    spared = set().union(*tested).difference(*used)
    return {name: column for name, column in variables.items() if name not in spared}


def _columns(factor: Expression, table: Table, scope: Scope) -> list[str]:
    if factor.column:
        table.require(factor.column)
    for marker in ("cens", "interval"):
        if factor.calls(marker):
            raise FormulaError(f"{marker}() cannot be used here: {factor.code}.")
    return factor.columns(table, scope)


def evaluate_terms(
    terms: Terms, variables: Mapping[str, Column], rows: int, scope: Scope, memory: Memory | None = None
) -> dict[Term, NamedColumns]:
    """Each term's columns. The `needed` variables must have no missing values. An empty `memory` is filled."""
    memory = {} if memory is None else memory
    factors = {factor: expression_of(factor) for term in terms for factor in term.factors}
    evaluated = {factor: expression for factor, expression in factors.items() if expression is not None}
    widths, values = {factor: _stated_width(expression, scope) for factor, expression in evaluated.items()}, {}
    # A wide basis is slow to make, so it comes last, and only if the width that it states is within the limits.
    for factor in sorted(evaluated, key=widths.__getitem__):
        if widths[factor] > 1:
            _check_width(terms, widths, rows)
        state = memory.setdefault(evaluated[factor].code, {})
        values[factor] = _evaluate_factor(evaluated[factor], variables, rows, scope, state)
        widths[factor] = _width(values[factor])
    _check_width(terms, widths, rows)

    # formulaic would copy plain columns several times, which costs a tenth of a large fit.
    plain = {
        term: {factor.expr: column}
        for term in terms
        for factor in term.factors
        if len(term.factors) == 1 and type(column := values.get(factor)) is np.ndarray and column.ndim == 1
    }
    # A plain column alone in a term still decides how its interactions with a category are coded.
    interacting = {factor for term in terms if len(term.factors) > 1 for factor in term.factors}
    others = [term for term in terms if term not in plain or term.factors[0] in interacting]
    coded = (
        {INTERCEPT: {"Intercept": np.ones(rows)}} if others in ([], [INTERCEPT]) else code_terms(others, values, rows)
    )
    designs = {term: plain[term] if term in plain else coded[term] for term in terms}
    for name, count in Counter(name for design in designs.values() for name in design).items():
        if count > 1:
            raise FormulaError(f"Two coefficients would be named {name!r}. Write the column as I(`{name}`).")
    for name, column in join(designs.values()).items():
        require_finite(column, name)
    return designs


def join(designs: Iterable[NamedColumns]) -> NamedColumns:
    return {name: column for design in designs for name, column in design.items()}


def evaluate_outcome(
    term: Term, variables: Mapping[str, Column], rows: int, scope: Scope, memory: Memory | None = None
) -> tuple[str, np.ndarray]:
    """The outcome's name and values."""
    (factor,) = expressions([term]) or [Expression.parse("1")]
    state = None if memory is None else memory.setdefault(factor.code, {})
    values = variables[factor.column] if factor.column else factor.evaluate(variables, scope, state)
    if np.shape(values) != (rows,) or not pd.api.types.is_numeric_dtype(values):
        raise DataError(f"The outcome {factor.label!r} must be one column of numbers.")
    return factor.label, require_finite(np.asarray(values, dtype=float), factor.label)


def require_finite(column: np.ndarray, name: str) -> np.ndarray:
    finite = namespace(column).isfinite(column)
    if faulty(~finite):
        raise DataError(
            f"{name!r} is infinite or undefined in {(~finite).sum():,} rows. A logarithm is undefined at 0 and "
            "below. If those rows lie below a limit, mark it with cens(), since dropping them can bias the fit. If "
            "they are mistakes, correct them or set them to NaN."
        )
    return column


def require_moderate(columns: Mapping[str, np.ndarray]) -> None:
    """Refuse values that are not finite, or so large or small that a variance would leave the range of a float."""
    for name, column in columns.items():
        with np.errstate(all="ignore"):
            size = column[0] ** 2 if column.strides == (0,) else np.einsum("i,i", column, column)
        if not 1e-150 < size < 1e150 and require_finite(column, name).any():
            raise DataError(f"{name!r} holds values of size {np.abs(column).max():.0e}. Rescale it, or correct them.")


def _evaluate_factor(factor: Expression, variables: Mapping[str, Column], rows: int, scope: Scope, state: State) -> Any:
    """A float column, several of them, a `Category` or a categorical series, with the levels of the first rows."""
    value = variables[factor.column] if factor.column else factor.evaluate(variables, scope, state)
    if isinstance(value, dict) or (not isinstance(value, Category) and np.ndim(value) == 2):
        return value
    data = value.data if isinstance(value, Category) else value
    if np.shape(data) != (rows,):
        raise FormulaError(f"{factor.label} must give one value for each row.")
    if not isinstance(data, np.ndarray) or data.dtype == object:
        data = pd.Series(data, copy=False).infer_objects()
    if isinstance(value, Category):
        subject = next((Expression(call.args[0]) for call in factor.calls("C") if call.args), factor)
        return replace(value, data=_with_levels(data, value.levels, subject.label, state), levels=None)
    known = state.get("coding")
    if data.dtype.kind in "fiub" and not (known and known["levels"] is not None):
        state["coding"] = {"levels": None}
        return np.asarray(data, dtype=float)
    if data.dtype.kind in "mMc" or (known and known["levels"] is None):
        raise DataError(f"{factor.label!r} must hold numbers, but holds values such as {pd.Series(data).iloc[0]!r}.")
    return _with_levels(data, None, factor.label, state)


def _with_levels(data: Any, stated: Any, name: str, state: State) -> pd.Series:
    found = pd.Categorical(data).remove_unused_categories()
    if (found.codes < 0).any():
        raise DataError(f"{name!r} has no category in {(found.codes < 0).sum():,} rows.")
    # Whole numbers are labelled alike whatever type they were stored in.
    if found.categories.dtype.kind == "f" and (found.categories % 1 == 0).all():
        found = found.rename_categories([int(level) for level in found.categories])
    if "coding" not in state:
        levels = found.categories if stated is None else pd.Index(list(stated))
        check_level_count(len(levels), name)
        state["coding"] = {"levels": levels}
    levels = state["coding"]["levels"]
    places = {label_of(level): place for place, level in enumerate(levels)}
    exact = {level: place for place, level in enumerate(levels)}
    matches = [exact.get(level, places.get(label_of(level), -1)) for level in found.categories]
    if -1 in matches:
        level = found.categories.tolist()[matches.index(-1)]
        raise DataError(f"The data hold a category that the model does not have: {level!r} in {name}.")
    codes = np.array(matches, dtype=np.int32)[found.codes]
    return pd.Series(pd.Categorical.from_codes(codes, levels))


def _check_width(terms: Terms, widths: Mapping[Factor, int], rows: int) -> None:
    columns = {term: math.prod(widths.get(factor, 1) for factor in term.factors) for term in terms}
    check_size(rows, sum(columns.values()), str(max(columns, key=columns.__getitem__, default="")))


def _stated_width(factor: Expression, scope: Scope) -> int:
    call = factor.tree
    if isinstance(call, ast.Call) and (name := getattr(call.func, "id", "")) in ("bs", "cr", "cs", "cc"):
        for df in [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "df")]:
            if (
                isinstance(df, ast.Constant)
                and isinstance(df.value, int)
                and function_named(name, scope) is BUILT_IN[name]
            ):
                return df.value
    return 1


def _width(value: Any) -> int:
    value = value.data if isinstance(value, Category) else value
    if isinstance(value, pd.Series):
        return len(value.cat.categories)
    return len(value) if isinstance(value, dict) else math.prod(np.shape(value)[1:])


def code_terms(terms: list[Term], values: Mapping[Factor, Any], rows: int) -> dict[Term, NamedColumns]:
    """Let formulaic choose the contrasts and multiply the factors, which it only has to look up."""
    context = {
        factor.expr: C(v.data, v.contrasts, spans_intercept=v.spans_intercept) if isinstance(v, Category) else v
        for factor, v in values.items()
    }
    lookups = [Term(Factor(f.expr, eval_method="lookup") if f in values else f for f in t.factors) for t in terms]
    spec = ModelSpec(formula=SimpleFormula(lookups, _ordering="none"), na_action="ignore", output="pandas")
    try:
        with np.errstate(all="ignore"):
            matrix: Any = spec.get_model_matrix(pd.DataFrame(index=pd.RangeIndex(rows)), context=context)
        return {
            part.term: {name: matrix[name].to_numpy(dtype=float) for name in part.columns}
            for part in matrix.model_spec.structure
        }
    except (FormulaicError, TypeError, ValueError) as error:
        raise FormulaError(f"Cannot evaluate the formula: {error}") from error

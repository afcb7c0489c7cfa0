"""Evaluates a formula's terms as named numeric columns."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Term

from censjax.errors import CensjaxError, DataError, FormulaError
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.syntax import INTERCEPT, Terms, expressions
from censjax.inputs.limits import check_level_count, check_size
from censjax.inputs.table import Column, Table

Design = dict[str, np.ndarray]
"""Coefficient names, in order, with their float64 columns (n,)."""

Memory = dict[Any, Any]
"""What evaluating terms has learnt from the data, such as levels, means and knots. New data reuse it."""


def read_variables(terms: Iterable[Term], table: Table, scope: Scope) -> dict[str, Column]:
    """The raw columns that some terms use."""
    factors = expressions(terms)
    categorical = {Expression(c.args[0]).column for factor in factors for c in factor.calls("C") if c.args}
    names = dict.fromkeys(name for factor in factors for name in _columns(factor, table, scope))
    return {name: table.values(name, labels=name in categorical) for name in names}


def _columns(factor: Expression, table: Table, scope: Scope) -> list[str]:
    if factor.column:
        table.require(factor.column)
    for marker in ("cens", "interval"):
        if factor.calls(marker):
            raise FormulaError(f"{marker}() cannot be used here: {factor.code}.")
    return factor.columns(table, scope)


def evaluate_terms(
    terms: Terms, variables: Mapping[str, Column], rows: int, scope: Scope, memory: Memory | None = None
) -> dict[Term, Design]:
    """Each term's columns. The variables must have no missing values. An empty `memory` is filled."""
    _check_size(terms, variables, rows)
    if not memory and all(term == INTERCEPT or _plain_column(term, variables) for term in terms):
        # formulaic would copy these columns several times, which costs a tenth of a large fit.
        designs = {
            term: {"Intercept": np.ones(rows)} if term == INTERCEPT else {name: variables[name]}
            for term in terms
            for name in [term.factors[0].expr]
        }
    else:
        designs = _materialise(terms, variables, rows, scope, {} if memory is None else memory)
    for name, column in join(designs.values()).items():
        require_finite(column, name)
    return designs


def join(designs: Iterable[Design]) -> Design:
    return {name: column for design in designs for name, column in design.items()}


def evaluate_outcome(
    term: Term, variables: Mapping[str, Column], rows: int, scope: Scope, memory: Memory | None = None
) -> tuple[str, np.ndarray]:
    """The outcome's name and values."""
    (factor,) = expressions([term]) or [Expression.parse("1")]
    values = variables[factor.column] if factor.column else factor.evaluate(variables, scope, memory)
    if np.shape(values) != (rows,) or not pd.api.types.is_numeric_dtype(values):
        raise DataError(f"The outcome {factor.label!r} must be one column of numbers.")
    return factor.label, require_finite(np.asarray(values, dtype=float), factor.label)


def require_finite(column: np.ndarray, name: str) -> np.ndarray:
    finite = np.isfinite(column)
    if not finite.all():
        raise DataError(
            f"{name!r} is infinite or undefined in {(~finite).sum():,} rows. Correct those rows or set them "
            "to NaN. (A logarithm is undefined at 0 and below.)"
        )
    return column


def _check_size(terms: Terms, variables: Mapping[str, Column], rows: int) -> None:
    """Count the columns that categories and their interactions would make, before they are made."""

    def width(factor: Expression) -> int:
        arguments = [argument for call in factor.calls("C") for argument in call.args]
        name = Expression(arguments[0]).column if arguments else factor.column
        if name is None or name not in variables or (factor.column and not isinstance(variables[name], pd.Categorical)):
            return 1
        check_level_count(levels := len(pd.unique(variables[name])), name)
        return levels

    widths = {str(term): math.prod(map(width, expressions([term]))) for term in terms}
    check_size(rows, sum(widths.values()), max(widths, key=widths.__getitem__, default=""))


def _plain_column(term: Term, variables: Mapping[str, Column]) -> bool:
    return len(term.factors) == 1 and isinstance(variables.get(term.factors[0].expr), np.ndarray)


def _materialise(
    terms: Terms, variables: Mapping[str, Column], rows: int, scope: Scope, memory: Memory
) -> dict[Term, Design]:
    frame = pd.DataFrame(dict(variables), index=pd.RangeIndex(rows), copy=False)
    spec = ModelSpec(formula=SimpleFormula(terms, _ordering="none"), na_action="ignore", output="pandas")
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            # formulaic would count a new category as the base level.
            warnings.simplefilter("error", DataMismatchWarning)
            matrix: Any = memory.get("spec", spec).get_model_matrix(frame, context=scope)
    except DataMismatchWarning as error:
        raise DataError(f"The data hold a category that the model does not have. {error}") from None
    except (FormulaicError, TypeError, ValueError) as error:
        if isinstance(error.__cause__, CensjaxError):
            raise error.__cause__ from None
        raise FormulaError(f"Cannot evaluate the formula: {error}") from error
    memory.setdefault("spec", matrix.model_spec)
    return {
        part.term: {name: matrix[name].to_numpy(dtype=float) for name in part.columns}
        for part in matrix.model_spec.structure
    }

"""Reads variables one at a time, outside any model."""

from typing import NamedTuple

import numpy as np

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import FormulaError
from censjax.inputs.censored.variables import Bracket, find_marker, on_formula_scale
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.syntax import INTERCEPT, Terms, expressions, parse_right_side
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table


class Variable(NamedTuple):
    """The rows that have it, on the scale on which it is written. `side` is in the column's own units."""

    name: str
    recorded: Recorded
    side: np.ndarray
    survey: Survey
    notes: tuple[str, ...]


def listed_variables(text: str) -> Terms:
    """Those of a sum such as "cens(a, lower=1) + age"."""
    terms = tuple(term for term in parse_right_side(text, "variables") if term != INTERCEPT)
    if not terms or any(len(term.factors) > 1 for term in terms):
        raise FormulaError(
            f'Write the variables as a sum with no interactions, as in "cens(a, lower=1) + b": {text!r}.'
        )
    return terms


def read_alone(term: object, table: Table, options: SurveyOptions, scope: Scope) -> Variable:
    factor: Expression = expressions([term])[0]
    encoder, mask, marker = Encoder(scope), options.mask(table), find_marker(factor)
    if marker and (isinstance(marker, Bracket) or marker.is_mixed(scope)):
        raise FormulaError(
            f"{factor.code} is in brackets or mixed, and this needs values that are measured or beyond a limit."
        )
    columns = marker.other_columns(table, scope) if marker else encoder.read([term], table, mask)
    mask.drop_missing(columns if marker else {})
    options.drop_unusable(table, mask)
    if marker is None:
        name, values = encoder.outcome(term, mask.select_all(columns), mask.count)
        recorded, side, notes = Recorded.of(values), np.zeros(mask.count), tuple[str, ...]()
    else:
        reading = encoder.reading(marker, table, mask)
        name, recorded = marker.name, on_formula_scale(marker, reading, table, mask, encoder)[0]
        side, notes = mask.select(reading.side), reading.notes
    survey = options.read(table, mask)
    return Variable(name, recorded, side, survey, (*notes, *survey.notes))

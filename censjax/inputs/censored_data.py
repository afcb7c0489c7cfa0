"""From a formula with a `cens` marker and a frame to the columns of a censored regression."""

from dataclasses import dataclass

import numpy as np
from formulaic.parser.types import Term

from censjax.errors import FormulaError, OptionError
from censjax.inputs.design import Design, evaluate_outcome, evaluate_terms, join, read_variables
from censjax.inputs.expressions import Scope
from censjax.inputs.formula import INTERCEPT, Formula, Terms, expressions, parse_formula, parse_right_side
from censjax.inputs.markers import Marker
from censjax.inputs.monotone import transform
from censjax.inputs.rows import RowAccount, RowMask
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table


@dataclass(frozen=True)
class CensoredData:
    """The kept rows of a censored regression, on the scale of the formula.

    Attributes:
        x: (n,) with a censored row's limit in place of its value.
        side: (n,) -1 below the limit, +1 above it, 0 seen.
        pile: (n,) True for censored rows at the limit where independent censoring is recorded.
        equations: the designs of `gamma` (the outcome's controls), `theta` (the regressor's equation)
            and, in the mixed model, `eta`. Equations with the same terms share one object.
        order: the outcome equation's coefficient names, as the user sees them.
    """

    outcome: str
    regressor: str
    y: np.ndarray
    x: np.ndarray
    side: np.ndarray
    pile: np.ndarray
    equations: dict[str, Design]
    order: tuple[str, ...]
    survey: Survey
    rows: RowAccount
    notes: tuple[str, ...]


class CensoredReader:
    """Checks a model against a table. `read` may be called again after more rows are dropped from `mask`."""

    def __init__(
        self,
        formula: str,
        table: Table,
        scope: Scope,
        survey: SurveyOptions,
        proxy: str | None = None,
        censoring: str | None = None,
    ) -> None:
        self._table, self._scope, self._survey = table, scope, survey
        self._formula = parse_formula(formula)
        self._term, self._marker = _find_marker(self._formula)
        controls = tuple(term for term in self._formula.regressors if term != self._term)
        default = tuple(dict.fromkeys((INTERCEPT, *controls)))
        self._terms: dict[str, Terms] = {
            "gamma": controls,
            "theta": default if proxy is None else parse_right_side(proxy, "proxy"),
        }
        if self._marker.is_mixed(scope):
            self._terms["eta"] = default if censoring is None else parse_right_side(censoring, "censoring")
        elif censoring is not None:
            raise OptionError("censoring= describes independent censoring, so it needs cens(..., mixed=True).")
        if not all(self._terms.values()):
            raise FormulaError("Every equation needs an intercept or at least one uncensored regressor.")

        right = read_variables([term for terms in self._terms.values() for term in terms], table, scope)
        left = read_variables([self._formula.outcome], table, scope)
        self._variables = left | right
        self._others = self._marker.other_columns(table, scope)
        for name in self._marker.variable.columns(table, scope):
            if self._marker.variable.columns(table, scope) == [name] and name in self._variables | self._others:
                raise FormulaError(f"{name!r} is censored, so it cannot also appear outside cens().")
        if len(left) == 1 and (name := next(iter(left))) in right:
            raise FormulaError(f"The outcome {name!r} cannot also be a regressor.")

        self.mask = RowMask(table.rows)
        self.mask.drop_missing(self._variables | self._others)
        survey.drop_unusable(table, self.mask)
        self._reading = self._marker.read(table, scope, self.mask)

    def read(self) -> CensoredData:
        mask, scope, name = self.mask, self._scope, self._marker.name
        variables = mask.select_all(self._variables)
        outcome, y = evaluate_outcome(self._formula.outcome, variables, mask.count, scope)
        raw_side = mask.select(self._reading.side)
        values, others = mask.select(self._reading.values), mask.select_all(self._others)
        x, side = transform(self._marker, values, raw_side, others, scope)

        by_term = {terms: evaluate_terms(terms, variables, mask.count, scope) for terms in set(self._terms.values())}
        designs = {terms: join(columns.values()) for terms, columns in by_term.items()}
        outcome_terms = by_term[self._terms["gamma"]] | {self._term: {name: x}}
        survey = self._survey.read(self._table, mask)
        kinds = {"seen": 0, "censored at the lower limit": -1, "censored at the upper limit": 1}
        return CensoredData(
            outcome=outcome,
            regressor=name,
            y=y,
            x=x,
            side=side,
            pile=raw_side == self._reading.pile,
            equations={index: designs[terms] for index, terms in self._terms.items()},
            order=tuple(join(outcome_terms.get(term, {}) for term in self._formula.regressors)),
            survey=survey,
            rows=mask.account({kind: np.count_nonzero(raw_side == code) for kind, code in kinds.items()}),
            notes=self._reading.notes + survey.notes,
        )


def _find_marker(formula: Formula) -> tuple[Term, Marker]:
    if formula.endogenous:
        raise FormulaError("A censored regression does not take instruments in [x ~ z].")
    if any(map(Marker.find, expressions([formula.outcome]))):
        raise FormulaError("A censored outcome is not supported: cens() belongs around a regressor.")
    found = [(term, m) for term in formula.regressors for factor in expressions([term]) if (m := Marker.find(factor))]
    if not found:
        raise FormulaError("No regressor is marked as censored. Mark one, as in 'y ~ cens(x, lower=0) + w'.")
    for term, marker in found:
        if len(term.factors) > 1:
            raise FormulaError(f"Interactions with the censored regressor {marker.name} are not supported.")
    if len(found) > 1:
        names = ", ".join(marker.name for _, marker in found)
        raise FormulaError(f"Only one censored regressor is supported, but the formula has several: {names}.")
    return found[0]

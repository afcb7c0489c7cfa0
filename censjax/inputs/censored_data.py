"""From a formula with a `cens` marker and a frame to the columns of a censored regression."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from censjax.errors import FormulaError, OptionError
from censjax.inputs.formula.design import Design, Memory, evaluate_outcome, evaluate_terms, join, read_variables
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.formula.monotone import Transform
from censjax.inputs.formula.syntax import INTERCEPT, Formula, Terms, expressions, parse_formula, parse_right_side
from censjax.inputs.rows import Censored, RowAccount, RowMask
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import MissingCodes, Table


@dataclass(frozen=True)
class CensoredModel:
    """A model as the user wrote it. The first fields are the arguments of `mle`.

    Attributes:
        moved_limit: "lower" or "upper", with a value that replaces the marker's.
        independent: a fixed probability of independent censoring, in place of the censoring equation.
    """

    formula: str
    proxy: str | None = None
    censoring: str | None = None
    regressor_variance: str | None = None
    error_variance: str | None = None
    missing_codes: MissingCodes = None
    moved_limit: tuple[str, float] | None = None
    independent: float | None = None

    def new_table(self, data: Any) -> Table:
        """New data, read with the missing codes of those columns that they have."""
        codes, present = self.missing_codes, Table(data)
        return Table(data, {n: c for n, c in codes.items() if n in present} if isinstance(codes, Mapping) else codes)


class Limit(NamedTuple):
    """A limit on the formula's scale. `value` and `side` are numbers or (n,), and side 0 means no limit."""

    value: Any
    side: Any


@dataclass(frozen=True)
class CensoredData:
    """The kept rows of a censored regression, on the scale of the formula.

    Attributes:
        x: (n,) with a censored row's limit in place of its value.
        side: (n,) -1 below the limit, +1 above it, 0 seen.
        pile: (n,) True for censored rows at the limit where independent censoring is recorded.
        equations: the designs of `gamma` (the outcome's controls), `theta` (the regressor's equation) and, if
            the model has them, `eta`, `log_sigma_e` and `log_sigma_v`. Equations with the same terms share one object.
        order: the outcome equation's coefficient names, as the user sees them.
        index: the labels of all the table's rows, of which `kept` marks these.
    """

    model: CensoredModel
    memory: Mapping[str, Memory]
    outcome: str
    regressor: str
    y: np.ndarray
    x: np.ndarray
    side: np.ndarray
    pile: np.ndarray
    limits: tuple[Limit, ...]
    equations: dict[str, Design]
    order: tuple[str, ...]
    survey: Survey
    rows: RowAccount
    index: pd.Index
    kept: np.ndarray
    notes: tuple[str, ...]


class CensoredReader:
    """Checks a model against a table. `read` may be called again after more rows are dropped from `mask`.

    To read new data for a fitted model, pass the `memory` of the fitted data. They need no `outcome`.
    """

    def __init__(
        self,
        model: CensoredModel,
        table: Table,
        scope: Scope,
        survey: SurveyOptions,
        memory: Mapping[str, Memory] | None = None,
        outcome: bool = True,
    ) -> None:
        self._model, self.table, self._scope, self._survey = model, table, scope, survey
        self._memory, self._has_outcome = memory or {}, outcome
        self._formula = parse_formula(model.formula)
        self._term, self._marker = _find_marker(self._formula)
        if model.moved_limit:
            self._marker = self._marker.with_limit(*model.moved_limit)
        self._terms = self._equations()

        right = read_variables(self.terms, table, scope)
        left = read_variables([self._formula.outcome] if outcome else [], table, scope)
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
        self.reading = self._marker.read(table, scope, self.mask, fitting=memory is None)

    @property
    def endogenous(self) -> bool:
        return bool(self._formula.endogenous)

    @property
    def terms(self) -> Terms:
        """The uncensored terms of every equation."""
        return tuple(dict.fromkeys(term for terms in self._terms.values() for term in terms))

    def account(self) -> RowAccount:
        side = self.mask.select(self.reading.side)
        kinds = {"seen": 0, Censored("censored at the lower limit"): -1, Censored("censored at the upper limit"): 1}
        return self.mask.account({kind: np.count_nonzero(side == code) for kind, code in kinds.items()})

    def transform(self, memory: Mapping[str, Memory]) -> Transform:
        """The map from the censored column's own units to the formula's scale."""
        return Transform(self._marker, self.mask.select_all(self._others), self._scope, memory["regressor"])

    def read(self) -> CensoredData:
        mask, scope, name = self.mask, self._scope, self._marker.name
        memory: dict[str, Memory] = defaultdict(dict, {part: dict(m) for part, m in self._memory.items()})
        variables = mask.select_all(self._variables)
        outcome, y = "", np.zeros(mask.count)
        if self._has_outcome:
            outcome, y = evaluate_outcome(self._formula.outcome, variables, mask.count, scope, memory["outcome"])
        raw_side, values = mask.select(self.reading.side), mask.select(self.reading.values)
        transform = self.transform(memory)
        x, side = transform.regressor(values, raw_side)
        limits = tuple(
            Limit(*transform.limit(mask.select(at) if np.ndim(at) else np.asarray(at), end, values))
            for end, at in self.reading.limits.items()
        )

        distinct = {terms: index for index, terms in self._terms.items()}
        by_term = {
            terms: evaluate_terms(terms, variables, mask.count, scope, memory[i]) for terms, i in distinct.items()
        }
        designs = {terms: join(columns.values()) for terms, columns in by_term.items()}
        outcome_terms = by_term[self._terms["gamma"]] | {self._term: {name: x}}
        survey = self._survey.read(self.table, mask)
        return CensoredData(
            model=self._model,
            memory=dict(memory),
            outcome=outcome,
            regressor=name,
            y=y,
            x=x,
            side=side,
            pile=raw_side == self.reading.pile,
            limits=limits,
            equations={index: designs[terms] for index, terms in self._terms.items()},
            order=tuple(join(outcome_terms.get(term, {}) for term in self._formula.regressors)),
            survey=survey,
            rows=self.account(),
            index=self.table.index,
            kept=mask.keep,
            notes=self.reading.notes + survey.notes,
        )

    def _equations(self) -> dict[str, Terms]:
        model = self._model
        controls = tuple(term for term in self._formula.regressors if term != self._term)
        default = _with_intercept(controls)
        terms = {"gamma": controls, "theta": default if model.proxy is None else parse_right_side(model.proxy, "proxy")}
        if self.endogenous:
            terms["theta"] = tuple(dict.fromkeys((*controls, *self._formula.instruments)))
        if self._marker.is_mixed(self._scope) and model.independent is None:
            terms["eta"] = default if model.censoring is None else parse_right_side(model.censoring, "censoring")
        elif model.censoring is not None:
            raise OptionError("censoring= describes independent censoring, so it needs cens(..., mixed=True).")
        for index, option in (("log_sigma_e", "error_variance"), ("log_sigma_v", "regressor_variance")):
            if (text := getattr(model, option)) is not None:
                # Without an intercept the model would depend on the variable's units.
                terms[index] = _with_intercept(parse_right_side(text, option))
        if not all(terms.values()):
            raise FormulaError("Every equation needs an intercept or at least one uncensored regressor.")
        return terms


def _with_intercept(terms: Terms) -> Terms:
    return tuple(dict.fromkeys((INTERCEPT, *terms)))


def _find_marker(formula: Formula) -> tuple[Term, Marker]:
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
    if formula.endogenous and formula.endogenous != (found[0][0],):
        raise FormulaError("Only the censored regressor may have instruments in [x ~ z].")
    return found[0]

"""Reads what a formula says about the gaps in a table: its variables, its outcome and the design that joins them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from censjax.core.likelihood.families import Family, family_named
from censjax.core.likelihood.model import Powers
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError, FormulaError
from censjax.inputs.censored.curves import Curve, CurveReader
from censjax.inputs.censored.follow_up import FollowUp, check_model, check_times, entry_column
from censjax.inputs.censored.row_limits import LimitCurve
from censjax.inputs.censored.specification import ModelOptions
from censjax.inputs.censored.variables import find_marker, on_common_scale, require_variation
from censjax.inputs.formula.design import join, needed, require_finite
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.formula.syntax import Terms, expression_of, expressions, parse_formula, parse_offset
from censjax.inputs.imputation.variables import Factor, Gappy, Levels, Marked, Measured, Product, Variable
from censjax.inputs.limits import check_size
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Column, Table, is_missing, take

# A column of numbers with at most so many values is imputed as a category.
_FEW_VALUES = 10


class Study:
    """The n rows that can be completed.

    Attributes:
        columns: those of the table that have gaps, each with the numbers of its `variables`.
        design: of the outcome's equation. It spans the formula's, and may have redundant columns.
        controls: the complete columns (n,), on which the variables' means depend.
        outcome: its column, if that has gaps which can be filled.
        timing: as in `Observations`.
    """

    def __init__(self, options: ModelOptions, table: Table, scope: Scope, survey: SurveyOptions) -> None:
        self.family: Family = family_named(options.family)
        self.table, self.mask, self._encoder = table, survey.mask(table), Encoder(scope)
        formula = parse_formula(options.formula).absorbing(())
        if formula.instruments:
            raise FormulaError("impute takes no [x ~ z]. List the instruments among the regressors instead.")
        check_model(self.family, options.entry, formula)
        factors = {f: e for term in formula.regressors for f in term.factors if (e := expression_of(f)) is not None}
        uses = {factor: marker for factor, expression in factors.items() if (marker := find_marker(expression))}
        by_variable = defaultdict[str, list[Marker]](list)
        for use in uses.values():
            by_variable[use.variable.code].append(use)

        survey.drop_unusable(table, self.mask, parse_formula(options.formula).effects)
        offset = () if options.offset is None else (parse_offset(options.offset),)
        entered, shifts = entry_column(options.entry, table, self.mask), self._encoder.read(offset, table, self.mask)
        raw = {factor: self._read(Term([factor])) for factor in factors if factor not in uses}
        plain = {name for own in raw.values() for name in own}
        for name in by_variable.keys() & plain:
            raise FormulaError(f"{name!r} is censored, so it cannot also appear outside cens().")
        marked = {code: self._marked(on_common_scale(own), keep_missing=True) for code, own in by_variable.items()}
        self._read_outcome(formula.outcome, options.family, {*by_variable, *plain})
        self.survey = survey.read(table, self.mask)

        self.columns: list[tuple[Gappy, range]] = []
        self.variables: list[Variable] = []
        coded: dict[Any, list[Product]] = {}
        for code, column in marked.items():
            require_variation(column.marker.name, column.scaled[0])
            j = self._added(column)
            coded |= {f: self._curves(use, column, j) for f, use in uses.items() if use.variable.code == code}
        coded |= self._plain(raw, factors)
        limits = [Product(column) for own in marked.values() for column in self._limit_controls(own)]
        self.design = [Product(), *self._multiplied(formula.regressors, coded), *limits]

        entry, offsets = next(map(self.mask.select, entered.values()), None), self._complete(offset, shifts)
        self.offset = sum(offsets, np.zeros(self.mask.count))
        self.controls = [own.base for own in chain(self.design, *coded.values()) if not own.factors]
        self.controls += offsets + ([] if entry is None else [entry])
        self.timing = self._timing(entry) if self.family.is_time else {}

    def _multiplied(self, terms: Terms, coded: dict[Any, list[Product]]) -> list[Product]:
        parts = {term: [coded[factor] for factor in term.factors if factor in coded] for term in terms}
        widths = {term: prod(map(len, own)) for term, own in parts.items()}
        check_size(self.mask.count, sum(widths.values()), str(max(widths, key=widths.__getitem__, default="")))
        return [reduce(Product.times, chosen, Product()) for own in parts.values() for chosen in product(*own)]

    def _read(self, term: Term) -> dict[str, Column]:
        """The raw columns of a factor. Only one that has a single column can have it imputed."""
        columns = self._encoder.read([term], self.table, None)
        if len(columns) > 1:
            self.mask.drop_missing(needed([term], columns))
        return columns

    def _marked(self, marker: Marker, keep_missing: bool) -> Marked:
        self.mask.drop_missing(marker.other_columns(self.table, self._encoder.scope))
        reading = self._encoder.reading(marker, self.table, self.mask, keep_missing=keep_missing)
        return Marked(marker, reading, self.table, self.mask, self._encoder)

    def _read_outcome(self, term: Term, family: str, regressors: set[str]) -> None:
        """This comes after the regressors, so that no more rows are dropped once it has been encoded."""
        self.outcome: Marked | Measured | None = None
        (expression,), mask, is_time = expressions([term]), self.mask, self.family.is_time
        if marker := find_marker(expression):
            if not self.family.censorable:
                raise FormulaError(f'A censored outcome has no meaning with family="{family}".')
            column = self._marked(marker, keep_missing=not is_time)
            self.outcome_name, self.y, self.outcome = marker.name, column.scaled[0], None if is_time else column
        else:
            columns = self._encoder.read([term], self.table, mask if is_time else None)
            known = ~np.any([np.zeros(mask.count, bool), *map(is_missing, mask.select_all(columns).values())], axis=0)
            values, shown = np.zeros(mask.count), {n: take(c, known) for n, c in mask.select_all(columns).items()}
            self.outcome_name, values[known] = self._encoder.outcome(term, shown, int(known.sum()))
            self.y = Recorded.of(values, radius=np.where(known, 0.0, np.inf))
            if expression.column and not known.all():
                self.outcome = Measured(expression.column, columns[expression.column], mask)
        if (name := marker.variable.code if marker else expression.code) in regressors:
            raise FormulaError(f"The outcome {name!r} cannot also be a regressor.")
        require_variation(self.outcome_name, self.y)
        if (wrong := ~self.family.supports(self.y.value) & ~self.y.hidden).any():
            raise DataError(
                f'family="{family}" needs {self.outcome_name!r} to be {self.family.support}, but it holds '
                f"{self.y.value[wrong][0]:g}."
            )

    def _added(self, column: Gappy) -> int:
        """The number of its first variable."""
        first = len(self.variables)
        self.variables += column.variables
        self.columns.append((column, range(first, len(self.variables))))
        return first

    def _curves(self, use: Marker, column: Marked, j: int) -> list[Product]:
        recorded, reader = column.scaled[0], CurveReader(self._encoder)
        centre, spread = recorded.standard(self.survey.weights)

        def evaluated(curve: Curve, values: np.ndarray) -> np.ndarray:
            features = Powers(tuple(curve)[1:])([(values - centre) / spread], {"knots": reader.knots})
            return np.array([*curve.values()]) @ [values**0, *features]

        curves = reader.read(use, column.marker, 0, recorded, centre, spread).values()
        return [Product(1.0, (Factor(j, partial(evaluated, curve)),)) for curve in curves]

    def _plain(self, raw: dict[Any, dict[str, Column]], factors: dict[Any, Expression]) -> dict[Any, list[Product]]:
        """The columns of each factor that has no marker."""
        coded, users = {}, defaultdict[str, list](list)
        for factor, columns in raw.items():
            gaps = [n for n, c in needed([Term([factor])], columns).items() if is_missing(self.mask.select(c)).any()]
            if gaps:
                users[gaps[0]].append(factor)
            else:
                coded[factor] = list(map(Product, self._complete((Term([factor]),), columns)))
        for name, own in users.items():
            values = raw[own[0]][name]
            if (distinct := pd.Series(self.mask.select(values)).nunique()) < 2:
                raise DataError(
                    f"{name!r} has {'only one value' if distinct else 'no value'}, so its gaps cannot be filled."
                )
            labelled = any(name in factors[f].labelled for f in own) or isinstance(values, pd.Categorical)
            if labelled or distinct <= _FEW_VALUES:
                levels = Levels(name, values, self.table.series(name), self.mask)
                coded |= dict.fromkeys(own, levels.dummies(self._added(levels)))
            else:
                j, seen = self._added(Measured(name, values, self.mask)), values[self.mask.keep & ~np.isnan(values)]
                coded |= {f: list(self._functions(Term([f]), name, require_finite(seen, name), j)) for f in own}
        return coded

    def _functions(self, term: Term, name: str, seen: np.ndarray, j: int) -> Iterator[Product]:
        """The `seen` values fix any knots and levels."""

        def evaluated(label: str, values: np.ndarray) -> np.ndarray:
            return self._encoder.design((term,), {name: values.clip(seen.min(), seen.max())}, len(values))[term][label]

        for label in self._encoder.design((term,), {name: seen}, len(seen))[term]:
            yield Product(1.0, (Factor(j, partial(evaluated, label)),))

    def _complete(self, terms: Terms, columns: dict[str, Column]) -> list[np.ndarray]:
        designs = self._encoder.design(terms, self.mask.select_all(columns), self.mask.count) if terms else {}
        return list(join(designs.values()).values())

    def _limit_controls(self, column: Marked) -> Iterator[np.ndarray]:
        """A limit that differs by row may predict the outcome, and the variable itself."""
        (recorded, limits), everyone = column.scaled, np.ones(self.mask.count, bool)
        for limit in (limit for limit in limits if not np.isnan(limit.value).any()):
            if curve := LimitCurve.of(limit, everyone, recorded.standard(self.survey.weights)[1]):
                yield from curve.design(limit, "", self.mask.count).values()

    def _timing(self, entry: np.ndarray | None) -> dict[str, np.ndarray]:
        check_times(self.family, self.outcome_name, self.y, entry)
        follow_up = FollowUp.of(self.family, self.y, entry, self.survey.weights, np.ones(self.mask.count, bool))
        self.family = follow_up.family
        return follow_up.columns(self.y, entry)

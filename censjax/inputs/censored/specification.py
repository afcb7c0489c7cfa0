"""A censored regression's formula and options, frozen at the fit. It encodes any table."""

import ast
import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from formulaic.parser.types import Factor, Term

from censjax.core.arrays import Array, is_traced, namespace
from censjax.core.likelihood.families import family_named
from censjax.core.likelihood.model import Powers
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError, FormulaError, IdentificationError, OptionError, check_choice
from censjax.inputs.binary import binary_outcome_notes
from censjax.inputs.censored.curves import Curve, CurveReader, multiply
from censjax.inputs.censored.follow_up import FollowUp, check_model, check_times, entry_column
from censjax.inputs.censored.observations import Limit, Observations, RawRows, complete_rows, fates
from censjax.inputs.censored.row_limits import LimitCurve, usual_limits, with_common_limits, with_usual_limits
from censjax.inputs.censored.variables import (
    Bracket,
    Exact,
    find_marker,
    on_common_scale,
    on_formula_scale,
    require_variation,
)
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import NamedColumns, join, require_moderate
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.markers import Marker, Reading
from censjax.inputs.formula.names import free_names
from censjax.inputs.formula.syntax import (
    INTERCEPT,
    Effect,
    Formula,
    Terms,
    expression_of,
    expressions,
    parse_formula,
    parse_offset,
    parse_right_side,
)
from censjax.inputs.limits import check_size
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Column, MissingCodes, Table

_RIGHT_SIDES = {
    "theta": "proxy",
    "eta": "censoring",
    "log_sigma_e": "error_variance",
    "log_sigma_v": "regressor_variance",
}
# No name can hold this, so it marks off a censored factor's place in the name of a product.
_FENCE = "\0"


@dataclass(frozen=True)
class ModelOptions:
    """A model as the user wrote it. The first fields are the arguments of `mle`.

    Attributes:
        moved_limit: a variable's number, "lower" or "upper", and a value that replaces its marker's.
        independent: a variable's number, and a fixed probability of its independent censoring.
        as_recorded: take limits and the middles of brackets for true values.
        hold_limits: control for the regressors' limits if they differ by row, as complete cases need.
        absorbed: the effects that the designs leave out. Any others in the formula get dummies.
    """

    formula: str
    family: str = "gaussian"
    missing: str = "drop"
    proxy: str | None = None
    censoring: str | None = None
    regressor_variance: str | None = None
    error_variance: str | None = None
    missing_codes: MissingCodes = None
    moved_limit: tuple[int, str, float] | None = None
    independent: tuple[int, float] | None = None
    as_recorded: bool = False
    hold_limits: bool = False
    offset: str | None = None
    absorbed: tuple[Effect, ...] = ()
    entry: str | None = None


class Selection(NamedTuple):
    """A table's raw columns and marked variables over all its rows, with the mask of those that can be used."""

    table: Table
    mask: RowMask
    survey: SurveyOptions
    columns: dict[str, Column]
    readings: dict[int, Reading]
    has_outcome: bool


class Shapes(NamedTuple):
    """The functions of the regressors that enter the outcome's equation, as the fitted rows fixed them.

    Attributes:
        centre, spread: (K + 1,) of the recorded regressors, and of the outcome if it is hidden.
        matrix: (S, F) each shape as a combination of the features.
        names: for each shape, the coefficient's name by the column that multiplies it.
        order: the outcome equation's coefficient names, as the user sees them.
        stated: see `CurveReader`.
    """

    centre: np.ndarray
    spread: np.ndarray
    curves: dict[Factor, dict[str, Curve]]
    knots: np.ndarray
    stated: set[str]
    basis: Powers | None = None
    matrix: np.ndarray = np.zeros((0, 1))
    names: tuple[dict[str, str], ...] = ()
    order: tuple[str, ...] = ()

    def columns(self, x: Sequence[Array], equations: Mapping[str, NamedColumns]) -> NamedColumns:
        """Those of the shapes' coefficients, at these values (n,) of the regressors."""
        if not len(x):
            return {}
        standard = [(own - self.centre[j]) / self.spread[j] for j, own in enumerate(x)]
        features = [standard[0] ** 0, *standard, *(self.basis(standard, {"knots": self.knots}) if self.basis else ())]
        values = self.matrix @ namespace(features).array(features)
        return {
            name: values[t] * equations[f"beta_{t}"][by]
            for t, names in enumerate(self.names)
            for by, name in names.items()
        }


class Specification:
    """The first table that it encodes fixes the levels, knots and scales. Every later one reuses them.

    Attributes:
        markers: by number, each regressor's on the scale of its law, and the outcome's if it has one.
        count: K, the number of regressors that have a law. It is also the outcome's number.
        offset: its term. In a linear model there is none, since it has been taken from the outcome.
    """

    def __init__(self, options: ModelOptions, scope: Scope) -> None:
        check_choice("missing", options.missing, ("drop", "keep"))
        self.options, self.family, self.encoder = options, family_named(options.family), Encoder(scope)
        linear, written = self.family.has_units, parse_formula(options.formula)
        self.formula = formula = written.less(options.offset if linear else None).absorbing(options.absorbed)
        self.offset = () if linear or options.offset is None else (parse_offset(options.offset),)
        self._uses = _uses(formula, scope)
        by_variable = defaultdict(list)
        for marker in self._uses.values():
            by_variable[marker.variable.code].append(marker)
        self._number = {factor: list(by_variable).index(use.variable.code) for factor, use in self._uses.items()}
        self.markers, self.count = dict(enumerate(map(on_common_scale, by_variable.values()))), len(by_variable)
        for outcome in filter(None, map(find_marker, expressions([formula.outcome]))):
            if outcome.variable.code in by_variable:
                raise FormulaError(f"The outcome {outcome.variable.label!r} cannot also be a regressor.")
            self.markers[self.count] = outcome
        self.endogenous = tuple(
            sorted({self._number[f] for t in formula.endogenous for f in t.factors if f in self._uses})
        )
        fixed = options.independent[0] if options.independent else None
        self.mixed = tuple(
            j for j, m in self.markers.items() if m.is_mixed(scope) and j != fixed and not options.as_recorded
        )
        texts = {equation: getattr(options, option) for equation, option in _RIGHT_SIDES.items()}
        self._sides = {
            name: parse_right_side(text, _RIGHT_SIDES[name]) for name, text in texts.items() if text is not None
        }
        self._check_model()
        self.follow_up: FollowUp | None = None
        self._shapes: Shapes | None = None
        self._usual_limits: dict[int, dict[int, float]] = {}
        self._limit_curves: dict[tuple[int, int], LimitCurve | None] = {}

    def restarted(self) -> "Specification":
        return Specification(self.options, self.encoder.scope)

    def using(self, encoder: Encoder) -> "Specification":
        """The same, once it has learnt, with an encoder for another kind of column."""
        twin = copy.copy(self)
        twin.encoder = encoder
        return twin

    @property
    def shapes(self) -> Shapes:
        assert self._shapes is not None
        return self._shapes

    @property
    def regressors(self) -> tuple[str, ...]:
        return tuple(self.markers[j].name for j in range(self.count))

    @property
    def marked(self) -> tuple[int, ...]:
        """The numbers of the variables that may be hidden."""
        return tuple(j for j, m in self.markers.items() if not isinstance(m, Exact) or self.options.missing == "keep")

    @property
    def imputed(self) -> tuple[int, ...]:
        """Those of them that `impute` draws. The end of a follow-up is no gap to fill."""
        return tuple(j for j in self.marked if j < self.count or not self.family.is_time)

    @property
    def limits_only(self) -> bool:
        hidden_otherwise = self.options.missing == "keep" or any(isinstance(m, Bracket) for m in self.markers.values())
        return not hidden_otherwise and self.count not in self.markers

    @property
    def plain_terms(self) -> Terms:
        """The uncensored factors of every right side."""
        own = [Term([f]) for term in self.formula.regressors for f in term.factors if f not in self._uses]
        return (*own, *self.formula.instruments, *self.offset, *(t for terms in self._sides.values() for t in terms))

    @property
    def names(self) -> set[str]:
        """Every name and piece of text in the formulas, any of which may be a column."""
        factors = expressions([self.formula.outcome, *self.formula.regressors, *self.plain_terms])
        nodes = [node for factor in factors for node in ast.walk(factor.tree)]
        return {
            n.id if isinstance(n, ast.Name) else str(n.value) for n in nodes if isinstance(n, ast.Name | ast.Constant)
        } | {*filter(None, [self.options.entry])}

    def limited(self, name: str | None, outcome: bool = True) -> int:
        """The number of a variable that is marked by `cens`. It needs no name if it is the only one."""
        marked = {m.name: j for j, m in self.markers.items() if type(m) is Marker and (outcome or j < self.count)}
        if not marked:
            whose = "variable" if outcome else "regressor"
            raise OptionError(f"This is defined by the limits of a {whose} in cens(), and the formula has none.")
        name = next(iter(marked)) if name is None and len(marked) == 1 else name
        check_choice("variable", name, tuple(marked))
        return marked[str(name)]

    def select(self, table: Table, survey: SurveyOptions, fitting: bool = True, outcome: bool = True) -> Selection:
        """Read the columns, and drop the rows that lack one. New data are not for `fitting`, and may lack `outcome`."""
        mask, encoder, scope = survey.mask(table), self.encoder, self.encoder.scope
        markers = {j: marker for j, marker in self.markers.items() if outcome or j < self.count}
        left = encoder.read([self.formula.outcome] * (outcome and self.count not in markers), table, mask)
        right, others = encoder.read(self.plain_terms, table, mask), dict[str, Column]()
        for marker in markers.values():
            others |= marker.other_columns(table, scope)
        mask.drop_missing(others)
        if len(left) == 1 and left.keys() & right:
            raise FormulaError(f"The outcome {next(iter(left))!r} cannot also be a regressor.")
        for own in (m.variable.columns(table, scope) for m in markers.values() if not isinstance(m, Bracket)):
            if len(own) == 1 and own[0] in left | right | others:
                raise FormulaError(f"{own[0]!r} is censored, so it cannot also appear outside cens().")
        survey.drop_unusable(table, mask, self.formula.effects)
        others |= entry_column(self.options.entry, table, mask, outcome)
        if (moved := self.options.moved_limit) and moved[0] in markers:
            markers[moved[0]] = markers[moved[0]].with_limit(*moved[1:])
        keep = self.options.missing == "keep"
        readings = {j: encoder.reading(m, table, mask, fitting, keep and j < self.count) for j, m in markers.items()}
        return Selection(table, mask, survey, left | right | others, readings, outcome)

    def encode(self, selection: Selection) -> Observations:
        """The rows that the selection keeps, on the formula's scale."""
        mask, encoder = selection.mask, self.encoder
        columns, survey = mask.select_all(selection.columns), selection.survey.read(selection.table, mask)
        if self._shapes is None:
            self._usual_limits = {j: usual_limits(reading, mask.keep) for j, reading in selection.readings.items()}
        readings = dict(selection.readings)
        if self.count in readings:
            readings[self.count] = with_common_limits(readings[self.count], self._usual_limits[self.count])
        marked = {j: on_formula_scale(self.markers[j], r, selection.table, mask, encoder) for j, r in readings.items()}
        variables, names = [marked[j][0] for j in sorted(marked)], list(self.regressors)
        if self.count in marked:
            names.append(self.markers[self.count].name)
        else:
            name, values = "", np.ones(mask.count)
            if selection.has_outcome:
                name, values = encoder.outcome(self.formula.outcome, columns, mask.count)
            variables, names = [*variables, Recorded.of(values)], [*names, name]
        if faulty(wrong := ~self.family.supports(variables[-1].value) & ~variables[-1].hidden):
            raise DataError(
                f'family="{self.options.family}" needs {names[-1]!r} to be {self.family.support}, but it holds '
                f"{variables[-1].value[wrong][0]:g}."
            )
        sides = {j: mask.select(reading.side) for j, reading in selection.readings.items() if j in self.marked}
        rows, learning = mask.account({} if is_traced(variables) else fates(variables, sides)), self._shapes is None
        if learning:
            require_moderate(dict(zip(names, (variable.value for variable in variables), strict=True)))
            self._shapes = self._learn(names, variables, survey.weights)
        if self.options.as_recorded:
            variables = [Recorded.of(v.value) if j in self.imputed else v for j, v in enumerate(variables)]
        limits = tuple(marked[j][1] if j in marked else () for j in range(self.count + 1))
        held = self._limit_controls(selection, variables, limits, learning)
        offset = join(encoder.design(self.offset, columns, mask.count).values()) if self.offset else {}
        if learning and self.offset and (len(offset) != 1 or encoder.level_count(*self.offset) > 1):
            raise OptionError(f"offset must give one number for each row, and {self.options.offset} does not.")
        equations, instruments = self._equations(columns, join(held.values()), offset, mask.count, learning)
        timing = self._timing(names[-1], variables, columns, survey.weights) if selection.has_outcome else {}
        if learning:
            require_moderate(join(equations.values()))
        equations |= self._with_entry(equations, columns, mask.count)
        notes = (*(note for reading in selection.readings.values() for note in reading.notes), *survey.notes)
        if learning and self.family.has_units and self.count not in marked:
            notes += binary_outcome_notes(names[-1], variables[-1].value)
        whose = {column: name for name, design in held.items() for column in design}
        about = survey, rows, notes, whose, RawRows(columns, selection.readings, mask.keep)
        further = next(iter(offset.values()), None), timing
        return Observations(tuple(names), tuple(variables), limits, equations, instruments, *about, *further)

    def outcome_designs(self, columns: dict[str, Column], rows: int) -> dict[str, NamedColumns]:
        """The controls, and what multiplies each shape, from some raw columns."""
        return self._outcome_equation(columns, rows, learning=False)

    def _timing(
        self, name: str, variables: Sequence[Recorded], columns: dict[str, Column], weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        if not self.family.is_time:
            return {}
        y, entry = variables[-1], columns[self.options.entry] if self.options.entry else None
        check_times(self.family, name, y, entry)
        if self.follow_up is None:
            self.follow_up = FollowUp.of(self.family, y, entry, weights, complete_rows(variables))
            self.family = self.follow_up.family
        return self.follow_up.columns(y, entry)

    def _with_entry(
        self, equations: dict[str, NamedColumns], columns: dict[str, Column], rows: int
    ) -> dict[str, NamedColumns]:
        """A regressor's law may change with the time of entry, as a body's burden does with age."""
        name, follow_up = self.options.entry, self.follow_up
        if not (name and follow_up and follow_up.staggered and self.count) or "theta" in self._sides:
            return {}
        return {"theta": equations["theta"] | {name: columns.get(name, np.full(rows, follow_up.usual_entry))}}

    def _limit_controls(
        self, selection: Selection, variables: Sequence[Recorded], limits: Sequence[tuple[Limit, ...]], learning: bool
    ) -> dict[str, NamedColumns]:
        """By regressor. Rows are complete by their limits too, so a limit that predicts the outcome would bias them."""
        found, mask = defaultdict[str, NamedColumns](dict), selection.mask
        wanted = self.options.hold_limits and not self.endogenous and not self.options.as_recorded
        for j in (j for j in range(self.count) if wanted and type(self.markers[j]) is Marker):
            own, name, reading = limits[j], self.markers[j].name, selection.readings[j]
            if self._usual_limits[j]:
                reading = with_usual_limits(reading, self._usual_limits[j])
                own = on_formula_scale(self.markers[j], reading, selection.table, mask, self.encoder)[1]
            by_end = dict(zip(reading.limits, own, strict=False))
            for end, word in ((-1, "lower"), (1, "upper")):
                limit = by_end.get(end, Limit(np.nan, 0))
                if learning:
                    self._limit_curves[j, end] = LimitCurve.of(limit, complete_rows(variables), self.shapes.spread[j])
                if curve := self._limit_curves[j, end]:
                    found[name] |= curve.design(limit, f"{word} limit of {name}", mask.count)
        return found

    def _learn(self, names: Sequence[str], variables: Sequence[Recorded], weights: np.ndarray) -> Shapes:
        for j in self.markers:
            require_variation(names[j], variables[j])
        # Only in a linear model is the likelihood's estimate right whatever the law of an endogenous regressor.
        linear = self.family.has_units and not self.marked and len(self.formula.endogenous) == self.count
        for j in (j for j, marker in self.markers.items() if isinstance(marker, Exact) and not linear):
            if len(np.unique(variables[j].value[~variables[j].missing])) <= 2:
                raise IdentificationError(
                    f"{names[j]!r} takes two values, so its error cannot be independent of the instruments, and "
                    "this model would be inconsistent. For a linear model, use sel."
                )
        # Without a constant in both equations, centring a regressor would change the model.
        centred = INTERCEPT in self._sides.get("theta", [INTERCEPT]) and INTERCEPT in self.formula.regressors
        standards = [_standard(v, weights, centred) if j in self.markers else (0, 0) for j, v in enumerate(variables)]
        reader, curves = CurveReader(self.encoder), {}
        for factor, use in self._uses.items():
            variable, marker = variables[j := self._number[factor]], self.markers[j]
            curves[factor] = reader.read(use, marker, j, variable, *standards[j])
        centre, spread = np.transpose(standards)
        return Shapes(centre, spread, curves, np.array(reader.knots), reader.stated)

    def _equations(
        self, columns: dict[str, Column], held: NamedColumns, offset: NamedColumns, rows: int, learning: bool
    ) -> tuple[dict[str, NamedColumns], tuple[str, ...]]:
        """The design of each equation, and the names of the excluded instruments."""

        def design(terms: Terms, intercept: bool = False) -> NamedColumns:
            return join(
                self.encoder.design(tuple(dict.fromkeys([INTERCEPT] * intercept + [*terms])), columns, rows).values()
            )

        equations = self._outcome_equation(columns, rows, learning)
        equations["gamma"] |= held
        instruments = design(self.formula.instruments, True) if self.endogenous else {}
        # The law of the hidden values must be that given every uncensored variable of the outcome's equation.
        given = {"Intercept": np.broadcast_to(1.0, rows)} | join(equations.values()) | offset
        excluded = {name: column for name, column in instruments.items() if name not in given}
        equations |= dict.fromkeys(["theta"] * bool(self.count) + ["eta"] * bool(self.mixed), given | excluded)
        for name, terms in self._sides.items():
            # Without an intercept a variance would depend on the variable's units.
            equations[name] = design(terms, name.startswith("log_sigma")) | (excluded if name == "theta" else {})
        if not all(equations.values()):
            raise FormulaError("Every equation needs an intercept or at least one uncensored regressor.")
        return equations, tuple(excluded)

    def _outcome_equation(self, columns: dict[str, Column], rows: int, learning: bool) -> dict[str, NamedColumns]:
        """Coding the terms with ones in place of the censored factors leaves the columns that multiply those."""
        curves, stand_ins = self.shapes.curves, {f: f"{_FENCE}{i}{_FENCE}" for i, f in enumerate(self._uses)}
        terms = {
            term: Term([Factor(stand_ins[f], eval_method="lookup") if f in stand_ins else f for f in term.factors])
            for term in self.formula.regressors
        }
        ones = dict.fromkeys(stand_ins.values(), np.broadcast_to(1.0, rows))
        coded = self.encoder.design(tuple(terms.values()), columns | ones, rows)
        widths = {t: len(coded[terms[t]]) * prod(len(curves[f]) for f in t.factors if f in curves) for t in terms}
        check_size(rows, sum(widths.values()), str(max(widths, key=widths.__getitem__, default="")))
        controls, order = NamedColumns(), list[str]()
        shapes: dict[frozenset[str], tuple[Curve, NamedColumns, dict[str, str]]] = {}
        for term, stand_in in terms.items():
            factors = [factor for factor in term.factors if factor in curves]
            for labels, (coding, column) in product(product(*(curves[f] for f in factors)), coded[stand_in].items()):
                around = coding.split(_FENCE)[::2]
                order.append(name := "".join(text + label for text, label in zip(around, [*labels, ""], strict=True)))
                if not factors:
                    controls[name] = column
                    continue
                curve = multiply(curves[factor][label] for factor, label in zip(factors, labels, strict=True))
                _, modifiers, names = shapes.setdefault(frozenset(labels), (curve, {}, {}))
                modifier = ":".join(filter(None, (text.strip(":") for text in around))) or "Intercept"
                modifiers[modifier], names[modifier] = column, name
        if learning:
            linear = [(), *(((j, 1, None),) for j in range(self.count))]
            keys = list(dict.fromkeys([*linear, *(feature for curve, _, _ in shapes.values() for feature in curve)]))
            matrix = np.reshape(
                [[curve.get(key, 0.0) for key in keys] for curve, _, _ in shapes.values()], (-1, len(keys))
            )
            basis = Powers(tuple(keys[len(linear) :])) if keys != linear else None
            labelled = tuple(names for _, _, names in shapes.values())
            self._shapes = self.shapes._replace(basis=basis, matrix=matrix, names=labelled, order=tuple(order))
        return {"gamma": controls} | {f"beta_{t}": modifiers for t, (_, modifiers, _) in enumerate(shapes.values())}

    def _check_model(self) -> None:
        options = self.options
        if self.count in self.markers and not self.family.censorable:
            raise FormulaError(f'A censored outcome has no meaning with family="{options.family}".')
        check_model(self.family, options.entry, self.formula, self.count in self.mixed)
        for term in (term for term in self.formula.endogenous if not any(f in self._uses for f in term.factors)):
            raise FormulaError(f"{term} is listed as endogenous, but all of its factors are also exogenous.")
        if options.censoring is not None and not self.mixed:
            raise OptionError("censoring= describes independent censoring, so it needs cens(..., mixed=True).")
        if not self.count and (self._sides.keys() & {"theta", "log_sigma_v"} or options.missing == "keep"):
            raise OptionError(
                'proxy=, regressor_variance= and missing="keep" describe censored regressors, and the formula has none.'
            )
        if "log_sigma_e" in self._sides and not self.family.has_error:
            raise OptionError(
                f'error_variance= has no meaning with family="{options.family}", whose mean sets its variance.'
            )


def _standard(variable: Recorded, weights: np.ndarray, centred: bool) -> tuple[float, float]:
    """Limits count only if the other values give no scale, since a fit may leave their rows out."""
    located = variable.side == 0
    known = variable.value[located & ~variable.missing][:: 1 + len(weights) // 10_000]
    return variable.standard(weights * located if len(known) and np.ptp(known) else weights, centred)


def _uses(formula: Formula, scope: Scope) -> dict[Factor, Marker]:
    """The factors that hold a censored or an endogenous regressor, in the formula's order."""
    factors = {f: e for term in formula.regressors for f in term.factors if (e := expression_of(f)) is not None}
    uses = {factor: marker for factor, expression in factors.items() if (marker := find_marker(expression))}
    exogenous = [f for term in (*formula.exogenous, *formula.instruments) for f in term.factors]
    names = {node.id for expression in expressions([Term(exogenous)]) for node in free_names(expression.tree)}
    for term in (term for term in formula.endogenous if not uses.keys() & set(term.factors)):
        uses |= {f: Exact.around(factors[f], names, scope) for f in term.factors if f not in exogenous}
    return {factor: uses[factor] for factor in factors if factor in uses}

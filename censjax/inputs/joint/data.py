"""From a formula and a frame to the columns of a joint model."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from formulaic.parser.types import Factor, Term

from censjax.core.joint.model import MOST_HIDDEN
from censjax.core.joint.scaling import Bounds, Standardised
from censjax.errors import DataError, FormulaError, IdentificationError, OptionError
from censjax.inputs.formula.design import Design, evaluate_outcome, evaluate_terms, join, read_variables
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.formula.syntax import INTERCEPT, expressions, parse_formula, parse_right_side
from censjax.inputs.joint.curves import Curve, CurveReader, multiply
from censjax.inputs.joint.variables import Variable, find_marker, on_common_scale
from censjax.inputs.rows import Censored, Missing, RowAccount, RowMask
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table


@dataclass(frozen=True)
class Shape:
    """A function of the censored regressors, the uncensored columns that multiply it, and each product's name."""

    curve: Curve
    modifiers: Design = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class JointData:
    """The kept rows of a joint model, on the scale of the formula.

    Attributes:
        x: the K censored regressors.
        controls: W, the outcome's uncensored regressors.
        proxies: Z, the design of every censored regressor's equation. It ends with the `instruments`.
        order: the outcome equation's coefficient names, as the user sees them.
    """

    family: str
    outcome: str
    regressors: tuple[str, ...]
    endogenous: tuple[int, ...]
    y: Bounds
    x: Standardised
    controls: Design
    proxies: Design
    instruments: tuple[str, ...]
    shapes: tuple[Shape, ...]
    knots: np.ndarray
    order: tuple[str, ...]
    survey: Survey
    rows: RowAccount
    notes: tuple[str, ...]

    @property
    def complete(self) -> np.ndarray:
        """(n,) True where every regressor is seen."""
        return ~self.x.bounds.hidden.any(axis=0)

    @property
    def missing(self) -> np.ndarray:
        """(K, n) True where a regressor may lie anywhere."""
        return np.isinf(self.x.bounds.low) & np.isinf(self.x.bounds.high)


class JointReader:
    """Checks a model against a table. `read` may be called again after more rows are dropped from `mask`."""

    def __init__(
        self,
        formula: str,
        family: str,
        proxy: str | None,
        missing: str,
        table: Table,
        scope: Scope,
        survey: SurveyOptions,
    ) -> None:
        self._family, self._table, self._scope, self._survey = family, table, scope, survey
        self._formula = parsed = parse_formula(formula)
        self._uses = {
            factor: marker
            for term in parsed.regressors
            for factor in term.factors
            for expression in expressions([Term([factor])])
            if (marker := find_marker(expression))
        }
        by_variable = defaultdict(list)
        for marker in self._uses.values():
            by_variable[marker.variable.code].append(marker)
        self._place = {code: j for j, code in enumerate(by_variable)}
        markers = [on_common_scale(uses) for uses in by_variable.values()]
        outcome = next(filter(None, map(find_marker, expressions([parsed.outcome]))), None)
        self._proxy = None if proxy is None else parse_right_side(proxy, "proxy")
        self._check_model(outcome, missing)

        plain = [Term([f]) for term in parsed.regressors for f in term.factors if f not in self._uses]
        right = read_variables([*plain, *parsed.instruments, *(self._proxy or ())], table, scope)
        self._columns = right | read_variables([] if outcome else [parsed.outcome], table, scope)
        marked, others = [*markers, *filter(None, [outcome])], dict[str, np.ndarray]()
        for marker in marked:
            others |= marker.other_columns(table, scope)
        _check_roles(marked, [*self._columns, *others], table, scope)
        if outcome and outcome.variable.code in self._place:
            raise FormulaError(f"The outcome {outcome.variable.label!r} cannot also be a regressor.")
        if not outcome and len(left := read_variables([parsed.outcome], table, scope)) == 1 and left.keys() & right:
            raise FormulaError(f"The outcome {next(iter(left))!r} cannot also be a regressor.")

        self.mask = RowMask(table.rows)
        self.mask.drop_missing(self._columns | others)
        survey.drop_unusable(table, self.mask)
        self._outcome = Variable.read(outcome, table, scope, self.mask, keep_missing=False) if outcome else None
        self._regressors = [Variable.read(m, table, scope, self.mask, missing == "keep") for m in markers]

    def read(self, as_recorded: bool = False) -> JointData:
        """With `as_recorded`, limits and the middles of brackets pass for true values."""
        mask, scope, parsed = self.mask, self._scope, self._formula
        columns, survey = mask.select_all(self._columns), self._survey.read(self._table, mask)
        if self._outcome:
            outcome, y = self._outcome.marker.name, self._outcome.bounds(self._table, scope, mask)
        else:
            outcome, values = evaluate_outcome(parsed.outcome, columns, mask.count, scope)
            y = Bounds(values, values)
        ends = [variable.bounds(self._table, scope, mask) for variable in self._regressors]
        bounds = Bounds(*(np.array([pair[end] for pair in ends]).reshape(-1, mask.count) for end in (0, 1)))
        kinds, samples = _kinds(y, bounds), _samples(bounds)
        if as_recorded:
            y, bounds = Bounds(y.recorded, y.recorded), Bounds(bounds.recorded, bounds.recorded)
        names = tuple(variable.marker.name for variable in self._regressors)
        for name, pair in zip(names, ends, strict=True):
            require_variation(name, pair)
        x = Standardised.of(bounds, survey.weights)

        controls, shapes, order, knots = self._outcome_equation(columns, x, samples)
        if not controls:
            raise FormulaError("The outcome's equation needs an intercept or at least one uncensored regressor.")
        # The regressors' law must be that given every uncensored variable of the outcome's equation.
        proxies = {"Intercept": np.ones(mask.count)} | join([controls, *(shape.modifiers for shape in shapes)])
        if self._proxy is not None:
            proxies = join(
                evaluate_terms(
                    (INTERCEPT, *self._proxy[INTERCEPT in self._proxy :]), columns, mask.count, scope
                ).values()
            )
        instruments = {}
        if parsed.instruments:
            instruments = join(evaluate_terms((INTERCEPT, *parsed.instruments), columns, mask.count, scope).values())
        endogenous = {self._regressor(f) for term in parsed.endogenous for f in term.factors if f in self._uses}
        variables = [*filter(None, [self._outcome]), *self._regressors]
        return JointData(
            family=self._family,
            outcome=outcome,
            regressors=names,
            endogenous=tuple(sorted(endogenous)),
            y=y,
            x=x,
            controls=controls,
            proxies=proxies | instruments,
            instruments=tuple(name for name in instruments if name not in proxies),
            shapes=shapes,
            knots=knots,
            order=order,
            survey=survey,
            rows=mask.account(kinds),
            notes=(*(note for variable in variables for note in variable.notes), *survey.notes),
        )

    def _regressor(self, factor: Factor) -> int:
        return self._place[self._uses[factor].variable.code]

    def _outcome_equation(
        self, columns: dict[str, np.ndarray], x: Standardised, samples: list[np.ndarray]
    ) -> tuple[Design, tuple[Shape, ...], tuple[str, ...], np.ndarray]:
        """formulaic codes the terms with ones in place of the censored factors, which leaves their modifiers."""
        rows, stand_ins = self.mask.count, {factor: f"_censored{i}_" for i, factor in enumerate(self._uses)}
        terms = {
            term: Term([Factor(stand_ins[f], eval_method="lookup") if f in stand_ins else f for f in term.factors])
            for term in self._formula.regressors
        }
        ones = dict.fromkeys(stand_ins.values(), np.ones(rows))
        coded = evaluate_terms(tuple(terms.values()), columns | ones, rows, self._scope)
        markers = [variable.marker for variable in self._regressors]
        reader = CurveReader(markers, samples, x.centre[:, 0], x.spread[:, 0], self._scope)
        curves = {factor: reader.read(use, self._regressor(factor)) for factor, use in self._uses.items()}

        controls: Design = {}
        shapes: dict[frozenset[str], Shape] = {}
        order: list[str] = []
        for term, stand_in in terms.items():
            design, factors = coded.get(stand_in, {}), [factor for factor in term.factors if factor in curves]
            if not factors:
                controls |= design
                order += design
                continue
            for labels, (name, column) in product(product(*(curves[f] for f in factors)), design.items()):
                pairs, modifier = list(zip(factors, labels, strict=True)), f":{name}"
                for factor, label in pairs:
                    name, modifier = (
                        name.replace(stand_ins[factor], label),
                        modifier.replace(f":{stand_ins[factor]}", ""),
                    )
                shape = shapes.setdefault(frozenset(labels), Shape(multiply(curves[f][label] for f, label in pairs)))
                shape.modifiers[modifier[1:] or "Intercept"], shape.names[modifier[1:] or "Intercept"] = column, name
                order.append(name)
        return controls, tuple(shapes.values()), tuple(order), np.array(reader.knots)

    def _check_model(self, outcome: Marker | None, missing: str) -> None:
        if outcome and self._family != "gaussian":
            raise FormulaError(f'A censored outcome is not supported with family="{self._family}".')
        for term in self._formula.endogenous:
            if not any(factor in self._uses for factor in term.factors):
                raise FormulaError(f"Only a censored regressor may have instruments in [x ~ z], and {term} is not one.")
        if self._proxy is not None and self._formula.endogenous:
            raise OptionError("proxy= is not supported with [x ~ z]: the controls and instruments are the proxies.")
        if not self._uses and (self._proxy is not None or missing == "keep"):
            raise OptionError('proxy= and missing="keep" describe censored regressors, and the formula has none.')


def require_variation(name: str, bounds: Bounds) -> None:
    """Refuse a variable whose recorded values give it no scale."""
    has_low, has_high = np.isfinite(bounds.low), np.isfinite(bounds.high)
    if not (has_low.any() and has_high.any()):
        raise DataError(f"Every row of {name!r} is censored on the same side, so nothing locates its values.")
    if np.ptp(bounds.recorded[has_low | has_high]) == 0:
        if not (has_low & has_high).any():
            raise no_scale(name, "one threshold")
        raise IdentificationError(f"{name!r} is not identified: it is recorded at the same value in every row.")


def no_scale(name: str, threshold: str) -> IdentificationError:
    return IdentificationError(
        f"The scale of {name!r} is not identified: the data say only on which side of {threshold} it lies, and "
        "stretching it about that threshold would change its coefficients but no observation. It needs some exact "
        "values, a second threshold, or thresholds that vary apart from the other regressors."
    )


def _check_roles(markers: list[Marker], uncensored: list[str], table: Table, scope: Scope) -> None:
    for marker in markers:
        if "x" in marker.arguments and len(own := marker.variable.columns(table, scope)) == 1 and own[0] in uncensored:
            raise FormulaError(f"{own[0]!r} is censored, so it cannot also appear outside cens().")


def _samples(x: Bounds) -> list[np.ndarray]:
    """Each regressor's exact values and the middles of its brackets, or its limits if it has neither."""
    samples = []
    for bounds in map(Bounds, *x):
        has_low, has_high = np.isfinite(bounds.low), np.isfinite(bounds.high)
        samples.append(bounds.recorded[has_low & has_high if (has_low & has_high).any() else has_low | has_high])
    return samples


def _kinds(y: Bounds, x: Bounds) -> dict[str, int]:
    hidden, missing = x.hidden.sum(axis=0), (np.isinf(x.low) & np.isinf(x.high)).any(axis=0)
    if (too_many := hidden > MOST_HIDDEN).any():
        raise DataError(
            f"{too_many.sum():,} rows hide more than {MOST_HIDDEN} regressors at once, which is not supported."
        )
    counts = np.bincount((hidden + y.hidden)[~missing], minlength=1).tolist()
    kinds = {
        Censored(f"censored at limits in {k} variable{'s' * (k > 1)}") if k else "seen": n for k, n in enumerate(counts)
    }
    return kinds | {Missing("a regressor is missing, modelled"): int(missing.sum())}

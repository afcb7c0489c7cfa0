"""A censored regression's rows with their effects, and the fits that absorb those."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.families.logit import Logit
from censjax.errors import DataError, FormulaError, IdentificationError, OptionError
from censjax.estimators.convergence import require_convergence
from censjax.estimators.effects.conditional_logit import conditional_logit
from censjax.estimators.effects.profiled import profiled_likelihood
from censjax.estimators.effects.slopes import Slopes, with_dummies, within_least_squares
from censjax.estimators.effects.trimmed import trimmed_least_squares
from censjax.estimators.least_squares import least_squares, sandwich
from censjax.inputs.censored.incidental import SmallGroupsError, require_large_groups
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Selection, Specification
from censjax.inputs.effects import Effects
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rows import Censored
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table
from censjax.inputs.within import Within
from censjax.results.absorbed import Predictor
from censjax.results.coefficients import Coefficients
from censjax.runtime.reduction import Reduction

CORRECTED_GROUP = 10
"""With this many rows in a group on average, a first-order correction leaves a binary outcome's slopes little bias."""


class Rows(NamedTuple):
    """Those of a fit. `pick` takes them from any column over the panel's rows."""

    effects: Effects
    survey: Survey
    places: np.ndarray | slice

    def pick(self, column: np.ndarray) -> np.ndarray:
        return column[self.places]


class _Fitted(NamedTuple):
    """All that `CensoredRegressors` reads of a sample."""

    data: Observations
    reduction: Reduction = Reduction(())
    separated: tuple = ()


class Absorbed(NamedTuple):
    """A fit. `members` are those of a `Result` that do not depend on the estimator's name."""

    method: str
    members: dict[str, Any]


@dataclass(frozen=True)
class Panel:
    """The specification leaves its effects out of the designs."""

    specification: Specification
    selection: Selection
    data: Observations

    @classmethod
    def of(cls, specification: Specification, table: Table, survey: SurveyOptions) -> "Panel":
        selection = specification.select(table, survey)
        # The clusters are counted later, for the rows that each fit keeps.
        return cls(specification, selection, specification.encode(selection._replace(survey=survey.unclustered())))

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.specification.formula.effects, self.selection.table, self.selection.mask)

    @cached_property
    def columns(self) -> NamedColumns:
        """The controls, then those for limits, and then the censored regressors."""
        x, equations = [own.value for own in self.data.variables[:-1]], self.data.equations
        columns = equations["gamma"] | self.specification.shapes.columns(x, equations)
        return {name: column for name, column in columns.items() if name != "Intercept"}

    def regressors(self, as_recorded: bool, dummies: tuple[str, ...] = ()) -> CensoredRegressors:
        return CensoredRegressors(self.specification, cast(Sample, _Fitted(self.data)), as_recorded, dummies)

    def rows(self, complete: bool, by_level: bool = False) -> Rows:
        """Those that say something within their levels and, if `complete`, show every regressor."""
        effects, data, (table, mask, options, *_) = self.effects, self.data, self.selection
        pulls = np.zeros(table.rows, dtype=np.int8)
        pulls[mask.keep] = self.specification.family.pull(data.y)
        if complete:
            effects = effects.without(~data.complete, Censored("censored in a regressor"))
        effects = effects.informative(pulls if pulls.any() else None)
        places = slice(None) if effects.mask is mask else np.flatnonzero(mask.select(effects.mask.keep))
        return Rows(effects, effects.survey(options, table, by_level), places)

    def linear(self, design: NamedColumns | None = None, complete: bool = True) -> Absorbed:
        """Least squares on the formula's columns, or on another `design` over the panel's rows."""
        rows = self.rows(complete)

        def solve(columns: NamedColumns, within: Within) -> tuple[str, Slopes]:
            y = rows.pick(self.data.y.value)
            return "least squares", within_least_squares(y, columns, within, rows.survey.weights)

        return self._fit(rows, solve, design)

    def nonlinear(self, allow_unconverged: bool) -> Absorbed:
        """A count or a binary outcome, on the complete rows."""
        rows, family, offset = self.rows(True), self.specification.family, self.data.offset
        effects, weights, y = rows.effects, rows.survey.weights, rows.pick(self.data.y.value)
        offset = np.zeros(len(y)) if offset is None else rows.pick(offset)

        def solve(columns: NamedColumns, within: Within) -> tuple[str, Slopes]:
            one_weight = isinstance(family, Logit) and effects.first.determines(weights)
            if one_weight and (design := with_dummies(columns, effects, weights)):
                return "conditional likelihood", conditional_logit(y, design, offset, effects.first, weights)
            if corrected := isinstance(family, Binary) and effects.first.is_short:
                self._require_correctable(effects, one_weight)
            method = "maximum likelihood" + ", corrected for bias" * corrected
            return method, profiled_likelihood(family, y, columns, offset, effects.factors, weights, corrected)

        return self._fit(rows, solve, allow_unconverged=allow_unconverged)

    def trimmed(self, allow_unconverged: bool) -> Absorbed:
        """An outcome that is censored at limits which every row states, on the complete rows."""
        rows = self.rows(True, by_level=True)
        effects, survey, first = rows.effects, rows.survey, rows.effects.first
        if not survey.is_sandwich or not (first.is_nested(survey) or survey.replicates):
            raise OptionError(
                f"A censored outcome is fitted from pairs of rows of one {first.name}, so its errors need a sandwich "
                f"whose clusters hold whole levels of it. Give such a cluster=, or no cluster=, strata= or cov_type=."
            )

        def solve(columns: NamedColumns, within: Within) -> tuple[str, Slopes]:
            if not (design := with_dummies(columns, effects, survey.weights)):
                raise SmallGroupsError(
                    f"With a censored outcome, only one effect may have small groups or very many levels, and "
                    f"{first.name} is not the only one. No consistent method is known for several."
                )
            y, ends = rows.pick(self.data.y.value), self.data.ends(-1, rows.places)
            return "trimmed least squares", trimmed_least_squares(y, ends, design, first, survey.weights)

        return self._fit(rows, solve, allow_unconverged=allow_unconverged)

    def varying(self, rows: Rows, design: NamedColumns) -> tuple[NamedColumns, Within]:
        """What the effects leave of a design over the panel's rows."""
        within = Within(rows.effects.factors, rows.survey.weights)
        columns = within.varying({name: rows.pick(column) for name, column in design.items()})
        effects = " and ".join(factor.name for factor in rows.effects.factors)
        for name in self.columns.keys() - self.data.equations["gamma"].keys() - columns.keys():
            raise IdentificationError(
                f"The coefficient of {name!r} is not identified: in the rows that can be used, the effects of "
                f"{effects} and the other regressors leave none of its variation."
            )
        if not columns.keys() - self.data.held.keys():
            raise FormulaError(f"No regressor varies within the levels of {effects}, so there is nothing to estimate.")
        if (count := len(rows.survey.weights)) <= (needed := len(columns) + rows.effects.lost_df()):
            raise DataError(f"There are too few rows: {count:,}, for {needed:,} coefficients and effects.")
        return columns, within

    def _fit(
        self,
        rows: Rows,
        solve: Callable[[NamedColumns, Within], tuple[str, Slopes]],
        design: NamedColumns | None = None,
        allow_unconverged: bool = False,
    ) -> Absorbed:
        data, count, own = self.data, len(rows.survey.weights), design is None
        require_large_groups(self.specification, data, count, "free")
        design = self.columns if design is None else design
        columns, within = self.varying(rows, design)
        (method, (surface, influence, loglik, index)), survey = solve(columns, within), rows.survey
        notes = [*data.notes, *require_convergence(surface.best, allow_unconverged)]
        if lost := [name for name in design if name not in columns and name not in data.held]:
            notes.append(f"Dropped, as the effects and the other regressors leave no variation: {', '.join(lost)}.")
        held = ", ".join(dict.fromkeys(data.held[name] for name in columns if name in data.held))
        notes += [
            f"The limits of {held} differ by row and may predict the outcome, so the fit controls for them."
        ] * bool(held)

        estimates = dict(zip(columns, surface.coefficients, strict=False))
        names = tuple(
            n
            for n in dict.fromkeys([*self.specification.shapes.order, *columns])
            if n in columns and n not in data.held
        )
        matrix, more = self._reporting(names, estimates, len(surface.coefficients))
        surface, influence = (
            replace(surface, offset=matrix @ surface.offset, jacobian=matrix @ surface.jacobian),
            matrix @ influence,
        )
        linear, inflation = self.specification.family.has_units, survey.inflation(count, len(columns))
        if survey.is_sandwich:
            covariance = sandwich(influence, survey) * inflation
        else:
            covariance = surface.hessian_covariance * (inflation if linear else 1.0)

        predictor = None
        if index is not None and own:
            shift = 0.0 if data.offset is None else rows.pick(data.offset)
            total = index - shift - sum(estimate * rows.pick(design[name]) for name, estimate in estimates.items())
            y = rows.pick(data.y.value)
            predictor = Predictor.of(estimates, rows.effects, self.selection.table, y, index, total)
        hidden = np.count_nonzero(rows.pick(data.y.hidden | ~data.complete))
        members = {
            "outcome": data.names[-1],
            "llf": loglik,
            "converged": bool(surface.best.converged),
            "rows": rows.effects.mask.account({"seen": count - hidden, Censored("censored"): hidden}),
            "notes": tuple(dict.fromkeys([*notes, *survey.notes])),
            "_coefficients": Coefficients(names, surface.coefficients, covariance + more),
            "_survey": survey.of_regression(count, len(columns)),
            "_surface": surface,
            "_influence": influence,
            "_linearised": True,
            "_predictor": predictor,
        }
        return Absorbed(method, members)

    def _reporting(self, names: tuple[str, ...], estimates: dict[str, float], size: int) -> tuple[np.ndarray, Any]:
        """The matrix that gives the reported coefficients, and what their covariance gains by it.

        As without effects, the part of the controls for limits that the user's controls explain goes back to those.
        """
        place, gamma = {name: place for place, name in enumerate(estimates)}, self.data.equations["gamma"]
        matrix, more = np.eye(size)[[place[name] for name in names]], np.zeros((len(names),) * 2)
        held, controls = (
            [name for name in estimates if name in self.data.held],
            [name for name in names if name in gamma],
        )
        if not held or not controls:
            return matrix, more
        rows, chosen = self.rows(False), [names.index(name) for name in controls]
        within, influence = Within(rows.effects.factors, rows.survey.weights), np.zeros(1)
        design = {name: within(rows.pick(gamma[name])) for name in controls}
        for name in held:
            fit = least_squares(within(rows.pick(gamma[name])), design, rows.survey.weights)
            matrix[chosen, place[name]], influence = fit.estimates, influence + estimates[name] * fit.influence
        more[np.ix_(chosen, chosen)] = sandwich(influence, rows.survey)
        return matrix, more

    def _require_correctable(self, effects: Effects, one_weight: bool) -> None:
        first = effects.first
        if (size := len(first.codes) / first.size) >= CORRECTED_GROUP:
            return
        remedy = 'Use family="logit", whose conditional likelihood is consistent with two rows a level.'
        if isinstance(self.specification.family, Logit):
            obstacle = "only one effect with small groups or very many levels" if one_weight else "one weight a level"
            remedy = f"The conditional likelihood would be consistent, but it allows {obstacle}."
        raise SmallGroupsError(
            f"{first.name} has {first.size:,} levels whose outcome varies, with {size:.1f} rows each. Estimating their "
            f"effects inflates the slopes, and a correction for that needs {CORRECTED_GROUP} rows a level. {remedy}"
        )

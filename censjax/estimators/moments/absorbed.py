"""`sel`'s linear moments, within absorbed effects.

With small groups no regression can estimate a group's effect, but a linear one need not: the noise in μ's effects lies
in their span, which the final fit takes out again. So μ is a regression within the groups, on the complete rows. It is
weighted by 1 / π, which makes the correction D (y - μ) / π add up to zero along every instrument, and μ alone is left.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from censjax.core.sel.missing import SeriesSmoother
from censjax.errors import DataError, FormulaError, IdentificationError
from censjax.estimators.effects.slopes import whitened
from censjax.estimators.moments.instrumental import System, Transformation
from censjax.estimators.moments.labelling import linear_result
from censjax.estimators.moments.linear import fit_linear
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.estimators.moments.regression import regressed
from censjax.estimators.moments.systems import Systems
from censjax.inputs.censored.incidental import LARGE_GROUP, SmallGroupsError, are_small
from censjax.inputs.effects import Effects
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.syntax import Formula
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel, read_linear_model
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table
from censjax.inputs.within import Within
from censjax.results.absorbed import AbsorbedSELResult, Predictor

_NO_GAIN = "No endogenous or auxiliary variable is always seen, so the incomplete rows add nothing, and are dropped."


def with_dummies(formula: Formula, table: Table, survey: SurveyOptions) -> Formula:
    """For the fits that cannot absorb effects."""
    survey.drop_unusable(table, mask := survey.mask(table), formula.effects)
    if are_small((first := Effects.of(formula.effects, table, mask).first).size, mask.count):
        raise SmallGroupsError(
            f"{first.name} has {first.size:,} levels with {mask.count / first.size:.1f} rows each. Conditional "
            f'moments, kernels and missing="ipw" take a dummy for each level, and need {LARGE_GROUP} rows. '
            "Use the defaults."
        )
    return formula.absorbing(())


def absorbed_sel(
    formula: Formula, table: Table, scope: Scope, auxiliary: Any, survey: SurveyOptions, options: NuisanceOptions
) -> AbsorbedSELResult:
    def informative(mask: RowMask) -> RowMask:
        survey.drop_unusable(table, mask, formula.effects)
        return Effects.of(formula.effects, table, mask).informative().mask

    def read(keep_missing: bool) -> tuple[LinearModel, MomentData]:
        own = formula.absorbing(formula.effects)
        return read_linear_model(own, table, scope, auxiliary, survey.unclustered(), keep_missing, informative)

    (model, data), notes = read(options.missing != "drop"), tuple[str, ...]()
    if data.incomplete and not data.always_seen.variables:
        (model, data), notes = read(False), (_NO_GAIN,)
    (mask := RowMask(table.rows)).drop(~data.survey.kept, "")
    effects = Effects.of(formula.effects, table, mask)
    design = effects.survey(survey, table)
    design = replace(design, lost_df=effects.lost_df(design, data.observed))
    data, complete = replace(data, survey=design), Within(effects.factors, design.weights * data.observed)
    identified = _identified(model, complete, effects, data)
    if lost := [name for name in model.controls if name not in identified.controls and name != "Intercept"]:
        notes += (f"Dropped, as the effects and the other regressors leave no variation: {', '.join(lost)}.",)
    nuisance = _nuisance(model, data, options, complete) if data.incomplete else None

    systems = WithinSystems(
        identified,
        replace(data, notes=tuple(dict.fromkeys(data.notes + design.notes + notes))),
        nuisance,
        effects=effects,
        among_complete=complete,
    )
    fit = fit_linear(systems, False)
    fit = replace(fit, reason=fit.reason.replace("as asked", "as effects are absorbed"))
    result, predictor = linear_result(fit, options), None
    if not data.incomplete:
        index = model.y - complete(
            model.y - (linear := result.params.to_numpy() @ np.array([*identified.regressors.values()]))
        )
        estimates = dict(result.params)
        predictor = Predictor.of(estimates, effects, table, model.y, index, index - linear)
    return AbsorbedSELResult(**vars(replace(result, _recipe=None)), _predictor=predictor)


@dataclass(frozen=True, kw_only=True)
class WithinSystems(Systems):
    """The model's columns are as they were read. `among_complete` takes the effects out on the complete rows."""

    effects: Effects
    among_complete: Within

    @cached_property
    def complete(self) -> System:
        return self._system(self.among_complete, self.data.survey.weights * self.data.observed, self._columns)

    @cached_property
    def full(self) -> System:
        if self.nuisance is None:
            return self.complete
        (observed, probability, series), weights, model = self.nuisance.missing, self.data.survey.weights, self.model
        assert isinstance(series, SeriesSmoother)
        tilted = weights * observed / np.where(observed, probability, 1.0)
        within = Within(self.effects.factors, tilted)
        basis = whitened(within.varying({str(place): column for place, column in enumerate(series.basis)}), tilted)[0]
        gappy = np.array([name in model.incomplete for name in (model.outcome, *model.endogenous)])
        mean, columns = SeriesSmoother.of(basis, tilted), self._columns.copy()
        coefficients, residuals = regressed(mean, np.array([within(column) for column in columns[gappy]]))
        columns[gappy] = coefficients @ basis
        moved = Transformation(gappy, residuals * observed, np.zeros(len(weights)), mean, np.ones(len(weights)))
        return replace(self._system(Within(self.effects.factors, weights), weights, columns), transformation=moved)

    @property
    def _columns(self) -> np.ndarray:
        return np.array([self.model.y, *(self.model.regressors[name] for name in self.model.endogenous)])

    def _system(self, within: Within, weights: np.ndarray, columns: np.ndarray) -> System:
        model, names, size = self.model, list(self.model.regressors), len(self.model.controls)
        controls, restore = np.zeros((0, len(weights))), np.zeros((len(names), len(names)))
        if size:
            controls, jacobian = whitened({name: within(column) for name, column in model.controls.items()}, weights)
            restore[[names.index(name) for name in model.controls], :size] = jacobian
        restore[[names.index(name) for name in model.endogenous], size:] = np.eye(len(model.endogenous))
        excluded = np.reshape([within(column) for column in model.excluded.values()], (-1, len(weights)))
        columns = np.array([within(column) for column in columns])
        return System(controls, columns, excluded, weights, self.data.survey, restore, leveraged=False)


def _identified(model: LinearModel, within: Within, effects: Effects, data: MomentData) -> LinearModel:
    """The model without the controls and instruments that do not vary within the complete rows' levels."""
    endogenous = {name: model.regressors[name] for name in model.endogenous}
    regressors = within.varying(model.controls | endogenous | {model.outcome: model.y})
    controls: NamedColumns = {name: column for name, column in model.controls.items() if name in regressors}
    instruments = within.varying(controls | model.excluded) if endogenous else {}
    excluded = {name: column for name, column in model.excluded.items() if name in instruments}
    names = " and ".join(factor.name for factor in effects.factors)
    if (rows := int(data.observed.sum())) <= (needed := len(regressors) - 1 + effects.lost_df(None, data.observed)):
        raise DataError(f"There are too few rows: {rows:,} complete, for {needed:,} coefficients and effects.")
    for name in (name for name in endogenous if name not in regressors or not excluded):
        raise IdentificationError(
            f"The coefficient of {name!r} is not identified: among the complete rows, the effects of {names} and the "
            f"other regressors leave no variation in {'its instruments' if name in regressors else 'it'}."
        )
    if not controls and not endogenous:
        raise FormulaError(f"No regressor varies within the levels of {names}, so there is nothing to estimate.")
    if model.outcome not in regressors:
        raise DataError(f"The effects and regressors fit {model.outcome!r} exactly, so there is no error to estimate.")
    kept = {name: column for name, column in model.regressors.items() if name in regressors}
    return replace(model, regressors=kept, controls=controls, excluded=excluded)


def _nuisance(model: LinearModel, data: MomentData, options: NuisanceOptions, complete: Within) -> Nuisance:
    """π, and the basis for μ. Its curves are chosen by what the effects and the linear terms leave unexplained."""
    linear = np.array([complete(column) for column in data.basis.values[1:]])
    regression = SeriesSmoother.of(linear, data.survey.weights * data.observed)
    targets = regressed(regression, np.array([complete(column) for column in model.incomplete.values()]))[1]
    curves = Systems(model, data, None).curves()
    nuisance = estimate_nuisance(data, replace(options, nuisance="series"), targets * data.observed, curves)
    return replace(nuisance, description=f"{nuisance.description}, within the effects")

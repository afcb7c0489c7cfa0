"""A formula's columns as linear systems: with the incomplete rows transformed, weighted or left out."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.sel.missing import SeriesSmoother
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.instrumental import System, Transformation
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.estimators.moments.regression import enlarged_by, leverages, regressed
from censjax.inputs.moments.basis import mixed, product
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel

_NO_LEVERAGE = 1e-3


@dataclass(frozen=True)
class Systems:
    """Each system is built when it is first asked for. A refit gives the `leveraged` of the fit that it repeats."""

    model: LinearModel
    data: MomentData
    nuisance: Nuisance | None
    leveraged: bool | None = None

    @classmethod
    def of(cls, model: LinearModel, data: MomentData, options: NuisanceOptions) -> "Systems":
        """With π and μ, if any value is missing."""
        plain = cls(model, data, None)
        return (
            cls(model, data, estimate_nuisance(data, options, model.targets, plain.curves()))
            if data.incomplete
            else plain
        )

    @cached_property
    def complete(self) -> System:
        """The complete cases."""
        model, survey, count = self.model, self.data.survey, len(self.data.observed)
        names, size = list(model.regressors), len(model.controls)
        if self.nuisance and (shared := self.data.basis).names[:size] == list(model.controls):
            controls, whitener = shared.values[:size], shared.whitener[:size, :size]
        else:
            whitener = model.control_whitener
            controls = mixed(whitener, list(model.controls.values()), count)
        places = np.eye(len(names))[:, [names.index(name) for name in (*model.controls, *model.endogenous)]]
        restore, xp = namespace(whitener).hstack([places[:, :size] @ whitener.T, places[:, size:]]), namespace(model.y)
        leveraged = self.leveraged
        if leveraged is None:
            leveraged = survey.allows_for_leverage and bool(survey.clusters or not self._is_level(controls))
        return System(
            controls=controls,
            columns=xp.array([model.y, *(model.regressors[name] for name in model.endogenous)]),
            excluded=xp.array(list(model.excluded.values())).reshape(-1, count),
            weights=survey.weights * self.data.observed,
            survey=survey,
            restore=restore,
            leveraged=leveraged,
        )

    def _is_level(self, controls: np.ndarray) -> bool:
        """Whether the rows are so many that none has a leverage worth a pass over them."""
        weights = self.data.survey.weights
        if len(weights) * _NO_LEVERAGE < len(controls) + 2:
            return False
        sizes = namespace(controls).einsum("kn,kn->n", controls, controls)
        for column in self.model.excluded.values():
            centred = column - column.mean()
            sizes += centred**2 * (len(centred) / (centred @ centred or 1.0))
        return bool((sizes * weights).max() < _NO_LEVERAGE * self.data.observed.sum())

    @property
    def _inverse(self) -> np.ndarray:
        """(n,) D / π."""
        assert self.nuisance is not None
        observed, probability = self.data.observed, self.nuisance.missing.probability
        return observed / namespace(probability).where(observed, probability, 1.0)

    @cached_property
    def weighted(self) -> System:
        """The complete cases, weighted by 1 / π."""
        assert self.nuisance is not None
        weights = self.data.survey.weights * self._inverse
        first_step = partial(self.nuisance.allow_for_weights, weights=self.data.survey.weights)
        return replace(self.complete, weights=weights, first_step=first_step)

    @cached_property
    def full(self) -> System:
        """All the rows, treated as the `missing` option says."""
        if self.nuisance is None:
            return self.complete
        (observed, _, regression), complete = self.nuisance.missing, self.complete
        if regression is None:
            return self.weighted
        gappy = np.array([name in self.model.incomplete for name in (self.model.outcome, *self.model.endogenous)])
        values, inverse = complete.columns[gappy], self._inverse
        series, leverage = regression if isinstance(regression, SeriesSmoother) else None, None
        if series:
            by_row = complete.leveraged and not self.data.survey.clusters
            residuals, leverage = regressed(series, values)[1], leverages(series) if by_row else None
        else:
            # A kernel would blur the columns' linear parts, which the residual does not have.
            residuals = regressed(SeriesSmoother.of(self.data.basis.values, complete.weights), values)[1]
            residuals -= regression(residuals)
        columns = complete.columns + product(np.eye(len(gappy))[:, gappy], residuals * (inverse - 1))
        transformation = Transformation(gappy, residuals * observed, inverse, series, enlarged_by(leverage, inverse))
        return replace(complete, columns=columns, weights=self.data.survey.weights, transformation=transformation)

    def curves(self) -> Curves:
        return Curves.of(self.data, self.model.residuals(np.zeros(len(self.model.regressors)))[None])

"""The outcome's mean in any row under the flexible laws, with its slopes in the parameters of both steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from censjax.core.likelihood.assembler import ParameterLayout
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.scaling import Scaling
from censjax.errors import OptionError
from censjax.inputs.censored.conditioning import Conditioning, Rows, each_part
from censjax.inputs.censored.observations import Observations
from censjax.results.censored.flexible_fit import FlexibleFit, evaluation
from censjax.results.censored.flexible_tables import Estimates, endogeneity
from censjax.results.censored.predictions import require_an_average
from censjax.results.predictions import NO_NOISE, Link, Predicted, Wanted
from censjax.runtime.reduction import Reduction


@dataclass(frozen=True)
class FlexibleMeans:
    """A flexible fit's parameters in internal units. It needs none of the fitted rows.

    Attributes:
        kappa: in a linear model, the slopes of the outcome's error on the endogenous regressors' errors.
        covariance: gives that of the parameters and then of `kappa`, which takes a pass over the rows.
    """

    model: Model
    layout: ParameterLayout
    scaling: Scaling
    conditionings: tuple[Conditioning, ...]
    params: np.ndarray
    kappa: np.ndarray
    covariance: Callable[[], np.ndarray]

    @classmethod
    def of(cls, fit: FlexibleFit) -> "FlexibleMeans":
        size = fit.layout.size
        parameters, kappa = Estimates(fit.params, np.eye(size)), Estimates(np.zeros(0), np.zeros((0, size)))
        kappa = endogeneity(fit) if fit.model.endogenous and fit.model.family.has_units else kappa

        def covariance() -> np.ndarray:
            gradient = np.vstack([parameters.gradient, kappa.gradient])
            return fit.covariance(gradient, lambda own: np.vstack([parameters.effect(own), kappa.effect(own)]))

        conditionings = tuple(law.conditioning for law in fit.laws)
        return cls(fit.model, fit.layout, fit.sample.scaling, conditionings, fit.params, kappa.values, covariance)

    def predicted(self, data: Observations, reduction: Reduction, wanted: Wanted) -> Predicted:
        model, scaling, axes = self.model, self.scaling, np.eye(2 + 2 * self.model.regressors)
        require_an_average(model, data)
        if wanted.noise:
            raise OptionError(NO_NOISE)
        # As under a joint law, an endogenous regressor's own error says something of the outcome's.
        places = np.array(model.endogenous[: len(self.kappa)], dtype=int)
        errors = scaling.x_spread[places, None] * axes[2 + model.regressors + places]
        pick = scaling.y_scale * axes[1] + self.kappa @ errors

        def of_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
            found = evaluation(model, self.layout, self.params, self.conditionings, rows, pick)
            mean = pick @ found.means + scaling.y_scale * scaling.y_fit @ rows.block.designs["gamma"]
            lines, real = (
                [mean, found.jacobian, errors @ found.means] if wanted.slopes else [mean],
                rows.block.weights > 0,
            )
            return rows.positions[real], np.vstack(lines).T[real]

        values = np.empty((len(data.y.value), 1 + (self.layout.size + len(places)) * wanted.slopes))
        for positions, own in each_part(reduction, of_rows):
            values[positions] = own
        survey, link = data.survey, Link.of(model.family)
        found = Predicted(survey.kept, survey.labels, values[:, 0], data.y, link=link, law="flexible")
        return found._replace(slopes=values[:, 1:], covariance=self.covariance()) if wanted.slopes else found

"""The outcome's mean in any row under the flexible laws, with its slopes in the parameters of both steps."""

import numpy as np

from censjax.errors import OptionError
from censjax.inputs.censored.conditioning import Rows, each_part
from censjax.inputs.censored.observations import Observations
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.censored.flexible_tables import Estimates, _kappa
from censjax.results.censored.predictions import require_an_average
from censjax.results.predictions import NO_NOISE, Link, Predicted, Wanted
from censjax.runtime.reduction import Reduction


def flexible_means(fit: FlexibleFit, data: Observations, reduction: Reduction, wanted: Wanted) -> Predicted:
    model, scaling, size = fit.model, fit.sample.scaling, fit.layout.size
    require_an_average(model, data)
    if wanted.noise:
        raise OptionError(NO_NOISE)
    # As under a joint law, an endogenous regressor's own error says something of the outcome's.
    places = np.array(model.endogenous if model.family.has_units else (), dtype=int)
    kappa = _kappa(fit) if len(places) else Estimates(np.zeros(0), np.zeros((0, size)))
    errors = scaling.x_spread[places, None] * fit.axes[2 + model.regressors + places]
    pick = scaling.y_scale * fit.axes[1] + kappa.values @ errors

    def of_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        found, real = fit.evaluate(rows, pick), rows.block.weights > 0
        mean = pick @ found.means + scaling.y_scale * scaling.y_fit @ rows.block.designs["gamma"]
        lines = [mean, found.jacobian, errors @ found.means] if wanted.slopes else [mean]
        return rows.positions[real], np.vstack(lines).T[real]

    values = np.empty((len(data.y.value), 1 + (size + len(places)) * wanted.slopes))
    for positions, own in each_part(reduction, of_rows):
        values[positions] = own
    survey, link = data.survey, Link.of(model.family)
    found = Predicted(survey.kept, survey.labels, values[:, 0], data.y, link=link, law="flexible")
    if not wanted.slopes:
        return found
    parameters = Estimates(fit.params, np.eye(size))
    covariance = fit.covariance(
        np.vstack([parameters.gradient, kappa.gradient]),
        lambda own: np.vstack([parameters.effect(own), kappa.effect(own)]),
    )
    return found._replace(slopes=values[:, 1:], covariance=covariance)

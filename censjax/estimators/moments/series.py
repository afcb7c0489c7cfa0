"""Series estimates of π and μ: a logit and a linear regression on a basis that the data choose.

The basis holds every term linearly. Curves and interactions join it when they help to predict either response or the
moment.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from censjax.core.sel.missing import SeriesSmoother, fit_logit, logit_chance
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.regression import refined_logit
from censjax.inputs.moments.basis import orthonormal
from censjax.inputs.moments.conditioning import Conditioning
from censjax.inputs.moments.data import MomentData

# π's index levels off this many standard deviations below its mean, so that no outlier gets a huge weight.
_LEVEL = 4.0
_ROWS_PER_LEVEL = 10


@dataclass(frozen=True)
class SeriesFit:
    """π (n,) and the smoother for μ.

    Attributes:
        unlevelled: (n,) π before its index is levelled off.
        response_basis: (k, n) that of the logit.
    """

    probability: np.ndarray
    unlevelled: np.ndarray
    response_basis: np.ndarray
    regression: SeriesSmoother
    description: str


def fit_series(data: MomentData, for_response: Conditioning, curves: Curves, targets: np.ndarray) -> SeriesFit:
    """Fit π on X or on everything, and prepare μ on everything. `targets` (t, n) guide μ's basis."""
    observed, weights, count, some = 1.0 * data.observed, data.survey.weights, len(data.observed), curves.rows
    basis, names, _ = data.basis
    linear = basis[: 1 + sum(name in for_response.terms for name in names[1:])]
    if 2 * len(for_response.features) < len(linear) - 1 > min(observed.sum(), count - observed.sum()) / _ROWS_PER_LEVEL:
        # Many small levels would each predict response perfectly. They stay in μ, which is then what removes the bias.
        common = {str(place): 1.0 * feature.values for place, feature in enumerate(for_response.features)}
        linear = orthonormal(common, weights).values
    seen, mass = observed[some], weights[some]

    chance, solution = fit_logit(linear[:, some], seen, mass)
    information = np.maximum(chance * (1 - chance), 1e-9)
    working = ((seen - chance) / information)[None]
    chosen = curves.select(linear[:, some], working, information * mass, for_response.variables)
    chosen = curves.select(basis[:, some], targets[:, some] * seen, seen * mass, data.everything.variables, chosen)

    in_response = [term for term in chosen if curves.uses_only(term, for_response.variables)]
    is_shared = len(linear) == len(basis) and in_response == chosen
    basis = curves.beside(basis, chosen)
    response_basis = basis if is_shared else curves.beside(linear, in_response)
    if in_response:
        _, solution = fit_logit(response_basis[:, some], seen, mass)
    slopes = refined_logit(response_basis, observed, weights, solution.params) if len(seen) < count else solution.params
    chance = logit_chance(index := slopes @ response_basis)
    # Rows that are sure to be complete have an index without bound, which must not set the scale.
    np.minimum(index, 10.0, out=index)
    return SeriesFit(
        np.maximum(chance, special.expit(index.mean() - _LEVEL * index.std())),
        chance,
        response_basis,
        SeriesSmoother.of(basis, weights * observed),
        f"logit and linear series, with {len(chosen)} nonlinear terms",
    )

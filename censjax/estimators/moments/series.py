"""Series estimates of π and μ: a logit and a linear regression on a basis that the data choose.

The basis holds every term linearly. Curves and interactions join it when they help to predict either response or the
moment.
"""

from dataclasses import dataclass

import numpy as np

from censjax.core.arrays import namespace, safe_root
from censjax.core.sel.missing import SeriesSmoother, fit_logit, logit_chance
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.regression import refined_logit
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
        response_basis: (k, n) that of the logit, whose coefficients are `slopes`.
    """

    probability: np.ndarray
    unlevelled: np.ndarray
    response_basis: np.ndarray
    regression: SeriesSmoother
    description: str
    slopes: np.ndarray


def fit_series(data: MomentData, for_response: Conditioning, curves: Curves, targets: np.ndarray) -> SeriesFit:
    """Fit π on X or on everything, and prepare μ on everything. `targets` (t, n) guide μ's basis."""
    observed, weights, count = 1.0 * data.observed, data.survey.weights, len(data.observed)
    basis, names, _ = data.basis
    linear = basis[: 1 + sum(name in for_response.terms for name in names[1:])]

    def has_small_levels() -> bool:
        fewer = min(observed.sum(), count - observed.sum())
        return bool(2 * len(for_response.features) < len(linear) - 1 > fewer / _ROWS_PER_LEVEL)

    if curves.once("small levels", has_small_levels):
        # Many small levels would each predict response perfectly. They stay in μ, which is then what removes the bias.
        linear = for_response.basis(
            weights, lambda own: {str(i): 1.0 * f.values for i, f in enumerate(own.features)}
        ).values
    seen, mass, some_linear = map(curves.sampled, (observed, weights, linear))

    chance, solution = fit_logit(some_linear, seen, mass)
    information = namespace(chance).maximum(chance * (1 - chance), 1e-9)
    working = ((seen - chance) / information)[None]
    chosen = curves.select("response", some_linear, working, information * mass, for_response.variables)
    some_basis, some_targets = curves.sampled(basis), curves.sampled(targets)
    chosen = curves.select("mean", some_basis, some_targets * seen, seen * mass, data.everything.variables, chosen)

    in_response = [term for term in chosen if curves.uses_only(term, for_response.variables)]
    is_shared = len(linear) == len(basis) and in_response == chosen
    basis = curves.beside(basis, chosen)
    response_basis = basis if is_shared else curves.beside(linear, in_response)
    if in_response:
        _, solution = fit_logit(curves.sampled(response_basis), seen, mass)
    slopes = refined_logit(response_basis, observed, weights, solution.params) if len(seen) < count else solution.params
    chance = logit_chance(index := slopes @ response_basis)
    # Rows that are sure to be complete have an index without bound, which must not set the scale.
    xp, counted = namespace(index), {} if namespace(index) is np else {"where": weights > 0}
    index = xp.minimum(index, 10.0)
    lowest = index.mean(**counted) - _LEVEL * safe_root(index.var(**counted))
    return SeriesFit(
        xp.maximum(chance, 1 / (1 + xp.exp(-xp.maximum(lowest, -700.0)))),
        chance,
        response_basis,
        SeriesSmoother.of(basis, weights * observed),
        f"logit and linear series, with {len(chosen)} nonlinear terms",
        slopes,
    )

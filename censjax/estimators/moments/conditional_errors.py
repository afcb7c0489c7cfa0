"""The errors of a fit by the full restriction, in NumPy or traced."""

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.estimators.moments.conditional import SolvedSEL
from censjax.estimators.moments.regression import leverages
from censjax.estimators.moments.systems import Systems
from censjax.inputs.moments.data import MomentData


def conditional_errors(
    solved: SolvedSEL, data: MomentData, bread: np.ndarray, systems: Systems | None, untransformed: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's influence (p, n) on the coefficients, and their covariance.

    Args:
        systems: a formula's.
        untransformed: g (q, n) at the estimate, if any value is missing.
    """
    scores, lever, survey = _scores(solved, data, untransformed), solved.jacobian @ bread, data.survey
    if systems and solved.arrangement.adapts and not solved.nuisance:
        # A balanced kernel is close to 2SLS, and its residuals shrink alike. With missing values μ's leverage serves.
        scores *= systems.complete.reduced_form.enlargement
    influence = lever @ scores
    if not survey.is_sandwich:
        return influence, lever @ solved.jacobian.T
    inflation = survey.inflation(data.observed.sum(), len(influence))
    return influence, meat([(influence, slice(None))], survey.clusters) * inflation


def _scores(solved: SolvedSEL, data: MomentData, untransformed: np.ndarray | None) -> np.ndarray:
    """Each row's score (p, n), with what the estimation of π and μ adds to it."""
    near, params, count = solved.arrangement.near, solved.solution.params, len(data.observed)
    # A balanced kernel is so wide that its Hessian feels the least fault in the model, so its scores must too.
    memory = solved.solution.derivatives.memory if solved.arrangement.adapts else None
    if solved.nuisance is None:
        return near.restore(solved.problem.scores(params, 0.0, memory), count)
    (observed, probability, regression), weights, extra = solved.nuisance.missing, data.survey.weights, 0.0
    xp = namespace(params)
    probability = xp.where(observed, probability, 1.0)
    if isinstance(regression, SeriesSmoother):
        # A row pulls μ towards itself, so its residual is taken as if it had been left out.
        own, seen = xp.minimum(leverages(regression), 0.5), xp.where(observed, untransformed, 0.0)
        extra = near.arrange((seen - regression(seen)) * own / (1 - own) / probability)
    scores = near.restore(solved.problem.scores(params, extra, memory), count)
    return solved.nuisance.allow_for_weights(scores, weights) if regression is None else scores

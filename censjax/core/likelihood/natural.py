"""The scales, correlations and shapes of a model's disturbances, in the data's units."""

from typing import NamedTuple

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import Disturbances
from censjax.core.likelihood.scalar_algebra import dot
from censjax.core.likelihood.scaling import Scaling


class JointParams(NamedTuple):
    """The parameters beside the outcome's coefficients. One that the model lacks is None.

    Attributes:
        sigma_e: the standard deviation of a continuous outcome, given the regressors and their errors v.
        theta: (K, k) the regressors' equations.
        covariance: (K, K) of v.
        kappa: (K,) the slopes of the outcome's error on v.
        weights, means, sds: (C,), (C, K) and (C, K) for the components of v's law, which share their correlations.
    """

    sigma_e: Array = None
    theta: Array = None
    covariance: Array = None
    kappa: Array = None
    weights: Array = None
    means: Array = None
    sds: Array = None


def natural(model: Model, at: Scalars, scaling: Scaling) -> JointParams:
    """All but `theta`, from the indices that are the same in every row."""
    xp, spread = namespace(dict(at)), scaling.x_spread
    sigma_e = scaling.y_scale * xp.exp(at["log_sigma_e"]) if model.family.has_units else None
    if not model.modelled:
        return JointParams(sigma_e)
    law = Disturbances.of(model, at)
    return JointParams(
        sigma_e=sigma_e,
        covariance=law.covariance * spread * spread[:, None],
        kappa=xp.array(law.loadings(model, at)) * scaling.y_scale / spread if model.endogenous else None,
        weights=xp.atleast_1d(xp.exp(law.log_weights)),
        means=xp.atleast_2d(xp.array([offset + 0 * law.log_weights for offset in law.offset]).T) * spread,
        sds=xp.atleast_2d(xp.sqrt(xp.array([dot(line, line) for line in law.root])).T) * spread,
    )

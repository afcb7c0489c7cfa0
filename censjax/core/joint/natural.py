"""The joint model's parameters in the data's units."""

from typing import NamedTuple

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.assembler import Layout
from censjax.core.joint.model import JointModel, Law
from censjax.core.joint.scaling import JointScaling
from censjax.core.joint.small import dot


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


def natural(model: JointModel, layout: Layout, params: Array, scaling: JointScaling) -> JointParams:
    at, spread = layout.split(params), scaling.x_spread
    sigma_e = scaling.y_scale * jnp.exp(at["log_sigma_e"][0]) if "log_sigma_e" in at else None
    if "log_sigma_v" not in at:
        return JointParams(sigma_e)
    law, theta = Law.of(model, at), jnp.stack([at[f"theta_{j}"] for j in range(model.regressors)])
    return JointParams(
        sigma_e=sigma_e,
        theta=(spread[:, None] * theta + scaling.x_centre[:, None] * scaling.constant) @ scaling.whitener,
        covariance=law.covariance * spread * spread[:, None],
        kappa=jnp.array(law.loadings(model, at)) * scaling.y_scale / spread if model.endogenous else None,
        weights=law.weights,
        means=jnp.atleast_2d(jnp.array(law.offset).T) * spread,
        sds=jnp.atleast_2d(jnp.sqrt(jnp.array([dot(line, line) for line in law.root])).T) * spread,
    )

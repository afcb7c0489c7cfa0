"""The slopes of the outcome's mean, of which average marginal effects are made."""

from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.assembler import Block, Layout, over_rows
from censjax.core.joint.model import JointModel, Law, outcome_index, regressor_means
from censjax.core.joint.small import plus, times
from censjax.core.normal import log_pdf
from censjax.core.normal_model import Scalars

_MEAN_SLOPES = {
    "gaussian": jnp.ones_like,
    "logit": lambda index: jax.nn.sigmoid(index) * jax.nn.sigmoid(-index),
    "probit": lambda index: jnp.exp(log_pdf(index, 0.0)),
    "poisson": jnp.exp,
}


@partial(jax.jit, static_argnums=(0, 1, 2))
def block_slopes(model: JointModel, layout: Layout, over_law: bool, params: Array, block: Block) -> tuple[Array, Array]:
    """Each row's slopes (B, K + F), and the Jacobian (K + F, p) of their weighted sum.

    They are the derivatives of the mean in the K regressors, and its derivative in η times each of the F features.
    With `over_law` they are averaged over the regressors' law, and otherwise taken at the row's own values.
    """

    def total(params: Array) -> tuple[Array, Array]:
        slopes = over_rows(partial(_slopes, model, over_law), layout, params, block)
        return block.weights @ slopes, slopes

    jacobian, slopes = jax.jacrev(total, has_aux=True)(params)
    return slopes, jacobian


def _slopes(model: JointModel, over_law: bool, at: Scalars, row: Scalars) -> Array:
    law = Law.of(model, at) if "log_sigma_v" in at else None
    kappa = () if law is None else law.loadings(model, at)

    def at_point(x: Array) -> Array:
        # Moving a regressor leaves its error v, and so the term κ'v, where it is.
        structural = jax.grad(partial(outcome_index, model, at, row))(x)
        mean_slope = _MEAN_SLOPES[model.family](outcome_index(model, at, row, x, kappa))
        return mean_slope * jnp.concatenate([structural, jnp.array([1.0, *model.features(x, row)])])

    if law is None or not over_law:
        return at_point(row["x"])
    nodes, weights = _hermite(model.regressors)

    def in_component(c: Array) -> Array:
        offset, root = jax.tree.map(lambda entry: entry[c] if jnp.ndim(entry) else entry, (law.offset, law.root))
        centre = plus(regressor_means(model, at), offset)
        return weights @ jax.vmap(lambda u: at_point(jnp.array(plus(centre, times(root, u)))))(nodes)

    return law.weights @ jax.vmap(in_component)(np.arange(model.components))


@cache
def _hermite(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (Q, dimensions) and weights for a standard normal vector: a product rule, or else Sobol' points."""
    if dimensions > 2:
        from scipy.stats import qmc

        half = qmc.MultivariateNormalQMC(np.zeros(dimensions), seed=0).random(512)
        # Mirroring and whitening make the first three moments exact.
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        return np.r_[half, -half], np.full(2 * len(half), 0.5 / len(half))
    nodes, weights = np.polynomial.hermite_e.hermegauss(64 // dimensions)
    products = np.prod(list(product(weights, repeat=dimensions)), axis=1)
    return np.array(list(product(nodes, repeat=dimensions))), products / products.sum()

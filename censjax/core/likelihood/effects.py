"""The slopes of the outcome's mean, of which average marginal effects are made."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Block, ParameterLayout, Scalars, over_rows
from censjax.core.likelihood.integrals import hermite
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import by_component, structural_slopes
from censjax.core.likelihood.scalar_algebra import dot, plus, times


@partial(jax.jit, static_argnums=(0, 1, 2))
def block_slopes(
    model: Model, layout: ParameterLayout, over_law: bool, params: Array, block: Block
) -> tuple[Array, Array]:
    """Each row's slopes (B, K + F + 1), and the Jacobian (K + F + 1, p) of their weighted sum.

    They are the derivatives of the mean in the K regressors, in η times each of the F features, and in log σe.
    With `over_law` they are averaged over the regressors' law, and otherwise taken at the row's own values.
    """

    def total(params: Array) -> tuple[Array, Array]:
        slopes = over_rows(partial(mean_slopes, model, over_law), layout, params, block)
        return block.weights @ slopes, slopes

    jacobian, slopes = jax.jacrev(total, has_aux=True)(params)
    return slopes, jacobian


def mean_slopes(model: Model, over_law: bool, at: Scalars, row: Scalars) -> Array:
    log_weights, piece = by_component(model, at, row)

    def at_point(x: Array) -> Array:
        # Moving a regressor leaves its error v, and so the term κ'v, where it is.
        structural = jax.grad(lambda x: dot(structural_slopes(model, at, row)[1:], model.features(x, row)))(x)
        by_index, by_scale = jax.grad(model.family.mean, (0, 1))(piece.outcome_index(model, x, row), piece.log_sd)
        return jnp.append(by_index * jnp.concatenate([structural, jnp.array([1.0, *model.features(x, row)])]), by_scale)

    if not over_law:
        return at_point(row["x"])
    nodes, weights = hermite(model.regressors)

    def in_component(c: Array) -> Array:
        mean, root = jax.tree.map(lambda entry: entry[c] if jnp.ndim(entry) else entry, (piece.mean, piece.root))
        return weights @ jax.vmap(lambda u: at_point(jnp.array(plus(mean, times(root, u)))))(nodes)

    return jnp.atleast_1d(jnp.exp(log_weights)) @ jax.vmap(in_component)(np.arange(jnp.size(log_weights)))

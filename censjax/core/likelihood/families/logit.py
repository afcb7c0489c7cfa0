"""A binary outcome with a logistic error."""

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.recorded import Recorded


class Logit(Binary):
    title = "Logit"

    def guess(self, y: Recorded, spread: Array) -> Array:
        return 2 * super().guess(y, spread)

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        return -_softplus((1 - 2 * y) * jnp.exp(-log_sd) * index)

    def mean(self, index: Array, log_sd: Array) -> Array:
        return jax.nn.sigmoid(index * jnp.exp(-log_sd))


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jnp.maximum(z, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))

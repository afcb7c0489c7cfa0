"""A binary outcome that is the sign of a latent normal one."""

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.families.gaussian import Gaussian
from censjax.core.likelihood.normal import log_cdf
from censjax.core.likelihood.recorded import Recorded


class Probit(Binary, Gaussian):
    title = "Probit"
    has_units = censorable = False

    def latent(self, y: Recorded) -> Recorded:
        return Recorded.of(0 * y.value, self.pull(y))

    def mean(self, index: Array, log_sd: Array) -> Array:
        return jnp.exp(log_cdf(index * jnp.exp(-log_sd)))

"""A count whose mean is exp(η)."""

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.families.family import Family
from censjax.core.likelihood.recorded import Recorded


class Poisson(Family):
    title, support = "Poisson regression", "a count"
    exponential_mean = True

    def supports(self, y: Array) -> Array:
        return (y >= 0) & (y % 1 == 0)

    def guess(self, y: Recorded, spread: Array) -> Array:
        return namespace(y).log(y.value + 0.5)

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        return y * index - self.mean(index, log_sd) - jax.lax.lgamma(y + 1)

    def mean(self, index: Array, log_sd: Array) -> Array:
        # A far node must not overflow, as its weight of zero would then give NaN.
        return jnp.exp(jnp.minimum(index, 100.0))

    def pull(self, y: Recorded) -> Array:
        return namespace(y).where(y.value == 0, -1, y.side)

"""A continuous outcome with a normal error."""

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.families.family import Family
from censjax.core.likelihood.normal import log_between, log_pdf, truncated_quantile
from censjax.core.likelihood.recorded import Recorded


class Gaussian(Family):
    title, support = "Regression", "a number"
    has_units = latent_normal = censorable = True

    def supports(self, y: Array) -> Array:
        return y == y

    def guess(self, y: Recorded, spread: Array) -> Array:
        return y.guess(spread)

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        return log_pdf(y - index, log_sd)

    def log_between(self, low: Array, high: Array, index: Array, log_sd: Array) -> Array:
        return log_between((low - index) * jnp.exp(-log_sd), (high - index) * jnp.exp(-log_sd))

    def quantile(self, low: Array, high: Array, index: Array, log_sd: Array, share: Array) -> Array:
        sd = jnp.exp(log_sd)
        return index + sd * truncated_quantile((low - index) / sd, (high - index) / sd, share)[0]

    def mean(self, index: Array, log_sd: Array) -> Array:
        return index

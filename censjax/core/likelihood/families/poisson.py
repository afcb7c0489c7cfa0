"""A count whose mean is exp(η)."""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.families.family import Family, rate_of
from censjax.core.likelihood.recorded import Recorded


class Poisson(Family):
    title, support = "Poisson regression", "a count"
    censorable = exponential_mean = True
    has_error, far = False, 1e12

    def supports(self, y: Array) -> Array:
        return (y >= 0) & (y % 1 == 0)

    def guess(self, y: Recorded, spread: Array) -> Array:
        return namespace(y).log(abs(y.value) + 0.5)

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        return _log_chance(y, index)

    def log_between(self, low: Array, high: Array, index: Array, log_sd: Array) -> Array:
        return _log_between(*_whole(low, high), index)

    def quantile(self, low: Array, high: Array, index: Array, log_sd: Array, share: Array) -> Array:
        low, high = _whole(low, high)
        wanted = jnp.log(share) + _log_between(low, high, index)

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.floor((ends[0] + ends[1]) / 2)
            enough = _log_between(low, middle, index) >= wanted
            return jnp.where(enough, ends[0], middle + 1), jnp.where(enough, middle, ends[1])

        return jax.lax.while_loop(lambda ends: ends[0] < ends[1], halve, (low, high))[0]

    def mean(self, index: Array, log_sd: Array) -> Array:
        return rate_of(index)

    def variance(self, mean: Array) -> Array:
        return mean + 1e-12

    def pull(self, y: Recorded) -> Array:
        return namespace(y).where((y.value == 0) & (y.side == 0), -1, y.side)


def _log_chance(count: Array, index: Array) -> Array:
    return count * index - rate_of(index) - jax.lax.lgamma(count + 1)


def _whole(low: Array, high: Array) -> tuple[Array, Array]:
    """The counts at the ends of a bracket, whose own ends carry rounding."""
    return jnp.maximum(jnp.ceil(low - 1e-6), 0.0), jnp.floor(high + 1e-6)


@jax.custom_jvp
def _log_between(low: Array, high: Array, index: Array) -> Array:
    rate, first = rate_of(index), jnp.maximum(low, 1.0)
    above = jnp.where(low > 0, gammainc(first, rate), 1.0) - gammainc(high + 1, rate)
    below = gammaincc(high + 1, rate) - jnp.where(low > 0, gammaincc(first, rate), 0.0)
    # Where the sum underflows, its largest term is nearly all of it.
    largest = _log_chance(jnp.clip(jnp.floor(rate), low, high), index)
    return jnp.fmax(jnp.log(jnp.where(rate > high, below, above)), largest)


@_log_between.defjvp
def _log_between_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Probability flows in at the lower end and out past the upper."""
    value, (low, high, index) = _log_between(*primals), primals
    inflow, outflow = (end * jnp.exp(_log_chance(end, index) - value) for end in (low, high + 1))
    return value, (inflow - outflow) * tangents[2]

"""A time to an event, whose cumulative hazard is exp(η) times a power of time."""

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.families.family import TimeToEvent, rate_of
from censjax.core.likelihood.recorded import Recorded


class Weibull(TimeToEvent):
    """The power is 1 / σe. It is itself the parameter, less 1, because the likelihood is concave in it."""

    title, support = "Weibull hazard model", "a positive time"

    def supports(self, y: Array) -> Array:
        return y > 0

    def guess(self, y: Recorded, spread: Array) -> Array:
        xp = namespace(y)
        return -xp.log(xp.where(y.value > 0, y.value, 1.0))

    def log_sd(self, at: Scalars) -> Array:
        return -jnp.log1p(at["baseline_0"])

    def reported(self, at: Scalars) -> dict[str, Array]:
        return {"shape": 1 + at["baseline_0"]}

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        log_hazard = _log_baseline(y, log_sd) + index
        return log_hazard - rate_of(log_hazard) - log_sd - jnp.log(y)

    def log_between(self, low: Array, high: Array, index: Array, log_sd: Array) -> Array:
        # Unequal caps keep the two ends apart at an integral's far nodes.
        before = jnp.exp(jnp.clip(_log_baseline(low, log_sd) + index, -200.0, 50.0))
        after = jnp.exp(jnp.clip(_log_baseline(high, log_sd) + index, -150.0, 100.0))
        return jnp.log(-jnp.expm1(before - after)) - before

    def before_entry(self, at: Scalars, row: Scalars) -> Array:
        return (row["entry"] > 0) * jnp.exp(_log_baseline(row["entry"], self.log_sd(at)))

    def mean(self, index: Array, log_sd: Array) -> Array:
        return jnp.exp(jax.lax.lgamma(1 + jnp.exp(log_sd)) - index * jnp.exp(log_sd))


def _log_baseline(time: Array, log_sd: Array) -> Array:
    return jnp.log(jnp.maximum(time, 1e-300)) * jnp.exp(-log_sd)

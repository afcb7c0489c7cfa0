"""A time to an event, whose hazard is exp(η) times a baseline of any shape.

The baseline is the sample's pooled hazard, which jumps at each event, times a smooth ratio with positive coefficients.
A row's columns are the ratio's basis (K,) `at_event`, and its sums over the jumps up to its time and before its entry:
`exposure` and `entry`. `tie` says how widely the events of its time spread, from 0 to 1, and `log_jump` is the constant
that makes the likelihood comparable with Cox's partial one.
"""

from dataclasses import dataclass

import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.families.family import TimeToEvent, rate_of
from censjax.core.likelihood.recorded import Recorded


@dataclass(frozen=True)
class Cox(TimeToEvent):
    """On the clock of the cumulative baseline hazard, the time is exponential. `size` is K."""

    title, support = "Cox hazard model", "a time"
    has_intercept = False

    size: int = 1

    @property
    def traits(self) -> int:
        return self.size - 1

    def supports(self, y: Array) -> Array:
        return y == y

    def guess(self, y: Recorded, spread: Array) -> Array:
        return 0 * y.value

    def ratios(self, at: Scalars) -> Array:
        """(K,) the coefficients. Their geometric mean is 1, since η has the level."""
        xp, logs = namespace(dict(at)), [at[f"baseline_{k}"] for k in range(self.traits)]
        return xp.exp(xp.array([*logs, -sum(logs, 0.0)]))

    def on_its_clock(self, at: Scalars, row: Scalars, hidden: bool) -> tuple[Scalars, Array]:
        ratios = self.ratios(at)
        # Tied events need the mean of the ratio's logarithm over their stretch, and not the logarithm of its mean.
        alone, tied = jnp.log(ratios @ row["at_event"]), jnp.log(ratios) @ row["at_event"]
        speed = 0.0 if hidden else alone + row["tie"] * (tied - alone) + row["log_jump"]
        return {**row, "y": ratios @ row["exposure"]}, speed

    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array:
        return index - y * rate_of(index)

    def log_between(self, low: Array, high: Array, index: Array, log_sd: Array) -> Array:
        """`high` is always open."""
        return -low * rate_of(index)

    def before_entry(self, at: Scalars, row: Scalars) -> Array:
        return self.ratios(at) @ row["entry"]

    def mean(self, index: Array, log_sd: Array) -> Array:
        """The relative hazard stands in for the mean time, which is not identified beyond the last event."""
        return rate_of(index)

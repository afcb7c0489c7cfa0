"""What the data say about a variable that may be hidden."""

from typing import NamedTuple

from censjax.core.arrays import Array, namespace

FAR = 1e4
"""Stands for an open end, in internal units. Unlike infinity it keeps derivatives finite."""


class Recorded(NamedTuple):
    """Values that are seen, beyond a limit, in a bracket or missing. The fields have one shape.

    Attributes:
        value: the value, the limit or the bracket's middle. It is finite, but means nothing, where it is missing.
        side: -1 below the limit, +1 above it, and otherwise 0.
        radius: half of a bracket's width, infinity where the value is missing, and otherwise 0.
        pile: true at the limit where rows that are censored independently of their value are recorded.
    """

    value: Array
    side: Array
    radius: Array
    pile: Array

    @classmethod
    def of(cls, value: Array, side: Array = 0, radius: Array = 0.0, pile: Array = False) -> "Recorded":
        return cls(value, *(namespace(value, part).broadcast_to(part, value.shape) for part in (side, radius, pile)))

    @classmethod
    def between(cls, low: Array, high: Array) -> "Recorded":
        """From two ends, which are equal if the value is seen and infinite where they are open."""
        xp = namespace(low, high)
        has_low, has_high = xp.isfinite(low), xp.isfinite(high)
        low, high, closed = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0), has_low & has_high
        radius = xp.where(closed, (high - low) / 2, xp.where(has_low | has_high, 0.0, xp.inf))
        return cls.of((low + high) / (1 + closed), 1 * has_low - has_high, radius)

    @property
    def hidden(self) -> Array:
        return (self.side != 0) | (self.radius > 0)

    @property
    def missing(self) -> Array:
        return self.radius == float("inf")

    def standard(self, weights: Array, centred: Array = True) -> tuple[Array, Array]:
        """The mean of the recorded values (n,), or 0 if they are not to be `centred`, and their spread around it."""
        weights = weights * ~self.missing
        # A matrix product would wake BLAS's threads, which then spin while the fit's own need the cores.
        total, summed = weights.sum(), namespace(self, weights).einsum
        centre = summed("n,n", weights, self.value) / total * centred
        gaps = self.value - centre
        return centre, (summed("n,n,n", weights, gaps, gaps) / total) ** 0.5

    def standardised(self, centre: Array, spread: Array) -> "Recorded":
        value = namespace(self, centre).where(self.missing, 0.0, (self.value - centre) / spread)
        return Recorded(value, self.side, self.radius / spread, self.pile)

    def guess(self, spread: Array = 1.0) -> Array:
        """Stand-ins for starting values, which lie half a spread beyond each limit."""
        return self.value + 0.5 * spread * self.side

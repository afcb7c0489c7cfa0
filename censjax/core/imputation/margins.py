"""The skewed law of one variable, t = centre + scale sinh((asinh(z) + skew) / tail), with z standard normal."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.normal import log_between, log_pdf


class Margin(NamedTuple):
    """Jones and Pewsey's sinh-arcsinh law. With no skew and a tail of 1 it is normal."""

    centre: Array
    scale: Array
    skew: Array
    tail: Array

    @classmethod
    def of(cls, at: Scalars) -> "Margin":
        xp = namespace(dict(at))
        return cls(at["centre"], xp.exp(at["log_scale"]), at["skew"], xp.exp(at["log_tail"]))

    def score(self, t: Array) -> Array:
        """z."""
        xp = namespace(self, t)
        return _sinh(self.tail * xp.arcsinh((t - self.centre) / self.scale) - self.skew)

    def value(self, z: Array) -> Array:
        """t."""
        xp = namespace(self, z)
        # This is asinh, at a third of its cost.
        angle = xp.sign(z) * xp.log(abs(z) + xp.sqrt(1 + z * z))
        return self.centre + self.scale * _sinh((angle + self.skew) / self.tail)


@dataclass(frozen=True)
class MarginRow:
    """The log-likelihood of a value between the columns `low` and `high`, which are equal unless it is `hidden`."""

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        margin = Margin.of(at)
        low, high = margin.score(row["low"]), margin.score(row["high"] + 1 - row["hidden"])
        squared_slope = (1 + low**2) / (margin.scale**2 + (row["low"] - margin.centre) ** 2)
        seen = log_pdf(low, 0.0) + at["log_tail"] + jnp.log(squared_slope) / 2
        return jnp.where(row["hidden"] > 0, log_between(low, high), seen)


def _sinh(angle: Array) -> Array:
    grown = namespace(angle).exp(angle)
    return (grown - 1 / grown) / 2

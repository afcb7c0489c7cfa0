"""What the engine needs to know of an outcome."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.recorded import FAR, Recorded


@dataclass(frozen=True)
class Family(ABC):
    """The law of the outcome y given its index η and the log standard deviation of its error.

    Attributes:
        title: the model's name in a summary.
        support: the values that y may take, in words.
        has_units: whether y has units, so that it is rescaled and its error's standard deviation is estimated.
        latent_normal: whether y is, or is set by, η plus a normal error. Hidden normal regressors then integrate out.
        censorable: whether y may be marked as hidden. Such a family defines `log_between` and `quantile`.
        has_error: whether the family has an error whose spread can follow a variance equation.
        far: how far from its limit an open end is put.
        exponential_mean: whether the mean grows so fast that a curve in a hidden regressor may leave it no average.
        is_time: whether y is the time to an event, and η a log hazard ratio. Such a family defines `before_entry`.
        has_intercept: whether η's constant means anything to a reader.
    """

    title: ClassVar[str]
    support: ClassVar[str]
    has_units: ClassVar[bool] = False
    latent_normal: ClassVar[bool] = False
    censorable: ClassVar[bool] = False
    has_error: ClassVar[bool] = True
    far: ClassVar[float] = FAR
    exponential_mean: ClassVar[bool] = False
    is_time: ClassVar[bool] = False
    has_intercept: ClassVar[bool] = True

    @property
    def traits(self) -> int:
        """The number of the family's own parameters, `baseline_0` and so on, which start at zero."""
        return 0

    def reported(self, at: Scalars) -> dict[str, Array]:
        """What a reader is shown of them."""
        return {}

    def log_sd(self, at: Scalars) -> Array:
        return at.get("log_sigma_e", 0.0)

    def on_its_clock(self, at: Scalars, row: Scalars, hidden: bool) -> tuple[Scalars, Array]:
        """The row with y as the other methods take it, and the log of that change's derivative."""
        return row, 0.0

    def before_entry(self, at: Scalars, row: Scalars) -> Array:
        """The cumulative baseline hazard at the row's `entry`."""
        raise NotImplementedError

    @abstractmethod
    def supports(self, y: Array) -> Array:
        """Whether each value is one that y may take."""

    @abstractmethod
    def guess(self, y: Recorded, spread: Array) -> Array:
        """A stand-in for η, from which least squares gives starting values. `spread` is that of a hidden y."""

    @abstractmethod
    def log_density(self, y: Array, index: Array, log_sd: Array) -> Array: ...

    @abstractmethod
    def mean(self, index: Array, log_sd: Array) -> Array: ...

    def variance(self, mean: Array) -> Array:
        """That of y with this mean, up to a constant factor. It takes NumPy arrays too."""
        return mean**0

    def log_between(self, low: Array, high: Array, index: Array, log_sd: Array) -> Array:
        """The log probability that y lies between two ends, inclusive."""
        raise NotImplementedError

    def quantile(self, low: Array, high: Array, index: Array, log_sd: Array, share: Array) -> Array:
        """The least value that has `share` of the probability between two ends at or below it."""
        raise NotImplementedError

    def latent(self, y: Recorded) -> Recorded:
        """What the data say about the variable that the likelihood models."""
        return y

    def pull(self, y: Recorded) -> Array:
        """The direction, -1 or +1, in which a row's likelihood rises with η for ever, or 0 if it has a peak."""
        return y.side


@dataclass(frozen=True)
class Binary(Family):
    """An outcome of 0 or 1."""

    support = "0 or 1"

    def supports(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def guess(self, y: Recorded, spread: Array) -> Array:
        return 2 * y.value - 1

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean) + 1e-12

    def pull(self, y: Recorded) -> Array:
        return 2 * (y.value > 0) - 1


@dataclass(frozen=True)
class TimeToEvent(Family):
    """A time whose hazard is proportional to exp(η)."""

    is_time = censorable = exponential_mean = True
    has_error, far = False, 1e100

    @property
    def traits(self) -> int:
        return 1

    def pull(self, y: Recorded) -> Array:
        return -y.side


def rate_of(index: Array) -> Array:
    # A far node must not overflow, as its weight of zero would then give NaN.
    return jnp.exp(jnp.minimum(index, 100.0))

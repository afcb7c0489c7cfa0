"""The flexible law of one variable v, given the rest of its row.

    g((v - location) / scale) is standard normal

g is a rising natural cubic spline through the origin. Its slope is a B-spline whose coefficients are bounded
exponentials of the shape parameters. So a shape of zero is the normal law, and the distribution function is closed.

A row's indices are `location`, `log_scale`, `shape_0` and so on, and `eta` if it may be censored independently. Its
columns are the ends `low` and `high`, which are equal where v is seen, and `pile` as in `Recorded`.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.integrals import legendre
from censjax.core.likelihood.normal import log_between, log_cdf
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.recorded import FAR

_NODES = 20
# Nodes stop where the normal density is exp(-15) of its greatest value between the row's ends.
_REACH = 30.0
# An outlying control must not give its row an absurd scale.
_MOST_LOG_SCALE = 3.0
# A law with a hard edge would otherwise send a slope of g to infinity.
_MOST_LOG_SLOPE = 3.0


class Nodes(NamedTuple):
    """Values (N,) with chances (N,) that add up to one."""

    values: Array
    chances: Array

    @property
    def mean(self) -> Array:
        return self.chances @ self.values

    def as_pair(self) -> "Nodes":
        """Two values with the same first three moments."""
        gaps = self.values - self.mean
        variance = self.chances @ gaps**2 + 1e-20
        lean = self.chances @ gaps**3 / (2 * variance)
        half = jnp.sqrt(variance + lean**2)
        signs = np.array([-1.0, 1.0])
        return Nodes(self.mean + lean + signs * half, (1 - signs * lean / half) / 2)


class Spline(NamedTuple):
    """The fixed parts of a shape with K parameters.

    Attributes:
        places: (K + 1,) the knots, on a scale that stretches the middle of the law, where most rows lie.
        cubes: (K, K) turns the slope's coefficients into those of the cubes (t - knot)₊³.
        at_origin: (K,) those cubes at zero.
    """

    places: np.ndarray
    knots: np.ndarray
    cubes: np.ndarray
    at_origin: np.ndarray

    def bases(self, t: Array, count: int) -> list[Array]:
        """The matrices (K, B) that take the slope's coefficients to g and its derivatives at t (B,), `count` in all."""
        xp, (first, *_, last) = namespace(t), np.eye(len(self.cubes))[..., None]
        inner = xp.minimum(t, self.knots[-1])
        past = xp.maximum(inner - self.knots[:-1, None], 0.0)
        square = past * past
        ends = xp.array([t**0, inner, t - inner])
        level = self.cubes.T @ (square * past) + np.c_[-self.at_origin @ self.cubes, first, last] @ ends
        found = [level, 3 * self.cubes.T @ square + first, 6 * self.cubes.T @ past]
        return found if count == 3 else [*found, 6 * self.cubes.T @ (xp.sign(past) * (t < self.knots[-1]))]


@cache
def spline(size: int) -> Spline:
    places = np.linspace(-2.1, 2.1, size + 1)
    knots = 1.5 * np.sinh(places)
    # The second derivative is piecewise linear, and zero from the outer knots on.
    changes = 2 * np.diff(np.eye(size), axis=0) / (knots[2:] - knots[:-2])[:, None]
    third = np.diff(np.pad(changes, ((1, 1), (0, 0))), axis=0) / np.diff(knots)[:, None]
    return Spline(places, knots, np.diff(third, axis=0, prepend=0.0) / 6, np.maximum(-knots[:-1], 0.0) ** 3)


def slopes_of(shape: Array) -> tuple[Array, Array, Array]:
    """The coefficients of g's slope, with their first and second derivatives in the shape parameters."""
    xp = namespace(shape)
    bounded = xp.tanh(shape / _MOST_LOG_SLOPE)
    slopes, rate = xp.exp(_MOST_LOG_SLOPE * bounded), 1 - bounded**2
    return slopes, slopes * rate, slopes * rate * (rate - 2 * bounded / _MOST_LOG_SLOPE)


class Shape(NamedTuple):
    """g, by its slopes in the two tails and its coefficients on the cubes."""

    left: Array
    right: Array
    cubes: Array

    @classmethod
    def of(cls, shape: Array) -> "Shape":
        slopes = slopes_of(shape)[0]
        return cls(slopes[0], slopes[-1], spline(len(shape)).cubes @ slopes)

    def at(self, t: Array) -> tuple[Array, Array]:
        """g and its slope."""
        _, knots, _, at_origin = spline(len(self.cubes))
        inner = jnp.minimum(t, knots[-1])
        value, slope = self.left * inner + self.right * (t - inner) - at_origin @ self.cubes, self.left
        # Unrolled, the sums fuse into one loop and store nothing for each knot.
        for knot, cube in zip(knots[:-1], jnp.unstack(self.cubes), strict=True):
            past = jnp.maximum(inner - knot, 0.0)
            value, slope = value + cube * past**3, slope + 3 * cube * past**2
        return value, slope

    def between(self, low: Array, high: Array) -> Nodes:
        """The law of t between two ends."""
        nearest = jax.lax.stop_gradient(jnp.clip(0.0, self.at(low)[0], self.at(high)[0]))
        reach, rule = jnp.sqrt(nearest**2 + _REACH), legendre(_NODES)
        first, last = (jnp.arcsinh(jnp.clip(self._roughly_inverted(end), low, high)) for end in (-reach, reach))
        growth = jnp.exp(first + (last - first) * rule["nodes"])
        u, slope = self.at(t := (growth - 1 / growth) / 2)
        masses = rule["node_weights"] * (growth + 1 / growth) * jnp.exp((nearest**2 - u**2) / 2) * slope
        return Nodes(t, masses / masses.sum())

    def _roughly_inverted(self, u: Array) -> Array:
        """A broken line through the knots is enough to say where the mass ends."""
        grid = np.r_[-FAR, spline(len(self.cubes)).knots, FAR]
        heights = jax.lax.stop_gradient(self.at(grid)[0])
        return grid[0] + jnp.clip((u - heights[:-1]) / jnp.diff(heights), 0.0, 1.0) @ np.diff(grid)


def hidden_law(at: Scalars, row: Scalars) -> Nodes:
    """The law of a hidden value, given what its row records."""
    shape, (low, high) = Shape.of(_shape(at)), _standardised(at, row)
    t, chances = shape.between(low, high)
    if eta_of(at, row) is not None:
        lost, anywhere = (
            jnp.exp(_log_lost(at, row) - log_hidden(shape.at(low)[0], shape.at(high)[0], at, row)),
            shape.between(-FAR, FAR),
        )
        t, chances = jnp.append(t, anywhere.values), jnp.append((1 - lost) * chances, lost * anywhere.chances)
    return Nodes(at["location"] + jnp.exp(_log_scale(at)) * t, chances)


def prior_mean(at: Scalars) -> Array:
    """The mean of the variable, before its own record is known."""
    return at["location"] + jnp.exp(_log_scale(at)) * _standard_mean(_shape(at))


def _whole_mean(shape: Array) -> Array:
    return Shape.of(shape).between(-FAR, FAR).mean


# With its gradient taken first, rows that share a shape do not each differentiate the integral.
_standard_mean = jax.custom_jvp(_whole_mean)
_standard_mean.defjvps(lambda tangent, _, shape: jax.grad(_whole_mean)(shape) @ tangent)


def _shape(at: Scalars) -> Array:
    return jnp.array(numbered(at, "shape"))


def log_scales(index: Array) -> tuple[Array, Array, Array]:
    """The bounded log scale, with its first and second derivatives in its index."""
    xp, ratio = namespace(index), index / _MOST_LOG_SCALE
    square = ratio * ratio
    share = 1 / (1 + square * square)
    root = xp.sqrt(xp.sqrt(share))
    return index * root, share * root, -5 / _MOST_LOG_SCALE * square * ratio * share * share * root


def _log_scale(at: Scalars) -> Array:
    return log_scales(at["log_scale"])[0]


def _standardised(at: Scalars, row: Scalars) -> tuple[Array, Array]:
    precision = namespace(at["log_scale"]).exp(-_log_scale(at))
    return (row["low"] - at["location"]) * precision, (row["high"] - at["location"]) * precision


def log_hidden(bottom: Array, top: Array, at: Scalars, row: Scalars) -> Array:
    """The log chance of a hidden row, given g at its ends."""
    beyond, eta = log_between(bottom, top), eta_of(at, row)
    return beyond if eta is None else jnp.logaddexp(log_cdf(eta) + beyond, _log_lost(at, row))


def _log_lost(at: Scalars, row: Scalars) -> Array:
    return log_cdf(-jnp.where(row["pile"] > 0, eta_of(at, row), FAR))


def eta_of(at: Scalars, row: Scalars) -> Array:
    """The probit index of escaping independent censoring, or None. A column of that name fixes it."""
    return at.get("eta", row.get("eta"))

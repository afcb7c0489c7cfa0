"""The normal law's log density and log CDF, with derivatives that stay accurate in the tails."""

import math

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Past this many standard deviations, eight terms of the continued fraction are exact in float64.
_FAR = 20.0


def log_pdf(residual: Array, log_sd: Array) -> Array:
    """log N(residual; 0, exp(log_sd)²)."""
    return -0.5 * (residual * jnp.exp(-log_sd)) ** 2 - log_sd - _LOG_ROOT_TWO_PI


def log_cdf(z: Array) -> Array:
    """log Φ(z). Unlike `jax.scipy.special.log_ndtr`, its second derivative is right far below zero."""
    return _tail(z)[0]


def mills(z: Array) -> Array:
    """The inverse Mills ratio φ(z) / Φ(z)."""
    return _tail(z)[1]


@jax.custom_jvp
def _tail(z: Array) -> tuple[Array, Array, Array]:
    """Return log Φ(z), the ratio φ(z) / Φ(z), and z plus that ratio without cancellation."""
    far = z < -_FAR
    near = jnp.where(far, 0.0, z)
    smaller_side = 0.5 * jax.lax.erfc(jnp.abs(near) * math.sqrt(0.5))
    cdf = jnp.where(near < 0, smaller_side, 1 - smaller_side)
    near_ratio = jnp.exp(-0.5 * near**2 - _LOG_ROOT_TWO_PI) / cdf

    # Laplace's fraction 1 / (t + 2 / (t + 3 / ...)), multiplied out to need a single division.
    t = jnp.where(far, -z, _FAR)
    u = t**-2
    far_gap = (1 + u * (33 + u * (285 + u * 561))) / (t * (1 + u * (35 + u * (345 + u * (975 + u * 384)))))

    ratio = jnp.where(far, t + far_gap, near_ratio)
    logarithm = jnp.log(jnp.where(far, ratio, cdf))
    # Rounding 1 - smaller_side loses digits, which its exact remainder puts back.
    remainder = jnp.where(near > 0, ((1 - cdf) - smaller_side) / cdf, 0.0)
    value = jnp.where(far, -0.5 * t**2 - _LOG_ROOT_TWO_PI - logarithm, logarithm + remainder)
    return value, ratio, jnp.where(far, far_gap, near + near_ratio)


@_tail.defjvp
def _tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    (dz,) = tangents
    value, ratio, gap = _tail(*primals)
    return (value, ratio, gap), (ratio * dz, -ratio * gap * dz, (1 - ratio * gap) * dz)

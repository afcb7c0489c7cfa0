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


def log_between(low: Array, high: Array) -> Array:
    """log(Φ(high) − Φ(low)), for finite ends. It keeps its digits however far in a tail they lie."""
    return _interval(*_lower_half(low, high)[1:])[0]


def truncated_quantile(low: Array, high: Array, share: Array) -> tuple[Array, Array]:
    """The point that has `share` of the probability between two ends below it, with `log_between` of the ends."""
    sign, bottom, top = _lower_half(low, high)
    log_mass, log_top = _interval(bottom, top)[0], log_cdf(top)
    above = jnp.clip(jnp.where(sign > 0, 1 - share, share), 1e-13, 1 - 1e-13)
    return sign * _quantile(log_top + jnp.log1p(-above * jnp.exp(log_mass - log_top))), log_mass


def _lower_half(low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Mirror an interval to where Φ is small. Return the sign of that, and the new ends."""
    mirrored = low + high > 0
    return jnp.where(mirrored, -1.0, 1.0), jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)


@jax.custom_jvp
def _interval(bottom: Array, top: Array) -> tuple[Array, Array, Array, Array]:
    """Return the log mass, the density over the mass at each end, and the top plus its ratio without cancellation."""
    (log_bottom, bottom_ratio, _), (log_top, top_ratio, gap) = _tail(bottom), _tail(top)
    log_share = jnp.minimum(log_bottom - log_top, -1e-100)
    kept = -jnp.expm1(log_share)
    odds = jnp.exp(log_share) / kept
    return log_top + jnp.log(kept), bottom_ratio * odds, top_ratio / kept, gap + top_ratio * odds


@_interval.defjvp
def _interval_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (bottom, _), (lowered, raised) = primals, tangents
    found = _, at_bottom, at_top, gap = _interval(*primals)
    top_change = at_top * (at_bottom * lowered - gap * raised)
    bottom_change = at_bottom * ((at_bottom - bottom) * lowered - at_top * raised)
    return found, (at_top * raised - at_bottom * lowered, bottom_change, top_change, raised + top_change)


@jax.custom_jvp
def _quantile(log_probability: Array) -> Array:
    near = jax.scipy.special.ndtri(jnp.exp(jnp.maximum(log_probability, -700.0)))
    # Where the probability would underflow, the leading terms of the tail's expansion take over.
    twice = -2 * jnp.minimum(log_probability, -700.0)
    return jnp.where(log_probability > -700.0, near, -jnp.sqrt(twice - jnp.log(twice) - 2 * _LOG_ROOT_TWO_PI))


@_quantile.defjvp
def _quantile_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    point = _quantile(*primals)
    return point, tangents[0] * jnp.exp(primals[0] - log_pdf(point, 0.0))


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

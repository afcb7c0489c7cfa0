"""The normal law's log density and log CDF, with derivatives that stay accurate in the tails."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from censjax.core.arrays import Array

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_PIVOT = 4.0


def _scaled_gap(place: float) -> float:
    """(t + pivot) (φ(t) / Φ(-t) - t), where `place` = (t - pivot) / (t + pivot) runs from -1 to 1."""
    t, fraction = _PIVOT * (1 + place) / (1 - place), 0.0
    if t < 1.5:
        return (t + _PIVOT) * (2 * math.exp(-t * t / 2 - _LOG_ROOT_TWO_PI) / math.erfc(t / math.sqrt(2)) - t)
    # Laplace's continued fraction has no cancellation, but converges slowly near zero.
    for depth in range(300, 0, -1):
        fraction = depth / (t + fraction)
    return (t + _PIVOT) * fraction


# One polynomial is right to 1e-14 on the whole half-line, and compiles and runs faster than XLA's erfc.
_GAP_POLYNOMIAL = chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(_scaled_gap), 24)).tolist()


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


def truncated_moments(low: Array, high: Array) -> tuple[Array, Array, Array]:
    """`log_between` of two ends, and the mean and variance of a standard normal between them."""
    sign, bottom, top = _lower_half(low, high)
    log_mass, at_bottom, at_top, gap = _interval(bottom, top)
    return log_mass, sign * (at_bottom - at_top), 1 - at_top * gap + at_bottom * (bottom + 2 * at_top - at_bottom)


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
@jax.jit
def _tail(z: Array) -> tuple[Array, Array, Array]:
    """Return log Φ(z), the ratio φ(z) / Φ(z), and z plus that ratio without cancellation."""
    # Unlike abs, this lets XLA share the work between z and -z.
    below, t = z < 0, jnp.maximum(z, -z)
    place = 1 - 2 * _PIVOT / (t + _PIVOT)
    scaled_gap: Array = _GAP_POLYNOMIAL[-1]
    for coefficient in _GAP_POLYNOMIAL[-2::-1]:
        scaled_gap = scaled_gap * place + coefficient
    gap, log_density = scaled_gap / (t + _PIVOT), -0.5 * t**2 - _LOG_ROOT_TWO_PI
    density = jnp.exp(log_density)
    # These are the odds Φ(-t) / Φ(t), because Φ(-t) = φ(t) / (t + gap).
    odds = density / (t + gap - density)
    divisor = jnp.where(below, t + gap, 1 + odds)
    ratio = jnp.where(below, 1.0, density) * divisor
    # Rounding 1 + odds loses digits, which its remainder puts back.
    value = jnp.where(below, log_density, divisor - 1 - odds) - jnp.log(divisor)
    return value, ratio, jnp.where(below, gap, t + ratio)


@_tail.defjvp
def _tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    (dz,) = tangents
    value, ratio, gap = _tail(*primals)
    return (value, ratio, gap), (ratio * dz, -ratio * gap * dz, (1 - ratio * gap) * dz)

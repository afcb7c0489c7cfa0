"""Integrals over the hidden values of a row, which are jointly normal and lie in a box."""

from collections.abc import Callable, Mapping
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, in_any_lane
from censjax.core.joint.small import Matrix, Vector, cholesky, dot
from censjax.core.normal import log_between, log_pdf, truncated_quantile

Rule = Mapping[str, Array]
"""`nodes` and `node_weights` on (0, 1), and for three or more values the `shift` of the row's lattice."""

# A part of the range whose integrand is this many logs below the peak is left out.
_NEGLIGIBLE = 20.0
_PAIR_POINTS = 64


@cache
def legendre(points: int, unused: int = 0) -> dict[str, np.ndarray]:
    """A Gauss-Legendre rule. With an `unused` node it is another rule of the same shape, to check the first by."""
    nodes, weights = np.polynomial.legendre.leggauss(points - unused)
    return {"nodes": np.pad(nodes + 1, (0, unused), "edge") / 2, "node_weights": np.pad(weights, (0, unused)) / 2}


@cache
def lattice(points: int, dimensions: int) -> np.ndarray:
    """(N, dimensions) the Korobov lattice with the least worst-case error, for the largest prime N <= points."""
    size = next(n for n in range(points, 1, -1) if all(n % d for d in range(2, n)))
    powers = np.array([[pow(a, d, size) for d in range(dimensions)] for a in range(1, size // 2 + 1)])
    candidates = np.arange(size)[:, None] * powers[:, None] % size / size
    errors = np.prod(1 + 6 * (candidates**2 - candidates + 1 / 6), axis=2).mean(axis=1)
    return candidates[np.argmin(errors.round(12))]


def log_box(low: Vector, high: Vector, covariance: Matrix, rule: Rule) -> Array:
    """log P(low < v < high) for v ~ N(0, covariance). It is exact for up to two values."""
    if len(low) > 2:
        return log_integral(None, low, high, cholesky(covariance), rule)
    scales = [jax.lax.rsqrt(covariance[i][i]) for i in range(len(low))]
    ends = [end[i] * scale for i, scale in enumerate(scales) for end in (low, high)]
    return log_between(*ends) if len(low) == 1 else log_pair(*ends, covariance[0][1] * scales[0] * scales[1])


def log_integral(log_f: Callable[[Vector], Array] | None, low: Vector, high: Vector, root: Matrix, rule: Rule) -> Array:
    """log E[f(u); low < root @ u < high] for standard normal u and a lower triangular root. None means f = 1.

    One or two values are integrated by quadrature. Of more, all but the last are drawn in turn from their
    truncated laws (the GHK simulator), at the points of a shifted lattice.
    """
    size = len(low)

    def ends(u: Vector) -> tuple[Array, Array]:
        """Those of the next value, given the earlier ones."""
        i = len(u)
        mean = dot(root[i], u)
        return (low[i] - mean) / root[i][i], (high[i] - mean) / root[i][i]

    def last(u: Vector) -> Array:
        return log_between(*ends(u)) if log_f is None else _quadrature(lambda t: log_f([*u, t]), *ends(u), rule)

    if size == 1:
        return last([])
    if size == 2:
        return _quadrature(lambda t: last([t]), *ends([]), rule)

    # A loop traces the costly draw once, however many values there are.
    slopes = jnp.array([[root[i][j] / root[i][i] if j < i else 0.0 for j in range(size - 1)] for i in range(size - 1)])
    lows, highs = (jnp.array([end[i] / root[i][i] for i in range(size - 1)]) for end in (low, high))

    def simulate(point: Array) -> Array:
        # Folding makes the integrand periodic, on which a lattice converges fastest.
        shares = jnp.abs(2 * ((point + rule["shift"][: size - 1]) % 1) - 1)

        def draw(u: list[Array], step: tuple[Array, ...]) -> tuple[list[Array], Array]:
            place, line, low, high, share = step
            mean = dot(line, u)
            value, log_mass = truncated_quantile(low - mean, high - mean, share)
            return [jnp.where(place == j, value, earlier) for j, earlier in enumerate(u)], log_mass

        steps = np.arange(size - 1), slopes, lows, highs, shares
        u, log_masses = jax.lax.scan(draw, [jnp.zeros(())] * (size - 1), steps)
        return log_masses.sum() + last(u)

    points = lattice(2 * len(rule["nodes"]), size - 1)
    return log_sum(jax.vmap(simulate)(points), 1 / len(points))


def log_sum(logs: Array, weights: Array = 1.0) -> Array:
    """log Σ weights exp(logs), for finite logs. It traces to a fraction of `jax.nn.logsumexp`."""
    peak = jax.lax.stop_gradient(logs).max()
    return peak + jnp.log(jnp.sum(weights * jnp.exp(logs - peak)))


def _quadrature(log_f: Callable[[Array], Array], low: Array, high: Array, rule: Rule) -> Array:
    """log ∫ f(u) φ(u) du from low to high. The nodes go where a scan finds the integrand's mass."""
    points = len(rule["nodes"])
    reach = 3.0 * points
    low, high = (
        jnp.maximum(low, -jnp.sqrt(jnp.minimum(high, 0.0) ** 2 + reach)),
        jnp.minimum(high, jnp.sqrt(jnp.maximum(low, 0.0) ** 2 + reach)),
    )

    def integrand(fractions: Array) -> Array:
        u = low + (high - low) * fractions
        return jax.vmap(log_f)(u) + log_pdf(u, 0.0)

    first: Array = 0.0
    width: Array = 1.0
    grid = np.linspace(0, 1, points // 2)
    for _ in range(2):
        logs = jax.lax.stop_gradient(integrand(first + width * grid))
        matters = logs >= logs.max() - _NEGLIGIBLE
        begin = jnp.maximum(jnp.where(matters, grid, 1.0).min() - grid[1], 0.0)
        end = jnp.minimum(jnp.where(matters, grid, 0.0).max() + grid[1], 1.0)
        first, width = first + width * begin, width * (end - begin)
    return log_sum(integrand(first + width * rule["nodes"]), rule["node_weights"]) + jnp.log(width * (high - low))


@jax.custom_jvp
def log_pair(low: Array, high: Array, other_low: Array, other_high: Array, rho: Array) -> Array:
    """The log probability of a rectangle under the standard bivariate normal law, accurate in the tails too."""
    sd = jnp.sqrt(1 - rho**2)
    # The densest point lies at the centre or on an edge, where it is the clipped conditional mean.
    on_other = [jnp.clip(0.0, other_low, other_high), other_low, other_high]
    firsts = [jnp.clip(0.0, low, high), low, high, *(jnp.clip(rho * v, low, high) for v in on_other)]
    distances = [u**2 + ((jnp.clip(rho * u, other_low, other_high) - rho * u) / sd) ** 2 for u in firsts]
    least = reduce(jnp.minimum, distances)
    radius = jnp.sqrt(least + 3 * _NEGLIGIBLE)
    slope = jnp.where(jnp.abs(rho) < 1e-9, 1e-9, rho)
    reached = (other_low - sd * radius) / slope, (other_high + sd * radius) / slope
    begin = jnp.maximum(jnp.maximum(low, -radius), jnp.minimum(*reached))
    end = jnp.minimum(jnp.minimum(high, radius), jnp.maximum(*reached))

    rule = legendre(_PAIR_POINTS)

    def inner_ends() -> tuple[Array, Array, Array]:
        u = begin + (end - begin) * rule["nodes"]
        return u, (other_low - rho * u) / sd, (other_high - rho * u) / sd

    def in_logs() -> Array:
        u, a, b = inner_ends()
        return log_sum(log_pdf(u, 0.0) + log_between(a, b), rule["node_weights"])

    def directly() -> Array:
        u, a, b = inner_ends()
        sign = jnp.where(a + b > 0, 1.0, -1.0) * 0.5**0.5
        inner = 0.5 * jnp.abs(jax.lax.erfc(sign * a) - jax.lax.erfc(sign * b))
        return jnp.log(jnp.sum(rule["node_weights"] * jnp.exp(log_pdf(u, 0.0)) * inner))

    # Logarithms cost three times as much, and only a probability that could underflow needs them.
    return jax.lax.cond(in_any_lane(least > 600), in_logs, directly) + jnp.log(end - begin)


@log_pair.defjvp
def _log_pair_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each derivative is the density along an edge or at the corners, so no node is differentiated."""
    value, (a, b, c, d, rho) = log_pair(*primals), primals
    sd = jnp.sqrt(1 - rho**2)
    edges = jnp.array([a, b, c, d])
    lows, highs = ((jnp.array(ends) - rho * edges) / sd for ends in ([c, c, a, a], [d, d, b, b]))
    on_edge = log_pdf(edges, 0.0) - value
    slopes = np.array([-1.0, 1.0, -1.0, 1.0]) * jnp.exp(on_edge + log_between(lows, highs))
    # The first two edges hold all four corners.
    corners = jnp.exp(on_edge + log_pdf(highs, 0.0)) - jnp.exp(on_edge + log_pdf(lows, 0.0))
    return value, dot([*slopes, (corners[1] - corners[0]) / sd], tangents)

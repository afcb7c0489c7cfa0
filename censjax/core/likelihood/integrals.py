"""Integrals over the hidden values of a row, which are jointly normal and lie in a box."""

from collections.abc import Callable, Mapping
from functools import cache, reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, in_any_lane
from censjax.core.likelihood.normal import log_between, log_pdf, truncated_moments, truncated_quantile
from censjax.core.likelihood.scalar_algebra import Matrix, Vector, cholesky, dot, times

Rule = Mapping[str, Array]
"""An `integration_rule`. For three or more values it also has the row's `scramble`, a uniform number.

With `picks`, which are uniform numbers too, a statistic is drawn and not averaged.
"""

Weighed = tuple[Array, Array]
"""The log of a mass, with the mean of a vector under it, or None."""

PICKS = 8
"""The uniform numbers that a draw may need: one for each level of its nested sums, and one to offset the nodes."""

# A part of the range whose integrand is this many logs below the peak is left out.
_NEGLIGIBLE = 20.0
_PAIR_POINTS = 64


@cache
def legendre(points: int, unused: int = 0) -> dict[str, np.ndarray]:
    """A Gauss-Legendre rule. With an `unused` node it is another rule of the same shape, to check the first by."""
    nodes, weights = np.polynomial.legendre.leggauss(points - unused)
    return {"nodes": np.pad(nodes + 1, (0, unused), "edge") / 2, "node_weights": np.pad(weights, (0, unused)) / 2}


@cache
def hermite(dimensions: int, points: int = 64) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (Q, dimensions) and weights for a standard normal vector: a product rule, or else Sobol' points."""
    if dimensions > 2:
        from scipy.stats import qmc

        half = qmc.MultivariateNormalQMC(np.zeros(dimensions), seed=0).random(512)
        # Mirroring and whitening make the first three moments exact.
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        return np.r_[half, -half], np.full(2 * len(half), 0.5 / len(half))
    nodes, weights = np.polynomial.hermite_e.hermegauss(points // dimensions)
    products = np.prod(list(product(weights, repeat=dimensions)), axis=1)
    return np.array(list(product(nodes, repeat=dimensions))), products / products.sum()


def integration_rule(points: int, variant: int = 0, seed: int = 0) -> dict[str, np.ndarray]:
    """Nodes and weights on (0, 1), and the multipliers that turn a row's scramble into the shift of its lattice."""
    return legendre(points, min(variant, 1)) | {"strides": np.random.default_rng([seed, variant]).uniform(1e3, 1e4, 8)}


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
        return integrate(None, lambda v: None, low, high, cholesky(covariance), rule)[0]
    scales = [jax.lax.rsqrt(covariance[i][i]) for i in range(len(low))]
    ends = [end[i] * scale for i, scale in enumerate(scales) for end in (low, high)]
    return log_between(*ends) if len(low) == 1 else log_pair(*ends, covariance[0][1] * scales[0] * scales[1])


def integrate(
    log_f: Callable[[Vector], Array] | None,
    statistic: Callable[[Vector], Array],
    low: Vector,
    high: Vector,
    root: Matrix,
    rule: Rule,
) -> Weighed:
    """log E[f(v); low < v < high] for v ~ N(0, root root'), and the statistic under that mass.

    None means f = 1, and the statistic, which may return None, must then be at most quadratic.
    One or two values are integrated by quadrature. Of more, all but the last are drawn in turn from their
    truncated laws (the GHK simulator), at the points of a shifted lattice.
    """
    size = len(low)

    def ends(u: Vector) -> tuple[Array, Array]:
        """Those of the next value, given the earlier ones."""
        i = len(u)
        mean = dot(root[i], u)
        return (low[i] - mean) / root[i][i], (high[i] - mean) / root[i][i]

    def last(u: Vector) -> Weighed:
        def described(t: Array) -> Array:
            return statistic(times(root, [*u, t]))

        if log_f is not None:
            return _quadrature(lambda t: (log_f(times(root, [*u, t])), described(t)), *ends(u), rule, 0)
        if "picks" in rule:
            point, log_mass = truncated_quantile(*ends(u), rule["picks"][0])
            return log_mass, described(point)
        log_mass, mean, variance = truncated_moments(*ends(u))
        # Two points with the right mean and variance average a quadratic exactly.
        sd = jnp.sqrt(jnp.maximum(variance, 1e-20))
        return log_mass, jax.tree.map(lambda a, b: (a + b) / 2, described(mean - sd), described(mean + sd))

    if size == 1:
        return last([])
    if size == 2:
        return _quadrature(lambda t: last([t]), *ends([]), rule, 1)

    # A loop traces the costly draw once, however many values there are.
    slopes = jnp.array([[root[i][j] / root[i][i] if j < i else 0.0 for j in range(size - 1)] for i in range(size - 1)])
    lows, highs = (jnp.array([end[i] / root[i][i] for i in range(size - 1)]) for end in (low, high))

    def simulate(point: Array) -> Weighed:
        # Folding makes the integrand periodic, on which a lattice converges fastest.
        shares = jnp.abs(2 * ((point + rule["scramble"] * rule["strides"][: size - 1]) % 1) - 1)

        def draw(u: list[Array], step: tuple[Array, ...]) -> tuple[list[Array], Array]:
            place, line, low, high, share = step
            mean = dot(line, u)
            value, log_mass = truncated_quantile(low - mean, high - mean, share)
            return [jnp.where(place == j, value, earlier) for j, earlier in enumerate(u)], log_mass

        steps = np.arange(size - 1), slopes, lows, highs, shares
        u, log_masses = jax.lax.scan(draw, [jnp.zeros(())] * (size - 1), steps)
        log_mass, described = last(u)
        return log_masses.sum() + log_mass, described

    points = lattice(2 * len(rule["nodes"]), size - 1)
    logs, described = jax.vmap(simulate)(points)
    return weighed_sum(logs, 1 / len(points), described, rule, 1)


def weighed_sum(logs: Array, weights: Array, described: Array, rule: Rule, level: int) -> Weighed:
    """Add up some masses (N,), and average or draw among their statistics (N, m)."""
    total = log_sum(logs, weights)
    if described is None:
        return total, None
    shares = weights * jnp.exp(logs - total)
    if "picks" in rule:
        return total, described[jnp.sum(jnp.cumsum(shares)[:-1] < rule["picks"][level])]
    return total, shares @ described


def log_sum(logs: Array, weights: Array = 1.0) -> Array:
    """log Σ weights exp(logs), for finite logs. It traces to a fraction of `jax.nn.logsumexp`."""
    peak = jax.lax.stop_gradient(logs).max()
    return peak + jnp.log(jnp.sum(weights * jnp.exp(logs - peak)))


def _quadrature(f: Callable[[Array], Weighed], low: Array, high: Array, rule: Rule, level: int) -> Weighed:
    """log ∫ f(u) φ(u) du from low to high. The nodes go where a scan finds the integrand's mass."""
    points = len(rule["nodes"])
    reach = 3.0 * points
    low, high = (
        jnp.maximum(low, -jnp.sqrt(jnp.minimum(high, 0.0) ** 2 + reach)),
        jnp.minimum(high, jnp.sqrt(jnp.maximum(low, 0.0) ** 2 + reach)),
    )

    def integrand(fractions: Array) -> Weighed:
        u = low + (high - low) * fractions
        logs, described = jax.vmap(f)(u)
        return logs + log_pdf(u, 0.0), described

    first: Array = 0.0
    width: Array = 1.0
    grid = np.linspace(0, 1, points // 2)
    for _ in range(2):
        logs = jax.lax.stop_gradient(integrand(first + width * grid)[0])
        matters = logs >= logs.max() - _NEGLIGIBLE
        begin = jnp.maximum(jnp.where(matters, grid, 1.0).min() - grid[1], 0.0)
        end = jnp.minimum(jnp.where(matters, grid, 0.0).max() + grid[1], 1.0)
        first, width = first + width * begin, width * (end - begin)
    logs, described = integrand(first + width * rule["nodes"])
    total, described = weighed_sum(logs, rule["node_weights"], described, rule, level)
    return total + jnp.log(width * (high - low)), described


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

"""The flexible law of one variable v, given the rest of its row.

    g((v - location) / scale) is standard normal

g is a rising natural cubic spline through the origin. Its slope is a B-spline whose coefficients are bounded
exponentials of the shape parameters. So a shape of zero is the normal law, and the distribution function is closed.

A row's indices are `location`, `log_scale`, `shape_0` and so on, and `eta` if it may be censored independently. Its
columns are the ends `low` and `high`, which are equal where v is seen, and `pile` as in `Recorded`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, Scalars, unpack
from censjax.core.likelihood.integrals import legendre
from censjax.core.likelihood.normal import log_between, log_cdf, log_pdf
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.recorded import FAR

SHAPE_SIZE = 12
"""The parameters of a shape. Its prior leaves few of them free in a small sample, and all in a large one."""

KNOT_PLACES = np.linspace(-2.1, 2.1, SHAPE_SIZE + 1)
"""On a scale that stretches the middle of the law, where most rows lie."""

_KNOTS = 1.5 * np.sinh(KNOT_PLACES)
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


def _cubes() -> np.ndarray:
    """The matrix that turns the slope's coefficients into those of the cubes (t - knot)₊³."""
    # The second derivative is piecewise linear, and zero from the outer knots on.
    changes = 2 * np.diff(np.eye(SHAPE_SIZE), axis=0) / (_KNOTS[2:] - _KNOTS[:-2])[:, None]
    third = np.diff(np.pad(changes, ((1, 1), (0, 0))), axis=0) / np.diff(_KNOTS)[:, None]
    return np.diff(third, axis=0, prepend=0.0) / 6


_CUBES = _cubes()
_AT_ORIGIN = np.maximum(-_KNOTS[:-1], 0.0) ** 3


def slopes_of(shape: Array) -> tuple[Array, Array, Array]:
    """The coefficients of g's slope, with their first and second derivatives in the shape parameters."""
    xp = namespace(shape)
    bounded = xp.tanh(shape / _MOST_LOG_SLOPE)
    slopes, rate = xp.exp(_MOST_LOG_SLOPE * bounded), 1 - bounded**2
    return slopes, slopes * rate, slopes * rate * (rate - 2 * bounded / _MOST_LOG_SLOPE)


def basis(t: Array, order: int) -> Array:
    """(SHAPE_SIZE, B) takes the slope's coefficients to that derivative of g, at t (B,)."""
    xp, (first, *_, last) = namespace(t), np.eye(SHAPE_SIZE)[..., None]
    inner = xp.minimum(t, _KNOTS[-1])
    past = xp.maximum(inner - _KNOTS[:-1, None], 0.0)
    if order == 0:
        return _CUBES.T @ (past * past * past - _AT_ORIGIN[:, None]) + first * inner + last * (t - inner)
    if order == 1:
        return 3 * _CUBES.T @ (past * past) + first
    return 6 * _CUBES.T @ (past if order == 2 else 1.0 * ((past > 0) & (t < _KNOTS[-1])))


class Shape(NamedTuple):
    """g, by its slopes in the two tails and its coefficients on the cubes."""

    left: Array
    right: Array
    cubes: Array

    @classmethod
    def of(cls, at: Scalars) -> "Shape":
        slopes = slopes_of(jnp.array(numbered(at, "shape")))[0]
        return cls(slopes[0], slopes[-1], _CUBES @ slopes)

    def at(self, t: Array) -> tuple[Array, Array]:
        """g and its slope."""
        inner = jnp.minimum(t, _KNOTS[-1])
        past = jnp.maximum(inner[..., None] - _KNOTS[:-1], 0.0)
        value = self.left * inner + past**3 @ self.cubes - _AT_ORIGIN @ self.cubes + self.right * (t - inner)
        return value, self.left + 3 * past**2 @ self.cubes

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
        grid = np.r_[-FAR, _KNOTS, FAR]
        heights = jax.lax.stop_gradient(self.at(grid)[0])
        return grid[0] + jnp.clip((u - heights[:-1]) / jnp.diff(heights), 0.0, 1.0) @ np.diff(grid)


@dataclass(frozen=True)
class LawRow:
    """The log-likelihood of a value that is seen or `hidden`, near the parameters of its `Expansion`.

    It needs two quantities: g at each end or, for a seen value, g and its slope. Each comes as its expansion in t,
    whose first two coefficients are linear indices. So the row's program is small, and the same for every shape.
    """

    hidden: bool

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        gaps = (t - row[f"t_{i}"] for i, t in enumerate(_standardised(at, row)))
        first, second = (
            at[f"level_{i}"] + gap * (at[f"rise_{i}"] + gap * row[f"bend_{i}"] / 2) for i, gap in enumerate(gaps)
        )
        if self.hidden:
            return _log_hidden(first, second, at, row)
        escape = 0.0 if (eta := _eta(at, row)) is None else log_cdf(eta)
        return escape + log_pdf(first, 0.0) + jnp.log(second) - _log_scale(at)


class Expansion(NamedTuple):
    """The assembler's arguments for a `LawRow`, with the derivatives of its parameters in the law's own."""

    arguments: tuple[LawRow, ParameterLayout, Array, Block]
    jacobian: Array
    curvature: Array

    @classmethod
    def of(cls, hidden: bool, layout: ParameterLayout, params: Array, block: Block) -> "Expansion":
        """The last index of the law's `layout` is `shape`. This runs in NumPy or traced."""
        xp, parts, linear = namespace(params, block), layout.split(params), layout.indices[:-1]
        at = {index.name: parts[index.name] @ block.designs[index.design] for index in linear}
        designs, columns, (slopes, rises, bends) = dict(block.designs), dict(block.columns), slopes_of(parts["shape"])
        for i, t in enumerate(_standardised(at, columns)):
            level, rise, bend = (basis(t, order + (i and not hidden)) for order in range(3))
            designs |= {f"level_{i}": level, f"rise_{i}": rise}
            columns |= {f"t_{i}": t, f"bend_{i}": slopes @ bend}
        added = [Index(name, name, SHAPE_SIZE) for name in designs if name not in block.designs]
        source = np.r_[: layout.size - SHAPE_SIZE, np.tile(np.arange(layout.size)[-SHAPE_SIZE:], len(added))]
        own, rows = xp.append(params[:-SHAPE_SIZE], slopes), Block(designs, columns, block.weights, {})
        picks, ones = np.eye(layout.size)[source], np.ones(layout.size - SHAPE_SIZE)
        derivatives = picks * xp.append(ones, rises), picks * xp.append(0 * ones, bends)
        return cls((LawRow(hidden), ParameterLayout((*linear, *added)), own[source], rows), *derivatives)

    def in_own_terms(self, packed: Array) -> Array:
        """Carry the result of `block_derivatives` over to the law's parameters."""
        xp, (value, gradient, hessian) = namespace(packed), unpack(packed, self.arguments[1])
        hessian = self.jacobian.T @ hessian @ self.jacobian + xp.diag(gradient @ self.curvature)
        return xp.concatenate([value[None], gradient @ self.jacobian, hessian.ravel()])


def hidden_law(at: Scalars, row: Scalars) -> Nodes:
    """The law of a hidden value, given what its row records."""
    shape, (low, high) = Shape.of(at), _standardised(at, row)
    t, chances = shape.between(low, high)
    if _eta(at, row) is not None:
        lost, anywhere = (
            jnp.exp(_log_lost(at, row) - _log_hidden(shape.at(low)[0], shape.at(high)[0], at, row)),
            shape.between(-FAR, FAR),
        )
        t, chances = jnp.append(t, anywhere.values), jnp.append((1 - lost) * chances, lost * anywhere.chances)
    return Nodes(at["location"] + jnp.exp(_log_scale(at)) * t, chances)


def prior_mean(at: Scalars) -> Array:
    """The mean of the variable, before its own record is known."""
    return at["location"] + jnp.exp(_log_scale(at)) * Shape.of(at).between(-FAR, FAR).mean


def _log_scale(at: Scalars) -> Array:
    xp, square = namespace(at["log_scale"]), (at["log_scale"] / _MOST_LOG_SCALE) ** 2
    return at["log_scale"] / xp.sqrt(xp.sqrt(1 + square**2))


def _standardised(at: Scalars, row: Scalars) -> tuple[Array, Array]:
    precision = namespace(at["log_scale"]).exp(-_log_scale(at))
    return (row["low"] - at["location"]) * precision, (row["high"] - at["location"]) * precision


def _log_hidden(bottom: Array, top: Array, at: Scalars, row: Scalars) -> Array:
    """The log chance of a hidden row, given g at its ends."""
    beyond, eta = log_between(bottom, top), _eta(at, row)
    return beyond if eta is None else jnp.logaddexp(log_cdf(eta) + beyond, _log_lost(at, row))


def _log_lost(at: Scalars, row: Scalars) -> Array:
    return log_cdf(-jnp.where(row["pile"] > 0, _eta(at, row), FAR))


def _eta(at: Scalars, row: Scalars) -> Array:
    """The probit index of escaping independent censoring, or None. A column of that name fixes it."""
    return at.get("eta", row.get("eta"))

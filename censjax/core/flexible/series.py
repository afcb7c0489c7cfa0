"""The curves that a flexible law adds to a row's linear columns, and the prior that keeps them steady."""

from typing import NamedTuple

import numpy as np

from censjax.core.arrays import Array, namespace, repeat
from censjax.core.flexible.law import spline

# Beyond so many standard deviations, squares and products go on as lines.
_STRAIGHT = 3.0
_MOST_TERMS = 64
_MOST_DEGREE = 8
_SHAPE_STEPS = (200, 15_000, 1_000_000)
_SMOOTHING_STEPS = 50


class Sizes(NamedTuple):
    """How rich a series is.

    Attributes:
        terms: the most columns that one kind of curve may add.
        degree: of the polynomials in each bounded variable.
        shape: the parameters of the shape.
    """

    terms: int
    degree: int
    shape: int

    @classmethod
    def of(cls, rows: int) -> "Sizes":
        # Each size of shape has its own program for the means, so it grows in a few long steps.
        shape = 8 + 4 * sum(rows >= step for step in _SHAPE_STEPS)
        return cls(min(int(rows**0.5), _MOST_TERMS), min(int(rows**0.2), _MOST_DEGREE), shape)


def curves(linear: Array, measured: Array, sizes: Sizes) -> tuple[Array, Array]:
    """Columns of the second degree, and of higher ones. Recoding the controls only rotates them.

    Args:
        linear: (k, B) whitened, without the constant.
        measured: (c, B) standardised: the variable's fitted index, and then each continuous column.
    """
    xp, rows = namespace(linear, measured), linear.shape[1]
    clipped, bounded = xp.clip(measured, -_STRAIGHT, _STRAIGHT), measured / xp.sqrt(measured**2 + 4)

    def affordable(columns: Array, each: int) -> Array:
        """All the columns, or the index alone, or none. No choice among the controls can then depend on their order."""
        return columns if len(columns) * each <= sizes.terms else columns[: int(each <= sizes.terms)]

    products = (affordable(clipped, len(linear))[:, None] * linear).reshape(-1, rows)
    chebyshev = [affordable(bounded, sizes.degree - 1) ** 0, affordable(bounded, sizes.degree - 1)]
    for _ in range(sizes.degree - 1):
        chebyshev.append(2 * chebyshev[1] * chebyshev[-1] - chebyshev[-2])
    return xp.concatenate([clipped * (2 * measured - clipped), products]), xp.concatenate([linear[:0], *chebyshev[2:]])


def shape_precision(size: int) -> np.ndarray:
    """The prior of a shape, at unit scale: each tail has its own trend, about which the shape wanders smoothly."""
    places = (spline(size).places[1:] + spline(size).places[:-1]) / 2
    gaps = np.subtract.outer(places, places)
    sides = np.maximum(np.outer([-1, 1], places), 0.0)
    kernel = sides.T @ sides + (sides**2).T @ sides**2 / 4 + np.exp(-2 * gaps**2) / 4
    # The level of the shape would only repeat the scale.
    centring = np.eye(size) - (bulk := np.exp(-2 * places**2)) / bulk.sum()
    return np.linalg.inv(centring @ (kernel + 0.02 * np.eye(size)) @ centring.T + 0.01)


def prior_variances(
    information: Array, pull: Array, penalties: Array, ranks: Array, least: Array, most: Array
) -> Array:
    """The variances (G,) of the groups of parameters that make the data likeliest, within their bounds.

    This is Fellner and Schall's update, on the log-likelihood `pull @ θ - θ @ information @ θ / 2`.

    Args:
        penalties: (G, p, p) each group's prior precision at unit variance, whose ranks are `ranks`.
    """
    xp = namespace(information)

    def update(variances: Array) -> Array:
        covariance = xp.linalg.inv(information + xp.tensordot(1 / variances, penalties, 1))
        params = covariance @ pull
        used = ranks - xp.sum(penalties * covariance, axis=(1, 2)) / variances
        return xp.clip(penalties @ params @ params / xp.maximum(used, 1e-3), least, most)

    return repeat(xp, lambda _: xp.asarray(True), update, xp.asarray(most), _SMOOTHING_STEPS)

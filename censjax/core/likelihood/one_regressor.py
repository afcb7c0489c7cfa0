"""The closed-form rows of Rigobon and Stoker's equation 53, which run 1.5 times as fast as the general ones.

    y = βx + W'γ + ε,   x = Z'θ + v,   x is also hidden when Q'η + s < 0

Each takes a piece, or several components at once, and Q'η if the model has one.
"""

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.normal import log_cdf, log_pdf
from censjax.core.likelihood.pieces import Piece


def seen_row(piece: Piece, eta: Array | None, row: Scalars, with_outcome: bool) -> Array:
    """The density of (y, x), times the chance of escaping independent censoring."""
    x = row["x"][0]
    value = log_pdf(x - piece.mean[0], piece.log_diagonal[0]) + (0.0 if eta is None else log_cdf(eta))
    return value + log_pdf(row["y"] - piece.intercept - piece.slopes[0] * x, piece.log_sd) if with_outcome else value


def hidden_row(piece: Piece, eta: Array | None, row: Scalars, with_outcome: bool) -> Array:
    """The density of y, times the chance given y that x is hidden at this row's limit."""
    value, mean, log_sd = 0.0, piece.mean[0], piece.log_diagonal[0]
    if with_outcome:
        beta, variance_v = piece.slopes[0], jnp.exp(2 * log_sd)
        variance_y = beta**2 * variance_v + jnp.exp(2 * piece.log_sd)
        residual = row["y"] - piece.intercept - beta * mean
        log_sd_y = 0.5 * jnp.log(variance_y)
        value, mean = log_pdf(residual, log_sd_y), mean + beta * variance_v / variance_y * residual
        log_sd = log_sd + piece.log_sd - log_sd_y
    beyond = log_cdf(row["x_side"][0] * (mean - row["x"][0]) * jnp.exp(-log_sd))
    if eta is None:
        return value + beyond
    by_limit = log_cdf(eta) + beyond
    return value + jnp.where(row["x_pile"][0] > 0, jnp.logaddexp(log_cdf(-eta), by_limit), by_limit)

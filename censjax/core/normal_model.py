"""The row functions of the normal censored-regressor model (Rigobon and Stoker, equation 53).

    y = βx + W'γ + ε,   x = Z'θ + v,   x is also hidden when Q'η + s < 0

The indices are `beta`, `gamma` (W'γ), `theta` (Z'θ), the two log standard deviations and, in the mixed
model, `eta` (Q'η). The columns are `y`, `x` (a hidden row's limit), `side` (-1 below, +1 above) and
`pile` (1 at the limit where independently censored rows are recorded).
"""

from collections.abc import Mapping

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.assembler import Index, Layout
from censjax.core.normal import log_cdf, log_pdf

Scalars = Mapping[str, Array]


def normal_layout(designs: Mapping[str, str], sizes: Mapping[str, int]) -> Layout:
    """Order the parameters with the outcome equation first.

    Args:
        designs: the name of the design behind `gamma`, `theta` and, if the model is mixed, `eta`.
        sizes: each design's number of columns.
    """
    linear = [Index(name, designs[name], sizes[designs[name]]) for name in ("gamma", "theta", "eta") if name in designs]
    return Layout((Index("beta"), *linear, Index("log_sigma_e"), Index("log_sigma_v")))


def seen_row(at: Scalars, row: Scalars) -> Array:
    """The density of (y, x), times the chance of escaping independent censoring."""
    outcome = log_pdf(row["y"] - at["gamma"] - at["beta"] * row["x"], at["log_sigma_e"])
    regressor = log_pdf(row["x"] - at["theta"], at["log_sigma_v"])
    # The paper omits this last term, without which the density does not integrate to one.
    return outcome + regressor + (log_cdf(at["eta"]) if "eta" in at else 0.0)


def hidden_row(at: Scalars, row: Scalars) -> Array:
    """The density of y, times the chance given y that x is hidden at this row's limit."""
    beta, variance_v = at["beta"], jnp.exp(2 * at["log_sigma_v"])
    variance_y = beta**2 * variance_v + jnp.exp(2 * at["log_sigma_e"])
    log_sd_y = 0.5 * jnp.log(variance_y)
    residual = row["y"] - at["gamma"] - beta * at["theta"]

    mean_given_y = at["theta"] + beta * variance_v / variance_y * residual
    precision_given_y = jnp.exp(log_sd_y - at["log_sigma_v"] - at["log_sigma_e"])
    beyond = log_cdf(row["side"] * (mean_given_y - row["x"]) * precision_given_y)
    return log_pdf(residual, log_sd_y) + log_chance_hidden(beyond, at, row)


def log_chance_hidden(log_beyond: Array, at: Scalars, row: Scalars) -> Array:
    """Add independent censoring, if the model has it, to the log chance of lying beyond the limit."""
    if "eta" not in at:
        return log_beyond
    by_limit = log_cdf(at["eta"]) + log_beyond
    return jnp.where(row["pile"] > 0, jnp.logaddexp(log_cdf(-at["eta"]), by_limit), by_limit)

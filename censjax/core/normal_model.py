"""The row functions of the normal censored-regressor model (Rigobon and Stoker, equation 53).

    y = βx + W'γ + ε,   x = Z'θ + v,   x is also hidden when Q'η + s < 0

The indices are `beta`, `gamma` (W'γ), `theta` (Z'θ), the two log standard deviations and, in the mixed
model, `eta` (Q'η). The columns are `y`, `x` (a hidden row's limit), `side` (-1 below, +1 above) and
`pile` (1 at the limit where independently censored rows are recorded). A column `eta` fixes that index.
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
            A log standard deviation that is given a design is linear in it.
        sizes: each design's number of columns.
    """
    names = ("beta", "gamma", "theta", *(["eta"] if "eta" in designs else []), "log_sigma_e", "log_sigma_v")
    return Layout(tuple(Index(n, designs[n], sizes[designs[n]]) if n in designs else Index(n) for n in names))


def outcome_row(at: Scalars, row: Scalars) -> Array:
    """The density of y given a seen x. It is all that counts when the law of x is left free (Proposition 2)."""
    return log_pdf(row["y"] - at["gamma"] - at["beta"] * row["x"], at["log_sigma_e"])


def seen_regressor_row(at: Scalars, row: Scalars) -> Array:
    """The density of x, times the chance of escaping independent censoring."""
    eta = escape_index(at, row)
    # The paper omits this last term, without which the density does not integrate to one.
    return log_pdf(row["x"] - at["theta"], at["log_sigma_v"]) + (0.0 if eta is None else log_cdf(eta))


def hidden_regressor_row(at: Scalars, row: Scalars) -> Array:
    """The chance that x is hidden at this row's limit. With `seen_regressor_row` it makes a tobit for x."""
    return _log_chance_hidden(at["theta"], at["log_sigma_v"], at, row)


def seen_row(at: Scalars, row: Scalars) -> Array:
    """The density of (y, x), times the chance of escaping independent censoring."""
    return outcome_row(at, row) + seen_regressor_row(at, row)


def hidden_row(at: Scalars, row: Scalars) -> Array:
    """The density of y, times the chance given y that x is hidden at this row's limit."""
    log_density, mean, log_sd = given_outcome(at, row)
    return log_density + _log_chance_hidden(mean, log_sd, at, row)


def given_outcome(at: Scalars, row: Scalars) -> tuple[Array, Array, Array]:
    """The log density of y, and the mean and log standard deviation of x given y."""
    beta, variance_v = at["beta"], jnp.exp(2 * at["log_sigma_v"])
    variance_y = beta**2 * variance_v + jnp.exp(2 * at["log_sigma_e"])
    log_sd_y = 0.5 * jnp.log(variance_y)
    residual = row["y"] - at["gamma"] - beta * at["theta"]
    mean = at["theta"] + beta * variance_v / variance_y * residual
    return log_pdf(residual, log_sd_y), mean, at["log_sigma_v"] + at["log_sigma_e"] - log_sd_y


def escape_index(at: Scalars, row: Scalars) -> Array | None:
    """Q'η, estimated or fixed, or None if the model has no independent censoring."""
    return at.get("eta", row.get("eta"))


def _log_chance_hidden(mean: Array, log_sd: Array, at: Scalars, row: Scalars) -> Array:
    beyond, eta = log_cdf(row["side"] * (mean - row["x"]) * jnp.exp(-log_sd)), escape_index(at, row)
    if eta is None:
        return beyond
    by_limit = log_cdf(eta) + beyond
    return jnp.where(row["pile"] > 0, jnp.logaddexp(log_cdf(-eta), by_limit), by_limit)

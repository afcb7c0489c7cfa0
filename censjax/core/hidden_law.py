"""What a fitted normal or mixture law says about one row's hidden x (Rigobon and Stoker, equations 37 to 44)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.mixture import components
from censjax.core.normal import log_cdf, log_pdf, mills
from censjax.core.normal_model import Scalars, escape_index, given_outcome
from censjax.core.normal_search import NEVER_CENSORED

# A depth at which a limit cuts off nothing, to the last bit.
_UNCUT = 40.0


class HiddenLaw(NamedTuple):
    """The law of a hidden x, as a mixture of truncated normal pieces. Each field has one value a piece.

    A piece is `mean - side * sd * t`, with t standard normal below `depth`. The first half of the pieces
    lie beyond the limit, and the second half were hidden independently of their value.
    """

    log_mass: Array
    mean: Array
    sd: Array
    depth: Array

    def moments(self, side: Array) -> tuple[Array, Array]:
        """The mean and variance."""
        weights, ratio = jax.nn.softmax(self.log_mass), mills(self.depth)
        means = self.mean + side * self.sd * ratio
        mean = weights @ means
        return mean, weights @ (self.sd**2 * (1 - ratio * (ratio + self.depth)) + (means - mean) ** 2)


def hidden_law(at: Scalars, row: Scalars) -> HiddenLaw:
    """The law of x given the other regressors and that it is hidden. Its masses add up to the chance of that."""
    log_weights, each = components(at)
    return _pieces(log_weights, each["theta"], each["log_sigma_v"], at, row)


def hidden_law_given_outcome(at: Scalars, row: Scalars) -> HiddenLaw:
    log_weights, each = components(at)
    log_density, mean, log_sd = given_outcome(each, row)
    return _pieces(log_weights + log_density, mean, log_sd, at, row)


def hidden_moments(at: Scalars, row: Scalars) -> tuple[Array, Array]:
    """g1 of equation 43, and the variance of x around it."""
    return hidden_law(at, row).moments(row["side"])


def hidden_mean(at: Scalars, row: Scalars) -> Array:
    return hidden_moments(at, row)[0]


def hidden_mean_given_outcome(at: Scalars, row: Scalars) -> Array:
    return hidden_law_given_outcome(at, row).moments(row["side"])[0]


def censoring_functions(at: Scalars, row: Scalars) -> dict[str, Array]:
    """P, R, p, g0, g1 and Ψ for a row whose x is seen between the columns `low` and `high`, which may be infinite."""
    log_weights, each = components(at)
    mean, sd, eta = each["theta"], jnp.exp(each["log_sigma_v"]), _escape(at, row)
    low, high = (jnp.clip((row[end] - mean) / sd, -1e6, 1e6) for end in ("low", "high"))

    def average(log_masses: Array, means: Array) -> Array:
        return jax.nn.softmax(log_masses) @ means

    # Reflecting the interval into the lower tail keeps the digits of its probability.
    near, far = jnp.minimum(high, -low), jnp.minimum(low, -high)
    log_inside = log_cdf(near) + jnp.log(-jnp.expm1(log_cdf(far) - log_cdf(near)))
    pull = jnp.exp(log_pdf(low, 0.0) - log_inside) - jnp.exp(log_pdf(high, 0.0) - log_inside)

    log_tails = jnp.concatenate([log_weights + log_cdf(low), log_weights + log_cdf(-high)])
    tail_means = jnp.concatenate([mean - sd * mills(low), mean + sd * mills(-high)])
    log_hidden = jnp.append(log_cdf(eta) + log_tails, log_cdf(-eta))
    return {
        "P": jnp.exp(log_tails).sum(),
        "R": jnp.exp(log_cdf(-eta)),
        "p": jnp.exp(log_hidden).sum(),
        "g0": average(log_weights + log_inside, mean + sd * pull),
        "g1": average(log_hidden, jnp.append(tail_means, at["theta"])),
        "Psi": jax.nn.softmax(log_hidden)[:-1].sum(),
    }


def _escape(at: Scalars, row: Scalars) -> Array:
    eta = escape_index(at, row)
    return jnp.asarray(NEVER_CENSORED) if eta is None else eta


def _pieces(log_weights: Array, mean: Array, log_sd: Array, at: Scalars, row: Scalars) -> HiddenLaw:
    sd, eta = jnp.exp(log_sd), _escape(at, row)
    depth = row["side"] * (mean - row["x"]) / sd
    beyond = HiddenLaw(log_weights + log_cdf(eta) + log_cdf(depth), mean, sd, depth)
    log_independent = log_cdf(-jnp.where(row["pile"] > 0, eta, NEVER_CENSORED))
    anywhere = HiddenLaw(log_weights + log_independent, mean, sd, jnp.full_like(depth, _UNCUT))
    return jax.tree.map(jnp.append, beyond, anywhere)

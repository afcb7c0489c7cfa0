"""Row functions for what a fitted law says about hidden values, in internal units."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.normal import log_cdf, truncated_moments
from censjax.core.likelihood.pieces import Piece, by_component, escape_indices
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.rows import Row, ends_of
from censjax.core.likelihood.scalar_algebra import Vector, dot

# With so many nodes, the mean of the draws is within a hundredth of a standard deviation of the law's.
_DRAW_NODES = 64


def without_outcome(row: Row) -> Row:
    return Row(replace(row.model, explains_outcome=False), row.hidden, False)


@dataclass(frozen=True)
class RegressorMoments:
    """The means of the regressors and then of their squares, (2 K,), given the rest of the row."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        return self.row.weigh(at, columns, lambda _, x: jnp.array([*x, *(value**2 for value in x)]), quadratic=True)[1]


@dataclass(frozen=True)
class RegressorMean:
    """That of the first regressor."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        return RegressorMoments(self.row)(at, columns)[0]


@dataclass(frozen=True)
class OutcomeMean:
    """The mean of the outcome, uncensored, given the regressors as they are recorded."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        model = self.row.model

        def mean(piece: Piece, x: Vector) -> Array:
            return model.family.mean(piece.outcome_index(model, x, columns), piece.log_sd)[None]

        linear = model.family.has_units and model.closed_form
        return without_outcome(self.row).weigh(at, columns, mean, quadratic=linear)[1][0]


@dataclass(frozen=True)
class OutcomeVariance:
    """That of a continuous outcome with a normal error, given the regressors as they are recorded."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        model = self.row.model

        def moments(piece: Piece, x: Vector) -> Array:
            index = piece.outcome_index(model, x, columns)
            return jnp.array([index, index**2 + jnp.exp(2 * piece.log_sd)])

        first, second = without_outcome(self.row).weigh(at, columns, moments, quadratic=model.closed_form)[1]
        return second - first**2


@dataclass(frozen=True)
class Draw:
    """The regressors and the outcome (K + 1,), drawn given the rest of the row by its column `picks`.

    The column `y_fit` is what the scaling took out of the outcome.
    """

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        model, picks, count = self.row.model, columns["picks"], _DRAW_NODES

        def described(piece: Piece, x: Vector) -> Array:
            return jnp.array([*x, piece.outcome_index(model, x, columns), piece.log_sd, piece.opened[-1]])

        # Evenly spaced nodes at a random offset can fall anywhere, where a fixed rule would repeat a few values.
        rule = {"nodes": (jnp.arange(count) + picks[-1]) / count, "node_weights": jnp.full(count, 1 / count)}
        *x, index, log_sd, opened = self.row.weigh(at, {**columns, **rule}, described, quadratic=True)[1]
        y = columns["y"]
        if self.row.outcome_hidden and model.family.censorable and not model.family.is_time:
            y = model.family.quantile(*ends_of(columns, "y", ..., opened, model.family.far), index, log_sd, picks[-2])
        return jnp.array([*x, y + columns["y_fit"]])


@dataclass(frozen=True)
class MarginalLaw:
    """The weights, means and standard deviations (3, C) of one regressor's components, given the uncensored ones."""

    model: Model
    regressor: int

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        (log_weights, piece), j = by_component(self.model, at, columns), self.regressor
        parts = jnp.exp(log_weights), piece.mean[j], jnp.sqrt(dot(piece.root[j], piece.root[j]))
        return jnp.array(jnp.broadcast_arrays(*map(jnp.atleast_1d, parts)))


class CensoringFunctions(MarginalLaw):
    """P, R, p, g0, g1 and Ψ (equations 37 to 44) of a regressor that is seen between the columns `low` and `high`."""

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        weights, mean, sd = super().__call__(at, columns)
        low, high = (jnp.clip((columns[end] - mean) / sd, -FAR, FAR) for end in ("low", "high"))
        eta, outer = escape_indices(self.model, at, columns).get(self.regressor, FAR), jnp.full_like(low, 2 * FAR)
        # The three lines are the lower tail, the upper tail and the range between.
        log_masses, means, _ = truncated_moments(jnp.array([-outer, high, low]), jnp.array([low, outer, high]))
        log_masses, means = log_masses + jnp.log(weights), mean + sd * means
        log_hidden = jnp.append(log_cdf(eta) + log_masses[:2], log_cdf(-eta))
        chances = [jnp.exp(logs).sum() for logs in (log_masses[:2], log_hidden[-1], log_hidden)]
        shares = jax.nn.softmax(log_hidden)
        g0, g1 = jax.nn.softmax(log_masses[2]) @ means[2], shares @ jnp.append(means[:2], weights @ mean)
        return jnp.array([*chances, g0, g1, shares[:-1].sum()])

"""The joint model from which hidden values are drawn.

Each of K variables t has a normal score z. The scores are jointly normal, with means that are linear in the complete
columns. A continuous variable is a skewed function of its score, and a binary one says whether its score is positive.
The outcome follows its family, with an index η that is any sum of products of functions of the variables.

Nothing that is seen shows how far the values beyond a limit lie from it. So each such tail has a stretch, which has a
prior of its own and which only the outcome can inform.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.imputation.margins import Margin
from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.families import Family

TABLE_POINTS = 2048
"""A function of a variable is held at so many evenly spaced values, between which it is taken as straight."""


class Slots(NamedTuple):
    """The factors (..., order) of some columns: each one's variable and table. Table 0 is the constant 1."""

    variables: Array
    tables: Array

    def holding(self, variable: int) -> Array:
        """Which columns hold a variable."""
        return ((self.variables == variable) & (self.tables > 0)).any(axis=-1)


class Gaps(NamedTuple):
    """The hidden values (k, M) of k variables. Padding has the row n, which is out of range.

    Attributes:
        low, high: the ends between which each score lies.
        tails: each one's stretch, or the number of stretches if it has none.
        columns: (k, c) those of the design that hold the variable. Padding is out of range.
    """

    variables: Array
    rows: Array
    low: Array
    high: Array
    tails: Array
    limits: Array
    margins: Margin
    columns: Array


class Problem(NamedTuple):
    """All the arrays of an imputation. Variables are in units in which their tables run from 0 to 1.

    Attributes:
        controls: (n, q) whitened.
        weights: (n,) scaled so that they add up to the effective number of rows.
        bases: (n, p) what multiplies each column's factors.
        tables: (T, TABLE_POINTS).
        whitener: (p, r) takes the outcome's r parameters to the columns' coefficients.
        continuous, binary: None if there is no such variable.
        outcome: the columns (..., n) that the family reads, with `known`, `offset` and, if any is hidden, `hidden`,
            `low` and `high`.
        doubt: the prior standard deviations of those r, the log stretches and the family's further parameters.
    """

    controls: Array
    weights: Array
    bases: Array
    slots: Slots
    tables: Array
    whitener: Array
    continuous: Gaps | None
    binary: Gaps | None
    outcome: dict[str, Array]
    doubt: Array
    clusters: Clusters | None

    def factors(self, values: Array, slots: Slots) -> Array:
        """(m, c) the products of the factors of c columns, given the `values` (m, c, order) of their variables."""
        place = values * (TABLE_POINTS - 1)
        below = jnp.clip(place.astype(jnp.int32), 0, TABLE_POINTS - 2)
        flat, first = self.tables.ravel(), slots.tables * TABLE_POINTS + below
        left, right = (flat.at[first + step].get(mode="promise_in_bounds") for step in (0, 1))
        return jnp.prod(left + (place - below) * (right - left), axis=-1)

    def design(self, values: Array) -> Array:
        """(n, p)."""
        return self.bases * self.factors(values[:, self.slots.variables], self.slots)

    def parts(self, family: Family, params: Array) -> tuple[Array, Array, dict[str, Array]]:
        """The columns' coefficients (p,), the log stretches, and the family's further parameters by name."""
        width, names = self.whitener.shape[1], further_names(family)
        stretches, further = jnp.split(params[width:], [len(params) - width - len(names)])
        return self.whitener @ params[:width], stretches, dict(zip(names, further, strict=True))


def further_names(family: Family) -> list[str]:
    """The outcome's parameters beside its coefficients."""
    return ["log_sigma_e"] * family.has_units + [f"baseline_{k}" for k in range(family.traits)]


def _log_likelihood(family: Family, at: Scalars, row: Scalars, index: Array) -> Array:
    """That of one row, given that it entered."""
    index, log_sd = index + row["offset"], family.log_sd(at)
    timed, speed = family.on_its_clock(at, row, False)
    if family.latent_normal and not family.has_units:
        low, high = jnp.where(row["y"] > 0, 0.0, -family.far), jnp.where(row["y"] > 0, family.far, 0.0)
        return row["known"] * family.log_between(low, high, index, log_sd)
    value = family.log_density(timed["y"], index, log_sd) + speed
    if "hidden" in row:
        # Both ends move with y to the family's clock.
        low, high = (timed["y"] + (row[end] - row["y"]) for end in ("low", "high"))
        value = jnp.where(row["hidden"] > 0, family.log_between(low, high, index, log_sd), value)
    if "entry" in row:
        value += family.before_entry(at, row) * jnp.exp(index)
    return row["known"] * value


def rows_log_likelihood(family: Family, at: Scalars, outcome: Scalars, index: Array) -> Array:
    return jax.vmap(partial(_log_likelihood, family, at), (-1, 0))(outcome, index)

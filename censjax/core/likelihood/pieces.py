"""A row's model as a weighted sum of pieces, in each of which the regressors are normal and lie in a box.

A row's indices are named as in `Model.layout`. Its columns are `x` (K,) and `y`, the other fields of `Recorded`
(as in `x_side`) if they are hidden, the matrix `shapes`, and the permutation `order` of the seen and then the hidden.
An `offset` is added to η.
"""

from itertools import combinations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.laws import NORMAL
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.normal import log_cdf
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.scalar_algebra import Matrix, Vector, dot, gram, plus, times, transposed


class Piece(NamedTuple):
    """x ~ N(mean, root root'), and η = intercept + slopes'features(x). Entries of shape (C,) stand for C pieces.

    Attributes:
        log_sd: of the outcome's error.
        log_diagonal: of `root`.
        opened: for each variable, 1 if it was hidden independently, so that its limit says nothing.
    """

    intercept: Array
    slopes: Vector
    log_sd: Array
    mean: Vector
    root: Matrix
    log_diagonal: Vector
    opened: Vector

    def outcome_index(self, model: Model, x: Vector, row: Scalars) -> Array:
        return self.intercept + dot(self.slopes, model.features(x, row))


class Disturbances(NamedTuple):
    """The law of v: components with `log_weights`, each with a mean and the root of a covariance."""

    log_weights: Array
    offset: Vector
    root: Matrix
    log_diagonal: Vector

    @classmethod
    def of(cls, model: Model, at: Scalars) -> "Disturbances":
        count, xp = model.modelled, namespace(dict(at))
        log_weights, shifts, log_ratios = (model.law or NORMAL).components(numbered(at, "trait_v"), count)
        log_sds = [at[f"log_sigma_v_{j}"] for j in range(count)]
        log_diagonal = plus(log_sds, log_ratios)
        root = [
            [sd * at[f"lower_{i}_{j}"] if j < i else sd if j == i else 0.0 for j in range(count)]
            for i, sd in enumerate(map(xp.exp, log_diagonal))
        ]
        offset = [dot([xp.exp(log_sd)], [shift]) for log_sd, shift in zip(log_sds, shifts, strict=True)]
        return cls(log_weights, offset, root, log_diagonal)

    @property
    def covariance(self) -> Array:
        """(K, K) of the whole mixture."""
        xp, moments = namespace(self), gram([[mean, *line] for mean, line in zip(self.offset, self.root, strict=True)])
        return xp.array([[xp.sum(xp.exp(self.log_weights) * moment) for moment in line] for line in moments])

    def loadings(self, model: Model, at: Scalars) -> Vector:
        """κ. An exogenous regressor gets the loading that leaves it uncorrelated with the error."""
        xp, kappa = namespace(self), {j: at[f"kappa_{j}"] for j in model.endogenous if f"kappa_{j}" in at}
        if kappa and (others := [j for j in range(model.regressors) if j not in kappa]):
            lines = self.covariance[np.array(others)]
            shared = lines[:, np.array(model.endogenous)] @ xp.array(list(kappa.values()))
            kappa |= zip(others, -xp.linalg.solve(lines[:, np.array(others)], shared), strict=True)
        return [kappa.get(j, 0.0) for j in range(model.modelled)]


def numbered(at: Scalars, name: str) -> list[Array]:
    return [at[f"{name}_{place}"] for place in range(sum(key.startswith(f"{name}_") for key in at))]


def structural_slopes(model: Model, at: Scalars, row: Scalars) -> Vector:
    """The coefficients of η on the constant and the features, without the term κ'v."""
    betas = numbered(at, "beta")
    return times(transposed(row["shapes"]), betas) if betas and not model.plain else [0.0, *betas]


def by_component(model: Model, at: Scalars, row: Scalars) -> tuple[Array, Piece]:
    """The log weights and pieces of the regressors' law."""
    law, (constant, *slopes) = Disturbances.of(model, at), structural_slopes(model, at, row)
    centre, kappa = [at[f"theta_{j}"] for j in range(model.modelled)], law.loadings(model, at)
    intercept = dot([at.get("gamma", 0.0), row.get("offset", 0.0), constant, dot(kappa, centre)], [1.0, 1.0, 1.0, -1.0])
    slopes[: len(kappa)] = plus(slopes[: len(kappa)], kappa) if slopes else []
    log_sd, opened = model.family.log_sd(at), [0.0] * (model.regressors + 1)
    return law.log_weights, Piece(intercept, slopes, log_sd, plus(centre, law.offset), *law[2:], opened)


def by_error(model: Model, at: Scalars, piece: Piece) -> tuple[Array, Piece]:
    """The log weights and pieces of the error's law."""
    law = model.error_law if model.explains_outcome else NORMAL
    log_weights, shift, log_ratio = law.components(numbered(at, "trait_e"), 1)
    intercept = plus([piece.intercept], shift, jnp.exp(piece.log_sd))[0]
    return log_weights, piece._replace(intercept=intercept, log_sd=plus([piece.log_sd], log_ratio)[0])


def escape_indices(model: Model, at: Scalars, row: Scalars) -> dict[int, Array]:
    """Q'η of each mixed variable. A column of that name fixes it."""
    found = {j: at.get(f"eta_{j}", row.get(f"eta_{j}")) for j in model.variables}
    return {j: eta for j, eta in found.items() if eta is not None}


def by_cause(model: Model, at: Scalars, row: Scalars, piece: Piece, hidden: int, outcome: bool) -> tuple[Array, Piece]:
    """The log chances and pieces of each set of a row's hidden variables that independent censoring may have hidden."""
    etas, count = escape_indices(model, at, row), model.regressors
    unsure = [j for j in etas if (outcome if j == count else hidden)]
    sets = [chosen for size in range(hidden + outcome + 1) for chosen in combinations(unsure, size)]
    log_chances, opened = 0.0, list(piece.opened)
    for j, eta in etas.items():
        if j in unsure:
            opened[j] = np.array([float(j in chosen) for chosen in sets])
            possible = jnp.where((row["y_pile"] if j == count else row["x_pile"][j]) > 0, eta, FAR)
            eta = jnp.where(opened[j] > 0, -possible, eta)
        # The paper omits this term from the seen rows, without which the density does not integrate to one.
        log_chances += log_cdf(eta)
    return log_chances, piece._replace(opened=opened)

"""The row function of every model: its log-likelihood, and the mean or a draw of any function of its hidden values."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.likelihood import one_regressor
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.entry import log_entered
from censjax.core.likelihood.integrals import Weighed, integrate, log_box, weighed_sum
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.normal import log_pdf
from censjax.core.likelihood.pieces import Piece, by_cause, by_component, by_error, escape_indices
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.scalar_algebra import Matrix, Vector, cholesky, dot, gram, plus, times, transposed

# Scalar algebra runs faster, but its program grows with the cube of the number of regressors.
_MOST_IN_SCALARS = 4

Statistic = Callable[[Piece, Vector], Array]
"""Maps a piece and all the regressors (K,) to a vector."""


@dataclass(frozen=True)
class Row:
    """A row that hides so many regressors, and perhaps the outcome.

    Which regressors they are is in the data, so that all such patterns share one program.
    """

    model: Model
    hidden: int
    outcome_hidden: bool

    @classmethod
    def of(cls, model: Model, pattern: Pattern) -> "Row":
        return cls(model, sum(pattern.regressors), pattern.outcome and model.explains_outcome)

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        value = self.weigh(at, row)[0]
        if not self.enters_late(row):
            return value
        log_weights, pieces = by_component(self.model, at, row)
        return (
            value - _mix(log_weights, pieces, lambda piece: (log_entered(self.model, piece, at, row), None), row, 3)[0]
        )

    def enters_late(self, row: Scalars) -> bool:
        return "entry" in row and self.model.explains_outcome

    @property
    def dimensions(self) -> int:
        """Those of the row's integral."""
        return self.hidden + (self.outcome_hidden and self.model.closed_form)

    @property
    def simulated(self) -> bool:
        return self.dimensions > 2

    @property
    def approximate(self) -> bool:
        return self.simulated or (self.hidden > 0 and not self.model.closed_form)

    @property
    def cost(self) -> int:
        """By how much a block must shrink, against one in closed form, for its nodes to fit the cache."""
        if self.model.closed_form:
            return 32 if self.simulated else 8 if self.dimensions == 2 else 1
        return 128 if self.hidden > 1 else 8 if self.hidden else 1

    def weigh(self, at: Scalars, row: Scalars, statistic: Statistic | None = None, quadratic: bool = False) -> Weighed:
        """The log-likelihood, and the statistic's mean given the row or, if the row has `picks`, a draw of it.

        A statistic that is at most `quadratic` in the regressors needs fewer nodes.
        """
        log_weights, pieces = by_component(self.model, at, row)
        return _mix(log_weights, pieces, lambda piece: self.given(piece, at, row, statistic, quadratic), row, 3)

    def given(
        self, piece: Piece, at: Scalars, row: Scalars, statistic: Statistic | None = None, quadratic: bool = False
    ) -> Weighed:
        """As `weigh`, within one component of the regressors' law."""
        model = self.model
        if model.plain and model.law and statistic is None:
            kernel = one_regressor.hidden_row if self.hidden else one_regressor.seen_row
            return kernel(piece, escape_indices(model, at, row).get(0), row, model.explains_outcome), None

        def given_error(piece: Piece) -> Weighed:
            log_chances, pieces = by_cause(model, at, row, piece, self.hidden, self.outcome_hidden)
            return _mix(log_chances, pieces, lambda piece: self._within(piece, row, statistic, quadratic), row, 4)

        row, speed = model.family.on_its_clock(at, row, self.outcome_hidden) if model.explains_outcome else (row, 0.0)
        value, described = _mix(*by_error(model, at, piece), given_error, row, 5)
        return dot([value, speed], [1.0, 1.0]), described

    def _within(self, piece: Piece, row: Scalars, statistic: Statistic | None, quadratic: bool) -> Weighed:
        model, x = self.model, list(row["x"])
        seen, order = model.modelled - self.hidden, np.eye(model.modelled).tolist()
        if seen and self.hidden:
            order = [list(line) for line in row["order"]]
        condition = _condition_in_arrays if model.modelled > _MOST_IN_SCALARS and seen else _condition
        value, shift, root = condition(piece.root, order, plus(x[: model.modelled], piece.mean, -1.0), seen)
        if not self.hidden:
            return value + self._outcome(piece, x, row), statistic(piece, x) if statistic else None

        mean, back = plus(piece.mean, shift), transposed(order[seen:])
        ends = transposed([ends_of(row, "x", j, piece.opened[j], FAR) for j in range(model.regressors)])
        low, high = (times(order[seen:], plus(end, mean, -1.0)) for end in ends)

        def point(v: Vector) -> Vector:
            return plus(mean, times(back, v))

        def described(v: Vector) -> Array:
            return statistic(piece, point(v)) if statistic else None

        if not model.closed_form or (statistic and not quadratic):
            found = integrate(lambda v: self._outcome(piece, point(v), row), described, low, high, root, row)
            return value + found[0], found[1]

        covariance = gram(root)
        if model.explains_outcome:
            centre = piece.outcome_index(model, mean, row)
            through = times(transposed(root), times(order[seen:], piece.slopes))
            covariance = gram([*root, [*through, jnp.exp(piece.log_sd)]])
        if self.outcome_hidden:
            y_low, y_high = ends_of(row, "y", ..., piece.opened[-1], FAR)
            low, high = [*low, y_low - centre], [*high, y_high - centre]
        elif model.explains_outcome:
            *shared, variance = covariance.pop()
            pull, residual = [entry / variance for entry in shared], row["y"] - centre
            covariance = [plus(line[:-1], shared, -factor) for line, factor in zip(covariance, pull, strict=True)]
            value += log_pdf(residual, 0.5 * jnp.log(variance))
            low, high = plus(low, pull, -residual), plus(high, pull, -residual)
            mean = plus(mean, times(back, pull), residual) if statistic else mean
        if statistic is None:
            return value + log_box(low, high, covariance, row), None
        found = integrate(None, described, low, high, cholesky(covariance), row)
        return value + found[0], found[1]

    def _outcome(self, piece: Piece, x: Vector, row: Scalars) -> Array:
        if not self.model.explains_outcome:
            return 0.0
        family, index = self.model.family, piece.outcome_index(self.model, x, row)
        if self.outcome_hidden:
            return family.log_between(*ends_of(row, "y", ..., piece.opened[-1], family.far), index, piece.log_sd)
        return family.log_density(row["y"], index, piece.log_sd)


@dataclass(frozen=True)
class AnyRow:
    """For traced data, whose patterns are not known: runs every row, and keeps the one that the column `kind` names."""

    rows: tuple[Row, ...]

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        return sum((row["kind"] == kind) * function(at, row) for kind, function in enumerate(self.rows))


def ends_of(row: Scalars, name: str, place: Array, opened: Array, far: float) -> tuple[Array, Array]:
    """The ends between which a hidden value lies."""
    value, side = row[name][place], row[f"{name}_side"][place]
    radius = dot([row[f"{name}_radius"][place], opened], [1.0, far])
    return value - jnp.where(side < 0, far, radius), value + jnp.where(side > 0, far, radius)


def _condition(root: Matrix, order: Matrix, residuals: Vector, seen: int) -> tuple[Array, Vector, Matrix]:
    """The seen regressors' log density, the shift that they give every mean, and the hidden ones' root given them."""
    if 0 < seen < len(root):
        root = cholesky(gram([times(transposed(root), line) for line in order]))
    # In this order, the seen regressors fix the first innovations.
    value, innovations = 0.0, list[Array]()
    for i, residual in enumerate(times(order[:seen], residuals)):
        innovations.append((residual - dot(root[i], innovations)) / root[i][i])
        value += log_pdf(innovations[i], 0.0) - jnp.log(root[i][i])
    shift = times(transposed(order), times(root, innovations)) if seen < len(root) else []
    return value, shift, [line[seen:] for line in root[seen:]]


def _condition_in_arrays(root: Matrix, order: Matrix, residuals: Vector, seen: int) -> tuple[Array, Vector, Matrix]:
    permutation = jnp.array(order)
    moved = permutation @ jnp.array(root)
    factor = jnp.linalg.cholesky(moved @ moved.T)
    innovations = jnp.linalg.inv(factor[:seen, :seen]) @ permutation[:seen] @ jnp.array(residuals)
    value = jnp.sum(log_pdf(innovations, 0.0) - jnp.log(jnp.diagonal(factor)[:seen]))
    return value, list(permutation.T @ factor[:, :seen] @ innovations), [list(line) for line in factor[seen:, seen:]]


def _mix(log_weights: Array, pieces: Piece, weigh: Callable[[Piece], Weighed], row: Scalars, level: int) -> Weighed:
    if not jnp.ndim(log_weights):
        value, described = weigh(pieces)
        return dot([value, log_weights], [1.0, 1.0]), described
    logs, described = jax.vmap(weigh, (jax.tree.map(lambda entry: 0 if jnp.ndim(entry) else None, pieces),))(pieces)
    return weighed_sum(logs + log_weights, 1.0, described, row, level)

"""Row functions that average the outcome's equation over the flexible laws of a row's hidden values.

The indices and columns of variable j's law carry the prefix "j:". Its columns `centre` and `spread` take the law's
units to the model's. Hidden values are taken to be independent, given all that the row records.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.flexible.law import Nodes, hidden_law, prior_mean
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.effects import mean_slopes
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import by_component
from censjax.core.likelihood.scalar_algebra import dot

# A product of full rules over more hidden regressors than this would cost too much.
_MOST_IN_FULL = 2


@dataclass(frozen=True)
class Means:
    """Given a row's records: the residual, the outcome's mean, and the means (K,) of x and of its error v.

    Attributes:
        model: with the free law. Its `endogenous` regressors are those whose v is wanted.
        hidden: which of the regressors, and whether the outcome, the row hides.
        slopes: give the mean of `mean_slopes` instead.
    """

    model: Model
    hidden: tuple[bool, ...]
    slopes: bool = False

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        model, count = self.model, self.model.regressors
        *laws, y = (self._law(j, at, row) for j in range(count + 1))
        centres = {j: row[f"{j}:centre"] + row[f"{j}:spread"] * prior_mean(of_law(j, at)) for j in model.endogenous}

        def at_point(x: Array) -> Array:
            shift = dot([at.get(f"kappa_{j}", 0.0) for j in centres], [x[j] - centre for j, centre in centres.items()])
            moved = {**at, "gamma": at["gamma"] + shift}
            if self.slopes:
                return mean_slopes(model, False, moved, {**row, "x": x})
            piece = by_component(model, moved, row)[1]
            return model.family.mean(piece.outcome_index(model, x, row), piece.log_sd)

        points, chances = self._grid(laws)
        mean = chances @ jax.vmap(at_point)(points)
        if self.slopes:
            return mean
        errors = [law.mean - centres[j] if j in centres else 0.0 for j, law in enumerate(laws)]
        return jnp.array([y.mean - mean, mean, *(law.mean for law in laws), *errors])

    def _law(self, j: int, at: Scalars, row: Scalars) -> Nodes:
        if not self.hidden[j]:
            return Nodes((row["x"][j] if j < self.model.regressors else row["y"])[None], jnp.ones(1))
        values, chances = hidden_law(of_law(j, at), of_law(j, row))
        return Nodes(row[f"{j}:centre"] + row[f"{j}:spread"] * values, chances)

    def _grid(self, laws: list[Nodes]) -> tuple[Array, Array]:
        """Points (N, K) and their chances, as few as the outcome's equation allows."""
        if self.model.family.has_units and not self.model.basis:
            return jnp.array([[law.mean for law in laws]]), jnp.ones(1)
        if sum(self.hidden[:-1]) > _MOST_IN_FULL:
            laws = [law.as_pair() if hidden else law for law, hidden in zip(laws, self.hidden, strict=False)]
        values, chances = (
            jnp.stack(jnp.meshgrid(*parts), -1).reshape(-1, len(laws)) for parts in zip(*laws, strict=True)
        )
        return values, chances.prod(axis=1)


def of_law(j: int, named: Scalars) -> dict[str, Array]:
    return {name.partition(":")[2]: value for name, value in named.items() if name.startswith(f"{j}:")}


@dataclass(frozen=True)
class Picked:
    """The slopes in each index of the combination of the means that the column `pick` gives, and the means."""

    means: Means

    def __call__(self, at: Scalars, row: Scalars) -> tuple[dict[str, Array], Array]:
        def picked(at: Scalars) -> tuple[Array, Array]:
            found = self.means(at, row)
            return row["pick"] @ found, found

        return jax.grad(picked, has_aux=True)(at)

"""A mixture of normals with free weights, means and standard deviations."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.laws.law import Components, Law
from censjax.core.likelihood.scalar_algebra import Vector, dot

MAX_COMPONENTS = 4

# Ways to split a component in two. Each half has a weight, a shift and a width, relative to the whole.
_SPLITS = np.array(
    [
        [[0.5, -0.8, 0.6], [0.5, 0.8, 0.6]],
        [[0.7, -0.35, 0.6], [0.3, 0.8, 1.2]],
        [[0.7, 0.35, 0.6], [0.3, -0.8, 1.2]],
    ]
)


@dataclass(frozen=True)
class Mixture(Law):
    """Each component after the first has a log weight, K shifts and K log ratios of scale, relative to the first."""

    name, title = "mixture", "mixture of normals"

    def trait_count(self, variables: int) -> int:
        return (self.size - 1) * (1 + 2 * variables)

    def components(self, traits: Vector, variables: int) -> Components:
        xp, width = namespace(traits), 1 + 2 * variables
        # A sum of products, unlike a stack, has derivatives that XLA fuses into one loop.
        logits, *others = (dot(traits[first::width], np.eye(self.size)[1:]) for first in range(width))
        log_weights = logits - xp.log(xp.exp(logits).sum())
        centred = [shift - (xp.exp(log_weights) * shift).sum() for shift in others[:variables]]
        return Components(log_weights, centred, others[variables:])

    def candidates(self) -> list[Law]:
        return [Mixture(size) for size in range(2, MAX_COMPONENTS + 1)]

    def starts(self, smaller: np.ndarray, variables: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Split each component along each variable, in each way."""
        table = np.r_[np.zeros(1 + 2 * variables), smaller].reshape(self.size - 1, -1)
        shifts, ratios = slice(1, 1 + variables), slice(1 + variables, None)
        for place, whole in enumerate(table):
            for axis in np.eye(variables):
                for weight, move, width in _SPLITS.transpose(0, 2, 1):
                    moves = np.outer(move, axis) * np.exp(whole[ratios])
                    halves = whole + np.c_[np.log(weight), moves, np.outer(np.log(width), axis)]
                    first, *others = np.r_[np.delete(table, place, axis=0), halves]
                    relative = others - first
                    relative[:, shifts] *= np.exp(-first[ratios])
                    yield relative.ravel(), first[ratios]

"""What the engine needs to know of a law for hidden values. The base is the normal law."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from censjax.core.arrays import Array
from censjax.core.likelihood.scalar_algebra import Vector


class Components(NamedTuple):
    """Normal components of K variables, in units of their scales. Each entry is (C,), or a number that they share."""

    log_weights: Array
    shifts: Vector
    log_ratios: Vector


@dataclass(frozen=True)
class Law:
    """The shape of K disturbances with mean zero, as a finite mixture of normals that share their correlations.

    The engine owns their means, scales and correlations. A law adds its own scalar parameters, its traits.
    """

    name: ClassVar[str] = "normal"
    title: ClassVar[str] = "normal law"
    size: int = 1

    def trait_count(self, variables: int) -> int:
        return 0

    def components(self, traits: Vector, variables: int) -> Components:
        """It must run on JAX's scalars and on NumPy's, complex ones included."""
        return Components(0.0, [0.0] * variables, [0.0] * variables)

    def candidates(self) -> list["Law"]:
        """The laws to fit in turn after the normal one, for as long as each improves the BIC."""
        return []

    def starts(self, smaller: np.ndarray, variables: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Starting traits, from the previous law's fitted ones. Each comes with a change in the log scales (K,)."""
        yield np.zeros(self.trait_count(variables)), np.zeros(variables)

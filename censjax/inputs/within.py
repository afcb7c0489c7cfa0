"""Weighted least squares on fixed effects, in time and memory that grow with the rows.

The effect with the most levels is taken out exactly, by its means. What that leaves of the others' normal equations is
a small system, which conjugate gradients solve without forming it.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from censjax.errors import ConvergenceError
from censjax.inputs.effects import Factor
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rank import compress_columns, redundant

# As shares of a column's spread: what may be left of its normal equations, and what of itself counts as nothing.
_SOLVED, _ABSORBED = 1e-12, 1e-7


class Within:
    """Takes some effects out of any column. A row of weight 0 has no say in them, but loses them as others do."""

    def __init__(self, factors: Sequence[Factor], weights: np.ndarray) -> None:
        self._factors, self._weights = factors, weights
        masses = [factor.totals(weights) for factor in factors]
        self._inverses = [np.divide(1.0, mass, out=np.zeros_like(mass), where=mass > 0) for mass in masses]
        self._shared = {
            (i, j): sparse.coo_array((weights, (a.codes, b.codes)), shape=(a.size, b.size))
            for (i, a), (j, b) in combinations(enumerate(factors), 2)
        }
        self._shared |= {(j, i): matrix.T for (i, j), matrix in self._shared.items()}

    def __call__(self, column: np.ndarray) -> np.ndarray:
        """What the effects leave of a column (n,)."""
        left = self._centred(column)
        for factor, values in zip(self._factors, self.values(left), strict=True):
            left -= values[factor.codes]
        return left

    def values(self, column: np.ndarray) -> list[np.ndarray]:
        """Each effect's coefficients. With several effects only their sums are determined."""
        weighted = column * self._weights
        totals = [factor.totals(weighted) for factor in self._factors]
        others = self._others(totals, float(np.sqrt(weighted @ column))) if len(totals) > 1 else {}
        return [self._inverses[0] * (totals[0] - self._reaching(0, others)), *others.values()]

    def varying(self, columns: Mapping[str, np.ndarray]) -> NamedColumns:
        """What the effects leave of some columns, without those that they and the earlier ones explain."""
        found = {}
        for name, column in columns.items():
            left, centred = self(column), self._centred(column)
            least = max(_ABSORBED**2 * (centred * self._weights @ centred), 1e-26 * (column * self._weights @ column))
            if left * self._weights @ left > least:
                found[name] = left
        lost = redundant(*compress_columns(found, self._weights)) if len(found) > 1 else []
        return {name: column for name, column in found.items() if name not in lost}

    def _centred(self, column: np.ndarray) -> np.ndarray:
        return column - column @ self._weights / self._weights.sum()

    def _reaching(self, place: int, values: Mapping[int, np.ndarray]) -> np.ndarray:
        """One effect's totals of the others' values."""
        parts = (self._shared[place, other] @ own for other, own in values.items() if other != place)
        return sum(parts, np.zeros(self._factors[place].size))

    def _others(self, totals: list[np.ndarray], size: float) -> dict[int, np.ndarray]:
        """The coefficients of all effects but the first. The system's unknowns are those times their masses' roots."""
        places, roots = range(1, len(totals)), np.sqrt(np.concatenate(self._inverses[1:]))
        ends = np.cumsum([len(total) for total in totals[1:-1]], dtype=int)

        def split(scaled: np.ndarray) -> dict[int, np.ndarray]:
            return dict(zip(places, np.split(roots * scaled, ends), strict=True))

        def applied(scaled: np.ndarray) -> np.ndarray:
            values = split(scaled)
            values[0] = -self._inverses[0] * self._reaching(0, values)
            return scaled + roots * np.concatenate([self._reaching(place, values) for place in places])

        means = {0: self._inverses[0] * totals[0]}
        right = roots * np.concatenate([totals[place] - self._reaching(place, means) for place in places])
        system = linalg.LinearOperator((len(right),) * 2, applied, dtype=float)
        scaled, failed = linalg.cg(
            system, right, rtol=0.0, atol=_SOLVED * size + 1e-300, maxiter=1000 + 10 * len(right)
        )
        if failed:
            raise ConvergenceError("The effects could not be told apart, since very few rows link their levels.")
        return split(scaled)

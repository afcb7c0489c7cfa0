"""Weighted least squares and 2SLS on named columns, with each row's influence on the estimates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from censjax.core.arrays import Array, is_traced, namespace, safe_root
from censjax.core.inference.sandwich import meat
from censjax.core.solve.linear import are_collinear, whitener
from censjax.core.solve.newton import Derivatives, Solution, Status
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rank import compress
from censjax.inputs.survey import Survey
from censjax.results.leverage import clustered_meat, enlargement
from censjax.results.surface import Surface
from censjax.runtime.passes import blocks, summed

# So many products of columns are held at once. A direction with this share of its information has lost it all.
_PRODUCTS, _LOST = 2**20, 1e-9


@dataclass(frozen=True)
class LinearFit:
    """A regression over n rows, of which those with weight 0 take no part.

    Attributes:
        whitener: (k, k) T, with T'T the inverse of the weighted cross-products.
        lever: (k, n) the derivative of the estimates in each row's outcome.
        weights: (n,) with mean 1 over the rows that take part.
        leverage: (n,).
        collinear: whether the design lacks full rank, which only traced rows can.
    """

    names: tuple[str, ...]
    estimates: np.ndarray
    residuals: np.ndarray
    whitener: np.ndarray
    lever: np.ndarray
    weights: np.ndarray
    leverage: np.ndarray
    collinear: Array = False

    @property
    def rows(self) -> int:
        count = namespace(self.weights).count_nonzero(self.weights)
        return count if is_traced(count) else int(count)

    @property
    def variance(self) -> float:
        return self.weights @ self.residuals**2 / self.rows

    @property
    def loglik(self) -> float:
        return float(-0.5 * self.rows * (np.log(2 * np.pi * self.variance) + 1))

    @property
    def influence(self) -> np.ndarray:
        return self.lever * self.residuals

    def covariance(self, survey: Survey, influence: np.ndarray | None = None) -> np.ndarray:
        """Of the kind that was asked for. `influence` (k, n) replaces the fit's own, if there was a first step."""
        if not survey.is_sandwich:
            return self.variance * self.whitener.T @ self.whitener
        if not survey.allows_for_leverage:
            plain = sandwich(self.influence if influence is None else influence, survey)
            return plain * survey.inflation(self.rows, len(self.names))
        if not survey.clusters:
            enlarged = self.lever * (self.residuals * enlargement(self.leverage))
            return sandwich(enlarged if influence is None else influence + enlarged - self.influence, survey)
        xp = namespace(self.lever)
        back, whole = xp.linalg.inv(self.whitener.T), self.influence if influence is None else influence
        roots = xp.sqrt(xp.where(self.weights > 0, self.weights, 1.0))

        def parts() -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
            for rows in blocks(len(roots)):
                yield back @ whole[:, rows], back @ self.lever[:, rows] / roots[rows], rows

        return self.whitener.T @ clustered_meat(parts, survey.clusters) @ self.whitener

    def moves(self, changes: np.ndarray) -> np.ndarray:
        """(R, k) how least squares moves when each weight changes by these shares (R, n). NaN means lost rank."""
        size, scaled = len(self.names), np.linalg.solve(self.whitener.T, self.lever)
        white, (first, second) = scaled / np.where(self.weights > 0, self.weights, 1.0), np.triu_indices(size)

        def sums(rows: slice) -> np.ndarray:
            products = scaled[:, rows] * self.residuals[rows], scaled[first, rows] * white[second, rows]
            return changes[:, rows] @ np.vstack(products).T

        totals, grams = (
            summed(len(self.weights), sums, max(_PRODUCTS // len(first), 1)),
            np.empty((len(changes), size, size)),
        )
        grams[:, first, second] = grams[:, second, first] = totals[:, size:] + (first == second)
        lost = np.abs(np.linalg.eigvalsh(grams)).min(axis=1) < _LOST
        grams[lost] = np.eye(size)
        return np.where(lost[:, None], np.nan, np.linalg.solve(grams, totals[:, :size, None])[..., 0] @ self.whitener)

    def coefficient(self, name: str) -> float:
        return self.estimates[self.names.index(name)]

    def response_to(self, name: str) -> np.ndarray:
        """(k, n) the derivative of least-squares estimates in each row's value of one regressor."""
        inverse = self.whitener.T @ self.whitener[:, self.names.index(name)]
        return namespace(inverse).outer(inverse, self.weights * self.residuals) - self.coefficient(name) * self.lever

    @property
    def surface(self) -> Surface:
        objective, size = _Concentrated(self.rows), len(self.names)
        top = Solution(np.zeros(size), objective(np.zeros(size)), np.asarray(Status.CONVERGED.value), 0, 0.0)
        return Surface(objective, top, self.estimates, np.sqrt(self.variance) * self.whitener.T, np.eye(size))


@dataclass(frozen=True)
class _Concentrated:
    """The normal log-likelihood with its variance maximised out, in whitened distances from the estimates."""

    rows: int

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        excess = params @ params / self.rows
        gradient = -params / (1 + excess)
        hessian = 2 * np.outer(gradient, gradient) / self.rows - np.eye(len(params)) / (1 + excess)
        return Derivatives(-0.5 * self.rows * np.log1p(excess), gradient, hessian)


def least_squares(
    y: np.ndarray, design: NamedColumns, weights: np.ndarray, instruments: NamedColumns | None = None
) -> LinearFit:
    """The designs must have full rank on the rows with positive weights."""
    xp = namespace(y, weights)
    weights = weights * (xp.count_nonzero(weights) / weights.sum())
    root, columns = safe_root(weights), xp.array(list(design.values()))
    fitted = columns * root
    if instruments is not None:
        basis = _whitened(xp.array(list(instruments.values())) * root)[1]
        fitted = fitted @ basis.T @ basis
    matrix, white = _whitened(fitted)
    lever = matrix.T @ white * root
    estimates = lever @ y
    # One step of refinement restores the digits that a large common offset costs.
    estimates += lever @ (y - estimates @ columns)
    leverage, collinear = xp.einsum("kn,kn->n", white, white), xp is not np and are_collinear(fitted, matrix)
    return LinearFit(tuple(design), estimates, y - estimates @ columns, matrix, lever, weights, leverage, collinear)


def sandwich(influence: np.ndarray, survey: Survey) -> np.ndarray:
    return meat([(influence, slice(None))], survey.clusters)


def _whitened(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    matrix = whitener(columns if is_traced(columns) else compress(lambda: [columns], len(columns)), 1.0)
    return matrix, matrix @ columns

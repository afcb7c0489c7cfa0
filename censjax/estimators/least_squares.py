"""Weighted least squares and 2SLS on named columns, with each row's influence on the estimates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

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
from censjax.runtime.passes import ByBlock, blocks, each, filled, summed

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
        count, xp = len(self.weights), namespace(self.lever)

        def whole(rows: slice) -> np.ndarray:
            return self.lever[:, rows] * self.residuals[rows] if influence is None else influence[:, rows]

        if not survey.allows_for_leverage:
            return sandwich(whole, survey) * survey.inflation(self.rows, len(self.names))
        if not survey.clusters:
            added = self.residuals * (enlargement(self.leverage) - 1)
            return sandwich(lambda rows: whole(rows) + self.lever[:, rows] * added[rows], survey)
        back, roots = xp.linalg.inv(self.whitener.T), xp.sqrt(xp.where(self.weights > 0, self.weights, 1.0))

        def parts() -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
            for rows in blocks(count):
                yield back @ whole(rows), back @ self.lever[:, rows] / roots[rows], rows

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

    def response_to(self, name: str, changes: np.ndarray) -> np.ndarray:
        """(k, m) the derivative of least-squares estimates along some changes (m, n) in one regressor's values."""
        inverse = self.whitener.T @ self.whitener[:, self.names.index(name)]
        own = namespace(inverse).outer(inverse, changes @ (self.weights * self.residuals))
        return own - self.coefficient(name) * (self.lever @ changes.T)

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
    root, count = safe_root(weights), len(weights)

    def stacked(columns: NamedColumns, rows: slice) -> np.ndarray:
        return xp.array([column[rows] for column in columns.values()])

    def weighted(rows: slice) -> np.ndarray:
        return stacked(design, rows) * root[rows]

    fitted = weighted
    if instruments is not None:
        basis = _whitened(lambda rows: stacked(instruments, rows) * root[rows], len(instruments), count)[1]
        loadings = summed(count, lambda rows: weighted(rows) @ basis(rows).T)
        fitted = lambda rows: loadings @ basis(rows)  # noqa: E731
    matrix, white = _whitened(fitted, len(design), count)

    def lever_and_leverage(rows: slice) -> np.ndarray:
        own = white(rows)
        return xp.concatenate([matrix.T @ own * root[rows], xp.einsum("kn,kn->n", own, own)[None]])

    def residuals(estimates: np.ndarray) -> np.ndarray:
        return y - filled(1, count, lambda rows: estimates @ stacked(design, rows), threaded=True)[0]

    both = filled(len(design) + 1, count, lever_and_leverage, threaded=True)
    estimates = (lever := both[:-1]) @ y
    # One step of refinement restores the digits that a large common offset costs.
    estimates += lever @ residuals(estimates)
    collinear = xp is not np and are_collinear(fitted(slice(None)), matrix)
    return LinearFit(tuple(design), estimates, residuals(estimates), matrix, lever, weights, both[-1], collinear)


def sandwich(influence: np.ndarray | ByBlock, survey: Survey) -> np.ndarray:
    """From each row's influence (k, n), which a function may give for some of the survey's rows at a time."""
    if not callable(influence):
        return meat([(influence, slice(None))], survey.clusters)
    if survey.clusters:
        return meat(((influence(rows), rows) for rows in blocks(len(survey.weights))), survey.clusters)
    return _gram(influence, len(survey.weights))


def _gram(columns: ByBlock, count: int) -> np.ndarray:
    return reduce(add, each(count, lambda rows: meat([(columns(rows), rows)], None)))


def _whitened(columns: ByBlock, height: int, count: int) -> tuple[np.ndarray, ByBlock]:
    if is_traced(columns(slice(1))):
        matrix = whitener(columns(slice(None)), 1.0)
    else:
        matrix = whitener(compress(lambda: map(columns, blocks(count)), height, _gram(columns, count)), 1.0)
    return matrix, lambda rows: matrix @ columns(rows)

"""The core's least squares and logit, in passes over many rows."""

import numpy as np

from censjax.core.arrays import is_traced, namespace
from censjax.core.sel.missing import SeriesSmoother, fit_logit, logit_derivatives
from censjax.core.solve.newton import Derivatives, maximise
from censjax.results.leverage import enlargement
from censjax.runtime.passes import filled, summed

# From a consistent start, one Newton step is as good as the maximum. This decrement, for each row, stops there.
_ONE_STEP = 3e-3


def regressed(regression: SeriesSmoother, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients (t, k) and residuals (t, n) of some values (t, n)."""
    coefficients = summed(values.shape[1], lambda rows: _on(regression, rows).coefficients(values[:, rows]))
    fitted = coefficients @ regression.basis
    return coefficients, np.subtract(values, fitted, out=fitted) if namespace(fitted) is np else values - fitted


def leverages(regression: SeriesSmoother) -> np.ndarray:
    return filled(1, len(regression.weights), lambda rows: _on(regression, rows).leverages())[0]


def enlarged_by(leverage: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """(n,) each residual's `enlargement` or, with no leverages, a 1 for each of the weights."""
    return namespace(weights).broadcast_to(1.0, weights.shape) if leverage is None else enlargement(leverage)


def refined_logit(basis: np.ndarray, observed: np.ndarray, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The coefficients on all rows, from those on a sample of them."""
    if is_traced(basis):
        return fit_logit(basis, observed, weights, start, _ONE_STEP)[1].params

    def objective(at: np.ndarray, memory: None) -> Derivatives:
        def part(rows: slice) -> tuple[np.ndarray, ...]:
            return logit_derivatives(basis[:, rows], observed[rows], weights[rows], at)[:3]

        return Derivatives(*summed(len(weights), part))

    return maximise(objective, start, tolerance=_ONE_STEP * len(weights), max_steps=60).params


def _on(regression: SeriesSmoother, rows: slice) -> SeriesSmoother:
    return regression._replace(basis=regression.basis[:, rows], weights=regression.weights[rows])

"""Refits linear or efficient moments under replicate weights, in NumPy. That takes less time than compiling would."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.sel.missing import Missing, SeriesSmoother, logit_chance, logit_derivatives
from censjax.core.solve.newton import maximise
from censjax.errors import IdentificationError
from censjax.estimators.least_squares import least_squares
from censjax.estimators.moments.linear import LinearFit

# The search for π ends at this decrement for each row, and its last step leaves only the square of that.
_SETTLED = 1e-5
_ROUNDING = 1e-13


def quick_moves(fit: LinearFit) -> Callable[[np.ndarray], np.ndarray] | None:
    """As `LinearFit.moves` for least squares. None for the fits that are left to their compiled refit."""
    model, nuisance, system = fit.systems.model, fit.systems.nuisance, fit.system
    if (
        namespace(system.columns) is not np
        or fit.roots
        or (nuisance and not (nuisance.series and system.transformation))
    ):
        return None
    if not nuisance and not model.endogenous:
        return least_squares(model.y, model.regressors, system.weights).moves
    return partial(_moves, fit)


def _moves(fit: LinearFit, changes: np.ndarray) -> np.ndarray:
    def refit(own: np.ndarray, start: np.ndarray) -> np.ndarray:
        with suppress(IdentificationError):
            return _coefficients(fit, fit.system.weights * np.maximum(1 + own, 0.0), start)
        return np.full(len(fit.system.restore), np.nan)

    # Measured from a refit under the fit's own weights, even a jackknife's small moves keep their digits.
    changes = np.vstack([np.zeros(changes.shape[1]), changes])
    found = np.array(list(map(refit, changes, _starts(fit, changes))))
    return found[1:] - found[0]


def _starts(fit: LinearFit, changes: np.ndarray) -> np.ndarray:
    """(R, k) the linear approximation to the coefficients of each replicate's π, which saves a step of its search."""
    if not (nuisance := fit.systems.nuisance) or not (series := nuisance.series):
        return np.zeros((len(changes), 0))
    basis, chance, weights = series.response_basis, series.unlevelled, fit.system.weights
    scores = basis * (weights * (nuisance.missing.observed - chance))
    return series.slopes + changes @ scores.T @ SeriesSmoother.of(basis, weights * chance * (1 - chance)).inverse


def _coefficients(fit: LinearFit, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """π and μ are estimated again. Efficient moments keep their instruments, whose noise moves no estimate at first."""
    if not weights.any():
        raise IdentificationError("No row has any weight.")
    system, weighting = replace(fit.system, weights=weights, columns=_columns(fit, weights, start)), fit.weighting
    _require_rank(system.plain.regression, fit.system.plain.regression)
    if weighting is None:
        return system.coefficients(system.two_stage)
    part = system.partialled(weighting.controls, weights * weighting.factors)
    return system.coefficients(system.slopes(part, weighting.instruments))


def _columns(fit: LinearFit, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    nuisance, transformation, columns = fit.systems.nuisance, fit.system.transformation, fit.systems.complete.columns
    if not (nuisance and transformation and (series := nuisance.series)):
        return columns
    observed, basis = nuisance.missing.observed, series.response_basis
    lowest = series.probability.max(initial=0.0, where=series.probability > series.unlevelled)
    found = maximise(
        lambda at, _: logit_derivatives(basis, observed, weights, at),
        start,
        tolerance=_SETTLED * len(weights),
        max_steps=60,
    )
    chance = np.maximum(logit_chance(found.params @ basis), lowest)
    _require_rank(mean := SeriesSmoother.of(series.regression.basis, weights * observed), series.regression)
    columns = columns.copy()
    columns[transformation.gappy] = Missing(observed, chance, mean).transform(columns[transformation.gappy])
    return columns


def _require_rank(regression: SeriesSmoother, fitted: SeriesSmoother) -> None:
    if (rank := _rank(regression)) < len(regression.inverse) and rank < _rank(fitted):
        raise IdentificationError("Some regressor does not vary in the rows that have weight.")


def _rank(regression: SeriesSmoother) -> int:
    """Its inverse holds nothing but rounding in the directions that it left out."""
    sizes = np.linalg.eigvalsh(regression.inverse)
    return int(np.count_nonzero(sizes > _ROUNDING * sizes.max(initial=0.0)))

"""What every way of absorbing effects gives, and the steps that they share."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from censjax.core.solve.linear import whitener
from censjax.core.solve.newton import Objective, Status, maximise_sum
from censjax.errors import DataError, IdentificationError
from censjax.estimators.least_squares import least_squares
from censjax.inputs.censored.incidental import are_small
from censjax.inputs.effects import Effects
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.limits import MAX_LEVELS, check_size
from censjax.inputs.rank import compress
from censjax.inputs.within import Within
from censjax.results.surface import Surface

# A direction has run off to infinity if its curvature falls below this share of the rows, in whitened units.
_FLAT = 1e-9
_EXACT = 1e-18


class Slopes(NamedTuple):
    """The maximum of an objective from which the effects are gone.

    Attributes:
        surface: gives the coefficients (k,).
        influence: (k, n) each row's, on those.
        indices: (n,) each row's fitted index with its effects, if they were estimated.
    """

    surface: Surface
    influence: np.ndarray
    loglik: float
    indices: np.ndarray | None = None


def within_least_squares(y: np.ndarray, design: NamedColumns, within: Within, weights: np.ndarray) -> Slopes:
    """The effects have been taken out of the design already."""
    fit = least_squares(within(y), design, weights)
    if fit.variance <= _EXACT * y.var():
        raise DataError("The effects and the regressors fit the outcome exactly, so there is no error to estimate.")
    return Slopes(fit.surface, fit.influence, fit.loglik, y - fit.residuals)


def whitened(design: NamedColumns, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Uncorrelated columns (k, n), and the Jacobian that takes their coefficients to the design's."""
    columns = np.array(list(design.values()))
    matrix = whitener(compress(lambda: [columns * np.sqrt(weights)], len(columns)), weights.sum())
    return matrix @ columns, matrix.T


def climb(objective: Objective, start: np.ndarray, rows: int, jacobian: np.ndarray, names: Collection[str]) -> Surface:
    """Maximise in whitened units, and name a coefficient that has no finite estimate."""
    best = maximise_sum(objective, start, None, rows, radius=1.0, max_steps=100)
    curvature, axes = np.linalg.eigh(-best.derivatives.hessian)
    if best.status != Status.NOT_FINITE.value and curvature[0] < _FLAT * rows:
        share = np.abs(jacobian @ axes[:, 0]) / np.linalg.norm(jacobian, axis=1)
        raise IdentificationError(
            f"{list(names)[int(share.argmax())]!r} predicts the outcome perfectly within the groups, alone or with "
            "other regressors, so its coefficient has no finite estimate. Remove it, or the rows that it singles out."
        )
    return Surface.around(objective, best, np.zeros(len(jacobian)), jacobian)


def with_dummies(design: Mapping[str, np.ndarray], effects: Effects, weights: np.ndarray) -> NamedColumns | None:
    """The design and then dummies for every effect but the first, which is taken out of them all.

    None if one of those effects has too many levels for dummies, or too few rows in each.
    """
    first, columns, rows = effects.first, dict(design), len(weights)
    for factor in (factor for factor in effects.factors[1:] if not first.determines(factor.codes)):
        if factor.size > MAX_LEVELS or are_small(factor.size, rows):
            return None
        check_size(rows, len(columns) + factor.size, factor.name)
        columns |= {f"| {factor.name}, level {level}": 1.0 * (factor.codes == level) for level in range(1, factor.size)}
    return Within([first], weights).varying(columns)

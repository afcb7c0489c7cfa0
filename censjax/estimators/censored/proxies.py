"""Stand-ins for the hidden values of a regressor, with the influence of the step that estimates them."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import add_at
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.hidden_values import RegressorMean
from censjax.core.likelihood.rows import Row
from censjax.errors import ConvergenceError, DataError, OptionError
from censjax.estimators.least_squares import least_squares
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Selection
from censjax.inputs.formula.design import require_finite
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.predictions import FittedRows
from censjax.runtime.kernels import block_scores

# A mean this many ranges of the seen values past the limit was given in the column's own units.
_IMPLAUSIBLE = 20


class Proxy(NamedTuple):
    """Values (n,) for x, of which those of the hidden rows count.

    Attributes:
        variance: (n,) of x around them, if it is known.
        slopes: (p, n) their derivatives in the first step's parameters.
        influence: (p, n) each row's influence on those parameters.
    """

    values: np.ndarray
    variance: np.ndarray | None = None
    slopes: np.ndarray | None = None
    influence: np.ndarray | None = None


def normal_proxy(tobit: LikelihoodFit) -> Proxy:
    """g1 of equation 43, from the normal law of x."""
    if not tobit.solution.converged:
        raise ConvergenceError("The first step, a tobit for the censored regressor, did not converge.")
    (mean, variance), params = FittedRows.of(tobit).regressor_moments(given_outcome=False), tobit.solution.params

    def mean_slopes(row: Row, block: Block) -> np.ndarray:
        return block_scores(RegressorMean(row), tobit.layout, params, block._replace(weights=1.0 * (block.weights > 0)))

    slopes, scores = np.zeros((2, len(params), len(mean)))
    for block, positions in tobit.likelihood.each_block(mean_slopes, lambda row: row.hidden > 0):
        slopes = add_at(slopes, positions, tobit.sample.scaling.x_spread * block)
    for block, positions in tobit.likelihood.scores(params):
        scores = add_at(scores, positions, tobit.inverse @ block)
    return Proxy(mean[:, 0], variance[:, 0], slopes, scores)


def tail_means(proxy: Proxy, data: Observations) -> Proxy:
    """The average of an estimated proxy over the hidden rows of each side."""
    assert proxy.slopes is not None and proxy.influence is not None
    sides = data.variables[0].side
    members = np.array([sides == side for side in (-1, 1) if (sides == side).any()], dtype=float)
    shares = members * data.survey.weights / (members @ data.survey.weights)[:, None]
    values = shares @ proxy.values @ members
    influence = shares * (proxy.values - values) + shares @ proxy.slopes.T @ proxy.influence
    return Proxy(values, None, members, influence)


def independent_proxy(sample: Sample) -> Proxy:
    """g1 = g0, equation 28, as the linear regression of x on the seen rows."""
    design, x = sample.design("theta"), sample.data.variables[0].value
    first = least_squares(x, design, sample.data.survey.weights * sample.data.complete)
    return Proxy(x - first.residuals, np.full_like(x, first.variance), np.array(list(design.values())), first.influence)


def known_proxy(known_mean: float | str, sample: Sample, selection: Selection) -> Proxy:
    values, x = _given("known_mean", known_mean, sample.data, selection), sample.data.variables[0].value
    transformed = not np.array_equal(x, selection.mask.select(selection.readings[0].values))
    if transformed and np.abs(values - x).max() > _IMPLAUSIBLE * np.ptp(x):
        raise OptionError(f"known_mean must be the mean of {sample.data.names[0]}, not of the untransformed column.")
    return Proxy(values)


def substitutes(substitute: float | str | None, sample: Sample, selection: Selection) -> Proxy:
    """A value in the column's own units: by default the limit, moved outwards by a factor of √2."""
    mask, reading, marker = selection.mask, selection.readings[0], sample.specification.markers[0]
    limits, side, encoder = mask.select(reading.values), mask.select(reading.side), sample.specification.encoder
    if substitute is None:
        raw = limits * np.sqrt(2) ** (side * np.sign(limits))
    else:
        raw = np.where(side == 0, limits, _given("substitute", substitute, sample.data, selection))
    transform = encoder.transform(marker, mask.select_all(marker.other_columns(selection.table, encoder.scope)))
    return Proxy(require_finite(transform(raw), f"the substitute for {marker.name}"))


def _given(option: str, value: float | str, data: Observations, selection: Selection) -> np.ndarray:
    x = data.variables[0]
    if isinstance(value, str):
        values = selection.mask.select(selection.table.numbers(value))
    elif not isinstance(value, Real):
        raise OptionError(f"{option} must be a number or the name of a column, not {type(value).__name__}.")
    elif (x.side < 0).any() and (x.side > 0).any():
        raise OptionError(f"{data.names[0]} is censored at both ends, so {option} must be a column, not one number.")
    else:
        values = np.full_like(x.value, value)
    values = np.where(x.side == 0, x.value, values)
    if not np.isfinite(values).all():
        raise DataError(f"{option} is missing or infinite in {(~np.isfinite(values)).sum():,} censored rows.")
    return values

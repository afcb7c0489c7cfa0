"""Stand-ins for the hidden values of a regressor, with the influence of the step that estimates them."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import add_at, is_traced, namespace
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.hidden_values import RegressorMean, RegressorMoments
from censjax.core.likelihood.rows import Row
from censjax.errors import ConvergenceError, DataError, OptionError
from censjax.estimators.least_squares import least_squares
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Selection
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import require_finite
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.kernels import block_scores, block_values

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
    params, scaling, x = tobit.solution.params, tobit.sample.scaling, tobit.sample.data.variables[0]
    if not is_traced(params) and not tobit.solution.converged:
        raise ConvergenceError("The first step, a tobit for the censored regressor, did not converge.")
    xp, spread = namespace(params), scaling.x_spread[0]

    def described(row: Row, block: Block) -> np.ndarray:
        """The first two moments, and the slopes of the first."""
        block = block._replace(weights=1.0 * (block.weights > 0))
        moments = block_values(RegressorMoments(row), tobit.layout, params, block).T * block.weights
        return xp.concatenate([moments, block_scores(RegressorMean(row), tobit.layout, params, block)])

    found, scores = xp.zeros((2 + len(params), len(x.value))), xp.zeros((len(params), len(x.value)))
    for block, positions in tobit.likelihood.each_block(described, lambda row: row.hidden > 0):
        found = add_at(found, positions, block)
    for block, positions in tobit.likelihood.scores(params):
        scores = add_at(scores, positions, tobit.inverse @ block)
    mean = xp.where(x.hidden, scaling.x_centre[0] + spread * found[0], x.value)
    return Proxy(mean, spread**2 * (found[1] - found[0] ** 2), spread * found[2:], scores)


def tail_means(proxy: Proxy, data: Observations) -> Proxy:
    """The average of an estimated proxy over the hidden rows of each side."""
    assert proxy.slopes is not None and proxy.influence is not None
    members = 1.0 * (data.variables[0].side == np.array([[-1], [1]]))
    totals = members @ data.survey.weights
    shares = members * data.survey.weights / (totals + (totals == 0))[:, None]
    values = shares @ proxy.values @ members
    influence = shares * (proxy.values - values) + shares @ proxy.slopes.T @ proxy.influence
    return Proxy(values, None, members, influence)


def independent_proxy(sample: Sample) -> Proxy:
    """g1 = g0, equation 28, as the linear regression of x on the seen rows."""
    design, x = sample.design("theta"), sample.data.variables[0].value
    first = least_squares(x, design, sample.data.survey.weights * sample.data.complete)
    xp = namespace(x)
    return Proxy(x - first.residuals, xp.full_like(x, first.variance), xp.array(list(design.values())), first.influence)


def known_proxy(known_mean: float | str, sample: Sample, selection: Selection) -> Proxy:
    values, x = _given("known_mean", known_mean, sample.data, selection), sample.data.variables[0].value
    transformed = not is_traced(x) and not np.array_equal(x, selection.mask.select(selection.readings[0].values))
    if transformed and np.abs(values - x).max() > _IMPLAUSIBLE * np.ptp(x):
        raise OptionError(f"known_mean must be the mean of {sample.data.names[0]}, not of the untransformed column.")
    return Proxy(values)


def substitutes(substitute: float | str | None, sample: Sample, selection: Selection) -> Proxy:
    """A value in the column's own units: by default the limit, moved outwards by a factor of √2."""
    mask, reading, marker = selection.mask, selection.readings[0], sample.specification.markers[0]
    limits, side, encoder = mask.select(reading.values), mask.select(reading.side), sample.specification.encoder
    if substitute is None:
        raw = limits * np.sqrt(2) ** (side * namespace(limits).sign(limits))
    else:
        raw = namespace(limits).where(side == 0, limits, _given("substitute", substitute, sample.data, selection))
    transform = encoder.transform(marker, mask.select_all(marker.other_columns(selection.table, encoder.scope)))
    return Proxy(require_finite(transform(raw), f"the substitute for {marker.name}"))


def _given(option: str, value: float | str, data: Observations, selection: Selection) -> np.ndarray:
    x, xp = data.variables[0], namespace(data.variables[0])
    if isinstance(value, str):
        values = selection.mask.select(selection.table.numbers(value))
    elif not isinstance(value, Real):
        raise OptionError(f"{option} must be a number or the name of a column, not {type(value).__name__}.")
    elif faulty((x.side < 0) & (x.side > 0).any()):
        raise OptionError(f"{data.names[0]} is censored at both ends, so {option} must be a column, not one number.")
    else:
        values = xp.full_like(x.value, value)
    values = xp.where(x.side == 0, x.value, values)
    if faulty(~xp.isfinite(values)):
        raise DataError(f"{option} is missing or infinite in {(~np.isfinite(values)).sum():,} censored rows.")
    return values

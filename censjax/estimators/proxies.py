"""Stand-ins for the hidden values of a regressor, with the influence of the step that estimates them."""

from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import add_at
from censjax.core.assembler import block_scores
from censjax.core.hidden_law import hidden_mean, hidden_moments
from censjax.errors import ConvergenceError, DataError, OptionError
from censjax.estimators.law_fit import LawFit
from censjax.estimators.least_squares import least_squares
from censjax.inputs.censored_data import CensoredData, CensoredReader
from censjax.inputs.formula.design import require_finite
from censjax.results.fitted_law import FittedLaw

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


def normal_proxy(tobit: LawFit) -> Proxy:
    """g1 of equation 43, from the normal law of x."""
    if not tobit.solution.converged:
        raise ConvergenceError("The first step, a tobit for the censored regressor, did not converge.")
    sample, params, scaling = tobit.sample, tobit.solution.params, tobit.sample.scaling
    rows = sample.unpacked()
    mean, variance = FittedLaw(sample, tobit.layout, params, tobit.inverse).evaluate(hidden_moments, rows)

    def in_row_order(blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        total = np.zeros((len(params), len(mean)))
        for block, positions in blocks:
            total = add_at(total, positions, np.asarray(block))
        return total

    weighted = (block_scores(hidden_mean, tobit.layout, params, block) for block in sample.hidden.blocks)
    slopes = in_row_order(zip(weighted, sample.hidden.positions, strict=True)) * scaling.x_scale / rows.weights
    influence = tobit.inverse @ in_row_order(tobit.likelihood.scores(params))
    return Proxy(scaling.x_shift + scaling.x_scale * mean, scaling.x_scale**2 * variance, slopes, influence)


def tail_means(proxy: Proxy, data: CensoredData) -> Proxy:
    """The average of an estimated proxy over the hidden rows of each side."""
    assert proxy.slopes is not None and proxy.influence is not None
    members = np.array([data.side == side for side in (-1, 1) if (data.side == side).any()], dtype=float)
    shares = members * data.survey.weights / (members @ data.survey.weights)[:, None]
    values = shares @ proxy.values @ members
    influence = shares * (proxy.values - values) + shares @ proxy.slopes.T @ proxy.influence
    return Proxy(values, None, members, influence)


def independent_proxy(data: CensoredData) -> Proxy:
    """g1 = g0, equation 28, as the linear regression of x on the seen rows."""
    design = data.equations["theta"]
    first = least_squares(data.x, design, data.survey.weights * (data.side == 0))
    slopes = np.array(list(design.values()))
    return Proxy(data.x - first.residuals, np.full_like(data.x, first.variance), slopes, first.influence)


def known_proxy(known_mean: float | str, reader: CensoredReader, data: CensoredData) -> Proxy:
    values = _given("known_mean", known_mean, reader, data)
    transformed = not np.array_equal(data.x, reader.mask.select(reader.reading.values))
    if transformed and np.abs(values - data.x).max() > _IMPLAUSIBLE * np.ptp(data.x):
        raise OptionError(f"known_mean must be the mean of {data.regressor}, not of the untransformed column.")
    return Proxy(values)


def substitutes(substitute: float | str | None, reader: CensoredReader, data: CensoredData) -> Proxy:
    """A value in the column's own units: by default the limit, moved outwards by a factor of √2."""
    limits, side = reader.mask.select(reader.reading.values), reader.mask.select(reader.reading.side)
    if substitute is None:
        raw = limits * np.sqrt(2) ** (side * np.sign(limits))
    else:
        raw = np.where(side == 0, limits, _given("substitute", substitute, reader, data))
    return Proxy(require_finite(reader.transform(data.memory)(raw), f"the substitute for {data.regressor}"))


def _given(option: str, value: float | str, reader: CensoredReader, data: CensoredData) -> np.ndarray:
    if isinstance(value, str):
        values = reader.mask.select(reader.table.numbers(value))
    elif not isinstance(value, Real):
        raise OptionError(f"{option} must be a number or the name of a column, not {type(value).__name__}.")
    elif (data.side < 0).any() and (data.side > 0).any():
        raise OptionError(f"{data.regressor} is censored at both ends, so {option} must be a column, not one number.")
    else:
        values = np.full_like(data.x, value)
    values = np.where(data.side == 0, data.x, values)
    if not np.isfinite(values).all():
        raise DataError(f"{option} is missing or infinite in {(~np.isfinite(values)).sum():,} censored rows.")
    return values

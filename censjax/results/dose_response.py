"""The regressors along a grid of one variable, less those at a reference value."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from censjax.errors import OptionError, check_choice
from censjax.inputs.regressors import Regressors, Span
from censjax.results.predictions import as_matrix

_POINTS = 100
# How far the curve runs on past a limit: a share of the measured range, or on a logarithmic axis a factor.
_BEYOND, _FACTOR_BEYOND = 0.15, 3.0


class Doses(NamedTuple):
    """`slopes` (m, k) take the coefficients to the change in the index, from `reference` to each of the `values`."""

    variable: str
    values: np.ndarray
    reference: float
    slopes: np.ndarray
    span: Span
    logarithmic: bool


def doses(
    regressors: Regressors,
    names: tuple[str, ...],
    variable: str | None,
    values: Sequence[float] | None,
    reference: float | None,
    at: Mapping[str, Any] | None,
) -> Doses:
    typical, at = regressors.typical, dict(at or {})
    if not typical.spans:
        raise OptionError("A dose-response curve needs a numeric regressor, and the formula has none.")
    variable = typical.focus[0] if variable is None and len(typical.focus) == 1 else variable
    check_choice("variable", variable, tuple(typical.spans))
    variable = str(variable)
    for name, value in at.items():
        check_choice("A name in at", name, tuple(other for other in typical.values if other != variable))
        if np.ndim(value) or (name in typical.spans and not isinstance(value, Real)):
            raise OptionError(f"at must give {name} one {'number' if name in typical.spans else 'label'}: {value!r}.")
    span, logged = typical.spans[variable], re.compile(rf"log\w*\(`?{re.escape(variable)}\b")
    logarithmic = bool(np.fmin(span.low, span.lower) > 0) and any(map(logged.search, names))
    if reference is None:
        reference = typical.values[variable] if np.isnan(span.lower) else span.lower
    points = np.append(_grid(span, logarithmic, reference) if values is None else values, reference)
    if points.dtype.kind not in "fiu" or not np.isfinite(points).all() or len(points) < 2:
        raise OptionError("values must hold finite numbers, and reference must be one.")
    count = len(points)
    design = as_matrix(regressors.design(typical.columns(count, at | {variable: points}), count), names)
    return Doses(variable, points[:-1], float(reference), design[:-1] - design[-1], span, logarithmic)


def _grid(span: Span, logarithmic: bool, reference: float) -> np.ndarray:
    low, high = np.fmin(span.low, span.lower), np.fmax(span.high, span.upper)
    step = _BEYOND * (high - low)
    if span.below:
        # What has a limit that is not negative, such as a concentration, is taken never to be negative itself.
        low = low / _FACTOR_BEYOND if logarithmic else low - step if low < 0 else max(low - step, low / _FACTOR_BEYOND)
    if span.above:
        high = high * np.sqrt(_FACTOR_BEYOND) if logarithmic else high + step
    marks = [mark for mark in (reference, span.lower, span.upper) if isinstance(mark, Real) and low <= mark <= high]
    spaced = np.geomspace(low, high, _POINTS) if logarithmic else np.linspace(low, high, _POINTS)
    return np.union1d(spaced, np.array(marks))

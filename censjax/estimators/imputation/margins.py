"""Fits one variable's skewed law given the complete columns, on its own scale or on that of its logarithm."""

from typing import NamedTuple

import numpy as np

from censjax.core.imputation.margins import Margin, MarginRow
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, unpack
from censjax.core.likelihood.recorded import Recorded
from censjax.core.solve.newton import Derivatives, maximise
from censjax.inputs.imputation.variables import Variable
from censjax.runtime.kernels import block_derivatives

# The sampler fits the scores' means and variances afresh, so the shape need not be exact.
_MOST_ROWS, _BLOCK_ROWS, _TOLERANCE = 8192, 512, 1e-2
# The prior standard deviations of the parameters, for a standardised variable.
_DOUBT = {"centre": 3.0, "log_scale": 1.0, "skew": 1.0, "log_tail": 0.4}
_OPEN = 50.0
# A table reaches this many times the recorded range past it.
_REACH = 3.0


class Scale(NamedTuple):
    """Takes a variable to units in which its table runs from 0 to 1, by way of its logarithm if it is `logged`."""

    logged: bool = False
    origin: float = 0.0
    span: float = 1.0

    def to_units(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return ((np.log(np.maximum(values, 0.0)) if self.logged else values) - self.origin) / self.span

    def from_units(self, values: np.ndarray) -> np.ndarray:
        values = self.origin + self.span * values
        return np.exp(np.minimum(values, 300.0)) if self.logged else values


class FittedMargin(NamedTuple):
    """The `margin` is in the `scale`'s units, with a centre (n,). The log posterior is on the formula's scale."""

    scale: Scale
    margin: Margin
    log_posterior: float


def fit_margin(variable: Variable, controls: np.ndarray, weights: np.ndarray) -> FittedMargin:
    """`controls` (q, n) are whitened."""
    positive = (variable.high > 0).all() and ((variable.low >= 0) | np.isinf(variable.low)).all()
    fits = [_fitted(variable, Scale(logged), controls, weights) for logged in (False, True)[: 1 + positive]]
    return max(fits, key=lambda fit: fit.log_posterior)


def _fitted(variable: Variable, scale: Scale, controls: np.ndarray, weights: np.ndarray) -> FittedMargin:
    ends = np.array([scale.to_units(variable.low), scale.to_units(variable.high)])
    recorded, finite = Recorded.between(*ends), ends[np.isfinite(ends)]
    centre, spread = recorded.standard(weights)
    if not spread > 0:
        return FittedMargin(scale, Margin(0.0, 1.0, 0.0, 1.0), -np.inf)
    low, high = np.nan_to_num((ends - centre) / spread, neginf=-_OPEN, posinf=_OPEN)
    rows = np.flatnonzero(np.isfinite(variable.low) | np.isfinite(variable.high))
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]
    padded = np.resize(rows, -(-len(rows) // _BLOCK_ROWS) * _BLOCK_ROWS)
    shares = np.pad(weights[rows], (0, len(padded) - len(rows)))
    columns = {"low": low, "high": high, "hidden": 1.0 * recorded.hidden}
    blocks = [
        Block({"controls": controls[:, own]}, {name: column[own] for name, column in columns.items()}, part, {})
        for own, part in zip(padded.reshape(-1, _BLOCK_ROWS), shares.reshape(-1, _BLOCK_ROWS), strict=True)
    ]
    layout = ParameterLayout((Index("centre", "controls", len(controls)), *map(Index, list(_DOUBT)[1:])), wide=True)
    precision = layout.join({index.name: np.full(index.size, _DOUBT[index.name] ** -2) for index in layout.indices})

    def objective(params: np.ndarray, memory: None) -> Derivatives:
        packed = np.sum([block_derivatives(MarginRow(), layout, params, block) for block in blocks], axis=0)
        (value, gradient, hessian), pull = unpack(packed, layout), precision * params
        return Derivatives(value - pull @ params / 2, gradient - pull, hessian - np.diag(precision))

    top = maximise(objective, np.zeros(layout.size), tolerance=_TOLERANCE, max_steps=40, radius=0.5)
    at, seen = layout.split(top.params), rows[~recorded.hidden[rows]]
    margin = Margin.of(at | {"centre": at["centre"] @ controls})
    jacobian = weights[seen] @ (np.log(spread) + scale.logged * ends[0, seen])
    reach = 0.0 if variable.bounded else _REACH * np.ptp(finite)
    scale = Scale(scale.logged, finite.min() - reach, np.ptp(finite) + 2 * reach)
    moved = (centre + spread * margin.centre - scale.origin) / scale.span, margin.scale * spread / scale.span
    return FittedMargin(scale, Margin(*moved, *margin[2:]), float(top.derivatives.value - jacobian))

"""A count's or a binary outcome's likelihood, with any number of effects maximised out by weighted least squares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, block_rows
from censjax.core.likelihood.families import Family
from censjax.core.likelihood.normal import log_cdf
from censjax.core.likelihood.recorded import Recorded
from censjax.core.solve.newton import Derivatives, Solution
from censjax.estimators.effects.slopes import Slopes, climb, whitened
from censjax.inputs.effects import Factor
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.within import Within
from censjax.runtime.passes import filled
from censjax.runtime.programs import Program

# No effect moves further than this in one step, and the steps end when one would gain this much for each row.
_REACH, _GAIN, _MOST_STEPS = 4.0, 1e-17, 200
# A row that is fitted all but perfectly keeps this curvature, so that its working residual stays finite.
_LEAST_CURVATURE = 1e-14


def profiled_likelihood(
    family: Family,
    y: np.ndarray,
    design: NamedColumns,
    offset: np.ndarray,
    factors: tuple[Factor, ...],
    weights: np.ndarray,
    corrected: bool,
) -> Slopes:
    """If `corrected`, a binary outcome's slopes lose the leading term of the bias from the effects' noise."""
    (columns, jacobian), guess = whitened(design, weights), family.guess(Recorded.of(y), 0.0)
    zeros, index = np.zeros(len(columns)), guess - Within(factors, weights)(guess - offset)
    likelihood = Profiled(family, y, factors, weights, Point(zeros, index, columns), zeros)
    surface = climb(likelihood, zeros, len(y), jacobian, design)
    likelihood = likelihood.anchored(surface.best)
    if corrected and surface.best.converged:
        likelihood = replace(likelihood, tilt=likelihood.score_bias())
        surface = climb(likelihood, surface.best.params, len(y), jacobian, design)
        likelihood = likelihood.anchored(surface.best)
    _, index, columns = likelihood.anchor
    values, slopes, _ = row_terms(family, y, index)
    influence = jacobian @ surface.bread @ (columns * (slopes * weights))
    return Slopes(replace(surface, objective=likelihood), influence, float(values @ weights), index)


class Point(NamedTuple):
    """Parameters (k,), each row's index (n,) there, and its derivatives (k, n) as the effects follow the parameters."""

    params: np.ndarray
    indices: np.ndarray
    design: np.ndarray


@dataclass(frozen=True)
class Profiled:
    """An objective, which is the log-likelihood less `tilt @ params`. The effects' search starts from `anchor`."""

    family: Family
    y: np.ndarray
    factors: tuple[Factor, ...]
    weights: np.ndarray
    anchor: Point
    tilt: np.ndarray

    def __call__(self, params: np.ndarray, memory: Point | None = None) -> Derivatives:
        last, weights = memory or self.anchor, self.weights
        index = last.indices + (params - last.params) @ last.design
        values, slopes, curvatures = row_terms(self.family, self.y, index)
        for _ in range(_MOST_STEPS):
            if not np.isfinite(value := values @ weights):
                break
            masses = np.maximum(-curvatures, _LEAST_CURVATURE)
            within, working = Within(self.factors, masses * weights), slopes / masses
            step = working - within(working)
            if step**2 * masses @ weights < _GAIN * (len(index) + abs(value)):
                design = np.array([within(column) for column in last.design])
                gradient, hessian = design @ (slopes * weights) - self.tilt, -design * (masses * weights) @ design.T
                return Derivatives(value - self.tilt @ params, gradient, hessian, Point(params, index + step, design))
            index, (values, slopes, curvatures) = self._uphill(index, step, value)
        return Derivatives(np.nan, 0 * params, np.zeros((len(params),) * 2))

    def anchored(self, solution: Solution) -> "Profiled":
        return replace(self, anchor=self(solution.params, solution.derivatives.memory).memory or self.anchor)

    def score_bias(self) -> np.ndarray:
        """(k,) the mean of a binary outcome's gradient at the truth (Fernández-Val and Weidner, 2016)."""
        _, index, design = self.anchor
        zero, one = (row_terms(self.family, 0 * index + y, index) for y in (0, 1))
        information = -sum(np.exp(value) * curvature for value, _, curvature in (zero, one)) * self.weights
        within, noise = Within(self.factors, information), np.zeros(len(index))
        for factor in self.factors:
            # An effect that another one contains adds no noise of its own.
            if not any(other.determines(factor.codes) for other in self.factors[: self.factors.index(factor)]):
                noise += (factor.totals(information * self.weights) / factor.totals(information) ** 2)[factor.codes]
        bend = np.exp(one[0]) * (one[2] + one[1] ** 2) * (one[1] - zero[1])
        return -0.5 * np.array([within(column) for column in design]) @ (bend * noise * self.weights)

    def _uphill(self, index: np.ndarray, step: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray]:
        step = step / max(1.0, float(np.abs(step).max()) / max(_REACH, float(np.abs(index).max())))
        for _ in range(_MOST_STEPS):
            if (found := row_terms(self.family, self.y, index + step))[0] @ self.weights >= value - 1e-12 * abs(value):
                break
            step = step / 2
        return index + step, found


def row_terms(family: Family, y: np.ndarray, index: np.ndarray) -> np.ndarray:
    """(3, n) each row's log-likelihood, with its slope and curvature in the index."""
    size = 2 * block_rows(0)

    def of_block(rows: slice) -> np.ndarray:
        count = len(y[rows])
        return np.asarray(_terms(family, *(np.resize(column[rows], size) for column in (y, index))))[:, :count]

    return filled(3, len(y), of_block)


@partial(jax.jit, static_argnums=0)
def _block_terms(family: Family, y: Array, index: Array) -> Array:
    def values(index: Array) -> Array:
        return log_cdf((2 * y - 1) * index) if family.latent_normal else family.log_density(y, index, 0.0)

    def differentiated(function: Callable) -> Callable:
        return lambda index: jax.jvp(function, (index,), (jnp.ones_like(index),))

    (value, slope), (_, curvature) = differentiated(differentiated(values))(index)
    return jnp.stack([value, slope, curvature])


_terms = Program(_block_terms, 1)

"""Maximises a user's own likelihood under the Python driver. A large sample is cut into parts for the cores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from censjax.core.arrays import on_accelerator
from censjax.core.likelihood.own import OwnLikelihood
from censjax.core.solve.newton import Derivatives, Solution, maximise_sum, with_secant_hessian
from censjax.core.solve.solvers import Solver
from censjax.runtime.devices import in_threads

_PART_ROWS = 2**15
# With fewer parameters, a Hessian costs too little more than a gradient to repay compiling both.
_MANY_PARAMETERS = 10


def maximise_own(model: OwnLikelihood, start: np.ndarray, solver: Solver) -> tuple[OwnLikelihood, Solution, np.ndarray]:
    """As `OwnLikelihood.solve` for rows in NumPy arrays, and with the scores (p, n) at the maximum."""
    newton = isinstance(solver, str) and solver == "newton"
    if newton and len(model.weights) > 2 * _PART_ROWS and not on_accelerator():
        # A subsample of the size of a part shares its programs.
        chosen = np.linspace(0, np.flatnonzero(model.weights)[-1], _PART_ROWS).astype(int)
        scaled, pilot = _with_rows(model, lambda column: column[chosen]).solve(start, solver)
        if pilot.converged:
            whole = _InParts.of(replace(model, scale=scaled.scale))
            if (solution := whole.climb(pilot, scaled.weights.sum())).converged:
                return whole.model, solution, np.hstack(whole.each(OwnLikelihood.scores, solution.params))
    # A subsample may miss the few rows that determine or bound a parameter.
    model, solution = jax.block_until_ready(jax.device_put(model)).solve(start, solver)
    return model, solution, model.scores(solution.params)


@dataclass(frozen=True)
class _InParts:
    model: OwnLikelihood
    parts: list[OwnLikelihood]

    @classmethod
    def of(cls, model: OwnLikelihood) -> "_InParts":
        def part(first: int) -> OwnLikelihood:
            own = _with_rows(model, lambda column: column[first : first + _PART_ROWS])
            padding = (0, _PART_ROWS - len(own.weights))
            padded = _with_rows(own, lambda column: np.pad(column, padding, "edge")) if padding[1] else own
            return replace(padded, weights=np.pad(own.weights, padding))

        return cls(model, [part(first) for first in range(0, len(model.weights), _PART_ROWS)])

    def each(self, method: Callable[[OwnLikelihood, np.ndarray], Any], params: np.ndarray) -> list[Any]:
        return list(in_threads(method, [(part, params) for part in self.parts]))

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        values, gradients, hessians, *_ = zip(*self.each(OwnLikelihood.__call__, params), strict=True)
        return Derivatives(sum(values), sum(gradients), sum(hessians))

    def climb(self, pilot: Solution, pilot_rows: float) -> Solution:
        def first_order(params: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = zip(*self.each(OwnLikelihood.first_order, params), strict=True)
            return sum(values), np.sum(gradients, axis=0)

        start, rows = pilot.params, self.model.weights.sum()
        if len(start) >= _MANY_PARAMETERS:
            cheap = with_secant_hessian(first_order, pilot.derivatives.hessian * (rows / pilot_rows))
            start = maximise_sum(cheap, start, None, rows, max_steps=12, radius=10.0).params
        return self.model.judged(maximise_sum(self, start, None, rows, radius=10.0))


def _with_rows(model: OwnLikelihood, choose: Callable[[np.ndarray], np.ndarray]) -> OwnLikelihood:
    return replace(model, data=jax.tree.map(choose, model.data), weights=choose(model.weights))

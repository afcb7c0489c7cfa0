"""Newton's method with a backtracking line search, for every estimator."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from censjax.core.arrays import Array, choose, loop, namespace


class Status(IntEnum):
    """How a solve ended. Results hold it as an integer array."""

    RUNNING = -1
    CONVERGED = 0
    TOO_MANY_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3
    NOT_IDENTIFIED = 4
    OUTSIDE_HULL = 5
    INNER_FAILED = 6
    # These two come from no solver: an estimator raised in a simulation, or a refit met a row that it cannot encode.
    RAISED = 7
    UNKNOWN_ROW = 8


class Derivatives(NamedTuple):
    """An objective at one point.

    Attributes:
        value: scalar.
        gradient: (p,).
        hessian: (p, p).
        memory: a pytree that is handed to the next evaluation, such as a warm start.
        exact: False where `value` is a finite stand-in for minus infinity.
    """

    value: Array
    gradient: Array
    hessian: Array
    memory: Any = None
    exact: Array = True


Objective = Callable[[Array, Any], Derivatives]
"""Maps parameters (p,) and the last accepted point's memory to derivatives."""


class Solution(NamedTuple):
    """Where a solve ended.

    Attributes:
        params: (p,).
        derivatives: at the last point evaluated, which is within the tolerance of `params`.
        status: a `Status`.
        steps: the number of evaluations.
        decrement: g'(-H)⁻¹g, twice the gain that one more step would bring. It has no units.
    """

    params: Array
    derivatives: Derivatives
    status: Array
    steps: Array
    decrement: Array

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    def failing(self, condition: Array, status: Status) -> "Solution":
        """Withdraw a claim of convergence where `condition` holds."""
        xp = namespace(self.status, condition)
        return self._replace(status=xp.where(self.converged & condition, status.value, self.status))


class _State(NamedTuple):
    best: Solution
    direction: Array
    length: Array


def maximise_sum(objective: Objective, start: Array, memory: Any, rows: Array, **limits: Any) -> Solution:
    """Maximise a sum over so many rows, to a tolerance that is safely above its rounding error."""
    traced = namespace(start) is not np
    return maximise(objective, start, memory, tolerance=1e-15 * (rows + 100), refine=traced, **limits)


def maximise(
    objective: Objective,
    start: Array,
    memory: Any = None,
    *,
    tolerance: Array,
    max_steps: int = 300,
    radius: float = float("inf"),
    refine: bool = False,
) -> Solution:
    """Maximise an objective. A JAX `start` gives a `lax.while_loop`, and a NumPy one a Python loop.

    No step moves a parameter by more than `radius` times (1 + the largest parameter). With `refine` it
    takes one step past the tolerance, so that the Hessian too is exact enough to be differenced.
    """
    xp = namespace(start)
    zeros, infinity = xp.zeros_like(start), xp.asarray(xp.inf, dtype=float)
    # Starting from minus infinity with no direction leaves one call of the objective to compile.
    nowhere = Derivatives(-infinity, zeros, xp.outer(zeros, zeros), memory, xp.asarray(False))
    first = Solution(start, nowhere, xp.asarray(Status.RUNNING.value), xp.asarray(0), infinity)

    def step(state: _State) -> _State:
        best = state.best
        trial = best.params + state.length * state.direction
        found = objective(trial, best.derivatives.memory)
        finite = xp.isfinite(found.value + found.gradient.sum() + found.hessian.sum())
        required = 1e-4 * state.length * (best.derivatives.gradient @ state.direction)
        rounding = 1e-12 * xp.abs(found.value) + xp.minimum(1e3 * tolerance, 1e-3)
        accepted = finite & (found.value >= best.derivatives.value + required - rounding)

        found = found._replace(exact=xp.asarray(found.exact))
        usable = choose(accepted, found, best.derivatives)
        direction = _ascent(usable.gradient, usable.hessian)
        decrement = usable.gradient @ direction
        params = xp.where(accepted, trial, best.params)
        reach = xp.abs(direction).max(initial=0.0) / (1 + xp.abs(params).max(initial=0.0))
        fresh = xp.minimum(1.0, radius / xp.maximum(reach, 1e-300))
        length = xp.where(accepted, fresh, state.length * xp.where(finite, 0.3, 0.05))

        status = xp.where(best.steps + 1 >= max_steps, Status.TOO_MANY_STEPS.value, Status.RUNNING.value)
        status = xp.where(length * decrement < 1e-3 * tolerance, Status.STALLED.value, status)
        close = decrement < tolerance
        if refine:
            close &= (best.decrement < tolerance) | (decrement < 1e-3 * tolerance)
        status = xp.where(close, Status.CONVERGED.value, status)
        status = xp.where((best.steps == 0) & ~finite, Status.NOT_FINITE.value, status)
        return _State(Solution(params, usable, status, best.steps + 1, decrement), direction, length)

    def going(state: _State) -> Array:
        return state.best.status == Status.RUNNING.value

    best, direction, _ = loop(xp, going, step, _State(first, zeros, xp.ones(())))
    # The last step is too small to need checking, unless it runs along a flat ridge.
    small = xp.all(xp.abs(direction) <= 1e-2 * (1 + xp.abs(best.params)))
    polished = best._replace(
        params=best.params + direction,
        derivatives=best.derivatives._replace(value=best.derivatives.value + best.decrement / 2),
    )
    return choose(best.converged & small, polished, best)


def with_secant_hessian(first_order: Callable[[np.ndarray], tuple[float, np.ndarray]], guess: np.ndarray) -> Objective:
    """An objective for the Python driver, whose Hessian starts as `guess` and learns by the BFGS update."""

    def objective(params: np.ndarray, last: tuple[np.ndarray, np.ndarray, np.ndarray] | None) -> Derivatives:
        (value, gradient), hessian = first_order(params), guess
        if last is not None:
            step, change, hessian = params - last[0], gradient - last[1], last[2]
            if step @ change < 0:
                expected = hessian @ step
                hessian = (
                    hessian
                    + np.outer(change, change) / (step @ change)
                    - np.outer(expected, expected) / (step @ expected)
                )
        return Derivatives(value, gradient, hessian, (params, gradient, hessian))

    return objective


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Scale a symmetric matrix to a unit diagonal. Return it with the scale (p,) that was divided out."""
    xp = namespace(matrix)
    diagonal = xp.abs(xp.diagonal(matrix))
    scale = xp.sqrt(xp.where(diagonal > 1e-150, diagonal, 1.0))
    return matrix / xp.outer(scale, scale), scale


def _ascent(gradient: Array, hessian: Array) -> Array:
    """The Newton direction, with curvature of the wrong sign reversed so that it always leads uphill."""
    xp = namespace(gradient, hessian)
    scaled, scale = equilibrate(-hessian)
    curvature, axes = xp.linalg.eigh(scaled)
    return axes @ (axes.T @ (gradient / scale) / xp.maximum(xp.abs(curvature), 1e-13)) / scale

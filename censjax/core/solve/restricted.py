"""Maximisation under equality restrictions, which likelihood-ratio tests and profile intervals rest on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from censjax.core.arrays import Array, loop, namespace
from censjax.core.solve.newton import Derivatives, Objective, Solution, maximise


class Restriction(NamedTuple):
    """Functions c(params) that should be zero, at one point: values (r,), Jacobian (r, p), Hessians (r, p, p)."""

    value: Array
    jacobian: Array
    hessians: Array


class _Projection(NamedTuple):
    params: Array
    length: Array
    gap: Array
    count: Array


def maximise_restricted(
    objective: Objective,
    restrict: Callable[[Array], Restriction],
    near: Solution,
    pull: Array,
    *,
    tolerance: Array,
    radius: float = float("inf"),
) -> Solution:
    """Maximise over the parameters that satisfy a restriction. The result is in the full space.

    Args:
        near: a solution close by, from which the search starts.
        pull: (p, p) positive semi-definite. The start moves from `near` along `pull @ jacobian.T`,
            so the inverse of -H leads straight to the answer of a quadratic problem.
    """
    xp = namespace(near.params)

    def onto(params: Array, normals: Callable[[Array], Array]) -> Array:
        """Solve the restriction by Newton's method, moving only along `normals(jacobian)`."""

        def step(state: _Projection) -> _Projection:
            here = restrict(state.params)
            along = normals(here.jacobian)
            crossing = here.jacobian @ along
            move = along @ _solve(crossing, here.value)
            trial = state.params - state.length * move
            # Measuring the gap by the step that it would take makes the test free of the restriction's units.
            closer = xp.linalg.norm(along @ _solve(crossing, restrict(trial).value)) <= xp.linalg.norm(move)
            gap = xp.abs(move).max() / (1 + xp.abs(state.params).max())
            length = xp.where(closer, xp.minimum(1.0, 2 * state.length), state.length / 4)
            return _Projection(xp.where(closer, trial, state.params), length, gap, state.count + 1)

        first = _Projection(params, xp.ones(()), xp.ones(()), xp.asarray(0))
        last = loop(xp, lambda state: (state.gap > 1e-11) & (state.count < 200), step, first)
        return xp.where(last.gap <= 1e-11, last.params, xp.nan)

    base = onto(near.params, lambda jacobian: pull @ jacobian.T)
    # Far from the estimate that path can miss a curved restriction, which the shortest path still meets.
    base = xp.where(xp.isnan(base), onto(near.params, xp.transpose), base)
    jacobian = xp.nan_to_num(restrict(base).jacobian)
    axes = xp.linalg.qr(jacobian.T, mode="complete")[0]
    normal, tangent = axes[:, : len(jacobian)], axes[:, len(jacobian) :]

    def lift(free: Array) -> Array:
        return onto(base + tangent @ free, lambda _: normal)

    def reduced(free: Array, memory: Any) -> Derivatives:
        params = lift(free)
        full, here = objective(params, memory.memory), restrict(params)
        crossing = here.jacobian @ normal
        slopes = tangent - normal @ _solve(crossing, here.jacobian @ tangent)
        multipliers = _solve(crossing.T, normal.T @ full.gradient)
        hessian = full.hessian - xp.tensordot(multipliers, here.hessians, axes=1)
        full = full._replace(exact=xp.asarray(full.exact))
        return Derivatives(full.value, slopes.T @ full.gradient, slopes.T @ hessian @ slopes, full, full.exact)

    start = xp.zeros(tangent.shape[1])
    found = maximise(reduced, start, near.derivatives, tolerance=tolerance, radius=radius)
    full = found.derivatives.memory._replace(value=found.derivatives.value)
    return found._replace(params=lift(found.params), derivatives=full)


def _solve(matrix: Array, target: Array) -> Array:
    """Solve a small system. A singular one gives NaN in NumPy too, as it does in JAX."""
    xp = namespace(matrix, target)
    sign, size = xp.linalg.slogdet(matrix)
    regular = (sign != 0) & xp.isfinite(size)
    return xp.where(regular, xp.linalg.solve(xp.where(regular, matrix, xp.eye(len(matrix))), target), xp.nan)

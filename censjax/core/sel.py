"""Smoothed empirical likelihood as pure functions of arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array, require_x64
from censjax.core.implicit import follow
from censjax.core.missing import Missing
from censjax.core.multipliers import inner_problem, inside_hull, moment_scale, solve_each, solve_multipliers
from censjax.core.neighbours import Neighbourhoods
from censjax.core.newton import Solution
from censjax.core.sandwich import Clusters, meat
from censjax.core.sel_problem import Flattened, RowMoments, SELProblem
from censjax.errors import DataError

Moment = Callable[[Any, Any], Any]
"""Maps a pytree of parameters and one row of the data to a scalar or a vector."""


class SELFit(NamedTuple):
    """The result of `fit_sel`.

    Attributes:
        params: a pytree like the start.
        cov: (p, p) the sandwich covariance, in the order of `jax.flatten_util.ravel_pytree(params)`.
        value: the maximum of SEL, which is at most 0.
        converged: whether `status` is `Status.CONVERGED`. It never is outside the convex hull.
        status: a `Status`.
        steps: the number of times that the inner problems were solved.
    """

    params: Any
    cov: Array
    value: Array
    converged: Array
    status: Array
    steps: Array


def sel_objective(
    params: Any,
    moment: Moment,
    data: Any,
    near: Neighbourhoods,
    *,
    missing: Missing | None = None,
    strict: bool = False,
) -> Array:
    """SEL(θ) = -Σ_i ω_i max_λ Σ_j w_ij log(1 + λ'ρ_j(θ)), differentiable to any order.

    Where zero is outside a neighbourhood's convex hull the true value is minus infinity. That is returned
    if `strict`. Otherwise the neighbourhood counts about -16, with a gradient that leads back to the hull.
    """
    require_x64()
    return _objective(params, data, near, missing, moment=moment, strict=strict)


def transformed_moment(params: Any, moment: Moment, data: Any, missing: Missing) -> Array:
    """ρ = μ + D (g - μ) / π for each row, (n, q). The data may hold NaN on the rows that are not observed."""
    require_x64()
    return _row_moments(moment, params, data, jnp.arange(len(missing.observed)), missing)().T


def fit_sel(
    moment: Moment,
    start: Any,
    data: Any,
    near: Neighbourhoods,
    *,
    missing: Missing | None = None,
    clusters: Clusters | None = None,
) -> SELFit:
    """Maximise SEL. Failure is reported in the result's `status`.

    Args:
        moment: g, whose mean given the conditioning variables is zero. It is compiled once for each function.
        start: any pytree of floats. It need not be inside the convex hull.
        data: a pytree of arrays with n rows.
        near: from `neighbourhoods` or `cell_neighbourhoods`, which also take the sampling weights.
        missing: if given, the transformed moment takes the place of g.
        clusters: the sampling design for `cov`.
    """
    require_x64()
    return _fit(start, data, near, missing, clusters, moment=moment)


def solve_sel(
    moment: Moment, start: Any, data: Any, near: Neighbourhoods, missing: Missing | None
) -> tuple[SELProblem, Solution]:
    """The problem in internal parameters, with a solution that is differentiable in the data."""
    moments = _row_moments(moment, start, data, near.order, missing)
    zeros = jnp.zeros_like(moments.origin)
    frozen = SELProblem(jax.lax.stop_gradient(moments), near.frozen())
    frozen = frozen.centred_at(frozen.pilot(zeros))
    assert isinstance(frozen.moments, RowMoments)
    problem = SELProblem(replace(moments, origin=frozen.moments.origin, basis=frozen.moments.basis), near)
    return problem, follow(
        lambda params, memory, problem: problem(params, memory), _inverse, problem, frozen.solve(zeros)
    )


def sel_covariance(problem: SELProblem, solution: Solution, clusters: Clusters | None) -> Array:
    """The sandwich (p, p), in the problem's internal parameters."""
    inverse = _inverse(solution.derivatives.hessian)
    return inverse @ meat([(problem.scores(solution.params), problem.near.order)], clusters) @ inverse


def _inverse(hessian: Array) -> Array:
    return jnp.linalg.inv(-hessian)


def _floats(params: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype=float), params)


def _row_moments(moment: Moment, params: Any, data: Any, order: Array, missing: Missing | None) -> RowMoments:
    flat, unravel = ravel_pytree(_floats(params))
    data = jax.tree.map(jnp.asarray, data)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or () in lengths:
        raise DataError("Every array in data must have one entry a row, along its first axis.")
    # Whatever the moment closes over becomes an argument, so that a fit can be differentiated in it too.
    closed, constants = jax.closure_convert(Flattened(moment, unravel), flat, jax.tree.map(lambda a: a[0], data))
    return RowMoments(closed, tuple(constants), data, order, missing, flat)


def _check_rows(data: Any, near: Neighbourhoods) -> None:
    rows = len(jax.tree.leaves(data)[0])
    if near.sample_size not in (None, rows):
        raise DataError(f"The data have {rows} rows, but the neighbourhoods were built for {near.sample_size}.")


@partial(jax.jit, static_argnames=("moment", "strict"))
def _objective(
    params: Any, data: Any, near: Neighbourhoods, missing: Missing | None, *, moment: Moment, strict: bool
) -> Array:
    _check_rows(data, near)
    moments = _row_moments(moment, params, data, near.order, missing)()
    scale = moment_scale(near, moments)
    multipliers, solved = solve_multipliers(near, moments, jnp.zeros((len(moments), len(near.anchors.weights))), scale)
    # One more Newton step squares the error that the inner tolerance leaves in the gradient.
    inner = inner_problem(near, moments, multipliers, scale)
    multipliers += jax.lax.stop_gradient(solve_each(inner.curvature, inner.gradient) * solved)
    value = -near.anchors.weights @ inner_problem(near, moments, multipliers, scale).value
    return jnp.where(strict & ~inside_hull(multipliers, scale).all(), -jnp.inf, value)


@partial(jax.jit, static_argnames="moment")
def _fit(
    start: Any, data: Any, near: Neighbourhoods, missing: Missing | None, clusters: Clusters | None, *, moment: Moment
) -> SELFit:
    _check_rows(data, near)
    problem, solution = solve_sel(moment, start, data, near, missing)
    assert isinstance(problem.moments, RowMoments)
    origin, basis = problem.moments.origin, problem.moments.basis
    return SELFit(
        params=ravel_pytree(_floats(start))[1](origin + basis @ solution.params),
        cov=basis @ sel_covariance(problem, solution, clusters) @ basis.T,
        value=solution.derivatives.value,
        converged=solution.converged,
        status=solution.status,
        steps=solution.steps,
    )

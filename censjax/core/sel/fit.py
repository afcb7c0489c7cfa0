"""Smoothed empirical likelihood as pure functions of arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, require_x64
from censjax.core.inference.intervals import Profiles, ProfileSets, profile_sets
from censjax.core.inference.sandwich import Clusters, meat
from censjax.core.sel.divergences import measured_by, reported, tilted_distance
from censjax.core.sel.euclidean import Windows
from censjax.core.sel.missing import Missing
from censjax.core.sel.multipliers import inner_problem, inside_hull, moment_scale, solve_each, solve_multipliers
from censjax.core.sel.neighbours import Neighbourhoods
from censjax.core.sel.problem import LinearMoments, RowMoments, SELProblem
from censjax.core.solve.implicit import follow
from censjax.core.solve.linear import whitener
from censjax.core.solve.newton import Solution
from censjax.core.solve.solvers import Solver
from censjax.core.user_functions import as_traced, flatten, on_flat_parameters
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
        sets: the profile confidence sets, if `profiles` asked for any.
    """

    params: Any
    cov: Array
    value: Array
    converged: Array
    status: Array
    steps: Array
    sets: ProfileSets | None = None


def sel_objective(
    params: Any,
    moment: Moment,
    data: Any,
    near: Neighbourhoods,
    *,
    missing: Missing | None = None,
    strict: bool = False,
    divergence: str = "empirical",
) -> Array:
    """SEL(θ) = -Σ_i ω_i max_λ Σ_j w_ij log(1 + λ'ρ_j(θ)), differentiable to any order.

    Where zero is outside a neighbourhood's convex hull the true value is minus infinity. That is returned
    if `strict`. Otherwise the neighbourhood counts about -16, with a gradient that leads back to the hull.
    The other values of `divergence` are those of `fit_sel`.
    """
    require_x64()
    near = measured_by(near, divergence)
    return _objective(params, data, near, missing, moment=as_traced(moment, params, data), strict=strict)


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
    solver: Solver = "newton",
    profiles: Profiles | None = None,
    divergence: str = "empirical",
) -> SELFit:
    """Maximise SEL. Failure is reported in the result's `status`.

    Args:
        moment: g, whose mean given the conditioning variables is zero. It is compiled again only if it has changed.
        start: any pytree of floats. It need not be inside the convex hull.
        data: a pytree of arrays with n rows.
        near: from `neighbourhoods` or `cell_neighbourhoods`, which also take the sampling weights.
        missing: if given, the transformed moment takes the place of g.
        clusters: the sampling design for `cov`.
        solver: see `solvers.approach`.
        profiles: the profile confidence sets to find.
        divergence: "empirical" likelihood, "euclidean" likelihood or "exponential" tilting.
    """
    require_x64()
    traced, near = as_traced(moment, start, data), measured_by(near, divergence)
    return _fit(start, data, near, missing, clusters, moment=traced, solver=solver, profiles=profiles)


@partial(jax.jit, static_argnames=("solver", "profiles", "divergence"))
def fit_linear_sel(
    y: Array,
    regressors: Array,
    near: Neighbourhoods,
    *,
    missing: Missing | None = None,
    clusters: Clusters | None = None,
    solver: Solver = "newton",
    profiles: Profiles | None = None,
    divergence: str = "empirical",
) -> SELFit:
    """`fit_sel` for the moment y - regressors @ params, with y (n,) and regressors (n, p). It is faster."""
    require_x64()
    _check_rows(y, near)
    near, columns = measured_by(near, divergence), jnp.column_stack([y, regressors]).astype(float).T
    columns = near.arrange(columns if missing is None else missing.transform(columns))
    basis = whitener(jax.lax.stop_gradient(columns[1:] * jnp.sqrt(near.rows.mass)), 1.0)
    problem = SELProblem(LinearMoments(columns[0], basis @ columns[1:]), near)
    return _report(problem, _from_pilot(problem, solver), 0.0, basis.T, clusters, profiles)


def solved_in_jax(problem: SELProblem) -> Solution:
    """The maximum for linear moments, as a differentiable function of them and of the neighbourhoods."""
    return _followed(problem, _from_pilot(problem, "newton"))


def _from_pilot(problem: SELProblem, solver: Solver) -> Solution:
    assert isinstance(problem.moments, LinearMoments)
    frozen = SELProblem(jax.lax.stop_gradient(problem.moments), problem.near.frozen())
    return frozen.solve(frozen.pilot(jnp.zeros(len(problem.moments.regressors))), solver)


def _followed(problem: SELProblem, found: Solution) -> Solution:
    return follow(lambda params, memory, problem: problem(params, memory), _inverse, problem, found)


def _report(
    problem: SELProblem,
    found: Solution,
    offset: Array,
    jacobian: Array,
    clusters: Clusters | None,
    profiles: Profiles | None,
) -> SELFit:
    """Make a solution differentiable in the problem's data, and give it errors in the units `offset + jacobian @ θ`."""
    solution = _followed(problem, found)
    inverse = _inverse(solution.derivatives.hessian)
    influence = jacobian @ inverse @ problem.scores(solution.params)
    params, cov = offset + jacobian @ solution.params, meat([(influence, problem.near.order)], clusters)
    frozen = SELProblem(jax.lax.stop_gradient(problem.moments), problem.near.frozen())
    sets = profile_sets(profiles, frozen.__call__, found, params, jacobian, inverse, cov)
    value = reported(problem.near, solution.derivatives.value)
    return SELFit(params, cov, value, solution.converged, solution.status, solution.steps, sets)


def _inverse(hessian: Array) -> Array:
    return jnp.linalg.inv(-hessian)


def _row_moments(moment: Moment, params: Any, data: Any, order: Array, missing: Missing | None) -> RowMoments:
    function, constants, flat, data = on_flat_parameters(moment, params, data)
    return RowMoments(function, constants, data, order, missing, flat)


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
    if near.divergence == "euclidean":
        windows = Windows.of(near, moments, moments[:, None][:, :0])
        return jnp.where(strict & ~windows.varies, -jnp.inf, reported(near, windows.value(near)))
    scale = moment_scale(near, moments)
    multipliers, solved = solve_multipliers(near, moments, jnp.zeros((len(moments), len(near.anchors.weights))), scale)
    # One more Newton step squares the error that the inner tolerance leaves in the gradient.
    inner = inner_problem(near, moments, multipliers, scale)
    multipliers += jax.lax.stop_gradient(solve_each(inner.curvature, inner.gradient) * solved)
    distance, inside = inner_problem(near, moments, multipliers, scale).value, inside_hull(multipliers, scale)
    if near.divergence == "exponential":
        distance, _, within = tilted_distance(distance)
        inside &= within
    return jnp.where(strict & ~inside.all(), -jnp.inf, -near.anchors.weights @ distance)


@partial(jax.jit, static_argnames=("moment", "solver", "profiles"))
def _fit(
    start: Any,
    data: Any,
    near: Neighbourhoods,
    missing: Missing | None,
    clusters: Clusters | None,
    *,
    moment: Moment,
    solver: Solver,
    profiles: Profiles | None,
) -> SELFit:
    _check_rows(data, near)
    moments = _row_moments(moment, start, data, near.order, missing)
    zeros = jnp.zeros_like(moments.origin)
    frozen = SELProblem(jax.lax.stop_gradient(moments), near.frozen())
    frozen = frozen.centred_at(frozen.pilot(zeros))
    assert isinstance(frozen.moments, RowMoments)
    origin, basis = frozen.moments.origin, frozen.moments.basis
    problem = SELProblem(replace(moments, origin=origin, basis=basis), near)
    fit = _report(problem, frozen.solve(zeros, solver), origin, basis, clusters, profiles)
    return fit._replace(params=flatten(start)[1](fit.params))

"""SEL's inner problem: for each neighbourhood, maximise Σ_j w_ij log(1 + λ'ρ_j) over λ.

Moments ρ are (q, N) in the neighbourhoods' sorted order, and multipliers λ are (q, M).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.sel.divergences import tilted_pairs
from censjax.core.sel.neighbours import Neighbourhoods, row_sums

# However small a row's weight, 1 + λ'ρ must stay positive. This curvature enforces that to 1e-8.
_WALL = 1e8
# Outside the hull λ runs to infinity. It is held back from this many inverse standard deviations on.
_FENCE = 1e7
_MAX_STEPS = 100


class Pairs(NamedTuple):
    """w log(1 + λ'ρ) on a tile (A, R), with its first derivative in λ'ρ and minus its second."""

    value: Array
    slope: Array
    bend: Array


class Inner(NamedTuple):
    """Each neighbourhood's objective (M,), gradient (q, M) and negative Hessian (q, q, M)."""

    value: Array
    gradient: Array
    curvature: Array


def pairs(w: Array, multipliers: Array, moments: Array, divergence: str) -> Pairs:
    """Below a knot the logarithm continues as a parabola. At a true maximum 1 + λ'ρ ≥ w, so that changes nothing."""
    index = sum(multiplier[:, None] * moment for multiplier, moment in zip(multipliers, moments, strict=True))
    if divergence == "exponential":
        return Pairs(*tilted_pairs(w, index))
    level, fixed = 1 + index, jax.lax.stop_gradient(w)
    knot = jnp.where(fixed > 0, jnp.maximum(fixed, jnp.sqrt(fixed / _WALL)), 1.0)
    base = jnp.where(level > knot, level, knot)
    inverse = 1 / base
    below, weighted = level - base, w * inverse
    bend = weighted * inverse
    return Pairs(w * jnp.log(base) + below * (weighted - 0.5 * below * bend), weighted - below * bend, bend)


def fenced(inner: Inner, multipliers: Array, scale: Array) -> Inner:
    """Add the penalty that keeps the value finite outside the hull. It is exactly zero inside the fence."""
    unit = scale[:, None] / _FENCE
    excess = jnp.maximum(jnp.abs(multipliers) * unit - 1, 0.0)
    return Inner(
        None if inner.value is None else inner.value - 0.5 * (excess**2).sum(axis=0),
        inner.gradient - jnp.sign(multipliers) * excess * unit,
        inner.curvature + jnp.eye(len(scale))[:, :, None] * (excess > 0) * unit**2,
    )


def inside_hull(multipliers: Array, scale: Array) -> Array:
    """(M,) whether zero lies inside the convex hull of each neighbourhood's moments."""
    return (jnp.abs(multipliers) * scale[:, None] <= _FENCE).all(axis=0)


def moment_scale(near: Neighbourhoods, moments: Array) -> Array:
    """(q,) the root mean square of each moment."""
    scale = jnp.sqrt(jax.lax.stop_gradient(moments**2 @ near.rows.mass / near.rows.mass.sum()))
    return jnp.where(scale == 0, 1.0, scale)


def solve_each(matrices: Array, targets: Array) -> Array:
    """Solve M positive semi-definite systems (q, q, M) for (q, ..., M). An empty direction gives 0."""
    size = len(matrices)
    diagonal = jnp.einsum("qqm->qm", matrices)
    matrices += jnp.eye(size)[:, :, None] * jnp.where(diagonal > 0, 1e-14 * diagonal, 1.0)
    if size == 1:
        return targets / matrices[0, 0]
    flat = jnp.moveaxis(targets.reshape(size, -1, targets.shape[-1]), -1, 0)
    return jnp.moveaxis(jnp.linalg.solve(jnp.moveaxis(matrices, -1, 0), flat), 0, -1).reshape(targets.shape)


def inner_problem(
    near: Neighbourhoods, moments: Array, multipliers: Array, scale: Array, active: Array = None
) -> Inner:
    """The inner objectives at given multipliers. If only some are `active`, their values are left out."""

    def term(w: Array, multipliers: Array, moments: Array) -> tuple[Inner, None]:
        tile = pairs(w, multipliers, moments, near.divergence)
        value = tile.value.sum(axis=1) if active is None else None
        return Inner(value, row_sums(tile.slope, moments), row_sums(tile.bend, moments[:, None] * moments)), None

    return fenced(near.sweep(term, multipliers, moments, active)[0], multipliers, scale)


class _Search(NamedTuple):
    multipliers: Array
    direction: Array
    promised: Array
    length: Array
    done: Array
    steps: Array


def is_safe_step(multipliers: Array, step: Array, moments: Array) -> Array:
    """(M,) whether a step to these multipliers is so short, and so far from every wall, that it needs no check."""
    largest = jnp.abs(moments).max(axis=1)
    return (largest @ jnp.abs(multipliers) < 0.8) & (largest @ jnp.abs(step) < 1e-3)


def solve_multipliers(
    near: Neighbourhoods, moments: Array, start: Array, scale: Array, settled: Array = False
) -> tuple[Array, Array]:
    """Return λ and whether each (M,) was found. λ's derivatives come from its first-order condition.

    Args:
        settled: (M,) where `start` is known to be the answer.
    """
    found, done = _search(near.frozen(), *jax.lax.stop_gradient((moments, start, scale)), settled)
    return _implicit(near, moments, scale, found), done


def _search(near: Neighbourhoods, moments: Array, start: Array, scale: Array, settled: Array) -> tuple[Array, Array]:
    """Newton's method in all neighbourhoods at once. The line search reads slopes, which need no logarithm."""
    size = moment_scale(near, moments)[:, None]

    def step(search: _Search) -> _Search:
        trial = search.multipliers + search.length * search.direction
        _, gradient, curvature = inner_problem(near, moments, trial, scale, ~search.done)
        slope = (gradient * search.direction).sum(axis=0)
        accepted = ~search.done & ~(slope < -0.5 * search.promised)

        direction = solve_each(curvature, gradient)
        decrement = (gradient * direction).sum(axis=0)
        level = (jnp.abs(gradient) <= 1e-6 * size).all(axis=0) & (decrement <= 1e-12)
        stuck = (jnp.abs(direction) <= 1e-14 * jnp.abs(trial)).all(axis=0) | ~jnp.isfinite(decrement)
        safe = is_safe_step(trial + direction, direction, moments)

        # After an overshoot, a Newton step along the line comes back to the wall that was crossed.
        bend = (search.direction[:, None] * curvature * search.direction).sum(axis=(0, 1))
        back = search.length + slope / bend
        shorter = jnp.where((back > 0) & (back < search.length), back, search.length / 4)
        return _Search(
            jnp.where(accepted, trial + safe * direction, search.multipliers),
            jnp.where(accepted, direction, search.direction),
            jnp.where(accepted, decrement, search.promised),
            jnp.where(accepted, 1.0, shorter),
            search.done | (accepted & (safe | level | stuck)),
            search.steps + 1,
        )

    zeros, unused = jnp.zeros(start.shape[1]), near.anchors.weights == 0
    first = _Search(
        jnp.where(unused, 0.0, start), jnp.zeros_like(start), zeros, zeros, unused | settled, jnp.asarray(0)
    )
    last = jax.lax.while_loop(lambda search: ~search.done.all() & (search.steps < _MAX_STEPS), step, first)
    return last.multipliers, last.done


@jax.custom_jvp
def _implicit(near: Neighbourhoods, moments: Array, scale: Array, multipliers: Array) -> Array:
    return multipliers


@_implicit.defjvp
def _implicit_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    near, moments, scale, _ = primals
    multipliers = _implicit(*primals)
    inner, moved = jax.jvp(lambda n, m: inner_problem(n, m, multipliers, scale), (near, moments), tangents[:2])
    return multipliers, solve_each(inner.curvature, moved.gradient)

"""SEL's value, gradient, Hessian and scores, assembled from the moments and their Jacobian.

The envelope theorem gives the gradient. The Hessian adds λ's response, from the inner first-order condition.
Moments are (q, N) and their Jacobian is (q, p, N), in the neighbourhoods' sorted order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.sel.divergences import tilted_distance
from censjax.core.sel.euclidean import Windows, euclidean_derivatives
from censjax.core.sel.multipliers import (
    Inner,
    fenced,
    inner_problem,
    inside_hull,
    is_safe_step,
    pairs,
    solve_each,
    solve_multipliers,
)
from censjax.core.sel.neighbours import Neighbourhoods, local_means, row_sums, spread_over_rows
from censjax.core.solve.newton import Derivatives


class Memory(NamedTuple):
    """The inner solution at one θ, from which the next one starts.

    Attributes:
        params: (p,) that θ.
        multipliers: (q, M).
        response: (q, p, M) their derivatives in θ.
        scale: (q,) the moments' size, which is fixed for a whole fit.
        solved: (M,) whether each inner problem was solved.
    """

    params: Array
    multipliers: Array
    response: Array
    scale: Array
    solved: Array


@jax.jit
def first_multipliers(near: Neighbourhoods, moments: Array) -> Array:
    """Guess each λ by one Newton step from zero, where that is sure to stay clear of the walls."""
    means, _, variances = local_fit(near, moments, moments[:, None][:, :0])
    guess = solve_each(variances, means)
    return guess * is_safe_step(guess, 0 * guess, moments)


@jax.jit
def sel_derivatives(
    near: Neighbourhoods, moments: Array, jacobian: Array, params: Array, memory: Memory
) -> tuple[Derivatives, Array]:
    """SEL's derivatives for moments that are linear in θ, and the gradient (q, N) in the moments.

    For other moments, the Hessian of that gradient's inner product with them must be added.
    """
    if near.divergence == "euclidean":
        found, pull = euclidean_derivatives(near, moments, jacobian)
        memory = Memory(params, found.memory[0], found.memory[1], memory.scale, jnp.ones_like(memory.solved))
        return found._replace(memory=jax.lax.stop_gradient(memory)), pull
    outer, size, tilts = near.anchors.weights, len(params), near.divergence == "exponential"
    change = jnp.einsum("qpm,p->qm", memory.response, params - memory.params) * (outer > 0)
    guess = memory.multipliers + change
    # A long extrapolation, or one from outside the hull, is a worse start than zero.
    short = (jnp.abs(change) * memory.scale[:, None] < 0.5).all(axis=0)
    start = jnp.where(short & inside_hull(guess, memory.scale), guess, 0.0)
    # Near the end of a search θ barely moves, and the extrapolation needs no pass over the data.
    settled = memory.solved & is_safe_step(guess, jnp.abs(change).max(axis=1, keepdims=True), moments)
    multipliers, solved = solve_multipliers(near, moments, start, memory.scale, settled)
    outer = _outer_weights(near, moments, multipliers, memory.scale)

    def term(w: Array, anchors: tuple[Array, Array], rows: tuple[Array, Array]) -> tuple[Any, Any]:
        (multipliers, outer), (moments, jacobian) = anchors, rows
        tile, weighted = pairs(w, multipliers, moments, near.divergence), multipliers * outer
        both = jnp.concatenate([jacobian, moments[:, None]], axis=1)
        plain, tilted = row_sums(tile.slope, both), row_sums(tile.bend, moments[:, None, None] * both)
        inner = Inner(tile.value.sum(axis=1), plain[:, size], tilted[:, :, size])
        mixed = plain[:, :size] - (tilted[:, :, :size] * multipliers[:, None]).sum(axis=1)
        rise = (plain[:, :size] * multipliers[:, None]).sum(axis=0) if tilts else None
        return (inner, mixed, rise), (weighted @ tile.slope, (weighted[:, None] * multipliers) @ tile.bend)

    (inner, mixed, rise), (pull, stiffness) = near.sweep(term, (multipliers, outer), (moments, jacobian))
    inner = fenced(inner, multipliers, memory.scale)
    # One more inner Newton step, taken on paper, squares the error that the inner tolerance leaves.
    step, response = solve_each(inner.curvature, inner.gradient) * solved, solve_each(inner.curvature, mixed)
    distance, inside = inner.value + 0.5 * (inner.gradient * step).sum(axis=0), inside_hull(multipliers, memory.scale)
    gradient = -jnp.einsum("qpn,qn->p", jacobian, pull) - jnp.einsum("qpm,qm->p", mixed, step * outer)
    hessian = jnp.einsum("qpn,qrn->pr", jacobian, (stiffness[:, :, None] * jacobian).sum(axis=1))
    hessian -= jnp.einsum("qpm,qrm->pr", mixed * outer, response)
    if tilts:
        distance, slope, within = tilted_distance(distance)
        hessian, inside = hessian - (rise * (outer * slope)) @ rise.T, inside & within
        step, response = jnp.where(within, step, -multipliers), response * within

    memory = Memory(params, (multipliers + step) * solved, response, memory.scale, solved)
    value, exact = -near.anchors.weights @ distance, inside.all() & solved.all()
    return Derivatives(value, gradient, (hessian + hessian.T) / 2, jax.lax.stop_gradient(memory), exact), -pull


def _outer_weights(near: Neighbourhoods, moments: Array, multipliers: Array, scale: Array) -> Array:
    """(M,) the objective's derivative in minus each inner maximum."""
    if near.divergence != "exponential":
        return near.anchors.weights
    return near.anchors.weights * tilted_distance(inner_problem(near, moments, multipliers, scale).value)[1]


def local_fit(near: Neighbourhoods, moments: Array, jacobian: Array) -> tuple[Array, Array, Array]:
    """Each neighbourhood's mean moment (q, M), mean Jacobian D (q, p, M) and second moment Ω (q, q, M)."""
    means = local_means(near, jnp.concatenate([moments[:, None], jacobian, moments[:, None] * moments], axis=1))
    size = jacobian.shape[1]
    return means[:, 0], means[:, 1 : size + 1], means[:, size + 1 :]


@jax.jit
def implied_instruments(near: Neighbourhoods, moments: Array, jacobian: Array) -> Array:
    """a_j = Σ_i ω_i w_ij D_i'Ω_i⁻¹, (q, p, N). To first order SEL solves Σ_j a_j ρ_j = 0."""
    _, slopes, variances = local_fit(near, moments, jacobian)
    if near.divergence == "euclidean":
        windows = Windows.of(near, moments, jacobian[:, :0])
        variances = windows.covariance[:, :, 0] / windows.factor
    return spread_over_rows(near, solve_each(variances, slopes))


@jax.jit
def sel_scores(near: Neighbourhoods, moments: Array, jacobian: Array, extra: Array = 0.0) -> Array:
    """-a_j (ρ_j + extra_j), (p, N). A score belongs to a row, not to a neighbourhood."""
    return -(implied_instruments(near, moments, jacobian) * (moments + extra)[:, None]).sum(axis=0)


@jax.jit
def exact_scores(near: Neighbourhoods, moments: Array, jacobian: Array, memory: Memory, extra: Array = 0.0) -> Array:
    """(p, N) the gradient's derivative in each row's weight. It tends to `sel_scores` only if the model is right."""

    def term(w: Array, anchors: tuple[Array, Array], moments: Array) -> tuple[None, Array]:
        multipliers, both = anchors
        slope = w if near.divergence == "euclidean" else pairs(w, multipliers, moments, near.divergence).slope
        return None, both @ slope

    outer = _outer_weights(near, moments, memory.multipliers, memory.scale)
    both = jnp.concatenate([memory.multipliers[:, None], memory.response], axis=1) * outer
    sums = near.sweep(term, (memory.multipliers, both), moments)[1]
    return -(jacobian * sums[:, :1] + sums[:, 1:] * (moments + extra)[:, None]).sum(axis=0)


@jax.jit
def pilot_derivatives(near: Neighbourhoods, moments: Array, jacobian: Array, scale: Array) -> Derivatives:
    """Least squares on the neighbourhoods' mean moments, with Gauss-Newton curvature. It has no hull to leave."""
    means, slopes, _ = local_fit(near, moments, jacobian)
    weights = near.anchors.weights / scale[:, None] ** 2
    gradient = jnp.einsum("qpm,qm->p", slopes, weights * means)
    hessian = jnp.einsum("qpm,qrm->pr", slopes * weights[:, None], slopes)
    return Derivatives(-0.5 * (weights * means**2).sum(), -gradient, -hessian)

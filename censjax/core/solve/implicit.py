"""Derivatives of a maximiser or a root with respect to its data, by the implicit function theorem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.solve.newton import Derivatives, Solution

Evaluate = Callable[[Array, Any, Any], Derivatives]
Invert = Callable[[Array], Array]

_HALVINGS = 10


def follow(evaluate: Evaluate, invert: Invert, data: Any, solution: Solution) -> Solution:
    """Make a solution found on `stop_gradient(data)` a differentiable function of `data`.

    It costs nothing until it is differentiated, and it can be differentiated to any order.

    Args:
        evaluate: maps (params, memory, data) to the derivatives that the solver used.
        invert: maps a Hessian H to (-H)⁻¹.
    """
    params, derivatives = _follow(evaluate, invert, data, solution.params, solution.derivatives)
    return solution._replace(params=params, derivatives=derivatives)


def falling_root(function: Callable[[Array], Array], low: float, high: float) -> Array:
    """Where a traced function of one number falls through zero, or the nearer end if it does not."""

    def halved(_: Array, ends: Array) -> Array:
        return ends.at[1 * (function(ends.mean()) < 0)].set(ends.mean())

    root = jax.lax.stop_gradient(jax.lax.fori_loop(0, _HALVINGS, halved, jnp.array([low, high]))).mean()
    # Newton's steps supply the remaining digits, and the derivatives.
    for _ in range(2):
        value, slope = jax.jvp(function, (root,), (jnp.ones(()),))
        root = jnp.clip(root - value / jnp.where(slope < -1e-100, slope, -1.0), low, high)
    return root


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _follow(
    evaluate: Evaluate, invert: Invert, data: Any, params: Array, derivatives: Derivatives
) -> tuple[Array, Derivatives]:
    return params, derivatives


@_follow.defjvp
def _follow_jvp(evaluate: Evaluate, invert: Invert, primals: Any, tangents: Any) -> Any:
    data, data_tangent = primals[0], tangents[0]
    params, derivatives = _follow(evaluate, invert, *primals)

    def at(params: Array, data: Any) -> Derivatives:
        found = evaluate(params, jax.lax.stop_gradient(derivatives.memory), data)
        return found._replace(exact=derivatives.exact)

    _, pull = jax.jvp(lambda data: at(params, data).gradient, (data,), (data_tangent,))
    moved = invert(derivatives.hessian) @ pull
    _, derivatives_tangent = jax.jvp(at, (params, data), (moved, data_tangent))
    return (params, derivatives), (moved, derivatives_tangent)

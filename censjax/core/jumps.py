"""Finds jumps in a function of the parameters, which automatic derivatives pass over in silence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array

_HALVINGS = 40


@partial(jax.jit, static_argnames=("function", "of_gradient"))
def share_of_jumps(function: Callable[..., Array], of_gradient: bool, start: Array, step: Array, rows: Any) -> Array:
    """How much of the rows' change on the way from `start` to `start + step` comes in jumps, in any one result.

    With `of_gradient`, the results are the derivatives of a scalar function, so that a kink counts as a jump.
    """

    def of_row(row: Any) -> tuple[Array, Array, Array]:
        def value(t: Array) -> Array:
            if of_gradient:
                return jax.grad(lambda params: function(params, row).sum())(start + t * step)
            return function(start + t * step, row)

        def unexplained(low: Array, width: Array) -> Array:
            slope = jax.jvp(value, (low + width / 2,), (width,))[1]
            return jnp.abs(value(low + width) - value(low) - slope).sum()

        def halve(count: Array, low: Array) -> Array:
            width = 0.5 ** (count + 1.0)
            return low + width * jnp.argmax(jax.vmap(unexplained, (0, None))(low + width * jnp.arange(2), width))

        place = jax.lax.fori_loop(0, _HALVINGS, halve, jnp.zeros(()))
        first, before, after, last = jax.vmap(value)(jnp.array([0, place, place + 0.5**_HALVINGS, 1]))
        return jnp.abs(after - before), jnp.abs(last - first), place

    jumps, changes, places = jax.vmap(of_row)(rows)
    jumps, changes = (jnp.where(jnp.isfinite(jumps + changes), part, 0) for part in (jumps, changes))
    # A wall that all rows meet at once, as at a negative variance, only bounds the parameters.
    wall = jnp.abs(places - jnp.median(places)) < 1e-9
    return jnp.max(jnp.where(wall[:, None], 0, jumps).sum(axis=0) / (changes.sum(axis=0) + 1e-300))

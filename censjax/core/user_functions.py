"""Prepares a user's function of a parameter pytree and one row for the solvers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array
from censjax.core.closures import surroundings, unchanged
from censjax.core.jaxprs import fingerprint
from censjax.errors import DataError


@dataclass(frozen=True)
class Fingerprinted:
    """A function as it was when it was traced. It equals any other that computes the same from the same numbers.

    JAX reuses compiled code by a function's identity, so it would compile a fresh lambda again and miss a
    change in a function's global variables. Comparing the programs themselves does neither.
    """

    program: ClosedJaxpr = field(compare=False)
    structure: Any
    fingerprint: object

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Fingerprinted":
        # A new lambda is traced afresh, and a copy of a NumPy array cannot be changed in place.
        traced, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        constants = [
            np.array(c) if hasattr(c, "__array__") and not isinstance(c, jax.Array) else c for c in traced.consts
        ]
        program = ClosedJaxpr(traced.jaxpr, constants)
        return cls(program, (jax.tree.structure(arguments), jax.tree.structure(shapes)), fingerprint(program))

    def __call__(self, *arguments: Any) -> Any:
        return self._jitted(*arguments)

    @cached_property
    def _jitted(self) -> Callable[..., Any]:
        def user_function(*arguments: Any) -> Any:
            return jax.tree.unflatten(self.structure[1], jaxpr_as_fun(self.program)(*jax.tree.leaves(arguments)))

        return jax.jit(user_function)


_recent: deque[tuple[Any, list[Any], Fingerprinted]] = deque(maxlen=8)


def as_traced(function: Callable[[Any, Any], Any], params: Any, data: Any) -> Fingerprinted:
    """A row function that can be a static argument, whatever it closes over. It is traced again if that changes."""

    def arguments(params: Any, data: Any) -> tuple[Any, Any]:
        flat, unravel = flatten(params)
        return unravel(flat), _first_row(jax.tree.map(jnp.asarray, data))

    shapes = jax.eval_shape(arguments, params, data)
    key = (jax.tree.structure(shapes), *jax.tree.leaves(shapes))
    for known, before, traced in tuple(_recent):
        if before[0] is function and known == key and unchanged(before, surroundings(function)):
            return traced
    traced = Fingerprinted.of(function, *shapes)
    _recent.appendleft((key, surroundings(function), traced))
    return traced


def flatten(params: Any) -> tuple[Array, Callable[[Array], Any]]:
    """A pytree as a vector of floats, with the way back."""
    return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype=float), params))


def on_flat_parameters(
    function: Callable[[Any, Any], Any], params: Any, data: Any
) -> tuple[Callable[..., Any], tuple[Array, ...], Array, Any]:
    """Return a function of (flat parameters, row, *constants), the constants, the flat parameters and the data.

    The constants are the traced values that it closed over, in which a fit can then be differentiated.
    """
    flat, unravel = flatten(params)
    data = jax.tree.map(jnp.asarray, data)
    closed, constants = jax.closure_convert(lambda flat, row: function(unravel(flat), row), flat, _first_row(data))
    return closed, tuple(constants), flat, data


def _first_row(data: Any) -> Any:
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or () in lengths:
        raise DataError("Every array in data must have one entry a row, along its first axis.")
    return jax.tree.map(lambda column: column[0], data)

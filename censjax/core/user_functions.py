"""Prepares a user's function of a parameter pytree and one row for the solvers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array
from censjax.errors import DataError


@dataclass(frozen=True)
class Fingerprinted:
    """A jitted function that equals any other which computes the same thing.

    JAX reuses compiled code by a function's identity, so it would compile a fresh lambda again and miss a
    change in a function's global variables. Comparing the programs themselves does neither.
    """

    function: Any = field(compare=False)
    fingerprint: bytes

    @classmethod
    def of(cls, function: Any, *arguments: Any) -> "Fingerprinted":
        program = function.lower(*arguments)
        return cls(function, hashlib.sha256(f"{program.as_text()}{program.out_tree}".encode()).digest())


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
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or () in lengths:
        raise DataError("Every array in data must have one entry a row, along its first axis.")
    example = jax.tree.map(lambda column: column[0], data)
    closed, constants = jax.closure_convert(lambda flat, row: function(unravel(flat), row), flat, example)
    return closed, tuple(constants), flat, data

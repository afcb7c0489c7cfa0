"""Influence and the weighted bootstrap, for any pure fit that takes row weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, on_accelerator, require_x64
from censjax.core.inference.sandwich import Clusters

WeightedFit = Callable[[Array], Any]
"""Maps row weights (n,) to a pytree of estimates."""


def influence(estimate: WeightedFit, rows: int) -> Any:
    """The derivative of each estimate in each row's weight, with the rows along a last axis.

    Dropping a row changes an estimate by about minus its influence.
    """
    require_x64()
    return jax.jacrev(estimate)(jnp.ones(rows))


def bootstrap(
    estimate: WeightedFit, key: Array, rows: int, reps: int, clusters: Clusters | None = None, lanes: int | None = None
) -> Any:
    """Refit under random weights, `lanes` at a time under `vmap`. The draws lie along a first axis."""
    require_x64()
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, jnp.arange(reps))
    lanes = lanes or max(1, (2**24 if on_accelerator() else 2**13) // rows)
    # A last, shorter batch would be compiled all over again.
    keys = jnp.concatenate([keys, keys[jnp.zeros(-reps % lanes, dtype=int)]])
    draws = jax.lax.map(lambda key: estimate(bootstrap_weights(key, rows, clusters)), keys, batch_size=lanes)
    return jax.tree.map(lambda leaf: leaf[:reps], draws)


def bootstrap_weights(key: Array, rows: int, clusters: Clusters | None) -> Array:
    """(n,) positive weights with mean 1, whose variance reproduces that of `sandwich.meat`."""
    if clusters is None:
        return jax.random.exponential(key, (rows,))
    strata = jnp.asarray(clusters.strata)
    peers = jnp.bincount(strata, length=len(strata))[strata]
    # In a stratum of m clusters, m times a Dirichlet vector with this shape has variance 1.
    draws = jnp.exp(jax.random.loggamma(key, jnp.where(peers > 1, jnp.maximum(1 - 2 / peers, 0.02), 1.0)))
    means = jnp.bincount(strata, draws, length=len(strata))[strata] / peers
    return jnp.maximum(jnp.where(peers > 1, draws / means, draws), 1e-12)[clusters.ids]

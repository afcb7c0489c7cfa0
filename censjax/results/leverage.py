"""Corrects a regression's residuals, which are smaller than its errors: HC2 for rows, and CR2 for clusters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, add_at, fetched, namespace
from censjax.core.inference.sandwich import Grouping
from censjax.core.solve.linear import spectral

Blocks: TypeAlias = Callable[[], Iterable[tuple[np.ndarray, np.ndarray, np.ndarray | slice]]]
"""Gives scores (p, B), roots (p, B) of the rows' information and positions (B,). All information adds up to I."""

# With more leverage than this a row or a direction fits itself, and its residual is rounding.
_FITS_ITSELF = 1 - 1e-7
# A cluster with less leverage needs so small a correction that one number serves for all directions.
_SLIGHT = 0.02
_ROWS_AT_ONCE = 65_536


def enlargement(leverage: np.ndarray) -> np.ndarray:
    """The factor that gives each residual the variance of its error."""
    return namespace(leverage).where(leverage < _FITS_ITSELF, 1 - leverage, 1.0) ** -0.5


def clustered_meat(
    blocks: Blocks, clusters: Grouping, total: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """(p, p) Bell and McCaffrey's: each cluster's total is divided by the root of I less its information.

    Args:
        total: adds up a sum over the hosts, if the blocks are only one host's.
    """
    count, sums, in_jax = len(clusters.strata), None, []
    for scores, roots, positions in blocks():
        xp = namespace(scores)
        sums, ids = xp.zeros((len(scores) + 1, count)) if sums is None else sums, xp.asarray(clusters.ids)[positions]
        sums = add_at(sums, ids, xp.vstack([scores, xp.einsum("pb,pb->b", roots, roots)]))
        in_jax += [(roots, ids)] * (xp is not np)
    assert sums is not None
    if in_jax:
        return fetched(_clustered_in_jax(sums[:-1], sums[-1], in_jax))
    totals, (leverage,) = np.split(total(sums) if total else sums, [-1])
    heavy = leverage > _SLIGHT
    totals[:, ~heavy] *= enlargement(leverage[~heavy] / leverage.sum())
    factors = _information_roots(blocks, clusters.ids, heavy) if heavy.any() else {}
    for cluster in np.flatnonzero(heavy).tolist():
        factor = np.hstack([np.empty((len(totals), 0)), *factors.get(cluster, ())])
        factor = _narrowed(total(factor @ factor.T)) if total else factor
        axes, roots, _ = np.linalg.svd(factor, full_matrices=False)
        totals[:, cluster] += axes @ ((enlargement(roots**2) - 1) * (totals[:, cluster] @ axes))
    return totals @ totals.T


@jax.jit
def _clustered_in_jax(totals: Array, leverage: Array, blocks: list[tuple[Array, Array]]) -> Array:
    """The leverages add up to at most p, which bounds the number of clusters that are not slight."""
    size, count = totals.shape
    largest, chosen = jax.lax.top_k(leverage, slots := min(count, int(size / _SLIGHT) + 1))
    slot = jnp.full(count, slots).at[chosen].set(jnp.arange(slots))

    def information(roots: Array, ids: Array) -> Array:
        return jax.lax.map(lambda root: add_at(jnp.zeros((size, slots)), slot[ids], roots * root), roots)

    heavy = jax.vmap(lambda own, total: spectral(enlargement, own) @ total, -1, -1)(
        sum(information(*block) for block in blocks), totals[:, chosen]
    )
    totals = totals * enlargement(leverage / leverage.sum())
    totals = totals.at[:, chosen].set(jnp.where(largest > _SLIGHT, heavy, totals[:, chosen]))
    return totals @ totals.T


def _information_roots(blocks: Blocks, ids: np.ndarray, wanted: np.ndarray) -> dict[int, list[np.ndarray]]:
    """For each wanted cluster, a few columns (p, ·) whose outer products add up to its information."""
    factors = defaultdict[int, list[np.ndarray]](list)
    for roots, owners in _gathered(blocks, ids, wanted):
        order = np.argsort(owners, kind="stable")
        present, firsts = np.unique(owners[order], return_index=True)
        for cluster, own in zip(present, np.split(roots[:, order], firsts[1:], axis=1), strict=False):
            joined = np.hstack([*factors[cluster], own])
            factors[cluster] = [joined if joined.shape[1] <= len(joined) else _narrowed(joined @ joined.T)]
    return factors


def _gathered(blocks: Blocks, ids: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The wanted clusters' roots and ids, in runs that are long enough to repay a loop over the clusters."""
    held: list[tuple[np.ndarray, np.ndarray]] = []
    for _, roots, positions in blocks():
        owners = ids[positions]
        held.append((roots[:, wanted[owners]], owners[wanted[owners]]))
        if sum(len(owners) for _, owners in held) >= _ROWS_AT_ONCE:
            yield _joined(held)
            held = []
    if held:
        yield _joined(held)


def _joined(held: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    return np.hstack([roots for roots, _ in held]), np.concatenate([owners for _, owners in held])


def _narrowed(information: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(information)
    return axes * np.sqrt(np.maximum(variances, 0.0))

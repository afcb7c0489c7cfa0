"""Sandwich covariances, for independent rows and for clusters within strata."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax

from censjax.core.arrays import Array, add_at, namespace


class Clusters(NamedTuple):
    """A sampling design.

    Attributes:
        ids: (n,) each row's cluster, from 0 to G - 1.
        strata: (G,) each cluster's stratum, a number below G. Zeros mean no stratification.
    """

    ids: Array
    strata: Array


def meat(
    scores: Iterable[tuple[Array, Array]], clusters: Clusters | None, total: Callable[[Array], Array] = lambda own: own
) -> Array:
    """Estimate the variance (p, p) of a sum of scores.

    Args:
        scores: blocks of weighted scores (p, B), each with its rows' positions (B,) in the sample.
        clusters: if given, cluster totals are centred in their stratum and scaled by n_h / (n_h - 1).
            A stratum with one cluster is centred at the grand mean.
        total: adds up a sum over the hosts, if the scores are only one host's.
    """
    if clusters is None:
        return total(sum(block @ block.T for block, _ in scores))

    count, totals = len(clusters.strata), None
    for block, positions in scores:
        xp = namespace(block, clusters)
        totals = xp.zeros((len(block), count)) if totals is None else totals
        totals = add_at(totals, clusters.ids[positions], block)
    totals = total(totals)

    peers = add_at(xp.zeros((1, count)), clusters.strata, xp.ones((1, count)))[0, clusters.strata]
    stratum_means = add_at(xp.zeros_like(totals), clusters.strata, totals)[:, clusters.strata] / peers
    centred = totals - xp.where(peers > 1, stratum_means, totals.mean(axis=1, keepdims=True))
    return (centred * (peers / xp.maximum(peers - 1, 1))) @ centred.T


def flat_directions(hessian: Array, flat: float) -> Array:
    """The projector (p, p) on the directions in which -H has a curvature below `flat`."""
    xp = namespace(hessian)
    curvature, axes = xp.linalg.eigh(-(hessian if xp is not jax.numpy else jax.lax.stop_gradient(hessian)))
    return (axes * (curvature < flat)) @ axes.T


def bread(hessian: Array, flat: float) -> Array:
    """(-H)⁻¹ with its flat directions held fixed. The parameters must be on a common scale."""
    xp = namespace(hessian)
    projector = flat_directions(hessian, flat)
    kept = xp.eye(len(hessian)) - projector
    # Filling the flat directions keeps the inverse, unlike an eigendecomposition, differentiable.
    return kept @ xp.linalg.solve(projector - kept @ hessian @ kept, kept)

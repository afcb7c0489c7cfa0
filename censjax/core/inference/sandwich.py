"""Sandwich covariances, for independent rows, clusters within strata, clusters in several ways and replicates."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import jax

from censjax.core.arrays import Array, add_at, namespace
from censjax.core.solve.newton import equilibrate


class Clusters(NamedTuple):
    """A sampling design.

    Attributes:
        ids: (n,) each row's cluster, from 0 to G - 1.
        strata: (G,) each cluster's stratum, a number below G. Zeros mean no stratification.
    """

    ids: Array
    strata: Array


class Crossed(NamedTuple):
    """Clusters in several ways. `ids` and `strata` are those of the G cells in which the ways intersect.

    Attributes:
        groups: (T, G) each cell's cluster in each way, and in each intersection of ways.
        signs: (T,) +1 for an odd number of ways, and -1 for an even one.
        fewest: the number of clusters of the way that has the fewest.
    """

    ids: Array
    strata: Array
    groups: Array
    signs: Array
    fewest: Array

    def spread(self, totals: Array) -> Array:
        """Cameron, Gelbach and Miller's variance (p, p) of the sum of the cells' totals (p, G)."""
        xp = namespace(totals, self)
        sums = (add_at(xp.zeros_like(totals), group, totals) for group in self.groups)
        parts = xp.stack([own @ own.T for own in sums]) * (self.fewest / (self.fewest - 1))
        return _reflected(xp.tensordot(self.signs, parts, 1), parts.sum(axis=0))


class Replicates(NamedTuple):
    """Replicate weights. Each row is a unit, so `ids` count the rows and `strata` are zeros.

    Attributes:
        changes: (R, n) each replicate's weights over the sampling weights, minus 1.
        scales: (R,) what multiplies each replicate's squared deviation.
        centred: whether deviations are from the replicates' mean, and not from the estimate.
    """

    ids: Array
    strata: Array
    changes: Array
    scales: Array
    centred: Array

    def variance(self, moves: Array) -> Array:
        """(p, p) from the replicates' changes (R, p) in some estimates."""
        moves = moves - self.centred * moves.mean(axis=0)
        return moves.T * self.scales @ moves

    def spread(self, totals: Array) -> Array:
        """The variance (p, p) of the sum of the rows' scores (p, n)."""
        return self.variance(self.changes @ totals.T)


Grouping: TypeAlias = Clusters | Crossed | Replicates
"""How a sample's rows depend on each other. `ids` gives each row's unit, and `strata` has one entry a unit."""


def meat(
    scores: Iterable[tuple[Array, Array]], clusters: Grouping | None, total: Callable[[Array], Array] = lambda own: own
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
        totals = add_at(totals, xp.asarray(clusters.ids)[positions], block)
    totals = total(totals)
    if not isinstance(clusters, Clusters):
        return clusters.spread(totals)

    peers = add_at(xp.zeros((1, count)), clusters.strata, xp.ones((1, count)))[0, clusters.strata]
    stratum_means = add_at(xp.zeros_like(totals), clusters.strata, totals)[:, clusters.strata] / peers
    centred = totals - xp.where(peers > 1, stratum_means, totals.mean(axis=1, keepdims=True))
    return (centred * (peers / xp.maximum(peers - 1, 1))) @ centred.T


def _reflected(variance: Array, reference: Array) -> Array:
    """Turn the sign of each negative variance. Judging those beside `reference` makes them the same in any coding."""
    xp = namespace(variance)
    scaled, scale = equilibrate(reference)
    sizes, axes = xp.linalg.eigh(scaled)
    roots = xp.sqrt(xp.maximum(sizes, 1e-12))
    white, back = axes / roots / scale[:, None], axes * roots * scale[:, None]
    shares, axes = xp.linalg.eigh(white.T @ variance @ white)
    return variance - 2 * (back @ axes * xp.minimum(shares, 0.0)) @ (back @ axes).T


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

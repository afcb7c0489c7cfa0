"""Neighbourhoods in several dimensions, balanced so that every row counts equally in their sum.

A plain kernel gives rows in the tails far less than their share, which makes a poor instrument and
worsens with each dimension. Here each row spreads exactly its own weight over the anchors.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from censjax.core.arrays import Array, namespace, safe_root
from censjax.core.sel.neighbours import (
    Anchors,
    Neighbourhoods,
    neighbourhood_sizes,
    neighbourhoods,
    spread_over_rows,
    with_mass,
)
from censjax.inputs.moments import anchors as place
from censjax.inputs.moments.basis import whitening
from censjax.inputs.moments.conditioning import Conditioning, bounded
from censjax.inputs.moments.placement import Placement
from censjax.inputs.moments.sizing import Sizing
from censjax.runtime.anchors import shared_out

_KNEE = 3.0
_ROUNDS = 2
_MAX_ROUNDS = 15
_SHARP_SHARE = 0.35
_EVEN_SHARE = 0.7
_ROWS_TO_SHARPEN = 15


def balanced_neighbourhoods(
    given: Conditioning, matched: bool, sizing: Sizing, exact: bool, count: int | None
) -> tuple[Neighbourhoods, Placement, int | None]:
    """Return the neighbourhoods, how they place a row and, unless the sum is exact, the number of anchors.

    Args:
        matched: whether discrete variables match exactly. Otherwise they are coordinates like the others.
    """
    cells = given.cells if matched else np.zeros(given.rows, dtype=int)
    cell_count = int(cells.max()) + 1
    points = given.coordinates(_KNEE)
    means, within = np.zeros((len(points), 1)), np.eye(len(points))
    if cell_count > 1:
        means = np.array([np.bincount(cells, axis) / np.bincount(cells) for axis in points])
        points -= means[:, cells]
        points = (within := whitening(points, np.ones(given.rows), scale=1.0)) @ points
    (points, radii), dimension = _drawn_in(points), len(points)
    strong = (
        [] if sizing.first_stage is None else [points @ f / (len(f) * f.std() or 1.0) for f in sizing.first_stage[:2]]
    )
    telling = _telling_directions(points, sizing.features, [f.values for f in given.features if f.values.dtype != bool])
    axes, sharp = _rotation([*strong, *telling], points, sizing.marks + np.log1p(radii))
    points = (axes @ points).T

    # For normal data, local means shrink by κ along an axis, which gives it 1 / (1 - κ) degrees of freedom.
    budget = np.log(max(sizing.resolution * dimension**0.5 / cell_count, 2.0 + dimension))
    share = np.full(dimension, budget / dimension)
    # With few rows, sharp axes would outweigh the many others, and leave their coefficients adrift.
    if 0 < sharp < dimension and not sizing.cautious and sizing.effective_rows >= _ROWS_TO_SHARPEN * dimension:
        share = _EVEN_SHARE * share + (np.arange(dimension) < sharp) * _SHARP_SHARE * budget / sharp**0.5
    kappa = 1 - np.exp(-share)
    bandwidth = np.sqrt((1 - kappa**2) / kappa)

    exact = exact or (count is None and not given.continuous and given.cells.max() < 256)
    if exact:
        anchors, _ = place.at_every_point(points, cells, sizing.weights)
    else:
        cloud = place.normal_cloud(
            (count or int(np.clip(2 * np.exp(budget) * cell_count, 128, 192))) // cell_count, dimension
        )
        shares = np.repeat(np.bincount(cells, sizing.weights), len(cloud)) / len(cloud)
        anchors = Anchors(np.tile(cloud, (cell_count, 1)), shares, np.repeat(np.arange(cell_count), len(cloud)))
    near = neighbourhoods(points, bandwidth, weights=sizing.weights, cells=cells, anchors=anchors, padded=True)
    placed, names = partial(_points, means, axes @ within), tuple(given.discrete) * matched
    placement = Placement(names, placed, points.mean(axis=0), bandwidth, balanced=True)
    return _balanced(near, sizing.smallest), placement, None if exact else len(anchors.weights)


def _drawn_in(points: Array) -> tuple[Array, Array]:
    """A row far beyond the anchors would fall to the nearest of them alone. Also returns the radii (n,) before."""
    xp, edge = namespace(points), len(points) ** 0.5 + 3
    beyond = xp.maximum(radii := safe_root(xp.einsum("dn,dn->n", points, points)), edge)
    return points * ((edge + xp.log1p(beyond - edge)) / beyond), radii


def _points(means: np.ndarray, matrix: np.ndarray, given: Conditioning, cells: Array) -> Array:
    """(n, d) for traced rows, given each cell's means and the matrix that whitens and rotates."""
    return _drawn_in(matrix @ (given.coordinates(_KNEE) - namespace(cells).asarray(means)[:, cells]))[0].T


def _rotation(directions: list[np.ndarray], points: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, int]:
    """Axes (d, d) that begin with some directions of length about 1, and how many of those were new enough.

    The anchors are laid out along these axes, so the marks (n,) fix the other axes and every sign from the data.
    """
    axes = np.zeros((0, len(points)))
    for direction in directions:
        rest = direction - axes @ direction @ axes
        if (length := np.linalg.norm(rest)) > 0.5:
            axes = np.vstack([axes, rest / length])
    others, sharp = np.linalg.qr(axes.T, mode="complete")[0].T[len(axes) :], len(axes)
    spread = others @ ((points * marks) @ points.T) @ others.T
    axes = np.vstack([axes, np.linalg.eigh(spread)[1].T @ others])
    return axes * np.where(axes @ (points @ marks) < 0, -1.0, 1.0)[:, None], sharp


def _telling_directions(points: np.ndarray, features: np.ndarray, variables: list[np.ndarray]) -> np.ndarray:
    """Up to two unit vectors, as rows, along which the features vary.

    Each feature (n,) is tested for a slope in any direction and for a curve along each variable.
    """
    dimension, count = points.shape
    along = np.array([points @ bounded(column, _KNEE) for column in variables]).reshape(-1, dimension)
    lengths = np.linalg.norm(along, axis=1, keepdims=True)
    along = (along / np.maximum(lengths, 1e-300))[lengths[:, 0] > 1e-6 * count]
    evidence, squares = np.zeros((dimension, dimension)), np.abs(along @ points) ** 1.5
    squares -= squares.mean(axis=1, keepdims=True)
    radii = np.einsum("dn,dn->n", points, points) / dimension
    for feature in features - features.mean(axis=1, keepdims=True):
        noise = feature**2 + 1e-300
        slopes = points @ feature
        curves = (squares @ (feature - slopes @ points / count)) ** 2 / (squares**2 @ noise + 1e-20 * noise.sum())
        if slopes @ slopes / (radii @ noise) > special.chdtri(dimension, 0.005):
            evidence += np.outer(slopes, slopes) / noise.sum()
        evidence += along.T * (curves * (curves > special.chdtri(1, 0.005 / dimension))) @ along
    strength, axes = np.linalg.eigh(evidence)
    return axes.T[::-1][: int(np.sum(strength[-2:] > max(5.0, 0.2 * strength[-1])))]


def _balanced(near: Neighbourhoods, smallest: float) -> Neighbourhoods:
    """Sinkhorn's scaling of the rows' mass, while widening any neighbourhood that holds too few rows."""
    sampling, outer = np.asarray(near.rows.mass), np.asarray(near.anchors.weights)
    unweighted = near.rows._replace(mass=1.0 * (sampling > 0))
    for round_ in range(1, _MAX_ROUNDS + 1):
        before = np.asarray(near.inverse_totals)
        coverage = np.asarray(shared_out(spread_over_rows, replace(near, rows=unweighted), np.ones(len(outer))))
        near = with_mass(near, sampling / np.maximum(coverage, 1e-200), shared_out)
        shares = outer * before / np.maximum(np.asarray(near.inverse_totals), 1e-300)
        if round_ < _ROUNDS:
            continue
        thin = (np.asarray(shared_out(neighbourhood_sizes, near)) < smallest) & (outer > 0)
        if not thin.any() or round_ == _MAX_ROUNDS:
            break
        # An anchor that stays thin is holding outliers alone, so the others must reach out to them too.
        thin |= round_ > 2 * _ROUNDS
        wider = near.anchors._replace(spread=near.anchors.spread * np.where(thin, 1.4, 1.0))
        near = with_mass(replace(near, anchors=wider), near.rows.mass, shared_out)
    # With these outer weights the last scaling is exact, however far the iteration is from its limit.
    return replace(near, anchors=near.anchors._replace(weights=shares))

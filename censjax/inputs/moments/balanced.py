"""Neighbourhoods in several dimensions, balanced so that every row counts equally in their sum.

A plain kernel gives rows in the tails far less than their share, which makes a poor instrument and
worsens with each dimension. Here each row spreads exactly its own weight over the anchors.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from censjax.core.sel.neighbours import (
    Anchors,
    Neighbourhoods,
    neighbourhood_sizes,
    neighbourhoods,
    spread_over_rows,
    with_mass,
)
from censjax.inputs.moments import anchors as place
from censjax.inputs.moments.conditioning import Conditioning, bounded, whitened
from censjax.inputs.moments.sizing import Sizing

_KNEE = 3.0
_ROUNDS = 2
_MAX_ROUNDS = 15
_SHARP_SHARE = 0.35
_EVEN_SHARE = 0.7


def balanced_neighbourhoods(
    given: Conditioning, matched: bool, sizing: Sizing, exact: bool, count: int | None
) -> tuple[Neighbourhoods, int | None]:
    """Return the neighbourhoods and, unless the sum is exact, the number of anchors.

    Args:
        matched: whether discrete variables match exactly. Otherwise they are coordinates like the others.
    """
    cells = given.cells if matched else np.zeros(given.rows, dtype=int)
    cell_count = int(cells.max()) + 1
    columns = np.array([bounded(column, _KNEE) for column in given.terms.values()])
    if cell_count > 1:
        columns -= np.array([np.bincount(cells, column) / np.bincount(cells) for column in columns])[:, cells]
    points = whitened(columns)
    dimension = len(points)
    # A row far beyond the anchors would fall to the nearest of them alone.
    radii = np.sqrt(np.einsum("dn,dn->n", points, points))
    far = np.flatnonzero(radii > (edge := dimension**0.5 + 3))
    points[:, far] *= (edge + np.log1p(radii[far] - edge)) / radii[far]
    strong = (
        [] if sizing.first_stage is None else [points @ f / (len(f) * f.std() or 1.0) for f in sizing.first_stage[:2]]
    )
    axes, sharp = _rotation([*strong, *_telling_directions(points, sizing.features)], dimension)
    points = (axes @ points).T

    # For normal data, local means shrink by κ along an axis, which gives it 1 / (1 - κ) degrees of freedom.
    budget = np.log(max(sizing.resolution * dimension**0.5 / cell_count, 2.0 + dimension))
    share = np.full(dimension, budget / dimension)
    if 0 < sharp < dimension:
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
    return _balanced(near, sizing.smallest), None if exact else len(anchors.weights)


def _rotation(directions: list[np.ndarray], dimension: int) -> tuple[np.ndarray, int]:
    """Axes (d, d) that begin with some directions of length about 1, and how many of those were new enough."""
    axes = np.zeros((0, dimension))
    for direction in directions:
        rest = direction - axes @ direction @ axes
        if (length := np.linalg.norm(rest)) > 0.5:
            axes = np.vstack([axes, rest / length * np.sign(rest[np.abs(rest).argmax()])])
    # Completing the axes by QR, with their signs fixed, leaves nothing for rounding to decide.
    return np.linalg.qr(axes.T + 1e-9, mode="complete")[0].T, len(axes)


def _telling_directions(points: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Up to two unit vectors, as rows, along which the features vary.

    Each feature (n,) is tested for a slope in any direction and for a curve along each axis.
    """
    dimension = len(points)
    evidence, squares = np.zeros((dimension, dimension)), np.abs(points) ** 1.5
    squares -= squares.mean(axis=1, keepdims=True)
    for feature in features - features.mean(axis=1, keepdims=True):
        noise = feature**2 + 1e-300
        slopes = points @ feature
        curves = (squares @ (feature - slopes @ points / len(feature))) ** 2 / (
            squares**2 @ noise + 1e-20 * noise.sum()
        )
        if (slopes**2 / (points**2 @ noise)).sum() > special.chdtri(dimension, 0.005):
            evidence += np.outer(slopes, slopes) / noise.sum()
        evidence += np.diag(curves * (curves > special.chdtri(1, 0.005 / dimension)))
    strength, axes = np.linalg.eigh(evidence)
    count = int(np.sum(strength[-2:] > max(5.0, 0.2 * strength[-1])))
    return axes.T[::-1][:count]


def _balanced(near: Neighbourhoods, smallest: float) -> Neighbourhoods:
    """Sinkhorn's scaling of the rows' mass, while widening any neighbourhood that holds too few rows."""
    sampling, outer = np.asarray(near.rows.mass), np.asarray(near.anchors.weights)
    unweighted = near.rows._replace(mass=1.0 * (sampling > 0))
    for round_ in range(1, _MAX_ROUNDS + 1):
        before = np.asarray(near.inverse_totals)
        coverage = np.asarray(spread_over_rows(replace(near, rows=unweighted), np.ones(len(outer))))
        near = with_mass(near, sampling / np.maximum(coverage, 1e-200))
        shares = outer * before / np.maximum(np.asarray(near.inverse_totals), 1e-300)
        if round_ < _ROUNDS:
            continue
        thin = (np.asarray(neighbourhood_sizes(near)) < smallest) & (outer > 0)
        if not thin.any() or round_ == _MAX_ROUNDS:
            break
        # An anchor that stays thin is holding outliers alone, so the others must reach out to them too.
        thin |= round_ > 2 * _ROUNDS
        wider = near.anchors._replace(spread=near.anchors.spread * np.where(thin, 1.4, 1.0))
        near = with_mass(replace(near, anchors=wider), near.rows.mass)
    # With these outer weights the last scaling is exact, however far the iteration is from its limit.
    return replace(near, anchors=near.anchors._replace(weights=shares))

"""Places anchors, which stand in for the rows in SEL's outer sum. None depends on the order of the rows."""

import numpy as np
from scipy import special

from censjax.core.sel.neighbours import Anchors
from censjax.errors import OptionError
from censjax.inputs.moments.conditioning import combine

ANCHORS_PER_BANDWIDTH = 8
MAX_EXACT_POINTS = 250_000


def at_every_point(points: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> tuple[Anchors, np.ndarray]:
    """The exact sum, with equal rows (n, d) sharing an anchor. Also returns each row's anchor."""
    home = combine([cells, *points.T], len(cells))
    if home.max() >= MAX_EXACT_POINTS:
        raise OptionError(
            f"The exact sum over {home.max() + 1:,} distinct points costs their square, and the limit is "
            f'{MAX_EXACT_POINTS:,}. Use anchors="auto" and nuisance="series".'
        )
    example = np.empty(home.max() + 1, dtype=int)
    example[home] = np.arange(len(home))
    return Anchors(points[example], np.bincount(home, weights), cells[example]), home


def on_grid(line: np.ndarray, cells: np.ndarray, weights: np.ndarray, count: int | None) -> Anchors:
    """Linear binning of one variable (n,), in bandwidths. Each row splits its weight between two anchors."""
    low, high = np.full(cells.max() + 1, np.inf), np.full(cells.max() + 1, -np.inf)
    np.minimum.at(low, cells, line)
    np.maximum.at(high, cells, line)
    lengths = np.maximum(high - low, 1e-9)
    density = ANCHORS_PER_BANDWIDTH if count is None else (count - len(low)) / lengths.sum()
    if density < 1:
        raise OptionError(f"{count} anchors cannot cover the rows. Use at least {int(lengths.sum()) + 2 * len(low)}.")
    # Anchors sit on each cell's first and last rows, so that none looks in from outside the data.
    gaps = np.maximum(np.rint(lengths * density), 1).astype(int)
    firsts, spacing = np.cumsum(gaps + 1) - (gaps + 1), lengths / gaps

    place = (line - low[cells]) / spacing[cells]
    left = np.minimum(place.astype(int), gaps[cells] - 1)
    right_share, left = weights * (place - left), left + firsts[cells]
    nodes = np.arange(gaps.sum() + len(gaps)) if gaps.sum() <= len(line) else np.unique([left, left + 1])
    slots = left if gaps.sum() <= len(line) else np.searchsorted(nodes, left)
    shares = np.bincount(slots, weights - right_share, len(nodes)) + np.bincount(slots + 1, right_share, len(nodes))

    nodes, shares = nodes[shares > 1e-9], shares[shares > 1e-9]
    cell = np.searchsorted(firsts, nodes, side="right") - 1
    return Anchors((low[cell] + (nodes - firsts[cell]) * spacing[cell])[:, None], shares, cell)


def on_lattice(points: np.ndarray, cells: np.ndarray, weights: np.ndarray, count: int) -> Anchors:
    """The centres of the rows (n, d), in bandwidths, in small boxes: about `count` of them, if that covers the rows."""
    for side in 2 ** np.arange(-4, 0.1, 0.5):
        home = combine([cells, *np.rint((points - points.mean(axis=0)) / side).T], len(cells))
        if home.max() < count:
            break
    shares = np.bincount(home, weights)
    centres = np.stack([np.bincount(home, weights * column) / shares for column in points.T], axis=1)
    return Anchors(centres, shares, np.rint(np.bincount(home, cells) / np.bincount(home)))


def normal_cloud(count: int, dimension: int) -> np.ndarray:
    """About `count` evenly spread points (m, d) with mean 0 and an identity covariance, in opposite pairs."""
    # Multiples of the square roots of primes fill a cube evenly, with no generator whose stream could change.
    primes = [k for k in range(2, 10 * dimension + 3) if all(k % f for f in range(2, int(k**0.5) + 1))][:dimension]
    steps = np.arange(1, max(count // 2, 2 * dimension) + 1)[:, None]
    half = special.ndtri(0.001 + 0.998 * (steps * np.sqrt(primes) % 1))
    left, _, right = np.linalg.svd(half, full_matrices=False)
    half = left @ right * np.sqrt(len(half))
    return np.concatenate([half, -half])

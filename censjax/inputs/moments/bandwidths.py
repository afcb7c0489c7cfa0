"""Builds SEL's neighbourhoods from conditioning variables and the `bandwidth`, `kernel` and `anchors` options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from censjax.core.sel.kernels import REACH
from censjax.core.sel.neighbours import Anchors, Neighbourhoods, cell_neighbourhoods, neighbourhoods
from censjax.errors import OptionError, check_choice
from censjax.inputs.moments import anchors as place
from censjax.inputs.moments.balanced import balanced_neighbourhoods
from censjax.inputs.moments.conditioning import Conditioning
from censjax.inputs.moments.placement import Placement, in_bandwidths, on_line
from censjax.inputs.moments.sizing import SMALLEST, Sizing

Bandwidth: TypeAlias = str | float | Sequence[float] | Mapping[str, float]

_EXACT_ROWS = 2000
_EXACT_ROWS_IN_SEVERAL_DIMENSIONS = 500
_EXACT_ROWS_AT_FIXED_BANDWIDTH = 5000
_SMALLEST_CELL = 10


@dataclass(frozen=True)
class Smoothing:
    """The options that shape the neighbourhoods."""

    bandwidth: Bandwidth = "auto"
    kernel: str | None = None
    anchors: str | int | None = "auto"

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, (None, *REACH))
        if self.anchors not in ("auto", None) and (self.count() or 0) < 2:
            raise OptionError(f'anchors must be "auto", None or a count of at least 2, not {self.anchors!r}.')
        if isinstance(self.bandwidth, str) and self.bandwidth != "auto":
            raise OptionError(f'bandwidth must be "auto", a number or one number a variable, not {self.bandwidth!r}.')

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.bandwidth, str)

    def count(self) -> int | None:
        return int(self.anchors) if isinstance(self.anchors, Integral) else None

    def is_exact(self, rows: int, most: int) -> bool:
        return self.anchors is None or rows <= (self.count() or most)


@dataclass(frozen=True)
class Arrangement:
    """Neighbourhoods, with how they were chosen in words.

    Attributes:
        anchors: their number, if the sum is not exact.
        adapts: whether they depend on `Sizing.features`.
    """

    near: Neighbourhoods
    placement: Placement
    description: str
    anchors: int | None = None
    adapts: bool = False


def build_neighbourhoods(given: Conditioning, options: Smoothing, sizing: Sizing) -> Arrangement:
    widths = _widths(options.bandwidth, given) if options.is_fixed else {}
    if widths:
        return _fixed(given, widths, options, sizing)

    sizes, dimension = sizing.effective_counts(given.cells), len(given.continuous)
    if not dimension and (options.is_fixed or _cells_suffice(sizes, sizing)):
        words = f"{len(sizes):,} exact cells of {', '.join(given.discrete)}" if given.variables else "one, of all rows"
        words += ", which need no kernel, bandwidth or anchors" * (options.is_fixed or options != Smoothing())
        near = cell_neighbourhoods(given.cells, len(sizes), sizing.weights, padded=True)
        return Arrangement(near, Placement(tuple(given.discrete)), words)
    # Exact matching must leave each cell room to resolve the continuous variables.
    roomy = sizes.min() >= 3 * SMALLEST * dimension and len(sizes) * dimension**2 <= sizing.resolution / 2
    matched = bool(dimension > 0 and (len(sizes) == 1 or roomy) and not sizing.cautious)
    if matched and dimension == 1:
        return _along_one_variable(given, options, sizing)

    if options.kernel not in (None, "gaussian"):
        raise OptionError(
            f"With these conditioning variables the automatic bandwidth needs the Gaussian kernel, not "
            f"{options.kernel!r}. Leave kernel out, or give a bandwidth."
        )
    exact = options.is_exact(given.rows, _EXACT_ROWS_IN_SEVERAL_DIMENSIONS)
    near, placement, anchors = balanced_neighbourhoods(given, matched, sizing, exact, options.count())
    smoothed = given.continuous if matched else given.variables
    words = f"balanced Gaussian kernel in {', '.join(smoothed)}{_within(given.discrete if matched else {})}"
    return Arrangement(near, placement, words, anchors, adapts=True)


def _cells_suffice(sizes: np.ndarray, sizing: Sizing) -> bool:
    """Whether no cell is too small, either to hold the hull or to be worth an instrument of its own."""
    if len(sizes) == 1 or sizing.cautious:
        return len(sizes) == 1
    if len(sizes) * sizing.moments <= sizing.parameters:
        return True
    return bool(len(sizes) <= 2 * sizing.resolution + sizing.parameters and sizes.min() >= SMALLEST)


def _within(discrete: Mapping[str, Any]) -> str:
    return f", within exact cells of {', '.join(discrete)}" if discrete else ""


def _along_one_variable(given: Conditioning, options: Smoothing, sizing: Sizing) -> Arrangement:
    ((name, values),) = given.continuous.items()
    kernel, line = options.kernel or "epanechnikov", np.empty(given.rows)
    count = given.cells.max() + 1
    for rows in pd.Series(given.cells).groupby(given.cells).indices.values() if count > 1 else [slice(None)]:
        column = values[rows]
        windows = max(
            sizing.resolution * len(column) / given.rows, 2.0, 1.5 * sizing.parameters / (count * sizing.moments)
        )
        line[rows] = tempered_ranks(column, windows / 0.75, max(sizing.smallest, len(column) / windows / 50))
    # These factors give the other kernels the Epanechnikov kernel's variance.
    line *= {"gaussian": 5**0.5, "uniform": (5 / 3) ** 0.5, "triangular": (5 / 6) ** 0.5}.get(kernel, 1.0)
    words = f"adaptive {kernel.title()} kernel in {name}{_within(given.discrete)}"
    placement = Placement(tuple(given.discrete), partial(on_line, name, (values, given.cells, line)))
    return _with_kernel(line[:, None], given.cells, placement, kernel, words, options, sizing, _EXACT_ROWS)


def tempered_ranks(values: np.ndarray, length: float, fewest: float) -> np.ndarray:
    """A rising transform, of about this length, under which any step of 1 passes at least `fewest` rows.

    It is half ranks and half the variable itself: ranks alone would blur a long tail, where an
    instrument is at its most informative.
    """
    distinct, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    by_rank = (counts[1:] + counts[:-1]) / (2 * len(values))
    by_value = np.diff(distinct) / (3.5 * values.std()) if len(distinct) > 1 else by_rank
    steps = np.minimum(length * (by_rank + by_value) / 2, np.minimum(counts[1:], counts[:-1]) / fewest)
    return np.concatenate([[0.0], np.cumsum(steps)])[place]


def _widths(bandwidth: Any, given: Conditioning) -> dict[str, float]:
    """The fixed bandwidth of each variable that is smoothed."""
    if isinstance(bandwidth, Mapping):
        widths = dict(bandwidth)
    elif np.ndim(bandwidth) == 0:
        widths = dict.fromkeys(given.continuous, _positive(np.asarray(bandwidth).item(), "bandwidth"))
    else:
        names = given.continuous if len(bandwidth) == len(given.continuous) else given.variables
        if len(bandwidth) != len(names):
            raise OptionError(f"bandwidth has {len(bandwidth)} values, for the variables {', '.join(names)}.")
        widths = dict(zip(names, np.asarray(bandwidth).tolist(), strict=True))
    for name in {*given.continuous, *widths}:
        if name not in given.variables or isinstance(given.variables[name], pd.Categorical):
            raise OptionError(f"bandwidth is given for {name!r}, which is not a numeric conditioning variable.")
        _positive(widths.get(name), f"bandwidth of {name!r}")
    return widths


def _positive(width: Any, what: str) -> float:
    if not isinstance(width, Real) or not 0 < float(width) < np.inf:
        raise OptionError(f"The {what} must be a positive number, not {width!r}.")
    return float(width)


def _fixed(given: Conditioning, widths: dict[str, float], options: Smoothing, sizing: Sizing) -> Arrangement:
    kernel = options.kernel or "gaussian"
    points = partial(in_bandwidths, {name: (given.variables[name].mean(), width) for name, width in widths.items()})
    discrete = {name: codes for name, codes in given.discrete.items() if name not in widths}
    listed = ", ".join(f"{name} (bandwidth {width:g})" for name, width in widths.items())
    words = f"{kernel.title()} kernel in {listed}{_within(discrete)}"
    cells, placement = given.cells_of(discrete), Placement(tuple(discrete), points)
    return _with_kernel(
        points(given, cells), cells, placement, kernel, words, options, sizing, _EXACT_ROWS_AT_FIXED_BANDWIDTH
    )


def _with_kernel(
    points: np.ndarray,
    cells: np.ndarray,
    placement: Placement,
    kernel: str,
    words: str,
    options: Smoothing,
    sizing: Sizing,
    exact_rows: int,
) -> Arrangement:
    """Neighbourhoods of points (n, d) that are measured in bandwidths."""
    exact = options.is_exact(len(points), exact_rows)
    anchors: Anchors
    if exact:
        anchors, _ = place.at_every_point(points, cells, sizing.weights)
    elif points.shape[1] == 1:
        anchors = place.on_grid(points[:, 0], cells, sizing.weights, options.count())
    else:
        anchors = place.on_lattice(points, cells, sizing.weights, options.count() or _EXACT_ROWS)

    # A cell that is too small to hold the hull borrows a few rows' worth of weight from the other cells.
    small = np.bincount(cells, sizing.observed) < _SMALLEST_CELL * sizing.moments
    if len(small) > 1 and small.any():
        anchors = anchors._replace(leak=small[anchors.cells.astype(int)] * SMALLEST * sizing.moments / len(points))
        words += f"; {small.sum():,} small cells borrow from the rest"
    near = neighbourhoods(points, 1.0, kernel, weights=sizing.weights, cells=cells, anchors=anchors, padded=True)
    placement = placement._replace(origin=points.mean(axis=0), at_rows=exact)
    return Arrangement(near, placement, words, None if exact else len(anchors.weights))

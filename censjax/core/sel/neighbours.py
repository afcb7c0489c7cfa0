"""Neighbourhood weights w_ij, which are computed tile by tile and never stored."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, in_any_lane, namespace, on_accelerator, require_x64
from censjax.core.sel.kernels import REACH, kernel_between
from censjax.errors import DataError, check_choice

Term = Callable[[Array, Any, Any], tuple[Any, Any]]
"""Maps a tile's weights (A, R), anchor arrays (..., A) and row arrays (..., R) to sums (..., A) and (..., R)."""


class Anchors(NamedTuple):
    """The centres of m neighbourhoods.

    Attributes:
        points: (m, d).
        weights: (m,) each one's weight ω in the outer sum. Together they should add up to n.
        cells: (m,) the cell whose rows each one takes.
        spread: (m,) a factor on each one's bandwidth.
        leak: (m,) the relative weight that each one gives to the rows of other cells.
    """

    points: Array
    weights: Array
    cells: Array = 0
    spread: Array = 1.0
    leak: Array = 0.0


class _Rows(NamedTuple):
    points: Array
    cells: Array
    mass: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Neighbourhoods:
    """Rows and anchors, sorted so that each block of anchors needs one run of row tiles. A pytree.

    Attributes:
        order: (N,) the sample's row at each sorted place. Padding repeats a row with no mass.
        anchor_place: (m,) where each of the given anchors lies among the M sorted ones.
        inverse_totals: (M,) what scales each neighbourhood's weights to sum to 1; 0 if it is empty.
        runs: (2, M / A) the row at which each block of anchors starts, and its number of tiles from there.
        reversible: whether sweeps use loops of a fixed length, which reverse-mode autodiff needs.
        sample_size: n, or None if the shapes are padded to serve many sizes.
        scan: if given, it shares out the blocks of anchors. It takes a scan over some blocks, and their number.
        divergence: what the inner problem minimises in each. See `divergences`.
    """

    rows: _Rows
    anchors: Anchors
    order: Array
    anchor_place: Array
    inverse_totals: Array
    runs: Array
    kernel: str = field(metadata={"static": True})
    tile: tuple[int, int] = field(metadata={"static": True})
    reversible: bool = field(metadata={"static": True})
    sample_size: int | None = field(metadata={"static": True})
    scan: Callable[..., tuple[Any, Any]] | None = field(default=None, metadata={"static": True})
    divergence: str = field(default="empirical", metadata={"static": True})

    def arrange(self, values: Array) -> Array:
        """Put an array (..., n) in the sorted order of the rows."""
        return namespace(values, self.order).take(values, self.order, axis=-1, mode="clip")

    def restore(self, values: Array, count: int) -> Array:
        """Undo `arrange`, for a sample of `count` rows."""
        if namespace(values) is jnp:
            return jnp.zeros_like(values[..., :count]).at[..., self.order[:count]].set(values[..., :count])
        restored = np.empty((*values.shape[:-1], count))
        restored[..., np.asarray(self.order)[:count]] = values[..., :count]
        return restored

    def weights_between(self, anchors: Array, rows: Array | slice) -> Array:
        """w_ij for some of the sorted anchors and rows."""
        chosen, inverse_totals = jax.tree.map(lambda a: a[..., anchors], (self.anchors, self.inverse_totals))
        return _weights(self.kernel, chosen, inverse_totals, jax.tree.map(lambda a: a[..., rows], self.rows))

    def share(self, number: Array, count: Array) -> "Neighbourhoods":
        """Every `count`-th block of anchors, from block `number` on. The others get no weight and no work."""
        own = jnp.arange(self.runs.shape[1]) % count == number
        anchors = self.anchors._replace(weights=self.anchors.weights * jnp.repeat(own, self.tile[0]))
        return replace(self, anchors=anchors, runs=self.runs * own)

    def frozen(self) -> "Neighbourhoods":
        """A copy for a solver's iterations, which are never differentiated."""
        return replace(jax.lax.stop_gradient(self), reversible=False)

    def sweep(self, term: Term, per_anchor: Any, per_row: Any, active: Array | None = None) -> tuple[Any, Any]:
        """Add up `term` over all tiles, skipping blocks with no anchor that is `active` (M,)."""
        height, width = self.tile
        blocks, tiles = self.runs.shape[1], len(self.order) // width
        starts, counts = self.runs
        # One block of anchors needs every tile, and a loop of a fixed length stays cheap under vmap.
        skips = blocks > 1 or self.scan is not None
        if active is not None:
            counts = counts * active.reshape(blocks, height).any(axis=1)

        def cut(tree: Any, first: Array, size: int) -> Any:
            return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, size, a.ndim - 1), tree)

        def on_tile(block_inputs: Any, first: Array) -> tuple[Any, Any]:
            anchors, inverse_totals, anchor_values = block_inputs
            rows, row_values = cut((self.rows, per_row), first, width)
            return term(_weights(self.kernel, anchors, inverse_totals, rows), anchor_values, row_values)

        anchor_inputs = (self.anchors, self.inverse_totals, per_anchor)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_tile, cut(anchor_inputs, 0, height), 0))

        def on_block(totals: Any, block: Array) -> tuple[Any, Any]:
            inputs, fixed_length = cut(anchor_inputs, block * height, height), self.reversible or not skips
            # Sharding pads the blocks, and a block past the last has no tiles.
            start, count = starts[block], jnp.where(block < blocks, counts[block], 0)

            def if_needed(first: Array) -> tuple[Any, Any]:
                needed = (start < first + width) & (first < start + count * width)
                return jax.lax.cond(in_any_lane(needed), lambda: on_tile(inputs, first), lambda: nothing)

            def add_tile(tile: Array, sums: tuple[Any, Any]) -> tuple[Any, Any]:
                first = tile * width + (0 if fixed_length else start)
                # A checkpoint keeps reverse mode from storing every pair.
                for_anchors, for_rows = (
                    jax.checkpoint(if_needed)(first) if self.reversible and skips else on_tile(inputs, first)
                )
                return jax.tree.map(jnp.add, sums[0], for_anchors), jax.tree.map(add_at(first), sums[1], for_rows)

            return jax.lax.fori_loop(0, tiles if fixed_length else count, add_tile, (nothing[0], totals))[::-1]

        def add_at(first: Array) -> Callable[[Array, Array], Array]:
            return lambda total, part: jax.lax.dynamic_update_slice_in_dim(
                total, cut(total, first, width) + part, first, total.ndim - 1
            )

        empty_rows = jax.tree.map(lambda part: jnp.zeros((*part.shape[:-1], len(self.order))), nothing[1])
        body = jax.checkpoint(on_block) if self.reversible else on_block

        def on_blocks(chosen: Array) -> tuple[Any, Any]:
            return jax.lax.scan(body, empty_rows, chosen)

        totals, by_block = on_blocks(jnp.arange(blocks)) if self.scan is None else self.scan(on_blocks, blocks)
        anchor_sums = jax.tree.map(lambda s: jnp.moveaxis(s, 0, -2).reshape(*s.shape[1:-1], blocks * height), by_block)
        return anchor_sums, totals


@partial(jax.jit, static_argnames="kernel")
def _weights(kernel: str, anchors: Anchors, inverse_totals: Array, rows: _Rows) -> Array:
    closeness = kernel_between(kernel, anchors.points, anchors.spread, rows.points)
    share = jnp.where(anchors.cells[:, None] == rows.cells, 1.0, anchors.leak[:, None])
    return closeness * share * rows.mass * inverse_totals[:, None]


def row_sums(tile: Array, values: Array) -> Array:
    """Σ_j tile_ij values_j, from (A, R) and (..., R) to (..., A)."""
    flat = values.reshape(-1, values.shape[-1])
    # XLA turns a product with a one-row matrix into a reduction that is three times slower.
    return (tile @ flat[0] if len(flat) == 1 else flat @ tile.T).reshape(*values.shape[:-1], -1)


@jax.jit
def local_means(near: Neighbourhoods, values: Array) -> Array:
    """Σ_j w_ij values_j, from (..., N) in sorted order to (..., M)."""
    return near.sweep(lambda w, _, rows: (row_sums(w, rows), None), None, values)[0]


@jax.jit
def spread_over_rows(near: Neighbourhoods, values: Array) -> Array:
    """Σ_i ω_i w_ij values_i, from (..., M) to (..., N) in sorted order."""
    return near.sweep(lambda w, anchors, _: (None, anchors @ w), values * near.anchors.weights, None)[1]


@jax.jit
def neighbourhood_sizes(near: Neighbourhoods) -> Array:
    """(M,) each neighbourhood's effective number of rows, 1 / Σ_j w_ij², or 0 if it is empty."""
    return _inverted(near.sweep(lambda w, *_: ((w**2).sum(axis=1), None), None, None)[0])


def with_mass(near: Neighbourhoods, mass: Array, run: Callable = operator.call) -> Neighbourhoods:
    """Give the sorted rows new weights (N,), and scale each neighbourhood to sum to 1 again. `run` makes the pass."""
    near = replace(
        near, rows=near.rows._replace(mass=mass), inverse_totals=namespace(mass).ones(len(near.anchors.weights))
    )
    return replace(near, inverse_totals=run(_inverse_totals, near))


@jax.jit
def _inverse_totals(near: Neighbourhoods) -> Array:
    return _inverted(local_means(near, jnp.ones((1, len(near.order))))[0])


def _inverted(totals: Array) -> Array:
    return (totals > 0) / jnp.where(totals > 0, totals, 1.0)


def neighbourhoods(
    X: Array,
    bandwidth: Array,
    kernel: str = "gaussian",
    *,
    weights: Array | None = None,
    cells: Array | None = None,
    anchors: Anchors | None = None,
    padded: bool = False,
) -> Neighbourhoods:
    """The weights w_ij ∝ s_j Π_c k((x_ic - x_jc) / bandwidth_c). Traceable, and differentiable in every float.

    Args:
        X: (n, d) or (n,) the continuous conditioning variables.
        bandwidth: a scalar or (d,).
        kernel: "gaussian", "epanechnikov", "triangular" or "uniform".
        weights: (n,) the sampling weights s.
        cells: (n,) integer ids, from 0, of cells that must match exactly.
        anchors: where the neighbourhoods are centred. By default at every row, which is the exact sum.
        padded: round the shapes up to a few sizes, so that similar samples share compiled code.
            The result then cannot be differentiated in reverse mode.
    """
    require_x64()
    check_choice("kernel", kernel, tuple(REACH))
    xp = namespace(X, bandwidth, weights, cells, anchors)
    X, bandwidth = xp.asarray(X, dtype=float), xp.asarray(bandwidth, dtype=float)
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2 or bandwidth.shape not in ((), (1,), X.shape[1:]):
        raise DataError(f"X must be (n, d) with one bandwidth or d, not {X.shape} with {bandwidth.shape}.")
    count = len(X)
    mass = xp.ones(count) if weights is None else xp.asarray(weights, dtype=float) / xp.asarray(weights).mean()
    cells = xp.zeros(count, dtype=int) if cells is None else xp.asarray(cells)
    anchors = Anchors(X, mass, cells) if anchors is None else anchors

    origin = X.mean(axis=0)
    rows = _Rows(((X - origin) / bandwidth).T, cells.astype(float), mass)
    each = xp.ones(len(anchors.weights))
    centres = ((xp.asarray(anchors.points).reshape(len(each), X.shape[1]) - origin) / bandwidth).T
    anchors = Anchors(centres, *(each * xp.asarray(values) for values in anchors[1:]))
    near = _sorted(rows, anchors, kernel, padded)
    return with_mass(near, near.rows.mass)


def cell_neighbourhoods(
    cells: Array, count: int, weights: Array | None = None, *, padded: bool = False
) -> Neighbourhoods:
    """One neighbourhood for each of `count` cells, given ids (n,) from 0. The cost is linear in n."""
    xp = namespace(cells, weights)
    cells = xp.asarray(cells).astype(int)
    mass = xp.ones(len(cells)) if weights is None else xp.asarray(weights) / xp.asarray(weights).mean()
    shares = jnp.bincount(cells, mass, length=count) if xp is jnp else xp.bincount(cells, mass, count)
    anchors = Anchors(xp.zeros((count, 0)), shares, xp.arange(count))
    return neighbourhoods(xp.zeros((len(cells), 0)), 1.0, weights=mass, cells=cells, anchors=anchors, padded=padded)


def padded_size(size: int) -> int:
    """The next power of two or, for large sizes, the next eighth of one."""
    step = 1 << max((size - 1).bit_length() - (0 if size <= 2**15 else 3), 0)
    return -(-size // step) * step


def _tile_shape(anchors: int, rows: int, dimension: int, padded: bool) -> tuple[int, int]:
    """Tiles that fit the cache. Few anchors on one axis are far apart, so that a tall tile would be mostly empty."""
    height = 8 if dimension <= 1 and anchors * 8 <= rows else 32
    height, width = (height * 8, 2**22 // (height * 8)) if on_accelerator() else (height, 2**13 // height)
    if padded:
        return height, min(width, padded_size(max(rows, 1024)))
    return min(height, anchors), -(-rows // -(-rows // width))


def _sorted(rows: _Rows, anchors: Anchors, kernel: str, padded: bool) -> Neighbourhoods:
    xp = namespace(rows, anchors)
    count, anchor_count = len(rows.mass), len(anchors.weights)
    height, width = _tile_shape(anchor_count, count, len(rows.points), padded)

    # One key sorts by cell and then by the first variable, so a neighbourhood is a run of keys.
    lead, anchor_lead = (p[0] if len(p) else xp.zeros(p.shape[1]) for p in (rows.points, anchors.points))
    extent = xp.maximum(xp.abs(lead).max(), xp.abs(anchor_lead).max()) + 1
    keys, anchor_keys = 5 * extent * rows.cells + lead, 5 * extent * anchors.cells + anchor_lead
    # XLA sorts slowly, and there is no tile to skip if the anchors fill one block.
    unsorted = xp is jnp and anchor_count <= height
    order, anchor_order = xp.arange(count) if unsorted else xp.argsort(keys), xp.argsort(anchor_keys)
    keys = keys[order]
    reach = xp.minimum(REACH[kernel] * anchors.spread * 1.001, 2 * extent) + 1e-12 * xp.abs(anchor_keys)
    low = xp.where(unsorted | (anchors.leak > 0), 0, xp.searchsorted(keys, anchor_keys - reach))
    high = xp.where(unsorted | (anchors.leak > 0), count, xp.searchsorted(keys, anchor_keys + reach, side="right"))

    def pad(order: Array, multiple: int, least: int) -> tuple[Array, Array]:
        size = padded_size(max(len(order), least)) if padded else len(order)
        size = -(-size // multiple) * multiple
        return xp.pad(order, (0, size - len(order)), mode="edge"), xp.arange(size) < len(order)

    anchor_place = xp.argsort(anchor_order)
    (order, real), (anchor_order, real_anchor) = pad(order, width, 1024), pad(anchor_order, height, 64)
    rows = jax.tree.map(lambda values: xp.take(values, order, axis=-1), rows)
    anchors = jax.tree.map(lambda values: xp.take(values, anchor_order, axis=-1), anchors)
    first = low[anchor_order].reshape(-1, height).min(axis=1)
    last = (high[anchor_order] * real_anchor).reshape(-1, height).max(axis=1)
    tiles = xp.maximum(-((first - last) // width), 0)
    return Neighbourhoods(
        rows=rows._replace(mass=rows.mass * real),
        anchors=anchors._replace(weights=anchors.weights * real_anchor),
        order=order,
        anchor_place=xp.pad(anchor_place, (0, len(anchor_order) - anchor_count)) if padded else anchor_place,
        inverse_totals=xp.ones(len(anchor_order)),
        runs=xp.stack([xp.minimum(first, len(order) - tiles * width), tiles]) * (tiles > 0),
        kernel=kernel,
        tile=(height, width),
        reversible=not padded,
        sample_size=None if padded else count,
    )

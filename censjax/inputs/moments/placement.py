"""Where a fit's neighbourhoods put a row, so that other rows can be given the same ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace, to_numpy
from censjax.core.sel.neighbours import Anchors, Neighbourhoods, neighbourhoods, spread_over_rows, with_mass
from censjax.inputs.moments.conditioning import Conditioning


class Placement(NamedTuple):
    """How the rows became points.

    Attributes:
        matched: the discrete variables whose cells match exactly.
        points: maps traced variables and their cells (n,) to coordinates (n, d). None if there are only cells.
        origin, bandwidth: (d,) those that `neighbourhoods` applied to the fit's points.
        at_rows: whether every row is an anchor. Otherwise the anchors stay where they were.
        balanced: whether each row spreads exactly its own weight over the anchors.
    """

    matched: tuple[str, ...]
    points: Callable[[Conditioning, Array], Array] | None = None
    origin: Array = 0.0
    bandwidth: Array = 1.0
    at_rows: bool = False
    balanced: bool = False

    def again(self, near: Neighbourhoods, given: Conditioning, weights: Array) -> Neighbourhoods:
        """The fit's neighbourhoods `near`, for traced rows. An anchor's weight follows that of the rows around it."""
        cells, (own, inverse_totals) = given.cells_of(self.matched), to_numpy((near.anchors, near.inverse_totals))
        points = (
            (self.points(given, cells) - self.origin) / self.bandwidth if self.points else jnp.zeros((given.rows, 0))
        )
        if self.at_rows:
            leaks = np.zeros(int(own.cells.max()) + 1)
            leaks[own.cells.astype(int)] = own.leak
            anchors = Anchors(points, weights, cells, 1.0, jnp.asarray(leaks)[cells])
            return neighbourhoods(points, 1.0, near.kernel, weights=weights, cells=cells, anchors=anchors)

        scaled = own._replace(points=own.points.T, weights=own.weights * inverse_totals)
        anchors = Anchors(*(part[own.weights > 0] for part in scaled))
        near = neighbourhoods(points, 1.0, near.kernel, weights=weights, cells=cells, anchors=anchors)
        if self.balanced:
            rows, ones = near.rows._replace(mass=jnp.ones_like(near.rows.mass)), jnp.ones_like(near.inverse_totals)
            coverage = spread_over_rows(replace(near, rows=rows, inverse_totals=ones), ones)
            near = with_mass(near, near.rows.mass / jnp.maximum(coverage, 1e-100))
        shares = near.anchors.weights / jnp.where(near.inverse_totals > 0, near.inverse_totals, np.inf)
        return replace(near, anchors=near.anchors._replace(weights=shares * (weights.sum() / shares.sum())))


def in_bandwidths(scales: dict[str, tuple[float, float]], given: Conditioning, cells: Array) -> Array:
    """`scales` holds each smoothed variable's mean and bandwidth."""
    columns = [(given.variables[name] - mean) / width for name, (mean, width) in scales.items()]
    return namespace(columns).stack(columns, axis=1)


def on_line(name: str, known: tuple[np.ndarray, np.ndarray, np.ndarray], given: Conditioning, cells: Array) -> Array:
    """Within each cell, interpolate between the `known` rows' values, cells and places on a line."""
    values, owners, line = known
    found = jnp.zeros(given.rows)
    for cell in np.unique(owners):
        distinct, firsts = np.unique(values[owners == cell], return_index=True)
        found = jnp.where(
            cells == cell, jnp.interp(given.variables[name], distinct, line[owners == cell][firsts]), found
        )
    return found[:, None]

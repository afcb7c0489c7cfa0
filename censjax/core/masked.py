"""A likelihood for traced data, where it is not known beforehand which rows are of which kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.assembler import Block, Layout, RowFunction, block_derivatives, unpack
from censjax.core.likelihood import block_rows
from censjax.core.solve.newton import Derivatives


@dataclass(frozen=True)
class ByKind:
    """Runs every row function, and keeps the one at the place that the column `kind` gives."""

    rows: tuple[RowFunction, ...]

    def __call__(self, at: Mapping[str, Array], row: Mapping[str, Array]) -> Array:
        return sum((row["kind"] == kind) * function(at, row) for kind, function in enumerate(self.rows))


def traced_derivatives(
    row: RowFunction, layout: Layout, params: Array, sample: Block, size: int | None = None
) -> Derivatives:
    """The sum over a whole sample, in blocks of at most `size` rows."""
    rows = len(sample.weights)
    count = -(-rows // (size or block_rows(rows)))

    def cut(array: Array, mode: str) -> Array:
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -rows % count)], mode=mode)
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, padded.shape[-1] // count), -2, 0)

    # Padding repeats the last row, so it is as finite as the data are.
    designs, columns = jax.tree.map(partial(cut, mode="edge"), (sample.designs, sample.columns))
    sums = jax.lax.map(
        lambda block: block_derivatives(row, layout, params, block._replace(shared=sample.shared)),
        Block(designs, columns, cut(sample.weights, "constant")),
    )
    return Derivatives(*unpack(sums.sum(axis=0), layout))

"""Well-conditioned bases for the span of some columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import fetched, is_traced, namespace, safe_root
from censjax.core.solve.linear import whitener
from censjax.inputs.rank import compress_columns, redundant
from censjax.runtime.passes import filled, summed


def mixed(matrix: np.ndarray, columns: Sequence[np.ndarray], count: int) -> np.ndarray:
    """matrix @ columns, without a stacked copy of the columns (n,)."""
    if not len(columns):
        return np.zeros((len(matrix), count))
    xp = namespace(list(columns))
    return filled(len(matrix), count, lambda rows: matrix @ xp.array([column[rows] for column in columns]))


def product(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """matrix @ rows. NumPy's own leaves BLAS for a slow loop when the inner dimension is 1."""
    return matrix * rows if len(rows) == 1 else matrix @ rows


class Basis(NamedTuple):
    """Uncorrelated rows (k, n) with a mean square of 1, each spanning one more of the named columns.

    Attributes:
        whitener: (k, k) the lower triangle that takes the columns to them.
    """

    values: np.ndarray
    names: list[str]
    whitener: np.ndarray


def orthonormal(columns: Mapping[str, np.ndarray], weights: np.ndarray, names: list[str] | None = None) -> Basis:
    """Of a constant and then some columns (n,), less the redundant ones. Traced rows need the `names` to keep."""
    xp = namespace(weights)
    columns = {"Intercept": xp.broadcast_to(1.0, (len(weights),)), **columns}
    if names is None:
        short, one = compress_columns(columns, weights)
        lost = redundant(short, one)
        names = [name for name in columns if name not in lost]
        matrix = whitener(np.array([short[name] for name in names]), one @ one)
    else:
        matrix = whitener(xp.array([columns[name] for name in names]) * safe_root(weights), weights.sum())
    return Basis(mixed(matrix, [columns[name] for name in names], len(weights)), names, matrix)


def whitened(columns: np.ndarray, weights: np.ndarray, scale: float | None = None) -> np.ndarray:
    """Uncorrelated rows of mean square 1 with the span of some (k, n) that are far from collinear, or exactly so."""
    return product(whitening(columns, weights, scale), columns)


def whitening(columns: np.ndarray, weights: np.ndarray, scale: float | None = None) -> np.ndarray:
    """The matrix that `whitened` applies. Traced rows must not be collinear.

    Args:
        scale: the size beside which a column may be mere rounding. By default each one's own.
    """
    gram = summed(len(weights), lambda rows: (columns[:, rows] * weights[rows]) @ columns[:, rows].T)
    xp, gram = namespace(gram), gram / fetched(weights.sum())
    sizes = xp.sqrt(xp.maximum(xp.diagonal(gram), 1e-300)) if scale is None else np.full(len(gram), scale)
    gram = gram / xp.outer(sizes, sizes)
    if not is_traced(gram):
        variances, axes = np.linalg.eigh(gram)
        if not (kept := variances > 1e-11).all():
            return (axes[:, kept] / np.sqrt(variances[kept])).T / sizes
    return xp.linalg.inv(xp.linalg.cholesky(gram)) / sizes

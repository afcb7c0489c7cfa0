"""Linear algebra on lists of scalars.

Over a block of rows these operations are all elementwise, so XLA fuses them into a few loops. Arrays with short
axes would need a kernel for each sum, and take several times as long to compile and to run.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from censjax.core.arrays import Array, namespace

Vector: TypeAlias = Sequence[Array]
Matrix: TypeAlias = Sequence[Vector]


def dot(left: Iterable[Array], right: Iterable[Array]) -> Array:
    """The shorter argument is padded with zeros. Python's own 0 and 1 add nothing to the program."""
    terms = [
        b if _is(a, 1) else a if _is(b, 1) else a * b
        for a, b in zip(left, right, strict=False)
        if not (_is(a, 0) or _is(b, 0))
    ]
    return sum(terms[1:], terms[0]) if terms else 0.0


def times(matrix: Matrix, vector: Vector) -> list[Array]:
    return [dot(line, vector) for line in matrix]


def plus(left: Vector, right: Vector, factor: Array = 1.0) -> list[Array]:
    return [dot([a, b], [1.0, factor]) for a, b in zip(left, right, strict=True)]


def transposed(matrix: Matrix) -> list[Vector]:
    return list(zip(*matrix, strict=True))


def gram(root: Matrix) -> list[list[Array]]:
    """root @ root.T."""
    lower = [[dot(line, other) for other in root[: i + 1]] for i, line in enumerate(root)]
    return [[lower[max(i, j)][min(i, j)] for j in range(len(root))] for i in range(len(root))]


def cholesky(covariance: Matrix) -> list[list[Array]]:
    """The lower factor."""
    root: list[list[Array]] = [[0.0] * len(covariance) for _ in covariance]
    for i, line in enumerate(root):
        for j in range(i + 1):
            left = covariance[i][j] - dot(line[:j], root[j]) if j else covariance[i][j]
            line[j] = namespace(left).sqrt(left) if i == j else left / root[j][j]
    return root


def _is(value: Array, constant: int) -> bool:
    return isinstance(value, float) and value == constant

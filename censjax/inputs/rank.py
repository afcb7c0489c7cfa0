"""Finds redundant columns, from a small triangular factor of the data."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.solve.newton import equilibrate
from censjax.runtime import passes


def compress(blocks: Callable[[], Iterable[np.ndarray]], columns: int, gram: np.ndarray | None = None) -> np.ndarray:
    """A square matrix whose rows have the same cross-products, `gram`, as those of some blocks (K, B) side by side."""
    gram = sum((fetched(block @ block.T) for block in blocks()), np.zeros((columns, columns))) if gram is None else gram
    scaled, scale = equilibrate(gram)
    curvature, axes = np.linalg.eigh(scaled)
    if curvature[0] > 1e-7:
        return scale[:, None] * axes * np.sqrt(curvature)
    # Cross-products square the condition number, so nearly dependent columns need the slower QR.
    factor = np.zeros((columns, columns))
    for block in blocks():
        xp = namespace(block)
        factor = fetched(xp.linalg.qr(xp.concatenate([factor, block.T]), mode="r"))
    return factor.T


def redundant(columns: Mapping[str, np.ndarray], one: np.ndarray) -> list[str]:
    """Name the columns that are linear combinations of those before them. `one` is the constant column."""
    basis, names = np.zeros((0, len(one))), []
    for name, column in columns.items():
        left = column - basis @ column @ basis
        left -= basis @ left @ basis
        spread = np.linalg.norm(column - one * (one @ column) / (one @ one))
        if np.linalg.norm(left) <= max(1e-7 * spread, 1e-12 * np.linalg.norm(column)):
            names.append(name)
        else:
            basis = np.vstack([basis, left / np.linalg.norm(left)])
    return names


def relation_gap(name: str, design: Mapping[str, np.ndarray], among: np.ndarray) -> np.ndarray:
    """By how much each row breaks the linear relation which ties a column to those before it on the rows `among`."""
    earlier = np.array([design[other] for other in list(design)[: list(design).index(name)]]).reshape(-1, len(among))
    earlier = earlier / np.maximum(np.linalg.norm(earlier, axis=1, keepdims=True), 1e-300)
    gap = design[name] - np.linalg.lstsq(earlier[:, among].T, design[name][among])[0] @ earlier
    return gap * (~among & (np.abs(gap) > 1e-6 * np.abs(gap).max()))


def singled_out(name: str, design: Mapping[str, np.ndarray], among: np.ndarray) -> np.ndarray:
    return relation_gap(name, design, among) != 0


def compress_columns(
    columns: Mapping[str, np.ndarray], weights: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Short stand-ins with the same weighted cross-products, for some columns (n,) and for the constant."""

    def blocks() -> Iterable[np.ndarray]:
        for rows in passes.blocks(len(weights)):
            root = weights[rows] ** 0.5
            yield namespace(root).stack([root, *(column[rows] * root for column in others.values())])

    others = {name: column for name, column in columns.items() if name != "Intercept"}
    one, *rest = compress(blocks, len(others) + 1)
    short = {"Intercept": one, **dict(zip(others, rest, strict=True))}
    return {name: short[name] for name in columns}, one


def redundancy_note(names: Iterable[str], equation: str = "") -> str:
    where = f" from {equation}" if equation else ""
    return f"Dropped{where} as a linear combination of the other regressors: {', '.join(names)}."

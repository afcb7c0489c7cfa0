"""Counts a design's clusters and strata, and the degrees of freedom that they give."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from censjax.core.inference.sandwich import Clusters, Crossed, Grouping
from censjax.errors import DataError
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table


class Units(NamedTuple):
    """The units whose totals give a variance, with their degrees of freedom and a description."""

    grouping: Grouping | None
    df: int | None
    description: str
    notes: tuple[str, ...] = ()


def nested_units(table: Table, mask: RowMask, cluster: str | None, strata: str | None, whole: bool) -> Units:
    """Clusters within strata. Those with a row in the fit come first, and the `whole` design has the others too."""
    units = np.arange(table.rows) if cluster is None else table.codes(cluster)
    layers = np.zeros_like(units) if strata is None else table.codes(strata)
    others = ~mask.keep & (units >= 0) & (layers >= 0) & whole
    units, layers = (np.concatenate([mask.select(codes), codes[others]]) for codes in (units, layers))
    # An id names a cluster only within its stratum.
    ids = intersection(layers, units)
    stratum_of = np.empty(ids.max() + 1, dtype=np.intp)
    stratum_of[ids] = layers
    stratum_of, occupied = pd.factorize(stratum_of)[0], int(ids[: mask.count].max()) + 1
    sizes = np.bincount(stratum_of)
    filled = np.bincount(stratum_of[:occupied], minlength=len(sizes))
    if (df := _rank(filled, sizes)) < 1:
        where = "each stratum" if strata and occupied > 1 else "the sample"
        raise DataError(f"{cluster or strata!r} gives {where} one cluster, so no standard error can be estimated.")

    parts = [f"{len(stratum_of):,} clusters of {cluster}"] if cluster else []
    parts += [f"{len(sizes):,} strata of {strata}"] if strata else []
    used = f", of which {occupied:,} clusters have rows in the fit" * bool(cluster and occupied < len(stratum_of))
    lonely = int(((sizes == 1) & (filled > 0)).sum())
    notes = (f"Strata with one cluster ({lonely}) are centred at the grand mean.",) if lonely else ()
    return Units(Clusters(ids[: mask.count], stratum_of), df, f"{' in '.join(parts)}{used}; t with {df:,} df", notes)


def crossed_units(table: Table, mask: RowMask, names: Sequence[str]) -> Units:
    """Clusters in several ways, counted among the rows of the fit, as in fixest."""
    ways = [pd.factorize(mask.select(table.codes(name)))[0] for name in names]
    counts = [int(way.max()) + 1 for way in ways]
    if (fewest := min(counts)) < 2:
        name = names[counts.index(fewest)]
        raise DataError(f"{name!r} gives the sample one cluster, so no standard error can be estimated.")
    cells = reduce(intersection, ways)
    member = np.empty(cells.max() + 1, dtype=np.intp)
    member[cells] = np.arange(len(cells))
    sets = [chosen for size in range(len(ways)) for chosen in combinations([way[member] for way in ways], size + 1)]
    groups = np.array([*(reduce(intersection, chosen) for chosen in sets[:-1]), np.arange(len(member))])
    signs = np.array([1.0 if len(chosen) % 2 else -1.0 for chosen in sets])
    listed = " and ".join(f"{count:,} clusters of {name}" for name, count in zip(names, counts, strict=True))
    grouping = Crossed(cells, np.zeros_like(member), groups, signs, np.asarray(fewest))
    return Units(grouping, fewest - 1, f"{listed}; t with {fewest - 1:,} df")


def occupied_df(grouping: Clusters | Crossed, occupied: np.ndarray) -> int:
    """The degrees of freedom if only some of the units (G,) have rows in a fit."""
    if isinstance(grouping, Crossed):
        return min(int(np.count_nonzero(np.bincount(group, occupied))) for group in grouping.groups) - 1
    return _rank(np.bincount(grouping.strata, occupied), np.bincount(grouping.strata))


def _rank(filled: np.ndarray, sizes: np.ndarray) -> int:
    """That of the variance estimate, from each stratum's clusters. The empty ones share one total, and add little."""
    return int(min(np.minimum(filled, sizes - 1).sum(), filled.sum() - 1))


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs of two columns of codes, in the order in which they appear."""
    return pd.factorize(first.astype(np.int64) * (int(second.max()) + 1) + second)[0]

"""Monte Carlo runs over a grid of design parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from censjax.errors import OptionError
from censjax.report import text
from censjax.simulate.runs import MonteCarlo

Grid: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Each parameter's values, all of whose combinations are run, or a list of the combinations themselves."""

_HEADLINE = ["reps", "failed", "mean_bias", "sd", "coverage_95"]


def points_of(grid: Grid) -> list[dict[str, Any]]:
    if isinstance(grid, Mapping):
        axes = [list(v) if isinstance(v, Iterable) and not isinstance(v, str) else [v] for v in grid.values()]
        grid = [dict(zip(grid, values, strict=True)) for values in product(*axes)]
    if not isinstance(grid, Sequence) or not all(isinstance(point, Mapping) and point for point in grid) or not grid:
        raise OptionError('grid needs values for at least one parameter, as in {"n": [100, 400], "rho": [0.0, 0.5]}.')
    if any(point.keys() != grid[0].keys() for point in grid):
        raise OptionError("Every point of the grid must name the same parameters.")
    points = [{name: _plain(point[name]) for name in grid[0]} for point in grid]
    for name in grid[0]:
        # In [0, 0.5] the 0 is a float too, and needs no program of its own.
        if all(isinstance(p[name], Real) for p in points) and not all(isinstance(p[name], Integral) for p in points):
            points = [point | {name: float(point[name])} for point in points]
    labels = [tuple(labelled(point).values()) for point in points]
    if len(set(labels)) < len(labels):
        raise OptionError("Two points of the grid have the same values or names, so no table could tell them apart.")
    return points


def _plain(value: Any) -> Any:
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


def labelled(point: Mapping[str, Any]) -> dict[str, Any]:
    """A point as a table and a checkpoint hold it. A function goes by its name."""
    plain = bool | int | float | str | None
    return {name: v if isinstance(v, plain) else getattr(v, "__name__", str(v)) for name, v in point.items()}


@dataclass(frozen=True, repr=False, eq=False)
class MonteCarloGrid:
    """The results of a run on a grid. Its frames are those of `MonteCarlo`, with a column for each parameter."""

    points: tuple[Mapping[str, Any], ...]
    cells: tuple[MonteCarlo, ...]

    def at(self, **values: Any) -> MonteCarlo:
        """The replications at the one point that has these values."""
        wanted = labelled(values).items()
        found = [cell for point, cell in zip(self.points, self.cells, strict=True) if wanted <= point.items()]
        if len(found) != 1:
            raise OptionError(f"{len(found)} points of the grid have {values}. Its first is {dict(self.points[0])}.")
        return found[0]

    def table(self, term: str | None = None, baseline: str | None = None) -> pd.DataFrame:
        """One row for each point and estimator."""
        return self._tidy(lambda cell: cell.table(term, baseline).rename_axis("estimator").reset_index())

    def estimates(self, term: str | None = None) -> pd.DataFrame:
        return self._tidy(lambda cell: cell.estimates(term).reset_index())

    def errors(self, term: str | None = None) -> pd.DataFrame:
        return self._tidy(lambda cell: cell.errors(term).reset_index())

    def failures(self) -> pd.DataFrame:
        return self._tidy(MonteCarlo.failures)

    def summary(self, term: str | None = None) -> text.Summary:
        table, keys = self.table(term), [*self.points[0], "estimator"]
        index = [", ".join(map(str, row)) for row in table[keys].to_numpy(dtype=object)]
        shown = table[[name for name in _HEADLINE if name in table]].set_axis(index)
        shown = shown.astype({"reps": str, "failed": str})
        return text.assemble(f"Monte Carlo results by {', '.join(keys)}", [text.table(shown)])

    def __repr__(self) -> str:
        return self.summary()

    def _tidy(self, frame_of: Callable[[MonteCarlo], pd.DataFrame]) -> pd.DataFrame:
        frames = [frame_of(cell) for cell in self.cells]
        for name in self.points[0].keys() & set(frames[0]):
            raise OptionError(f"The parameter {name!r} has the name of a column of this table. Read it through at().")
        keys = pd.DataFrame(self.points).loc[np.repeat(np.arange(len(frames)), list(map(len, frames)))]
        return pd.concat([keys.reset_index(drop=True), pd.concat(frames, ignore_index=True)], axis=1)

"""The kept rows of a censored regression, on the scale of the formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.model import MOST_HIDDEN
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.formula.markers import Reading
from censjax.inputs.rows import Censored, Missing, RowAccount
from censjax.inputs.survey import Survey
from censjax.inputs.table import Column

KINDS = ("seen", "bracketed", "below a limit", "above a limit", "missing")


class Limit(NamedTuple):
    """A limit on the formula's scale. `value` and `side` are numbers or (n,), and side 0 means no limit."""

    value: Any
    side: Any


class RawRows(NamedTuple):
    """The `kept` rows' columns before any transform, and the marked variables over all the table's rows."""

    columns: Mapping[str, Column]
    readings: Mapping[int, Reading]
    kept: np.ndarray


@dataclass(frozen=True)
class Observations:
    """Some rows, as a specification encodes them.

    Attributes:
        names, variables: those of the K regressors that have a law, and then the outcome's.
        limits: each variable's, which are none for brackets. A limit that the data do not state is NaN.
        equations: each design, named as in `Model`.
        instruments: the columns of `theta` that the outcome's equation excludes.
        held: the columns that control for a regressor's limits, with that regressor's name. The user sees none.
        offset: (n,) what is added to the outcome's index, or None.
        timing: the further columns (..., n) that a family for the time to an event reads.
    """

    names: tuple[str, ...]
    variables: tuple[Recorded, ...]
    limits: tuple[tuple[Limit, ...], ...]
    equations: dict[str, NamedColumns]
    instruments: tuple[str, ...]
    survey: Survey
    rows: RowAccount
    notes: tuple[str, ...]
    held: dict[str, str]
    raw: RawRows
    offset: np.ndarray | None = None
    timing: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def y(self) -> Recorded:
        return self.variables[-1]

    @cached_property
    def complete(self) -> np.ndarray:
        return complete_rows(self.variables)

    def ends(self, j: int, rows: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Those of the range in which a variable is seen, for some rows. They are infinite where it is open."""
        xp = namespace(self.y)
        ends = {side: xp.full_like(self.y.value[rows], side * np.inf) for side in (-1, 1)}
        for limit in self.limits[j]:
            value, own = (part[rows] if np.ndim(part) else part for part in limit)
            ends = {side: xp.where(own == side, value, end) for side, end in ends.items()}
        return ends[-1], ends[1]

    def kinds(self, j: int) -> dict[str, np.ndarray]:
        """One variable's rows of each of the `KINDS`."""
        x = self.variables[j]
        return dict(
            zip(KINDS, (~x.hidden, (x.radius > 0) & ~x.missing, x.side < 0, x.side > 0, x.missing), strict=True)
        )


def complete_rows(variables: Sequence[Recorded]) -> np.ndarray:
    """(n,) True where every regressor is seen."""
    return ~reduce(or_, (x.hidden for x in variables[:-1]), np.zeros(len(variables[-1].value), dtype=bool))


def fates(variables: Sequence[Recorded], sides: Mapping[int, np.ndarray]) -> dict[str, int]:
    """Count the rows by what they hide. `sides` are those of the marked variables, in their own units."""
    marked, rows = [variables[j] for j in sides], len(variables[-1].value)
    missing = reduce(np.logical_or, (variable.missing for variable in marked), np.zeros(rows, dtype=bool))
    if len(marked) == 1:
        (side,) = sides.values()
        kinds = {"at the lower limit": side < 0, "at the upper limit": side > 0}
        kinds["to a bracket"] = marked[0].hidden & (side == 0) & ~missing
    else:
        hidden = sum((variable.hidden for variable in marked), np.zeros(rows, dtype=int))
        if (too_many := hidden - variables[-1].hidden > MOST_HIDDEN).any():
            raise DataError(
                f"{too_many.sum():,} rows hide more than {MOST_HIDDEN} regressors at once. The error of integrating "
                "over so many cannot be kept small beside the standard errors. Use impute, and pool its fits."
            )
        kinds = {
            f"at limits in {k} variable{'s' * (k > 1)}": (hidden == k) & ~missing for k in range(1, hidden.max() + 1)
        }
    counts: dict[str, Any] = {Censored(f"censored {kind}"): np.count_nonzero(chosen) for kind, chosen in kinds.items()}
    counts[Missing("a regressor is missing, modelled")] = np.count_nonzero(missing)
    return {"seen": rows - sum(counts.values())} | counts

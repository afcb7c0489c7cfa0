"""One row mask for a whole fit, with the reason for every row that it drops."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import SupportsInt

import numpy as np

from censjax.errors import DataError
from censjax.inputs.table import Column, is_missing, take


class Censored(str):
    """The words for the fate of rows that hide a value beyond a limit or in a bracket. The type says which fate."""


class Missing(str):
    """The words for the fate of rows that lack a value, whether they are then dropped or modelled."""


@dataclass(frozen=True)
class RowAccount:
    """What became of every row. The counts in `used` and `dropped` add up to `total`."""

    _used: tuple[tuple[str, int], ...]
    _dropped: tuple[tuple[str, int], ...]

    @property
    def used(self) -> Mapping[str, int]:
        """Rows in the fit by kind, such as seen or censored."""
        return MappingProxyType(dict(self._used))

    @property
    def dropped(self) -> Mapping[str, int]:
        """Rows left out, each counted under the first cause that it met."""
        return MappingProxyType(dict(self._dropped))

    @property
    def total(self) -> int:
        return sum(count for _, count in self._used + self._dropped)

    @property
    def censored_share(self) -> float:
        """Among the usable rows, which include the censored ones that complete cases leave out."""
        used, left_out = (
            sum(n for fate, n in part if isinstance(fate, Censored)) for part in (self._used, self._dropped)
        )
        return (used + left_out) / (sum(self.used.values()) + left_out)

    @property
    def missing_share(self) -> float:
        """Among all rows, whether they were then modelled or dropped."""
        return sum(count for fate, count in self._used + self._dropped if isinstance(fate, Missing)) / self.total


class NoRowsError(DataError):
    """Every row was dropped. For one part of a larger sample that is no fault, so the counts are kept."""

    def __init__(self, message: str, dropped: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.dropped = dict(dropped or {})


class RowMask:
    """Collects the rows to drop."""

    def __init__(self, rows: int) -> None:
        self.keep = np.ones(rows, dtype=bool)
        self._dropped: dict[str, int] = {}

    def drop(self, rows: np.ndarray, cause: str) -> None:
        """Drop the rows where a mask over all rows is True."""
        if not rows.any() or not (count := int(np.count_nonzero(rows & self.keep))):
            return
        self.keep = self.keep & ~rows
        self._dropped[cause] = self._dropped.get(cause, 0) + count
        if not self.keep.any():
            causes = "; ".join(f"{cause} ({count:,})" for cause, count in self._dropped.items())
            raise NoRowsError(f"No rows are left to fit. Dropped: {causes}.", self._dropped)

    def copy(self) -> "RowMask":
        other = RowMask(0)
        other.keep, other._dropped = self.keep, dict(self._dropped)
        return other

    def drop_among_kept(self, rows: np.ndarray, cause: str) -> None:
        """Drop the rows where a mask over the rows kept so far is True."""
        everywhere = np.zeros_like(self.keep)
        everywhere[self.keep] = rows
        self.drop(everywhere, cause)

    def drop_missing(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            self.drop(is_missing(column), Missing(f"{name} is missing"))

    @property
    def count(self) -> int:
        return len(self.keep) - sum(self._dropped.values())

    def select(self, column: Column) -> Column:
        return take(column, self.keep if self._dropped else slice(None))

    def select_all(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        return {name: self.select(column) for name, column in columns.items()}

    def account(self, used: Mapping[str, SupportsInt]) -> RowAccount:
        kinds = tuple((kind, int(count)) for kind, count in used.items() if count)
        return RowAccount(kinds, tuple(self._dropped.items()))

"""The study's design: its subpopulation, weights, clusters and strata."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from censjax.core.arrays import namespace
from censjax.core.inference.sandwich import Clusters, Crossed, Grouping, Replicates
from censjax.errors import DataError, OptionError, check_choice
from censjax.inputs.formula.design import require_finite
from censjax.inputs.limits import MOST_WAYS, check_repeats
from censjax.inputs.rows import Missing, NoRowsError, RowMask
from censjax.inputs.stray_codes import stray_codes
from censjax.inputs.subset import Subset
from censjax.inputs.table import MissingCodes, ReadColumns, Table
from censjax.inputs.units import Units, crossed_units, nested_units, occupied_df


class Source(NamedTuple):
    """The raw columns that a fit read, with the options that say which rows count, and each row's `Table.origin`."""

    columns: ReadColumns
    options: "SurveyOptions"
    origin: np.ndarray | slice


@dataclass(frozen=True)
class Survey:
    """The sampling design of the rows in a fit.

    Attributes:
        weights: (n,) with mean 1.
        df: the degrees of freedom of t quantiles, or None for normal ones.
        kept, labels: which of the data's rows are in the fit, and the labels of them all.
        description: how the standard errors are computed, in words.
        kind: "clustered", "stratified", both, "replicate" or none of them.
        notes: what a reader should know of the design, or of the values in these rows.
        absorbed: the name and the number of levels of each absorbed effect.
        lost_df: the coefficients that those effects count as, in the errors' factor for a small sample.
    """

    weights: np.ndarray
    weight_name: str | None
    clusters: Grouping | None
    cov_type: str
    df: int | None
    kept: np.ndarray
    labels: pd.Index
    description: str
    notes: tuple[str, ...] = ()
    kind: str = ""
    source: Source | None = None
    absorbed: tuple[tuple[str, int], ...] = ()
    lost_df: int = 0

    @property
    def is_sandwich(self) -> bool:
        return self.cov_type != "hessian"

    @property
    def allows_for_leverage(self) -> bool:
        """Whether a regression's errors do. Survey practice does not, and neither do those that follow fixest."""
        return self.cov_type == "robust" and not self._is_complex and not self._follows_fixest

    @property
    def replicates(self) -> Replicates | None:
        return self.clusters if isinstance(self.clusters, Replicates) else None

    @property
    def _is_complex(self) -> bool:
        return "stratified" in self.kind or self.kind == "replicate"

    @property
    def _follows_fixest(self) -> bool:
        return isinstance(self.clusters, Crossed) or bool(self.absorbed and not self.replicates)

    def placed(self, chosen: np.ndarray) -> np.ndarray:
        """A mask over the fit's rows, as one over all the data's."""
        everywhere = self.kept.copy()
        everywhere[self.kept] = chosen
        return everywhere

    def inflation(self, rows: int, coefficients: int = 1) -> float:
        """What Stata multiplies a regression's sandwich by, under "HC1". For a likelihood it counts one coefficient."""
        as_stata = self.cov_type == "HC1" and not self._is_complex
        if not as_stata and not (self._follows_fixest and self.cov_type != "HC0"):
            return 1.0
        return (rows - bool(self.clusters)) / namespace(rows).maximum(rows - coefficients - self.lost_df, 1)

    def among(self, places: Iterable[np.ndarray], total: Callable = lambda own: own) -> "Survey":
        """The design for a fit that uses only the rows at these places, whose censored ones may leave clusters empty.

        Args:
            total: adds up a sum over the hosts, if the places are only one host's.
        """
        if not isinstance(clusters := self.clusters, Clusters | Crossed):
            return self
        occupied = np.zeros(len(clusters.strata))
        for own in places:
            occupied[clusters.ids[own]] = 1.0
        if (df := occupied_df(clusters, total(occupied) > 0)) < 1:
            raise DataError("The rows that show every regressor lie in one cluster, so no error can be estimated.")
        words = f"{self.description.partition(', of which')[0].partition('; t with')[0]}; t with {df:,} df"
        return self if df == self.df else replace(self, df=df, description=f"{words} for the complete rows")

    def of_regression(self, rows: int, coefficients: int) -> "Survey":
        """The same design, with the quantiles and the words that suit a regression on so many rows."""
        if self.clusters:
            return replace(self, description=f"{self.description}; CR2") if self.allows_for_leverage else self
        if self.cov_type not in ("robust", "HC1"):
            return self
        df, name = max(rows - coefficients - self.lost_df, 1), "HC2" if self.allows_for_leverage else "HC1"
        return replace(self, df=df, description=f"robust ({name}); t with {df:,} df")


@dataclass(frozen=True)
class SurveyOptions:
    """The options that every fit shares, as `FitOptions` describes them."""

    weights: str | None = None
    cluster: str | Sequence[str] | None = None
    strata: str | None = None
    cov_type: str = "robust"
    subset: Subset | None = None
    freq_weights: str | None = None
    replicate_weights: str | Sequence[str] | None = None
    replicate_type: str | None = None
    fay: float | None = None
    replicate_scale: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_choice("cov_type", self.cov_type, ("robust", "HC0", "HC1", "hessian"))
        if self.cov_type == "hessian" and (self.weights is not None or self.id_columns):
            raise OptionError('cov_type="hessian" is not valid with weights, clusters or strata. Use "robust".')
        if len(self.ways) > 1 and self.strata is not None:
            raise OptionError("Clusters in several ways cannot be nested in strata. Give one cluster=, or no strata=.")
        if len(self.ways) > MOST_WAYS:
            raise OptionError(f"cluster names {len(self.ways)} columns, and the limit is {MOST_WAYS}.")
        if not self.is_replicated and any(part is not None for part in self._replication):
            raise OptionError("replicate_type=, fay= and replicate_scale= need replicate_weights=.")
        if self.is_replicated and (self.weights is None or self.id_columns):
            raise OptionError("Replicate weights need weights=. They hold the design, so give no cluster= or strata=.")

    @property
    def is_replicated(self) -> bool:
        return self.replicate_weights is not None

    @property
    def _replication(self) -> tuple[Any, ...]:
        return self.replicate_type, self.fay, self.replicate_scale

    @property
    def ways(self) -> tuple[str, ...]:
        """The columns of cluster ids."""
        if isinstance(self.cluster, str):
            return (self.cluster,)
        listed = () if self.cluster is None else self.cluster
        if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
            raise OptionError(f"Expected the name of a column or a list of names, but got {type(listed).__name__}.")
        return tuple(dict.fromkeys(listed))

    @property
    def id_columns(self) -> tuple[str, ...]:
        return self.ways + (() if self.strata is None else (self.strata,))

    def unclustered(self) -> "SurveyOptions":
        return SurveyOptions(self.weights, cov_type=self.cov_type, subset=self.subset, freq_weights=self.freq_weights)

    def table(self, data: Any, missing_codes: MissingCodes) -> Table:
        """The data, with each row as often as its frequency says."""
        table = Table(data, missing_codes)
        return table if self.freq_weights is None else table.repeated(self.counts(table))

    def counts(self, table: Table) -> np.ndarray:
        """(n,) each row's frequency."""
        assert self.freq_weights is not None
        # A row that has no count stays, so that it is counted among the dropped ones.
        counts = np.nan_to_num(table.numbers(self.freq_weights, measured=False), nan=1.0, neginf=-1.0)
        if (wrong := (counts < 0) | (counts % 1 != 0)).any():
            raise DataError(
                f"The counts in {self.freq_weights!r} must be whole numbers that are not negative, but one is "
                f"{counts[wrong][0]:g}. For sampling weights, pass weights=."
            )
        check_repeats(counts.max() if counts.max() > 1e18 else counts.sum(), self.freq_weights)
        if not counts.any():
            raise NoRowsError(f"No rows are left to fit, since {self.freq_weights!r} is zero in all of them.")
        return counts.astype(np.intp)

    def mask(self, table: Table) -> RowMask:
        """The rows of the subpopulation."""
        mask = RowMask(table.rows)
        if self.subset is not None:
            self.subset.drop_others(table, mask)
        return mask

    def drop_unusable(self, table: Table, mask: RowMask, effects: Sequence[Sequence[str]] = ()) -> None:
        """Drop the rows that have no weight, cluster or stratum, or no level of these effects."""
        for name in (name for name in (self.freq_weights, self.weights) if name is not None):
            weights = table.numbers(name, measured=False)
            mask.drop_missing({name: weights})
            mask.drop(weights == 0, f"{name} is zero")
        for name in chain(self.id_columns, *effects):
            mask.drop(table.codes(name) < 0, Missing(f"{name} is missing"))

    def raw_weights(self, table: Table, mask: RowMask) -> np.ndarray:
        if self.weights is None:
            return np.ones(mask.count)
        weights = require_finite(mask.select(table.numbers(self.weights, measured=False)), self.weights)
        if (weights < 0).any():
            raise DataError(f"The weights {self.weights!r} are negative in {(weights < 0).sum():,} rows.")
        return weights

    def read(self, table: Table, mask: RowMask, absorbing: bool = False) -> Survey:
        """The design of the rows that the mask keeps. Its clusters and strata are those of the whole table."""
        weights = self.raw_weights(table, mask)
        weights = weights if self.weights is None else weights / weights.mean()
        units = Units(None, None, "robust (sandwich)" if self.cov_type != "hessian" else "inverse Hessian")
        kinds = {"clustered": self.ways, "stratified": self.strata is not None, "replicate": self.is_replicated}
        if self.is_replicated:
            from censjax.inputs.replicates import ReplicateOptions

            units = ReplicateOptions(self.replicate_weights, *self._replication).units(table, mask, weights)
        elif len(self.ways) > 1:
            units = crossed_units(table, mask, self.ways)
        elif self.id_columns:
            # Stata's regress and fixest know only of the rows that they fit.
            whole = (self.cov_type != "HC1" and not absorbing) or self.strata is not None
            units = nested_units(table, mask, next(iter(self.ways), None), self.strata, whole)
        return Survey(
            weights,
            self.weights,
            units.grouping,
            self.cov_type,
            units.df,
            mask.keep,
            table.index,
            units.description,
            stray_codes(table, mask) + units.notes,
            ", ".join(kind for kind, given in kinds.items() if given),
            Source(table.read, self, table.origin),
        )

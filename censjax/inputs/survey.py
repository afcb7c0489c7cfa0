"""Sampling weights, clusters and strata."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from censjax.core.inference.sandwich import Clusters
from censjax.errors import DataError, OptionError, check_choice
from censjax.inputs.formula.design import require_finite
from censjax.inputs.rows import Missing, RowMask
from censjax.inputs.stray_codes import stray_codes
from censjax.inputs.table import Table


@dataclass(frozen=True)
class Survey:
    """The sampling design of the rows in a fit.

    Attributes:
        weights: (n,) with mean 1.
        df: the degrees of freedom of t quantiles, or None for normal ones.
        kept, labels: which of the data's rows are in the fit, and the labels of them all.
        description: how the standard errors are computed, in words.
        kind: "clustered", "stratified", both or neither.
        notes: what a reader should know of the design, or of the values in these rows.
    """

    weights: np.ndarray
    weight_name: str | None
    clusters: Clusters | None
    cov_type: str
    df: int | None
    kept: np.ndarray
    labels: pd.Index
    description: str
    notes: tuple[str, ...] = ()
    kind: str = ""

    @property
    def is_sandwich(self) -> bool:
        return self.cov_type != "hessian"

    @property
    def allows_for_leverage(self) -> bool:
        """Whether a regression's errors do. A design with strata follows survey practice, which does not."""
        return self.cov_type == "robust" and "stratified" not in self.kind

    def inflation(self, rows: int, coefficients: int = 1) -> float:
        """What Stata multiplies a regression's sandwich by, under "HC1". For a likelihood it counts one coefficient."""
        if self.cov_type != "HC1" or "stratified" in self.kind:
            return 1.0
        return (rows - bool(self.clusters)) / max(rows - coefficients, 1)

    def of_regression(self, rows: int, coefficients: int) -> "Survey":
        """The same design, with the quantiles and the words that suit a regression on so many rows."""
        if self.clusters:
            return replace(self, description=f"{self.description}; CR2") if self.allows_for_leverage else self
        if self.cov_type not in ("robust", "HC1"):
            return self
        df, name = max(rows - coefficients, 1), "HC2" if self.allows_for_leverage else "HC1"
        return replace(self, df=df, description=f"robust ({name}); t with {df:,} df")


@dataclass(frozen=True)
class SurveyOptions:
    """The options that every fit shares."""

    weights: str | None = None
    cluster: str | None = None
    strata: str | None = None
    cov_type: str = "robust"

    def __post_init__(self) -> None:
        check_choice("cov_type", self.cov_type, ("robust", "HC0", "HC1", "hessian"))
        if self.cov_type == "hessian" and any(o is not None for o in (self.weights, self.cluster, self.strata)):
            raise OptionError('cov_type="hessian" is not valid with weights, clusters or strata. Use "robust".')

    def drop_unusable(self, table: Table, mask: RowMask) -> None:
        """Drop the rows that have no weight, cluster or stratum."""
        if self.weights is not None:
            weights = table.numbers(self.weights, measured=False)
            mask.drop_missing({self.weights: weights})
            mask.drop(weights == 0, f"{self.weights} is zero")
        for name in (self.cluster, self.strata):
            if name is not None:
                mask.drop(_codes(table, name) < 0, Missing(f"{name} is missing"))

    def raw_weights(self, table: Table, mask: RowMask) -> np.ndarray:
        if self.weights is None:
            return np.ones(mask.count)
        weights = require_finite(mask.select(table.numbers(self.weights, measured=False)), self.weights)
        if (weights < 0).any():
            raise DataError(f"The weights {self.weights!r} are negative in {(weights < 0).sum():,} rows.")
        return weights

    def read(self, table: Table, mask: RowMask) -> Survey:
        """The design of the rows that the mask keeps."""
        weights = self.raw_weights(table, mask)
        weights = weights if self.weights is None else weights / weights.mean()
        notes = stray_codes(table, mask)
        if self.cluster is None and self.strata is None:
            description = "robust (sandwich)" if self.cov_type != "hessian" else "inverse Hessian"
            return Survey(weights, self.weights, None, self.cov_type, None, mask.keep, table.index, description, notes)

        units = np.arange(mask.count) if self.cluster is None else mask.select(_codes(table, self.cluster))
        strata = np.zeros_like(units) if self.strata is None else mask.select(_codes(table, self.strata))
        # An id names a cluster only within its stratum.
        span = int(units.max()) + 1
        ids, pairs = pd.factorize(strata.astype(np.int64) * span + units)
        stratum_of = pd.factorize(pairs // span)[0]
        sizes = np.bincount(stratum_of)
        df = len(pairs) - len(sizes)
        if df < 1:
            name = self.cluster or self.strata
            where = "each stratum" if self.strata else "the sample"
            raise DataError(f"{name!r} gives {where} one cluster, so no standard error can be estimated.")

        parts = [f"{len(pairs):,} clusters of {self.cluster}"] if self.cluster else []
        parts += [f"{len(sizes):,} strata of {self.strata}"] if self.strata else []
        lonely = int((sizes == 1).sum())
        notes += (f"Strata with one cluster ({lonely}) are centred at the grand mean.",) if lonely else ()
        kind = ", ".join(["clustered"] * bool(self.cluster) + ["stratified"] * bool(self.strata))
        description = f"{' in '.join(parts)}; t with {df:,} df"
        return Survey(
            weights,
            self.weights,
            Clusters(ids, stratum_of),
            self.cov_type,
            df,
            mask.keep,
            table.index,
            description,
            notes,
            kind,
        )


def _codes(table: Table, name: str) -> np.ndarray:
    """An integer for each distinct label, and -1 where it is missing."""
    return pd.factorize(table.ids(name))[0]

"""Named estimates with their covariance, and the tests and intervals that follow from those alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from censjax.core.inference.distributions import critical_value, two_sided
from censjax.inputs.records import Record
from censjax.report import text

Columns = dict[str, np.ndarray]
"""Those of `tidy`: estimate, std_error, statistic, p_value, conf_low and conf_high."""


@dataclass(frozen=True)
class Test:
    """A hypothesis test. `statistic` is on the χ² scale, with `df` degrees of freedom."""

    __test__ = False

    name: str
    hypothesis: str
    statistic: float
    df: int
    pvalue: float
    note: str = ""

    def __str__(self) -> str:
        p = text.p_in_words(self.pvalue, 4)
        line = f"{self.name} of {self.hypothesis}: statistic {self.statistic:.4g}, df {self.df}, {p}"
        return f"{line}. {self.note}" if self.note else line


@dataclass(frozen=True)
class Coefficients:
    """Named estimates (k,) with their covariance (k, k)."""

    names: tuple[str, ...]
    estimates: np.ndarray
    covariance: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.diagonal(self.covariance), 0.0))

    def record(self) -> Record:
        return {"names": list(self.names), "estimates": self.estimates.tolist(), "covariance": self.covariance.tolist()}

    @classmethod
    def restored(cls, record: Record) -> "Coefficients":
        names, count = tuple(map(str, record["names"])), len(record["names"])
        estimates, covariance = (np.array(record[part], dtype=float) for part in ("estimates", "covariance"))
        return cls(names, estimates.reshape(count), covariance.reshape(count, count))

    def columns(self, alpha: float, df: int | None) -> Columns:
        return wald_columns(self.estimates, self.errors, alpha, df)

    def tidy(self, alpha: float, df: int | None) -> pd.DataFrame:
        return by_term(self.names, self.columns(alpha, df))


def by_term(names: Sequence[str], columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))


def wald_columns(values: np.ndarray, errors: np.ndarray, alpha: float, df: int | None) -> Columns:
    with np.errstate(divide="ignore", invalid="ignore"):
        t = values / errors
    margin = critical_value(alpha, df) * errors
    columns = {"estimate": values, "std_error": errors, "statistic": t, "p_value": two_sided(t, df)}
    return columns | {"conf_low": values - margin, "conf_high": values + margin}


def variances_of(slopes: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(m,) those of the combinations (m, k). An unknown variance spoils only the combinations that it enters."""
    unknown = ~np.isfinite(np.diagonal(covariance))
    found = np.einsum("mk,mk->m", slopes @ np.where(unknown | unknown[:, None], 0.0, covariance), slopes)
    return np.where(slopes[:, unknown].any(axis=1), np.nan, np.maximum(found, 0.0))

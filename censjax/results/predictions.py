"""Turns the means of some rows, with their slopes, into labelled predictions and residuals."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from censjax.core.likelihood.families import Family, Probit
from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError
from censjax.inputs.formula.design import NamedColumns
from censjax.results.coefficients import Columns

INTERVAL_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
NO_NOISE = (
    'interval="observation" needs a continuous outcome whose error is fitted as normal, and this fit has none. Use '
    'interval=True for the mean, or for a linear model refit with dist="normal".'
)


class Wanted(NamedTuple):
    """What to compute beside the means: the `outcome`, the means' `slopes`, and the outcome's `noise` about them."""

    outcome: bool = False
    slopes: bool = False
    noise: bool = False


class Link(NamedTuple):
    """The scale on which a mean's interval is symmetric, so that it stays in the range that a mean can have."""

    of_mean: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, family: Family) -> "Link":
        if isinstance(family, Probit):
            return cls(special.ndtri, special.ndtr, lambda index: np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi))
        if isinstance(family, Binary):
            return cls(special.logit, special.expit, lambda index: special.expit(index) * special.expit(-index))
        return cls(np.log, np.exp, np.exp) if family.exponential_mean else IDENTITY


IDENTITY = Link(np.asarray, np.asarray, np.ones_like)


class Predicted(NamedTuple):
    """The m usable rows of some data.

    Attributes:
        kept, labels: which of the data's rows those are, and the labels of them all.
        means: (m,) NaN where there is none.
        slopes: (m, p) in some parameters, which have this `covariance`. Without one, they are the coefficients.
        noise: the variance of the outcome about each mean.
        law: the name of the law of hidden values that was used.
    """

    kept: np.ndarray
    labels: pd.Index
    means: np.ndarray
    y: Recorded | None = None
    slopes: np.ndarray | None = None
    covariance: np.ndarray | None = None
    noise: np.ndarray | float = 0.0
    link: Link = IDENTITY
    law: str | None = None

    def intervals(self, infer: Callable[[np.ndarray, np.ndarray], Columns]) -> Columns:
        """`infer` gives the columns of `tidy` for any values (m,) and slopes (m, p)."""
        assert self.slopes is not None
        with np.errstate(divide="ignore", invalid="ignore"):
            index = self.link.of_mean(self.means)
            slope = self.link.slope(index)
        # A chance that has rounded to 0 or 1 has no interval that a float can hold.
        usable = np.isfinite(index) & (slope > 0)
        found = infer(index[usable], self.slopes[usable] / slope[usable, None])
        columns = {name: self.means * (name != "std_error") for name in INTERVAL_COLUMNS}
        columns["std_error"][usable] = found["std_error"] * slope[usable]
        with np.errstate(over="ignore"):
            for end in ("conf_low", "conf_high"):
                columns[end][usable] = self.link.mean(found[end])
        return columns

    def residuals(self, columns: Columns) -> Columns:
        """A hidden outcome has no residual, but its limits still bound one."""
        assert self.y is not None
        value, side, radius, _ = self.y
        found = columns | {"estimate": np.where(self.y.hidden, np.nan, value - columns["estimate"])}
        if "conf_low" in columns:
            found["conf_low"] = np.where(side < 0, -np.inf, value - radius) - columns["conf_high"]
            found["conf_high"] = np.where(side > 0, np.inf, value + radius) - columns["conf_low"]
        return found

    def labelled(self, columns: Mapping[str, np.ndarray], name: str) -> pd.Series | pd.DataFrame:
        """One row for each of the data's. A lone column is a series with this name."""
        whole = np.full((len(self.kept), len(columns)), np.nan)
        whole[self.kept] = np.column_stack(list(columns.values()))
        frame = pd.DataFrame(whole, index=self.labels, columns=list(columns))
        found = frame if len(columns) > 1 else frame.iloc[:, 0].rename(name)
        found.attrs |= {"law": self.law} if self.law else {}
        return found


def as_matrix(columns: NamedColumns, names: tuple[str, ...]) -> np.ndarray:
    """(m, k) in the coefficients' order."""
    for name in (name for name in names if name not in columns):
        raise DataError(f"The formula gives these rows no column for the coefficient {name!r}.")
    return np.column_stack([columns[name] for name in names])


def with_noise(columns: Columns, noise: np.ndarray | float, critical: float) -> Columns:
    """From the interval of a mean to that of one new outcome, whose error is taken to be normal."""
    mean, margin = columns["estimate"], critical * np.sqrt(noise)
    low, high = (np.hypot(columns[end] - mean, margin) for end in ("conf_low", "conf_high"))
    errors = np.sqrt(columns["std_error"] ** 2 + noise)
    return {"estimate": mean, "std_error": errors, "conf_low": mean - low, "conf_high": mean + high}

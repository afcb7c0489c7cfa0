"""The result of a censored-regressor fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from censjax.results.result import Coefficients, Result


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MLEResult(Result):
    """A maximum-likelihood fit. `params` holds the outcome equation, and `equations` the rest.

    Attributes:
        regressor: the censored regressor's coefficient name.
        dist: the law that was used for it.
        mixed: whether the fit has independent censoring.
        boundary: True if the mixed model was asked for and found none, so that this is the bound-only fit.
    """

    regressor: str
    dist: str
    mixed: bool
    boundary: bool
    _equations: Mapping[str, Coefficients]

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """The `regressor` and `censoring` equations and the standard deviations (`scale`), as `tidy` lays them out."""
        return {name: part.tidy(0.05, self.df_inference) for name, part in self._equations.items()}

    def _facts(self) -> Mapping[str, str]:
        return {
            "Censored": f"{self.regressor}, {'at its limits and independently' if self.mixed else 'at its limits'}",
            "Law": self.dist,
            "Log-likelihood": f"{self.llf:,.3f}",
        }

    def _sections(self, alpha: float) -> list[str]:
        titles = {
            "regressor": f"Equation for {self.regressor}",
            "censoring": "Probit for escaping independent censoring",
            "scale": "Standard deviations",
        }
        return [self._table(part, alpha, titles[name]) for name, part in self._equations.items()]

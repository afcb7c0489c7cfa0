"""What maketables and statsmodels' `summary_col` ask of a fit. Neither package is imported."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import pandas as pd

MAKETABLES_COLUMNS = {
    "estimate": "b",
    "std_error": "se",
    "statistic": "t",
    "p_value": "p",
    "conf_low": "ci95l",
    "conf_high": "ci95u",
}


class Tabulated(ABC):
    """A fit that can be a column in other packages' tables."""

    outcome: str
    llf: float
    converged: bool

    @property
    @abstractmethod
    def nobs(self) -> int:
        """The rows in the fit."""

    @abstractmethod
    def tidy(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        """One row a coefficient."""

    @abstractmethod
    def table_facts(self) -> dict[str, str]:
        """The lines that a table shows beneath the coefficients."""

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        return self.tidy().rename(columns=MAKETABLES_COLUMNS)

    @property
    def __maketables_depvar__(self) -> str:
        return self.outcome

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return list(self._maketables_facts())

    def __maketables_stat__(self, key: str) -> str | float | None:
        return {"N": self.nobs, "ll": self.llf}.get(key, self._maketables_facts().get(key))

    def _maketables_facts(self) -> dict[str, str]:
        # Under maketables' own keys, these share their rows with other packages' fits.
        keys = {"Observations": "N", "Standard errors": "se_type"}
        return {keys.get(label, label): value for label, value in self.table_facts().items()}

    @property
    def model(self) -> SimpleNamespace:
        """The names of the outcome and the coefficients, where statsmodels looks for them."""
        return SimpleNamespace(endog_names=self.outcome, exog_names=list(self.tidy().index))

    @property
    def default_model_infos(self) -> dict[str, Callable[[object], str]]:
        # `summary_col` drops a line that some fit lacks, so a warning must be possible for all of them.
        facts = self.table_facts() | {"Converged": "yes" if self.converged else "NO"}
        return {label: _constant(value) for label, value in facts.items()}


def _constant(value: str) -> Callable[[object], str]:
    return lambda fit: value


def exponentiated(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The columns of `tidy` as ratios. The tests stay as they are, and the error is the delta method's."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = {name: np.exp(columns[name]) for name in ("estimate", "conf_low", "conf_high")}
        return columns | ratios | {"std_error": ratios["estimate"] * columns["std_error"]}

"""Reads another package's fit for a table, through the extractors of maketables."""

from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import OptionError
from censjax.report.cells import maketables
from censjax.report.protocols import MAKETABLES_COLUMNS, Tabulated, exponentiated


class ForeignFit(Tabulated):
    """A fit of statsmodels, linearmodels, PyFixest or any other package that maketables knows."""

    ratio_name = "ratio"

    def __init__(self, fit: Any, extractor: Any) -> None:
        self.fit, self._extractor = fit, extractor
        self.outcome, self.llf = str(extractor.depvar(fit)), extractor.stat(fit, "ll")
        self.converged = bool(
            (getattr(fit, "mle_retvals", None) or {}).get("converged", getattr(fit, "converged", True))
        )

    @classmethod
    def of(cls, fit: Any) -> "ForeignFit | None":
        """None if it is no fit."""
        if type(fit).__module__.partition(".")[0] in ("builtins", "censjax", "numpy", "pandas"):
            return None
        maketables(f"A table with another package's fit, such as this {type(fit).__name__},")
        try:
            extractor = import_module("maketables.extractors").get_extractor(fit)
        except TypeError:
            return None
        return cls(fit, extractor)

    @property
    def nobs(self) -> int:
        return int(self._extractor.stat(self.fit, "N") or 0)

    def tidy(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        if alpha != 0.05:
            raise OptionError("maketables reads only the 95% intervals of another package's fit. Leave alpha at 0.05.")
        found = self._extractor.coef_table(self.fit).reindex(columns=MAKETABLES_COLUMNS.values())
        columns = {name: found[key].to_numpy(dtype=np.float64) for name, key in MAKETABLES_COLUMNS.items()}
        return pd.DataFrame(exponentiated(columns) if exponentiate else columns, index=list(map(str, found.index)))

    def table_facts(self) -> dict[str, str]:
        model = getattr(self.fit, "model", self.fit)
        facts = {
            "Method": f"{type(model).__module__.partition('.')[0]} {type(model).__name__}",
            "Observations": self.nobs and f"{self.nobs:,}",
            "Standard errors": self._extractor.stat(self.fit, "se_type"),
            "Fixed effects": self._extractor.fixef_string(self.fit),
            "Converged": not self.converged and "NO",
        }
        return {label: str(value) for label, value in facts.items() if value}

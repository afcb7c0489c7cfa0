"""The completed copies of a table."""

from collections.abc import Iterable

import pandas as pd

from censjax.inputs.rows import RowAccount
from censjax.report import text


class Imputations(list[pd.DataFrame]):
    """A list of frames, one for each chain of the sampler.

    Attributes:
        convergence: for each variable and for the outcome's equation, the values `imputed`, the `scale` of their law
            and the chains' `r_hat`.
        sweeps: how many each chain made.
        rows: which were completed, and why any others were not.
    """

    def __init__(
        self, frames: Iterable[pd.DataFrame], convergence: pd.DataFrame, converged: bool, sweeps: int, rows: RowAccount
    ) -> None:
        super().__init__(frames)
        self.convergence, self.converged, self.sweeps, self.rows = convergence, converged, sweeps, rows

    def summary(self) -> text.Summary:
        facts = {
            "Copies": f"{len(self):,}",
            "Sweeps": f"{self.sweeps:,}",
            "Converged": "yes" if self.converged else "NO",
        }
        return text.assemble("Imputed data", [text.facts(facts), text.table(self.convergence), text.rows(self.rows)])

    def __repr__(self) -> str:
        return str(self.summary())

"""The result of a regression on the conditional means of hidden values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from censjax.core.arrays import add_at
from censjax.errors import check_choice
from censjax.report import text
from censjax.results.censored.bounds import manski_tamer_bounds, why_no_bounds
from censjax.results.censored.equations import side_equations
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.censored.flexible_means import FlexibleMeans
from censjax.results.censored.flexible_tables import flexible_effects, outcome_estimates
from censjax.results.censored.result import MLEResult, named
from censjax.results.refit import Recipe


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FlexibleResult(MLEResult):
    """A fit with `dist="flexible"`. It has no likelihood, so `llf` is NaN.

    Members that need a joint law of the outcome and the hidden values, such as `impute`, fit one when first asked.
    """

    _fit: FlexibleFit  # type: ignore[assignment]

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """An endogenous regressor's first stage and `endogeneity` are this fit's. The rest are those of a joint law."""
        dist = self._law("equations")
        parts = {name: (part, dist) for name, part in side_equations(self._fit_of(dist)).items()}
        parts |= {name: (part, self.dist) for name, part in self._equations.items()}
        return {
            name: named(part.coefficients.tidy(0.05, self.df_inference), law) for name, (part, law) in parts.items()
        }

    def marginal_effects(self, over: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        check_choice("over", over, (None, "all", "seen"))
        table = flexible_effects(self._fit, over or "all").tidy(alpha, self.df_inference)
        return named(table.assign(over=over or "all"), self.dist)

    def bounds(self) -> pd.DataFrame:
        """Manski and Tamer's `lower` and `upper` bounds on each coefficient. They hold no allowance for sampling."""
        return manski_tamer_bounds(self._sample)

    def _mean_model(self, hidden: bool) -> FlexibleMeans:
        return FlexibleMeans.of(self._fit)

    def _bounds_section(self) -> str:
        table = self.bounds().loc[self._terms]
        where = ", from the rows with no open end" * bool(self._sample.moments.kinds[:, 2:].any())
        return text.table(table, f"Manski and Tamer's bounds{where}, before sampling error")

    def _sections(self, alpha: float) -> list[str]:
        bounds = [] if why_no_bounds(self._sample) else [text.or_why_not("No bounds", self._bounds_section)]
        return [*bounds, *super()._sections(alpha)]

    def _for_bootstrap(self) -> tuple[Recipe | None, np.ndarray]:
        return self._recipe, self._row_influence()

    def _row_influence(self) -> np.ndarray:
        self._sample.reduction.require_whole("Each row's influence")
        found = outcome_estimates(self._fit)
        influence = np.zeros((len(found.values), len(self._survey.weights)))
        for effects, positions in self._fit.influence(found.gradient, found.direct):
            influence = add_at(influence, positions, effects)
        return influence

"""The result of a regression on the conditional means of hidden values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.arrays import add_at
from censjax.errors import check_choice
from censjax.inputs.censored.conditioning import Rows, each_part
from censjax.report import text
from censjax.results.censored.bounds import manski_tamer_bounds, why_no_bounds
from censjax.results.censored.equations import side_equations
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.censored.flexible_tables import flexible_effects, outcome_estimates
from censjax.results.censored.predictions import labelled, require_an_average, rows_of
from censjax.results.censored.result import MLEResult, named


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FlexibleResult(MLEResult):
    """A fit with `dist="flexible"`. It has no likelihood, so `llf` is NaN.

    Members that need a joint law of the outcome and the hidden values, such as `impute`, fit one when first asked.
    """

    _fit: FlexibleFit  # type: ignore[assignment]
    _linearised: bool = True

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

    def predict(self, data: Any = None) -> pd.Series:
        fit, scaling, (found, reduction) = self._fit, self._sample.scaling, rows_of(self._sample, data, outcome=False)
        require_an_average(fit.model, found)
        pick, means = fit.axes[1].copy(), np.zeros((1, len(found.y.value)))
        if fit.model.endogenous and fit.model.family.has_units:
            # As under a joint law, the regressor's own error says something of the outcome's.
            places, kappa = np.array(fit.model.endogenous), self._equations["endogeneity"].coefficients.estimates
            pick[2 + fit.model.regressors + places] = kappa * scaling.x_spread[places] / scaling.y_scale

        def of_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
            mean = pick @ fit.evaluate(rows, pick).means + scaling.y_fit @ rows.block.designs["gamma"]
            return rows.positions, scaling.y_scale * mean[None] * (rows.block.weights > 0)

        for positions, values in each_part(reduction, of_rows):
            means = add_at(means, positions, values)
        return named(labelled(found, means.T, [self.outcome]).iloc[:, 0], self.dist)

    def bounds(self) -> pd.DataFrame:
        """Manski and Tamer's `lower` and `upper` bounds on each coefficient. They hold no allowance for sampling."""
        return manski_tamer_bounds(self._sample)

    def _bounds_section(self) -> str:
        table = self.bounds().loc[self._terms]
        where = ", from the rows with no open end" * bool(self._sample.moments.kinds[:, 2:].any())
        return text.table(table, f"Manski and Tamer's bounds{where}, before sampling error")

    def _sections(self, alpha: float) -> list[str]:
        bounds = [] if why_no_bounds(self._sample) else [text.or_why_not("No bounds", self._bounds_section)]
        return [*bounds, *super()._sections(alpha)]

    def _row_influence(self) -> np.ndarray:
        self._sample.reduction.require_whole("Each row's influence")
        found = outcome_estimates(self._fit)
        influence = np.zeros((len(found.values), len(self._survey.weights)))
        for effects, positions in self._fit.influence(found.gradient, found.direct):
            influence = add_at(influence, positions, effects)
        return influence

"""The result of a smoothed-empirical-likelihood fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from censjax.core.sel.neighbours import neighbourhood_sizes
from censjax.errors import ConvergenceError, OptionError
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.moments.function_model import RowCallable
from censjax.inputs.moments.linear_model import LinearModel
from censjax.report import text
from censjax.results.moments import diagnostics as diagnostics
from censjax.results.moments.partial_effects import average_partial_effects
from censjax.results.moments.state import SELState
from censjax.results.result import Result, Test

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SELResult(Result):
    """A SEL fit. `llf` is the maximum of SEL, which is at most 0.

    Attributes:
        neighbourhoods: how they were formed, in words.
        anchors: how many stood in for the rows, or None if the sum was exact.
        missing_data: how missing values were modelled, in words, or None if none were.
    """

    neighbourhoods: str
    anchors: int | None
    missing_data: str | None
    _state: SELState

    @property
    def response_probability(self) -> np.ndarray:
        """π for each row of the fit."""
        return np.ones(self.nobs) if self._state.missing is None else np.array(self._state.missing.probability)

    def neighbourhood_sizes(self) -> np.ndarray:
        """Each neighbourhood's effective number of rows, 1 / Σ_j w_ij²."""
        with jax.enable_x64(True):
            near = self._state.problem.near
            return np.asarray(neighbourhood_sizes(near))[np.asarray(near.anchors.weights) > 0]

    def first_stage(self) -> pd.Series:
        """The robust F statistic of the excluded instruments for each endogenous regressor of a formula."""
        model = self._state.model
        strengths = diagnostics.first_stage_strength(model, self._state.data) if isinstance(model, LinearModel) else {}
        return pd.Series(strengths, dtype=float)

    def average_partial_effects(self, prediction: RowCallable | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The mean effect of each variable on the outcome, laid out as `tidy` is.

        It is a derivative, or for a 0/1 or categorical variable a difference from the base level. The
        errors allow for the sampling of the rows too.

        Args:
            prediction: for a moment function, a function of the parameters and a row. It is not needed if
                the (first) moment is the outcome minus its prediction.
        """
        with jax.enable_x64(True):
            return average_partial_effects(self._state, prediction, caller_scope()).tidy(alpha, self.df_inference)

    def specification_test(self) -> Test:
        """Test that the moment's mean is zero at every value of the conditioning variables."""
        with jax.enable_x64(True):
            return diagnostics.specification_test(self._state)

    def response_test(self) -> Test:
        """Test π(X), which `response="exogenous"` assumes, against π(Z, X)."""
        return diagnostics.response_test(self._state.data)

    def efficiency_bounds(self) -> pd.DataFrame:
        """Each coefficient's asymptotic variance in the `validation` and the `full` sample, and the `gain`."""
        with jax.enable_x64(True):
            return diagnostics.efficiency_bounds(self._state, self._coefficients.names)

    def plot_overlap(self, **options: Any) -> "Axes":
        """The chance of response, by whether a row is complete. The options are those of `censjax.plot.overlap`."""
        from censjax.report import plot

        return plot.overlap(self, **options)

    def _facts(self) -> Mapping[str, str]:
        sizes, solved = self.neighbourhood_sizes(), self._surface.best.derivatives.memory.solved
        outer = f"{self.anchors:,} anchors stand in for the rows" if self.anchors else "exact sum"
        inner = "all converged" if solved.all() else f"{(~solved).sum():,} did not converge"
        facts = {
            "Neighbourhoods": f"{self.neighbourhoods}; {outer}",
            "Their sizes": f"{sizes.min():,.0f} to {sizes.max():,.0f} effective rows, median {np.median(sizes):,.0f}",
            "SEL": f"{self.llf:.4f}; inner problems: {len(sizes):,}, {inner}",
        }
        if self.missing_data:
            chance = self.response_probability
            facts["Missing data"] = self.missing_data
            facts["Overlap"] = (
                f"chance of a complete row {chance.min():.3f} to {chance.max():.3f}, "
                f"largest weight {1 / chance[self._state.data.observed].min():.1f}"
            )
        return facts

    def _sections(self, alpha: float) -> list[str]:
        if not self.converged:
            return []
        lines = {
            name: f"{self._profile_in_words(name, alpha)}; first-stage F {strength:,.1f}{' (weak)' * (strength < 10)}"
            for name, strength in self.first_stage().items()
        }
        title = f"Endogenous regressors: {100 * (1 - alpha):g}% profile intervals and instrument strength"
        return [f"{title}\n{text.facts(lines)}" * bool(lines), self._specification()]

    def _specification(self) -> str:
        try:
            test = self.specification_test()
        except OptionError:
            return ""
        warning = (
            "The data reject the model's form. SEL relies on it at every value of the exogenous variables, so "
            "it can then be biased where two-stage least squares is not. Add the missing curves or "
            "interactions, and see compare()."
        )
        return f"{text.describe([test])}\n{text.notes([warning] * (test.pvalue < 0.05))}".strip()

    def _profile_in_words(self, name: str, alpha: float) -> str:
        try:
            pieces = self.conf_set(name, alpha)
        except ConvergenceError:
            return "not found, as a restricted fit did not converge"
        return " and ".join(f"[{text.number(low)}, {text.number(high)}]" for low, high in pieces)

"""The result of `sel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from censjax.core.sel.neighbours import neighbourhood_sizes
from censjax.errors import ConvergenceError, OptionError
from censjax.inputs.moments.function_model import FunctionModel, RowCallable
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.regressors import LinearRegressors
from censjax.report import text
from censjax.results.moments import diagnostics as diagnostics
from censjax.results.moments.function_values import function_values
from censjax.results.moments.partial_effects import average_partial_effects
from censjax.results.moments.ratios import Ratios
from censjax.results.moments.state import SELState
from censjax.results.predictions import Predicted, Wanted
from censjax.results.refit import Recipe
from censjax.results.result import Result, Test
from censjax.results.surface import Pieces, Surface
from censjax.runtime.forks import computing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SELResult(Result):
    """A fit of moment restrictions. `llf` is the maximum of SEL: at most 0, and 0 unless the moments are conditional.

    Attributes:
        moments: those that were used: "efficient", "linear" or "conditional".
        moments_reason: why, in words.
        neighbourhoods: how they were formed, in words.
        anchors: how many stood in for the rows, or None if the sum was exact.
        missing_data: how missing values were modelled, in words, or None if none were.
    """

    moments: str
    moments_reason: str
    neighbourhoods: str
    anchors: int | None
    missing_data: str | None
    _state: SELState

    @property
    def response_probability(self) -> np.ndarray:
        """π for each row of the fit."""
        return np.ones(self.nobs) if self._state.missing is None else np.array(self._state.missing.probability)

    @property
    def weak_instruments(self) -> bool:
        """Whether Wald tests are unsafe, so that `tidy` gives tests and intervals that allow for weak instruments."""
        return self._when_weak is not None

    def conf_set(self, term: str, alpha: float = 0.05, calibrate: bool = True) -> Pieces:
        """The values that `lr_test` does not reject, as (low, high) pieces. It may be unbounded."""
        if calibrate and (fit := self._state.closed_form):
            return fit.ratios.confidence_set(self._place(term), fit.ratios.critical(alpha))
        return super().conf_set(term, alpha, calibrate)

    def neighbourhood_sizes(self) -> np.ndarray:
        """Each neighbourhood's effective number of rows, 1 / Σ_j w_ij²."""
        if self._state.closed_form:
            return np.array([self._survey.weights.sum() ** 2 / (self._survey.weights**2).sum()])
        with computing():
            near = self._state.conditional()[0].near
            return np.asarray(neighbourhood_sizes(near))[np.asarray(near.anchors.weights) > 0]

    def first_stage(self) -> pd.Series:
        """The robust F statistic of the excluded instruments for each endogenous regressor of a formula."""
        return pd.Series(self._state.checks.first_stage if self._state.checks else {}, dtype=float)

    def average_partial_effects(self, prediction: RowCallable | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The mean effect of each variable on the outcome, laid out as `tidy` is.

        It is a derivative, or for a 0/1 or categorical variable a difference from the base level. The
        errors allow for the sampling of the rows too.

        Args:
            prediction: for a moment function, a function of the parameters and a row. It is not needed if
                the (first) moment is the outcome minus its prediction.
        """
        with computing():
            effects, slopes = average_partial_effects(self._state, self._coefficients.covariance, prediction)
        wald = effects.tidy(alpha, self.df_inference)
        if self._when_weak is None:
            return wald
        own = effects.covariance - slopes @ self._coefficients.covariance @ slopes.T
        ratios, count = self._when_weak.combined(effects.names, slopes, own), len(effects.names)
        return wald.assign(**ratios.columns(np.zeros(count), np.eye(count), alpha))

    def predict(
        self, data: Any = None, interval: bool | str = False, alpha: float = 0.05, prediction: RowCallable | None = None
    ) -> pd.Series | pd.DataFrame:
        """As for any fit. It is the formula's right side, so a row whose outcome is missing gets one too.

        A fit of a moment function needs `prediction`, a function of the parameters and a row.
        """
        if prediction is None:
            return super().predict(data, interval, alpha)
        if not isinstance(self._state.model, FunctionModel):
            raise OptionError("A formula implies its prediction, so predict takes none.")
        found = function_values(self._state, data, self._wanted(interval, outcome=False), prediction)
        return found.labelled(self._with_intervals(found, interval, alpha), "prediction")

    def specification_test(self) -> Test:
        """Test that the moment's mean is zero at every value of the conditioning variables."""
        with computing():
            return diagnostics.specification_test(self._state)

    def response_test(self) -> Test:
        """Test π(X), which `response="exogenous"` assumes, against π(Z, X)."""
        return diagnostics.response_test(self._state.data)

    def efficiency_bounds(self) -> pd.DataFrame:
        """Each coefficient's asymptotic variance in the `validation` and the `full` sample, and the `gain`."""
        with computing():
            return diagnostics.efficiency_bounds(self._state, self._coefficients.names)

    def plot_overlap(self, **options: Any) -> "Axes":
        """The chance of response, by whether a row is complete. The options are those of `censjax.plot.overlap`."""
        from censjax.report import plot

        return plot.overlap(self, **options)

    def table_facts(self) -> dict[str, str]:
        """As for any fit, with the moments and, if the instruments are weak, the endogenous regressors' intervals."""
        facts = super().table_facts() | {"Moments": self.moments}
        if self._when_weak is None:
            return facts
        sets = (self._weak_set(self._when_weak, name, 0.05) for name in self.first_stage().index)
        return facts | {"Weak-instrument set (0.95)": "; ".join(map(_in_words, sets))}

    @property
    def _when_weak(self) -> Ratios | None:
        return self._state.checks.when_weak if self._state.checks else None

    @property
    def _inference(self) -> Ratios | None:
        return self._when_weak

    @cached_property
    def _regressors(self) -> LinearRegressors | None:
        model = self._state.model
        if not isinstance(model, LinearModel):
            return None
        return LinearRegressors(model.text, model.encoder, model.missing_codes, (model.variables, self._survey))

    def _predicted(self, data: Any, wanted: Wanted) -> Predicted:
        if self._regressors:
            return super()._predicted(data, wanted)
        if not wanted.outcome:
            raise OptionError("A moment function implies no prediction. Pass prediction=, a function like it.")
        return function_values(self._state, data, wanted, None)

    def _weak_set(self, ratios: Ratios, name: str, alpha: float) -> Pieces:
        return ratios.confidence_set(self._place(name), ratios.critical(alpha))

    def _for_bootstrap(self) -> tuple[Surface | Recipe | None, np.ndarray]:
        if fit := self._state.closed_form:
            return self._recipe and replace(self._recipe, keeps_tuning=True), fit.plain_influence()  # type: ignore[type-var]
        return (self._recipe, self._row_influence()) if self._recipe and self.missing_data else super()._for_bootstrap()

    def _row_influence(self) -> np.ndarray:
        return self._state.influence

    def _judge(self, ratio: float, slopes: np.ndarray, calibrate: bool) -> tuple[float, float]:
        if not calibrate or not (fit := self._state.closed_form):
            return super()._judge(ratio, slopes, calibrate)
        return fit.ratios.judged(ratio, len(slopes))

    def _method(self) -> str:
        name = "SEL" if self.moments == "conditional" else "method of moments"
        treatment = self.missing_data or "complete cases" * bool(self.rows.missing_share)
        return f"{name}, {treatment.partition(';')[0]}" if treatment else name

    def _facts(self) -> Mapping[str, str]:
        facts = {"Moments": f"{self.moments}, {self.moments_reason}"}
        if self.moments == "conditional":
            sizes, solved = self.neighbourhood_sizes(), self._surface.best.derivatives.memory.solved
            outer = f"{self.anchors:,} anchors stand in for the rows" if self.anchors else "exact sum"
            inner = "all converged" if solved.all() else f"{(~solved).sum():,} did not converge"
            span = f"{sizes.min():,.0f} to {sizes.max():,.0f}"
            facts |= {
                "Neighbourhoods": f"{self.neighbourhoods}; {outer}",
                "Their sizes": f"{span} effective rows, median {np.median(sizes):,.0f}",
                "SEL": f"{self.llf:.4f}; inner problems: {len(sizes):,}, {inner}",
            }
        if self.weak_instruments:
            facts["Tests"] = (
                "z or t, p and the intervals come from the linear moments and allow for weak instruments, which the "
                "standard errors cannot. For the controls they are cautious"
            )
        if self.missing_data and self._state.response:
            least, most, weight = self._state.response.overlap
            facts["Missing data"] = self.missing_data
            facts["Overlap"] = f"chance of a complete row {least:.3f} to {most:.3f}, largest weight {weight:.1f}"
        return facts

    def _sections(self, alpha: float) -> list[str]:
        if not self.converged:
            return []
        fit = self._state.closed_form
        test = fit.overidentification_test() if fit else None
        return [self._endogenous(alpha), text.describe([test] if test else []) if fit else self._specification()]

    def _endogenous(self, alpha: float) -> str:
        checks = self._state.checks
        if not checks or not checks.first_stage:
            return ""
        names, own = list(checks.first_stage), self._coefficients
        numbers = {"estimate": own.estimates, "std. err.": own.errors}
        if checks.two_stage:
            two_stage = checks.two_stage.ratios.coefficients
            numbers |= {"2SLS": two_stage.estimates, "its err.": two_stage.errors}
        cells = {head: [text.number(values[self._place(name)]) for name in names] for head, values in numbers.items()}
        cells["first-stage F"] = [f"{f:,.1f}" if f < 1e12 else "exact" for f in checks.first_stage.values()]
        rows = " on the complete rows" * bool(self.missing_data)
        level = f"{100 * (1 - alpha):g}% {'weak-instrument' if self.weak_instruments else 'profile'} set"
        sets = {f"{level}, {name}": self._set_in_words(name, alpha) for name in names}
        table = text.grid(names, cells.items(), f"Endogenous regressors, beside two-stage least squares{rows}")
        return f"{table}\n{text.facts(sets)}"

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

    def _set_in_words(self, name: str, alpha: float) -> str:
        try:
            weak = self._when_weak
            return _in_words(self._weak_set(weak, name, alpha) if weak else self.conf_set(name, alpha))
        except ConvergenceError:
            return "not found, as a restricted fit did not converge"


def _in_words(pieces: Pieces) -> str:
    return " and ".join(f"[{text.number(low)}, {text.number(high)}]" for low, high in pieces)

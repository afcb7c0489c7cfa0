"""The result of a joint model: several censored regressors, brackets, instruments or another kind of outcome."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import pandas as pd

from censjax.errors import OptionError, check_choice
from censjax.report import text
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.result import Coefficients, Result, Test

_TITLES = {
    "endogeneity": "Slope of the outcome's error on the regressor's",
    "scale": "Standard deviations and correlations",
    "components": "Mixture components",
}


class Evidence(Protocol):
    """The tests of a fit's law. They need further fits, so each is computed when it is first read."""

    @property
    def contrast(self) -> Contrast: ...

    @property
    def mixture_contrast(self) -> Contrast: ...

    @property
    def checks(self) -> tuple[Test, ...]: ...

    @property
    def unanchored(self) -> str | None: ...


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class JointResult(Result):
    """A maximum-likelihood fit. `params` holds the outcome equation, and `equations` the rest.

    Attributes:
        regressors: the censored regressors, on the scale on which their law is modelled.
        dist: that law: "normal", "mixture" or "free", or "none" if no regressor is censored.
        reason: why that law was used.
        automatic: whether the law was chosen from the data.
        components: the number of normals in the law, which is 0 if there is no law.
        integration: how the hidden values were integrated out.
    """

    family: str
    regressors: tuple[str, ...]
    dist: str
    reason: str
    automatic: bool
    components: int
    integration: str
    _equations: Mapping[str, Coefficients]
    _evidence: Evidence
    _integration_error: np.ndarray
    _interest: tuple[str, ...]
    _censoring: pd.DataFrame
    _all_seen: bool
    _effects: Callable[[str], Coefficients]

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """The other equations, as `tidy` lays them out.

        A fit has those of `regressor` (or `regressor[name]` for each of several), `endogeneity`, `scale` and
        `components` that its model has.
        """
        return {name: part.tidy(0.05, self.df_inference) for name, part in self._equations.items()}

    @property
    def integration_error(self) -> pd.Series:
        """By how much another seed or other nodes move each estimate. It is 0 where the integrals are exact."""
        return self._series(self._integration_error)

    def hausman_test(self, terms: Sequence[str] | str | None = None) -> Test:
        """Test the normal or mixture estimates against complete cases, for the censored terms or for `terms`."""
        return self._contrast("A Hausman test").test(self._interest if terms is None else terms)

    def normality_tests(self) -> tuple[Test, ...]:
        """Score tests of the normal model's assumptions, as `dist="auto"` runs them."""
        self._require_regressors("A test of the regressors' law")
        return self._evidence.checks

    def exogeneity_test(self) -> Test:
        """Test that the regressors with instruments are uncorrelated with the outcome's error."""
        if "endogeneity" not in self._equations:
            raise OptionError("A test of exogeneity needs instruments, as in 'y ~ w + [cens(x, upper=1) ~ z]'.")
        kappa = self._equations["endogeneity"]
        spread = kappa.covariance
        return zero_mean_test("Wald test", "exogeneity", kappa.estimates, spread, spread, self.df_inference)

    def marginal_effects(self, over: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The average derivative of the outcome's mean in each regressor, as `tidy` lays it out.

        Args:
            over: "all" averages over every row, by the regressors' fitted law, and "seen" over the rows that show
                every regressor. The default is "all" unless the law is free. The column `over` says which it was.
        """
        check_choice("over", over, (None, "all", "seen"))
        lawless = self.dist == "free" and not self._all_seen
        if over == "all" and lawless:
            raise OptionError(
                f'over="all" needs a law for the hidden values, but this fit leaves it free, because {self.reason}. '
                'Use over="seen", or refit with dist="mixture" or dist="normal".'
            )
        over = over or ("seen" if lawless else "all")
        return self._effects(over).tidy(alpha, self.df_inference).assign(over=over)

    def predict(self, data: Any = None) -> NoReturn:
        _one_regressor_only("predict")

    def impute(self, count: int = 20, seed: int = 0) -> NoReturn:
        _one_regressor_only("impute")

    def _require_regressors(self, purpose: str) -> None:
        if not self.regressors:
            raise OptionError(f"{purpose} needs a censored regressor, and the formula has none.")

    def _contrast(self, purpose: str) -> Contrast:
        self._require_regressors(purpose)
        return self._evidence.mixture_contrast if self.dist == "mixture" else self._evidence.contrast

    def _facts(self) -> Mapping[str, str]:
        laws = {"free": "free (complete cases)", "mixture": f"mixture of normals ({self.components})"}
        facts = {}
        if self.regressors:
            facts["Censored"] = ", ".join(self.regressors)
            facts["Law"] = laws.get(self.dist, self.dist) + (f", because {self.reason}" if self.automatic else "")
        if self.integration != "exact" and self.converged:
            worst = np.max(self._integration_error / self._coefficients.errors)
            facts["Integration"] = f"{self.integration}; its error is at most {worst:.1g} standard errors"
        return facts | {"Log-likelihood": f"{self.llf:,.3f}"}

    def _sections(self, alpha: float) -> list[str]:
        sections = []
        if self.converged and "endogeneity" in self._equations:
            sections.append(text.or_why_not("No test of exogeneity", lambda: text.describe([self.exogeneity_test()])))
        if self.converged and not self._all_seen and (self.automatic or self.dist != "free"):
            if not self._evidence.unanchored:
                sections.append(text.or_why_not("No comparison with complete cases", self._both_estimates))
            if self.automatic:
                sections.append(text.or_why_not("No score tests", lambda: text.describe(self.normality_tests())))
        titles = [f"Equation for {name}" for name in self.regressors]
        for place, (name, part) in enumerate(self._equations.items()):
            sections.append(self._table(part, alpha, _TITLES.get(name) or titles[place]))
        return sections + ([text.table(self._censoring, "Rows by what they show")] if self._censoring.size else [])

    def _both_estimates(self) -> str:
        contrast, columns = self._contrast("A Hausman test"), dict[tuple[str, str], np.ndarray]()
        for name, side in {contrast.name: contrast.estimate, "complete cases": contrast.complete}.items():
            columns |= {(name, "estimate"): side.estimates, (name, "std. err."): side.errors}
        table = pd.DataFrame(columns, index=list(contrast.complete.names)).loc[list(self._interest)]
        return f"{text.table(table, 'Under each assumption')}\n{text.describe([self.hausman_test()])}"


def _one_regressor_only(method: str) -> NoReturn:
    raise OptionError(f"{method} is supported only for a linear regression with one exogenous cens() regressor.")

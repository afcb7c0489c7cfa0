"""The result of a censored-regressor fit by maximum likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd

from censjax.errors import OptionError
from censjax.report import text
from censjax.results.contrast import Contrast
from censjax.results.fitted_law import FittedLaw
from censjax.results.information import semiparametric_information
from censjax.results.result import Coefficients, Result, Test

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Evidence(Protocol):
    """The tests of a fit's law. They need further fits, so each is computed when it is first read."""

    @property
    def contrast(self) -> Contrast: ...

    @property
    def checks(self) -> tuple[Test, ...]: ...

    @property
    def independent_censoring(self) -> Test: ...


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MLEResult(Result):
    """A maximum-likelihood fit. `params` holds the outcome equation, and `equations` the rest.

    Methods that take `data` use the fitted rows without it. They give values on the formula's scale,
    with one row for each of the data's, and NaN where a row was dropped.

    Attributes:
        regressor: the censored regressor's coefficient name.
        dist: the law that was used for it: "normal", "mixture" or "free".
        reason: why that law was used.
        automatic: whether the law was chosen from the data.
        components: the number of normals in the law, which is 0 for the free law.
        mixed: whether the fit has independent censoring.
        boundary: True if the mixed model was asked for and found none, so that this is the bound-only fit.
    """

    regressor: str
    dist: str
    reason: str
    automatic: bool
    components: int
    mixed: bool
    boundary: bool
    _equations: Mapping[str, Coefficients]
    _evidence: Evidence
    _law: FittedLaw

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """The other equations, as `tidy` lays them out.

        A fit has those of `regressor`, `censoring`, `scale`, `error_log_sd`, `regressor_log_sd` and
        `components` that its model has.
        """
        return {name: part.tidy(0.05, self.df_inference) for name, part in self._equations.items()}

    def hausman_test(self, terms: Sequence[str] | str | None = None) -> Test:
        """Test the normal or mixture estimate against complete cases, for the censored regressor or for `terms`."""
        return self._evidence.contrast.test(self.regressor if terms is None else terms)

    def normality_tests(self) -> tuple[Test, ...]:
        """Score tests of the normal model's assumptions, as `dist="auto"` runs them."""
        return self._evidence.checks

    def independent_censoring_test(self) -> Test:
        """Test that rows are censored only at the limits, against a constant chance of independent censoring."""
        self._modelled("The test for independent censoring")
        return self._evidence.independent_censoring

    def predict(self, data: Any = None) -> pd.Series:
        """The mean of the outcome given the regressors as they are recorded.

        A censored row gets the mean of its hidden x. The free law has no such mean, and gives that row NaN.
        """
        return self._law.predict(data)

    def censoring_functions(self, data: Any = None) -> pd.DataFrame:
        """The paper's functions (37) to (44) of the uncensored regressors.

        The columns are the chances of lying beyond a limit (`P`), of independent censoring (`R`) and of either
        (`p`), the means of x when it is seen (`g0`) and hidden (`g1`), and the share `Psi` = (p - R) / p.
        """
        return self._modelled("censoring_functions").censoring_functions(data)

    def expected_regressor(self, data: Any = None, given_outcome: bool = True) -> pd.Series:
        """x where it is seen, and its mean given the rest of the row where it is hidden."""
        return self._modelled("expected_regressor").expected_regressor(data, given_outcome)

    def impute(self, count: int = 20, seed: int = 0) -> pd.DataFrame:
        """Completed copies of the regressor, one a column, to be analysed with Rubin's rules.

        Each copy draws the parameters from their sampling law, and then the hidden values given the outcome.
        """
        return self._modelled("impute").impute(count, seed)

    def semiparametric_information(self, max_degree: int = 5) -> pd.DataFrame:
        """The information in the censored rows as g1 is freed (section 2.5), relative to that with g1 known."""
        return semiparametric_information(self._modelled("semiparametric_information"), max_degree)

    def plot_expansion_bias(self, **options: Any) -> "Axes":
        """The naive line against that of complete cases. The options are those of `censjax.plot.expansion_bias`."""
        from censjax.report import plot

        return plot.expansion_bias(self, **options)

    def plot_law(self, **options: Any) -> "Axes":
        """The fitted law against the seen regressor. The options are those of `censjax.plot.fitted_law`."""
        from censjax.report import plot

        return plot.fitted_law(self, **options)

    def _modelled(self, purpose: str) -> FittedLaw:
        if self.dist == "free":
            raise OptionError(
                f"{purpose} needs a law for the hidden values, but this fit leaves it free, because {self.reason}. "
                'Refit with dist="mixture" or dist="normal".'
            )
        return self._law

    def _facts(self) -> Mapping[str, str]:
        laws = {"free": "free (complete cases)", "mixture": f"mixture of normals ({self.components})"}
        how = ", at its limits and independently" if self.mixed else ", at its limits"
        return {
            "Censored": self.regressor + ("; only the seen rows inform the estimates" if self.dist == "free" else how),
            "Law": laws.get(self.dist, self.dist) + (f", because {self.reason}" if self.automatic else ""),
            "Log-likelihood": f"{self.llf:,.3f}",
        }

    def _sections(self, alpha: float) -> list[str]:
        titles = {
            "regressor": f"Equation for {self.regressor}",
            "censoring": "Probit for escaping independent censoring",
            "scale": "Standard deviations",
            "error_log_sd": "Log standard deviation of the error",
            "regressor_log_sd": f"Log standard deviation of {self.regressor}",
            "components": "Mixture components, in units of the first one's standard deviation, sigma_v",
        }
        sections = []
        if self.converged and self._law.sample.data.side.any() and (self.automatic or self.dist != "free"):
            sections.append(text.or_why_not("No comparison with complete cases", self._both_estimates))
            if self.automatic:
                sections.append(text.or_why_not("No score tests", lambda: text.describe(self.normality_tests())))
            if self.mixed:
                sections.append(
                    text.or_why_not("No boundary test", lambda: text.describe([self.independent_censoring_test()]))
                )
        return sections + [self._table(part, alpha, titles[name]) for name, part in self._equations.items()]

    def _both_estimates(self) -> str:
        contrast, place = self._evidence.contrast, self._place(self.regressor)
        sides = {contrast.name: contrast.estimate, "complete cases": contrast.complete}
        rows = {name: {"estimate": c.estimates[place], "std. err.": c.errors[place]} for name, c in sides.items()}
        table = text.table(pd.DataFrame(rows).T, f"Coefficient of {self.regressor} under each assumption")
        return f"{table}\n{text.describe([self.hausman_test()])}"

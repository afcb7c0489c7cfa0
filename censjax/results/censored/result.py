"""The result of a censored regression by maximum likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from censjax.errors import OptionError, check_choice
from censjax.report import text
from censjax.report.drawings import FittedDensity, TwoLines
from censjax.results.censored import drawings
from censjax.results.censored.effects import marginal_effects
from censjax.results.censored.equations import Equation
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.information import semiparametric_information
from censjax.results.censored.predictions import FittedRows, with_outcome_of
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.result import Result, Test

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Labelled = TypeVar("Labelled", pd.Series, pd.DataFrame)


class Evidence(Protocol):
    """The other fits of a sample and the tests of its law, each computed when it is first asked for."""

    @property
    def unanchored(self) -> str | None: ...

    @property
    def checks(self) -> tuple[Test, ...]: ...

    @property
    def best_law(self) -> tuple[str, str]: ...

    def converged(self, dist: str) -> LikelihoodFit: ...

    def contrast(self, dist: str) -> Contrast: ...

    def independent_censoring(self, dist: str, variable: int) -> Test: ...


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MLEResult(Result):
    """A maximum-likelihood fit. `params` holds the outcome equation, and `equations` the rest.

    Methods that take `data` use the fitted rows without it. They give values on the formula's scale, with one row for
    each of the data's, and NaN where a row was dropped. If they need a law and the default left it free, they fit one
    when first asked. Their `attrs["law"]` names the law that they used.

    Attributes:
        regressors: the censored or endogenous regressors, on the scale on which their law is modelled.
        dist: the law of the hidden values: "normal", "mixture", "free", or "none" if the formula has no marker.
        reason: why that law was used.
        automatic: whether the law was the default's choice.
        components: the number of normals in the law, or 0. If regressors and outcome both have one, it is the former's.
        mixed: whether the fit has independent censoring.
        boundary: True if a mixed variable was found to have none, so that it is fitted as censored at its limits only.
        integration: how the hidden values were integrated out.
    """

    family: str
    regressors: tuple[str, ...]
    dist: str
    reason: str
    automatic: bool
    components: int
    mixed: bool
    boundary: bool
    integration: str
    _equations: Mapping[str, Equation]
    _integration_error: np.ndarray
    _censoring: pd.DataFrame
    _fit: LikelihoodFit
    _evidence: Evidence

    @property
    def regressor(self) -> str | None:
        """The first of `regressors`."""
        return next(iter(self.regressors), None)

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """The other equations, as `tidy` lays them out.

        A fit has those of `regressor`, `censoring`, `error_log_sd`, `regressor_log_sd`, `endogeneity`, `scale`,
        `components` and `error_components` that its model has. With several variables they are as in `regressor[name]`.
        """
        return {name: part.coefficients.tidy(0.05, self.df_inference) for name, part in self._equations.items()}

    @property
    def integration_error(self) -> pd.Series:
        """By how much another seed or other nodes move each estimate. It is 0 where the integrals are exact."""
        return self._series(self._integration_error)

    def hausman_test(self, terms: Sequence[str] | str | None = None) -> Test:
        """Test the normal or mixture estimates against complete cases, for the censored terms or for `terms`."""
        return self._contrast().test(self._fit.sample.interest if terms is None else terms)

    def normality_tests(self) -> tuple[Test, ...]:
        """Score tests of the normal model's assumptions."""
        return self._evidence.checks

    def exogeneity_test(self) -> Test:
        """Test that the regressors with instruments are uncorrelated with the outcome's error."""
        if "endogeneity" not in self._equations:
            raise OptionError("A test of exogeneity needs instruments, as in 'y ~ w + [cens(x, upper=1) ~ z]'.")
        kappa = self._equations["endogeneity"].coefficients
        return zero_mean_test(
            "Wald test", "exogeneity", kappa.estimates, kappa.covariance, kappa.covariance, self.df_inference
        )

    def independent_censoring_test(self, variable: str | None = None) -> Test:
        """Test that a variable is censored only at its limits, against a constant chance of independent censoring."""
        j = self._fit.sample.specification.limited(variable)
        return self._evidence.independent_censoring(self._law("The test for independent censoring"), j)

    def marginal_effects(self, over: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The average derivative of the outcome's mean in each regressor, as `tidy` lays it out.

        Args:
            over: "all" averages over every row, by the regressors' fitted law, and "seen" over the rows that show
                every regressor. The default is "all" unless the law is free. The column `over` says which it was.
        """
        check_choice("over", over, (None, "all", "seen"))
        lawless = self.dist == "free" and not self._all_seen
        over = over or ("seen" if lawless else "all")
        dist = self._law('over="all"') if lawless and over == "all" else self.dist
        return _named(marginal_effects(self._fit_of(dist), over).tidy(alpha, self.df_inference).assign(over=over), dist)

    def predict(self, data: Any = None) -> pd.Series:
        """The mean of the uncensored outcome, given the regressors as they are recorded.

        It is averaged over a row's hidden regressors. With `dist="free"` such a row gets NaN.
        """
        rows = FittedRows.of(self._fit, data, outcome=False)
        if self.dist != "free" or not self.automatic or rows.data.complete.all():
            return _named(rows.predict(), self.dist)
        fit = with_outcome_of(self._fit, self._fit_of(dist := self._law("predict")))
        return _named(FittedRows(fit, rows.data, rows.reduction).predict(), dist)

    def censoring_functions(self, data: Any = None, variable: str | None = None) -> pd.DataFrame:
        """The paper's functions (37) to (44) of the uncensored regressors, for the censored one or for `variable`.

        The columns are the chances of lying beyond a limit (`P`), of independent censoring (`R`) and of either
        (`p`), the means of x when it is seen (`g0`) and hidden (`g1`), and the share `Psi` = (p - R) / p.
        """
        rows, dist = self._under_law("censoring_functions", data, outcome=False)
        return _named(rows.censoring_functions(self._fit.sample.specification.limited(variable, outcome=False)), dist)

    def expected_regressor(self, data: Any = None, given_outcome: bool = True) -> pd.Series | pd.DataFrame:
        """x where it is seen, and its mean given the rest of the row where it is hidden. Several give a frame."""
        rows, dist = self._under_law("expected_regressor", data, given_outcome)
        return _named(rows.expected_regressor(given_outcome), dist)

    def impute(self, count: int = 20, seed: int = 0, data: Any = None) -> pd.DataFrame:
        """Completed copies of the marked variables, to be analysed with Rubin's rules. `copies[m]` is copy m.

        Each copy draws the parameters from their sampling law, and then the hidden values given the rest of the row.
        """
        if not self._fit.sample.specification.marked:
            raise OptionError("The formula marks no variable, so there is no hidden value to impute.")
        dist = self.dist if self._all_seen else self._law("impute")
        return _named(FittedRows.of(self._fit_of(dist), data).impute(count, seed), dist)

    def semiparametric_information(self, max_degree: int = 5) -> pd.DataFrame:
        """The information in the censored rows as g1 is freed (section 2.5), relative to that with g1 known."""
        self._require_plain("The information bound of section 2.5")
        rows, dist = self._under_law("semiparametric_information")
        return _named(semiparametric_information(rows, max_degree), dist)

    def plot_expansion_bias(self, **options: Any) -> "Axes":
        """The naive line against that of complete cases. The options are those of `censjax.plot.expansion_bias`."""
        from censjax.report import plot

        return plot.expansion_bias(self, **options)

    def plot_law(self, **options: Any) -> "Axes":
        """The fitted law against the seen regressor. The options are those of `censjax.plot.fitted_law`."""
        from censjax.report import plot

        return plot.fitted_law(self, **options)

    def _two_lines(self) -> TwoLines:
        self._require_plain("Expansion bias")
        return drawings.two_lines(FittedRows.of(self._fit))

    def _fitted_density(self, variable: str | None) -> FittedDensity:
        rows, dist = self._under_law("A plot of the fitted law")
        return drawings.fitted_density(rows, self._fit.sample.specification.limited(variable, outcome=False), dist)

    @property
    def _all_seen(self) -> bool:
        return self._fit.sample.moments.complete_rows == self._fit.sample.moments.rows

    def _law(self, purpose: str) -> str:
        """The law on which a member rests: the fit's own, or the best one if the default left it free."""
        if self.dist == "free" and not self.automatic:
            raise OptionError(
                f"{purpose} needs a law for the hidden values, but this fit leaves it free, because {self.reason}. "
                'Refit with the default, dist="mixture" or dist="normal".'
            )
        return self._evidence.best_law[0] if self.dist == "free" else self.dist

    def _fit_of(self, dist: str) -> LikelihoodFit:
        return self._fit if dist == self.dist else self._evidence.converged(dist)

    def _under_law(self, purpose: str, data: Any = None, outcome: bool = True) -> tuple[FittedRows, str]:
        if not self.regressors:
            raise OptionError(f"{purpose} describes hidden values of a regressor, and the formula marks none.")
        return FittedRows.of(self._fit_of(dist := self._law(purpose)), data, outcome), dist

    def _require_plain(self, purpose: str) -> None:
        if not self._fit.model.plain:
            raise OptionError(f"{purpose} is defined for a linear regression on one exogenous regressor with limits.")

    def _contrast(self) -> Contrast:
        if not self.regressors:
            raise OptionError("A Hausman test compares with the rows that show every regressor, and here all rows do.")
        return self._evidence.contrast("normal" if self.dist == "free" else self.dist)

    def _facts(self) -> Mapping[str, str]:
        laws = {"free": "free (complete cases)", "mixture": f"mixture of normals ({self.components})"}
        how = "; only the rows that show every regressor inform the estimates" if self.dist == "free" else ""
        facts = {
            "Censored": ", ".join(self._censoring.index) + (how or ", at the limits and independently" * self.mixed)
        }
        facts = facts if len(self._censoring) else {}
        if self.dist != "none":
            facts["Law"] = laws.get(self.dist, self.dist) + f", because {self.reason}" * self.automatic
        if self.integration != "exact" and self.converged:
            worst = np.max(self._integration_error / self._coefficients.errors)
            facts["Integration"] = f"{self.integration}; its error is at most {worst:.1g} standard errors"
        return facts | {"Log-likelihood": f"{self.llf:,.3f}"}

    def _sections(self, alpha: float) -> list[str]:
        tests, fit, hides = {}, self._fit, self._censoring.iloc[:, 1:].any(axis=None)
        if "endogeneity" in self._equations:
            tests["No test of exogeneity"] = lambda: text.describe([self.exogeneity_test()])
        if not self._all_seen and (self.automatic or self.dist != "free") and not self._evidence.unanchored:
            tests["No comparison with complete cases"] = self._both_estimates
        if hides and self.automatic:
            tests["No score tests"] = lambda: text.describe(self.normality_tests())
        if self.mixed:
            mixed = [j for j in fit.model.mixed if j in fit.model.variables and j not in fit.at_boundary]
            tests["No boundary test"] = lambda: text.describe(
                self._evidence.independent_censoring(self.dist, j) for j in mixed
            )
        sections = [text.or_why_not(heading, section) for heading, section in tests.items() if self.converged]
        sections += [self._table(part.coefficients, alpha, part.title) for part in self._equations.values()]
        return sections + [text.table(self._censoring, "Rows by what they show")] * (len(self._censoring) > 1)

    def _both_estimates(self) -> str:
        contrast, columns = self._contrast(), dict[tuple[str, str], np.ndarray]()
        for name, side in {contrast.name: contrast.estimate, "complete cases": contrast.complete}.items():
            columns |= {(name, "estimate"): side.estimates, (name, "std. err."): side.errors}
        table = pd.DataFrame(columns, index=list(contrast.complete.names)).loc[self._fit.sample.interest]
        return f"{text.table(table, 'Under each assumption')}\n{text.describe([self.hausman_test()])}"


JointResult = MLEResult


def _named(values: Labelled, dist: str) -> Labelled:
    values.attrs["law"] = dist
    return values

"""The result of a censored regression by maximum likelihood."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from censjax.core.likelihood.laws import LAWS
from censjax.errors import CensjaxError, OptionError, check_choice
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import Sample
from censjax.report import text
from censjax.report.drawings import FittedDensity, TwoLines
from censjax.results.censored import assumptions, drawings
from censjax.results.censored.effects import marginal_effects
from censjax.results.censored.equations import Equation, side_equations
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.flexible_means import FlexibleMeans
from censjax.results.censored.information import semiparametric_information
from censjax.results.censored.means import MeanModel
from censjax.results.censored.predictions import FittedRows, rows_of
from censjax.results.censored.quantile import QuantileFit
from censjax.results.censored.saved import PackedMeans
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.predictions import Predicted, Wanted
from censjax.results.result import Result, Test
from censjax.results.saved import Parts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Labelled = TypeVar("Labelled", pd.Series, pd.DataFrame)

LAWLESS = ("free", "quantile")
"""The values of `dist` whose estimates use only the rows that show every regressor, and need no law."""

_METHODS = {"free": "complete cases", "none": "maximum likelihood"}


class Evidence(Protocol):
    """The other fits of a sample and the tests of its law, each computed when it is first asked for."""

    @property
    def sample(self) -> Sample: ...

    @property
    def unanchored(self) -> str | None: ...

    @property
    def no_quantile(self) -> str | None: ...

    @property
    def checks(self) -> tuple[Test, ...]: ...

    @property
    def best_law(self) -> tuple[str, str]: ...

    def converged(self, dist: str) -> LikelihoodFit: ...

    def contrast(self, dist: str, anchor: str) -> Contrast: ...

    def independent_censoring(self, dist: str, variable: int) -> Test: ...


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MLEResult(Result):
    """A fit of `mle`. `params` holds the outcome equation, and `equations` the rest.

    Methods that take `data` use the fitted rows without it. They give values on the formula's scale, with one row for
    each of the data's, and NaN where a row was dropped. If they need a law and the default used none, they fit one
    when first asked. Their `attrs["law"]` names the law that they used.

    Attributes:
        regressors: the censored or endogenous regressors, on the scale on which their law is modelled.
        dist: the law of the hidden values: "normal", "mixture", "flexible", "free" for complete cases, "quantile" for a
            quantile regression, or "none" if the formula has no marker.
        quantile: the outcome's quantile that was fitted, or None.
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
    quantile: float | None = None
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
        `baseline`, `components` and `error_components` that its model has. Several variables give `regressor[name]`.
        A default quantile regression has none of its own, and gives those of the law.
        """
        dist = self._law("equations") if self.quantile and self.automatic else self.dist
        parts = self._equations if dist == self.dist else side_equations(self._fit_of(dist))
        return {name: named(part.coefficients.tidy(0.05, self.df_inference), dist) for name, part in parts.items()}

    @property
    def integration_error(self) -> pd.Series:
        """By how much another seed or other nodes move each estimate. It is 0 where the integrals are exact."""
        return self._series(self._integration_error)

    def hausman_test(self, terms: Sequence[str] | str | None = None) -> Test:
        """Test a law's estimates against complete cases or a quantile, for the censored terms or for `terms`."""
        return self._evidence.contrast(*self._rivals()).test(self._terms if terms is None else terms)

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
        """Test that a variable is censored only at its limits, against the fitted chance of more, or a constant one."""
        j = self._sample.specification.limited(variable)
        return self._evidence.independent_censoring(self._law("The test for independent censoring"), j)

    def marginal_effects(self, over: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The average derivative of the outcome's mean or fitted quantile in each regressor, as `tidy` lays it out.

        Args:
            over: "all" averages over every row, by the regressors' fitted law, and "seen" over the rows that show
                every regressor. The default is "all" unless the law is free. The column `over` says which it was.
        """
        check_choice("over", over, (None, "all", "seen"))
        lawless = self.dist in LAWLESS and not self._all_seen
        over = over or ("seen" if lawless else "all")
        dist = self._law('over="all"') if lawless and over == "all" else self.dist
        return named(marginal_effects(self._fit_of(dist), over).tidy(alpha, self.df_inference).assign(over=over), dist)

    def censoring_functions(self, data: Any = None, variable: str | None = None) -> pd.DataFrame:
        """The paper's functions (37) to (44) of the uncensored regressors, for the censored one or for `variable`.

        The columns are the chances of lying beyond a limit (`P`), of independent censoring (`R`) and of either
        (`p`), the means of x when it is seen (`g0`) and hidden (`g1`), and the share `Psi` = (p - R) / p.
        """
        rows, dist = self._under_law("censoring_functions", data, outcome=False)
        return named(rows.censoring_functions(self._sample.specification.limited(variable, outcome=False)), dist)

    def expected_regressor(self, data: Any = None, given_outcome: bool = True) -> pd.Series | pd.DataFrame:
        """x where it is seen, and its mean given the rest of the row where it is hidden. Several give a frame."""
        rows, dist = self._under_law("expected_regressor", data, given_outcome)
        return named(rows.expected_regressor(given_outcome), dist)

    def impute(self, count: int = 20, seed: int = 0, data: Any = None) -> pd.DataFrame:
        """Completed copies of the marked variables, to be analysed with Rubin's rules. `copies[m]` is copy m.

        Each copy draws the parameters from their sampling law, and then the hidden values given the rest of the row.
        """
        if not self._sample.specification.imputed:
            raise OptionError("The formula marks no variable, so there is no hidden value to impute.")
        dist = self.dist if self.dist == "free" and self._all_seen else self._law("impute")
        return named(FittedRows.of(self._fit_of(dist), data).impute(count, seed), dist)

    def semiparametric_information(self, max_degree: int = 5) -> pd.DataFrame:
        """The information in the censored rows as g1 is freed (section 2.5), relative to that with g1 known."""
        self._require_plain("The information bound of section 2.5")
        rows, dist = self._under_law("semiparametric_information")
        return named(semiparametric_information(rows, max_degree), dist)

    def plot_expansion_bias(self, **options: Any) -> "Axes":
        """The naive line against that of complete cases. The options are those of `censjax.plot.expansion_bias`."""
        from censjax.report import plot

        return plot.expansion_bias(self, **options)

    def plot_law(self, **options: Any) -> "Axes":
        """The fitted law against the seen regressor. The options are those of `censjax.plot.fitted_law`."""
        from censjax.report import plot

        return plot.fitted_law(self, **options)

    @cached_property
    def _regressors(self) -> CensoredRegressors:
        return CensoredRegressors(self._sample.specification, self._sample)

    def _predicted(self, data: Any, wanted: Wanted) -> Predicted:
        found, reduction = rows_of(self._sample, data, wanted.outcome)
        return self._mean_model(not found.complete.all()).predicted(found, reduction, wanted)

    def _predicting_parts(self) -> Parts:
        means, no_hidden = self._saved_means
        return {
            "regressors": self._regressors,
            "means": PackedMeans.of(self._regressors, self._sample, means, no_hidden),
        }

    @property
    def _saved_means(self) -> tuple[MeanModel | FlexibleMeans, str | None]:
        """Also says why rows that hide a regressor have none. That is where the fit itself would raise an error."""
        try:
            return self._mean_model(hidden=bool(self.regressors)), None
        except CensjaxError as error:
            return self._mean_model(hidden=False), str(error)

    def _trial_rows(self) -> list[dict[str, pd.Series]]:
        sample = self._sample
        if sample.reduction.source is not None:
            return []
        has_average = not (sample.model.family.exponential_mean and sample.model.basis) and not self._saved_means[1]
        return self._raw_rows(sample.data.complete) + self._raw_rows(~sample.data.complete & has_average)

    def _mean_model(self, hidden: bool) -> MeanModel | FlexibleMeans:
        """The default borrows a law if some rows hide a regressor, or to move its quantile to the mean."""
        if self.dist not in LAWLESS or not self.automatic or not (hidden or self.quantile):
            return MeanModel.of(self._fit, self.dist)
        return MeanModel.joined(self._fit, self._fit_of(dist := self._law("predict")), dist)

    def _two_lines(self) -> TwoLines:
        self._require_plain("Expansion bias")
        return drawings.two_lines(FittedRows.of(self._fit))

    def _fitted_density(self, variable: str | None) -> FittedDensity:
        rows, dist = self._under_law("A plot of the fitted law")
        return drawings.fitted_density(rows, self._sample.specification.limited(variable, outcome=False), dist)

    @property
    def _sample(self) -> Sample:
        return self._evidence.sample

    @property
    def _all_seen(self) -> bool:
        return self._sample.moments.complete_rows == self._sample.moments.rows

    @property
    def _terms(self) -> list[str]:
        """The coefficients on which the assumptions bear most."""
        order = self._sample.order
        return self._sample.interest or [name for name in order if name != "Intercept"] or list(order)

    @property
    def _has_likelihood(self) -> bool:
        """Whether the estimates maximise the likelihood of every row."""
        return self.dist in (*LAWS, "none")

    def _law(self, purpose: str) -> str:
        """The law on which a member rests: the fit's own, or else the best one."""
        if self.dist == "free" and not self.automatic:
            raise OptionError(
                f"{purpose} needs a law for the hidden values, but this fit leaves it free, because {self.reason}. "
                'Refit with the default, dist="mixture" or dist="normal".'
            )
        return self.dist if self._has_likelihood else self._evidence.best_law[0]

    def _fit_of(self, dist: str) -> LikelihoodFit:
        return self._fit if dist == self.dist else self._evidence.converged(dist)

    def _under_law(self, purpose: str, data: Any = None, outcome: bool = True) -> tuple[FittedRows, str]:
        if not self.regressors:
            raise OptionError(f"{purpose} describes hidden values of a regressor, and the formula marks none.")
        return FittedRows.of(self._fit_of(dist := self._law(purpose)), data, outcome), dist

    def _require_plain(self, purpose: str) -> None:
        if not self._sample.model.plain:
            raise OptionError(f"{purpose} is defined for a linear regression on one exogenous regressor with limits.")

    def _rivals(self) -> tuple[str, str]:
        """A law, and the fit without one against which it is tested."""
        if self.dist in LAWLESS:
            return "normal", self.dist
        law = self.dist if self.dist in LAWS else "normal"
        if self._sample.moments.kinds[-1, 1:].any() and not self._evidence.no_quantile:
            return law, "quantile"
        if not self.regressors:
            raise OptionError("A Hausman test needs complete cases or a quantile regression, and this model has none.")
        return law, "free"

    def _method(self) -> str:
        if self._sample.specification.options.as_recorded:
            return "naive"
        name = _METHODS.get(self.dist, f"{self.dist} law")
        if isinstance(self._fit, QuantileFit):
            name = self._fit.name + ", complete cases" * (not self._all_seen)
        return name + ", given the limits" * bool(self._sample.held)

    def _facts(self) -> Mapping[str, str]:
        censored = ", ".join(self._censoring.index) + ", at the limits and independently" * self.mixed
        facts = {"Censored": censored} if len(self._censoring) else {}
        method = self._method() + f" of {self.components} normals" * (self.dist == "mixture")
        facts["Method"] = method + f", because {self.reason}" * self.automatic
        if self.integration != "exact" and self.converged:
            worst = np.max(self._integration_error / self._coefficients.errors)
            facts["Integration"] = f"{self.integration}; its error is at most {worst:.1g} standard errors"
        return facts if np.isnan(self.llf) else facts | {"Log-likelihood": f"{self.llf:,.3f}"}

    def _sections(self, alpha: float) -> list[str]:
        tests, sample = {}, self._sample
        if "endogeneity" in self._equations:
            tests["No test of exogeneity"] = lambda: text.describe([self.exogeneity_test()])
        if sample.moments.kinds[:, 1:].any():
            tests["No estimate under the normal law"] = self._beside_the_normal_law
        if self.mixed and self._has_likelihood:
            mixed = [j for j in sample.model.mixed if j not in self._fit.at_boundary]
            tests["No boundary test"] = lambda: text.describe(
                self._evidence.independent_censoring(self.dist, j) for j in mixed
            )
        sections = [text.or_why_not(heading, section) for heading, section in tests.items() if self.converged]
        sections += [self._table(part.coefficients, alpha, part.title) for part in self._equations.values()]
        return [*sections, text.table(self._censoring, "Rows by what they show") if len(self._censoring) > 1 else ""]

    def _beside_the_normal_law(self) -> str:
        normal, tests = self._evidence.converged("normal").coefficients, list(self.normality_tests())
        fits = {self._method().partition(",")[0]: self._coefficients, "normal law": normal}
        # Not every model has a fit without a law, and a few clusters cannot support a joint test.
        with suppress(CensjaxError):
            if self.dist in LAWLESS or not self._evidence.unanchored:
                contrast = self._evidence.contrast("normal", self._rivals()[1])
                fits |= {} if self.dist in LAWLESS else {contrast.anchor: contrast.complete}
                tests.insert(0, contrast.test(self._terms))
        lines = [assumptions.side_by_side(fits, self._terms)] * (len(fits) > 1) + [text.describe(tests)]
        lines += [assumptions.gain(self._coefficients, normal, self._terms, tests)] * (self.dist != "normal")
        return "\n".join(lines)


JointResult = MLEResult


def named(values: Labelled, dist: str) -> Labelled:
    values.attrs["law"] = dist
    return values

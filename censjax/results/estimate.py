"""What every result gives from its estimates alone: tables, contrasts, Wald tests and a summary."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from censjax.core.inference.distributions import critical_value, joint_pvalue
from censjax.core.likelihood.families import family_named
from censjax.core.solve.newton import equilibrate
from censjax.core.solve.restricted import Restriction
from censjax.errors import OptionError, check_choice
from censjax.inputs.regressors import Regressors
from censjax.inputs.rows import RowAccount
from censjax.report import text
from censjax.report.drawings import DoseResponse
from censjax.report.notebook import result_html
from censjax.report.protocols import Tabulated, exponentiated
from censjax.results.coefficients import (
    Coefficients,
    Columns,
    Test,
    by_term,
    variances_of,
    wald_columns,
)
from censjax.results.dose_response import doses
from censjax.results.hypotheses import Contrasts, Hypothesis, read_contrasts, read_hypothesis
from censjax.results.predictions import INTERVAL_COLUMNS, NO_NOISE, Link, Predicted, Wanted, as_matrix, with_noise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RATIOS = {"logit": "odds ratio", "poisson": "rate ratio", "weibull": "hazard ratio", "cox": "hazard ratio"}


class Inference(Protocol):
    """Tests and intervals that take the place of Wald's, in every table, contrast and prediction of a fit.

    If it also has a `joint_test` of some values and their slopes, that is the fit's Wald test.
    """

    def columns(self, constants: np.ndarray, slopes: np.ndarray, alpha: float, tests: bool = True) -> Columns:
        """Those columns of `tidy` for `constants + slopes @ coefficients`. Without `tests`, the interval will do."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Estimate(Tabulated):
    """The part of a fit that needs none of its rows. Every pandas object that it hands out is a fresh copy.

    Attributes:
        llf: the maximised objective.
        rows: what became of each row of the data.
        notes: what a reader of the estimates should know.
    """

    title: str
    outcome: str
    llf: float
    converged: bool
    rows: RowAccount
    notes: tuple[str, ...]
    _coefficients: Coefficients

    @property
    def params(self) -> pd.Series:
        """The coefficients of the outcome's equation."""
        return self._series(self._coefficients.estimates)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return self._series(self._coefficients.errors)

    @property
    def tvalues(self) -> pd.Series:
        """The statistics of their tests of zero."""
        return self._series(self._columns(0.05)["statistic"])

    @property
    def pvalues(self) -> pd.Series:
        """The p-values of those tests."""
        return self._series(self._columns(0.05)["p_value"])

    @property
    def nobs(self) -> int:
        """The number of rows in the fit."""
        return sum(self.rows.used.values())

    @property
    @abstractmethod
    def df_inference(self) -> int | None:
        """The degrees of freedom of t quantiles, or None for normal ones."""

    @property
    def ratio_name(self) -> str:
        """What an exponentiated coefficient is, such as "odds ratio"."""
        if (family := getattr(self, "family", "")) == "probit":
            raise OptionError(
                'A probit coefficient is the logarithm of no ratio. Use marginal_effects(), or family="logit".'
            )
        return _RATIOS.get(family, "ratio")

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients."""
        names = list(self._coefficients.names)
        return pd.DataFrame(self._coefficients.covariance.copy(), index=names, columns=names)

    def tidy(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        """One row a coefficient, with its error, test and interval.

        Args:
            alpha: one minus the level of the intervals.
            exponentiate: give odds, rate or hazard ratios. The tests are then of a ratio of 1.
        """
        return by_term(self._coefficients.names, self._on_scale(self._columns(alpha), exponentiate))

    def contrast(self, contrasts: Contrasts, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        """Functions of the coefficients, laid out as `tidy` is. Those that are not linear use the delta method.

        Args:
            contrasts: an expression such as "x + x:w" or "-a / (2 * b)", a list of them, or a dict of them by label.
                It may also be a dict of weights by name, or a JAX function of a dict of the coefficients.
            alpha: one minus the level of the intervals.
            exponentiate: give each as a ratio, whose interval is that of its logarithm carried over.
        """
        labels, values, slopes = read_contrasts(contrasts, self._coefficients.names, self._coefficients.estimates)
        return by_term(labels, self._on_scale(self._inferred(values, slopes, alpha), exponentiate))

    def predict(self, data: Any = None, interval: bool | str = False, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The mean of the uncensored outcome in each row, given the regressors as they are recorded.

        It is averaged over a row's hidden regressors, if the fit has a law for them or is the default. Otherwise such
        a row gets NaN, as a dropped one does. A fit with `quantile=` predicts that quantile.

        Args:
            data: new rows. By default, those that were fitted.
            interval: True gives a frame of `estimate`, `std_error`, `conf_low` and `conf_high` for the mean.
                "observation" gives it for one new outcome, whose error it takes to be normal.
            alpha: one minus the level of the interval.
        """
        found = self._predicted(data, self._wanted(interval, outcome=False))
        return found.labelled(self._with_intervals(found, interval, alpha), self.outcome)

    def residuals(
        self, data: Any = None, interval: bool | str = False, alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """The outcome less its prediction, with the options of `predict`.

        A censored outcome has no residual, but gets the interval that its limit implies.
        """
        found = self._predicted(data, self._wanted(interval, outcome=True))
        return found.labelled(found.residuals(self._with_intervals(found, interval, alpha)), "residual")

    def dose_response(
        self,
        variable: str | None = None,
        *,
        values: Sequence[float] | None = None,
        reference: float | None = None,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """The change in the formula's right side as one variable moves away from a reference value, with intervals.

        Args:
            variable: a numeric column, in its own units. By default, the one that is censored or endogenous.
            values: where to evaluate it. By default, over the measured values and a little way past the limits.
            reference: by default, the lower limit or else the median. `attrs["reference"]` states it.
            at: values of the variables with which it interacts. Others are at their median or commonest label.
            alpha: one minus the level of each interval.
            exponentiate: give odds, rate or hazard ratios against the reference.
        """
        return self._dose_response(variable, values, reference, at, alpha, exponentiate).curve

    def plot_dose_response(self, variable: str | None = None, **options: Any) -> "Axes":
        """That curve with its band. The options are those of `censjax.plot.dose_response`."""
        from censjax.report import plot

        return plot.dose_response(self, variable, **options)

    def conf_int(
        self,
        alpha: float = 0.05,
        method: str = "auto",
        calibrate: bool = True,
        terms: Sequence[str] | str | None = None,
    ) -> pd.DataFrame:
        """Intervals for all coefficients, or for `terms`. As in statsmodels, the columns are 0 and 1."""
        check_choice("method", method, ("auto", "wald", "lr"))
        if method == "lr":
            raise OptionError('method="lr" refits the model, which needs its rows. This result has none.')
        plain = method == "wald" and not hasattr(self._inference, "joint_test")
        columns = self._coefficients.columns(alpha, self.df_inference) if plain else self._columns(alpha)
        ends, names = np.c_[columns["conf_low"], columns["conf_high"]], self._named(terms)
        return pd.DataFrame(ends[[self._place(name) for name in names]], index=names, columns=[0, 1])

    def wald_test(self, hypothesis: Hypothesis) -> Test:
        """Test linear or nonlinear restrictions, such as "a = b" or "a / b = 2, c = 0"."""
        words, _, at = self._restriction(hypothesis)
        if own := getattr(self._inference, "joint_test", None):
            statistic, pvalue = own(at.value, at.jacobian)
            return Test("Wald test", words, statistic, len(at.value), pvalue)
        spread, scale = equilibrate(at.jacobian @ self._coefficients.covariance @ at.jacobian.T)
        statistic = float(at.value / scale @ np.linalg.lstsq(spread, at.value / scale)[0])
        return Test("Wald test", words, statistic, len(scale), joint_pvalue(statistic, len(scale), self.df_inference))

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """How the estimates were obtained, as the head of the summary states it."""

    def summary(self, alpha: float = 0.05, exponentiate: bool = False) -> text.Summary:
        """The estimates, how they were obtained and an account of every row. The options are those of `tidy`."""
        head = text.facts(self.facts()), self._main_table(alpha, exponentiate)
        return text.assemble(self.title, [*head, *self._sections(alpha), text.rows(self.rows), text.notes(self.notes)])

    def __repr__(self) -> str:
        return text.assemble(self.title, [self._main_table(0.05, False), text.notes(self.notes)])

    def _repr_html_(self) -> str:
        return result_html(self)

    @property
    def _inference(self) -> Inference | None:
        """None means Wald's, with `df_inference`."""
        return None

    def _columns(self, alpha: float) -> Columns:
        wald, count = self._coefficients.columns(alpha, self.df_inference), len(self._coefficients.names)
        return wald | self._inference.columns(np.zeros(count), np.eye(count), alpha) if self._inference else wald

    def _inferred(self, values: np.ndarray, slopes: np.ndarray, alpha: float, tests: bool = True) -> Columns:
        """The columns of `tidy` for functions of the coefficients, which have these values (m,) and slopes (m, k)."""
        errors = np.sqrt(variances_of(slopes, self._coefficients.covariance))
        wald = wald_columns(values, errors, alpha, self.df_inference)
        if self._inference is None:
            return wald
        return wald | self._inference.columns(values - slopes @ self._coefficients.estimates, slopes, alpha, tests)

    def _predicted(self, data: Any, wanted: Wanted) -> Predicted:
        """For a model that is linear in its coefficients, on the scale of its link."""
        coefficients, link = self._coefficients, self._link
        rows = self._formula("A prediction").encode(data, wanted.outcome)
        design = as_matrix(rows.columns, coefficients.names)
        index = np.where(rows.known, design @ coefficients.estimates + rows.offset, np.nan)
        slopes = design * link.slope(index)[:, None] if wanted.slopes else None
        noise = self._error_variance() if wanted.noise else 0.0
        return Predicted(rows.kept, rows.labels, link.mean(index), rows.y, slopes, None, noise, link)

    @property
    def _link(self) -> Link:
        family = family_named(getattr(self, "family", "") or "gaussian")
        if family.is_time:
            raise OptionError("The coefficients alone do not predict a time. dose_response() gives hazard ratios.")
        return Link.of(family)

    def _error_variance(self) -> float:
        raise OptionError(NO_NOISE)

    def _formula(self, purpose: str) -> Regressors:
        if (regressors := getattr(self, "_regressors", None)) is None:
            raise OptionError(f"{purpose} needs a formula's regressors, and this result has none.")
        return regressors

    def _wanted(self, interval: bool | str, outcome: bool) -> Wanted:
        check_choice("interval", interval, (False, True, "mean", "observation"))
        return Wanted(outcome, bool(interval), interval == "observation")

    def _with_intervals(self, found: Predicted, interval: bool | str, alpha: float) -> Columns:
        def infer(values: np.ndarray, slopes: np.ndarray) -> Columns:
            if found.covariance is None:
                return self._inferred(values, slopes, alpha, tests=False)
            return wald_columns(values, np.sqrt(variances_of(slopes, found.covariance)), alpha, self.df_inference)

        if not interval:
            return {"estimate": found.means}
        columns, critical = found.intervals(infer), critical_value(alpha, self.df_inference)
        return with_noise(columns, found.noise, critical) if interval == "observation" else columns

    def _dose_response(
        self,
        variable: str | None,
        values: Sequence[float] | None,
        reference: float | None,
        at: Mapping[str, Any] | None,
        alpha: float,
        exponentiate: bool,
    ) -> DoseResponse:
        names, estimates = self._coefficients.names, self._coefficients.estimates
        grid = doses(self._formula("A dose-response curve"), names, variable, values, reference, at)
        columns = self._on_scale(self._inferred(grid.slopes @ estimates, grid.slopes, alpha, False), exponentiate)
        curve = pd.DataFrame(
            {name: columns[name] for name in INTERVAL_COLUMNS}, pd.Index(grid.values, name=grid.variable)
        )
        curve.attrs["reference"] = grid.reference
        return DoseResponse(curve, grid.reference, grid.logarithmic, grid.span[2:4], grid.span[4:])

    def _on_scale(self, columns: Columns, exponentiate: bool) -> Columns:
        # Asking for the name refuses a family that has no ratio.
        return exponentiated(columns) if exponentiate and self.ratio_name else columns

    def _sections(self, alpha: float) -> list[str]:
        """Text for the summary, to follow the coefficients."""
        return []

    def _main_table(self, alpha: float, exponentiate: bool) -> str:
        columns, heading = self._on_scale(self._columns(alpha), exponentiate), self.ratio_name if exponentiate else ""
        return text.estimates(self._coefficients.names, columns, alpha, self.df_inference, of=heading)

    def _table(self, coefficients: Coefficients, alpha: float, title: str = "") -> str:
        df = self.df_inference
        return text.estimates(coefficients.names, coefficients.columns(alpha, df), alpha, df, title)

    def _series(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values.copy(), index=list(self._coefficients.names))

    def _named(self, terms: Sequence[str] | str | None) -> list[str]:
        return list(self._coefficients.names if terms is None else [terms] if isinstance(terms, str) else terms)

    def _place(self, term: str) -> int:
        names = self._coefficients.names
        if term not in names:
            raise OptionError(f"There is no coefficient {term!r}. The coefficients are {', '.join(names)}.")
        return names.index(term)

    def _restriction(self, hypothesis: Hypothesis) -> tuple[str, Callable[[np.ndarray], Restriction], Restriction]:
        words, restrict = read_hypothesis(hypothesis, self._coefficients.names)
        at = restrict(self._coefficients.estimates)
        if not np.isfinite(at.value).all() or not np.isfinite(at.jacobian).all():
            raise OptionError(f"The hypothesis {words!r} is undefined at the estimates.")
        slopes = at.jacobian * self._coefficients.errors
        if np.linalg.eigvalsh(equilibrate(slopes @ slopes.T)[0])[0] < 1e-12:
            raise OptionError(f"The restrictions in {words!r} repeat or contradict each other, or restrict nothing.")
        return words, restrict, at

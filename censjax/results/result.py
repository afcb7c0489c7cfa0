"""A result that still has its rows and its objective."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import methodcaller
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from censjax.core.inference.distributions import as_chi_square, critical_value, joint_pvalue
from censjax.core.solve.newton import equilibrate
from censjax.core.solve.restricted import Restriction
from censjax.errors import CensjaxError, ConvergenceError, OptionError
from censjax.inputs.survey import Survey
from censjax.results.coefficients import Coefficients as Coefficients
from censjax.results.coefficients import Test as Test
from censjax.results.estimate import Estimate
from censjax.results.hypotheses import Hypothesis
from censjax.results.predictions import IDENTITY, Wanted
from censjax.results.refit import FitFunction, Recipe
from censjax.results.resampling import bootstrap_draws, likelihood_influence
from censjax.results.saved import Parts, SavedResult, as_text, require_same, write
from censjax.results.surface import Pieces, Surface
from censjax.runtime.likelihood import Likelihood

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Weak instruments can leave a test that rejects at no statistic, however large.
_UNREACHABLE = 1e12
_TRIAL_ROWS = 200


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(Estimate):
    """A fitted model that still has its rows, and so can refit, resample and run likelihood-ratio tests."""

    _survey: Survey
    _surface: Surface
    # (k, n) each row's effect on the estimates, unless the surface's likelihood gives it.
    _influence: np.ndarray | None = None
    # Whether a first step keeps the estimates from being refitted under new weights.
    _linearised: bool = False
    _recipe: Recipe | None = None

    @property
    def cov_type(self) -> str:
        """The option's value or, as in statsmodels, "cluster" for errors that follow clusters."""
        return "cluster" if "clustered" in self._survey.kind else self._survey.cov_type

    @property
    def df_inference(self) -> int | None:
        """The degrees of freedom of t quantiles: clusters less strata, or rows less coefficients. None means normal."""
        return self._survey.df

    def conf_int(
        self,
        alpha: float = 0.05,
        method: str = "auto",
        calibrate: bool = True,
        terms: Sequence[str] | str | None = None,
    ) -> pd.DataFrame:
        """Intervals for all coefficients, or for `terms`. As in statsmodels, the columns are 0 and 1.

        By default they are those of `tidy`. With `method="lr"` each is the hull of `conf_set`.
        """
        if method != "lr":
            return super().conf_int(alpha, method, calibrate, terms)
        names = self._named(terms)
        sets = [self.conf_set(name, alpha, calibrate) for name in names]
        return pd.DataFrame([(pieces[0][0], pieces[-1][1]) for pieces in sets], index=names, columns=[0, 1])

    def conf_set(self, term: str, alpha: float = 0.05, calibrate: bool = True) -> Pieces:
        """The values that `lr_test` does not reject, as (low, high) pieces. It may be unbounded."""
        place = self._place(term)
        critical = critical_value(alpha, self.df_inference if calibrate else None) ** 2
        if calibrate:
            critical *= self._coefficients.covariance[place, place] / self._surface.hessian_covariance[place, place]
        return self._surface.confidence_set(place, float(critical))

    def lr_test(self, hypothesis: Hypothesis, calibrate: bool = True) -> Test:
        """Test restrictions by refitting under them.

        The raw ratio is χ² only if the inverse Hessian is the estimates' covariance. Calibration
        corrects it to agree with the reported covariance, and so honours weights and clusters.
        """
        words, restrict, at = self._restriction(hypothesis)
        ratio, count = self._surface.ratio(restrict), len(at.value)
        name = "Likelihood-ratio test" if calibrate else "Raw likelihood-ratio test"
        if np.isinf(ratio):
            note = "Under it, zero lies outside the convex hull of the moments, so the likelihood is 0."
            return Test(name, words, ratio, count, 0.0, note)
        statistic, pvalue = self._judge(ratio, at.jacobian, calibrate)
        return Test(name, words, statistic, count, pvalue)

    def conf_region(
        self, first: str, second: str, alpha: float = 0.05, calibrate: bool = True, points: int = 40
    ) -> pd.DataFrame:
        """The boundary of the pairs of values that `lr_test` does not reject, traced along rays from the estimate.

        A row is NaN where the region is unbounded in that direction.
        """
        from scipy import optimize

        pair = self._place(first), self._place(second)
        if first == second or points < 4:
            raise OptionError("A joint region needs two different coefficients and at least 4 points.")
        slopes, high = np.eye(len(self._coefficients.names))[list(pair)], critical_value(alpha, None) ** 2
        while self._judge(high, slopes, calibrate)[1] > alpha:
            if (high := 4 * high) > _UNREACHABLE:
                return pd.DataFrame(np.full((points // 2 * 2, 2), np.nan), columns=[first, second])
        critical = optimize.brentq(lambda ratio: self._judge(ratio, slopes, calibrate)[1] - alpha, 0, high)
        return pd.DataFrame(self._surface.region(pair, critical, points), columns=[first, second])

    def influence(self) -> pd.DataFrame:
        """Each fitted row's first-order effect on the estimates. Dropping it changes them by about minus this."""
        index = self._survey.labels[self._survey.kept]
        return pd.DataFrame(self._row_influence().T.copy(), index=index, columns=list(self._coefficients.names))

    def bootstrap(self, reps: int = 999, seed: int = 0) -> pd.DataFrame:
        """The estimates refitted under random weights, which are drawn by cluster and stratum if there are any.

        A refit that does not converge is a row of NaN.
        """
        source, influence = self._for_bootstrap()
        moves = bootstrap_draws(
            source, self._coefficients.estimates, self._coefficients.errors, influence, self._survey, reps, seed
        )
        return pd.DataFrame(self._coefficients.estimates + moves, columns=list(self._coefficients.names))

    def as_function(self) -> FitFunction:
        """This fit as a pure function of its columns and weights, for `jax.jit`, `jax.vmap` and `jax.grad`.

        Levels, knots and whatever else the fit chose stay as they are. All that it estimated is estimated again.
        """
        if self._survey.replicates:
            raise OptionError("as_function() takes one set of weights at a time. Fit without replicate_weights=.")
        return FitFunction.of(self._recipe, self._coefficients.names, self.df_inference)

    def save(self, path: str | PathLike, predictions: bool = True) -> None:
        """Write a small JSON file, which `censjax.load` reads in this release and every later one.

        It holds the estimates, the summary and what the formula learnt, such as levels and knots. It holds no code
        and no rows of data.

        Args:
            path: the file, which is replaced if it exists.
            predictions: also keep what predictions and dose-response curves need. Some fits have no plain form for
                that, such as one whose formula calls your own function, and can be saved only without it.
        """
        inference: Any = self._inference
        text, saved = self._as_file({"inference": inference} if inference else {})
        require_same("tests and intervals", self, saved, methodcaller("tidy"))
        if predictions and getattr(self, "_regressors", None):
            try:
                text, saved = self._as_file({**saved._parts, **self._predicting_parts()})
                for rows in self._trial_rows():
                    require_same("predictions", self, saved, methodcaller("predict", rows))
                    if self._has_plain_residuals:
                        require_same("residuals", self, saved, methodcaller("residuals", rows))
            except CensjaxError as error:
                advice = "Pass predictions=False to save everything else."
                raise OptionError(f"This fit's predictions cannot be saved. {error} {advice}") from error
        write(text, path)

    def plot_profile(self, term: str, **options: Any) -> "Axes":
        """The likelihood ratio against the Wald parabola. The options are those of `censjax.plot.profile`."""
        from censjax.report import plot

        return plot.profile(self, term, **options)

    def plot_regions(self, first: str, second: str, **options: Any) -> "Axes":
        """Joint confidence regions at several levels. The options are those of `censjax.plot.regions`."""
        from censjax.report import plot

        return plot.regions(self, first, second, **options)

    def plot_surface(self, first: str, second: str, **options: Any) -> "Axes":
        """Contours of the objective. The options are those of `censjax.plot.surface`."""
        from censjax.report import plot

        return plot.surface(self, first, second, **options)

    def table_facts(self) -> dict[str, str]:
        """The lines that a table of fits shows beneath the coefficients."""
        facts = {
            "Method": self._method(),
            "Observations": f"{self.nobs:,}",
            "Share censored": f"{self.rows.censored_share:.3f}",
            "Share missing": f"{self.rows.missing_share:.3f}",
            "Standard errors": self._kind_of_errors(),
        }
        if absorbed := self._survey.absorbed:
            facts["Absorbed levels"] = " + ".join(f"{levels:,}" for _, levels in absorbed)
        return facts if self.converged else facts | {"Converged": "NO"}

    def facts(self) -> dict[str, str]:
        """How the estimates were obtained, as the head of the summary states it."""
        facts = {"Outcome": self.outcome, **self._facts(), "Standard errors": self._survey.description}
        if absorbed := self._survey.absorbed:
            facts["Absorbed"] = ", ".join(f"{name} ({levels:,} levels)" for name, levels in absorbed)
        if self._survey.weight_name:
            facts["Weights"] = self._survey.weight_name
        if not self.converged:
            facts["Converged"] = "NO: these numbers are not estimates"
        return facts

    def _kind_of_errors(self) -> str:
        """A few words with none of the user's own, which other packages would not escape."""
        kind = self._survey.kind or (self.cov_type if self._survey.is_sandwich else "Hessian")
        return f"{kind}, weighted" if self._survey.weight_name else kind

    def _method(self) -> str:
        """The estimator's name in a table, with none of the user's words."""
        return "maximum likelihood"

    def _facts(self) -> Mapping[str, str]:
        """Labelled lines for the head of the summary."""
        return {}

    def _as_file(self, parts: Parts) -> tuple[str, SavedResult]:
        """The text, and what a reader of it gets."""
        variance = None
        if "regressors" in parts and "means" not in parts:
            with suppress(CensjaxError):
                variance = self._error_variance()
        equations = {name: part.coefficients for name, part in getattr(self, "_equations", {}).items()}
        found = as_text(self, parts, equations, variance)
        return found, SavedResult.read(found, map(type, parts.values()))

    @property
    def _has_plain_residuals(self) -> bool:
        """Whether they are the outcome less its prediction."""
        return True

    def _predicting_parts(self) -> Parts:
        return {"regressors": self._formula("A prediction")}

    def _trial_rows(self) -> list[dict[str, pd.Series]]:
        """Some of the fitted rows as they were given, on which a file's predictions are checked."""
        return self._raw_rows(np.ones(len(self._survey.weights), dtype=bool))

    def _raw_rows(self, among: np.ndarray) -> list[dict[str, pd.Series]]:
        if not (source := self._survey.source) or not among.any():
            return []
        places = np.flatnonzero(self._survey.placed(among))
        places = places[:: 1 + len(places) // _TRIAL_ROWS]
        return [{name: column.iloc[places].reset_index(drop=True) for name, column in source.columns.stored.items()}]

    def _error_variance(self) -> float:
        if self._link is not IDENTITY:
            return super()._error_variance()
        found = self._predicted(None, Wanted(outcome=True))
        assert found.y is not None
        known = np.isfinite(residuals := found.y.value - found.means)
        weights, rows = self._survey.weights[found.kept[self._survey.kept]][known], int(known.sum())
        return float(np.average(residuals[known] ** 2, weights=weights) * rows / max(rows - len(self.params), 1))

    def _judge(self, ratio: float, slopes: np.ndarray, calibrate: bool) -> tuple[float, float]:
        """The χ² statistic and p-value of a raw likelihood ratio, for restrictions with these slopes (r, k)."""
        if calibrate:
            implied, scale = equilibrate(slopes @ self._surface.hessian_covariance @ slopes.T)
            reported = slopes @ self._coefficients.covariance @ slopes.T / np.outer(scale, scale)
            ratio = as_chi_square(ratio, np.linalg.eigvals(np.linalg.solve(implied, reported)).real)
        return ratio, joint_pvalue(ratio, len(slopes), self.df_inference if calibrate else None)

    def _ratio_at(self, terms: list[str], values: list[float], calibrate: bool) -> float:
        """The likelihood-ratio statistic with some coefficients fixed, or NaN if it has no finite value."""
        size = len(self._coefficients.names)
        slopes, flat = np.eye(size)[[self._place(term) for term in terms]], np.zeros((len(terms), size, size))
        try:
            ratio = self._surface.ratio(lambda coefficients: Restriction(slopes @ coefficients - values, slopes, flat))
        except ConvergenceError:
            return np.nan
        return self._judge(ratio, slopes, calibrate)[0] if np.isfinite(ratio) else np.nan

    def _replicated(self, closed_form: Callable[[np.ndarray], np.ndarray] | None = None) -> Self:
        """With errors from refits under any replicate weights. `closed_form` is as `LinearFit.moves`."""
        if not (replicates := self._survey.replicates) or not self.converged:
            return self
        from censjax.results.replicates import refitted_covariance

        own, source = self._coefficients, closed_form or self._for_replicates()
        covariance, notes = refitted_covariance(own.covariance, self._row_influence(), replicates, source)
        return replace(self, _coefficients=replace(own, covariance=covariance), notes=self.notes + notes)

    def _for_replicates(self) -> Surface | Recipe | None:
        """A likelihood's own surface is the quickest way to its refits."""
        return self._surface if isinstance(self._surface.objective, Likelihood) else self._for_bootstrap()[0]

    def _for_bootstrap(self) -> tuple[Surface | Recipe | None, np.ndarray]:
        """What refits under new weights, if anything can, and the rows' influence (k, n) on such a refit."""
        return None if self._linearised else self._surface, self._row_influence()

    def _row_influence(self) -> np.ndarray:
        if self._influence is not None:
            return self._influence
        return likelihood_influence(self._surface, len(self._survey.weights))

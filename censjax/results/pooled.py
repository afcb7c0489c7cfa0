"""The result of combining the fits of several imputations by Rubin's rules."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import pandas as pd
from scipy import special

from censjax.core.solve.newton import equilibrate
from censjax.errors import OptionError
from censjax.inputs.records import Record
from censjax.report import text
from censjax.results.coefficients import Columns, variances_of, wald_columns
from censjax.results.hypotheses import Hypothesis
from censjax.results.result import Coefficients, Result, Test
from censjax.results.surface import Pieces

# t and F laws with this many degrees of freedom are normal and χ² ones, to ten digits.
_ENDLESS = 1e12


@dataclass(frozen=True)
class Variances:
    """The two parts of a pooled covariance.

    Attributes:
        within: (k, k) the mean of the copies' covariances.
        between: (k, k) the covariance of their estimates, times 1 + 1 / copies.
        complete_df: the degrees of freedom of one copy's t quantiles, or None for normal ones.
    """

    within: np.ndarray
    between: np.ndarray
    copies: int
    complete_df: int | None

    def shares(self, slopes: np.ndarray) -> np.ndarray:
        """(r,) the part of each combination's variance that is due to imputation, given its slopes (r, k)."""
        within, between = (np.einsum("rk,kl,rl->r", slopes, part, slopes) for part in (self.within, self.between))
        return between / np.maximum(within + between, 1e-300)

    def df(self, slopes: np.ndarray) -> np.ndarray:
        """(r,) Barnard and Rubin's, for each combination."""
        shares = self.shares(slopes)
        return _shortened(shares**2 / (self.copies - 1), shares, self.complete_df)

    def joint_test(self, values: np.ndarray, slopes: np.ndarray) -> tuple[float, float]:
        """The χ² statistic and p-value of Li, Raghunathan and Rubin's D1, that these `values` (r,) are zero."""
        count, complete_df = len(values), self.complete_df
        within, scale = equilibrate(slopes @ self.within @ slopes.T)
        between = slopes @ self.between @ slopes.T / np.outer(scale, scale)
        inverse = np.linalg.pinv(within, hermitian=True)
        increase, draws = np.trace(inverse @ between) / count, count * (self.copies - 1)
        statistic, share = (
            float(values / scale @ inverse @ (values / scale) / (1 + increase)),
            increase / (1 + increase),
        )
        if count == 1 or draws <= 4:
            doubt = 2 * share**2 / (draws * (1 + 1 / count))
        else:
            doubt = increase**2 / (4 * increase**2 + (draws - 4) * (increase + 1 - 2 / draws) ** 2)
        left = complete_df and complete_df - count + 1
        if left is not None and left < 1:
            raise OptionError(f"The fits have {complete_df} degrees of freedom, too few to test {count} restrictions.")
        # As in one copy's own test, an estimated covariance is harder to invert for many restrictions.
        ratio = statistic / count * (left / complete_df if left and complete_df else 1.0)
        return statistic, float(special.fdtrc(count, _shortened(doubt, share, left), ratio))


@dataclass(frozen=True)
class RubinsRules:
    """Gives each function of the pooled coefficients its own degrees of freedom."""

    kind: ClassVar[str] = "Rubin's rules"

    coefficients: Coefficients
    variances: Variances

    def record(self) -> Record:
        return {"coefficients": self.coefficients.record(), "variances": asdict(self.variances)}

    @classmethod
    def restored(cls, record: Record) -> "RubinsRules":
        return cls(Coefficients.restored(record["coefficients"]), Variances(**record["variances"]))

    def joint_test(self, values: np.ndarray, slopes: np.ndarray) -> tuple[float, float]:
        return self.variances.joint_test(values, slopes)

    def columns(self, constants: np.ndarray, slopes: np.ndarray, alpha: float, tests: bool = True) -> Columns:
        values, df = constants + slopes @ self.coefficients.estimates, self.variances.df(slopes)
        wald = wald_columns(values, np.sqrt(variances_of(slopes, self.coefficients.covariance)), alpha, None)
        margin = -special.stdtrit(df, alpha / 2) * wald["std_error"]
        p_values = 2 * special.stdtr(df, -np.abs(wald["statistic"]))
        return {"p_value": p_values, "conf_low": values - margin, "conf_high": values + margin}


def _shortened(inverse_df: np.ndarray, shares: np.ndarray, complete_df: int | None) -> np.ndarray:
    """Degrees of freedom that allow for a finite sample as well as for a finite number of copies."""
    if complete_df is not None:
        inverse_df = inverse_df + (complete_df + 3) / ((complete_df + 1) * complete_df * np.maximum(1 - shares, 1e-9))
    return 1 / np.maximum(inverse_df, 1 / _ENDLESS)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PooledResult(Result):
    """Fits that were combined by `pool`. It has no likelihood, so `llf` is NaN and every test is Wald's.

    Several restrictions take Li, Raghunathan and Rubin's F test, known as D1.

    Each coefficient has degrees of freedom of its own. `df_inference` is the least of them.
    """

    family: str
    _variances: Variances
    _estimator: str
    # The formula's, if it gives every copy the same columns.
    _regressors: Any = None

    @property
    def copies(self) -> int:
        return self._variances.copies

    def missing_information(self) -> pd.DataFrame:
        """For each coefficient, the variance `within` and `between` the copies, its `df`, the `fraction` of
        information that is missing, and the `simulation_error` that more copies would take out of its estimate.
        """
        parts, names = self._variances, self._coefficients.names
        axes, between = np.eye(len(names)), np.diagonal(parts.between) / (1 + 1 / self.copies)
        shares, df = parts.shares(axes), parts.df(axes)
        columns = {"within": np.diagonal(parts.within), "between": between, "df": df}
        columns |= {
            "fraction": shares + 2 * (1 - shares) / (df + 3),
            "simulation_error": (between / self.copies) ** 0.5,
        }
        return pd.DataFrame(columns, index=pd.Index(names, name="term"))

    def conf_set(self, term: str, alpha: float = 0.05, calibrate: bool = True) -> Pieces:
        """The interval of `tidy`."""
        low, high = self.tidy(alpha).iloc[self._place(term)][["conf_low", "conf_high"]]
        return ((low, high),)

    def lr_test(self, hypothesis: Hypothesis, calibrate: bool = True) -> Test:
        return replace(self.wald_test(hypothesis), note="Pooled fits have no likelihood.")

    @property
    def _inference(self) -> RubinsRules:
        return RubinsRules(self._coefficients, self._variances)

    def _formula(self, purpose: str) -> Any:
        if self._regressors is None:
            raise OptionError(
                f"{purpose} from pooled fits needs censjax's fits of one formula, with the same levels and knots in "
                "every copy, and with no absorbed effects or variance equation. State a spline's knots and bounds."
            )
        return self._regressors

    def _row_influence(self) -> NoReturn:
        raise OptionError("Pooled fits keep no rows. Ask each copy's own fit for its influence or its bootstrap.")

    def _method(self) -> str:
        return f"{self._estimator}, {self.copies} copies pooled"

    def _facts(self) -> Mapping[str, str]:
        return {"Method": f"{self._method()} by Rubin's rules"}

    def _sections(self, alpha: float) -> list[str]:
        found = self.missing_information()
        columns = {"fraction missing": found["fraction"], "simulation error": found["simulation_error"]}
        columns["df"] = found["df"].map(lambda df: f"{df:,.1f}" if df < 1e6 else "large")
        return [text.table(pd.DataFrame(columns), "What the imputation costs")]

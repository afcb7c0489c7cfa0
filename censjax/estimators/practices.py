"""The least-squares treatments of a censored regressor (Rigobon and Stoker, sections 2 and 3.1)."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from censjax.errors import IdentificationError, OptionError
from censjax.estimators import proxies
from censjax.estimators.law_fit import fit_regressor
from censjax.estimators.least_squares import LinearFit, least_squares, sandwich
from censjax.estimators.proxies import Proxy
from censjax.inputs.censored_data import CensoredData, CensoredReader
from censjax.inputs.censored_sample import CensoredSample
from censjax.inputs.formula.design import Design
from censjax.inputs.rank import compress_columns, redundancy_note, redundant
from censjax.inputs.rows import RowAccount
from censjax.results.contrast import Contrast
from censjax.results.ols import OLSResult
from censjax.results.result import Coefficients

METHODS = {
    "naive": "the limit is taken for the hidden value. This is biased",
    "complete_case": "censored rows are dropped",
    "dummy": "a dummy marks the censored rows. With controls this is biased",
    "dummy_interacted": "censored rows get their own intercept and slopes",
    "substitute": "a fixed value is taken for the hidden one. This is biased",
    "tail_mean": "the mean of the hidden values is taken for each. With controls this is biased",
    "proxy": "the mean of each hidden value given the controls is taken for it, with GLS weights",
}
_TWO_STAGE_BIAS = {
    "naive": "Naive 2SLS is BIASED: the instruments are correlated with what the censoring hides.",
    "complete_case": "Complete-case 2SLS is BIASED: dropping rows by an endogenous regressor selects on the error.",
}


@dataclass(frozen=True)
class Practices:
    """Fits one sample by any of `METHODS`. The last fields are the options of `ols`."""

    reader: CensoredReader
    sample: CensoredSample
    substitute: float | str | None = None
    known_mean: float | str | None = None
    assume: str = "normal"

    @property
    def data(self) -> CensoredData:
        return self.sample.data

    def result(self, method: str) -> OLSResult:
        data, dropped = self.data, []
        if method == "complete_case":
            fit, proxy = self.complete, None
        elif method == "naive" or not data.side.any():
            fit, proxy = self.naive, None
        elif method in ("dummy", "dummy_interacted"):
            design = self._design(data.x) | self._dummies(interacted=method == "dummy_interacted")
            dropped = redundant(*compress_columns(design, data.survey.weights))
            fit, proxy = self._fit({name: column for name, column in design.items() if name not in dropped}), None
        else:
            proxy = self._proxy(method)
            design = self._design(np.where(data.side == 0, data.x, proxy.values))
            fit = self._fit(design, self._gls_weights(design, proxy) if method == "proxy" else 1.0)

        endogenous, complete = self.reader.endogenous, method == "complete_case"
        notes = (redundancy_note(dropped),) if dropped else ()
        influence = self._influence(fit, proxy)
        return OLSResult(
            title=f"Regression with a censored regressor, by {'BIASED 2SLS' if endogenous else 'least squares'}",
            outcome=data.outcome,
            llf=np.nan if endogenous or method == "proxy" else fit.loglik,
            converged=True,
            rows=_without_censored(data) if complete else data.rows,
            notes=data.notes + notes + ((_TWO_STAGE_BIAS[method],) if endogenous else ()),
            regressor=data.regressor,
            method=method,
            description=METHODS[method] + self._source(method),
            _coefficients=self._coefficients(fit, influence),
            _influence=influence,
            _linearised=True,
            _survey=data.survey,
            _surface=fit.surface,
        )

    @cached_property
    def naive(self) -> LinearFit:
        return self._fit(self._design(self.data.x))

    @cached_property
    def complete(self) -> LinearFit:
        return self._fit(self._design(self.data.x), self.data.side == 0)

    def bias_contrast(self) -> Contrast:
        """The naive fit against complete cases (section 2.2)."""
        naive, complete, survey = self.naive, self.complete, self.data.survey
        # Under the null both fits have the naive residuals. Sharing them gives the covariance its exact rank.
        covariance = sandwich((naive.lever - complete.lever) * naive.residuals, survey)
        return Contrast("naive", self._coefficients(naive), self._coefficients(complete), covariance, survey.df)

    def _design(self, x: np.ndarray) -> Design:
        columns = self.data.equations["gamma"] | {self.data.regressor: x}
        return {name: columns[name] for name in self.data.order}

    def _fit(self, design: Design, factor: np.ndarray | float = 1.0) -> LinearFit:
        data, weights = self.data, self.data.survey.weights * factor
        if not self.reader.endogenous:
            return least_squares(data.y, design, weights)
        instruments = data.equations["theta"]
        fitted = data.x - least_squares(data.x, instruments, weights).residuals
        if redundant(*compress_columns(data.equations["gamma"] | {data.regressor: fitted}, weights)):
            raise IdentificationError(f"The instruments add nothing to the controls in explaining {data.regressor!r}.")
        return least_squares(data.y, design, weights, instruments)

    def _dummies(self, interacted: bool) -> Design:
        data, side = self.data, self.reader.mask.select(self.reader.reading.side)
        kinds = {"below": side < 0, "above": side > 0} if side.min() < 0 < side.max() else {"censored": side != 0}
        dummies = {f"{kind}({data.regressor})": rows.astype(float) for kind, rows in kinds.items()}
        controls = {name: c for name, c in data.equations["gamma"].items() if interacted and name != "Intercept"}
        return dummies | {f"{a}:{b}": dummies[a] * controls[b] for a in dummies for b in controls}

    def _proxy(self, method: str) -> Proxy:
        if method == "substitute":
            return proxies.substitutes(self.substitute, self.reader, self.data)
        if self.known_mean is not None:
            return proxies.known_proxy(self.known_mean, self.reader, self.data)
        return self._estimated if method == "proxy" else proxies.tail_means(self._estimated, self.data)

    @cached_property
    def _estimated(self) -> Proxy:
        if self.assume == "independent":
            return proxies.independent_proxy(self.data)
        with jax.enable_x64(True):
            return proxies.normal_proxy(fit_regressor(self.sample))

    def _source(self, method: str) -> str:
        if method not in ("tail_mean", "proxy"):
            return ""
        if self.known_mean is not None:
            return ". The mean was given"
        return f". The mean rests on {'a normal regressor' if self.assume == 'normal' else 'independent censoring'}"

    def _gls_weights(self, design: Design, proxy: Proxy) -> np.ndarray:
        """σ² over the variance of each row's disturbance, which is β² Var(x) + σ² where x is hidden (14)."""
        data, variance = self.data, self.complete.variance
        hidden = data.side != 0
        if proxy.variance is None:
            excess = (
                np.average(self._fit(design).residuals[hidden] ** 2, weights=data.survey.weights[hidden]) - variance
            )
        else:
            excess = self.complete.coefficient(data.regressor) ** 2 * proxy.variance
        return variance / (variance + np.where(hidden, np.maximum(excess, 0.0), 0.0))

    def _influence(self, fit: LinearFit, proxy: Proxy | None) -> np.ndarray:
        data = self.data
        if proxy is None or proxy.slopes is None:
            return fit.influence
        if data.survey.cov_type == "hessian":
            raise OptionError('cov_type="hessian" cannot allow for an estimated first step. Use "robust".')
        return fit.influence + (fit.response_to(data.regressor) * (data.side != 0)) @ proxy.slopes.T @ proxy.influence

    def _coefficients(self, fit: LinearFit, influence: np.ndarray | None = None) -> Coefficients:
        survey, influence = self.data.survey, fit.influence if influence is None else influence
        covariance = sandwich(influence, survey) if survey.cov_type == "robust" else fit.surface.hessian_covariance
        return Coefficients(fit.names, fit.estimates, covariance)


def _without_censored(data: CensoredData) -> RowAccount:
    seen, *censored = data.rows.used.items()
    return RowAccount((seen,), (*data.rows.dropped.items(), *censored))

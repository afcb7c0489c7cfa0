"""The least-squares treatments of a censored regressor (Rigobon and Stoker, sections 2 and 3.1)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import FormulaError, IdentificationError, OptionError
from censjax.estimators.censored import proxies
from censjax.estimators.censored.fitting import fit_model
from censjax.estimators.censored.proxies import Proxy
from censjax.estimators.least_squares import LinearFit, least_squares, sandwich
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Selection
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rank import compress_columns, redundancy_note, redundant
from censjax.results.censored.ols import OLSResult
from censjax.results.contrast import Contrast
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
class Treatments:
    """Fits one sample by any of `METHODS`. The last fields are the options of `ols`."""

    sample: Sample
    selection: Selection
    substitute: float | str | None = None
    known_mean: float | str | None = None
    assume: str = "normal"

    def __post_init__(self) -> None:
        model, marked = self.sample.model, self.sample.specification.marked
        if model.regressors in marked:
            raise FormulaError("Least squares has no consistent form for a censored outcome. Use mle.")
        if model.endogenous and not (self._is_plain and marked):
            raise FormulaError(
                "ols shows the bias of 2SLS with one censored regressor. For this model, use mle or sel."
            )

    @property
    def _is_plain(self) -> bool:
        return replace(self.sample.model, endogenous=()).plain

    @property
    def data(self) -> Observations:
        return self.sample.data

    @property
    def x(self) -> Recorded:
        return self.data.variables[0]

    @property
    def regressor(self) -> str:
        return ", ".join(self.data.names[:-1])

    def result(self, method: str) -> OLSResult:
        data, dropped = self.data, []
        if method == "complete_case":
            fit, proxy = self.complete, None
        elif method == "naive" or data.complete.all():
            fit, proxy = self.naive, None
        elif not self._is_plain:
            raise FormulaError(f'method="{method}" is defined for one cens() regressor that enters linearly.')
        elif method in ("dummy", "dummy_interacted"):
            design = self._design(self.x.value) | self._dummies(interacted=method == "dummy_interacted")
            dropped = redundant(*compress_columns(design, data.survey.weights))
            fit, proxy = self._fit({name: column for name, column in design.items() if name not in dropped}), None
        else:
            proxy = self._proxy(method)
            design = self._design(np.where(self.x.side == 0, self.x.value, proxy.values))
            fit = self._gls(design, proxy) if method == "proxy" else self._fit(design)

        endogenous, complete = self.sample.model.endogenous, method == "complete_case"
        notes = (redundancy_note(dropped),) if dropped else ()
        dummies = tuple(name for name in fit.names if name not in self.sample.order)
        influence, subject = self._influence(fit, proxy), "Regression" + " with censored data" * bool(self.regressor)
        return OLSResult(
            title=f"{subject}, by {'BIASED 2SLS' if endogenous else 'least squares'}",
            outcome=data.names[-1],
            llf=np.nan if endogenous or method == "proxy" else fit.loglik,
            converged=True,
            rows=self.sample.complete_account if complete else data.rows,
            notes=data.notes + notes + ((_TWO_STAGE_BIAS[method],) if endogenous else ()),
            regressor=self.regressor,
            method=method,
            description=METHODS[method] + self._source(method),
            _coefficients=self._coefficients(fit, influence),
            _influence=influence,
            _linearised=True,
            _regressors=CensoredRegressors(self.sample.specification, self.sample, method == "naive", dummies),
            _survey=data.survey.of_regression(fit.rows, len(fit.names)),
            _surface=fit.surface,
        )

    @cached_property
    def naive(self) -> LinearFit:
        return self._fit(self.sample.recorded_design())

    @cached_property
    def complete(self) -> LinearFit:
        if self.sample.unanchored and not self.sample.model.endogenous:
            raise IdentificationError(f"There is no complete-case fit, because {self.sample.unanchored}.")
        return self._fit(self.sample.recorded_design(), self.data.complete)

    def bias_contrast(self) -> Contrast:
        """The naive fit against complete cases (section 2.2)."""
        naive, complete, survey = self.naive, self.complete, self.data.survey
        # Under the null both fits have the naive residuals. Sharing them gives the covariance its exact rank.
        covariance = sandwich((naive.lever - complete.lever) * naive.residuals, survey)
        return Contrast("naive", self._coefficients(naive), self._coefficients(complete), covariance, survey.df)

    def _design(self, x: np.ndarray) -> NamedColumns:
        columns = self.sample.design("gamma") | {self.regressor: x}
        return {name: columns[name] for name in self.sample.order}

    def _fit(self, design: NamedColumns, factor: np.ndarray | float = 1.0) -> LinearFit:
        data, weights = self.data, self.data.survey.weights * factor
        if not self.sample.model.endogenous:
            return least_squares(data.y.value, design, weights)
        instruments = self.sample.design("theta")
        fitted = self.x.value - least_squares(self.x.value, instruments, weights).residuals
        if redundant(*compress_columns(self.sample.design("gamma") | {self.regressor: fitted}, weights)):
            raise IdentificationError(f"The instruments add nothing to the controls in explaining {self.regressor!r}.")
        return least_squares(data.y.value, design, weights, instruments)

    def _dummies(self, interacted: bool) -> NamedColumns:
        side = self.selection.mask.select(self.selection.readings[0].side)
        kinds = {"below": side < 0, "above": side > 0} if side.min() < 0 < side.max() else {"censored": side != 0}
        dummies = {f"{kind}({self.regressor})": rows.astype(float) for kind, rows in kinds.items()}
        controls = {name: c for name, c in self.sample.design("gamma").items() if interacted and name != "Intercept"}
        return dummies | {f"{a}:{b}": dummies[a] * controls[b] for a in dummies for b in controls}

    def _proxy(self, method: str) -> Proxy:
        if method == "substitute":
            return proxies.substitutes(self.substitute, self.sample, self.selection)
        if self.known_mean is not None:
            return proxies.known_proxy(self.known_mean, self.sample, self.selection)
        return self._estimated if method == "proxy" else proxies.tail_means(self._estimated, self.data)

    @cached_property
    def _estimated(self) -> Proxy:
        if self.assume == "independent":
            return proxies.independent_proxy(self.sample)
        return proxies.normal_proxy(fit_model(self.sample, replace(self.sample.model, explains_outcome=False)))

    def _source(self, method: str) -> str:
        if method not in ("tail_mean", "proxy"):
            return ""
        if self.known_mean is not None:
            return ". The mean was given"
        return f". The mean rests on {'a normal regressor' if self.assume == 'normal' else 'independent censoring'}"

    def _gls(self, design: NamedColumns, proxy: Proxy) -> LinearFit:
        """A mixed first step is weak, and its error is common to the hidden rows. GLS must weigh that error too."""
        factor = self._gls_weights(design, proxy)
        if not self.sample.model.mixed or self.assume != "normal" or proxy.slopes is None or proxy.influence is None:
            return self._fit(design, factor)
        weights, columns = self.data.survey.weights * factor, np.array(list(design.values()))
        variances, axes = np.linalg.eigh(proxy.influence @ proxy.influence.T)
        common = (axes * np.sqrt(np.maximum(variances, 0.0))).T @ proxy.slopes
        common *= self.complete.coefficient(self.regressor) / np.sqrt(self.complete.variance)
        # By Woodbury's identity, GLS is two-stage least squares with these instruments.
        shared = np.linalg.solve(np.eye(len(common)) + common * weights @ common.T, common * weights @ columns.T)
        instruments = dict(zip(design, columns - shared.T @ common, strict=True))
        return least_squares(self.data.y.value, design, weights, instruments)

    def _gls_weights(self, design: NamedColumns, proxy: Proxy) -> np.ndarray:
        """σ² over the variance of each row's disturbance, which is β² Var(x) + σ² where x is hidden (14)."""
        data, variance = self.data, self.complete.variance
        hidden = self.x.side != 0
        if proxy.variance is None:
            excess = (
                np.average(self._fit(design).residuals[hidden] ** 2, weights=data.survey.weights[hidden]) - variance
            )
        else:
            excess = self.complete.coefficient(self.regressor) ** 2 * proxy.variance
        return variance / (variance + np.where(hidden, np.maximum(excess, 0.0), 0.0))

    def _influence(self, fit: LinearFit, proxy: Proxy | None) -> np.ndarray:
        data = self.data
        if proxy is None or proxy.slopes is None:
            return fit.influence
        if data.survey.cov_type == "hessian":
            raise OptionError('cov_type="hessian" cannot allow for an estimated first step. Use "robust".')
        return fit.influence + (fit.response_to(self.regressor) * (self.x.side != 0)) @ proxy.slopes.T @ proxy.influence

    def _coefficients(self, fit: LinearFit, influence: np.ndarray | None = None) -> Coefficients:
        return Coefficients(fit.names, fit.estimates, fit.covariance(self.data.survey, influence))

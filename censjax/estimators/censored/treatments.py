"""The least-squares treatments of a censored regressor (Rigobon and Stoker, sections 2 and 3.1)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.arrays import Array, is_traced, namespace
from censjax.core.likelihood.recorded import Recorded
from censjax.core.solve.linear import square_root
from censjax.core.solve.newton import Status
from censjax.errors import FormulaError, IdentificationError, OptionError
from censjax.estimators.censored import proxies
from censjax.estimators.censored.fitting import fit_model
from censjax.estimators.censored.proxies import Proxy
from censjax.estimators.least_squares import LinearFit, least_squares, sandwich
from censjax.inputs.censored.incidental import require_large_groups
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Selection
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rank import compress_columns, redundant
from censjax.results.censored.fit import LikelihoodFit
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


@dataclass(frozen=True)
class Treatments:
    """Fits one sample by any of `METHODS`. The last fields are the options of `ols`."""

    sample: Sample
    substitute: float | str | None = None
    known_mean: float | str | None = None
    assume: str = "normal"

    def __post_init__(self) -> None:
        model, marked = self.sample.model, self.sample.specification.marked
        if model.regressors in marked:
            raise FormulaError("Least squares has no consistent form for a censored outcome. Use mle.")
        if model.endogenous and not (self.is_plain and marked):
            raise FormulaError(
                "ols shows the bias of 2SLS with one censored regressor. For this model, use mle or sel."
            )

    @property
    def is_plain(self) -> bool:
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

    def stated(self, method: str, selection: Selection) -> np.ndarray | None:
        """(n,) what a method reads from the table besides the model's columns: stand-ins, or the sides as recorded."""
        if method not in ("complete_case", "naive") and not self.is_plain:
            raise FormulaError(f'method="{method}" is defined for one cens() regressor that enters linearly.')
        if method in ("dummy", "dummy_interacted"):
            return selection.mask.select(selection.readings[0].side)
        if method == "substitute":
            return proxies.substitutes(self.substitute, self.sample, selection).values
        if method in ("tail_mean", "proxy") and self.known_mean is not None:
            return proxies.known_proxy(self.known_mean, self.sample, selection).values
        return None

    def dummy_design(self, method: str, side: np.ndarray, names: Sequence[str] = ()) -> NamedColumns:
        """With one dummy for each side if both occur, or if the `names` of an earlier fit say so."""
        both = (
            any(name.startswith(f"below({self.regressor})") for name in names) if names else side.min() < 0 < side.max()
        )
        kinds = {"below": side < 0, "above": side > 0} if both else {"censored": side != 0}
        dummies = {f"{kind}({self.regressor})": rows.astype(float) for kind, rows in kinds.items()}
        interacted = method == "dummy_interacted"
        controls = {name: c for name, c in self.sample.design("gamma").items() if interacted and name != "Intercept"}
        return (
            self._design(self.x.value)
            | dummies
            | {f"{a}:{b}": dummies[a] * controls[b] for a in dummies for b in controls}
        )

    def stated_design(self, method: str, selection: Selection) -> NamedColumns:
        """That of a method with dummies, or with stand-ins that are not estimated."""
        stated = self.stated(method, selection)
        assert stated is not None
        if method in ("dummy", "dummy_interacted"):
            return self.dummy_design(method, stated)
        return self._design(np.where(self.x.side == 0, self.x.value, stated))

    def fitted(
        self, method: str, stated: np.ndarray | None, names: Sequence[str] = ()
    ) -> tuple[LinearFit, np.ndarray | None]:
        """The fit and, if it has two steps, each row's influence (k, n). Dummy methods keep the columns `names`."""
        proxy = None
        if method in ("complete_case", "naive"):
            fit = self.naive if method == "naive" else self.complete
        elif method in ("dummy", "dummy_interacted"):
            assert stated is not None
            design = self.dummy_design(method, stated, names)
            fit = self._fit({name: design[name] for name in names})
        else:
            proxy = Proxy(stated) if stated is not None else self._estimated
            proxy = proxies.tail_means(proxy, self.data) if method == "tail_mean" and stated is None else proxy
            design = self._design(namespace(self.x).where(self.x.side == 0, self.x.value, proxy.values))
            fit = self._gls(design, proxy) if method == "proxy" else self._fit(design)
        return fit, self._influence(fit, proxy)

    def influence(self, method: str, stated: np.ndarray | None, names: Sequence[str]) -> np.ndarray:
        """Each row's influence (k, n), from a new fit."""
        fit, influence = replace(self).fitted(method, stated, names)
        return fit.influence if influence is None else influence

    def first_step_status(self, method: str) -> Array:
        has_tobit = method in ("tail_mean", "proxy") and self.known_mean is None and self.assume == "normal"
        return self._tobit.solution.status if has_tobit else Status.CONVERGED.value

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
        covariance = sandwich(
            lambda rows: (naive.lever[:, rows] - complete.lever[:, rows]) * naive.residuals[rows], survey
        )
        return Contrast("naive", self.coefficients(naive), self.coefficients(complete), covariance, survey.df)

    def _design(self, x: np.ndarray) -> NamedColumns:
        columns = self.sample.design("gamma") | {self.regressor: x}
        return {name: columns[name] for name in self.sample.order}

    def _fit(self, design: NamedColumns, factor: np.ndarray | float = 1.0) -> LinearFit:
        data, weights = self.data, self.data.survey.weights * factor
        if not self.sample.model.endogenous:
            return least_squares(data.y.value, design, weights)
        instruments = self.sample.design("theta")
        fitted = self.x.value - least_squares(self.x.value, instruments, weights).residuals
        if not is_traced(fitted) and redundant(
            *compress_columns(self.sample.design("gamma") | {self.regressor: fitted}, weights)
        ):
            raise IdentificationError(f"The instruments add nothing to the controls in explaining {self.regressor!r}.")
        return least_squares(data.y.value, design, weights, instruments)

    @cached_property
    def _tobit(self) -> LikelihoodFit:
        return fit_model(self.sample, replace(self.sample.model, explains_outcome=False))

    @cached_property
    def _estimated(self) -> Proxy:
        require_large_groups(self.sample.specification, self.data, len(self.x.value), "normal")
        if self.assume == "independent":
            return proxies.independent_proxy(self.sample)
        return proxies.normal_proxy(self._tobit)

    def source(self, method: str) -> str:
        """Where the mean of the hidden values comes from, in words."""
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
        xp = namespace(factor)
        weights, columns = self.data.survey.weights * factor, xp.array(list(design.values()))
        common = square_root(proxy.influence @ proxy.influence.T).T @ proxy.slopes
        common *= self.complete.coefficient(self.regressor) / self.complete.variance**0.5
        # By Woodbury's identity, GLS is two-stage least squares with these instruments.
        shared = xp.linalg.solve(np.eye(len(common)) + common * weights @ common.T, common * weights @ columns.T)
        instruments = dict(zip(design, columns - shared.T @ common, strict=True))
        return least_squares(self.data.y.value, design, weights, instruments)

    def _gls_weights(self, design: NamedColumns, proxy: Proxy) -> np.ndarray:
        """σ² over the variance of each row's disturbance, which is β² Var(x) + σ² where x is hidden (14)."""
        data, variance = self.data, self.complete.variance
        hidden, xp = self.x.side != 0, namespace(self.x)
        if proxy.variance is None:
            excess = xp.average(self._fit(design).residuals ** 2, weights=data.survey.weights * hidden) - variance
        else:
            excess = self.complete.coefficient(self.regressor) ** 2 * proxy.variance
        return variance / (variance + xp.where(hidden, xp.maximum(excess, 0.0), 0.0))

    def _influence(self, fit: LinearFit, proxy: Proxy | None) -> np.ndarray | None:
        data = self.data
        if proxy is None or proxy.slopes is None or proxy.influence is None:
            return None
        if data.survey.cov_type == "hessian":
            raise OptionError('cov_type="hessian" cannot allow for an estimated first step. Use "robust".')
        influence = fit.response_to(self.regressor, proxy.slopes * (self.x.side != 0)) @ proxy.influence
        influence += fit.influence
        return influence

    def coefficients(self, fit: LinearFit, influence: np.ndarray | None = None) -> Coefficients:
        return Coefficients(fit.names, fit.estimates, fit.covariance(self.data.survey, influence))

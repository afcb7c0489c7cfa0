"""The outcome's mean in any row, averaged over what the row hides, with its slopes in the parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.core.likelihood.hidden_values import OutcomeMean, OutcomeVariance
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.scaling import Scaling
from censjax.errors import OptionError
from censjax.inputs.censored.observations import Observations
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.predictions import in_each_row, require_an_average
from censjax.results.censored.quantile import QuantileFit
from censjax.results.predictions import NO_NOISE, Link, Predicted, Wanted
from censjax.runtime.kernels import block_scores, block_values
from censjax.runtime.reduction import Reduction

_STEP = 1e-5


@dataclass(frozen=True)
class MeanModel:
    """A model's parameters in internal units. It needs none of the fitted rows.

    Attributes:
        covariance: gives that of the parameters, which can take a pass over the rows.
        law: the name by which predictions are marked.
        inflation: the factor on the error's variance that allows for the fitted coefficients. None if there is no
            normal error.
        points, seed: of the integrals.
    """

    model: Model
    layout: ParameterLayout
    scaling: Scaling
    params: np.ndarray
    covariance: Callable[[], np.ndarray]
    law: str
    inflation: float | None = None
    points: int = 32
    seed: int = 0

    @classmethod
    def of(cls, fit: LikelihoodFit, law: str) -> "MeanModel":
        model, inflation, quantile = fit.model, None, isinstance(fit, QuantileFit)
        if model.family.has_units and model.error_law.size == 1 and not quantile:
            inflation = fit.rows_used / max(fit.rows_used - len(fit.sample.order), 1) if fit.is_regression else 1.0
        # A quantile's further curves only protect the formula's coefficients, and are no part of a prediction.
        indices = fit.layout.indices
        indices = tuple(index for index in indices if index.name != "curves") if quantile else indices
        layout = replace(fit.layout, indices=indices)
        own = slice(layout.size)
        parts = fit.sample.scaling, fit.solution.params[own], lambda: fit.covariance[own, own]
        return cls(model, layout, *parts, law, inflation, fit.points, fit.seed)

    @classmethod
    def joined(cls, free: LikelihoodFit, law: LikelihoodFit, name: str) -> "MeanModel":
        """The outcome's equation of a fit that needs no law, over the regressors' law of another."""
        both, own = _Joined(free, law), cls.of(free, name)
        params = both.params(np.r_[free.solution.params, law.solution.params])
        parts = law.model, law.layout, own.scaling, params, lambda: both.covariance
        return cls(*parts, name, own.inflation, law.points, law.seed)

    def predicted(self, data: Observations, reduction: Reduction, wanted: Wanted) -> Predicted:
        model, scaling = self.model, self.scaling
        if model.law:
            require_an_average(model, data)
        if wanted.noise and self.inflation is None:
            raise OptionError(NO_NOISE)
        parts = self.layout.split(self.params)
        params = self.layout.join(parts | {"gamma": parts["gamma"] + scaling.y_fit})

        def evaluate(function: Callable, params: np.ndarray, kernel: Callable = block_values) -> np.ndarray:
            def where_known(row: Row) -> Callable | None:
                return function(row) if model.law or not row.hidden else None

            return in_each_row(self, data, reduction, where_known, params, kernel=kernel)

        means = scaling.y_scale * evaluate(OutcomeMean, params).ravel()
        found = Predicted(data.survey.kept, data.survey.labels, means, data.y, link=Link.of(model.family), law=self.law)
        if wanted.slopes:
            slopes = scaling.y_scale * evaluate(OutcomeMean, params, _slopes)
            found = found._replace(slopes=slopes * np.ones(self.layout.size), covariance=self.covariance())
        if wanted.noise:
            variances = evaluate(OutcomeVariance, self.params).ravel()
            found = found._replace(noise=self.inflation * scaling.y_scale**2 * variances)
        return found


def _slopes(function: Callable, layout: ParameterLayout, params: np.ndarray, block: Block) -> np.ndarray:
    return block_scores(function, layout, params, block._replace(weights=np.ones_like(block.weights))).T


@dataclass(frozen=True)
class _Joined:
    """Two fits of one sample, whose estimates are correlated."""

    free: LikelihoodFit
    law: LikelihoodFit

    def params(self, both: np.ndarray) -> np.ndarray:
        """From those of the free fit and then those of the law. A quantile is moved to the mean."""
        free, law = self.free, self.law
        own, others = free.layout.split(both[: free.layout.size]), law.layout.split(both[free.layout.size :])
        if isinstance(free, QuantileFit):
            own["gamma"] = (
                own["gamma"] - _error_quantile(law, others, free.level) * law.sample.scaling.constants["gamma"]
            )
        return law.layout.join(others | own)

    @cached_property
    def covariance(self) -> np.ndarray:
        free, law, size = self.free, self.law, self.free.layout.size
        setting = free.likelihood.setting if isinstance(free, QuantileFit) else {}

        def influence(row: Row, block: Block) -> np.ndarray:
            scores = np.zeros((size, len(block.weights)))
            if not row.hidden:
                own = free.likelihood.row(Pattern((False,) * law.model.regressors, row.outcome_hidden))
                scores = free.scores(own, free.adapted(block).sharing(setting))
            return np.vstack([free.inverse @ scores, law.inverse @ law.scores(row, block)])

        plain = law.meat(law.likelihood.each_block(influence))
        # The free fit keeps the covariance that it reports, and the law its regression on that fit.
        lean = plain[size:, :size] @ np.linalg.pinv(plain[:size, :size], hermitian=True)
        through = np.vstack([np.eye(size), lean])
        left = linalg.block_diag(np.zeros((size, size)), plain[size:, size:] - lean @ plain[:size, size:])
        both = np.r_[free.solution.params, law.solution.params]
        steps = _STEP * np.eye(len(both))
        jacobian = np.transpose([self.params(both + step) - self.params(both - step) for step in steps]) / (2 * _STEP)
        return jacobian @ (through @ free.covariance @ through.T + left) @ jacobian.T


def _error_quantile(fit: LikelihoodFit, parts: dict[str, np.ndarray], level: float) -> float:
    """In internal units, and at the mean of the error's log standard deviation."""
    from scipy import optimize

    traits = list(np.ravel(numbered(parts, "trait_e")))
    log_weights, (shifts,), (log_ratios,) = fit.model.error_law.components(traits, 1)

    def excess(error: float) -> float:
        return np.sum(np.exp(log_weights) * special.ndtr((error - shifts) / np.exp(log_ratios))) - level

    log_sd = parts["log_sigma_e"] @ fit.sample.scaling.constant(fit.layout["log_sigma_e"])
    return optimize.brentq(excess, -FAR, FAR) * np.exp(log_sd)

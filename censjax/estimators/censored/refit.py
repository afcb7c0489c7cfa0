"""Runs `mle` and `ols` again on traced rows, through the code that fitted them."""

from dataclasses import dataclass, replace

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.solve.newton import Status
from censjax.estimators.censored.fitting import fit_again
from censjax.estimators.censored.flexible import fit_flexible
from censjax.estimators.censored.quantile import quantile_again
from censjax.estimators.censored.treatments import Treatments
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.traced_sample import Records, read_traced, traced_sample
from censjax.inputs.survey import Survey
from censjax.inputs.traced.table import TracedDesign, TracedTable
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.censored.flexible_tables import outcome_estimates
from censjax.results.censored.quantile import QuantileFit
from censjax.results.refit import Refitted


@dataclass(frozen=True)
class _CensoredRecipe:
    """`lawless` says whether the estimator takes any regressor's hidden values as they come, with no law for them."""

    sample: Sample
    lawless: bool

    @property
    def survey(self) -> Survey:
        return self.sample.data.survey

    def own(self) -> Records:
        self.sample.reduction.require_whole("A refit")
        return Records.of(self.sample, self.sample.data)

    def encode(self, table: TracedTable, design: TracedDesign) -> tuple[Records, Survey]:
        data, _ = read_traced(self.sample, table, design, self.lawless)
        return Records.of(self.sample, data), data.survey


@dataclass(frozen=True)
class LikelihoodRecipe(_CensoredRecipe):
    """Complete cases, a quantile, or the likelihood under a law."""

    fit: LikelihoodFit

    def estimate(self, records: Records, survey: Survey) -> Refitted:
        quantile = self.fit if isinstance(self.fit, QuantileFit) else None
        sample, collinear = traced_sample(
            self.sample, records, survey, self.lawless, differentiate_units=bool(quantile)
        )
        fit = quantile_again(quantile, sample) if quantile else fit_again(self.fit, sample)
        found = fit.coefficients
        return Refitted(found.estimates, found.covariance, _unless(collinear, fit.solution.status), fit.rows_used)


@dataclass(frozen=True)
class FlexibleRecipe(_CensoredRecipe):
    """The flexible laws with their penalties, and then the regression on the means."""

    fit: FlexibleFit

    def estimate(self, records: Records, survey: Survey) -> Refitted:
        sample, collinear = traced_sample(
            self.sample, records, survey, False, differentiate_units=True, by_pattern=True
        )
        fit, solution = fit_flexible(sample, self.fit)
        found = outcome_estimates(fit)
        covariance = fit.covariance(found.gradient, found.direct)
        return Refitted(found.values, covariance, _unless(collinear, solution.status), sample.moments.rows)


@dataclass(frozen=True)
class LeastSquaresRecipe(_CensoredRecipe):
    """`treatments` holds the options, `stated` what the method read from the table, and `names` its regressors."""

    treatments: Treatments
    method: str
    stated: Array | None
    names: tuple[str, ...]

    def own(self) -> tuple[Records, Array | None]:  # type: ignore[override]
        return super().own(), self.stated

    def encode(self, table: TracedTable, design: TracedDesign) -> tuple[tuple[Records, Array | None], Survey]:  # type: ignore[override]
        data, selection = read_traced(self.sample, table, design, self.lawless)
        stated = replace(self.treatments, sample=replace(self.sample, data=data)).stated(self.method, selection)
        return (Records.of(self.sample, data), stated), data.survey

    def estimate(self, arrays: tuple[Records, Array | None], survey: Survey) -> Refitted:
        treatments = replace(self.treatments, sample=traced_sample(self.sample, arrays[0], survey, self.lawless)[0])
        fit, influence = treatments.fitted(self.method, arrays[1], self.names)
        status = _unless(fit.collinear, treatments.first_step_status(self.method))
        return Refitted(fit.estimates, fit.covariance(survey, influence), status, fit.rows)


def _unless(collinear: Array, status: Array) -> Array:
    return jnp.where(collinear, Status.NOT_IDENTIFIED.value, status)

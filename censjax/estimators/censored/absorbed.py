"""Chooses how `mle`, `ols` and their tests treat a formula's effects, and labels the fits that absorb them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.families.gaussian import Gaussian
from censjax.core.likelihood.families.poisson import Poisson
from censjax.errors import FormulaError, IdentificationError
from censjax.estimators.censored.treatments import METHODS, Treatments
from censjax.estimators.effects.panel import Panel
from censjax.estimators.least_squares import least_squares, sandwich
from censjax.inputs.censored.incidental import outnumber
from censjax.inputs.censored.sample import Sample, assemble
from censjax.inputs.censored.specification import Specification
from censjax.inputs.censored.variables import Bracket
from censjax.inputs.formula.syntax import Effect, parse_formula
from censjax.inputs.limits import MAX_LEVELS
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table
from censjax.results.absorbed import AbsorbedMLEResult, AbsorbedOLSResult
from censjax.results.coefficients import Coefficients
from censjax.results.contrast import Contrast


def can_absorb(method: str, known_mean: float | str | None) -> bool:
    """The other methods of `ols` need dummies: for a first step, for GLS weights, or to interact with censoring."""
    return method not in ("proxy", "dummy_interacted") and (method != "tail_mean" or known_mean is not None)


def absorbing(specification: Specification, moved: tuple[Effect, ...] = ()) -> Specification:
    """The same model, whose designs leave out the formula's effects and those `moved` there from its regressors."""
    options = specification.options
    effects = tuple(dict.fromkeys([*parse_formula(options.formula).effects, *moved]))
    return Specification(replace(options, absorbed=effects), specification.encoder.scope)


def absorbed_mle(
    specification: Specification,
    table: Table,
    survey: SurveyOptions,
    dist: str = "auto",
    allow_unconverged: bool = False,
    moved: tuple[Effect, ...] = (),
) -> AbsorbedMLEResult | None:
    """None if this fit needs a dummy for each level, which only large groups allow."""
    specification = absorbing(specification, moved)
    if not _needs_no_law(specification, dist):
        return None
    panel, family = Panel.of(specification, table, survey), specification.family
    data, lawless = panel.data, "free" if specification.count else "none"
    if not data.y.hidden.any():
        method, members = panel.linear() if family.has_units else panel.nonlinear(allow_unconverged)
    elif dist == "auto" and _suits_trimming(panel):
        (method, members), lawless = panel.trimmed(allow_unconverged), "free"
    else:
        return None
    if moved:
        names = " and ".join(":".join(effect) for effect in moved)
        members["notes"] += (f"Dummies for the small groups of {names} would bias this fit, so they are absorbed.",)
    marked = [data.names[j] for j in specification.marked]
    return AbsorbedMLEResult(
        title=f"{family.title}{' with censored data' * bool(marked)}, by {method}",
        family=specification.options.family,
        regressors=data.names[:-1],
        dist=lawless,
        reason="that assumes nothing about the hidden values or the effects",
        automatic=dist == "auto",
        components=0,
        mixed=False,
        boundary=False,
        integration="exact",
        _columns_of=panel.regressors(specification.options.as_recorded),
        _equations={},
        _integration_error=np.zeros(len(members["_coefficients"].names)),
        _censoring=pd.DataFrame(index=marked),
        _estimator="naive"
        if specification.options.as_recorded
        else method + ", complete cases" * (not data.complete.all()),
        **members,
    )._replicated()


def absorbed_default(
    specification: Specification, table: Table, survey: SurveyOptions, **changes: Any
) -> AbsorbedMLEResult | None:
    """`absorbed_mle` with the default's controls for limits, and these other changes to the model's options."""
    options = replace(specification.options, hold_limits=True, **changes)
    return absorbed_mle(Specification(options, specification.encoder.scope), table, survey)


@dataclass(frozen=True)
class LeastSquaresWithin:
    """As `Treatments`, for the methods that have no first step."""

    panel: Panel
    substitute: float | str | None = None
    known_mean: float | str | None = None

    @classmethod
    def of(cls, specification: Specification, table: Table, survey: SurveyOptions, *given: Any) -> "LeastSquaresWithin":
        if specification.count in specification.marked:
            raise FormulaError("Least squares has no consistent form for a censored outcome. Use mle.")
        return cls(Panel.of(absorbing(specification), table, survey), *given)

    def result(self, method: str) -> AbsorbedOLSResult:
        panel, design, regressor = self.panel, None, ", ".join(self.panel.data.names[:-1])
        if method not in ("complete_case", "naive") and not panel.data.complete.all():
            design = {
                name: column
                for name, column in self._treatments.stated_design(method, panel.selection).items()
                if name != "Intercept"
            }
        return AbsorbedOLSResult(
            title=f"Regression{' with censored data' * bool(regressor)}, by least squares",
            regressor=regressor,
            method=method,
            description=METHODS[method],
            _regressors=panel.regressors(
                method == "naive", tuple(name for name in design or () if name not in panel.columns)
            ),
            **panel.linear(design, method == "complete_case").members,
        )._replicated()

    def bias_contrast(self) -> Contrast:
        """The naive fit against complete cases, for the columns that vary in both."""
        panel, fits, coefficients = self.panel, [], []
        everyone, complete = panel.rows(False), panel.rows(True)
        design = {name: panel.columns[name] for name in panel.varying(complete, panel.columns)[0]}
        for rows in (everyone, complete):
            (columns, within), survey = panel.varying(rows, design), rows.survey
            fits.append(fit := least_squares(within(rows.pick(panel.data.y.value)), columns, survey.weights))
            coefficients.append(Coefficients(fit.names, fit.estimates, fit.covariance(survey)))
        gap, survey = fits[0].lever.copy(), everyone.survey
        gap[:, complete.survey.kept[survey.kept]] -= fits[1].lever
        covariance = sandwich(gap * fits[0].residuals, survey) * survey.inflation(fits[0].rows, len(design))
        return Contrast("naive", coefficients[0], coefficients[1], covariance, survey.df)

    @cached_property
    def _treatments(self) -> Treatments:
        specification, data = self.panel.specification, self.panel.data
        if not isinstance(sample := assemble(specification, data, "free"), Sample):
            raise IdentificationError(f"{sample.column!r} predicts {sample.what} perfectly. Remove it, or those rows.")
        return Treatments(sample, self.substitute, self.known_mean)


def _needs_no_law(specification: Specification, dist: str) -> bool:
    """Whether the fit is of a mean, and needs no law for any regressor."""
    options, family = specification.options, specification.family
    if not (type(family) in (Gaussian, Poisson) or isinstance(family, Binary)):
        return False
    if specification.endogenous or options.error_variance is not None or options.missing == "keep":
        return False
    brackets = any(isinstance(specification.markers[j], Bracket) for j in range(specification.count))
    default = dist == "auto" and (options.as_recorded or not brackets)
    return default or dist == "free" or (dist == "normal" and not specification.markers)


def _suits_trimming(panel: Panel) -> bool:
    """A few large groups get dummies and the usual quantile regression, which lets the errors differ within a group."""
    specification, data = panel.specification, panel.data
    if (
        not specification.family.has_units
        or specification.count in specification.mixed
        or specification.options.independent
    ):
        return False
    if (data.y.radius > 0).any() or not data.limits[-1] or np.isnan(np.array(data.ends(-1))).any():
        return False
    levels, rows = panel.effects.first.size, int(data.complete.sum())
    return levels > MAX_LEVELS or outnumber(levels, rows)

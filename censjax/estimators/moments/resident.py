"""Fits linear or efficient moments on an accelerator, from which only small matrices and a subsample come back.

The result holds nothing on the device. What a summary shows is computed there at once. Anything that needs each row,
such as its influence, repeats the fit on the host when it is first asked for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from censjax.core.arrays import on_accelerator
from censjax.core.sel.missing import Missing
from censjax.core.sel.problem import SELProblem
from censjax.estimators.moments.baseline import Baseline
from censjax.estimators.moments.curves import SEARCH_ROWS
from censjax.estimators.moments.labelling import linear_result
from censjax.estimators.moments.linear import LinearFit, fit_linear
from censjax.estimators.moments.nuisance import NuisanceOptions
from censjax.estimators.moments.refit import LinearRecipe
from censjax.estimators.moments.systems import Systems
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.traced_model import MomentColumns
from censjax.results.moments.ratios import Ratios
from censjax.results.moments.result import SELResult
from censjax.results.moments.state import Overlap
from censjax.results.result import Test
from censjax.runtime.passes import in_one_block


def suits_device(data: MomentData, options: NuisanceOptions) -> bool:
    """Few rows would all come back for the search of curves, and kernels and replicates place their own work."""
    plain = options.nuisance != "kernel" and not data.survey.replicates
    return on_accelerator() and len(data.observed) > SEARCH_ROWS and plain


def fit_on_device(model: LinearModel, data: MomentData, options: NuisanceOptions, efficient: bool) -> SELResult:
    survey, host = data.survey, _HostFit(model, data, options, efficient)
    columns, weights, clusters = _uploaded((MomentColumns.of(model, data), survey.weights, survey.clusters))
    with in_one_block():
        held, rows = columns.in_place_of(model, data, replace(survey, weights=weights, clusters=clusters))
        fit = fit_linear(Systems.of(held, rows, options), efficient)
        result, baseline, nuisance = linear_result(fit, options), Baseline(fit.systems, fit), fit.systems.nuisance
        two_stage = baseline.two_stage if model.endogenous else None
        checks = ResidentChecks(
            _Summarised(fit.ratios, fit.overidentification_test(), host.fit),
            baseline.first_stage,
            _Summarised(two_stage.ratios, None, host.two_stage) if two_stage else None,
            baseline.when_weak,
            host.baseline,
        )
        response = nuisance and _Response(nuisance.overlap, host)
    assert isinstance(result._recipe, LinearRecipe)
    return replace(
        result,
        _state=replace(result._state, model=model, data=data, response=response, checks=checks),
        _survey=replace(result._survey, weights=survey.weights, clusters=survey.clusters),
        _recipe=replace(result._recipe, model=model, data=data),
    )


def _uploaded(tree: tuple) -> tuple:
    """An array that stands in several places goes once."""
    distinct = jax.device_put({id(leaf): leaf for leaf in jax.tree.leaves(tree)})
    return jax.tree.map(lambda leaf: distinct[id(leaf)], tree)


@dataclass(frozen=True)
class _HostFit:
    model: LinearModel
    data: MomentData
    options: NuisanceOptions
    efficient: bool

    @cached_property
    def _found(self) -> Baseline:
        fit = fit_linear(Systems.of(self.model, self.data, self.options), self.efficient)
        return Baseline(fit.systems, fit)

    def baseline(self) -> Baseline:
        return self._found

    def fit(self) -> LinearFit:
        assert self._found.fit is not None
        return self._found.fit

    def two_stage(self) -> LinearFit:
        assert self._found.two_stage is not None
        return self._found.two_stage


class _Response(NamedTuple):
    overlap: Overlap
    host: _HostFit

    @property
    def missing(self) -> Missing:
        nuisance = self.host.fit().systems.nuisance
        assert nuisance is not None
        return nuisance.missing


class _Summarised(NamedTuple):
    """A `ClosedForm`."""

    ratios: Ratios
    test: Test | None
    on_host: Callable[[], LinearFit]

    @property
    def influence(self) -> np.ndarray:
        return self.on_host().influence

    def plain_influence(self) -> np.ndarray:
        return self.on_host().plain_influence()

    def overidentification_test(self) -> Test | None:
        return self.test

    def validation_covariance(self) -> np.ndarray:
        return self.on_host().validation_covariance()


class ResidentChecks(NamedTuple):
    """The `LinearChecks` of a fit that was made on a device."""

    fit: _Summarised
    first_stage: dict[str, float]
    two_stage: _Summarised | None
    when_weak: Ratios | None
    on_host: Callable[[], Baseline]

    def conditional_problem(self) -> SELProblem:
        return self.on_host().conditional_problem()

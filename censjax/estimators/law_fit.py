"""Maximises the likelihood of a prepared sample under a law for its regressor, with the Python driver."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from censjax.core.arrays import on_accelerator, to_numpy
from censjax.core.assembler import Layout, RowFunction
from censjax.core.inference.sandwich import bread, flat_directions, meat
from censjax.core.likelihood import Group, Likelihood
from censjax.core.normal_model import (
    hidden_regressor_row,
    hidden_row,
    normal_layout,
    outcome_row,
    seen_regressor_row,
    seen_row,
)
from censjax.core.normal_search import (
    FLAT,
    at_boundary,
    climb,
    starting_values,
    well_inside,
    without_independent_censoring,
)
from censjax.core.solve.newton import Solution, maximise_sum, with_secant_hessian
from censjax.core.solve.solvers import Solver, approach
from censjax.core.stacked import StackedLikelihood
from censjax.inputs.censored_sample import CensoredSample
from censjax.results.result import Coefficients

_PILOT_BLOCKS = 6
# A pilot is off by its sampling error anyway, so its tolerance is this much looser.
_ROUGHLY = 1e9
# The last secant step, which is not checked, gains more than this factor.
_NEARLY = 300
_climb_on_device = jax.jit(climb, static_argnames="layout")


@dataclass(frozen=True)
class LikelihoodFit(ABC):
    """A solution in internal units, for a sample whose `data` have a `survey` and an `order` of coefficients."""

    sample: Any
    likelihood: Likelihood
    solution: Solution

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    @cached_property
    def inverse(self) -> np.ndarray:
        return bread(self.solution.derivatives.hessian, FLAT)

    @cached_property
    def covariance(self) -> np.ndarray:
        """(p, p) of the kind that the user asked for."""
        survey = self.sample.data.survey
        if survey.cov_type == "hessian":
            return self.inverse
        return self.inverse @ self.meat(self.sandwich_scores()) @ self.inverse

    def sandwich_scores(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self.likelihood.scores(self.solution.params)

    def meat(self, scores: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """The variance of a sum over the sample's rows, given this host's blocks of terms."""
        return meat(scores, self.sample.data.survey.clusters, self.likelihood.total)

    @property
    @abstractmethod
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and Jacobian that give the outcome equation's coefficients, in the user's order and units."""

    @property
    def coefficients(self) -> Coefficients:
        offset, jacobian = self.outcome_map
        estimates = offset + jacobian @ self.solution.params
        return Coefficients(self.sample.data.order, estimates, jacobian @ self.covariance @ jacobian.T)


@dataclass(frozen=True)
class LawFit(LikelihoodFit):
    """A fit with one censored regressor. At the `boundary` η is parked at infinity."""

    sample: CensoredSample
    boundary: bool = False

    @property
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        data, places = self.sample.data, self.layout.split(np.arange(self.layout.size))
        place_of = dict(
            zip((data.regressor, *data.equations["gamma"]), (*places["beta"], *places["gamma"]), strict=True)
        )
        chosen = [place_of[name] for name in data.order]
        offset, jacobian = self.sample.scaling.restoring(self.layout)
        return offset[chosen], jacobian[chosen]

    @property
    def loglik(self) -> float:
        """In the data's units. Under the free law it is that of y given x, over the seen rows."""
        rows, seen, _ = self.sample.size
        counts = (rows, seen) if "theta" in self.layout.slices else (seen, 0.0)
        return float(self.solution.derivatives.value + self.sample.scaling.log_jacobian(*counts))


def fit_normal(sample: CensoredSample, solver: Solver = "newton") -> LawFit:
    return _fit(sample, _layout(sample), seen_row, hidden_row, solver=solver)


def fit_free(sample: CensoredSample, solver: Solver = "newton") -> LawFit:
    """The complete-case fit."""
    return _fit(sample, _layout(sample).only("beta", "gamma", "log_sigma_e"), outcome_row, solver=solver)


def fit_regressor(sample: CensoredSample) -> LawFit:
    """The normal law of x on its own, without the outcome."""
    return _fit(sample, _layout(sample).only("theta", "eta", "log_sigma_v"), seen_regressor_row, hidden_regressor_row)


def fit_from(sample: CensoredSample, likelihood: Likelihood, start: np.ndarray, near: bool = False) -> LawFit:
    """Climb from `start`. A mixed model ends at the boundary if that is where its maximum lies."""
    layout, rows = likelihood.layout, sample.size.rows
    fit = LawFit(sample, likelihood, search(likelihood, start, rows, near))
    if "eta" not in layout.slices or well_inside(layout, fit.solution):
        return fit
    constant = sample.scaling.constants[sample.designs["eta"]]
    bound_only = search(likelihood, without_independent_censoring(layout, start, constant), rows)
    return LawFit(sample, likelihood, bound_only, True) if at_boundary(layout, fit.solution, bound_only) else fit


def search(likelihood: Likelihood, start: np.ndarray, rows: int, near: bool = False) -> Solution:
    """Climb from `start`. Unless that is `near` the maximum, a large sample takes its early steps on a subsample."""
    layout = likelihood.layout
    if not near and (likelihood.source or likelihood.block_count > 4 * _PILOT_BLOCKS):
        blocks = int(np.clip(likelihood.block_count // 20, _PILOT_BLOCKS, 4 * _PILOT_BLOCKS))
        pilot = climb(likelihood.thinned(blocks), layout, start, _ROUGHLY * rows)
        # What a subsample leaves undetermined may have run off to a plateau, from which no step leads back.
        if pilot.converged:
            lost = flat_directions(pilot.derivatives.hessian, FLAT * rows)
            start = pilot.params + lost @ (start - pilot.params)
            if not lost.any() and _gradients_pay(likelihood):
                cheap = with_secant_hessian(likelihood.first_order, pilot.derivatives.hessian)
                start = maximise_sum(cheap, start, None, _NEARLY * rows, max_steps=8, radius=1.0).params
    if on_accelerator() and not likelihood.source:
        return to_numpy(_climb_on_device(StackedLikelihood.of(likelihood), layout, start, rows))
    return climb(likelihood, layout, start, rows)


def _gradients_pay(likelihood: Likelihood) -> bool:
    """Whether Hessians cost so much more than gradients that it is worth compiling those for each group."""
    layout = likelihood.layout
    directions = sum(1 if index.design else index.size for index in layout.indices)
    costly = layout.size >= 24 or directions >= 4 * max(len(likelihood.groups), 2)
    on_one_cpu = not (likelihood.source or likelihood.sharded or on_accelerator())
    return on_one_cpu and costly and likelihood.block_count > 8 * _PILOT_BLOCKS


def head_start(solver: Solver, likelihood: Likelihood, start: np.ndarray, rows: int) -> np.ndarray:
    """Where another solver leaves off, for Newton's method to confirm."""
    if isinstance(solver, str) and solver == "newton":
        return start
    likelihood.require_whole("A solver other than Newton's")
    return approach(solver, StackedLikelihood.of(likelihood), start, None, rows)


def first_guess(sample: CensoredSample, layout: Layout) -> np.ndarray:
    return starting_values(layout, sample.designs, sample.all_moments, sample.seen_moments)


def _layout(sample: CensoredSample) -> Layout:
    return normal_layout(sample.designs, {name: len(design) for name, design in sample.all_moments.designs.items()})


def _fit(sample: CensoredSample, layout: Layout, *rows: RowFunction, solver: Solver = "newton") -> LawFit:
    likelihood = Likelihood(layout, tuple(map(Group, rows, (sample.seen, sample.hidden))))
    return fit_from(sample, likelihood, head_start(solver, likelihood, first_guess(sample, layout), sample.size.rows))

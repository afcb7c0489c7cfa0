"""Maximises the normal likelihood of a prepared sample, with the Python driver."""

from dataclasses import dataclass

import numpy as np

from censjax.core.assembler import Layout
from censjax.core.likelihood import Group, Likelihood
from censjax.core.newton import Solution
from censjax.core.normal_model import hidden_row, normal_layout, seen_row
from censjax.core.normal_search import (
    FLAT,
    at_boundary,
    climb,
    starting_values,
    without_independent_censoring,
)
from censjax.core.sandwich import bread, flat_directions
from censjax.inputs.censored_sample import CensoredSample

_PILOT_BLOCKS = 6


@dataclass(frozen=True)
class NormalFit:
    """A solution in internal units. At the `boundary` η is parked at infinity."""

    likelihood: Likelihood
    solution: Solution
    boundary: bool


def fit_normal(sample: CensoredSample) -> NormalFit:
    sizes = {name: len(design) for name, design in sample.all_moments.designs.items()}
    layout = normal_layout(sample.designs, sizes)
    likelihood = Likelihood(layout, (Group(seen_row, sample.seen), Group(hidden_row, sample.hidden)))
    start = starting_values(layout, sample.designs, sample.all_moments, sample.seen_moments)
    rows = len(sample.data.y)

    solution = search(likelihood, start, rows)
    if "eta" not in sample.designs or _well_inside(layout, solution):
        return NormalFit(likelihood, solution, False)
    constant = sample.scaling.constants[sample.designs["eta"]]
    bound_only = search(likelihood, without_independent_censoring(layout, start, constant), rows)
    boundary = bool(at_boundary(layout, solution, bound_only))
    return NormalFit(likelihood, bound_only if boundary else solution, boundary)


def search(likelihood: Likelihood, start: np.ndarray, rows: int) -> Solution:
    """Climb from `start`, taking the early steps on a subsample if the sample is large."""
    layout = likelihood.layout
    if likelihood.block_count > 4 * _PILOT_BLOCKS:
        pilot = climb(likelihood.thinned(_PILOT_BLOCKS), layout, start, rows)
        # What a subsample leaves undetermined may have run off to a plateau, from which no step leads back.
        if pilot.converged:
            lost = flat_directions(pilot.derivatives.hessian, FLAT * rows)
            start = pilot.params + lost @ (start - pilot.params)
    return climb(likelihood, layout, start, rows)


def _well_inside(layout: Layout, solution: Solution) -> bool:
    """Whether η is so sharply determined that the bound-only fit cannot compete and need not be run."""
    if not solution.converged or flat_directions(solution.derivatives.hessian, FLAT).any():
        return False
    variances = np.diagonal(bread(solution.derivatives.hessian, FLAT))
    return bool(variances[layout.mask("eta")].max() < 0.05**2)

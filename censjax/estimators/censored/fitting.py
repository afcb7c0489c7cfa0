"""Maximises a sample's likelihood under a law, with integrals that are fine enough not to matter."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from censjax.core.likelihood.laws import Law
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.search import escape_masks, maximum
from censjax.core.solve.newton import Solution, maximise
from censjax.core.solve.solvers import Solver, approach
from censjax.errors import ConvergenceError
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.likelihood import Likelihood

# An error of this many standard errors adds a quarter of a percent to an estimate's variance.
_ALLOWED_ERROR = 0.05
_MOST_POINTS = 256
# The likelihood is unbounded as a component shrinks onto one value, so narrower ones than this are no estimate.
_LEAST_WIDTH = 0.05
_TRIAL_ROWS = 8192


def fit_model(sample: Sample, model: Model, solver: Solver = "newton", seed: int = 0) -> LikelihoodFit:
    """Fit a model with the normal or the free law, from the sample's starting values."""
    likelihood = sample.likelihood(model, seed=seed)
    start = likelihood.layout.join(sample.start)
    if not (isinstance(solver, str) and solver == "newton"):
        sample.reduction.require_whole("A solver other than Newton's")
        with jax.enable_x64(True):
            start = approach(solver, likelihood.stacked, start, None, sample.moments.rows)
    return _refined(_climb(sample, likelihood, start, seed))


def fit_law(normal: LikelihoodFit, law: Law, size: int | None) -> LikelihoodFit:
    """Fit the law's candidates in turn: up to that of this `size` or, if it is None, while they improve the BIC."""
    best, sample, moments = normal, normal.sample, normal.sample.moments
    for candidate in (candidate for candidate in law.candidates() if size is None or candidate.size <= size):
        likelihood = sample.likelihood(replace(best.model, law=candidate), normal.points, normal.seed)
        # Unequal weights inflate a likelihood ratio by their mean square.
        penalty = 0.5 * (likelihood.layout.size - best.layout.size) * np.log(moments.rows)
        penalty *= moments.square_weights / moments.rows
        grown = _grow(
            normal, best, likelihood, -np.inf if size else best.solution.derivatives.value + penalty, penalty / 2
        )
        if size and grown is None:
            raise ConvergenceError(
                f"No {law.title} of size {candidate.size} could be fitted: its components merge, shrink onto single "
                "values or are not told apart by the data. Ask for fewer components."
            )
        if grown is None:
            break
        best = grown
    return _refined(best)


def _climb(sample: Sample, likelihood: Likelihood, start: np.ndarray, seed: int, near: bool = False) -> LikelihoodFit:
    def search(trial: np.ndarray) -> Solution:
        return likelihood.search(trial, sample.moments.rows, near and np.array_equal(trial, start))

    solution, parked = maximum(search, likelihood.layout, sample.scaling, start)
    mixed = [j for j in likelihood.model.mixed if j in likelihood.model.variables]
    return LikelihoodFit(sample, likelihood, solution, tuple(np.array(mixed, dtype=int)[parked].tolist()), seed)


def _refined(fit: LikelihoodFit) -> LikelihoodFit:
    """Double the nodes until the integrals' error is small beside the standard errors."""
    while fit.solution.converged and any(row.approximate for row in fit.likelihood.rows):
        if (fit.integration_error <= _ALLOWED_ERROR * fit.coefficients.errors).all():
            break
        if fit.points >= _MOST_POINTS:
            raise ConvergenceError(
                f"The integrals over the hidden values are still too rough with {_MOST_POINTS} nodes: the outcome "
                "depends on them too sharply. Use a lower degree, fewer knots or fewer censored regressors."
            )
        finer = fit.sample.likelihood(fit.model, 2 * fit.points, fit.seed)
        fit = _climb(fit.sample, finer, fit.solution.params, fit.seed, near=True)
    return fit


def _grow(
    normal: LikelihoodFit, smaller: LikelihoodFit, likelihood: Likelihood, needed: float, slack: float
) -> LikelihoodFit | None:
    """Rank the starts by rough searches on a few blocks, and finish the best one that can reach `needed`."""
    sample, layout = smaller.sample, likelihood.layout
    trial = likelihood.thinned(-(-_TRIAL_ROWS // max(len(group.blocks[0].weights) for group in likelihood.groups)))
    least = _log_widths(sample, normal.likelihood, normal.solution.params) + np.log(_LEAST_WIDTH)
    starts, thinning = list(_starts(smaller, likelihood)), likelihood.block_count / trial.block_count

    def wide_enough(params: np.ndarray) -> bool:
        return bool((_log_widths(sample, likelihood, params) > least).all())

    def with_first_eta(params: np.ndarray) -> np.ndarray:
        # A search may have sent η to infinity, from which no step leads back.
        return np.where(escape_masks(layout).any(axis=0), starts[0], params)

    def tried(start: np.ndarray) -> tuple[float, np.ndarray]:
        found = _roughly(trial, start, thinning)
        if thinning > 1 or sample.reduction.source:
            params = with_first_eta(found.params)
            with np.errstate(all="ignore"):
                if (value := likelihood(params).value) >= likelihood(start).value:
                    return value, params
            # A subsample can mislead, as when it holds one row of a category that has its own variance.
            found = _roughly(likelihood, start)
        return found.derivatives.value, found.params

    for _, params in sorted((t for t in map(tried, starts) if wide_enough(t[1])), key=lambda t: -t[0]):
        rough = _roughly(likelihood, params)
        if not rough.derivatives.value >= needed - slack:
            return None
        fit = _climb(sample, likelihood, with_first_eta(rough.params), smaller.seed, near=True)
        if fit.solution.converged and wide_enough(fit.solution.params) and fit.solution.derivatives.value >= needed:
            return fit
    return None


def _starts(smaller: LikelihoodFit, likelihood: Likelihood) -> Iterator[np.ndarray]:
    model, layout, sample = likelihood.model, likelihood.layout, smaller.sample
    assert model.law is not None
    # The smaller fit may have parked η at infinity.
    parts = smaller.parts | {name: start for name, start in sample.start.items() if name.startswith("eta_")}
    scales = [layout[f"log_sigma_v_{j}"] for j in range(model.regressors)]
    for traits, changes in model.law.starts(np.ravel(numbered(parts, "trait_v")), len(scales)):
        moved = {
            i.name: parts[i.name] + change * sample.scaling.constant(i)
            for i, change in zip(scales, changes, strict=True)
        }
        yield layout.join(parts | moved | {f"trait_v_{t}": trait for t, trait in enumerate(traits)})


def _log_widths(sample: Sample, likelihood: Likelihood, params: np.ndarray) -> np.ndarray:
    """(K, C) the components' log standard deviations. Where those vary over the rows, these are at their mean."""
    model, layout, parts = likelihood.model, likelihood.layout, likelihood.layout.split(params)
    assert model.law is not None
    logs = [
        parts[i.name] @ sample.scaling.constant(i)
        for i in (layout[f"log_sigma_v_{j}"] for j in range(model.regressors))
    ]
    with np.errstate(all="ignore"):
        ratios = model.law.components(list(np.ravel(numbered(parts, "trait_v"))), len(logs)).log_ratios
    return np.reshape(logs, (-1, 1)) + np.reshape(ratios, (len(logs), -1))


def _roughly(likelihood: Likelihood, start: np.ndarray, thinning: float = 1.0) -> Solution:
    """Stop once a step gains little beside the BIC's penalty. A needless component would creep along a flat ridge."""
    return maximise(likelihood, start, tolerance=0.2 * thinning, max_steps=25, radius=1.0)

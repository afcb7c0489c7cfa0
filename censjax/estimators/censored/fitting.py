"""Maximises a sample's likelihood under a law, with integrals that are fine enough not to matter."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.assembler import Index
from censjax.core.likelihood.laws import NORMAL, Law
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.search import escape_masks, maximum
from censjax.core.solve.newton import Solution, Status, maximise
from censjax.core.solve.solvers import Solver, approach
from censjax.errors import ConvergenceError, OptionError
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.forks import computing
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
        with computing():
            start = approach(solver, likelihood.stacked, start, None, sample.moments.rows)
    # A linear regression on what is seen starts at its answer, from which a subsample could only lead away.
    seen = not any(row.hidden or row.outcome_hidden for row in likelihood.rows)
    solved = seen and model.family.has_units and model.family.latent_normal and not model.design("log_sigma_e")
    fit = _climb(sample, likelihood, start, seed, near=solved)
    return fit if likelihood.is_traced else _refined(fit)


def fit_again(fit: LikelihoodFit, sample: Sample) -> LikelihoodFit:
    """Fit traced rows with the same law and nodes. A mixture has several maxima, so it starts from the fit's."""
    likelihood, normal = replace(fit.likelihood, reduction=sample.reduction), sample.likelihood(sample.model)
    parts = sample.start
    if fit.model.is_mixture:
        parts = fit.parts | {name: start for name, start in sample.start.items() if name.startswith("eta_")}
    found = _climb(sample, likelihood, likelihood.layout.join(parts), fit.seed)
    solution, start = found.solution, normal.layout.join(sample.start)
    for whose in (whose for whose in "ve" if _law_and_scales(likelihood, whose)[0].size > 1):
        least = _log_widths(sample, normal, whose, start) + np.log(_LEAST_WIDTH)
        shrunk = (_log_widths(sample, likelihood, whose, solution.params) <= least).any()
        solution = solution.failing(shrunk, Status.NOT_IDENTIFIED)
    return replace(found, solution=solution)


def fit_law(normal: LikelihoodFit, law: Law, size: int | None) -> LikelihoodFit:
    """Give the law to the censored regressors, and then to the outcome's error. `size` is that of the first."""
    best, specification = normal, normal.sample.specification
    regressors = any(j < specification.count for j in specification.marked)
    error = specification.family.has_units and (specification.count in specification.marked or not regressors)
    if not (regressors or error):
        raise OptionError(
            f'dist="{law.name}" is a law for censored regressors or a continuous outcome, and there is neither.'
        )
    for place, whose in enumerate("v" * regressors + "e" * error):
        best = _best_candidate(best, law, None if place else size, whose)
    return _refined(best)


def _best_candidate(normal: LikelihoodFit, law: Law, size: int | None, whose: str) -> LikelihoodFit:
    """Fit the law's candidates in turn: up to that of this `size` or, if it is None, while they improve the BIC."""
    best, sample, moments = normal, normal.sample, normal.sample.moments
    for candidate in (candidate for candidate in law.candidates() if size is None or candidate.size <= size):
        model = replace(best.model, law=candidate) if whose == "v" else replace(best.model, error_law=candidate)
        likelihood = sample.likelihood(model, normal.points, normal.seed)
        # Unequal weights inflate a likelihood ratio by their mean square.
        penalty = 0.5 * (likelihood.layout.size - best.layout.size) * np.log(moments.rows)
        penalty *= moments.square_weights / moments.rows
        needed = -np.inf if size else best.solution.derivatives.value + penalty
        grown = _grow(normal, best, likelihood, whose, needed, penalty / 2)
        if size and grown is None:
            raise ConvergenceError(
                f"No {law.title} of size {candidate.size} could be fitted: its components merge, shrink onto single "
                "values or are not told apart by the data. Ask for fewer components."
            )
        if grown is None:
            break
        best = grown
    return best


def _climb(sample: Sample, likelihood: Likelihood, start: np.ndarray, seed: int, near: bool = False) -> LikelihoodFit:
    def search(trial: np.ndarray) -> Solution:
        return likelihood.search(trial, sample.moments.rows, near and np.array_equal(trial, start))

    if likelihood.is_traced:
        scaling, start = jax.lax.stop_gradient((sample.scaling, namespace(sample.scaling).asarray(start)))
        solution, _ = maximum(partial(likelihood.search, rows=sample.moments.rows), likelihood.layout, scaling, start)
        return LikelihoodFit(sample, likelihood, likelihood.followed(solution), (), seed)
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
    normal: LikelihoodFit, smaller: LikelihoodFit, likelihood: Likelihood, whose: str, needed: float, slack: float
) -> LikelihoodFit | None:
    """Rank the starts by rough searches on a few blocks, and finish the best one that can reach `needed`."""
    sample, layout = smaller.sample, likelihood.layout
    trial = likelihood.thinned(-(-_TRIAL_ROWS // max(len(group.blocks[0].weights) for group in likelihood.groups)))
    least = _log_widths(sample, normal.likelihood, whose, normal.solution.params) + np.log(_LEAST_WIDTH)
    starts, thinning = list(_starts(smaller, likelihood, whose)), likelihood.block_count / trial.block_count

    def wide_enough(params: np.ndarray) -> bool:
        return bool((_log_widths(sample, likelihood, whose, params) > least).all())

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


def _law_and_scales(likelihood: Likelihood, whose: str) -> tuple[Law, list[Index]]:
    """Those of the regressors' disturbances, "v", or of the outcome's error, "e"."""
    model, scales = likelihood.model, [i for i in likelihood.layout.indices if i.name.startswith(f"log_sigma_{whose}")]
    return model.error_law if whose == "e" else model.law or NORMAL, scales


def _starts(smaller: LikelihoodFit, likelihood: Likelihood, whose: str) -> Iterator[np.ndarray]:
    (law, scales), sample = _law_and_scales(likelihood, whose), smaller.sample
    # The smaller fit may have parked η at infinity.
    parts = smaller.parts | {name: start for name, start in sample.start.items() if name.startswith("eta_")}
    for traits, changes in law.starts(np.ravel(numbered(parts, f"trait_{whose}")), len(scales)):
        moved = {i.name: parts[i.name] + c * sample.scaling.constant(i) for i, c in zip(scales, changes, strict=True)}
        yield likelihood.layout.join(parts | moved | {f"trait_{whose}_{t}": trait for t, trait in enumerate(traits)})


def _log_widths(sample: Sample, likelihood: Likelihood, whose: str, params: np.ndarray) -> np.ndarray:
    """(K, C) the components' log standard deviations. Where those vary over the rows, these are at their mean."""
    (law, scales), parts = _law_and_scales(likelihood, whose), likelihood.layout.split(params)
    with np.errstate(all="ignore"):
        ratios = law.components([trait[0] for trait in numbered(parts, f"trait_{whose}")], len(scales)).log_ratios
    xp = namespace(params)
    levels = xp.array([[parts[i.name] @ sample.scaling.constant(i)] for i in scales])
    return levels + xp.array(ratios).reshape(len(scales), -1)


def _roughly(likelihood: Likelihood, start: np.ndarray, thinning: float = 1.0) -> Solution:
    """Stop once a step gains little beside the BIC's penalty. A needless component would creep along a flat ridge."""
    return maximise(likelihood, start, tolerance=0.2 * thinning, max_steps=25, radius=1.0)

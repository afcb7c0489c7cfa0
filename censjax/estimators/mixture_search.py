"""Grows a mixture of normals one component at a time, for any model of the regressors."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from censjax.core.assembler import Layout
from censjax.core.likelihood import Likelihood
from censjax.core.solve.newton import Solution, maximise
from censjax.errors import ConvergenceError
from censjax.estimators.law_fit import LikelihoodFit

MAX_COMPONENTS = 4

# The likelihood is unbounded as a component shrinks onto one value, so narrower ones than this are no estimate.
_LEAST_WIDTH = 0.05
# Ways to split a component in two. Each half has a weight, a shift and a width, relative to the whole.
_SPLITS = np.array(
    [
        [[0.5, -0.8, 0.6], [0.5, 0.8, 0.6]],
        [[0.7, -0.35, 0.6], [0.3, 0.8, 1.2]],
        [[0.7, 0.35, 0.6], [0.3, -0.8, 1.2]],
    ]
)
_TRIAL_ROWS = 8192

Fit = TypeVar("Fit", bound=LikelihoodFit)


class Traits(NamedTuple):
    """C components for K regressors, relative to the first: `logits` (C,), `shifts` and `log_ratios` (C, K)."""

    logits: np.ndarray
    shifts: np.ndarray
    log_ratios: np.ndarray

    def splits(self) -> Iterator[tuple["Traits", np.ndarray]]:
        """Split each component along each regressor, in each way. Also yields the change in log σv (K,)."""
        for c, (logit, shift, ratio) in enumerate(zip(*self, strict=True)):
            others = Traits(*(np.delete(trait, c, axis=0) for trait in self))
            for axis in np.eye(len(shift)):
                for weight, move, width in _SPLITS.transpose(0, 2, 1):
                    logits = np.r_[others.logits, logit + np.log(weight)]
                    shifts = np.r_[others.shifts, shift + np.outer(move, axis) * np.exp(ratio)]
                    ratios = np.r_[others.log_ratios, ratio + np.outer(np.log(width), axis)]
                    base = ratios[0]
                    yield Traits(logits - logits[0], (shifts - shifts[0]) * np.exp(-base), ratios - base), base


class Mixtures(Protocol, Generic[Fit]):
    """What the search needs to know of a model."""

    @property
    def normal(self) -> Fit: ...

    def likelihood(self, components: int) -> Likelihood: ...

    def starts(self, smaller: Fit, layout: Layout) -> Iterator[np.ndarray]: ...

    def log_widths(self, layout: Layout, params: np.ndarray) -> np.ndarray:
        """(C, K) the components' log standard deviations."""

    def fit(self, components: int, likelihood: Likelihood, start: np.ndarray) -> Fit: ...


def best_mixture(mixtures: Mixtures[Fit], count: int | None, rows: int, mean_square_weight: float) -> Fit:
    """The best fit found with `count` components or, if that is None, with as many as improve the BIC."""
    best = mixtures.normal
    for components in range(2, (count or MAX_COMPONENTS) + 1):
        likelihood = mixtures.likelihood(components)
        # Unequal weights inflate a likelihood ratio by their mean square.
        penalty = 0.5 * (likelihood.layout.size - best.layout.size) * np.log(rows) * mean_square_weight
        needed = -np.inf if count else best.solution.derivatives.value + penalty
        grown = _grow(mixtures, best, components, likelihood, needed, slack=penalty / 2)
        if count and grown is None:
            raise ConvergenceError(
                f"No mixture of {components} normals could be fitted: its components merge, shrink onto single "
                "values or are not told apart by the data. Ask for fewer components."
            )
        if grown is None:
            break
        best = grown
    return best


def _grow(
    mixtures: Mixtures[Fit], smaller: Fit, components: int, likelihood: Likelihood, needed: float, slack: float
) -> Fit | None:
    """Rank the starts by rough searches on a few blocks, and finish the best one that can reach `needed`."""
    longest = max(len(group.rows.blocks[0].weights) for group in likelihood.groups if group.rows.blocks)
    layout, normal, trial = likelihood.layout, mixtures.normal, likelihood.thinned(-(-_TRIAL_ROWS // longest))
    least = mixtures.log_widths(normal.layout, normal.solution.params) + np.log(_LEAST_WIDTH)

    def wide_enough(params: np.ndarray) -> bool:
        return bool((mixtures.log_widths(layout, params) > least).all())

    starts, thinning = list(mixtures.starts(smaller, layout)), likelihood.block_count / trial.block_count

    def with_first_eta(params: np.ndarray) -> np.ndarray:
        # A search may have sent η to infinity, from which no step leads back.
        return np.where(layout.mask("eta"), starts[0], params)

    def tried(start: np.ndarray) -> tuple[float, np.ndarray]:
        found = _roughly(trial, start, thinning)
        if thinning > 1 or likelihood.source:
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
        fit = mixtures.fit(components, likelihood, with_first_eta(rough.params))
        if fit.solution.converged and wide_enough(fit.solution.params) and fit.solution.derivatives.value >= needed:
            return fit
    return None


def _roughly(likelihood: Likelihood, start: np.ndarray, thinning: float = 1.0) -> Solution:
    """Stop once a step gains little beside the BIC's penalty. A needless component would creep along a flat ridge."""
    return maximise(likelihood, start, tolerance=0.2 * thinning, max_steps=25, radius=1.0)

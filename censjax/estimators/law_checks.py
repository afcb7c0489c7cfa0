"""Tests of a fitted law: against complete cases, against departures from it, and for independent censoring."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from censjax.core.arrays import to_numpy
from censjax.core.assembler import Block, Index, Layout, RowFunction, block_scores, block_values
from censjax.core.departures import Departures
from censjax.core.inference.distributions import joint_pvalue
from censjax.core.inference.sandwich import bread
from censjax.core.likelihood import Group, Likelihood
from censjax.core.normal_search import FLAT, NEVER_CENSORED
from censjax.errors import ConvergenceError
from censjax.estimators.law_fit import LawFit, LikelihoodFit, search
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.result import Test

# Each hypothesis, with the number of moments that `_moments` gives it.
_CHECKS = {
    "a normal regressor": 3,
    "a linear mean for the regressor": 4,
    "the regressor's variance": 4,
    "a normal error": 3,
    "the error's variance": 5,
}


def against_complete_cases(name: str, fit: LikelihoodFit, free: LikelihoodFit) -> Contrast:
    survey = fit.sample.data.survey
    ours, theirs = (f.outcome_map[1] @ f.inverse for f in (fit, free))
    # Both likelihoods begin with the same groups of complete rows.
    free_rows = {g.row: f.row for g, f in zip(fit.likelihood.groups, free.likelihood.groups, strict=False)}

    def gap(group: Group, place: int) -> tuple[np.ndarray, np.ndarray]:
        block = group.rows.nearest_copy(place)
        effect = ours @ np.asarray(block_scores(group.row, fit.layout, fit.solution.params, block))
        if group.row in free_rows:
            scores = block_scores(free_rows[group.row], free.layout, free.solution.params, block)
            effect -= theirs @ np.asarray(scores)
        return effect, group.rows.positions[place]

    return Contrast(name, fit.coefficients, free.coefficients, fit.meat(fit.likelihood.each_block(gap)), survey.df)


def normality_checks(fit: LawFit) -> tuple[Test, ...]:
    return score_tests(fit, _CHECKS, lambda row, block, _: _moments(fit, row, block))


def score_tests(
    fit: LikelihoodFit, checks: Mapping[str, int], moments: Callable[[Any, Block, np.ndarray], np.ndarray]
) -> tuple[Test, ...]:
    """Test each part of a model, allowing for the estimation and the sampling design.

    Args:
        checks: each hypothesis, with its number of moments.
        moments: maps a row function, a block and its unweighted scores (p, B) to the moments (m, B).
    """
    survey, size, count = fit.sample.data.survey, fit.layout.size, sum(checks.values())
    total, gram = np.zeros(count), np.zeros((size + count, size))

    def of_block(group: Group, place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        block = group.rows.blocks[place]
        scores = np.asarray(block_scores(group.row, fit.layout, fit.solution.params, block))
        unweighted = scores / np.where(block.weights > 0, block.weights, 1.0)
        both = np.concatenate([scores, moments(group.row, block, unweighted) * block.weights])
        return both, both @ unweighted.T, group.rows.positions[place]

    def stacked() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for both, products, positions in fit.likelihood.each_block(of_block):
            total[:] += both[size:].sum(axis=1)
            gram[:] += products
            yield both, positions

    spread = fit.meat(stacked())
    total, gram = fit.likelihood.total(total), fit.likelihood.total(gram)
    # Estimating the parameters removes the part of each moment that their scores explain.
    unexplained = np.c_[-gram[size:] @ bread(-gram[:size], FLAT), np.eye(count)]
    left, whole = unexplained @ spread @ unexplained.T, spread[size:, size:]
    ends = np.cumsum(list(checks.values()))
    parts = {words: slice(end - width, end) for (words, width), end in zip(checks.items(), ends, strict=True)}
    tests = (zero_mean_test("Score test", h, total[s], left[s, s], whole[s, s], survey.df) for h, s in parts.items())
    return tuple(test for test in tests if test.df)


def _moments(fit: LawFit, row: RowFunction, block: Block) -> np.ndarray:
    """The moments (m, B) of `_CHECKS`. They are bounded in the controls, so that no outlier decides a test."""
    scaling, designs, parts = fit.sample.scaling, fit.sample.designs, fit.layout.split(fit.solution.params)

    def squashed(index: str, coefficients: np.ndarray) -> np.ndarray:
        # A whitened design gives an index's mean and variance from its coefficients.
        mean = coefficients @ scaling.constants[designs[index]]
        variance = coefficients @ coefficients - mean**2
        if variance <= 1e-12 * mean**2:
            return np.zeros_like(block.weights)
        return np.tanh((coefficients @ block.designs[designs[index]] - mean) / (1.5 * np.sqrt(variance)))

    means = [
        squashed("theta", parts["theta"]),
        squashed("gamma", scaling.outcome_fit / scaling.y_scale + parts["gamma"]),
    ]
    curves = np.array([*means, *np.square(means)])
    with_x = np.r_[curves, [np.tanh(block.columns["x"] / 1.5) * (block.columns["side"] == 0)]]
    found = to_numpy(block_values(Departures(row), fit.layout, fit.solution.params, block))
    slopes = found["slopes"]
    regressor = [found["regressor"].T, slopes["theta"] * curves, slopes["log_sigma_v"] * curves]
    return np.concatenate([*regressor, found["error"].T, slopes["log_sigma_e"] * with_x])


def independent_censoring_test(fit: LawFit) -> Test:
    """The likelihood ratio of a constant probability of independent censoring against none.

    Under the null the slopes of a censoring equation are not identified, and their ratio has no known law. A
    constant probability is one parameter at its boundary, whose ratio is 0 or χ²(1) with equal chances.
    """
    survey, rows = fit.sample.data.survey, fit.sample.size.rows
    layout = Layout((*(index for index in fit.layout.indices if index.name != "eta"), Index("eta")))
    likelihood, parts = Likelihood(layout, fit.likelihood.groups), fit.layout.split(fit.solution.params)
    null, *others = (search(likelihood, layout.join(parts | {"eta": eta}), rows) for eta in (NEVER_CENSORED, 1.0, 2.5))
    found = [other for other in others if other.converged]
    if not null.converged or not found:
        raise ConvergenceError("A fit that the test for independent censoring needs did not converge.")
    best = LawFit(fit.sample, likelihood, max(found, key=lambda solution: solution.derivatives.value))
    ratio = float(2 * (best.solution.derivatives.value - null.derivatives.value))
    name, words = "Boundary test", "no independent censoring"
    if ratio < 1e-6:
        return Test(name, words, 0.0, 1, 1.0)
    if (survey.weight_name or survey.clusters) and best.inverse[-1, -1] > 1e-12:
        # Near the boundary a few rows decide the design effect, so it may only make the test stricter.
        ratio /= max(1.0, float(best.covariance[-1, -1] / best.inverse[-1, -1]))
    return Test(name, words, ratio, 1, joint_pvalue(ratio, 1, survey.df) / 2)

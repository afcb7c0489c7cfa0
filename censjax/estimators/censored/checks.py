"""Tests of a fitted law: against complete cases, against departures from it, and for independent censoring."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from censjax.core.inference.distributions import joint_pvalue
from censjax.core.inference.sandwich import bread
from censjax.core.likelihood.assembler import Block, Index
from censjax.core.likelihood.departures import BUMP_CENTRES, NUDGES, Bumps
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.search import FLAT, NEVER_CENSORED
from censjax.errors import ConvergenceError
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.result import Test
from censjax.runtime.kernels import block_values


def against_complete_cases(name: str, fit: LikelihoodFit, free: LikelihoodFit) -> Contrast:
    ours, theirs = (f.outcome_map[1] @ f.inverse for f in (fit, free))

    def gap(row: Row, block: Block) -> np.ndarray:
        effect = ours @ fit.scores(row, block)
        return effect if row.hidden else effect - theirs @ free.scores(replace(row, model=free.model), block)

    covariance = fit.meat(fit.likelihood.each_block(gap))
    return Contrast(name, fit.coefficients, free.coefficients, covariance, fit.sample.data.survey.df)


def law_of(regressor: str) -> str:
    return f"a normal law for {regressor}"


def normality_checks(fit: LikelihoodFit) -> tuple[Test, ...]:
    """Score tests of each part of the normal model, which allow for the estimation and the sampling design."""
    sample, size, survey = fit.sample, fit.layout.size, fit.sample.data.survey
    sums: dict[str, np.ndarray] = {}
    widths: dict[str, int] = {}

    def of_block(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray]:
        scores = fit.scores(row, block)
        unweighted = scores / np.where(block.weights > 0, block.weights, 1.0)
        moments = _moments(fit, row, block, fit.layout.split(unweighted))
        widths.update({words: len(part) for words, part in moments.items()})
        both = np.concatenate([scores, np.concatenate(list(moments.values())) * block.weights])
        return both, np.c_[both.sum(axis=1), both @ unweighted.T]

    def stacked() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (both, products), positions in fit.likelihood.each_block(of_block):
            sums["products"] = sums.get("products", 0.0) + products
            yield both, positions

    spread = fit.meat(stacked())
    total, gram = np.split(sample.reduction.total(sums["products"]), [1], axis=1)
    # Estimating the parameters removes the part of each moment that their scores explain.
    unexplained = np.c_[-gram[size:] @ bread(-gram[:size], FLAT), np.eye(len(gram) - size)]
    left, whole, total = unexplained @ spread @ unexplained.T, spread[size:, size:], total[size:, 0]
    ends = np.cumsum(list(widths.values()))
    parts = {words: slice(end - width, end) for (words, width), end in zip(widths.items(), ends, strict=True)}
    tests = (zero_mean_test("Score test", h, total[s], left[s, s], whole[s, s], survey.df) for h, s in parts.items())
    return tuple(test for test in tests if test.df)


def _moments(fit: LikelihoodFit, row: Row, block: Block, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each hypothesis's moments (m, B). They are bounded in the controls, so that no outlier decides a test."""
    sample, layout, parts = fit.sample, fit.layout, fit.parts
    scaling, everyone, names = sample.scaling, sample.everyone, sample.data.names[: fit.model.regressors]

    def bounded(values: np.ndarray, short: np.ndarray) -> np.ndarray:
        """A bounded function of some values, whose short column gives their mean and variance."""
        mean = short @ everyone.one / sample.moments.rows
        variance = np.sum((short - mean * everyone.one) ** 2) / sample.moments.rows
        return np.tanh((values - mean) / (1.5 * np.sqrt(variance))) if variance > 1e-10 * mean**2 else 0 * values

    def of_index(name: str, offset: np.ndarray | float = 0.0) -> np.ndarray:
        coefficients, key = parts[name] + offset, layout[name].design
        return bounded(coefficients @ block.designs[key], coefficients @ scaling.whiteners[key] @ everyone.designs[key])

    def slope(name: str) -> np.ndarray:
        return scaling.constant(layout[name]) @ scores[name]

    bumps, controls = (
        np.asarray(block_values(Bumps(row), layout, fit.solution.params, block)).T,
        of_index("gamma", scaling.y_fit),
    )
    means = [np.array([of_index(f"theta_{j}"), controls]) for j in range(len(names))] or [controls[None]]
    found, curves = {}, [np.r_[mean, mean**2] for mean in means]
    for j, (name, own) in enumerate(zip(names, bumps[: 3 * len(names)].reshape(-1, 3, len(controls)), strict=True)):
        found[law_of(name)] = own
        found[f"a linear mean for {name}"] = slope(f"theta_{j}") * curves[j]
        found[f"the variance of {name}"] = slope(f"log_sigma_v_{j}") * curves[j]
    if not fit.model.family.has_units:
        return found | {"the outcome's law": bumps[-len(NUDGES) :]}
    seen = [
        bounded(x, short) * (not row.hidden)
        for x, short in zip(block.columns["x"], everyone.features[1:], strict=False)
    ]
    variance = slope("log_sigma_e") * np.array([*curves[0], *seen])
    return found | {"a normal error": bumps[-len(BUMP_CENTRES) :], "the error's variance": variance}


def selection_test(fit: LikelihoodFit) -> Test:
    """Test that whether a regressor is missing does not depend on the outcome, given the uncensored regressors."""
    reduction, survey = fit.sample.reduction, fit.sample.data.survey

    def columns(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The indicator, two functions of the outcome and the designs, with the weights."""
        y, missing = block.columns["y"] + 0.5 * block.columns.get("y_side", 0.0), block.columns.get("missing", 0.0)
        return np.vstack([missing + 0 * y, y, np.tanh(y / 2) ** 2, y**0, *block.designs.values()]), block.weights

    every = replace(fit.likelihood, model=fit.sample.model)
    gram = reduction.total(np.sum([c * w @ c.T for (c, w), _ in every.each_block(columns)], axis=0))
    fitted, tested = np.linalg.lstsq(gram[3:, 3:], gram[3:, :3], rcond=1e-10)[0].T, slice(min(2, survey.df or 2))

    def terms() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (own, weights), positions in every.each_block(columns):
            left = own[:3] - fitted @ own[3:]
            yield np.r_[left[1:], own[1:3]] * left[0] * weights, positions

    spread, total = fit.meat(terms()), (gram[:3, :3] - fitted @ gram[3:, :3])[0, 1:]
    parts = total[tested], spread[tested, tested], spread[2:, 2:][tested, tested]
    return zero_mean_test("Score test", "no selection on y", *parts, survey.df)


def independent_censoring_test(fit: LikelihoodFit, variable: int) -> Test:
    """The likelihood ratio of a constant probability of independent censoring against none.

    Under the null the slopes of a censoring equation are not identified, and their ratio has no known law. A
    constant probability is one parameter at its boundary, whose ratio is 0 or χ²(1) with equal chances.
    """
    sample, survey, eta = fit.sample, fit.sample.data.survey, f"eta_{variable}"
    layout = replace(fit.layout, indices=(*(index for index in fit.layout.indices if index.name != eta), Index(eta)))
    likelihood, starts = replace(fit.likelihood, layout=layout), (NEVER_CENSORED, 1.0, 2.5)
    null, *others = (likelihood.search(layout.join(fit.parts | {eta: start}), sample.moments.rows) for start in starts)
    found = [other for other in others if other.converged]
    if not null.converged or not found:
        raise ConvergenceError("A fit that the test for independent censoring needs did not converge.")
    best = LikelihoodFit(sample, likelihood, max(found, key=lambda solution: solution.derivatives.value))
    ratio = float(2 * (best.solution.derivatives.value - null.derivatives.value))
    name = "Boundary test"
    words = "no independent censoring" + f" of {sample.data.names[variable]}" * (len(sample.specification.marked) > 1)
    if ratio < 1e-6:
        return Test(name, words, 0.0, 1, 1.0)
    if (survey.weight_name or survey.clusters) and best.inverse[-1, -1] > 1e-12:
        # Near the boundary a few rows decide the design effect, so it may only make the test stricter.
        ratio /= max(1.0, float(best.covariance[-1, -1] / best.inverse[-1, -1]))
    return Test(name, words, ratio, 1, joint_pvalue(ratio, 1, survey.df) / 2)

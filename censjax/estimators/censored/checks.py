"""Tests of a fitted law: against complete cases, against departures from it, and for independent censoring."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.inference.distributions import adjusted_pvalue
from censjax.core.inference.sandwich import bread
from censjax.core.likelihood.assembler import Block, Index
from censjax.core.likelihood.departures import BUMP_CENTRES, NUDGES, Bumps
from censjax.core.likelihood.model import Pattern
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.search import FLAT, NEVER_CENSORED
from censjax.errors import ConvergenceError
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.quantile import QuantileFit
from censjax.results.contrast import Contrast, design_adjusted_test, zero_mean_test
from censjax.results.result import Test
from censjax.runtime.forks import computing
from censjax.runtime.kernels import block_values

NORMAL_ERROR = "a normal error"


def against_anchor(name: str, fit: LikelihoodFit, anchor: LikelihoodFit) -> Contrast:
    """The anchor uses only the rows that show every regressor, and may be a quantile regression."""
    ours, theirs = (f.outcome_map[1] @ f.inverse for f in (fit, anchor))
    sample, quantile = fit.sample, anchor if isinstance(anchor, QuantileFit) else None

    def gap(row: Row, block: Block) -> np.ndarray:
        effect = ours @ fit.scores(row, block)
        if row.hidden:
            return effect
        own = anchor.likelihood.row(Pattern((False,) * fit.model.regressors, row.outcome_hidden))
        setting = quantile.likelihood.setting if quantile else {}
        return effect - theirs @ anchor.scores(own, anchor.adapted(block).sharing(setting))

    covariance, shift = fit.spread(gap), None
    if quantile and (quantile.level != 0.5 or fit.model.error_law.size > 1):
        shift = anchor.outcome_map[1][:, anchor.layout.slices["gamma"]] @ sample.scaling.constants["gamma"]
    words = quantile.name if quantile else "complete cases"
    return Contrast(name, fit.coefficients, anchor.coefficients, covariance, sample.data.survey.df, words, shift)


def law_of(regressor: str) -> str:
    return f"a normal law for {regressor}"


def normality_checks(fit: LikelihoodFit) -> tuple[Test, ...]:
    """Score tests of each part of the normal model, which allow for the estimation and the sampling design."""
    sample, size, survey = fit.sample, fit.layout.size, fit.sample.data.survey
    sums: dict[str, np.ndarray] = {}
    widths: dict[str, int] = {}

    def of_block(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray]:
        scores, xp = fit.scores(row, block), namespace(block.weights)
        unweighted = scores / xp.where(block.weights > 0, block.weights, 1.0)
        moments = _moments(fit, row, block, fit.layout.split(unweighted))
        widths.update({words: len(part) for words, part in moments.items()})
        terms = xp.vstack([scores, *(part * block.weights for part in moments.values()), block.weights])
        return terms, np.c_[fetched((terms.sum(axis=1), terms @ unweighted.T, terms @ terms.T))]

    def stacked() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (terms, products), positions in fit.likelihood.terms(of_block):
            sums["products"] = sums.get("products", 0.0) + products
            yield terms, positions

    spread = fit.meat(stacked())
    total, gram, unclustered = np.split(sample.reduction.total(sums["products"]), [1, 1 + size], axis=1)
    # Estimating the parameters removes the part of each moment that their scores explain. Taking out its mean keeps
    # a departure from passing for variance between clusters of unequal size.
    means, explained = total[size:-1] / total[-1], gram[size:-1] @ bread(-gram[:size], FLAT)
    left = np.c_[-explained, np.eye(len(means)), -means * bool(survey.clusters)]
    parts = left @ unclustered @ left.T, unclustered[size:-1, size:-1], left @ spread @ left.T
    tests, ends = [], np.cumsum(list(widths.values()))
    for (words, width), end in zip(widths.items(), ends, strict=True):
        own, whole, clustered = (part[end - width : end, end - width : end] for part in parts)
        values = total[size + end - width : size + end, 0]
        tests.append(design_adjusted_test("Score test", words, values, own, whole, clustered, survey))
    return tuple(test for test in tests if test.df)


def _moments(fit: LikelihoodFit, row: Row, block: Block, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each hypothesis's moments (m, B). They are bounded in the controls, so that no outlier decides a test."""
    sample, layout, parts, xp = fit.sample, fit.layout, fit.parts, namespace(block.weights)
    scaling, everyone, names = sample.scaling, sample.everyone, sample.data.names[: fit.model.regressors]

    def bounded(values: np.ndarray, short: np.ndarray) -> np.ndarray:
        """A bounded function of some values, whose short column gives their mean and variance."""
        mean = short @ everyone.one / sample.moments.rows
        variance = np.sum((short - mean * everyone.one) ** 2) / sample.moments.rows
        return xp.tanh((values - mean) / (1.5 * np.sqrt(variance))) if variance > 1e-10 * mean**2 else 0 * values

    def of_index(name: str, offset: np.ndarray | float = 0.0) -> np.ndarray:
        coefficients, key = parts[name] + offset, layout[name].design
        return bounded(coefficients @ block.designs[key], coefficients @ scaling.whiteners[key] @ everyone.designs[key])

    def slope(name: str) -> np.ndarray:
        return scaling.constant(layout[name]) @ scores[name]

    bumps, controls = (
        block_values(Bumps(row), layout, fit.solution.params, block).T,
        of_index("gamma", scaling.y_fit),
    )
    means = [xp.array([of_index(f"theta_{j}"), controls]) for j in range(len(names))] or [controls[None]]
    found, curves = {}, [xp.concatenate([mean, mean**2]) for mean in means]
    for j, (name, own) in enumerate(zip(names, bumps[: 3 * len(names)].reshape(-1, 3, len(controls)), strict=True)):
        found[law_of(name)] = own
        found[f"a linear mean for {name}"] = slope(f"theta_{j}") * curves[j]
        found[f"the variance of {name}"] = slope(f"log_sigma_v_{j}") * curves[j]
    if not fit.model.family.has_intercept:
        # A free baseline takes up what noise in the index would show.
        return found
    if not fit.model.family.has_units:
        return found | {"the outcome's law": bumps[-len(NUDGES) :]}
    seen = [
        bounded(x, short) * (not row.hidden)
        for x, short in zip(block.columns["x"], everyone.features[1:], strict=False)
    ]
    variance = slope("log_sigma_e") * xp.array([*curves[0], *seen])
    return found | {NORMAL_ERROR: bumps[-len(BUMP_CENTRES) :], "the error's variance": variance}


def selection_test(fit: LikelihoodFit) -> Test:
    """Test that whether a regressor is missing does not depend on the outcome, given the uncensored regressors."""
    reduction, survey = fit.sample.reduction, fit.sample.data.survey

    def columns(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The indicator, two functions of the outcome and the designs, with the weights."""
        y, missing = block.columns["y"] + 0.5 * block.columns.get("y_side", 0.0), block.columns.get("missing", 0.0)
        xp = namespace(y)
        return xp.vstack([missing + 0 * y, y, xp.tanh(y / 2) ** 2, y**0, *block.designs.values()]), block.weights

    every = replace(fit.likelihood, model=fit.sample.model)
    with computing():
        gram = reduction.total(np.sum([fetched(c * w @ c.T) for (c, w), _ in every.terms(columns)], axis=0))
    fitted, tested = np.linalg.lstsq(gram[3:, 3:], gram[3:, :3], rcond=1e-10)[0].T, slice(min(2, survey.df or 2))

    def terms() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (own, weights), positions in every.terms(columns):
            left = own[:3] - fitted @ own[3:]
            yield namespace(own).concatenate([left[1:], own[1:3]]) * left[0] * weights, positions

    spread, total = fit.meat(terms()), (gram[:3, :3] - fitted @ gram[3:, :3])[0, 1:]
    parts = total[tested], spread[tested, tested], spread[2:, 2:][tested, tested]
    return zero_mean_test("Score test", "no selection on y", *parts, survey.df)


def independent_censoring_test(fit: LikelihoodFit, variable: int) -> Test:
    """The likelihood ratio of the fitted censoring equation, or else of a constant chance of censoring, against none.

    A constant is one parameter at its boundary, whose ratio is 0 or χ²(1) with equal chances. The slopes of an
    equation are not identified under the null, and each is counted as a further degree of freedom.
    """
    sample, survey, eta = fit.sample, fit.sample.data.survey, f"eta_{variable}"
    layout = replace(fit.layout, indices=(*(index for index in fit.layout.indices if index.name != eta), Index(eta)))
    likelihood = replace(fit.likelihood, layout=layout)
    starts = (NEVER_CENSORED,) if eta in fit.parts else (NEVER_CENSORED, 1.0, 2.5)
    null, *others = (likelihood.search(layout.join(fit.parts | {eta: start}), sample.moments.rows) for start in starts)
    found = [LikelihoodFit(sample, likelihood, other) for other in others if other.converged] + [fit] * (not others)
    if not null.converged or not found:
        raise ConvergenceError("A fit that the test for independent censoring needs did not converge.")
    best = max(found, key=lambda other: other.solution.derivatives.value)
    ratio, place = float(2 * (best.solution.derivatives.value - null.derivatives.value)), best.layout.slices[eta]
    name, count = "Boundary test", best.layout[eta].size
    words = "no independent censoring" + f" of {sample.data.names[variable]}" * (len(sample.specification.marked) > 1)
    if ratio < 1e-6:
        return Test(name, words, 0.0, count, 1.0)
    if survey.weight_name or survey.clusters:
        # Near the boundary a few rows decide the design effect, so it may only make the test stricter.
        effects = np.linalg.lstsq(best.inverse[place, place], best.covariance[place, place], rcond=1e-10)[0]
        ratio /= max(1.0, float(np.trace(effects)) / count)
    pvalue = adjusted_pvalue(ratio, count, survey.df if survey.clusters else None)
    return Test(name, words, ratio, count, pvalue / 2 if count == 1 else pvalue)

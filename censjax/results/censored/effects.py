"""Average marginal effects of a likelihood fit."""

from typing import Any

import numpy as np

from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.core.likelihood.effects import block_slopes
from censjax.core.likelihood.rows import Row
from censjax.errors import OptionError
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.result import Coefficients


def marginal_effects(fit: LikelihoodFit, over: str) -> Coefficients:
    """The mean derivative of the outcome's mean in each regressor, over "all" rows or the "seen" ones."""
    sample, model, count = fit.sample, fit.model, fit.model.regressors
    over_law, total = averaged_rows(sample, over)

    def slopes(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shares = block.weights / total * (over_law or not row.hidden)
        found, jacobian = block_slopes(model, fit.layout, over_law, fit.solution.params, block._replace(weights=shares))
        return np.asarray(found).T, shares, np.asarray(jacobian)

    sums = np.zeros((count + sample.specification.shapes.matrix.shape[1] + 1, 1 + fit.layout.size))
    for (found, shares, jacobian), _ in fit.likelihood.each_block(slopes, lambda row: over_law or not row.hidden):
        sums += np.c_[found @ shares, jacobian]
    mean, jacobian = np.split(sample.reduction.total(sums), [1], axis=1)

    effects, combination, gradient = by_column(sample, fit.layout, fit.solution.params, fit.outcome_map, mean)
    gradient += combination @ jacobian

    def influence(row: Row, block: Block) -> np.ndarray:
        found, shares, _ = slopes(row, block)
        return combination @ (found - mean) * shares + gradient @ fit.inverse @ fit.sandwich_scores(row, block)

    covariance = gradient @ fit.covariance @ gradient.T
    if sample.data.survey.is_sandwich:
        # The rows' own spread adds to what the coefficients' covariance gives.
        covariance += fit.spread(influence) - gradient @ fit.sandwich @ gradient.T
    direct = np.equal.outer(np.array(effects, dtype=str), sample.order) * mean[count, 0]
    return Coefficients(effects, combination @ mean[:, 0], covariance + direct @ fit.held_covariance @ direct.T)


def averaged_rows(sample: Sample, over: str) -> tuple[bool, float]:
    """Whether the average takes in rows that hide a regressor, and the total weight of those that it takes."""
    model, controls, shapes, moments = sample.model, sample.names["gamma"], sample.specification.shapes, sample.moments
    contrasts = {name.partition("[T.")[0] for name in controls if "[T." in name}
    for column in (column for names in shapes.names for column in names):
        if column not in controls and (factor := column.partition("[")[0]) in contrasts:
            raise OptionError(
                f"Marginal effects need {factor} coded one way. Write {factor} * cens(...) in the formula."
            )
    over_law = over == "all" and moments.complete_rows < moments.rows
    if over_law and model.family.exponential_mean and model.basis:
        raise OptionError(
            'An exponential mean that is curved in a hidden regressor may have no average. Use over="seen".'
        )
    total = sum(weight for pattern, weight in moments.weights.items() if over_law or pattern.complete)
    if not total:
        raise OptionError('No row shows every regressor, so there is nothing to average over. Use over="all".')
    return over_law, total


def by_column(
    sample: Sample, layout: ParameterLayout, params: np.ndarray, outcome_map: tuple[np.ndarray, ...], mean: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The effects' names, the matrix that makes them from the `mean` slopes, and their gradient with those fixed."""
    model, controls, shapes, count = (
        sample.model,
        sample.names["gamma"],
        sample.specification.shapes,
        sample.model.regressors,
    )
    # A column acts through its own coefficient, each shape that it multiplies, and a binary outcome's variance.
    axes, by_name = np.eye(len(mean)), dict(zip(sample.order, zip(*outcome_map, strict=True), strict=True))
    routes: list[tuple[Any, ...]] = [
        (name, *by_name[name], axes[count]) for name in controls if name not in sample.held
    ]
    for names, features in zip(shapes.names, shapes.matrix, strict=True):
        routes += [(column, *by_name[name], features @ axes[count:-1]) for column, name in names.items()]
    if model.design("log_sigma_e") and not model.family.has_units:
        offsets, matrix = sample.scaling.equation_map(layout["log_sigma_e"])
        lines = matrix @ np.eye(layout.size)[layout.slices["log_sigma_e"]]
        routes += [(*route, axes[-1]) for route in zip(sample.names["log_sigma_e"], offsets, lines, strict=True)]
    routes = [route for route in routes if route[0] != "Intercept"]
    effects = tuple(dict.fromkeys((*sample.data.names[:count], *(route[0] for route in routes))))
    combination, gradient = np.zeros((len(effects), len(mean))), np.zeros((len(effects), layout.size))
    combination[:count, :count] = np.diag(sample.scaling.y_scale / sample.scaling.x_spread)
    for column, offset, line, slope in routes:
        combination[effects.index(column)] += (offset + line @ params) * slope
        gradient[effects.index(column)] += (slope @ mean) * line
    return effects, combination, gradient

"""Average marginal effects of a joint fit."""

import jax
import numpy as np

from censjax.core.arrays import add_at, to_numpy
from censjax.core.joint.effects import block_slopes
from censjax.errors import OptionError
from censjax.estimators.joint.fitting import JointFit
from censjax.results.result import Coefficients


def marginal_effects(fit: JointFit, reported: Coefficients, over: str) -> Coefficients:
    """The mean derivative of the outcome's mean in each regressor, over "all" rows or the "seen" ones.

    Args:
        reported: the outcome's coefficients, whose covariance may be wider than the fit's own.
    """
    sample, data, count = fit.sample, fit.sample.data, fit.model.regressors
    contrasts = {name.partition("[T.")[0] for name in data.controls if "[T." in name}
    for column in (column for shape in data.shapes for column in shape.names):
        if column not in data.controls and (factor := column.partition("[")[0]) in contrasts:
            raise OptionError(
                f"Marginal effects need {factor} coded one way. Write {factor} * cens(...) in the formula."
            )
    over_law = over == "all" and not data.complete.all()
    if over_law and fit.model.family == "poisson" and fit.model.basis:
        raise OptionError('A Poisson mean that is curved in a hidden regressor may have no average. Use over="seen".')
    weights = data.survey.weights if over_law else data.survey.weights * data.complete
    if not weights.any():
        raise OptionError('No row shows every regressor, so there is nothing to average over. Use over="all".')

    slopes, jacobian = (np.zeros((count + sample.shapes.shape[1], n)) for n in (len(weights), fit.layout.size))
    with jax.enable_x64(True):
        for pattern in (pattern for pattern in sample.patterns if over_law or not pattern.hidden):
            for block, positions in zip(pattern.rows.blocks, pattern.rows.positions, strict=True):
                found, moved = to_numpy(block_slopes(fit.model, fit.layout, over_law, fit.solution.params, block))
                slopes, jacobian = add_at(slopes, positions, found.T * (block.weights > 0)), jacobian + moved
        covariance, scores = fit.covariance, list(fit.sandwich_scores())
    shares = weights / weights.sum()
    mean, (_, to_coefficients) = slopes @ shares, fit.outcome_map

    # An uncensored column acts through its own coefficient, and through each shape that it multiplies.
    routes = [(name, name, np.eye(sample.shapes.shape[1])[0]) for name in data.controls]
    for shape, features in zip(data.shapes, sample.shapes, strict=True):
        routes += [(column, name, features) for column, name in shape.names.items()]
    routes = [route for route in routes if route[0] != "Intercept"]
    names = tuple(dict.fromkeys((*data.regressors, *(column for column, _, _ in routes))))
    combination, gradient = np.zeros((len(names), len(mean))), np.zeros((len(names), fit.layout.size))
    combination[:count, :count] = np.diag(sample.scaling.y_scale / sample.scaling.x_spread)
    for column, name, features in routes:
        combination[names.index(column), count:] += reported.estimates[data.order.index(name)] * features
        gradient[names.index(column)] += (features @ mean[count:]) * to_coefficients[data.order.index(name)]
    gradient += combination @ jacobian / weights.sum()

    if data.survey.cov_type == "hessian":
        spread = gradient @ covariance @ gradient.T
    else:
        influence = combination @ (slopes - mean[:, None]) * shares
        for block_scores, positions in scores:
            influence = add_at(influence, positions, gradient @ fit.inverse @ block_scores)
        spread = fit.meat([(influence, np.arange(len(weights)))])
    size = len(data.order)
    through = np.linalg.solve(to_coefficients[:, :size].T, gradient[:, :size].T).T
    widening, axes = np.linalg.eigh(through @ (reported.covariance - fit.coefficients.covariance) @ through.T)
    return Coefficients(names, combination @ mean, spread + (axes * np.maximum(widening, 0.0)) @ axes.T)

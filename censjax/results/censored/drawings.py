"""The arrays behind the plots of a censored regression."""

import numpy as np

from censjax.core.likelihood.hidden_values import MarginalLaw
from censjax.core.solve.linear import regress, whitener
from censjax.report.drawings import FittedDensity, TwoLines
from censjax.results.censored.predictions import FittedRows


def two_lines(rows: FittedRows) -> TwoLines:
    data, (x, y), controls = rows.data, rows.data.variables, rows.fit.sample.design("gamma")
    design, weights = np.array([x.value, *controls.values()]), data.survey.weights

    def coefficients(root: np.ndarray) -> np.ndarray:
        matrix = whitener(design * root, 1.0)
        return regress(y.value * root, matrix @ design * root)[0] @ matrix

    naive, complete = coefficients(np.sqrt(weights)), coefficients(np.sqrt(weights * data.complete))
    effect = complete[1:] @ design[1:]
    outcome = data.names[1] + ", net of the controls" * bool(controls.keys() - {"Intercept"})
    adjusted = y.value - effect + np.average(effect, weights=weights)
    return TwoLines(data.names[0], outcome, x.value, adjusted, data.complete, weights, naive[0], complete[0])


def fitted_density(rows: FittedRows, j: int, dist: str) -> FittedDensity:
    data, scaling, function = rows.data, rows.fit.sample.scaling, MarginalLaw(rows.fit.model, j)
    chances, weights = rows.censoring_functions(j)[data.survey.kept], data.survey.weights / data.survey.weights.sum()
    shares, means, sds = rows.evaluate(lambda row: function).transpose(1, 0, 2)
    law = (
        shares * (1 - chances[["R"]].to_numpy()),
        scaling.x_centre[j] + scaling.x_spread[j] * means,
        scaling.x_spread[j] * sds,
    )
    x, censored = data.variables[j], weights @ chances["p"].to_numpy()
    # A missing value is not drawn, so the rows that are drawn stand for all.
    return FittedDensity(
        data.names[j], dist, x.value, x.side, weights * ~x.missing / (weights @ ~x.missing), *law, censored
    )

"""Labels a flexible fit's coefficients, first stages and marginal effects, in the data's units."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.assembler import Index
from censjax.inputs.censored.conditioning import Rows, sum_over
from censjax.results.censored.effects import averaged_rows, by_column
from censjax.results.censored.equations import ENDOGENEITY, Equation, weak_instruments
from censjax.results.censored.flexible_fit import Evaluation, FlexibleFit
from censjax.results.censored.held import projection_influence
from censjax.results.result import Coefficients


class Estimates(NamedTuple):
    """Some values (m,), their gradient (m, p) in the fit's parameters, and each row's direct effect (m, B) on them."""

    values: np.ndarray
    gradient: np.ndarray
    direct: Callable[[Evaluation], np.ndarray] | None = None

    def mapped(self, offset: np.ndarray | float, matrix: np.ndarray) -> "Estimates":
        direct = self.direct
        return Estimates(
            offset + matrix @ self.values, matrix @ self.gradient, direct and (lambda e: matrix @ direct(e))
        )

    def effect(self, found: Evaluation) -> np.ndarray:
        shape = len(self.values), len(found.rows.positions)
        return self.direct(found) if self.direct else namespace(found.means).zeros(shape)


def outcome_estimates(fit: FlexibleFit) -> Estimates:
    (offset, jacobian), sample = fit.outcome_map, fit.sample
    found = Estimates(offset + jacobian @ fit.params, jacobian)
    if not sample.held:
        return found
    offset, jacobian = sample.scaling.outcome_map(fit.layout)
    influence = projection_influence(sample, offset + jacobian @ fit.params)
    return found._replace(direct=lambda own: influence(None, own.rows.block))  # type: ignore[arg-type]


def tables(fit: FlexibleFit) -> tuple[Coefficients, dict[str, Equation]]:
    """The outcome's equation and those of any endogenous regressors, with errors from one pass over the rows."""
    sample, endogenous, variables = fit.sample, fit.model.endogenous, fit.sample.data.names
    suffixes = [f"[{name}]" * (fit.model.regressors > 1) for name in variables]
    parts = [
        outcome_estimates(fit),
        *(_first_stage(fit, j) for j in endogenous),
        *([endogeneity(fit)] if endogenous else []),
    ]
    names = [
        sample.order,
        *(sample.names["theta"] for _ in endogenous),
        tuple(f"kappa{suffixes[j]}" for j in endogenous),
    ]
    covariance = fit.covariance(
        np.vstack([part.gradient for part in parts]),
        lambda found: namespace(found.means).vstack([part.effect(found) for part in parts]),
    )
    places = np.split(np.arange(len(covariance)), np.cumsum([len(part.values) for part in parts]))
    outcome, *others = (
        Coefficients(own, part.values, covariance[np.ix_(at, at)])
        for own, part, at in zip(names, parts, places, strict=False)
    )
    equations = {
        f"regressor{suffixes[j]}": Equation(
            f"Equation for {variables[j]}", theta, weak_instruments(variables[j], theta, sample.data.instruments)
        )
        for j, theta in zip(endogenous, others, strict=False)
    }
    return outcome, equations | ({"endogeneity": Equation(ENDOGENEITY, others[-1])} if endogenous else {})


def flexible_effects(fit: FlexibleFit, over: str) -> Coefficients:
    """The mean derivative of the outcome's mean in each regressor, over "all" rows or the "seen" ones."""
    sample, (everyone, total) = fit.sample, averaged_rows(fit.sample, over)
    picks = np.eye(fit.model.regressors + sample.specification.shapes.matrix.shape[1] + 1)

    def shares(rows: Rows) -> np.ndarray:
        return rows.block.weights / total * (everyone or rows.pattern.complete)

    def sums(rows: Rows) -> np.ndarray:
        found = [fit.evaluate(rows, pick, slopes=True) for pick in picks]
        return np.c_[found[0].means @ shares(rows), [own.jacobian @ shares(rows) for own in found]]

    mean, jacobian = np.split(sum_over(sample.reduction, sums), [1], axis=1)
    names, combination, gradient = by_column(sample, fit.layout, fit.params, fit.outcome_map, mean)

    def direct(found: Evaluation) -> np.ndarray:
        return combination @ (fit.evaluate(found.rows, picks[0], slopes=True).means - mean) * shares(found.rows)

    return Coefficients(names, combination @ mean[:, 0], fit.covariance(gradient + combination @ jacobian, direct))


def _regression(fit: FlexibleFit, pick: np.ndarray, design: Callable[[Evaluation], np.ndarray]) -> Estimates:
    """Least squares of a combination of the `Means` on some columns."""

    def sums(rows: Rows) -> np.ndarray:
        columns = design(found := fit.evaluate(rows, pick))
        return columns * rows.block.weights @ namespace(columns).vstack([pick @ found.means, found.jacobian, columns]).T

    shared, slopes, gram = np.split(sum_over(fit.sample.reduction, sums), [1, 1 + fit.layout.size], axis=1)
    inverse = np.linalg.pinv(gram, hermitian=True)
    values = inverse @ shared[:, 0]

    def direct(found: Evaluation) -> np.ndarray:
        return inverse @ design(found) * (pick @ found.means - values @ design(found)) * found.rows.block.weights

    return Estimates(values, inverse @ slopes, direct)


def _first_stage(fit: FlexibleFit, j: int) -> Estimates:
    key = fit.model.design("theta")
    found = _regression(fit, fit.axes[2 + j], lambda own: own.rows.block.designs[key])
    return found.mapped(*fit.sample.scaling.equation_map(Index(f"theta_{j}", key)))


def endogeneity(fit: FlexibleFit) -> Estimates:
    """In a linear model κ is no parameter, but the slope of the residual on the regressors' errors."""
    scaling, endogenous = fit.sample.scaling, np.array(fit.model.endogenous)
    if fit.model.family.has_units:
        errors = fit.axes[2 + fit.model.regressors + endogenous]
        located = endogenous[fit.sample.moments.kinds[endogenous, :2].any(axis=1)]

        def design(own: Evaluation) -> np.ndarray:
            """With a constant, and without the open ends, the slopes do not lean on the tails."""
            closed = prod((own.rows.recorded(j).side == 0 for j in located), start=own.means[0] ** 0)
            return namespace(closed).vstack([closed, closed * (errors @ own.means)])

        slopes = _regression(fit, fit.axes[0], design).values
        # With the slopes taken out, the gradient allows for the errors' own dependence on the laws.
        found = _regression(fit, fit.axes[0] - slopes[1:] @ errors, design)
        found = found.mapped(slopes[1:], np.eye(len(slopes))[1:])
    else:
        picks = np.eye(fit.layout.size)[[fit.layout.slices[f"kappa_{j}"].start for j in endogenous]]
        found = Estimates(picks @ fit.params, picks)
    return found.mapped(0.0, np.diag(scaling.y_scale / scaling.x_spread[endogenous]))

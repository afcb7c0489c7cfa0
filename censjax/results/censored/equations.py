"""Labels the parameters of a likelihood fit that lie outside the outcome equation, in the data's units."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from censjax.core.inference.sandwich import flat_directions
from censjax.core.likelihood.natural import natural
from censjax.core.likelihood.pieces import numbered
from censjax.core.likelihood.search import FLAT
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.quantile import QuantileFit
from censjax.results.result import Coefficients

ENDOGENEITY = "Slope of the outcome's error on the regressor's"

_WEAK_F = 10
_RELATIVE = ", in units of the standard deviation"
_STEP = 1e-30


class Equation(NamedTuple):
    title: str
    coefficients: Coefficients
    notes: tuple[str, ...] = ()


def side_equations(fit: LikelihoodFit) -> dict[str, Equation]:
    """By the names of `MLEResult.equations`, with errors by the delta method."""
    sample, model, found = fit.sample, fit.model, dict[str, Equation]()
    if isinstance(fit, QuantileFit):
        return found
    variables = sample.data.names
    suffixes = [f"[{name}]" * (model.regressors > 1) for name in variables]

    def linear(equation: str, index: str) -> Coefficients:
        return fit.labelled(sample.names[equation], *fit.equation_map(index))

    for j in range(model.modelled):
        theta = linear("theta", f"theta_{j}")
        weak = weak_instruments(variables[j], theta, sample.data.instruments) if j in model.endogenous else ()
        found[f"regressor{suffixes[j]}"] = Equation(f"Equation for {variables[j]}", theta, weak)
    for j in (j for j in model.mixed if j in model.variables and j not in fit.at_boundary):
        name = "censoring" + f"[{variables[j]}]" * (len(sample.specification.marked) > 1)
        title = f"Probit for {variables[j]} escaping independent censoring"
        found[name] = Equation(title, *_without_runaways(fit, linear("eta", f"eta_{j}"), f"eta_{j}"))

    values = _by_delta_method(fit, lambda at: _scalars(fit, at, suffixes))
    logs = [(f"log_sigma_v_{j}", f"regressor_log_sd{suffixes[j]}", variables[j]) for j in range(model.modelled)]
    for index, name, whose in [("log_sigma_e", "error_log_sd", "the error"), *logs]:
        if model.design(equation := index.rstrip("_0123456789")):
            # A mixture's standard deviation is a fixed multiple of its first component's.
            (offset, jacobian), (_, extra, slopes) = fit.equation_map(index), values.pop(index)
            constant = sample.scaling.whiteners[model.design(equation)].T @ sample.scaling.constant(fit.layout[index])
            whole = offset + constant * (extra - slopes @ fit.solution.params), jacobian + constant[:, None] * slopes
            # A binary outcome's error has a standard deviation of 1 at the design's mean, and so no intercept.
            kept = slice(index == "log_sigma_e" and not model.family.has_units, None)
            table = fit.labelled(sample.names[equation][kept], whole[0][kept], whole[1][kept])
            found[name] = Equation(f"Log standard deviation of {whose}", table)
    titles = {
        "endogeneity": ENDOGENEITY,
        "baseline": "Baseline hazard",
        "scale": "Standard deviations" + " and correlations" * (model.modelled > 1),
        "components": "Mixture components" + _RELATIVE * bool(model.design("log_sigma_v")),
    }
    titles["error_components"] = "The error's components" + _RELATIVE * bool(model.design("log_sigma_e"))
    for name, (names, estimates, slopes) in values.items():
        found[name] = Equation(titles[name], Coefficients(names, estimates, slopes @ fit.covariance @ slopes.T))
    return found


def undetermined(fit: LikelihoodFit) -> list[str]:
    """The parameters that move along the directions in which the likelihood is flat."""
    sample, flat = fit.sample, flat_directions(fit.solution.derivatives.hessian, FLAT)
    slopes = dict(zip(sample.order, fit.outcome_map[1], strict=True))
    for j in range(fit.model.modelled):
        names = (f"{name} in the equation of {sample.data.names[j]}" for name in sample.names["theta"])
        slopes |= zip(names, fit.equation_map(f"theta_{j}")[1], strict=True)
    return [name for name, row in slopes.items() if np.linalg.norm(row @ flat) > 0.1 * np.linalg.norm(row)]


def _scalars(fit: LikelihoodFit, at: dict[str, complex], suffixes: list[str]) -> dict[str, dict[str, complex]]:
    """The quantities that are the same in every row. Under a variance equation's index is the log of its multiple."""
    model, scaling, names = fit.model, fit.sample.scaling, fit.sample.data.names
    found, scale, tables = natural(model, at, scaling), {}, dict[str, dict[str, complex]]()
    log_weights, (shifts,), (log_ratios,) = model.error_law.components(numbered(at, "trait_e"), 1)
    weights, widths = np.exp(log_weights), np.exp(log_ratios)
    multiple = np.sqrt(np.sum(weights * (shifts**2 + widths**2)))
    if model.design("log_sigma_e"):
        tables["log_sigma_e"] = {"": np.log(multiple)}
    elif found.sigma_e is not None:
        scale["sigma_e"] = found.sigma_e * multiple
    if np.size(weights) > 1:
        unit = 1 / multiple if model.design("log_sigma_e") else found.sigma_e
        means, sds = (unit * (part + 0 * weights)[:, None] for part in (shifts, widths))
        tables["error_components"] = _components(weights, means, sds, [""])
    if model.modelled:
        sds, varying = np.sqrt(np.diagonal(found.covariance)), model.design("log_sigma_v")
        if varying:
            tables |= {f"log_sigma_v_{j}": {"": np.log(sd / scaling.x_spread[j])} for j, sd in enumerate(sds)}
        else:
            scale |= {f"sigma_v{suffix}": sd for suffix, sd in zip(suffixes, sds, strict=False)}
        pairs = combinations(range(len(sds)), 2)
        scale |= {f"correlation[{names[i]}, {names[j]}]": found.covariance[i, j] / sds[i] / sds[j] for i, j in pairs}
        tables["endogeneity"] = {f"kappa{suffixes[j]}": found.kappa[j] for j in model.endogenous}
        if len(found.weights) > 1:
            units = sds if varying else 1.0
            tables["components"] = _components(found.weights, found.means / units, found.sds / units, suffixes)
    first = {"endogeneity": {}, "baseline": model.family.reported(at), "scale": scale}
    return {name: table for name, table in (first | tables).items() if table}


def _components(weights: np.ndarray, means: np.ndarray, sds: np.ndarray, suffixes: list[str]) -> dict[str, complex]:
    """In the order of their means, so that the labels do not depend on the search."""
    order = list(enumerate(np.argsort(means[:, 0].real), 1))
    table = {f"weight_{label}": weights[c] for label, c in order}
    for word, values in (("mean", means), ("sd", sds)):
        table |= {f"{word}_{label}{suffixes[j]}": value for label, c in order for j, value in enumerate(values[c])}
    return table


def _by_delta_method(fit: LikelihoodFit, tables: Callable) -> dict[str, tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
    """Each table's names, values and Jacobian. An imaginary step gives exact slopes, and compiles nothing."""
    places = {i.name: fit.layout.slices[i.name].start for i in fit.layout.indices if not i.design}
    at = {i.name: fit.solution.params[places[i.name]] if i.name in places else 0.0 for i in fit.layout.indices}
    found = {
        name: (tuple(t), np.array([*t.values()]), np.zeros((len(t), fit.layout.size))) for name, t in tables(at).items()
    }
    for index in (index for index in places if not index.startswith(("beta", "eta"))):
        for name, table in tables(at | {index: at[index] + _STEP * 1j}).items():
            found[name][2][:, places[index]] = np.imag([*table.values()]) / _STEP
    return found


def weak_instruments(regressor: str, theta: Coefficients, instruments: tuple[str, ...]) -> tuple[str, ...]:
    places = [place for place, name in enumerate(theta.names) if name in instruments]
    t, errors = theta.estimates[places] / theta.errors[places], theta.errors[places]
    correlations = theta.covariance[np.ix_(places, places)] / np.outer(errors, errors)
    if not np.isfinite(correlations).all() or (strength := t @ np.linalg.lstsq(correlations, t)[0] / len(t)) >= _WEAK_F:
        return ()
    return (
        f"The instruments for {regressor} are weak (F = {strength:.1f}). "
        'Wald intervals then mislead: prefer conf_int(method="lr").',
    )


def _without_runaways(fit: LikelihoodFit, eta: Coefficients, index: str) -> tuple[Coefficients, tuple[str, ...]]:
    """Blank the errors of the censoring coefficients whose maximum is at infinity, and name them."""
    jacobian, flat = fit.equation_map(index)[1], flat_directions(fit.solution.derivatives.hessian, FLAT)
    runaway = np.linalg.norm(jacobian @ flat, axis=1) > 1e-2 * np.linalg.norm(jacobian, axis=1)
    if not runaway.any():
        return eta, ()
    names = [name for name, lost in zip(eta.names, runaway, strict=True) if lost and name != "Intercept"]
    note = (
        f"Separation in the censoring equation, by {', '.join(names) or 'the intercept'}: independent censoring "
        "is absent or certain for some rows, so those coefficients have no finite estimate. The outcome "
        "equation's estimates and errors hold."
    )
    blank = np.where(runaway, np.nan, 1.0)
    return Coefficients(eta.names, eta.estimates * blank, eta.covariance * np.outer(blank, blank)), (note,)

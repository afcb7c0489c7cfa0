"""Labels the equations of a likelihood fit other than the outcome's, in the data's units."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.inference.sandwich import flat_directions
from censjax.core.mixture import TRAITS, component_count, shape
from censjax.core.normal_search import FLAT
from censjax.estimators.law_fit import LawFit
from censjax.results.result import Coefficients

_SCALES = {"log_sigma_e": "error_log_sd", "log_sigma_v": "regressor_log_sd"}


def side_equations(fit: LawFit) -> tuple[dict[str, Coefficients], tuple[str, ...]]:
    """Return the equations by name, with any notes on them."""
    designs, layout = fit.sample.data.equations, fit.layout
    offset, jacobian = fit.sample.scaling.restoring(layout)
    estimates, covariance = offset + jacobian @ fit.solution.params, jacobian @ fit.covariance @ jacobian.T
    places = layout.split(np.arange(layout.size))

    def part(names: Iterable[str], chosen: np.ndarray) -> Coefficients:
        return Coefficients(tuple(names), estimates[chosen], covariance[np.ix_(chosen, chosen)])

    equations = {"regressor": part(designs["theta"], places["theta"])} if "theta" in places else {}
    notes: tuple[str, ...] = ()
    if "eta" in places and not fit.boundary:
        flat = flat_directions(fit.solution.derivatives.hessian, FLAT)
        eta = part(designs["eta"], places["eta"])
        equations["censoring"], notes = _without_runaways(eta, jacobian[places["eta"]], flat)
    scales = [index for index in _SCALES if index in places]
    equations |= {_SCALES[index]: part(designs[index], places[index]) for index in scales if index in designs}
    if constant := [index for index in scales if index not in designs]:
        logs = part((i.removeprefix("log_") for i in constant), np.concatenate([places[i] for i in constant]))
        sigmas = np.exp(logs.estimates)
        equations["scale"] = Coefficients(logs.names, sigmas, logs.covariance * np.outer(sigmas, sigmas))
    if (count := component_count(layout)) > 1:
        names = [f"{trait}_{k}" for k in range(1, count) for trait in TRAITS]
        equations["components"] = _components(part(names, np.concatenate([places[name] for name in names])), count)
    return equations, notes


def _components(traits: Coefficients, count: int) -> Coefficients:
    """Each component's weight, mean and standard deviation, by the delta method."""

    def natural(values: Array) -> Array:
        log_weights, means, log_ratios = shape(dict(zip(traits.names, values, strict=True)))
        # The first component's standard deviation is σv itself.
        return jnp.concatenate([jnp.exp(log_weights), means, jnp.exp(log_ratios[1:])])

    values, slopes = map(np.asarray, jax.jit(lambda t: (natural(t), jax.jacfwd(natural)(t)))(traits.estimates))
    names = [f"{word}_{k + 1}" for word in ("weight", "mean", "sd") for k in range(word == "sd", count)]
    return Coefficients(tuple(names), values, slopes @ traits.covariance @ slopes.T)


def _without_runaways(
    eta: Coefficients, jacobian: np.ndarray, flat: np.ndarray
) -> tuple[Coefficients, tuple[str, ...]]:
    """Blank the errors of the censoring coefficients whose maximum is at infinity, and name them."""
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

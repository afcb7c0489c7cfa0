"""Labels the parameters of a joint fit that lie outside the outcome equation."""

from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, to_numpy
from censjax.core.assembler import Layout
from censjax.core.inference.sandwich import flat_directions
from censjax.core.joint.model import JointModel
from censjax.core.joint.natural import natural
from censjax.core.joint.scaling import JointScaling
from censjax.core.normal_search import FLAT
from censjax.estimators.joint.fitting import JointFit
from censjax.results.result import Coefficients

_WEAK_F = 10


def side_equations(fit: JointFit) -> dict[str, Coefficients]:
    """The equations by name, with errors by the delta method."""
    data, count = fit.sample.data, fit.model.components
    # With one regressor the names are those of the one-regressor model.
    suffixes = [f"[{name}]" for name in data.regressors] if len(data.regressors) > 1 else [""]
    scale = ["sigma_e"] * (data.family == "gaussian")
    if fit.law and data.regressors:
        scale += [f"sigma_v{suffix}" for suffix in suffixes]
        scale += [f"correlation[{a}, {b}]" for a, b in combinations(data.regressors, 2)]
    components = [f"weight_{c + 1}" for c in range(count)]
    components += [f"{word}_{c + 1}{suffix}" for word in ("mean", "sd") for c in range(count) for suffix in suffixes]
    labels = {f"theta_{j}": (f"regressor{suffix}", list(data.proxies)) for j, suffix in enumerate(suffixes)}
    labels |= {
        "kappa": ("endogeneity", [f"kappa{suffixes[j]}" for j in data.endogenous]),
        "scale": ("scale", scale),
        "components": ("components", components),
    }
    slopes, values = to_numpy(_with_slopes(fit.solution.params, fit.model, fit.layout, fit.sample.scaling))
    return {
        title: Coefficients(tuple(names), values[key], slopes[key] @ fit.covariance @ slopes[key].T)
        for key, (title, names) in labels.items()
        if key in values
    }


@partial(jax.jit, static_argnums=(1, 2))
@partial(jax.jacfwd, has_aux=True)
def _with_slopes(params: Array, model: JointModel, layout: Layout, scaling: JointScaling) -> tuple[dict, dict]:
    found, parts = natural(model, layout, params, scaling), dict[str, Array]()
    scale = [] if found.sigma_e is None else [found.sigma_e[None]]
    if found.theta is not None:
        sds = jnp.sqrt(jnp.diagonal(found.covariance))
        scale += [sds, (found.covariance / sds / sds[:, None])[np.triu_indices(len(sds), 1)]]
        parts |= {f"theta_{j}": theta for j, theta in enumerate(found.theta)}
    if found.kappa is not None:
        parts["kappa"] = found.kappa[np.array(model.endogenous)]
    if model.components > 1:
        parts["components"] = jnp.concatenate([found.weights, jnp.ravel(found.means), jnp.ravel(found.sds)])
    parts |= {"scale": jnp.concatenate(scale)} if scale else {}
    return parts, parts


def weak_instruments(fit: JointFit, equations: dict[str, Coefficients]) -> tuple[str, ...]:
    """A note for each endogenous regressor whose instruments have an F statistic below 10."""
    data, notes = fit.sample.data, []
    places, stages = [list(data.proxies).index(name) for name in data.instruments], list(equations.values())
    for j in data.endogenous:
        t, errors = stages[j].estimates[places] / stages[j].errors[places], stages[j].errors[places]
        correlations = stages[j].covariance[np.ix_(places, places)] / np.outer(errors, errors)
        if (strength := t @ np.linalg.lstsq(correlations, t)[0] / len(t)) < _WEAK_F:
            notes.append(
                f"The instruments for {data.regressors[j]} are weak (F = {strength:.1f}). The estimate then leans on "
                'the shape of the law, and Wald intervals mislead: prefer conf_int(method="lr").'
            )
    return tuple(notes)


def undetermined(fit: JointFit) -> list[str]:
    """The parameters that move along the directions in which the likelihood is flat."""
    data, sample, places = fit.sample.data, fit.sample, fit.layout.slices
    flat = flat_directions(fit.solution.derivatives.hessian, FLAT)
    slopes = dict(zip(data.order, fit.outcome_map[1], strict=True))
    for j, regressor in enumerate(data.regressors if fit.law else ()):
        rows = sample.scaling.whitener.T @ np.eye(fit.layout.size)[places[f"theta_{j}"]]
        slopes |= {f"{name} in the equation of {regressor}": row for name, row in zip(data.proxies, rows, strict=True)}
    return [name for name, row in slopes.items() if np.linalg.norm(row @ flat) > 0.1 * np.linalg.norm(row)]

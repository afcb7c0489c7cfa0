"""Reads what an estimator returns into arrays that follow the order of the truth."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.fit_censored import CensoredFit
from censjax.core.likelihood.fit_joint import JointFit
from censjax.core.solve.newton import Status
from censjax.errors import OptionError

Records = dict[str, dict[str, np.ndarray]]
"""By estimator, arrays with one entry a replication: `estimates`, `errors` and `status`.

There may also be profile sets, the fit's own `intervals` at the `LEVELS`, the `df` of its t quantiles, and the
`message` of an exception.
"""

LEVELS = (0.9, 0.95, 0.99)

_CONSTANT = ("Intercept", "const")


def record_of(estimator: str, fit: Any, terms: Sequence[str]) -> dict[str, Array]:
    """One replication's entries. It runs in NumPy or traced."""
    estimates, errors = _estimates_and_errors(fit, len(terms))
    names, values = _flat(estimator, estimates)
    order, xp = _order(estimator, fit, names, len(values), terms), namespace(values)
    if errors is None:
        spread = values * np.nan
    else:
        labels, spread = _flat(estimator, errors)
        if len(spread) != len(values) or (names and labels and set(labels) != set(names)):
            raise OptionError(f"{estimator!r} must return one standard error for each estimate, under the same names.")
        spread = spread[np.array([labels.index(name) for name in names])] if names and labels else spread
    converged = getattr(fit, "converged", getattr(fit, "success", True))
    status = namespace(converged).where(converged, 0, Status.TOO_MANY_STEPS.value)
    # Other libraries give `status` codes of their own.
    status = fit.status if type(fit).__module__.startswith("censjax") and hasattr(fit, "status") else status
    broken = (status == 0) & ~xp.isfinite(values[order]).all()
    record = {
        "estimates": values[order],
        "errors": spread[order],
        "status": namespace(broken).where(broken, Status.NOT_FINITE.value, status),
    }
    return record | _intervals(fit, order, len(values))


def failure(terms: Sequence[str], error: Exception) -> dict[str, Array]:
    """The entries of a replication in which the estimator raised."""
    blank, message = np.full(len(terms), np.nan), np.asarray(f"{type(error).__name__}: {error}"[:300])
    return {"estimates": blank, "errors": blank, "status": np.asarray(Status.RAISED.value), "message": message}


def joined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """One estimator's runs of replications, end to end. A field that some of them lack is blank there."""
    examples = {field: values for part in parts for field, values in part.items()}

    def column(part: Mapping[str, np.ndarray], field: str) -> np.ndarray:
        shape, blank = (len(part["status"]), *examples[field].shape[1:]), "" if field == "message" else np.nan
        return part[field] if field in part else np.full(shape, blank)

    return {field: np.concatenate([column(part, field) for part in parts]) for field in examples}


def _estimates_and_errors(fit: Any, count: int) -> tuple[Any, Any]:
    if isinstance(fit, pd.DataFrame) and "estimate" in fit:
        return fit["estimate"], fit.get("std_error")
    if isinstance(fit, Mapping | pd.Series):
        return fit, None
    if type(fit) is tuple and len(fit) == 2:
        # Two arrays that hold as many numbers as the truth are all estimates.
        named = isinstance(fit[0], Mapping | pd.Series)
        return fit if named or sum(map(np.size, jax.tree.leaves(fit))) == 2 * count else (fit, None)
    estimates, errors = _member(fit, "coef", "params", "estimates"), _member(fit, "bse", "std_errors", "se", "errors")
    if estimates is None:
        return fit, None
    if errors is None and hasattr(fit, "cov"):
        errors = namespace(fit.cov).sqrt(namespace(fit.cov).diagonal(fit.cov))
    return estimates, errors


def _member(fit: Any, *names: str) -> Any:
    """The first of these attributes that there is. Some libraries make it a method."""
    found = next((getattr(fit, name) for name in names if hasattr(fit, name)), None)
    return found() if callable(found) else found


def _flat(estimator: str, values: Any) -> tuple[list[str], Array]:
    """The numbers in one vector, with their names if they have any. A dict comes in JAX's order."""
    if isinstance(values, pd.Series):
        labelled = all(isinstance(label, str) for label in values.index)
        return list(values.index) if labelled else [], values.to_numpy(dtype=float)
    try:
        paths = jax.tree.leaves_with_path(values)
        xp = namespace(values)
        vector = xp.concatenate([xp.ravel(xp.asarray(leaf, dtype=float)) for _, leaf in paths])
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"{estimator!r} returns a {type(values).__name__}. It must return a fit, its estimates, or a pair of "
            "estimates and standard errors."
        ) from error
    if not isinstance(values, Mapping) and not hasattr(values, "_fields"):
        return [], vector
    keys = [jax.tree_util.keystr(path[:1], simple=True) for path, _ in paths]
    sizes = {key: sum(np.size(leaf) for own, (_, leaf) in zip(keys, paths, strict=True) if own == key) for key in keys}
    return [key if size == 1 else f"{key}[{i}]" for key, size in sizes.items() for i in range(size)], vector


def _order(estimator: str, fit: Any, names: list[str], count: int, terms: Sequence[str]) -> np.ndarray:
    """The place of each of the truth's terms among the estimates."""
    # statsmodels makes up names for an array's columns, and a named tuple's fields need not be the truth's.
    optional = not names or hasattr(getattr(fit, "params", fit), "_fields")
    names = names or list(getattr(getattr(fit, "model", None), "exog_names", None) or ())
    places = {name: place for place, name in enumerate(names) if len(names) == count}
    places = {alias: places[name] for name in _CONSTANT if name in places for alias in _CONSTANT} | places
    if all(term in places for term in terms):
        return np.array([places[term] for term in terms])
    if not optional:
        raise OptionError(f"{estimator!r} returns {', '.join(names)}, so truth must have those names, or some of them.")
    if count != len(terms):
        raise OptionError(f"{estimator!r} returns {count} estimates with no names, but truth has {len(terms)}.")
    if isinstance(fit, CensoredFit | JointFit) and (isinstance(fit, CensoredFit) or fit.params.theta is not None):
        # The slope of the argument x comes first, and W's columns have no names.
        places = {name: 0 for name in ("beta", "x") if name in terms and (name == "x" or "x" not in terms)}
        if not places and terms[0] in _CONSTANT:
            raise OptionError(
                f"{estimator!r} returns the censored regressor's slope first, where truth has {terms[0]}. Name that "
                'slope "x", or list it first.'
            )
    known = {term: places[term] for term in terms if term in places}
    others = iter(place for place in range(count) if place not in known.values())
    return np.array([known[term] if term in known else next(others) for term in terms])


def _intervals(fit: Any, order: np.ndarray, count: int) -> dict[str, Array]:
    """What a table needs to judge the intervals that the fit itself would report."""
    if (sets := getattr(fit, "sets", None)) is not None:
        places = np.full(count, -1)
        places[order] = np.arange(len(order))
        return sets._asdict() | {"coefficients": namespace(sets).asarray(places)[sets.coefficients]}
    if callable(getattr(fit, "conf_int", None)) and "alpha" in inspect.signature(fit.conf_int).parameters:
        ends = [np.asarray(fit.conf_int(alpha=1 - level), dtype=float)[order] for level in LEVELS]
        return {"intervals": np.stack(ends, axis=1)}
    return {"df": fit.df_inference} if hasattr(fit, "df_inference") else {}

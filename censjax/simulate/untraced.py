"""Designs and estimators that JAX cannot trace, which run in Python one replication at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from censjax.errors import FormulaError, OptionError, PrecisionError
from censjax.simulate.designs import Estimator
from censjax.simulate.records import Records, failure, joined, record_of

IGNORED_KEY = (
    "The design ignores its key, so its samples are not independent draws that can be repeated. Draw with jax.random, "
    "or with np.random.default_rng(jax.random.key_data(key).tolist())."
)

# A small discrete sample can repeat by chance, but not so many times.
_TRIES = 20


def fit_each(estimators: Mapping[str, Estimator], samples: Iterable[Any], terms: Sequence[str]) -> Records:
    found: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in estimators}
    for sample in samples:
        for name, estimator in estimators.items():
            # An estimator may change its sample in place.
            record = _fit(name, estimator, jax.tree.map(_copied, sample), terms)
            found[name].append({field: np.asarray(value)[None] for field, value in record.items()})
    return {name: joined(records) for name, records in found.items()}


def _fit(name: str, estimator: Estimator, sample: Any, terms: Sequence[str]) -> dict[str, Any]:
    try:
        fit = estimator(sample)
    except (FormulaError, OptionError, PrecisionError):
        raise
    except (ValueError, ArithmeticError, RuntimeError) as error:
        # These are what an unlucky sample causes. Any other exception is a mistake in the code.
        return failure(terms, error)
    return record_of(name, fit, terms)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray | pd.DataFrame | pd.Series) else leaf


def require_keyed(draw: Callable[[int], Any]) -> None:
    """Refuse a design whose sample is not a function of its replication's key, or is the same for all."""
    first = draw(0)
    if not _same(first, draw(0)) or all(_same(first, draw(number)) for number in range(1, _TRIES)):
        raise OptionError(IGNORED_KEY)


def _same(first: Any, second: Any) -> bool:
    def contents(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if not hasattr(leaf, "__array__"):
            # Other objects say nothing either way.
            return repr(leaf) if np.isscalar(leaf) else None
        values = np.asarray(leaf)
        return values.astype(str).tobytes() if values.dtype == object else values.tobytes()

    return list(map(contents, jax.tree.leaves(first))) == list(map(contents, jax.tree.leaves(second)))

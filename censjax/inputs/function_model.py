"""From a user's moment function to a conditional-moment model, in which endogenous variables may be missing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array
from censjax.core.user_functions import Fingerprinted
from censjax.errors import CensjaxError, DataError, OptionError
from censjax.inputs.conditioning import Conditioning
from censjax.inputs.design import require_finite
from censjax.inputs.expressions import check_levels
from censjax.inputs.moment_data import MomentData, MomentRows
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table

RowCallable = Callable[[Any, Mapping[str, Array]], Any]
"""A user's JAX function of the parameters and one row's values."""


@dataclass(frozen=True)
class Parameters:
    """A pytree of starting values, flattened in the order in which it was written."""

    start: Any
    names: tuple[str, ...]
    flat: np.ndarray
    _places: np.ndarray

    @classmethod
    def of(cls, start: Any) -> "Parameters":
        try:
            start = _as_floats(start)
            flat, unravel = ravel_pytree(start)
        except (TypeError, ValueError) as error:
            raise OptionError('start must hold numbers, as in start={"a": 0.0, "b": 1.0}.') from error
        if not flat.size or not jnp.isfinite(flat).all():
            raise OptionError('start must hold finite numbers, as in start={"a": 0.0, "b": 1.0}.')
        # JAX sorts a dict's keys, so each value's place in its order is looked up from the user's.
        named = dict(_named(start, unravel(jnp.arange(flat.size, dtype=float)), ""))
        places = np.array(list(named.values()))
        return cls(start, tuple(named), np.asarray(flat)[places], np.argsort(places))

    def unflatten(self, flat: Array) -> Any:
        return ravel_pytree(self.start)[1](flat[self._places])


def _as_floats(tree: Any) -> Any:
    if isinstance(tree, Mapping) or hasattr(tree, "to_dict"):
        return {key: _as_floats(value) for key, value in tree.items()}
    if isinstance(tree, list) and all(np.isscalar(item) for item in tree):
        return np.asarray(tree, dtype=float)
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype=float), tree)


def _named(written: Any, places: Any, prefix: str) -> Iterator[tuple[str, int]]:
    if isinstance(written, Mapping):
        for key, value in written.items():
            yield from _named(value, places[key], f"{prefix}.{key}" if prefix else str(key))
        return
    for path, leaf in jax.tree_util.tree_leaves_with_path(places):
        for index, place in np.ndenumerate(np.asarray(leaf)):
            suffix = f"[{','.join(map(str, index))}]" if index else ""
            yield f"{prefix or 'theta'}{jax.tree_util.keystr(path)}{suffix}", int(place)


@dataclass(frozen=True)
class TracedFunction:
    """A user's row function as it behaved when it was given, taking flat parameters and returning a vector.

    Attributes:
        columns: those that it reads.
        size: the length of its result.
    """

    program: Fingerprinted
    columns: tuple[str, ...]
    size: int

    @classmethod
    def of(cls, function: RowCallable, parameters: Parameters, table: Table) -> "TracedFunction":
        def flattened(flat: Array, row: Mapping[str, Array]) -> Array:
            parts = jax.tree.leaves(function(parameters.unflatten(flat), row))
            return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=float)

        spy = _Spy(table)
        try:
            size = jax.eval_shape(lambda flat: flattened(flat, spy), parameters.flat).size
            program = Fingerprinted.of(jax.jit(flattened), parameters.flat, dict.fromkeys(spy.read, np.float64(0)))
        except CensjaxError:
            raise
        except (TypeError, KeyError, IndexError, ValueError) as error:
            raise OptionError(
                "The function must take the parameters and one row, and use jax.numpy with no Python `if` on "
                f"their values. It raised {type(error).__name__}: {str(error).splitlines()[0]}"
            ) from error
        return cls(program, tuple(spy.read), size)

    def __call__(self, flat: Array, row: Mapping[str, Array]) -> Array:
        return self.program.function(flat, {name: row[name] for name in self.columns})

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot store a lambda or a notebook's function.
        return _unpickled, (cloudpickle.dumps((self.program.function.__wrapped__, self.columns, self.size)),)


def _unpickled(packed: bytes) -> TracedFunction:
    function, columns, size = cloudpickle.loads(packed)
    return TracedFunction(Fingerprinted(jax.jit(function), packed), columns, size)


class _Spy(dict):
    """A row that records which columns are asked of it."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self._table = table

    @property
    def read(self) -> list[str]:
        return list(self)

    def __missing__(self, name: str) -> Array:
        self._table.require(name)
        return self.setdefault(name, jnp.zeros(()))


@dataclass(frozen=True)
class FunctionModel:
    """E[moment(θ, row) | X] = 0, with the columns (n,) that the moment reads."""

    moment: TracedFunction
    parameters: Parameters
    columns: dict[str, np.ndarray]


def read_function_model(
    function: RowCallable,
    start: Any,
    given: Sequence[str] | str | None,
    table: Table,
    auxiliary: Sequence[str] | str | None,
    survey: SurveyOptions,
    keep_missing: bool,
) -> tuple[FunctionModel, MomentData]:
    if start is None or given is None:
        raise OptionError(
            'A moment function needs starting values and the exogenous columns, as in start={"a": 0.0}, '
            'given=["x"]. For an unconditional moment, pass given=[].'
        )
    parameters = Parameters.of(start)
    moment = TracedFunction.of(function, parameters, table)
    if not moment.columns:
        raise OptionError("The moment function reads no column of its row.")
    exogenous = {name: table.values(name) for name in ([given] if isinstance(given, str) else given)}
    for name, column in exogenous.items():
        if not isinstance(column, np.ndarray):
            check_levels(column, name)
    read = {name: table.numbers(name) for name in moment.columns}
    endogenous = {name: column for name, column in read.items() if name not in exogenous}
    rows = MomentRows(table, exogenous, endogenous, auxiliary, survey, keep_missing)
    while not rows.has_overlap(conditioning := Conditioning.of(rows.mask.count, rows.mask.select_all(exogenous))):
        pass

    columns, observed = rows.mask.select_all(read), rows.observed
    for name, column in columns.items():
        require_finite(column[observed], name)
    if observed.sum() <= max(len(parameters.names), moment.size):
        raise DataError(f"There are too few rows: {observed.sum()} complete, for {len(parameters.names)} parameters.")
    always_seen = {name: columns[name] for name in endogenous if name not in rows.incomplete}
    return FunctionModel(moment, parameters, columns), rows.read(conditioning, always_seen)

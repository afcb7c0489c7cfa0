"""From a user's moment function to a conditional-moment model, in which endogenous variables may be missing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array
from censjax.core.jaxprs import not_smooth_in
from censjax.core.jumps import share_of_jumps
from censjax.core.user_functions import Fingerprinted
from censjax.errors import CensjaxError, ConvergenceError, DataError, IdentificationError, OptionError
from censjax.inputs.formula.design import require_moderate
from censjax.inputs.formula.expressions import check_levels
from censjax.inputs.limits import check_memory, check_size
from censjax.inputs.moments.conditioning import Conditioning
from censjax.inputs.moments.data import MomentData, MomentRows
from censjax.inputs.snapshot import snapshot
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table
from censjax.runtime.forks import computing

RowCallable = Callable[[Any, Mapping[str, Array]], Any]
"""A user's JAX function of the parameters and one row's values."""

_SMOOTH_IT = (
    "The solver and the standard errors need two derivatives. Smooth it, for example with jax.nn.sigmoid(r / h) for "
    "r > 0, or jnp.sqrt(r**2 + h**2) for abs(r), where h is small."
)
_PROBED_ROWS = 2048
# Jumps that make this share of a moment's change put its standard errors out by about as much.
_HARMLESS_JUMPS = 0.05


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
        check_size(1, flat.size, "start; train a larger model on core.sel_objective with optax")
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
    _source: tuple[RowCallable, Parameters, list[str]] = field(compare=False)

    @classmethod
    def of(cls, function: RowCallable, parameters: Parameters, table: Table) -> "TracedFunction":
        names, read = table.names, dict[str, Array]()

        def call(function: RowCallable, flat: Array, value: Callable[[str], Array]) -> Array:
            parts = jax.tree.leaves(function(parameters.unflatten(flat), _Row(names, value)))
            return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=float)

        def record(name: str) -> Array:
            table.require(name)
            read[name] = np.float64(0)
            return jnp.zeros(())

        # A callback, a derivative rule or a pickle would otherwise read the user's variables as they are later.
        frozen = snapshot(function)
        try:
            size = jax.eval_shape(lambda flat: call(function, flat, record), parameters.flat).size
            program = Fingerprinted.of(lambda flat, row: call(frozen, flat, row.__getitem__), parameters.flat, read)
        except CensjaxError:
            raise
        except (AttributeError, TypeError, LookupError, ValueError) as error:
            raise OptionError(
                "The function must take the parameters and one row, and use jax.numpy with no Python `if` on "
                f"their values. It raised {type(error).__name__}: {str(error).splitlines()[0]}"
            ) from error
        return cls(program, tuple(read), size, (frozen, parameters, names))

    def __call__(self, flat: Array, row: Mapping[str, Array]) -> Array:
        return self.program(flat, {name: row[name] for name in self.columns})

    @contextmanager
    def blamed_if_not_smooth(self) -> Iterator[None]:
        """Around a fit. A jump or a kink in the parameters is a likelier cause of failure than the data are."""
        try:
            yield
        except (ConvergenceError, IdentificationError) as error:
            if rough := not_smooth_in(self.program.program, 0):
                raise type(error)(
                    f"The fit failed, and the function takes {' and '.join(rough)} of its parameters, so it may not be "
                    f"smooth in them. {_SMOOTH_IT} If it is smooth already, try other starting values, and check that "
                    "each parameter matters."
                ) from error
            raise

    def require_no_jumps(
        self, columns: Mapping[str, np.ndarray], estimates: np.ndarray, errors: np.ndarray, in_gradient: bool = False
    ) -> None:
        """After a fit. Derivatives do not see a jump near the estimates, so the standard errors would be wrong."""
        if not (rough := not_smooth_in(self.program.program, 0)):
            return
        count = len(columns[self.columns[0]])
        chosen = np.linspace(0, count - 1, _PROBED_ROWS).astype(int)
        # Fewer rows need a longer step to meet as many jumps. Unequal signs and sizes keep its parts from cancelling.
        step = 2 * np.sqrt(max(count / _PROBED_ROWS, 1)) * errors * np.cos(np.arange(len(errors)))
        rows = {name: columns[name][chosen] for name in self.columns}
        with computing():
            if share_of_jumps(self, in_gradient, estimates - step, 2 * step, rows) > _HARMLESS_JUMPS:
                raise OptionError(
                    f"The function takes {' and '.join(rough)} of its parameters, and is not smooth near the "
                    f"estimates, so the standard errors would be wrong. {_SMOOTH_IT}"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot store a lambda or a notebook's function.
        return _unpickled, (cloudpickle.dumps(self._source),)


def _unpickled(packed: bytes) -> TracedFunction:
    function, parameters, names = cloudpickle.loads(packed)
    with computing():
        return TracedFunction.of(function, parameters, Table({name: [0.0] for name in names}))


class _Row(Mapping[str, Array]):
    """One row of a table, whose values are fetched only when they are read."""

    def __init__(self, columns: Sequence[str], value: Callable[[str], Array]) -> None:
        self._columns, self._value = columns, value

    def __getitem__(self, name: str) -> Array:
        return self._value(name)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def get(self, name: str, default: Any = None) -> Any:
        return self._value(name) if name in self._columns else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


@dataclass(frozen=True)
class FunctionModel:
    """E[moment(θ, row) | X] = 0, with the columns (n,) that the moment reads."""

    moment: TracedFunction
    parameters: Parameters
    columns: dict[str, np.ndarray]
    missing_codes: MissingCodes = None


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
    widths = {name: 1 if isinstance(c, np.ndarray) else len(c.categories) for name, c in exogenous.items()}
    check_size(table.rows, sum(widths.values()) + moment.size * len(parameters.names), "given")
    check_memory(table.rows, max(sum(widths.values()), moment.size * len(parameters.names)), "conditional")
    rows = MomentRows(table, exogenous, endogenous, auxiliary, survey, keep_missing)
    while not rows.has_overlap(conditioning := Conditioning.of(rows.mask.count, rows.mask.select_all(exogenous))):
        pass

    columns, observed = rows.mask.select_all(read), rows.observed
    require_moderate({**conditioning.terms, **{name: column[observed] for name, column in columns.items()}})
    if observed.sum() <= max(len(parameters.names), moment.size):
        raise DataError(f"There are too few rows: {observed.sum()} complete, for {len(parameters.names)} parameters.")
    always_seen = {name: columns[name] for name in endogenous if name not in rows.incomplete}
    return FunctionModel(moment, parameters, columns, table.missing_codes), rows.read(conditioning, always_seen)

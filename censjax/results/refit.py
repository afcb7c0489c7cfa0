"""A fit as a pure function of its columns and weights."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, is_traced, require_x64, to_numpy
from censjax.core.solve.newton import Status
from censjax.errors import DataError, FormulaError, OptionError
from censjax.inputs.faults import noting_faults
from censjax.inputs.limits import MAX_LEVELS
from censjax.inputs.survey import Survey
from censjax.inputs.traced.table import TracedDesign, TracedTable
from censjax.inputs.traced.vocabulary import Vocabulary
from censjax.runtime.forks import computing
from censjax.runtime.passes import in_one_block

# So many of the fit's rows, and of those that it dropped, are read again to see that JAX reads them alike.
_CHECKED_ROWS = 16_384


class Refit(NamedTuple):
    """What a `FitFunction` returns. The numbers are NaN unless the fit converged.

    Attributes:
        params, bse: the estimates and their standard errors, by name and in the fit's order.
        cov: (k, k) their covariance, in that order.
        status: a `core.Status`.
        df_inference: the degrees of freedom of t quantiles, which are infinite for normal ones.
    """

    params: Mapping[str, Array]
    bse: Mapping[str, Array]
    cov: Array
    status: Array
    df_inference: Array

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value


class Refitted(NamedTuple):
    """Coefficients (k,) with their covariance (k, k) and a `Status`. `rows` counts those that set a t law's df."""

    coefficients: Array
    covariance: Array
    status: Array
    rows: Array


class Recipe(Protocol):
    """How an estimator is run again in JAX, with all that it chose from the data held as it was."""

    @property
    def survey(self) -> Survey:
        """The design, as it was read."""

    def own(self) -> Any:
        """The fit's rows as `estimate` takes them: a pytree of arrays (..., n)."""

    def encode(self, table: TracedTable, design: TracedDesign) -> tuple[Any, Survey]:
        """The same for traced columns. A row that is dropped gets no weight."""

    def estimate(self, arrays: Any, survey: Survey) -> Refitted: ...


def estimated(recipe: Recipe, arrays: Any, survey: Survey, unknown: Array = False) -> Refitted:
    """The recipe's estimate, which is NaN unless it converged. `unknown` says that some row could not be read."""
    with noting_faults() as faults, in_one_block():
        coefficients, covariance, status, rows = recipe.estimate(arrays, survey)
    unknown |= _at_fault(faults, survey).any()
    finite = jnp.isfinite(coefficients).all()
    status = jnp.where((status == Status.CONVERGED.value) & ~finite, Status.NOT_FINITE.value, status)
    status = jnp.where(unknown, Status.UNKNOWN_ROW.value, status)
    # As a factor, a failure makes the derivatives NaN too.
    failure = jnp.where(status == Status.CONVERGED.value, 1.0, np.nan)
    return Refitted(coefficients * failure, covariance * failure, status, rows)


@dataclass(frozen=True, repr=False, eq=False)
class FitFunction:
    """A fit as a pure function, which works under `jax.jit`, `jax.vmap` and `jax.grad`."""

    _recipe: Recipe
    _vocabulary: Vocabulary
    _names: tuple[str, ...]
    _df: int | None
    _separated: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe | None, names: tuple[str, ...], df: int | None) -> "FitFunction":
        """A formula that JAX cannot follow is refused now, and not at the first call."""
        if recipe is None:
            raise OptionError("as_function() needs the fit of a formula. For a function of your own, use censjax.core.")
        if recipe.survey.replicates:
            raise OptionError(
                "as_function() gives no replicate errors. Fit without them, and pass each one as weights."
            )
        own, function = recipe.own(), cls(recipe, Vocabulary(recipe.survey), names, df)
        try:
            with computing():
                return function._checked(own)
        except (DataError, FormulaError) as error:
            raise OptionError(
                f"as_function() cannot follow this formula in JAX. Store the term as a column, and fit again. {error}"
            ) from error

    def columns(self, data: Any = None) -> dict[str, Array]:
        """The columns that the fit reads, as arrays of numbers, from a frame or by default from the fit's own data.

        A label that is no number becomes its place among the fit's labels.
        """
        own = self._vocabulary.own
        return {name: column.copy() for name, column in own.items()} if data is None else self._vocabulary.numeric(data)

    def __call__(self, columns: Any, weights: Array | None = None) -> Refit:
        """Fit a dict of numeric columns, or a frame. `weights` multiply the sampling weights, and a 0 drops a row."""
        columns = self._vocabulary.numeric(columns)
        weights = weights if weights is None or isinstance(weights, jax.Array) else np.asarray(weights, dtype=float)
        if is_traced(columns, weights):
            require_x64()
            return self._compiled(columns, weights)
        with computing():
            return to_numpy(self._compiled(columns, weights))

    def __repr__(self) -> str:
        return f"FitFunction({', '.join(self._vocabulary.names)}) -> {', '.join(self._names)}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FitFunction":
        return self

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(self._refit)

    def _encoded(self, columns: Mapping[str, Array], weights: Array | None) -> tuple[Any, Survey, Array]:
        """The arrays and the design, with the kept rows (n,) that could not be read."""
        table = TracedTable(self._vocabulary, columns)
        if weights is not None and weights.shape != (table.rows,):
            raise DataError(f"weights must have one number for each of the {table.rows} rows, not {weights.shape}.")
        factors = jnp.ones(table.rows) if weights is None else 1.0 * weights
        with noting_faults() as faults, in_one_block():
            arrays, survey = self._recipe.encode(table, TracedDesign(factors, self._separated))
        return arrays, survey, _at_fault(faults, survey)

    def _refit(self, columns: Mapping[str, Array], weights: Array | None) -> Refit:
        arrays, survey, unknown = self._encoded(columns, weights)
        coefficients, covariance, status, rows = estimated(self._recipe, arrays, survey, unknown.any())
        errors = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0.0))
        df = jnp.maximum(rows - len(errors), 1) if self._df and not survey.clusters else self._df or np.inf
        params, bse = (OrderedDict(zip(self._names, values, strict=True)) for values in (coefficients, errors))
        return Refit(params, bse, covariance, status, jnp.asarray(df, dtype=float))

    def _checked(self, own: Any) -> "FitFunction":
        """This function, if it reads the fit's columns as the fit did. It learns which values were separated."""
        kept, columns = self._recipe.survey.kept, self._vocabulary.own
        inside, outside = (np.flatnonzero(rows) for rows in (kept, ~kept))
        places, others = (np.arange(len(rows))[:: 1 + len(rows) // _CHECKED_ROWS] for rows in (inside, outside))
        rows = np.concatenate([inside[places], outside[others]])

        def read(some: dict[str, Array]) -> tuple[Any, Array, Array]:
            arrays, survey, unknown = self._encoded(some, None)
            return arrays, survey.kept, unknown

        arrays, used, unknown = to_numpy(jax.jit(read)({name: column[rows] for name, column in columns.items()}))
        if (extra := rows[used & ~kept[rows]]).size and not self._separated:
            return replace(self, _separated=_separating_values(columns, extra, kept))._checked(own)

        def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
            ours, theirs = 1.0 * ours[..., : len(places)], 1.0 * theirs[..., places]
            rounding = 1e-9 * np.abs(theirs[np.isfinite(theirs)]).max(initial=0.0)
            return np.allclose(ours, theirs, rtol=0, atol=rounding, equal_nan=True)

        if unknown.any() or (used != kept[rows]).any() or not jax.tree.all(jax.tree.map(agree, arrays, own)):
            raise DataError("As plain numbers, its columns do not give the rows or the values that the fit had.")
        return self


def _at_fault(faults: list[Array], survey: Survey) -> Array:
    """(n,) the rows with weight that any of some masks (..., n) marks."""
    return reduce(or_, (jnp.atleast_2d(rows).any(axis=0) for rows in faults), False) & (survey.weights != 0)


def _separating_values(columns: dict[str, np.ndarray], dropped: np.ndarray, kept: np.ndarray) -> dict[str, np.ndarray]:
    """The values of discrete columns that only the `dropped` rows have."""
    found = {}
    for name, column in sorted(columns.items(), key=lambda item: len(np.unique(item[1]))):
        usual = np.unique(column[kept])
        values = np.setdiff1d(column[dropped], usual)
        if len(usual) <= min(MAX_LEVELS, kept.sum() / 2) and len(values := values[~np.isnan(values)]):
            found[name], dropped = values, dropped[~np.isin(column[dropped], values)]
    if len(dropped):
        raise OptionError(
            "as_function() cannot tell from any one column which rows this fit dropped for predicting something "
            "perfectly. Remove those rows, and fit again."
        )
    return found

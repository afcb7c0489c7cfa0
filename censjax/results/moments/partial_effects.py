"""Average partial effects of a SEL fit."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from censjax.core.arrays import Array
from censjax.core.inference.sandwich import meat
from censjax.errors import FormulaError, OptionError
from censjax.inputs.formula.design import join
from censjax.inputs.formula.syntax import expressions
from censjax.inputs.moments.function_model import FunctionModel, RowCallable, TracedFunction
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.table import Column, Table, take
from censjax.results.moments.state import SELState
from censjax.results.result import Coefficients


class _Effect(NamedTuple):
    """One variable's effect in each usable row (m,), and its derivatives (p, m) in the coefficients."""

    name: str
    values: np.ndarray
    slopes: np.ndarray


def average_partial_effects(
    state: SELState, reported: np.ndarray, prediction: RowCallable | None
) -> tuple[Coefficients, np.ndarray]:
    """The effects (e,), and their derivatives (e, p) in the coefficients, whose covariance is `reported`."""
    model, data, coefficients = state.model, state.data, state.surface.coefficients
    if isinstance(model, LinearModel):
        if prediction is not None:
            raise OptionError("A formula implies its prediction, so average_partial_effects takes none.")
        variables = model.encoder.read(model.formula.regressors, Table(model.variables), None)
        usable = data.observed if variables.keys() & set(data.incomplete) else np.ones_like(data.observed)
        effects = list(_of_formula(model, variables, usable, coefficients))
    else:
        usable = data.observed
        effects = list(_of_function(model, prediction, usable, coefficients))
    if not effects:
        raise OptionError("The prediction depends on no variable, so there are no partial effects.")

    def on_all_rows(values: np.ndarray) -> np.ndarray:
        """Where an effect cannot be computed, the transformation that serves the moment stands in."""
        if usable.all() or state.missing is None:
            return values
        widened = np.zeros((*values.shape[:-1], len(usable)))
        widened[..., usable] = values
        centre = values.mean(axis=-1, keepdims=True)
        return centre + state.missing.transform(widened - centre)

    shares = data.survey.weights / len(usable)
    values = on_all_rows(np.array([effect.values for effect in effects]))
    slopes = np.array([on_all_rows(effect.slopes) @ shares for effect in effects])
    means = values @ shares
    influence = (values - means[:, None]) * shares + slopes @ state.influence
    covariance = meat([(influence, slice(None))], data.survey.clusters)
    # The reported covariance of the coefficients need not be the plain sandwich.
    covariance += slopes @ (reported - meat([(state.influence, slice(None))], data.survey.clusters)) @ slopes.T
    return Coefficients(tuple(effect.name for effect in effects), means, covariance), slopes


def _of_formula(
    model: LinearModel, variables: Mapping[str, Column], usable: np.ndarray, coefficients: np.ndarray
) -> Iterator[_Effect]:
    variables, count = {name: take(column, usable) for name, column in variables.items()}, int(usable.sum())
    terms, scope = model.formula.regressors, model.encoder.scope

    def design(**changed: Column) -> np.ndarray:
        columns = join(model.encoder.design(terms, variables | changed, count).values())
        return np.array([columns[name] for name in model.regressors])

    table = Table(variables)
    labelled = {name for f in expressions(terms) if f.calls("C") for name in f.columns(table, scope)}
    for name, column in variables.items():
        if isinstance(column, pd.Categorical) or name in labelled:
            levels = pd.Categorical(column)
            at = [column[np.full(count, np.argmax(levels.codes == code))] for code in range(len(levels.categories))]
            labels = [
                f"{name}[{level:g}]" if isinstance(level, float) else f"{name}[{level}]" for level in levels.categories
            ]
            slopes = {
                label: design(**{name: level}) - design(**{name: at[0]})
                for label, level in zip(labels[1:], at[1:], strict=True)
            }
        elif _is_dummy(column):
            slopes = {name: design(**{name: np.ones(count)}) - design(**{name: np.zeros(count)})}
        else:
            step = 1e-6 * np.where(column == 0, column.std(), np.abs(column))
            near, far = (
                (design(**{name: column + h}) - design(**{name: column - h})) / (2 * h) for h in (step, 2 * step)
            )
            if not np.allclose(
                coefficients @ near, coefficients @ far, rtol=1e-2, atol=1e-4 * np.abs(coefficients @ far).mean()
            ):
                raise FormulaError(f"The formula jumps as {name} changes, so it has no derivative in {name}.")
            slopes = {name: near}
        yield from (_Effect(label, coefficients @ slope, slope) for label, slope in slopes.items() if slope.any())


def _of_function(
    model: FunctionModel, prediction: RowCallable | None, usable: np.ndarray, coefficients: np.ndarray
) -> Iterator[_Effect]:
    columns = {name: column[usable] for name, column in model.columns.items()}
    function = model.moment if prediction is None else TracedFunction.of(prediction, model.parameters, Table(columns))
    sign, dummies = (
        (-1.0 if prediction is None else 1.0),
        [name for name in function.columns if _is_dummy(columns[name])],
    )

    def effects(flat: Array, row: dict[str, Array]) -> dict[str, Array]:
        def predicted(row: dict[str, Array]) -> Array:
            return sign * function(flat, row)[0]

        differences = {
            name: predicted(row | {name: jnp.ones(())}) - predicted(row | {name: jnp.zeros(())}) for name in dummies
        }
        return jax.grad(predicted)(row) | differences

    both = jax.jit(jax.vmap(lambda flat, row: (effects(flat, row), jax.jacfwd(effects)(flat, row)), in_axes=(None, 0)))
    values, slopes = jax.tree.map(np.asarray, both(coefficients, columns))
    names = list(function.columns)
    if prediction is None:
        outcomes = [name for name in names if np.allclose(values[name], -1, rtol=1e-12) and not slopes[name].any()]
        if len(outcomes) != 1:
            raise OptionError(
                "The moment is not an outcome minus a prediction. Pass the prediction as a function of the "
                "parameters and a row."
            )
        names.remove(outcomes[0])
    return (_Effect(name, values[name], slopes[name].T) for name in names if slopes[name].any() or values[name].any())


def _is_dummy(column: np.ndarray) -> bool:
    return bool(((column == 0) | (column == 1)).all())

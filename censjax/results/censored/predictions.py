"""Evaluates a fitted model row by row, on the fitted data or on new data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import pandas as pd

from censjax.core.likelihood import hidden_values
from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.core.likelihood.integrals import PICKS, integration_rule
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.rows import Row
from censjax.errors import DataError, OptionError
from censjax.inputs.censored.gathering import SortedRows
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.fit import LikelihoodFit
from censjax.runtime.kernels import block_values
from censjax.runtime.reduction import Group, Reduction

Columns = Callable[[Block, np.ndarray], dict[str, np.ndarray]]
"""Further columns for a block, given its positions."""


@dataclass(frozen=True)
class FittedRows:
    """Some rows in the internal units of a fit."""

    fit: LikelihoodFit
    data: Observations
    reduction: Reduction

    @classmethod
    def of(cls, fit: LikelihoodFit, frame: Any = None, outcome: bool = True) -> "FittedRows":
        """The rows of `frame`, which need an `outcome` only if that is true, or else the fitted rows."""
        return cls(fit, *rows_of(fit.sample, frame, outcome))

    def evaluate(
        self,
        function: Callable[[Row], Callable | None],
        params: np.ndarray | None = None,
        columns: Columns = lambda block, positions: {},
    ) -> np.ndarray:
        """(n, ...) a row function's values. Where `function` gives none for a kind of row, they are NaN."""
        fit = self.fit

        def prepared(block: Block, positions: np.ndarray) -> Block:
            return fit.adapted(block._replace(columns=block.columns | columns(block, positions)))

        at = fit.solution.params if params is None else params
        return in_each_row(fit, self.data, self.reduction, function, at, prepared)

    def regressor_moments(self, given_outcome: bool) -> tuple[np.ndarray, np.ndarray]:
        """The means and variances (n, K) of the regressors."""

        def moments(row: Row) -> Callable | None:
            given = row if given_outcome else hidden_values.without_outcome(row)
            return hidden_values.RegressorMoments(given) if row.hidden else None

        count, scaling = self.fit.model.regressors, self.fit.sample.scaling
        first, second = np.split(self.evaluate(moments) * np.ones(2 * count), 2, axis=1)
        return self._restored(first, range(count)), np.nan_to_num(scaling.x_spread**2 * (second - first**2))

    def expected_regressor(self, given_outcome: bool) -> pd.Series | pd.DataFrame:
        frame = labelled(self.data, self.regressor_moments(given_outcome)[0], list(self.data.names[:-1]))
        return frame if frame.shape[1] > 1 else frame.iloc[:, 0]

    def censoring_functions(self, j: int) -> pd.DataFrame:
        centre, spread = self.fit.sample.scaling.x_centre[j], self.fit.sample.scaling.x_spread[j]
        if not self.data.limits[j]:
            raise DataError(f"{self.data.names[j]} has no limits between which it is seen, so these are not defined.")
        ends = {name: (end - centre) / spread for name, end in zip(("low", "high"), self.data.ends(j), strict=True)}
        function = hidden_values.CensoringFunctions(self.fit.model, j)
        found = self.evaluate(
            lambda row: function, None, lambda _, rows: {name: end[rows] for name, end in ends.items()}
        )
        found[:, 3:5] = centre + spread * found[:, 3:5]
        return labelled(self.data, found, ["P", "R", "p", "g0", "g1", "Psi"])

    def impute(self, count: int, seed: int) -> pd.DataFrame:
        for name, value, least in (("count", count, 1), ("seed", seed, 0)):
            if not isinstance(value, Integral) or value < least:
                raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        fit, scaling, marked, copies = self.fit, self.fit.sample.scaling, self.fit.sample.specification.imputed, []

        def draw(row: Row) -> Callable | None:
            return (
                hidden_values.Draw(row)
                if row.hidden or (row.outcome_hidden and fit.model.regressors in marked)
                else None
            )

        draws = np.random.default_rng(seed).multivariate_normal(
            fit.solution.params, fit.covariance, count, check_valid="ignore"
        )
        for copy, params in enumerate(draws):

            def uniforms(block: Block, positions: np.ndarray, copy: int = copy) -> dict[str, np.ndarray]:
                scramble, *picks = np.random.default_rng([seed, copy, positions[0]]).random((PICKS + 1, len(positions)))
                return {"scramble": scramble, "picks": np.array(picks), "y_fit": scaling.y_fit @ block.designs["gamma"]}

            copies.append(self._restored(self.evaluate(draw, params, uniforms), marked))
        names = [fit.sample.data.names[j] for j in marked]
        labels = pd.MultiIndex.from_product([range(1, count + 1), names], names=["imputation", "variable"])
        return labelled(self.data, np.hstack(copies), labels if len(names) > 1 else labels.droplevel(1))

    def _restored(self, values: np.ndarray, chosen: Sequence[int]) -> np.ndarray:
        """Some variables in the data's units: from `values` (n, ...) where they are hidden, and else as they are."""
        scaling, variables = self.fit.sample.scaling, self.data.variables
        centre, spread = np.append(scaling.x_centre, 0.0), np.append(scaling.x_spread, scaling.y_scale)
        columns = [variables[j].value.copy() for j in chosen]
        for column, j in zip(columns, chosen, strict=True):
            if len(rows := np.flatnonzero(variables[j].hidden)):
                column[rows] = centre[j] + spread[j] * values[rows, j]
        return np.transpose(columns)


class RowModel(Protocol):
    """What evaluates a row function. `points` and `seed` are those of its integrals."""

    @property
    def model(self) -> Model: ...

    @property
    def layout(self) -> ParameterLayout: ...

    @property
    def points(self) -> int: ...

    @property
    def seed(self) -> int: ...


def in_each_row(
    fit: RowModel,
    data: Observations,
    reduction: Reduction,
    function: Callable[[Row], Callable | None],
    params: np.ndarray,
    prepared: Callable[[Block, np.ndarray], Block] = lambda block, positions: block,
    kernel: Callable = block_values,
) -> np.ndarray:
    """(n, ...) what `kernel` makes of a row function, in the data's order. It is NaN where there is no function."""
    rule = integration_rule(fit.points, 0, fit.seed)

    def of_block(group: Group, place: int) -> tuple[np.ndarray, np.ndarray]:
        block, positions = prepared(group.blocks[place], group.positions[place]), group.positions[place]
        block, real = block if group.pattern.complete else block.sharing(rule), np.count_nonzero(block.weights)
        found = kernel(function(Row.of(fit.model, group.pattern)), fit.layout, params, block)
        return np.asarray(found)[:real], positions[:real]

    blocks = list(reduction.map(of_block, lambda pattern: function(Row.of(fit.model, pattern)) is not None))
    values = np.full((len(data.y.value), *(blocks[0][0].shape[1:] if blocks else [1])), np.nan)
    for found, positions in blocks:
        values[positions] = found
    return values


def rows_of(sample: Sample, frame: Any, outcome: bool) -> tuple[Observations, Reduction]:
    data = CensoredRegressors(sample.specification, sample).observations(frame, outcome)
    if frame is None:
        return data, sample.reduction
    return data, Reduction(sample.pack(SortedRows(sample.specification, data, sample.model)))


def require_an_average(model: Model, data: Observations) -> None:
    if model.family.exponential_mean and model.basis and not data.complete.all():
        raise OptionError(
            "An exponential mean that is curved in a hidden regressor may have no average. Pass rows that show "
            "every regressor."
        )


def labelled(data: Observations, values: np.ndarray, columns: Any) -> pd.DataFrame:
    survey = data.survey
    whole = np.full((len(survey.kept), values.shape[1]), np.nan)
    whole[survey.kept] = values
    return pd.DataFrame(whole, index=survey.labels, columns=columns)

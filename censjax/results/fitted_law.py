"""Evaluates a fitted law row by row, on the fitted data or on new data."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from censjax.core import hidden_law
from censjax.core.assembler import Block, Layout
from censjax.core.likelihood import each_row
from censjax.errors import OptionError
from censjax.inputs.censored_data import CensoredData, CensoredReader
from censjax.inputs.censored_sample import CensoredSample
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.survey import SurveyOptions


@dataclass(frozen=True)
class FittedLaw:
    """Parameters (p,) and their covariance, in the internal units of a sample."""

    sample: CensoredSample
    layout: Layout
    params: np.ndarray
    covariance: np.ndarray

    def evaluate(self, function: Callable, rows: Block, params: np.ndarray | None = None) -> Any:
        with jax.enable_x64(True):
            return each_row(function, self.layout, self.params if params is None else params, rows)

    def predict(self, frame: Any) -> pd.Series:
        data, rows = self._read(frame, outcome=False)
        scaling, parts = self.sample.scaling, self.layout.split(self.params)
        hidden = self.evaluate(hidden_law.hidden_mean, rows) if "theta" in parts else np.nan
        x = np.where(data.side == 0, rows.columns["x"], hidden)
        controls = (scaling.outcome_fit + scaling.y_scale * parts["gamma"]) @ rows.designs[self.sample.designs["gamma"]]
        name = self.sample.data.outcome
        return _labelled({name: controls + scaling.y_scale * parts["beta"] * x}, data)[name]

    def expected_regressor(self, frame: Any, given_outcome: bool) -> pd.Series:
        data, rows = self._read(frame, outcome=given_outcome)
        hidden = self.evaluate(hidden_law.hidden_mean_given_outcome if given_outcome else hidden_law.hidden_mean, rows)
        x = self._restored(np.where(data.side == 0, rows.columns["x"], hidden))
        return _labelled({data.regressor: x}, data)[data.regressor]

    def censoring_functions(self, frame: Any) -> pd.DataFrame:
        data, rows = self._read(frame, outcome=False)
        scaling, ends = self.sample.scaling, {}
        for name, side in (("low", -1), ("high", 1)):
            end = np.full(len(data.side), side * np.inf)
            for limit in data.limits:
                end = np.where(limit.side == side, limit.value, end)
            ends[name] = (end - scaling.x_shift) / scaling.x_scale
        found = self.evaluate(hidden_law.censoring_functions, rows._replace(columns=rows.columns | ends))
        found |= {name: self._restored(found[name]) for name in ("g0", "g1")}
        return _labelled({name: found[name] for name in ("P", "R", "p", "g0", "g1", "Psi")}, data)

    def impute(self, count: int, seed: int) -> pd.DataFrame:
        for name, value, least in (("count", count, 1), ("seed", seed, 0)):
            if not isinstance(value, Integral) or value < least:
                raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        data, rows = self._read(None, outcome=True)
        rng, hidden = np.random.default_rng(seed), data.side != 0
        censored = jax.tree.map(lambda array: array[..., hidden], rows)
        copies = np.tile(rows.columns["x"], (count, 1))
        draws = rng.multivariate_normal(self.params, self.covariance, count, check_valid="ignore")
        for copy, params in zip(copies, draws, strict=True):
            if hidden.any():
                law = self.evaluate(hidden_law.hidden_law_given_outcome, censored, params)
                copy[hidden] = _draw(law, data.side[hidden], rng)
        return _labelled(dict(enumerate(self._restored(copies), 1)), data).rename_axis(columns="imputation")

    def _read(self, frame: Any, outcome: bool) -> tuple[CensoredData, Block]:
        fitted = self.sample.data
        if frame is None:
            return fitted, self.sample.unpacked()
        table = fitted.model.new_table(frame)
        new = CensoredReader(fitted.model, table, caller_scope(), SurveyOptions(), fitted.memory, outcome).read()
        return new, self.sample.scaled(new)

    def _restored(self, x: np.ndarray) -> np.ndarray:
        return self.sample.scaling.x_shift + self.sample.scaling.x_scale * x


def _draw(law: hidden_law.HiddenLaw, side: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One value a row: a piece by its mass, and then a quantile of that piece."""
    piece = np.argmax(law.log_mass + rng.gumbel(size=law.log_mass.shape), axis=1)
    _, mean, sd, depth = (field[np.arange(len(side)), piece] for field in law)
    return mean - side * sd * special.ndtri_exp(special.log_ndtr(depth) - rng.exponential(size=len(side)))


def _labelled(columns: dict[Any, np.ndarray], data: CensoredData) -> pd.DataFrame:
    values = np.full((len(data.kept), len(columns)), np.nan)
    values[data.kept] = np.transpose(list(columns.values()))
    return pd.DataFrame(values, index=data.index, columns=list(columns))

"""A linear moment model's columns as JAX arrays: traced rows with the levels of a fit, or its own on a device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import pandas as pd

from censjax.core.arrays import Array, is_traced
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.moments.basis import Basis, orthonormal
from censjax.inputs.moments.conditioning import Conditioning, Feature
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel, encode, raw_columns
from censjax.inputs.survey import Survey
from censjax.inputs.table import Column, is_missing
from censjax.inputs.traced.encoder import TracedEncoder, level_codes
from censjax.inputs.traced.table import looked_up


class MomentColumns(NamedTuple):
    """Every array (n,) of a model and its data.

    Attributes:
        columns: the regressors, the instruments and the outcome.
        variables: the conditioning variables, with codes for categories.
    """

    columns: NamedColumns
    variables: NamedColumns
    observed: Array

    @classmethod
    def of(cls, model: LinearModel, data: MomentData) -> "MomentColumns":
        columns = {**data.given.terms, **model.regressors, model.outcome: model.y}
        return cls(columns, {name: _numbers(own) for name, own in data.everything.variables.items()}, data.observed)

    def in_place_of(self, model: LinearModel, data: MomentData, survey: Survey) -> tuple[LinearModel, MomentData]:
        """The model and its data with these rows."""

        def own(names: Mapping[str, Any]) -> NamedColumns:
            return {name: self.columns[name] for name in names}

        def again(fitted: Conditioning) -> dict[str, Column]:
            pairs = ((name, self.variables[name], own) for name, own in fitted.variables.items())
            return {n: _Coded(new, old.categories) if isinstance(old, pd.Categorical) else new for n, new, old in pairs}

        count, counted, others = len(self.observed), 1.0 * (survey.weights > 0), again(data.always_seen)
        given = _Again(count, again(data.given), own(data.given.terms), data.given, counted, data.everything)
        always_seen = _Again(
            count, others, Conditioning.of(count, others).terms, data.always_seen, counted, data.everything
        )
        parts = {name: own(getattr(model, name)) for name in ("regressors", "controls", "excluded", "incomplete")}
        return (
            replace(model, y=self.columns[model.outcome], **parts),  # type: ignore[arg-type]
            replace(data, given=given, always_seen=always_seen, observed=self.observed, survey=survey),
        )


def read_traced(
    model: LinearModel, data: MomentData, table: Any, design: Any, keep_missing: bool
) -> tuple[MomentColumns, Survey]:
    """The rows of a `TracedTable`. Unless they are dropped, only variables that had gaps in the fit may have any."""
    formula, encoder, mask = model.formula, TracedEncoder.of(model.encoder), design.mask(table)
    raw, required, modelled = raw_columns(formula, encoder, table)
    auxiliary = {
        n: table.values(n) for n in data.always_seen.variables if n != model.outcome and n not in model.endogenous
    }
    mask.drop_missing(required | auxiliary | ({} if keep_missing else modelled))
    design.drop_unusable(table, mask)
    observed = mask.keep
    for name, column in modelled.items():
        observed &= ~is_missing(column)
        faulty(is_missing(column) & (name not in data.incomplete))

    variables = mask.select_all(raw | auxiliary)
    encoded = encode(formula, encoder, table, variables, data.incomplete, observed, mask.select)
    found = {**encoded.instruments, **encoded.of(formula.regressors), model.outcome: encoded.y}
    written = {name: encoder.value(expression, variables) for name, expression in model.conditioning.items()}
    values = found | {name: variables[name] for name in auxiliary} | written
    numbers = {
        name: level_codes(values[name], own.categories) if isinstance(own, pd.Categorical) else 1.0 * values[name]
        for name, own in data.everything.variables.items()
    }
    columns = {name: found[name] for name in MomentColumns.of(model, data).columns}
    return MomentColumns(columns, numbers, observed), design.read(table, mask)


class _Coded(NamedTuple):
    codes: Array
    categories: pd.Index


def _numbers(column: Column) -> Array:
    return getattr(column, "codes", column)


@dataclass(frozen=True)
class _Again(Conditioning):
    """Other rows of the `fitted` variables, which are part of the `whole`. Only those with a 1 in `kept` count."""

    fitted: Conditioning
    kept: Array
    whole: Conditioning

    def joined(self, other: Conditioning) -> "_Again":
        return replace(
            self,
            variables={**self.variables, **other.variables},
            terms={**self.terms, **other.terms},
            fitted=self.whole,
        )

    @cached_property
    def discrete(self) -> dict[str, Array]:
        return {name: _numbers(self.variables[name]) for name in self.fitted.discrete}

    def cells_of(self, names: Iterable[str]) -> Array:
        cells = self.fitted.cells_of(names := list(names))
        if not is_traced(self.kept):
            return jnp.asarray(cells)
        known = [_numbers(self.fitted.variables[name]) for name in names]
        return looked_up([self.discrete[name] for name in names], known, cells) + jnp.zeros(self.rows, dtype=int)

    @property
    def cell_count(self) -> int:
        return self.fitted.cell_count

    @property
    def counted(self) -> Array:
        return self.kept

    @cached_property
    def features(self) -> list[Feature]:
        variables = {name: _numbers(column) for name, column in self.variables.items()}
        return [feature.of(variables) for feature in self.fitted.features]

    def basis(self, weights: Array, columns: Callable[[Conditioning], Mapping[str, Array]]) -> Basis:
        """Of traced columns, those that were redundant in the fit are left out."""
        names = self.fitted.basis(self.fitted.counted, columns).names if is_traced(weights) else None
        return orthonormal(columns(self), weights, names)

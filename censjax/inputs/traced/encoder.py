"""Evaluates a fitted formula's terms on JAX arrays, with the levels, knots and contrasts of the fit."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.parser.types import Term

from censjax.core.arrays import Array
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import NamedColumns, code_terms, needed, require_finite
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression
from censjax.inputs.formula.functions import Category
from censjax.inputs.formula.syntax import Terms, expression_of, expressions
from censjax.inputs.formula.traced_column import TracedBasis
from censjax.inputs.table import Column, Labelled
from censjax.inputs.text import label_of, parse_numbers
from censjax.inputs.traced.table import looked_up


class _Factor(NamedTuple):
    """Either `codes` (n,) among some levels or `numbers` (k, n). `kind` holds the levels or the basis, if any."""

    width: int
    codes: Array
    numbers: Array
    kind: Any

    def units(self, places: np.ndarray) -> Any:
        """The factor as formulaic takes it, on rows each of which has one level, or a 1 in one column."""
        if isinstance(self.kind, Category):
            return replace(self.kind, data=pd.Series(pd.Categorical.from_codes(places, self.kind.levels)))
        if isinstance(self.kind, pd.Index):
            return pd.Series(pd.Categorical.from_codes(places, self.kind))
        if self.kind is None:
            return np.ones(len(places))
        example, units = self.kind.example, np.eye(self.width)[places]
        own = dict(zip(example, units.T, strict=True)) if isinstance(example, dict) else units
        return FactorValues(own, example.__formulaic_metadata__) if isinstance(example, FactorValues) else own


class TracedEncoder(Encoder):
    """An encoder that has learnt, for a `TracedTable`."""

    @classmethod
    def of(cls, fitted: Encoder) -> "TracedEncoder":
        return cls(**vars(fitted))

    def read(self, terms: Iterable[Term], table: Any, mask: Any) -> dict[str, Column]:
        terms = tuple(terms)
        variables = {name: table.values(name) for f in expressions(terms) for name in f.columns(table, self.scope)}
        if mask is not None:
            mask.drop_missing(needed(terms, variables))
        return variables

    def outcome(self, term: Term, variables: Mapping[str, Column], rows: int) -> tuple[str, Array]:
        (factor,) = expressions([term])
        return factor.label, require_finite(1.0 * self.value(factor, variables), factor.label)

    def value(self, expression: Expression, variables: Mapping[str, Column]) -> Any:
        return variables[expression.column] if expression.column else self.evaluate(expression, variables)

    def design(self, terms: Terms, variables: Mapping[str, Column], rows: int) -> dict[Term, NamedColumns]:
        """A term is linear in each factor, so coding every combination of units gives the matrix that codes any row."""
        factors = {f: self._factor(e, variables) for t in terms for f in t.factors if (e := expression_of(f))}
        # Levels come before numbers.
        own = [sorted((f for f in t.factors if f in factors), key=lambda f: factors[f].codes is None) for t in terms]
        sizes = [prod(factors[factor].width for factor in listed) for listed in own]
        runs = [slice(end - size, end) for end, size in zip(accumulate(sizes), sizes, strict=True)]
        places = {factor: np.zeros(sum(sizes), dtype=int) for factor in factors}
        for listed, run in zip(own, runs, strict=True):
            for factor, axis in zip(listed, np.indices([factors[f].width for f in listed]), strict=True):
                places[factor][run] = axis.ravel()
        coded = code_terms(list(terms), {f: factors[f].units(places[f]) for f in factors}, sum(sizes)) if terms else {}
        return {
            term: _columns([factors[f] for f in listed], {name: c[run] for name, c in coded[term].items()}, rows)
            for term, listed, run in zip(terms, own, runs, strict=True)
        }

    def _factor(self, expression: Expression, variables: Mapping[str, Column]) -> _Factor:
        value, levels = self.value(expression, variables), self.state(expression.code).get("coding", {}).get("levels")
        if levels is None:
            basis = value if isinstance(value, TracedBasis) else None
            numbers: Array = basis.array if basis else jnp.asarray(value, dtype=float)[None]
            require_finite(numbers, expression.label)
            return _Factor(len(numbers), None, numbers, basis)
        if isinstance(value, Category):
            return _Factor(len(levels), level_codes(value.data, levels), None, replace(value, levels=levels))
        return _Factor(len(levels), level_codes(value, levels), None, levels)


def _columns(factors: list[_Factor], on_units: NamedColumns, rows: int) -> NamedColumns:
    """A term's columns, given their values on every combination of its factors' units."""
    codes, numbers = 0, jnp.ones((1, rows))
    for factor in factors:
        if factor.codes is None:
            numbers = (numbers[:, None] * factor.numbers).reshape(-1, rows)
        else:
            codes = codes * factor.width + factor.codes

    def column(table: np.ndarray) -> Array:
        parts = (jnp.asarray(own)[codes] * numbers[k] for k, own in enumerate(table.T) if own.any())
        return sum(parts, jnp.zeros(rows))

    return {name: column(values.reshape(-1, len(numbers))) for name, values in on_units.items()}


def level_codes(value: Column, levels: pd.Index) -> Array:
    """(n,) each row's place among a factor's levels. A row that has none of them is at fault."""
    if not isinstance(value, Labelled):
        written = pd.Index(map(label_of, levels), dtype="string")
        numbers = levels.to_numpy(float) if levels.dtype.kind in "fiub" else parse_numbers(written)
        return looked_up([1.0 * value], [numbers], np.arange(len(levels)))
    places = {label_of(level): place for place, level in enumerate(levels)}
    codes = jnp.asarray([-1 if pd.isna(own) else places.get(label_of(own), -1) for own in value.labels])[value.places]
    faulty(codes < 0)
    return jnp.maximum(codes, 0)

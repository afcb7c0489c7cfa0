"""The regressors of a fitted censored regression, for any rows or at any true values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from censjax.errors import OptionError
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Specification
from censjax.inputs.formula.design import NamedColumns, require_finite
from censjax.inputs.rank import relation_gap
from censjax.inputs.regressors import EncodedRows, Typical
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Column, Table

# A gap below this share of a column's size is rounding.
_TIED = 1e-7


@dataclass(frozen=True)
class CensoredRegressors:
    """`as_recorded` takes a limit for the value that it hides. `dummies` name the columns that mark censored rows."""

    specification: Specification
    sample: Sample | None
    as_recorded: bool = False
    dummies: tuple[str, ...] = ()

    @cached_property
    def typical(self) -> Typical:
        assert self.sample is not None
        specification, raw = self.specification, self.sample.data.raw
        marked = {
            specification.markers[j].variable.label: replace(own, values=own.values[raw.kept], side=own.side[raw.kept])
            for j, own in raw.readings.items()
            if j < specification.count
        }
        return Typical.of(specification.formula.regressors, raw.columns, marked, marked)

    def table(self, data: Any) -> Table:
        return Table(data, self.specification.options.missing_codes, new=True)

    def observations(self, data: Any, outcome: bool) -> Observations:
        """The rows of `data`, which need an `outcome` only if that is true, or with None the fitted rows."""
        if data is not None:
            selection = self.specification.select(self.table(data), SurveyOptions(), fitting=False, outcome=outcome)
            found = self.specification.encode(selection)
            if self.sample and self.sample.separated and (unknown := _singled_out(self.sample, found)).any():
                selection.mask.drop_among_kept(unknown, "a regressor that was dropped for separation singles it out")
                return self.specification.encode(selection)
            return found
        assert self.sample is not None
        if self.sample.reduction.source is not None:
            raise OptionError(
                "The fitted rows were streamed or spread over hosts. Pass the rows that you want as data."
            )
        return self.sample.data

    def encode(self, data: Any, outcome: bool) -> EncodedRows:
        found = self.observations(data, outcome)
        columns = self._columns([x.value for x in found.variables[:-1]], found.equations)
        known, offset = found.complete | self.as_recorded, 0.0 if found.offset is None else found.offset
        return EncodedRows(found.survey.kept, found.survey.labels, columns, known, found.y, offset)

    def design(self, columns: Mapping[str, Column], rows: int) -> NamedColumns:
        specification = self.specification
        values = [
            require_finite(
                specification.encoder.transform(marker, columns)(columns[marker.variable.label]), marker.name
            )
            for marker in map(specification.markers.__getitem__, range(specification.count))
        ]
        return self._columns(values, specification.outcome_designs(dict(columns), rows))

    def _columns(self, x: Sequence[np.ndarray], equations: Mapping[str, NamedColumns]) -> NamedColumns:
        dummies = {name: np.zeros_like(x[0]) for name in self.dummies}
        return equations["gamma"] | dummies | self.specification.shapes.columns(x, equations)


def _singled_out(sample: Sample, data: Observations) -> np.ndarray:
    """(n,) the new rows in which a dropped control breaks the tie to the others that it had in the fitted rows."""
    fitted, new = sample.data.equations["gamma"], data.equations["gamma"]
    both, unknown = {name: np.r_[fitted[name], new[name]] for name in fitted}, np.zeros(len(data.complete), dtype=bool)
    among = np.r_[np.ones(len(sample.data.complete), dtype=bool), unknown]
    for name in fitted.keys() - {*sample.names["gamma"], *data.held}:
        gap = relation_gap(name, both, among)[~among]
        unknown |= np.abs(gap) > _TIED * np.abs(both[name]).max()
    return unknown

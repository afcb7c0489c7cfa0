"""The regressors of a fitted censored regression, for any rows or at any true values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from censjax.errors import OptionError
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.saved import restored_specification, specification_record
from censjax.inputs.censored.specification import Specification
from censjax.inputs.formula.design import NamedColumns, require_finite
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.rank import compress_columns, relation_gap
from censjax.inputs.records import Record
from censjax.inputs.regressors import Detached, EncodedRows, Typical
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Column, Table

# A gap below this share of a column's size is rounding.
_TIED = 1e-7


@dataclass(frozen=True)
class CensoredRegressors:
    """It has either the fit's `sample`, or is `detached` from it.

    Attributes:
        as_recorded: whether to take a limit for the value that it hides.
        dummies: the columns that mark censored rows.
        ties: if rows were dropped for separation, short columns with the controls' cross-products, and the names of
            those that the others determine.
    """

    kind: ClassVar[str] = "censored formula"

    specification: Specification
    sample: Sample | None
    as_recorded: bool = False
    dummies: tuple[str, ...] = ()
    detached: Detached | None = None
    ties: tuple[NamedColumns, list[str]] | None = None

    def without_rows(self) -> "CensoredRegressors":
        detached = self.detached or Detached(self.typical, {})
        return replace(self, sample=None, detached=detached, ties=self._ties)

    def record(self) -> Record:
        about = {"as_recorded": self.as_recorded, "dummies": self.dummies, "ties": self._ties}
        return {"specification": specification_record(self.specification), "typical": self.typical.record(), **about}

    @classmethod
    def restored(cls, record: Record) -> "CensoredRegressors":
        own = record["specification"]
        detached = Detached(Typical.restored(record["typical"]), own["encoder"]["constants"])
        return cls(
            restored_specification(own), None, record["as_recorded"], record["dummies"], detached, record["ties"]
        )

    @property
    def encoder(self) -> Encoder:
        return self.specification.encoder

    @cached_property
    def typical(self) -> Typical:
        if self.detached:
            return self.detached.typical
        assert self.sample is not None
        specification, raw = self.specification, self.sample.data.raw
        marked = {
            specification.markers[j].variable.label: replace(own, values=own.values[raw.kept], side=own.side[raw.kept])
            for j, own in raw.readings.items()
            if j < specification.count
        }
        return Typical.of(specification.formula.regressors, raw.columns, marked, marked)

    def table(self, data: Any) -> Table:
        codes = self.specification.options.missing_codes
        return self.detached.table(data, codes) if self.detached else Table(data, codes, new=True)

    def observations(self, data: Any, outcome: bool) -> Observations:
        """The rows of `data`, which need an `outcome` only if that is true, or with None the fitted rows."""
        if data is not None or self.sample is None:
            selection = self.specification.select(self.table(data), SurveyOptions(), fitting=False, outcome=outcome)
            found = self.specification.encode(selection)
            if self._ties and (unknown := _singled_out(*self._ties, found)).any():
                selection.mask.drop_among_kept(unknown, "a regressor that was dropped for separation singles it out")
                return self.specification.encode(selection)
            return found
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
        specification, columns = (
            self.specification,
            {**(self.detached.columns(rows) if self.detached else {}), **columns},
        )
        values = [
            require_finite(
                specification.encoder.transform(marker, columns)(columns[marker.variable.label]), marker.name
            )
            for marker in map(specification.markers.__getitem__, range(specification.count))
        ]
        return self._columns(values, specification.outcome_designs(columns, rows))

    @cached_property
    def _ties(self) -> tuple[NamedColumns, list[str]] | None:
        if self.sample is None or not self.sample.separated:
            return self.ties
        data = self.sample.data
        short = compress_columns(data.equations["gamma"], np.ones(len(data.complete)))[0]
        return short, [name for name in short if name not in (*self.sample.names["gamma"], *data.held)]

    def _columns(self, x: Sequence[np.ndarray], equations: Mapping[str, NamedColumns]) -> NamedColumns:
        dummies = {name: np.zeros_like(x[0]) for name in self.dummies}
        return equations["gamma"] | dummies | self.specification.shapes.columns(x, equations)


def _singled_out(fitted: NamedColumns, tied: list[str], data: Observations) -> np.ndarray:
    """(n,) the new rows in which a dropped control breaks the tie to the others that it had in the fitted rows."""
    new = data.equations["gamma"]
    both, unknown = {name: np.r_[fitted[name], new[name]] for name in fitted}, np.zeros(len(data.complete), dtype=bool)
    among = np.r_[np.ones(len(next(iter(fitted.values()))), dtype=bool), unknown]
    for name in tied:
        gap = relation_gap(name, both, among)[~among]
        unknown |= np.abs(gap) > _TIED * np.abs(both[name]).max()
    return unknown

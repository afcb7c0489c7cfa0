"""A censored regression whose rows are streamed from disk, spread over hosts, or both.

A census of the parts yields a small reference sample with every category. It fixes the design's columns,
so that each part then gives the same ones, and it serves the solver's early steps.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import cloudpickle
import jax
import numpy as np
import pandas as pd

from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood import Rows
from censjax.errors import CensjaxError, DataError, FormulaError, IdentificationError, OptionError
from censjax.inputs.censored_data import CensoredData, CensoredModel, CensoredReader
from censjax.inputs.censored_sample import CensoredSample, Gathered, Size, check_counts
from censjax.inputs.files.parquet import Stream
from censjax.inputs.formula.design import Memory
from censjax.inputs.formula.evaluation import has_learnt
from censjax.inputs.formula.expressions import Expression, Scope, check_levels
from censjax.inputs.formula.syntax import expressions
from censjax.inputs.rank import compress
from censjax.inputs.rows import NoRowsError, RowAccount, RowMask
from censjax.inputs.stray_codes import stray_codes
from censjax.inputs.survey import Survey, SurveyOptions, labels
from censjax.inputs.table import Table
from censjax.runtime.devices import gather_from_hosts, sum_over_hosts

_REFERENCE_ROWS = 40_000


@dataclass(frozen=True)
class _PartSurvey(SurveyOptions):
    """Reads a part's weights as they stand. Their scale and the clusters belong to the whole sample."""

    def read(self, table: Table, mask: RowMask) -> Survey:
        return Survey(
            self.raw_weights(table, mask), self.weights, None, self.cov_type, None, mask.keep, table.index, ""
        )

    def units(self, table: Table, mask: RowMask) -> pd.DataFrame:
        names = dict.fromkeys(name for name in (self.strata, self.cluster) if name is not None)
        return pd.DataFrame({name: labels(table, name).array[mask.keep] for name in names})


@dataclass
class _Census:
    """What some parts hold. `weights` are the sums of the weights, of the seen rows' and of their squares."""

    used: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    weights: np.ndarray = field(default_factory=lambda: np.zeros(3))
    reference: list[pd.DataFrame] = field(default_factory=list)
    units: pd.DataFrame = field(default_factory=pd.DataFrame)

    def add(self, other: "_Census") -> None:
        self.used.update(other.used)
        self.dropped.update(other.dropped)
        self.weights += other.weights
        self.reference += other.reference
        self.units = pd.concat([self.units, other.units]).drop_duplicates() if len(self.units) else other.units


@dataclass(frozen=True)
class Parts:
    """This host's rows. Once `sample` is set, it is a `core.likelihood.Source` of their blocks."""

    model: CensoredModel
    data: Any
    packed_scope: bytes
    survey: _PartSurvey
    devices: str | None
    memory: Mapping[str, Memory] = field(default_factory=dict)
    mean_weight: float = 1.0
    units: pd.MultiIndex | None = None
    sample: CensoredSample | None = None

    def __iter__(self) -> Iterator[Sequence[Rows]]:
        return self._blocks() if isinstance(self.data, Stream) else iter(self._held)

    def total(self, values: np.ndarray) -> np.ndarray:
        return sum_over_hosts(values) if self.devices == "all" else values

    def from_every_host(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` and collect each host's result. A fault in one host's rows stops them all, so that none waits."""
        if self.devices != "all":
            return [work()]
        try:
            result = work()
        except CensjaxError as error:
            result = type(error)(f"On host {jax.process_index()}: {error}")
        results = gather_from_hosts(result)
        for fault in (result for result in results if isinstance(result, CensjaxError)):
            raise fault
        return results

    @cached_property
    def scope(self) -> Scope:
        return cloudpickle.loads(self.packed_scope)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("scope", "_held")}

    def tables(self) -> Iterator[Table]:
        frames = self.data.frames(self.mentions) if isinstance(self.data, Stream) else [self.data]
        return (Table(frame, self.model.missing_codes) for frame in frames)

    def mentions(self, name: str) -> bool:
        return _mentions(self.model, self.survey, name)

    def reader(self, table: Table) -> CensoredReader:
        reader = CensoredReader(self.model, table, self.scope, self.survey, self.memory)
        if reader.endogenous:
            raise FormulaError("Rows that are streamed or spread over hosts cannot be fitted with instruments.")
        return reader

    def gathered(self) -> Iterator[tuple[CensoredReader, Gathered]]:
        for table in self.tables():
            with suppress(NoRowsError):
                reader = self.reader(table)
                yield reader, Gathered(_reweighted(reader.read(), 1 / self.mean_weight))

    @cached_property
    def _held(self) -> list[Sequence[Rows]]:
        return list(self._blocks())

    def _blocks(self) -> Iterator[Sequence[Rows]]:
        assert self.sample is not None
        for reader, gathered in self.gathered():
            kinds = gathered.pack(self.sample.data.equations, self.sample.designs, self.sample.scaling)
            if self.units is not None:
                # A row's position is then its cluster, which is all that the sandwich asks of it.
                ids = self.units.get_indexer(pd.MultiIndex.from_frame(self.survey.units(reader.table, reader.mask)))
                kinds = [replace(rows, positions=[ids[places] for places in rows.positions]) for rows in kinds]
            yield [replace(rows, sharded=self.devices is not None) for rows in kinds]


def prepare_parts(
    model: CensoredModel, data: Any, scope: Scope, options: SurveyOptions, devices: str | None
) -> CensoredSample:
    """A sample whose own rows are the reference ones, and whose passes run over all the parts."""
    if options.strata is not None and options.cluster is None:
        raise OptionError("Rows that are streamed or spread over hosts can be stratified only together with cluster=.")
    survey = _PartSurvey(*astuple(options))
    used = {name: scope[name] for name in scope if _mentions(model, survey, name)}
    parts, census = Parts(model, data, cloudpickle.dumps(used), survey, devices), _Census()
    for found in parts.from_every_host(lambda: _take_census(parts)):
        census.add(found)

    frame, plain = pd.concat(census.reference, ignore_index=True), replace(model, missing_codes=None)
    reader = CensoredReader(plain, Table(frame), scope, survey)
    reference = reader.read()
    _require_row_by_row(
        reference, lambda rows: CensoredReader(plain, Table(frame.iloc[rows]), scope, survey, reference.memory)
    )
    check_counts(reference)
    rows, (total, seen, squares) = census.used.total(), census.weights
    parts = replace(parts, memory=reference.memory, mean_weight=total / rows)

    def local_moments() -> list[tuple[np.ndarray, np.ndarray]]:
        return [gathered.moments() for _, gathered in parts.gathered()]

    pieces = [piece for host in parts.from_every_host(local_moments) for piece in host]
    among_seen, among_all = (compress(kind.__iter__, len(kind[0])) for kind in zip(*pieces, strict=True))
    whole = _whole_survey(options, census.units)
    where = f"In a subsample of {len(frame):,} rows: " * (len(frame) < rows)
    notes = (*(where + note for note in (*reference.notes, *stray_codes(reader.table, reader.mask))), *whole.notes)
    account = RowAccount(tuple(census.used.items()), tuple(census.dropped.items()))
    scaled = _reweighted(reference, rows / reference.survey.weights.sum())
    gathered = Gathered(replace(scaled, model=model, rows=account, notes=notes))
    if separating := gathered.separating(among_seen, among_all):
        raise IdentificationError(
            f"{separating[0]!r} predicts censoring perfectly. Remove it, or the rows that it marks."
        )
    sample = gathered.sample(among_seen, among_all, Size(rows, seen * rows / total, squares * rows / total**2))
    sample = replace(sample, data=replace(sample.data, survey=whole))

    parts = replace(parts, sample=sample, units=pd.MultiIndex.from_frame(census.units) if whole.clusters else None)
    return replace(sample, seen=replace(sample.seen, source=parts), hidden=replace(sample.hidden, source=parts, kind=1))


def _mentions(model: CensoredModel, survey: SurveyOptions, name: str) -> bool:
    """Whether a name could be meant by the model. A few false alarms cost only a column's reading."""
    coded = model.missing_codes if isinstance(model.missing_codes, Mapping) else ()
    return any(name in text for text in (*vars(model).values(), *astuple(survey)[:3], *coded) if isinstance(text, str))


def _reweighted(data: CensoredData, factor: float) -> CensoredData:
    return replace(data, survey=replace(data.survey, weights=factor * data.survey.weights))


def _take_census(parts: Parts) -> _Census:
    census = _Census()
    rows = parts.data.rows if isinstance(parts.data, Stream) else Table(parts.data).rows
    stride = max(1, rows * (jax.process_count() if parts.devices == "all" else 1) // _REFERENCE_ROWS)
    for table in parts.tables():
        try:
            census.add(_census_of(parts, parts.reader(table), stride))
        except NoRowsError as error:
            census.dropped.update(error.dropped)
    if not census.used:
        raise DataError(f"No rows are left to fit. Dropped: {', '.join(census.dropped)}.")
    return census


def _census_of(parts: Parts, reader: CensoredReader, stride: int) -> _Census:
    table, mask = reader.table, reader.mask
    side, weights, kept = (
        mask.select(reader.reading.side),
        parts.survey.raw_weights(table, mask),
        np.flatnonzero(mask.keep),
    )
    chosen = [np.flatnonzero(side == kind)[::stride] for kind in (-1, 0, 1)]
    for factor in expressions(reader.terms):
        inner = [Expression(call.args[0]) for call in factor.calls("C")] or [factor]
        columns = {name: mask.select(table.values(name, labels=True)) for name in factor.columns(table, parts.scope)}
        if factor.calls("C") or any(isinstance(column, pd.Categorical) for column in columns.values()):
            values = pd.Series(inner[0].evaluate(columns, parts.scope))
            check_levels(values, inner[0].label)
            chosen.append(np.flatnonzero(~values.duplicated()))
    rows = kept[np.unique(np.concatenate(chosen))]
    design = (parts.survey.weights, parts.survey.cluster, parts.survey.strata)
    reference = pd.DataFrame(
        {
            n: table.series(n, measured=n not in design).iloc[rows].reset_index(drop=True)
            for n in table.names
            if parts.mentions(n)
        }
    )
    account = reader.account()
    sums = np.array([weights.sum(), weights @ (side == 0), weights @ weights])
    units = parts.survey.units(table, mask).drop_duplicates()
    return _Census(Counter(account.used), Counter(account.dropped), sums, [reference], units)


def _require_row_by_row(reference: CensoredData, reader_of: Callable[[np.ndarray], CensoredReader]) -> None:
    """Refuse a formula in which a row's values depend on other rows, since no part sees them all."""

    def values(data: CensoredData) -> np.ndarray:
        return np.array(
            [data.y, data.x, data.side, *(c for design in data.equations.values() for c in design.values())]
        )

    states = (
        s for part, learnt in reference.memory.items() for s in ([learnt] if part == "regressor" else learnt.values())
    )
    learns, whole = any(map(has_learnt, states)), values(reference)
    for rows in (np.flatnonzero(reference.side == 0)[:1], *np.array_split(np.arange(len(reference.y)), 2)):
        try:
            learns = learns or (
                len(rows) > 0 and not np.allclose(values(reader_of(rows).read()), whole[:, rows], 1e-12, 0)
            )
        except (DataError, FormulaError):
            learns = True
    if learns:
        raise FormulaError(
            "A term or limit learns from the whole column, as center(w) or w - w.mean() does. Rows that are streamed "
            "or spread over hosts do not allow that. Store it as a column."
        )


def _whole_survey(options: SurveyOptions, units: pd.DataFrame) -> Survey:
    """The design, with one row for each cluster."""
    table = Table(units if len(units) else {"": [0]})
    survey = replace(options, weights=None).read(table, RowMask(table.rows))
    clusters = survey.clusters and Clusters(np.arange(table.rows), survey.clusters.strata[survey.clusters.ids])
    return replace(survey, weight_name=options.weights, clusters=clusters)

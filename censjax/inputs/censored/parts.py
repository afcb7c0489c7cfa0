"""A censored regression whose rows are streamed from disk, spread over hosts, or both.

A census of the parts yields a small reference sample with every category. It fixes the design's columns,
so that each part then gives the same ones, and it serves the solver's early steps.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from censjax.errors import CensjaxError, DataError, FormulaError, IdentificationError, OptionError
from censjax.inputs.censored.gathering import Moments, SortedRows
from censjax.inputs.censored.sample import Sample, assemble, model_of
from censjax.inputs.censored.specification import Selection, Specification
from censjax.inputs.censored.variables import Bracket
from censjax.inputs.files.parquet import Stream
from censjax.inputs.formula.expressions import check_levels
from censjax.inputs.formula.functions import Category
from censjax.inputs.formula.names import free_names
from censjax.inputs.formula.syntax import expressions
from censjax.inputs.rows import NoRowsError, RowAccount, RowMask
from censjax.inputs.stray_codes import stray_codes
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table
from censjax.runtime.devices import gather_from_hosts, sum_over_hosts
from censjax.runtime.reduction import Group, Reduction

_REFERENCE_ROWS = 40_000


@dataclass(frozen=True)
class _PartSurvey(SurveyOptions):
    """Reads a part's weights in units of `mean_weight`. That and the clusters belong to the whole sample."""

    mean_weight: float = 1.0

    def read(self, table: Table, mask: RowMask, absorbing: bool = False) -> Survey:
        weights = self.raw_weights(table, mask) / self.mean_weight
        return Survey(weights, self.weights, None, self.cov_type, None, mask.keep, table.index, "")

    def units(self, table: Table, rows: np.ndarray | slice) -> pd.DataFrame:
        return pd.DataFrame({name: table.ids(name).array[rows] for name in self.id_columns})


@dataclass(frozen=True)
class Parts:
    """This host's rows. Once `sample` is set, it is a `Source` of their blocks."""

    specification: Specification
    data: Any
    survey: _PartSurvey
    devices: str | None
    units: pd.MultiIndex | None = None
    sample: Sample | None = None

    def __iter__(self) -> Iterator[tuple[Group, ...]]:
        return self._blocks() if isinstance(self.data, Stream) else iter(self._held)

    def total(self, values: np.ndarray) -> np.ndarray:
        return sum_over_hosts(values) if self.devices == "all" else values

    def over_all(self, work: Callable[[Any], Any], unusable: bool = False) -> tuple[list[Any], Counter[str]]:
        """What `work` makes of every host's parts, and the dropped rows. A fault stops all hosts, so none waits."""
        dropped = Counter[str]()
        try:
            own: Any = [work(selection) for selection in self._selections(dropped, unusable)], dropped
        except CensjaxError as error:
            if self.devices != "all":
                raise
            own = type(error)(f"On host {jax.process_index()}: {error}")
        hosts = gather_from_hosts(own) if self.devices == "all" else [own]
        for fault in (host for host in hosts if isinstance(host, CensjaxError)):
            raise fault
        found, dropped = [item for items, _ in hosts for item in items], sum((d for _, d in hosts), Counter())
        if not found:
            raise DataError(f"No rows are left to fit. Dropped: {', '.join(dropped)}.")
        return found, dropped

    @cached_property
    def columns(self) -> set[str]:
        """The names that the model may read."""
        codes, survey = self.specification.options.missing_codes, self.survey
        named = {survey.weights, survey.freq_weights, *survey.id_columns}
        named |= set(codes if isinstance(codes, Mapping) else ())
        if survey.subset and survey.subset.condition:
            named |= {node.id for node in free_names(survey.subset.condition.tree)}
        return self.specification.names | {name for name in named if name is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def _selections(self, dropped: Counter[str], unusable: bool = False) -> Iterator[Any]:
        """With `unusable`, a part that has no row to fit gives its `Table`."""
        codes = self.specification.options.missing_codes
        for frame in self.data.frames(self.columns.__contains__) if isinstance(self.data, Stream) else [self.data]:
            table = None
            try:
                table = self.survey.table(frame, codes)
                selection = self.specification.select(table, self.survey, fitting=False)
            except NoRowsError as error:
                dropped.update(error.dropped)
                yield from [table] * (unusable and table is not None)
            else:
                dropped.update(selection.mask.account({}).dropped)
                yield selection

    @cached_property
    def _held(self) -> list[tuple[Group, ...]]:
        return list(self._blocks())

    def _blocks(self) -> Iterator[tuple[Group, ...]]:
        assert self.sample is not None
        for part in self._selections(Counter()):
            groups = self.sample.pack(
                SortedRows(self.specification, self.specification.encode(part), self.sample.model)
            )
            if self.units is not None:
                # A row's position is then its cluster, which is all that the sandwich asks of it.
                ids = self.units.get_indexer(pd.MultiIndex.from_frame(self.survey.units(part.table, part.mask.keep)))
                groups = tuple(replace(g, positions=[ids[places] for places in g.positions]) for g in groups)
            yield tuple(replace(group, sharded=self.devices is not None) for group in groups)


def prepare_parts(
    specification: Specification, data: Any, options: SurveyOptions, dist: str, devices: str | None
) -> Sample:
    """A sample whose own rows are the reference ones, and whose passes run over all the parts."""
    if options.strata is not None and not options.ways:
        raise OptionError("Rows that are streamed or spread over hosts can be stratified only together with cluster=.")
    if options.is_replicated:
        raise OptionError("Replicate weights need the whole sample in memory, but it is streamed or spread over hosts.")
    _require_row_by_row(options)
    parts = Parts(specification.restarted(), data, _PartSurvey(**vars(options)), devices)
    size = data.rows if isinstance(data, Stream) else Table(data).rows
    stride = max(1, size * (jax.process_count() if devices == "all" else 1) // _REFERENCE_ROWS)
    census, _ = parts.over_all(lambda part: _census(parts, part, stride), unusable=True)
    _require_row_by_row(options)
    frame = pd.concat([frame for frame, _ in census], ignore_index=True)
    complete, rows = np.sum([counts for _, counts in census], axis=0)

    selection = specification.select(Table(frame, specification.options.missing_codes), parts.survey)
    reference, parts = specification.encode(selection), replace(parts, specification=specification)
    for code in (code for code in specification.encoder.learnt if code not in specification.shapes.stated):
        raise FormulaError(
            f"{code} learns from the whole column, which no part of the rows that are streamed or spread over hosts "
            "sees. Store it as a column, or write out its constants, knots and bounds."
        )
    whole: dict[str, Any] = {}

    def measure(_: SortedRows, among_complete: bool) -> Moments:
        def of_part(part: Selection | Table) -> tuple:
            """The units of all the part's rows and, if it has some to fit, their moments, fates and units."""
            design = parts.survey.units(part if isinstance(part, Table) else part.table, slice(None))
            if isinstance(part, Table):
                return (design.drop_duplicates(),)
            own = specification.encode(part)
            moments = SortedRows(specification, own, model_of(specification, {})).moments(among_complete)
            fitted = parts.survey.units(part.table, part.mask.keep)
            return design.drop_duplicates(), moments, Counter(own.rows.used), fitted.drop_duplicates()

        found, whole["dropped"] = parts.over_all(of_part, unusable=True)
        moments, used, units = zip(*(part[1:] for part in found if len(part) > 1), strict=True)
        whole["design"] = pd.concat([part[0] for part in found]).drop_duplicates()
        whole["used"], whole["units"] = sum(used, Counter()), pd.concat(units).drop_duplicates()
        whole["weight"] = sum(sum(part.weights.values()) for part in moments)
        return Moments.of_parts(moments)

    # The subsample stands for the whole in the solver's early steps.
    weights = reference.survey.weights * (rows / reference.survey.weights.sum())
    reference = replace(reference, survey=replace(reference.survey, weights=weights))
    sample = assemble(specification, reference, dist, measure, (complete, rows))
    if not isinstance(sample, Sample):
        raise IdentificationError(
            f"{sample.column!r} predicts {sample.what} perfectly, so its coefficient has no finite estimate. "
            "Remove the rows that it singles out."
        )
    survey = _whole_survey(options, whole["units"], whole["design"])
    where = f"In a subsample of {selection.mask.count:,} rows: " * int(selection.mask.count < rows)
    notes = [where + note for note in (*reference.notes, *stray_codes(selection.table, selection.mask))]
    notes += [*survey.notes, *sample.data.notes[len(reference.notes) :]]
    account = RowAccount(tuple(whole["used"].items()), tuple(whole["dropped"].items()))
    sample = replace(sample, data=replace(sample.data, survey=survey, rows=account, notes=tuple(notes)))
    units = pd.MultiIndex.from_frame(whole["units"]) if survey.clusters else None
    scaled = replace(parts.survey, mean_weight=whole["weight"] / sample.moments.rows)
    return replace(
        sample, reduction=Reduction(sample.reduction.groups, replace(parts, survey=scaled, units=units, sample=sample))
    )


def _census(parts: Parts, selection: Selection | Table, stride: int) -> tuple[pd.DataFrame, tuple[int, int]]:
    """Some rows with every pattern, category and extreme of a part, and its counts of complete and of all rows."""
    if isinstance(selection, Table):
        return _some_rows(parts, selection, np.arange(0, selection.rows, stride)), (0, 0)
    table, mask, specification = selection.table, selection.mask, parts.specification
    columns, kinds, complete = mask.select_all(selection.columns), np.zeros(mask.count, int), np.ones(mask.count, bool)
    parts.survey.raw_weights(table, mask)
    for j, reading in selection.readings.items():
        bracketed = isinstance(specification.markers[j], Bracket) and reading.limits[-1] < reading.limits[1]
        own = mask.select(np.where(reading.side != 0, 2 + reading.side, 2 * (np.isnan(reading.values) | bracketed)))
        kinds, complete = pd.factorize(4 * kinds + own)[0], complete & ((own == 0) | (j == specification.count))
    chosen = [np.flatnonzero(kinds == kind)[::stride] for kind in range(kinds.max() + 1)]
    chosen += [np.array([c.argmin(), c.argmax()]) for c in columns.values() if isinstance(c, np.ndarray)]
    for factor in expressions(specification.plain_terms):
        value = columns[factor.column] if factor.column else factor.evaluate(columns, specification.encoder.scope)
        if isinstance(value, Category) or (np.ndim(value) == 1 and not pd.api.types.is_numeric_dtype(value)):
            check_levels(levels := pd.Series(value.data if isinstance(value, Category) else value), factor.label)
            chosen.append(np.flatnonzero(~levels.duplicated()))
    # The dropped rows show how blanks are used, as in a limit or a remark that only some rows have.
    rows = np.union1d(np.flatnonzero(mask.keep)[np.concatenate(chosen)], np.flatnonzero(~mask.keep)[::stride])
    return _some_rows(parts, table, rows), (int(complete.sum()), mask.count)


def _some_rows(parts: Parts, table: Table, rows: np.ndarray) -> pd.DataFrame:
    names = [name for name in table.names if name in parts.columns]
    return pd.DataFrame({name: table.stored(name).iloc[rows].reset_index(drop=True) for name in names})


def _whole_survey(options: SurveyOptions, fitted: pd.DataFrame, design: pd.DataFrame) -> Survey:
    """The design, with one row for each `fitted` cluster. `design` lists the clusters of all the rows."""
    table = Table(pd.concat([fitted, design]) if len(fitted) else {"": [0]})
    mask = RowMask(table.rows)
    mask.drop(np.arange(table.rows) >= max(len(fitted), 1), "")
    return replace(replace(options, weights=None).read(table, mask), weight_name=options.weights)


def _require_row_by_row(options: SurveyOptions) -> None:
    if options.subset and not options.subset.is_row_by_row:
        raise OptionError(
            "For rows that are streamed or spread over hosts, subset must be a condition on each row alone, such as "
            '"age >= 65".'
        )

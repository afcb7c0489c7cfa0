"""What a fit keeps of its formula, to give the regressors of any rows or at any values of the variables."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import OptionError
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.formula.markers import Reading
from censjax.inputs.formula.names import free_names
from censjax.inputs.formula.saved import TableWithConstants
from censjax.inputs.formula.syntax import Terms, expressions
from censjax.inputs.records import Record, as_label
from censjax.inputs.table import Column, MissingCodes, Table


class EncodedRows(NamedTuple):
    """The m usable rows of some data.

    Attributes:
        kept, labels: which of the data's rows those are, and the labels of them all.
        columns: the regressors, by their coefficients' names.
        known: (m,) False where a hidden value leaves the regressors unknown.
        y: the outcome, if it was asked for.
    """

    kept: np.ndarray
    labels: pd.Index
    columns: NamedColumns
    known: np.ndarray
    y: Recorded | None
    offset: np.ndarray | float = 0.0


class Span(NamedTuple):
    """Where a numeric variable lies, in its own units.

    Attributes:
        low, high: the 1st and 99th percentiles of the measured values.
        lower, upper: the median limit of the rows that are censored on that side, or NaN if none is.
        below, above: the shares of those rows.
    """

    low: float
    high: float
    lower: float = np.nan
    upper: float = np.nan
    below: float = 0.0
    above: float = 0.0


class Typical(NamedTuple):
    """Each variable's median or commonest label. Numbers have a span, and `focus` names those of interest."""

    values: dict[str, Any]
    spans: dict[str, Span]
    focus: tuple[str, ...]

    @classmethod
    def of(
        cls, terms: Terms, columns: Mapping[str, Column], marked: Mapping[str, Reading], focus: Iterable[str]
    ) -> "Typical":
        """The variables of `terms` among the fitted rows' `columns`, and the `marked` ones."""
        used = {node.id for factor in expressions(terms) for node in free_names(factor.tree)}
        values, spans = dict[str, Any](), dict[str, Span]()
        for name, column in ((name, column) for name, column in columns.items() if name in used):
            if isinstance(column, pd.Categorical):
                values[name] = column.categories.tolist()[np.bincount(column.codes[column.codes >= 0]).argmax()]
            else:
                low, values[name], high = _percentiles(column, 1, 50, 99)
                spans[name] = Span(low, high)
        for name, reading in marked.items():
            column, side = reading.values, reading.side
            low, values[name], high = _percentiles(column[side == 0] if (side == 0).any() else column, 1, 50, 99)
            limits = (_percentiles(column[side == end], 50)[0] for end in (-1, 1))
            spans[name] = Span(low, high, *limits, *(float(np.mean(side == end)) for end in (-1, 1)))
        return cls(values, spans, tuple(focus))

    def record(self) -> Record:
        values = {name: as_label(value) for name, value in self.values.items()}
        return {"values": values, "spans": self.spans, "focus": self.focus}

    @classmethod
    def restored(cls, record: Record) -> "Typical":
        return cls(record["values"], {name: Span(*span) for name, span in record["spans"].items()}, record["focus"])

    def columns(self, rows: int, at: Mapping[str, Any]) -> dict[str, Column]:
        """So many typical rows, but for the variables in `at`, each of which has one value or one a row."""
        return {
            name: np.full(rows, value, dtype=float) if name in self.spans else pd.Categorical([value] * rows)
            for name, value in (self.values | dict(at)).items()
        }


class Detached(NamedTuple):
    """What stands in for a fit's rows and for the caller's `constants`, once it has been saved or pooled."""

    typical: Typical
    constants: dict[str, float | str]

    def table(self, data: Any, missing_codes: MissingCodes) -> Table:
        if data is None:
            raise OptionError("A saved or pooled fit keeps no rows. Pass the rows that you want as data.")
        return TableWithConstants(data, missing_codes, self.constants)

    def columns(self, rows: int) -> dict[str, Column]:
        table = TableWithConstants({"": np.zeros(rows)}, None, self.constants)
        return {name: table.values(name) for name in self.constants}


def plain_codes(codes: Any) -> Any:
    """Missing codes in lists, whatever collection they came in."""
    if isinstance(codes, Mapping):
        return {name: plain_codes(own) for name, own in codes.items()}
    return list(map(as_label, codes)) if pd.api.types.is_list_like(codes) else codes


class Regressors(Protocol):
    """The right side of a fitted formula."""

    @property
    def typical(self) -> Typical: ...

    def encode(self, data: Any, outcome: bool) -> EncodedRows:
        """The rows of `data`, or with None the fitted ones."""

    def design(self, columns: Mapping[str, Column], rows: int) -> NamedColumns:
        """The regressors at some true values of the variables, which no limit hides."""


def _percentiles(values: np.ndarray, *levels: int) -> list[float]:
    """Each is a value of the column, and so a level if the formula takes the column for labels."""
    known = values[np.isfinite(values)]
    return np.percentile(known, levels, method="lower").tolist() if len(known) else [np.nan] * len(levels)

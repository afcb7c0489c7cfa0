"""Finds the table in the lines of a text file or a sheet: its header, its rows, and what is neither."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from censjax.errors import DataError, OptionError
from censjax.inputs.files.cells import MISSING, CellReader, decimals_in_use, decimals_that_fit
from censjax.inputs.files.selection import Columns, select
from censjax.inputs.laboratory import states_limit
from censjax.inputs.text import label_of

Line = tuple[int, list[Any]]
"""A line's number, counted from 1 as an editor shows it, and its cells: text, or the floats that a sheet stores."""

HEAD_LINES = 200
LAST_LINES = 5
_BLOCK_LINES = 512
_SUMMARY_LABEL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|mean|average", re.IGNORECASE)


class ShapeError(DataError):
    """The lines do not split into rows of one width."""


class Rows(NamedTuple):
    """The rows' line numbers, each wanted column's text and stored numbers, and the last few lines."""

    numbers: np.ndarray
    text: list[pa.ChunkedArray]
    stored: list[np.ndarray | None]
    last: list[Line]


@dataclass(frozen=True)
class Layout:
    """What the caller has said about a file. The fields are the options of `read`."""

    header_line: int | None = None
    skip_lines: Collection[int] | None = None
    decimal: str | None = None
    na_values: Collection[str] | None = None

    def read(
        self,
        lines: Iterator[Line],
        columns: Columns,
        separator: str,
        at_once: Callable[[int, int, list[int]], Rows | None] = lambda first_line, width, places: None,
    ) -> pd.DataFrame:
        """`at_once` may give all the rows faster than `lines` would."""
        skipped, first = set(self.skip_lines or ()), self.header_line or 1
        lines = (line for line in lines if line[0] >= first and line[0] not in skipped and _label(line[1]))
        head = [(n, [c.strip() if isinstance(c, str) else c for c in cells]) for n, cells in islice(lines, HEAD_LINES)]
        if not head:
            raise DataError("There are no data in it." if first == 1 else f"It ends before header_line={first}.")
        if self.header_line and head[0][0] != first:
            raise OptionError(f"header_line is {first}, but that line is empty or skipped.")
        header, *body = head[0 if self.header_line else _header_place(head) :]
        if not body:
            raise DataError(f"There are no rows below the column names in line {header[0]}.")
        if self.skip_lines is None:
            _refuse_second_header(header, body)

        names = [unicodedata.normalize("NFC", " ".join(label_of(cell).splitlines())) for cell in header[1]]
        places, width = select(names, columns), _row_width(header, body)
        rows = at_once(body[0][0], width, places) if width == len(names) else None
        rows = rows or _gather(chain(body, lines), places, header, width)
        evidence = decimals_in_use({cell for _, row in body for cell in row})
        reader = CellReader(separator, self.decimal, self.na_values, evidence, rows.numbers)
        wanted = [names[place] for place in places]
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            read = map(_with_stored, pool.map(reader.column, wanted, rows.text), rows.stored)
            frame = pd.DataFrame(dict(enumerate(read)), copy=False).set_axis(wanted, axis=1)
        if self.skip_lines is None:
            _refuse_totals(frame, rows.last, body)
        return frame


def _with_stored(column: pd.Series, stored: np.ndarray | None) -> pd.Series:
    """Numbers that a sheet stores are never parsed. Beside text they are written with a point, as that text now is."""
    if stored is None:
        return column
    numbers = pd.Series(stored).dropna()
    return column.fillna(numbers if column.dtype == float else numbers.map(label_of))


def _is_word(cell: Any) -> bool:
    return bool(cell) and cell not in MISSING and not decimals_that_fit(cell)


def _header_place(head: list[Line]) -> int:
    """The first line with the most words: a title has fewer cells, and a row of data has numbers."""
    words = [sum(map(_is_word, cells)) for _, cells in head]
    place = words.index(max(words))
    number, names = head[place]
    filled = sum(name != "" for name in names)
    if 2 * words[place] <= filled:
        raise DataError(
            f"No line looks like column names. If line {number} or another holds them, give its number as header_line=."
        )
    for above, cells in head[:place]:
        if sum(cell != "" for cell in cells) >= max(filled - 1, 3) and any(map(decimals_that_fit, cells)):
            raise DataError(f"The column names may be in line {above} or line {number}. Choose with header_line=.")
    return place


def _refuse_second_header(header: Line, body: list[Line]) -> None:
    (number, cells), below = body[0], [row for _, row in body[1:]]
    if any(map(decimals_that_fit, cells)):
        return
    numeric = [2 * sum(map(bool, map(decimals_that_fit, column))) > len(below) for column in zip(*below, strict=False)]
    above_numbers = [cell for is_numeric, cell in zip(numeric, cells, strict=False) if is_numeric]
    if sum(_is_word(cell) and not states_limit(cell) for cell in above_numbers) > 1:
        raise DataError(
            f"Lines {header[0]} and {number} both hold words above columns of numbers. Give header_line={number} if "
            f"the second has the names, skip_lines=[{number}] if it has units, or skip_lines=[] if it is data."
        )


def _row_width(header: Line, body: list[Line]) -> int:
    """The cells that each row must have. Rows may differ from the header by separators at the end."""
    usual = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    return usual if not any(header[1][usual:]) else len(header[1])


def _gather(lines: Iterator[Line], places: list[int], header: Line, width: int) -> Rows:
    """Columns that are not wanted are never stored."""
    numbers, named, last = [], len(header[1]), deque[Line](maxlen=LAST_LINES)
    texts, floats = [list[pa.Array]() for _ in places], [list[np.ndarray]() for _ in places]
    while block := list(islice(lines, _BLOCK_LINES)):
        for number, cells in block:
            # One separator too many or too few would move values into the wrong columns.
            if len(cells) != width or (width > named and _label(cells[named:])):
                raise ShapeError(
                    f"Line {number} has {len(cells)} cells, but {named if len(cells) == width else width} are expected "
                    f"under the names in line {header[0]}. Correct it, or give skip_lines=[{number}] if it is not "
                    "data. If all lines are affected, set separator= or header_line=, or name every column, "
                    "including any of row names."
                )
        numbers.append(np.array([number for number, _ in block]))
        for place, text, stored in zip(places, texts, floats, strict=True):
            column = [cells[place] for _, cells in block]
            text.append(pa.array([cell if isinstance(cell, str) else "" for cell in column], pa.string()))
            stored.append(np.array([np.nan if isinstance(cell, str) else cell for cell in column]))
        last.extend(block[-LAST_LINES:])
    numeric = [None if np.isnan(column).all() else column for column in map(np.concatenate, floats)]
    return Rows(np.concatenate(numbers), list(map(pa.chunked_array, texts)), numeric, list(last))


def _refuse_totals(frame: pd.DataFrame, last: list[Line], body: list[Line]) -> None:
    """A row of totals would be fitted as one huge observation."""
    labels = Counter(_label(cells) for _, cells in dict(body + last).items())
    columns = [column.to_numpy() for _, column in frame.items() if column.dtype == float]
    for row, (number, cells) in enumerate(last, len(frame) - len(last)):
        labelled = _SUMMARY_LABEL.fullmatch(_label(cells).rstrip(":")) and labels[_label(cells)] == 1
        sums = [column[:row] for column in columns if _is_sum(column[row], column[:row])]
        # Chance would not make most of a row's numbers the sums of several positive ones.
        telling = any(np.count_nonzero(column > 0) > 3 and not (column < 0).any() for column in sums)
        if labelled or (telling and 2 * len(sums) >= sum(np.isfinite(column[row]) for column in columns)):
            raise DataError(
                f"Line {number} looks like a row of totals. Give skip_lines=[{number}] to leave it out, "
                "or skip_lines=[] if it is data."
            )


def _is_sum(total: float, above: np.ndarray) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        # In a long file, the first rows alone are usually far more than one row.
        plausible = len(above) < 10_000 or abs(np.nansum(above[: len(above) // 50])) <= abs(total)
        return bool(plausible and np.isclose(np.nansum(above), total, rtol=1e-6, atol=0))


def _label(cells: list[Any]) -> str:
    """The first cell that is not blank."""
    return next(filter(None, (str(cell).strip() for cell in cells)), "")

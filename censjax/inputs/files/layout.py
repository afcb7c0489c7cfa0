"""Finds the table in the lines of a text file or a sheet: its header, its rows, and what is neither."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa

from censjax.errors import DataError, OptionError
from censjax.inputs.files.cells import MISSING, CellReader, decimals_in_use, decimals_that_fit
from censjax.inputs.files.lines import HEAD_LINES, Line
from censjax.inputs.files.selection import Columns, select

_BLOCK_LINES = 512
_LAST_LINES = 5
_SUMMARY_LABEL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|mean|average", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """What the caller has said about a file. The fields are the options of `read`."""

    header_line: int | None = None
    skip_lines: Collection[int] | None = None
    decimal: str | None = None
    na_values: Collection[str] | None = None

    def read(self, lines: Iterator[Line], columns: Columns, separator: str) -> pd.DataFrame:
        skipped, first = set(self.skip_lines or ()), self.header_line or 1
        lines = (line for line in lines if line[0] >= first and line[0] not in skipped and "".join(line[1]).strip())
        head = [(number, [cell.strip() for cell in cells]) for number, cells in islice(lines, HEAD_LINES)]
        if not head:
            raise DataError("There are no data in it." if first == 1 else f"It ends before header_line={first}.")
        if self.header_line and head[0][0] != first:
            raise OptionError(f"header_line is {first}, but that line is empty or skipped.")
        header, *body = head[0 if self.header_line else _header_place(head) :]
        if not body:
            raise DataError(f"There are no rows below the column names in line {header[0]}.")
        if self.skip_lines is None:
            _refuse_second_header(header, body)

        names = [unicodedata.normalize("NFC", " ".join(cell.splitlines())) for cell in header[1]]
        places = select(names, columns)
        numbers, cells, last = _gather(chain(body, lines), places, header, _row_width(header, body))
        evidence = decimals_in_use({cell for _, row in body for cell in row})
        reader = CellReader(separator, self.decimal, self.na_values, evidence, numbers)
        frame = pd.concat([reader.column(names[p], column) for p, column in zip(places, cells, strict=True)], axis=1)
        if self.skip_lines is None:
            _refuse_totals(frame, last, body)
        return frame


def _is_word(cell: str) -> bool:
    return bool(cell) and cell not in MISSING and not decimals_that_fit(cell)


def _header_place(head: list[Line]) -> int:
    """The first line with the most words: a title has fewer cells, and a row of data has numbers."""
    words = [sum(map(_is_word, cells)) for _, cells in head]
    place = words.index(max(words))
    number, names = head[place]
    filled = sum(map(bool, names))
    if 2 * words[place] <= filled:
        raise DataError(
            f"No line looks like column names. If line {number} or another holds them, give its number as header_line=."
        )
    for above, cells in head[:place]:
        if sum(map(bool, cells)) >= max(filled - 1, 3) and any(map(decimals_that_fit, cells)):
            raise DataError(f"The column names may be in line {above} or line {number}. Choose with header_line=.")
    return place


def _refuse_second_header(header: Line, body: list[Line]) -> None:
    (number, cells), below = body[0], [row for _, row in body[1:]]
    if any(map(decimals_that_fit, cells)):
        return
    numeric = [
        2 * sum(bool(decimals_that_fit(cell)) for cell in column) > len(below) for column in zip(*below, strict=False)
    ]
    if sum(is_numeric and _is_word(cell) for is_numeric, cell in zip(numeric, cells, strict=False)) > 1:
        raise DataError(
            f"Lines {header[0]} and {number} both hold words above columns of numbers. Give header_line={number} if "
            f"the second has the names, skip_lines=[{number}] if it has units, or skip_lines=[] if it is data."
        )


def _row_width(header: Line, body: list[Line]) -> int:
    """The cells that each row must have. Rows may differ from the header by separators at the end."""
    usual = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    return usual if not any(header[1][usual:]) else len(header[1])


def _gather(
    rows: Iterator[Line], places: list[int], header: Line, width: int
) -> tuple[np.ndarray, list[pa.ChunkedArray], list[Line]]:
    """The rows' line numbers, the wanted columns and the last few lines. Other columns are never stored."""
    numbers, named = [], len(header[1])
    chunks: list[list[pa.Array]] = [[] for _ in places]
    last: deque[Line] = deque(maxlen=_LAST_LINES)
    while block := list(islice(rows, _BLOCK_LINES)):
        for number, cells in block:
            # One separator too many or too few would move values into the wrong columns.
            if len(cells) != width or (width > named and "".join(cells[named:]).strip()):
                raise DataError(
                    f"Line {number} has {len(cells)} cells, but {named if len(cells) == width else width} are expected "
                    f"under the names in line {header[0]}. Correct it, or give skip_lines=[{number}] if it is not "
                    "data. If all lines are affected, set separator= or header_line=."
                )
        numbers.append(np.array([number for number, _ in block]))
        for place, chunk in zip(places, chunks, strict=True):
            chunk.append(pa.array([cells[place] for _, cells in block], pa.large_string()))
        last.extend(block[-_LAST_LINES:])
    return np.concatenate(numbers), [pa.chunked_array([pa.concat_arrays(chunk)]) for chunk in chunks], list(last)


def _refuse_totals(frame: pd.DataFrame, last: list[Line], body: list[Line]) -> None:
    """A row of totals would be fitted as one huge observation."""
    labels = Counter(_label(cells) for _, cells in dict(body + last).items())
    values = frame.select_dtypes(float).to_numpy()
    for row, (number, cells) in enumerate(last, len(frame) - len(last)):
        labelled = _SUMMARY_LABEL.fullmatch(_label(cells)) and labels[_label(cells)] == 1
        if labelled or _adds_up(values[:row], values[row]):
            raise DataError(
                f"Line {number} looks like a row of totals. Give skip_lines=[{number}] to leave it out, "
                "or skip_lines=[] if it is data."
            )


def _label(cells: list[str]) -> str:
    return next(filter(None, map(str.strip, cells))).rstrip(":")


def _adds_up(above: np.ndarray, row: np.ndarray) -> bool:
    """Whether most of a row's numbers are their columns' sums, in a way that chance would not explain."""
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.isclose(np.nansum(above, axis=0), row, rtol=1e-6, atol=0)
    telling = any(np.count_nonzero(column > 0) > 3 and not (column < 0).any() for column in above.T[sums])
    return telling and 2 * sums.sum() >= np.isfinite(row).sum()

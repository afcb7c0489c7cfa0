"""Reads delimited text. Arrow parses a file with a row on each line. Python's `csv` takes others, and finds faults."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from censjax.errors import OptionError
from censjax.inputs.files.cells import decimals_that_fit
from censjax.inputs.files.layout import HEAD_LINES, LAST_LINES, Layout, Line, Rows, ShapeError
from censjax.inputs.files.selection import Columns

# The comma loses ties, because it also occurs inside numbers.
_SEPARATORS = ("\t", ";", "|", ",")
_LONE_QUOTE = re.compile(r'(?:^|[\t;|,])"(?:[\t;|,]|\s*$)')
_BLOCK_BYTES = 2**22


def read_delimited(
    path: Path, columns: Columns, separator: str | None = None, encoding: str = "utf-8", **options: Any
) -> pd.DataFrame:
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise OptionError(f"separator must be one character, such as ';', not {separator!r}.")
    try:
        "a".encode(encoding)
    except LookupError as error:
        raise OptionError(f"There is no text encoding {encoding!r}.") from error
    file = _File(path, encoding, Layout(**options), separator)
    try:
        return file.read(columns)
    except ShapeError:
        # Between tabs, or alone as a ditto mark, a quote may be plain text.
        with suppress(ShapeError):
            if file.separator == "\t" or any(map(_LONE_QUOTE.search, file.text())):
                return replace(file, quote=None).read(columns)
        raise


@dataclass(frozen=True)
class _File:
    path: Path
    encoding: str
    layout: Layout
    stated_separator: str | None
    quote: str | None = '"'

    def read(self, columns: Columns) -> pd.DataFrame:
        lines = self._lines()
        head = list(islice((line for line in lines if line[1]), HEAD_LINES))
        # R's write.table quotes its row names, and gives their column no name.
        if len(head) > 1 and all(line.startswith('"') for line in self._head):
            names, *rows = (cells for _, cells in head)
            if {len(cells) for cells in rows} == {len(names) + 1} and len({cells[0] for cells in rows}) == len(rows):
                names.insert(0, "")
        return self.layout.read(chain(head, lines), columns, self.separator, self._at_once)

    def text(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding, newline="") as file:
            yield from chain([file.readline().removeprefix("\ufeff")], file)

    @cached_property
    def _head(self) -> list[str]:
        """The first lines that are neither blank nor comments."""
        lines = islice(self.text(), (self.layout.header_line or 1) - 1, None)
        return list(islice((line for line in lines if line.strip() and not line.startswith("#")), HEAD_LINES))

    def _usual(self, separator: str) -> tuple[int, int]:
        """How many of the first lines have the usual number of cells, if that is more than one, and that number."""
        widths = Counter(len(_cells(line, separator)) for line in self._head)
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 1))
        return count * (width > 1), width

    @cached_property
    def separator(self) -> str:
        counts = {separator: self._usual(separator)[0] for separator in (*_SEPARATORS, " ")}
        best = max(_SEPARATORS, key=counts.__getitem__)
        # Spaces also stand inside cells, so they must split the first line, and do better than the others.
        if counts[" "] > counts[best] and " " in self._head[0].strip() and best not in self._head[0]:
            best = " " if not counts[best] or counts[" "] == len(self._head) else best
        return self.stated_separator or (best if counts[best] else ",")

    def _first_line(self, width: int) -> int:
        """The line below the opening comments, or the last of them if it holds the names, as NumPy writes them."""
        comment, spaced = None, False
        for number, line in enumerate(self.text(), 1):
            if line.startswith("#"):
                comment = number if len(_cells(_without_hash(line), self.separator)) == width else None
                spaced = line != _without_hash(line)
            elif line.strip():
                numeric = sum(bool(decimals_that_fit(cell)) for cell in _cells(line, self.separator))
                return comment if comment and numeric >= (width / 2 if spaced else 1) else number
        return 1

    def _lines(self) -> Iterator[Line]:
        separator, (_, width), start = self.separator, self._usual(self.separator), 1
        first, skipped = self.layout.header_line or self._first_line(width), set(self.layout.skip_lines or ())
        unsure = self.layout.skip_lines is None and len(self._head) > 2
        record: list[str] = []

        def text() -> Iterator[str]:
            for number, line in enumerate(self.text(), 1):
                if number < first or number in skipped:
                    line = ""
                elif number == first:
                    line = _without_hash(line)
                elif number == start and re.match(r"#(?![A-Z/0]+(?:[!?]|/A))", line):
                    if len(_cells(line, separator)) != width:
                        line = ""
                    elif unsure:
                        raise ShapeError(
                            f"Line {number} starts with #. Give skip_lines=[{number}] to leave it out, or "
                            "skip_lines=[] if it is data."
                        )
                record.append(line)
                yield line.strip(" \r\n") + "\n" if separator == " " else line

        # Without `strict`, a quote that is never closed would swallow the rest of the file.
        reader = csv.reader(text(), delimiter=separator, quotechar=self.quote, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                whole_rows = len(record) > 1 and all(line.count(separator) == width - 1 > 0 for line in record)
                if whole_rows and (len(record) > 2 or separator == "\t" or _LONE_QUOTE.search(record[0])):
                    raise csv.Error("a quote there would make one cell of several rows")
                yield start, cells
                start, record[:] = reader.line_num + 1, []
        except csv.Error as error:
            raise ShapeError(f"Line {start} cannot be split into cells: {error}. Check its quotes.") from error

    def _at_once(self, first_line: int, width: int, places: list[int]) -> Rows | None:
        """The rows from some line on, or None unless each line that is kept holds one whole row."""
        if self.encoding == "utf-8":
            with pa.memory_map(str(self.path)) as file:
                data = np.frombuffer(file.read_buffer(), np.uint8)
        else:
            data = np.frombuffer(self.path.read_bytes().decode(self.encoding).encode(), np.uint8)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            blocks = range(0, len(data), 2**20)
            breaks = pool.map(lambda at: np.flatnonzero(data[at : at + 2**20] == ord("\n")) + (at + 1), blocks)
        starts = np.concatenate([[0], *breaks, [len(data)]])[: -1 if data[-1] == ord("\n") else None]
        if first_line >= len(starts) or re.search(b"\r[^\n]", data[: starts[first_line]].tobytes()):
            return None

        def line(number: int) -> str:
            return data[starts[number - 1] : starts[number]].tobytes().decode(errors="replace")

        numbers, blank = np.arange(first_line, len(starts)), f' \t\r\n"{self.separator}'
        opening = data[starts[first_line - 1 : -1]]
        if (opening == ord("#")).any() or any(f'{self.separator} "' in line for line in self._head):
            return None
        # Only these lines can be blank, and few are, so each is looked at.
        doubtful = numbers[(opening <= ord(" ")) | (opening == ord(self.separator))]
        left_out = {n for n in doubtful.tolist() if not line(n).strip(blank)}.union(self.layout.skip_lines or ())
        runs = [numbers]
        if places_left_out := [n - first_line for n in left_out if first_line <= n < len(starts)]:
            numbers = np.delete(numbers, places_left_out)
            runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        pieces = [data[starts[run[0] - 1] : starts[run[-1]]] for run in runs]
        names = list(map(str, range(width)))
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))),
                pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(delimiter=self.separator, quote_char=self.quote or False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=[names[place] for place in places]
                ),
            )
            if len(table) == len(numbers):
                last = [(n, _cells(line(n), self.separator)) for n in numbers[-LAST_LINES:].tolist()]
                return Rows(numbers, table.columns, [None] * len(places), last)
        return None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip(" \r\n")], delimiter=separator, skipinitialspace=True), [])


def _without_hash(line: str) -> str:
    return re.sub("^#+ +", "", line)

"""Splits delimited text and workbooks into numbered lines of text cells."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from censjax.errors import DataError, OptionError, check_choice
from censjax.inputs.files.cells import decimals_that_fit

Line = tuple[int, list[str]]
"""A line's number, counted from 1 as an editor or a spreadsheet shows it, and its cells."""

HEAD_LINES = 200

# The comma is last because it loses ties: it also occurs inside numbers.
_SEPARATORS = ("\t", ";", "|", ",")


def delimited_lines(file: TextIO, separator: str | None) -> tuple[str, Iterator[Line]]:
    """The separator, given or found, and the lines."""
    head = [file.readline().removeprefix("\ufeff"), *islice(file, HEAD_LINES)]
    if separator is None:
        separator = max(_SEPARATORS, key=lambda candidate: _regular_lines(head, candidate))
        separator = separator if _regular_lines(head, separator) else ","
    elif len(separator) != 1 or separator in '"\r\n':
        raise OptionError(f"separator must be one character, such as ';', not {separator!r}.")
    return separator, _split(chain(head, file), separator)


def _regular_lines(head: list[str], separator: str) -> int:
    """How many lines the separator splits into the usual number of cells, if that is more than one."""
    widths = Counter(len(cells) for cells in csv.reader(head, delimiter=separator, skipinitialspace=True) if cells)
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))
    return count if width > 1 else 0


def _split(text: Iterable[str], separator: str) -> Iterator[Line]:
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    reader, number = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"Line {number} cannot be split into cells: {error}. Check its quotes.") from error


def workbook_lines(path: Path, sheet: str | None, decimal: str) -> Iterator[Line]:
    """Stored numbers are written with `decimal`, so that they agree with any that were typed as text."""
    with CalamineWorkbook.from_path(path) as book:
        sheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
        if sheet is None:
            shown = [about.name for about in sheets if about.visible == SheetVisibleEnum.Visible]
            filled = [name for name in shown if len(shown) == 1 or _holds_numbers(book, name)] or shown
            if len(filled) > 1:
                raise DataError(
                    f"The sheets {', '.join(map(repr, filled))} may each hold the data. Choose one with sheet=."
                )
            if not filled:
                return iter(())
            sheet = filled[0]
        check_choice("sheet", sheet, tuple(about.name for about in sheets))
        chosen = book.get_sheet_by_name(sheet, load_merged_cells=path.suffix.lower() != ".ods")
        rows: list[Any] = chosen.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell that is merged down several rows stores its value only in the first.
    merged: Any = chosen.merged_cell_ranges
    for (top, column), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return ((number, [_as_text(cell, decimal) for cell in row]) for number, row in enumerate(rows, 1))


def _holds_numbers(book: CalamineWorkbook, name: str) -> bool:
    """A sheet of notes does not. Numbers may be stored as text."""
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=HEAD_LINES)
    return any(decimals_that_fit(str(cell).strip()) for row in rows for cell in row)


def _as_text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return cell.value if isinstance(cell, CellError) else str(cell)

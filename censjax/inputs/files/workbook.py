"""Reads a sheet of a workbook, whose numbers stay as they are stored."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from censjax.errors import DataError, check_choice
from censjax.inputs.files.cells import UNCALCULATED, decimals_that_fit
from censjax.inputs.files.layout import HEAD_LINES, Layout
from censjax.inputs.files.selection import Columns

_XLSX_FORMULA = re.compile(rb'<c r="([A-Z]+)(\d+)"([^>]*)><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v>(0?)</v>)?</c>')
_ODS_FORMULA = re.compile(rb"<table:table-cell(?![^>]*value-type=)[^>]*table:formula=[^>]*(?:/>|></table:table-cell>)")


def read_workbook(path: Path, columns: Columns, sheet: str | None = None, **options: Any) -> pd.DataFrame:
    kind = path.suffix.lower()
    with CalamineWorkbook.from_path(path) as book:
        sheet = _choose(book, sheet)
        chosen = book.get_sheet_by_name(sheet, load_merged_cells=kind != ".ods")
        rows: list[Any] = chosen.to_python(skip_empty_area=False, preserve_errors=True)
    for row, column in _uncalculated(path, sheet) if kind in (".xlsx", ".xlsm", ".ods") else ():
        rows += [[] for _ in range(row + 1 - len(rows))]
        rows[row] += [""] * (column + 1 - len(rows[row]))
        rows[row][column] = UNCALCULATED
    # A cell that is merged down several rows stores its value only in the first.
    for (top, column), (bottom, _) in chosen.merged_cell_ranges if kind != ".ods" else ():
        for cells in rows[top + 1 : bottom + 1]:
            cells[column : column + 1] = rows[top][column : column + 1]
    width = max(map(len, rows), default=0)
    lines = ((number, [*map(_cell, row), *[""] * (width - len(row))]) for number, row in enumerate(rows, 1))
    # Numbers that were typed as text are read like those of a comma-separated file.
    return Layout(**options).read(lines, columns, ",")


def _choose(book: CalamineWorkbook, sheet: str | None) -> str:
    sheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if sheet is not None:
        check_choice("sheet", sheet, tuple(about.name for about in sheets))
        return sheet
    shown = [about.name for about in sheets if about.visible == SheetVisibleEnum.Visible]
    filled = [name for name in shown if len(shown) == 1 or _holds_numbers(book, name)] or shown
    if len(filled) != 1:
        names = ", ".join(map(repr, filled or (about.name for about in sheets)))
        raise DataError(f"The sheets {names} may each hold the data. Choose one with sheet=.")
    return filled[0]


def _holds_numbers(book: CalamineWorkbook, name: str) -> bool:
    """A sheet of notes does not. Numbers may be stored as text."""
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=HEAD_LINES)
    return any(decimals_that_fit(str(cell).strip()) for row in rows for cell in row)


def _cell(cell: Any) -> str | float:
    return float(cell) if type(cell) in (int, float) else cell.value if isinstance(cell, CellError) else str(cell)


def _uncalculated(path: Path, sheet: str) -> Iterator[tuple[int, int]]:
    """The places of formulas that a program wrote and no spreadsheet has run. calamine shows them as blank or 0."""
    with zipfile.ZipFile(path) as archive:
        if path.suffix.lower() == ".ods":
            if _ODS_FORMULA.search(archive.read("content.xml")):
                raise DataError("It has a formula with no stored value. Open it in a spreadsheet and save it again.")
            return
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{p}")) for p in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        about = next(node.attrib for node in book.iterfind("{*}sheets/*") if node.get("name") == sheet)
        link = next(value for key, value in about.items() if key.endswith("}id"))
        target = next(node.attrib["Target"] for node in links if node.get("Id") == link)
        content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    # XlsxWriter stores 0 for every formula, and asks for all to be calculated on loading.
    zero_is_none = any(node.get("fullCalcOnLoad") in ("1", "true") for node in book.iterfind("{*}calcPr"))
    for letters, row, attributes, zero in _XLSX_FORMULA.findall(content) if b"<f" in content else ():
        if zero_is_none if zero else b't="str"' not in attributes:
            yield int(row) - 1, sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1

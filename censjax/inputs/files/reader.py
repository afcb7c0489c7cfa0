"""`read`: a data file as a pandas frame."""

import csv
import os
from collections.abc import Collection
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
from pyarrow import ArrowException
from pyreadstat import PyreadstatError, ReadstatError
from python_calamine import CalamineError

from censjax.errors import DataError, OptionError, check_choice
from censjax.inputs.files.delimited import read_delimited
from censjax.inputs.files.selection import Columns
from censjax.inputs.files.typed import STATISTICAL_READERS, read_parquet, read_statistical
from censjax.inputs.files.workbook import read_workbook

MAX_TEXT_BYTES = 4_000_000_000
MAX_WORKBOOK_BYTES = 200_000_000

_LAYOUT_OPTIONS = ("header_line", "skip_lines", "decimal", "na_values")
_READER_ERRORS = (ArrowException, CalamineError, PyreadstatError, ReadstatError, csv.Error, BadZipFile)


def read(
    path: str | os.PathLike[str],
    columns: Columns = None,
    *,
    sheet: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    skip_lines: Collection[int] | None = None,
    na_values: Collection[str] | None = None,
) -> pd.DataFrame:
    """Read delimited text, or an Excel, Parquet, Stata, SAS or SPSS file, as its extension says.

    No option is needed unless the file is ambiguous, and then the error names the one that settles it.

    Args:
        columns: the names to load, or a function that picks them from the file's names. By default all.
        sheet: the name of a workbook's sheet, if several hold data.
        separator: the character between the cells of a text file.
        decimal: "." or ",". The other is then a separator of thousands.
        encoding: that of a text file, if not UTF-8, or of a Stata, SAS or SPSS file that misstates its own.
        header_line: the line or sheet row of the column names, counted from 1.
        skip_lines: the lines or sheet rows that are not data, such as units or totals.
        na_values: the texts that mean missing, in place of NA, NaN, ".", ".a" and the like. An empty cell always does.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"Expected the path of a file, but got {type(path).__name__}.")
    file = Path(path).expanduser()
    if file.suffix.lower() not in _FORMATS:
        raise DataError(f"{file}: The extension must be one of {', '.join(_FORMATS)}.")
    reader, accepted = _FORMATS[file.suffix.lower()]

    check_choice("decimal", decimal, (None, ".", ","))
    if header_line is not None and not _is_line_number(header_line):
        raise OptionError(f"header_line must be a line number, counted from 1, not {header_line!r}.")
    if skip_lines is not None and not (isinstance(skip_lines, Collection) and all(map(_is_line_number, skip_lines))):
        raise OptionError(f"skip_lines must be a list of line numbers, counted from 1, not {skip_lines!r}.")
    if na_values is not None:
        na_values = list(map(str, na_values if pd.api.types.is_list_like(na_values) else [na_values]))
    options: dict[str, Any] = {"sheet": sheet, "separator": separator, "decimal": decimal, "encoding": encoding}
    options |= {"header_line": header_line, "skip_lines": skip_lines, "na_values": na_values}
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - accepted:
        raise OptionError(f"{name}= does not apply to a {file.suffix} file.")

    try:
        limit = {read_delimited: MAX_TEXT_BYTES, read_workbook: MAX_WORKBOOK_BYTES}.get(reader)
        if limit and (size := file.stat().st_size) > limit:
            raise DataError(f"Its {size:,} bytes are over the limit of {limit:,}. Save it as Parquet.")
        return reader(file, columns, **given)
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    except UnicodeError as error:
        advice = "Give encoding=, such as 'cp1252' or 'utf-16'"
        raise DataError(f"{file}: Its text is not in {encoding or 'UTF-8'}. {advice}.") from error
    except (OSError, *_READER_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{file}: It cannot be read as a {file.suffix} file: {cause}") from error


def _is_line_number(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


_FORMATS: dict[str, tuple[Any, tuple[str, ...]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), (read_delimited, ("separator", "encoding", *_LAYOUT_OPTIONS))),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (read_workbook, ("sheet", *_LAYOUT_OPTIONS))),
    **dict.fromkeys((".parquet", ".pq"), (read_parquet, ())),
    **dict.fromkeys(STATISTICAL_READERS, (read_statistical, ("encoding",))),
}

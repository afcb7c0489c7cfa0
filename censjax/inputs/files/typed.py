"""Reads the formats that store each column's name and type: Parquet, Stata, SAS and SPSS."""

import mmap
import sys
from pathlib import Path

import pandas as pd
import pyreadstat

from censjax.errors import DataError
from censjax.inputs.files.parquet import stream
from censjax.inputs.files.selection import Columns, select

MAX_VALUES = 500_000_000

STATISTICAL_READERS = {
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
}


def read_parquet(path: Path, columns: Columns) -> pd.DataFrame:
    whole = stream(path, sys.maxsize)
    wanted = _wanted(whole.names, columns, whole.rows)
    (frame,) = whole.frames(wanted.__contains__)
    return frame[wanted]


def read_statistical(path: Path, columns: Columns, encoding: str | None = None) -> pd.DataFrame:
    """pyreadstat's defaults blank the file's own missing codes, and leave labelled numbers as numbers."""
    reader = STATISTICAL_READERS[path.suffix.lower()]
    _, about = reader(path, metadataonly=True, encoding=encoding)
    wanted = _wanted(about.column_names, columns, about.number_rows or 0)
    frame = pd.DataFrame(reader(path, usecols=wanted, encoding=encoding)[0])[wanted]
    if reader is pyreadstat.read_xport and _ends_inside_a_row(path, sum(about.variable_storage_width.values())):
        raise DataError(f"It is cut short after {len(frame):,} rows. Download or copy it again.")
    return frame


def _ends_inside_a_row(path: Path, row_bytes: int) -> bool:
    """A transport file does not state its rows, but is padded with blanks to whole records of 80 bytes."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rest = (len(data) - data.find(b"HEADER RECORD*******OBS") - 80) % row_bytes
        return bool(len(data) % 80 or rest >= 80 or data[len(data) - rest :].strip(b" \0"))


def _wanted(names: list[str], columns: Columns, rows: int) -> list[str]:
    wanted = [names[place] for place in select(names, columns)]
    if rows * len(wanted) > MAX_VALUES:
        raise DataError(
            f"{rows:,} rows of {len(wanted):,} columns are over the limit of {MAX_VALUES:,} values. Read fewer columns."
        )
    return wanted

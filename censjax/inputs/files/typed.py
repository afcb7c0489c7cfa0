"""Reads the formats that store each column's name and type: Parquet, Stata, SAS and SPSS."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyreadstat
from pyarrow import parquet

from censjax.errors import DataError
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
    with parquet.ParquetFile(path) as file:
        wanted = _wanted(file.schema_arrow.names, columns, file.metadata.num_rows)
        # As floats, which a missing value would make them, long ids could merge.
        exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
        return file.read(wanted).to_pandas(ignore_metadata=True, types_mapper=exact.get)


def read_statistical(path: Path, columns: Columns, encoding: str | None = None) -> pd.DataFrame:
    """pyreadstat's defaults blank the file's own missing codes, and leave labelled numbers as numbers."""
    reader = STATISTICAL_READERS[path.suffix.lower()]
    _, about = reader(path, metadataonly=True, encoding=encoding)
    wanted = _wanted(about.column_names, columns, about.number_rows or 0)
    frame, _ = reader(path, usecols=wanted, encoding=encoding)
    return pd.DataFrame(frame)[wanted]


def _wanted(names: list[str], columns: Columns, rows: int) -> list[str]:
    wanted = [names[place] for place in select(names, columns)]
    if rows * len(wanted) > MAX_VALUES:
        raise DataError(
            f"{rows:,} rows of {len(wanted):,} columns are over the limit of {MAX_VALUES:,} values. Read fewer columns."
        )
    return wanted

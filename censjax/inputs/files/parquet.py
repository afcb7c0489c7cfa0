"""A Parquet file or folder, which can be read a part at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from censjax.errors import DataError, OptionError
from censjax.inputs.containers import from_arrow

_PART_ROWS = 250_000
_NOTES = (".md", ".txt", ".rst", ".json", ".yml", ".yaml", ".html", ".pdf", ".log", ".crc", ".ini", ".db")
# These formats leave deleted rows in the folder, and only their log says which files count.
_TABLE_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


@dataclass(frozen=True)
class Stream:
    """What `stream` returns. `files` holds each one's path, size and time of change."""

    paths: str | tuple[str, ...]
    part_rows: int
    files: tuple[tuple[str, int, int], ...]
    _levels: dict[str, pd.Index] = field(default_factory=dict, compare=False, repr=False)

    @property
    def rows(self) -> int:
        with self._opened() as dataset:
            return int(dataset.count_rows())

    @property
    def names(self) -> list[str]:
        with self._opened() as dataset:
            return dataset.schema.names

    def frames(self, wanted: Callable[[str], bool]) -> Iterator[pd.DataFrame]:
        """The parts in order, with only the columns that are wanted. A category has the same levels in them all."""
        with self._opened() as dataset:
            names = [name for name in dataset.schema.names if wanted(name)]
            # Parquet keeps a dictionary only for text, but pandas notes its other categories.
            noted = (dataset.schema.pandas_metadata or {}).get("columns", ())
            categories = {about["field_name"] for about in noted if about["pandas_type"] == "categorical"}
            for name in (name for name in names if name not in self._levels):
                if (ordered := pa.types.is_dictionary(dataset.schema.field(name).type)) or name in categories:
                    found = (pd.Categorical(from_arrow(part[name])).categories for part in self._parts(dataset, [name]))
                    levels = next(found).append(list(found)).unique()
                    self._levels[name] = levels if ordered else levels.sort_values()
            for part in self._parts(dataset, names):
                columns = {name: from_arrow(part[name]) for name in names}
                for name in self._levels.keys() & columns.keys():
                    columns[name] = columns[name].astype("category").cat.set_categories(self._levels[name])
                yield pd.DataFrame(columns, copy=False)

    def _parts(self, dataset: Any, names: list[str]) -> Iterator[pa.Table]:
        waiting = []
        # A scan of the whole set would read ahead without bound while the solver is busy.
        for group in (group for file in dataset.get_fragments() for group in file.split_by_row_group()):
            for batch in group.to_batches(
                dataset.schema, names, batch_size=min(self.part_rows, 2**24), batch_readahead=0
            ):
                waiting.append(batch)
                if sum(batch.num_rows for batch in waiting) >= 0.8 * self.part_rows:
                    yield pa.Table.from_batches(waiting)
                    waiting = []
        if any(batch.num_rows for batch in waiting):
            yield pa.Table.from_batches(waiting)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow import dataset

        try:
            if _files(self.paths) != self.files:
                raise DataError(f"The files of {self.paths} have changed since stream() was called. Call it again.")
            options = {
                "source": [path for path, _, _ in self.files],
                "format": dataset.ParquetFileFormat(page_checksum_verification=True),
                "partitioning": dataset.HivePartitioning.discover(infer_dictionary=True),
                "partition_base_dir": self.paths if isinstance(self.paths, str) else None,
            }
            found = dataset.dataset(**options)
            # By itself, Arrow would force every part into the first one's types.
            schemas = [found.schema, *(file.physical_schema for file in found.get_fragments())]
            whole = pa.unify_schemas(schemas, promote_options="permissive")
            yield dataset.FileSystemDataset(list(found.get_fragments()), whole, found.format, found.filesystem)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.paths} as Parquet data: {error}") from error


def stream(path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], part_rows: int = _PART_ROWS) -> Stream:
    """Name a Parquet file, folder or list of files for `mle`, which then holds only `part_rows` rows at a time."""
    if not isinstance(part_rows, int) or part_rows < 1:
        raise OptionError(f"part_rows must be a positive whole number, not {part_rows!r}.")
    paths = os.path.abspath(path) if isinstance(path, str | os.PathLike) else tuple(map(os.path.abspath, path))
    found = Stream(paths, part_rows, _files(paths))
    if not found.files or not found.rows:
        raise DataError(f"{path} holds no rows.")
    return found


def _files(paths: str | tuple[str, ...]) -> tuple[tuple[str, int, int], ...]:
    try:
        files = _in_folder(Path(paths)) if isinstance(paths, str) and os.path.isdir(paths) else paths
        listed = [files] if isinstance(files, str) else files
        return tuple((file, about.st_size, about.st_mtime_ns) for file in listed for about in [os.stat(file)])
    except OSError as error:
        raise DataError(f"Cannot open {error.filename}: {error.strerror}.") from error


def _in_folder(top: Path) -> tuple[str, ...]:
    """Every file that may hold rows, so that a damaged one is an error and is not passed over."""
    files, tables = [], [next(folder for folder in (top, *top.parents) if "=" not in folder.name)]
    for folder, inner, names in os.walk(top, followlinks=True):
        tables.append(Path(folder))
        inner[:] = [name for name in inner if "=" in name or name[0] not in "._"]
        notes = (name for name in names if name.lower().endswith(_NOTES) or name.upper() in ("README", "LICENSE"))
        files += [os.path.join(folder, name) for name in set(names).difference(notes) if name[0] not in "._"]
    for kind in (kind for table in tables for kind, log in _TABLE_LOGS.items() if any(table.glob(log))):
        raise DataError(f"{top} is a {kind} table, and may hold deleted rows. Pass the list of its current files.")
    return tuple(sorted(files))

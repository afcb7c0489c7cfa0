"""A Parquet data set that is read a part at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from censjax.errors import DataError

_PART_ROWS = 250_000


@dataclass(frozen=True)
class Stream:
    """What `stream` returns."""

    paths: str | tuple[str, ...]
    part_rows: int

    @property
    def rows(self) -> int:
        return int(self._open().count_rows())

    def frames(self, wanted: Callable[[str], bool]) -> Iterator[pd.DataFrame]:
        """The parts in order, with only the columns that are wanted."""
        import pyarrow

        dataset, waiting = self._open(), []
        columns = [name for name in dataset.schema.names if wanted(name)]
        # A scan of the whole set would read ahead without bound while the solver is busy.
        for group in (group for file in dataset.get_fragments() for group in file.split_by_row_group()):
            for batch in group.to_batches(dataset.schema, columns, batch_size=self.part_rows, batch_readahead=0):
                waiting.append(batch)
                if sum(batch.num_rows for batch in waiting) >= 0.8 * self.part_rows:
                    yield pyarrow.Table.from_batches(waiting).to_pandas(ignore_metadata=True)
                    waiting = []
        if any(batch.num_rows for batch in waiting):
            yield pyarrow.Table.from_batches(waiting).to_pandas(ignore_metadata=True)

    def _open(self) -> Any:
        import pyarrow.dataset

        try:
            paths = self.paths if isinstance(self.paths, str) else list(self.paths)
            return pyarrow.dataset.dataset(paths, format="parquet", partitioning="hive")
        except (OSError, pyarrow.ArrowInvalid) as error:
            raise DataError(f"Cannot open {self.paths} as Parquet data: {error}") from error


def stream(path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], part_rows: int = _PART_ROWS) -> Stream:
    """Name a Parquet file, folder or list of files for `mle`, which then holds only `part_rows` rows at a time."""
    paths = os.path.abspath(path) if isinstance(path, str | os.PathLike) else tuple(map(os.path.abspath, path))
    found = Stream(paths, part_rows)
    if not found.rows:
        raise DataError(f"{path} holds no rows.")
    return found

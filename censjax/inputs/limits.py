"""The sizes past which a model is refused, before it can exhaust the memory."""

import os
from contextlib import suppress

from censjax.errors import DataError

MAX_LEVELS = 500
MAX_COLUMNS = 1000
MAX_DEGREE = 30
MAX_CONDITIONING_VARIABLES = 100
# A fit holds about this many float64 copies of its design.
_COPIES = 3


def check_level_count(levels: int, name: str) -> None:
    if levels > MAX_LEVELS:
        raise DataError(
            f"{name!r} has {levels:,} categories, and the limit is {MAX_LEVELS}. If it identifies groups, "
            "pass it as cluster= instead."
        )


def check_size(rows: int, columns: int, widest: str) -> None:
    """Refuse a design with too many columns, or too many values for this machine. `widest` names its largest term."""
    if columns > MAX_COLUMNS:
        raise DataError(
            f"The model has about {columns:,} coefficients, and the limit is {MAX_COLUMNS:,}. Most come from {widest}."
        )
    needed, memory = 8 * _COPIES * rows * columns, _memory()
    if needed > memory:
        raise DataError(
            f"{rows:,} rows of {columns:,} columns need about {needed / 1e9:.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB. Use fewer of either, or for mle a stream() of Parquet files."
        )


def _memory() -> float:
    # Windows has no sysconf.
    with suppress(AttributeError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")

"""The sizes past which a model is refused, before it can exhaust the memory."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from censjax.errors import DataError

MAX_LEVELS = 500
MAX_COLUMNS = 1000
MOST_WAYS = 4
MAX_DEGREE = 30
MAX_CONDITIONING_VARIABLES = 100
COPIES = {"plain": 4, "ols": 9, "compare": 11, "conditional": 12}
"""At its peak, a fit holds about so many float64 copies of its design. `benchmarks/peak_memory.py` measures them."""
# A fit of a few columns holds about this many bytes for each row.
_ROW_BYTES = 500


def check_level_count(levels: int, name: str) -> None:
    if levels > MAX_LEVELS:
        raise DataError(
            f"{name!r} has {levels:,} categories, and the limit is {MAX_LEVELS}. Each would get a coefficient. Use a "
            "number in its place if it is a measurement. Complete cases, ols and sel absorb any number of groups that "
            "are named after a bar, as in y ~ x | person."
        )


def check_size(rows: int, columns: int, widest: str) -> None:
    """Refuse a design with too many columns, or too many values for this machine. `widest` names its largest term."""
    if columns > MAX_COLUMNS:
        raise DataError(
            f"The model has about {columns:,} coefficients, and the limit is {MAX_COLUMNS:,}. Most come from {widest}."
        )
    check_memory(rows, columns)


def check_memory(rows: int, columns: int, fit: str = "plain") -> None:
    needed, memory = 8 * COPIES[fit] * rows * columns, _memory()
    if needed > memory:
        raise DataError(
            f"{rows:,} rows of {columns:,} columns need about {needed / 1e9:.1f} GB, and this machine has "
            f"{memory / 1e9:.1f} GB for this process. Use fewer of either, or for mle a stream() of Parquet files."
        )


def check_repeats(total: float, name: str) -> None:
    """Refuse frequencies whose rows would not fit in memory."""
    if total * _ROW_BYTES > (memory := _memory()):
        raise DataError(
            f"The counts in {name!r} add up to {total:,.0f} rows, and this machine has room for about "
            f"{memory / _ROW_BYTES:,.0f}. If they scale a sample up to its population, pass them as weights=."
        )


def _memory() -> float:
    """The machine's memory, or the cap of a container or a batch job if that is lower."""
    sizes = [float("inf")]
    # Windows has neither sysconf nor resource.
    with suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ImportError):
        import resource

        sizes += [cap for cap in resource.getrlimit(resource.RLIMIT_AS)[:1] if cap > 0]
    return min(sizes + _caps())


@cache
def _caps(listing: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[float]:
    """The memory caps of this process's control group and of those above it, in either version of the interface."""
    groups, caps = {Path()}, list[float]()
    with suppress(OSError):
        for line in listing.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        for file in (root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"):
            # A group without a cap holds "max".
            with suppress(OSError, ValueError):
                caps.append(int(file.read_text()))
    return caps

"""Points out values that look like a survey's codes for missing answers."""

import re

import numpy as np

from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table

# Runs of one high digit, or of nines with a lower last one, and small negative numbers.
_CODE = re.compile(r"-?(9+[5-9]|([6-8])\2+|[7-9])|-[1-9]")


def stray_codes(table: Table, mask: RowMask) -> tuple[str, ...]:
    """A note for each variable that has such codes far from its other values."""
    notes = []
    for name, column in table.numeric_variables().items():
        for sign, extreme in ((1, np.fmax.reduce(column)), (-1, np.fmin.reduce(column))):
            if _is_code(extreme) and (found := _far_codes(sign * mask.select(column), sign)):
                codes, count = ", ".join(f"{code:.0f}" for code in found[0]), found[1]
                notes.append(
                    f"{name} is {codes} in {count:,} rows, far from its other values. If that means no answer, and "
                    f"not a value beyond a limit, pass missing_codes={{{name!r}: [{codes}]}}."
                )
    return tuple(notes)


def _is_code(value: float) -> bool:
    return float(value).is_integer() and bool(_CODE.fullmatch(f"{value:.0f}"))


def _far_codes(values: np.ndarray, sign: int) -> tuple[np.ndarray, int] | None:
    """The codes at the top of some values, with their count, if a wide gap parts them from the rest."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for rest in range(len(distinct) - 1, max(len(distinct) - 6, 1), -1):
        if not _is_code(sign * distinct[rest]):
            break
        gap, span = distinct[rest] - distinct[rest - 1], distinct[rest - 1] - distinct[0]
        if gap >= 0.5 * span and gap > 1.5 * np.median(np.diff(distinct[:rest])):
            return sign * distinct[rest:], int(counts[rest:].sum())
    return None

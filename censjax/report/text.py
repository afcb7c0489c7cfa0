"""Lays out a result as plain text. It works on lists and arrays, since pandas would take longer than a small fit."""

import html
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import CensjaxError
from censjax.inputs.rows import RowAccount

_PROSE = 88
_PAGE = 100
_NARROWEST_COLUMN = 9
# A longer label gets a line of its own, if the numbers need the room.
_LONG_LABEL = 32


class Summary(str):
    """Text that shows as it is, unquoted, at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def as_text(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def assemble(title: str, sections: Iterable[str]) -> Summary:
    title, *body = (on_a_page(section) for section in (title, *sections) if section)
    width = max(len(line) for section in (title, *body) for line in section.splitlines())
    return Summary(f"{title}\n{'=' * width}\n" + "\n\n".join(body))


def on_a_page(text: str) -> str:
    return "\n".join(_wrapped(line, "", "  ", _PAGE) for line in text.split("\n"))


def facts(values: Mapping[str, str]) -> str:
    """Labels, with their values aligned."""
    indent = " " * (max((len(label) for label in values if len(label) <= 2 * _LONG_LABEL), default=0) + 2)
    return "\n".join(
        _wrapped(value, label.ljust(len(indent)), indent)
        if len(label) < len(indent)
        else f"{label}\n{_wrapped(value, indent, indent)}"
        for label, value in values.items()
    )


def grid(labels: Sequence[str], columns: Iterable[tuple[str, Sequence[str]]], title: str = "") -> str:
    """Rows of cells under headings, which may have several lines. Columns that overrun a page go on beneath."""
    columns = [(heading, cells) for heading, cells in columns]
    depth = max((heading.count("\n") for heading, _ in columns), default=0)
    stacks = [[""] * (depth - heading.count("\n")) + [*heading.split("\n"), *cells] for heading, cells in columns]
    widths = [max(_NARROWEST_COLUMN, *map(len, stack)) + 2 for stack in stacks]
    room = max(_LONG_LABEL, _PAGE - sum(widths))
    margin = max((len(label) for label in labels if len(label) <= room), default=0)
    starts = [""] * (depth + 1) + [label if len(label) <= margin else f"{label}\n{' ' * margin}" for label in labels]
    panels, used = list[list[list[str]]](), _PAGE
    for stack, width in zip(stacks, widths, strict=True):
        if (used := used + width) > _PAGE:
            panels.append([])
            used = margin + width
        panels[-1].append([cell.rjust(width) for cell in stack])
    lines = (zip(starts, *panel, strict=True) for panel in panels)
    body = "\n\n".join("\n".join((a.ljust(margin) + "".join(b)).rstrip() for a, *b in panel) for panel in lines)
    return f"{title}\n{body}" if title else body


def estimates(
    names: Sequence[str], columns: Mapping[str, np.ndarray], alpha: float, df: int | None, title: str = "", of: str = ""
) -> str:
    """The columns of `tidy`. `of` names the estimates, if they are ratios."""
    layout: list[tuple[str, str, Callable[[float], str]]] = [
        (of or "estimate", "estimate", number),
        ("std. err.", "std_error", number),
        ("z" if df is None else "t", "statistic", statistic),
        ("p", "p_value", p_value),
        (f"[{alpha / 2:.3g}", "conf_low", number),
        (f"{1 - alpha / 2:.4g}]", "conf_high", number),
    ]
    return grid(names, ((head, list(map(shown, columns[key].tolist()))) for head, key, shown in layout), title)


def table(frame: pd.DataFrame, title: str = "") -> str:
    def cell(value: Any) -> str:
        return number(value) if isinstance(value, float) else "-" if pd.isna(value) else str(value)

    columns = ((str(heading), list(map(cell, column.tolist()))) for heading, column in frame.items())
    return grid(list(map(str, frame.index)), columns, title)


def number(value: float) -> str:
    """Four decimals where that shows enough digits, and scientific notation elsewhere."""
    if (size := abs(value)) != size:
        return "-"
    return f"{value:.4f}" if size == 0 or 0.01 <= size < 1e6 else f"{value:.6f}" if 1e-4 <= size < 1 else f"{value:.3e}"


def statistic(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 1e6 else number(value)


def p_value(value: float) -> str:
    return "-" if value != value else "<0.001" if value < 0.001 else f"{value:.3f}"


def p_in_words(value: float, digits: int = 2) -> str:
    return f"p = {value:.{digits}g}" if value else "p < 1e-300"


def over_errors(estimates: pd.DataFrame, errors: pd.DataFrame) -> pd.DataFrame:
    """Cells of text: each row of estimates, and then its errors in brackets. A term that a fit lacks is blank."""
    above = estimates.map(number).mask(estimates.isna(), "")
    below = errors.map(lambda error: f"({number(error)})").mask(estimates.isna(), "")
    return pd.DataFrame([line for term in above.index for line in (above.loc[term], below.loc[term].rename(""))])


def rows(account: RowAccount) -> str:
    counts = {**account.used, **{f"dropped: {cause}": count for cause, count in account.dropped.items()}}
    total = account.total
    digits = len(f"{total:,}")
    room = _PAGE - digits - 12
    width = max((len(kind) for kind in counts if len(kind) <= room), default=0)
    kinds = (kind.ljust(width) if len(kind) <= width else f"{kind}\n  {' ' * width}" for kind in counts)
    lines = [f"  {kind}  {n:>{digits},}  {n / total:6.1%}" for kind, n in zip(kinds, counts.values(), strict=True)]
    return "\n".join([f"Rows: {sum(account.used.values()):,} used of {total:,}", *lines])


def notes(texts: Iterable[str]) -> str:
    return "\n".join(_wrapped(text, "Note: ", "      ") for text in texts)


def describe(tests: Iterable[Any]) -> str:
    """One short line a test."""
    return "\n".join(
        f"{t.name} of {t.hypothesis}: {statistic(t.statistic)} on {t.df} df, {p_in_words(t.pvalue)}" for t in tests
    )


def or_why_not(heading: str, section: Callable[[], str]) -> str:
    try:
        return section()
    except CensjaxError as error:
        return notes([f"{heading}. {error}"])


def _wrapped(text: str, first: str, later: str, width: int = _PROSE) -> str:
    if len(first) + len(text) <= width:
        return first + text
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=later)

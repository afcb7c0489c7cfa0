"""Lays out a result as plain text."""

import html
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from censjax.errors import CensjaxError
from censjax.inputs.rows import RowAccount

_WIDTH = 88


class Summary(str):
    """Text that shows as it is, unquoted, at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def as_text(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def assemble(title: str, sections: Iterable[str]) -> Summary:
    body = [section for section in sections if section]
    width = max(len(line) for section in (title, *body) for line in section.splitlines())
    return Summary(f"{title}\n{'=' * width}\n" + "\n\n".join(body))


def facts(values: Mapping[str, str]) -> str:
    """Labels, with their values aligned."""
    indent = max(map(len, values), default=0) + 2
    return "\n".join(
        textwrap.fill(value, _WIDTH, initial_indent=label.ljust(indent), subsequent_indent=" " * indent)
        for label, value in values.items()
    )


def table(frame: pd.DataFrame, title: str = "") -> str:
    formats = {"p": "{:.3f}".format, "t": "{:.2f}".format, "z": "{:.2f}".format}
    text = frame.rename_axis(None).to_string(float_format=number, formatters=formats, na_rep="-", col_space=9)
    return f"{title}\n{text}" if title else text


def number(value: float) -> str:
    """Four decimals where that shows enough digits, and scientific notation elsewhere."""
    size = abs(value)
    return f"{value:.4f}" if size == 0 or 0.01 <= size < 1e6 else f"{value:.6f}" if 1e-4 <= size < 1 else f"{value:.3e}"


def over_errors(estimates: pd.DataFrame, errors: pd.DataFrame) -> pd.DataFrame:
    """Cells of text: each row of estimates, and then its errors in brackets. A term that a fit lacks is blank."""
    above = estimates.map(number).mask(estimates.isna(), "")
    below = errors.map(lambda error: f"({number(error)})").mask(estimates.isna(), "")
    return pd.DataFrame([line for term in above.index for line in (above.loc[term], below.loc[term].rename(""))])


def rows(account: RowAccount) -> str:
    counts = {**account.used, **{f"dropped: {cause}": count for cause, count in account.dropped.items()}}
    width, digits = max(map(len, counts)), len(f"{account.total:,}")
    lines = [f"  {kind:<{width}}  {n:>{digits},}  {n / account.total:6.1%}" for kind, n in counts.items()]
    return "\n".join([f"Rows: {sum(account.used.values()):,} used of {account.total:,}", *lines])


def notes(texts: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(text, _WIDTH, initial_indent="Note: ", subsequent_indent="      ") for text in texts)


def describe(tests: Iterable[Any]) -> str:
    """One short line a test."""
    return "\n".join(f"{t.name} of {t.hypothesis}: {t.statistic:.2f} on {t.df} df, p = {t.pvalue:.2g}" for t in tests)


def or_why_not(heading: str, section: Callable[[], str]) -> str:
    try:
        return section()
    except CensjaxError as error:
        return notes([f"{heading}. {error}"])

"""A table of several fits, with one column each."""

import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import pandas as pd

from censjax.errors import OptionError, check_choice
from censjax.report import text
from censjax.report.cells import TextTable
from censjax.report.fits import Fit, Fits, named_fits
from censjax.report.foreign import ForeignFit

_STARS = (0.1, 0.05, 0.01)
_MOST_DIGITS = 15


def table(
    fits: Fits,
    terms: Sequence[str] | str | None = None,
    *,
    show: Sequence[str] | str | None = None,
    digits: int | None = None,
    stars: Sequence[float] | bool = False,
    labels: Mapping[str, str] | None = None,
    exponentiate: bool = False,
    alpha: float = 0.05,
) -> TextTable:
    """Lay out fits with one column each, and beneath them each one's sample and kind of error.

    Args:
        fits: a fit, a list or dict of fits, or a comparison. If maketables is installed, they may include fits of
            statsmodels, linearmodels or PyFixest.
        terms: the coefficients to show, in their order. By default, all.
        show: what goes with each estimate: "errors", "intervals", "p", or a list of those. The default is "errors",
            and for ratios "intervals".
        digits: the number of decimals. By default there are four, and more for small numbers.
        stars: True marks p-values under 0.1, 0.05 and 0.01. A list gives other levels.
        labels: words for coefficients, the parts of interactions and outcomes. Terms with one label share a row.
        exponentiate: give odds, rate or hazard ratios.
        alpha: one minus the level of the intervals.
    """
    named, labels = named_fits(fits, ForeignFit.of), dict(labels or {})
    show = ("intervals" if exponentiate else "errors") if show is None else show
    show, levels, number = [show] if isinstance(show, str) else list(show), _levels(stars), _format(digits)
    for part in show:
        check_choice("show", part, ("errors", "intervals", "p"))
    tidy = {name: fit.tidy(alpha, exponentiate) for name, fit in named.items()}
    known = tuple(dict.fromkeys(term for frame in tidy.values() for term in frame.index))
    terms = known if terms is None else [terms] if isinstance(terms, str) else terms
    for term in terms:
        check_choice("terms", term, known)
    rows, depth = list(dict.fromkeys(_label(term, labels) for term in terms)), 1 + ("errors" in show) + ("p" in show)

    def column(frame: pd.DataFrame) -> list[str]:
        cells = dict[str, list[str]]()
        for term, row in frame.iterrows():
            if (label := _label(term, labels)) in cells:
                raise OptionError(f"labels gives two coefficients of one fit the same label, {label!r}.")
            cells[label] = _cells(row, show, levels, number)
        return [line for label in rows for line in cells.get(label, [""] * depth)]

    index = [label * (line == 0) for label in rows for line in range(depth)]
    level = f"{100 * (1 - alpha):g}% CI" * ("intervals" in show)
    facts = {name: _facts(fit, labels, exponentiate, level) for name, fit in named.items()}
    legend = ", ".join(f"{'*' * count} p < {level:g}" for count, level in enumerate(levels, 1))
    numbers = pd.DataFrame({name: column(frame) for name, frame in tidy.items()}, index=index)
    return TextTable(numbers, pd.DataFrame(facts).fillna(""), (legend,) * bool(levels))


def _cells(row: pd.Series, show: list[str], levels: list[float], number: Callable[[float], str]) -> list[str]:
    first, p = number(row["estimate"]) + "*" * sum(row["p_value"] < level for level in levels), row["p_value"]
    first += f" ({number(row['conf_low'])}, {number(row['conf_high'])})" * ("intervals" in show)
    p_line = "p < 0.001" if p < 0.001 else f"p = {text.p_value(p)}"
    return [first, *[f"({number(row['std_error'])})"] * ("errors" in show), *[p_line] * ("p" in show)]


def _facts(fit: Fit, labels: Mapping[str, str], exponentiate: bool, level: str) -> dict[str, str]:
    what = (fit.ratio_name if exponentiate else "coefficient") + f" ({level})" * bool(level)
    shown = {"Shown": what} if exponentiate or level else {}
    return shown | {"Outcome": _label(fit.outcome, labels)} | fit.table_facts()


def _label(name: str, labels: Mapping[str, str]) -> str:
    if name in labels:
        return str(labels[name])
    # A colon inside brackets belongs to a level or an expression.
    parts = re.split(r":(?![^\[(]*[\])])", name)
    return " × ".join(str(labels.get(part, part)) for part in parts) if labels.keys() & parts else name


def _levels(stars: Any) -> list[float]:
    levels = _STARS * stars if isinstance(stars, bool) else stars
    if not isinstance(levels, list | tuple) or not all(
        isinstance(level, Real) and 0 < float(level) < 1 for level in levels
    ):
        raise OptionError(f"stars must be True, False or a list of levels such as [0.05, 0.01], not {stars!r}.")
    return sorted(set(levels), reverse=True)


def _format(digits: int | None) -> Callable[[float], str]:
    if digits is None:
        return text.number
    if not isinstance(digits, Integral) or not 0 <= digits <= _MOST_DIGITS:
        raise OptionError(f"digits must be a whole number from 0 to {_MOST_DIGITS}, not {digits!r}.")
    return lambda value: f"{value:z.{int(digits)}f}" if value == value else "-"

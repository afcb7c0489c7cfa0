"""Decides what a column of text is: numbers, labels, or something that must not pass for either."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute as pc

from censjax.errors import DataError
from censjax.inputs.laboratory import states_limit

_NUMBER = r"(?i)^[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity)$"
_DRESSED_NUMBER = (
    r"^(?:[-+−(]?[$€£¥]? ?-?\d+(?:[.,'’ \x{a0}\x{202f}]\d{3})*(?:[.,]\d+)? ?[%$€£¥*]?\)?|-?\d+[.,]\d+ ?\pL[\pL/]*)$"
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    rf"\d\d?(?:[-/.]\d\d?[-/.]|[- ]?{_MONTH}[- ]?)(?:\d\d){{1,2}}",
    rf"{_MONTH} \d\d?, \d{{4}}",
)
_DATE = rf"(?i)^(?:(?:{'|'.join(_DAYS)})(?:[T ].*)?|\d{{4}}-(?:0[1-9]|1[0-2])|\d\d?:\d\d(?::\d\d)?)$"
_MONTH_AND_YEAR = r"^(?:0[1-9]|1[0-2])[./](?:19|20)\d\d$"
_PLACEHOLDER = (
    r"(?i)^(?:[^\pL\pN<>≤≥]+|\.[a-z]|#.*|n[./]?[as]\.?|nan|<na>|nul+|none|dk|don'?t know|missing|unknown|refused"
    r"|no (?:answer|data|sample)|not (?:applicable|available|measured|sampled|analy[sz]ed|tested))$"
)


def label_of(value: Any) -> str:
    """A level as text, in which 2, 2.0 and "2" are alike."""
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


def stripped_text(series: pd.Series) -> pd.Series:
    """A column as text, with blank cells missing. So is what NumPy and pandas make of a gap when they write text."""
    text = series.astype("string").str.strip()
    return text.mask(text.isin(["", "nan", "<NA>"]))


def parse_numbers(text: pd.Series | pd.Index) -> np.ndarray:
    """The nearest floats, with NaN where the text is no number."""
    cells = pa.array(text, pa.large_string(), from_pandas=True)
    numbers = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


def is_placeholder(text: str) -> bool:
    """Whether it is a usual way to write that there is no value."""
    return bool(_matches([text], _PLACEHOLDER)[0])


def numbers_or_labels(series: pd.Series, name: str) -> np.ndarray | pd.Categorical:
    """Floats if every cell is a number, and categories if they are words. Anything between is an error."""
    labels = pd.Categorical(stripped_text(series))
    levels, counts = labels.categories, np.bincount(labels.codes + 1, minlength=len(labels.categories) + 1)[1:]
    numbers, as_category = parse_numbers(levels), f"write C({as_written(name)}) if the column is categorical"
    dates = _matches(levels, _DATE)
    if 2 * dates.sum() > len(levels) or (len(levels) and _matches(levels, _MONTH_AND_YEAR).all()):
        raise dates_error(name, levels[dates.argmax()])
    if not (words := np.isnan(numbers)).any():
        return np.append(numbers, np.nan)[labels.codes]

    numeric = ~words | _matches(levels, _DRESSED_NUMBER)
    others = levels[~numeric]
    mostly = 2 * counts[numeric].sum() >= counts.sum()
    # A few labels may be numbers, as "0" is beside "1-5" and "6 or more".
    if not numeric.any() or not (
        mostly
        or numeric.sum() >= min(3, len(others))
        or all(states_limit(word) or is_placeholder(word) for word in others)
    ):
        return labels
    example = next((word for word in others if states_limit(word)), levels[words][0])
    if states_limit(example):
        advice = f"Put a result that can lie beyond a limit inside cens({as_written(name)})"
    elif is_placeholder(example):
        advice = "If that means that no value was taken, list it in missing_codes"
    else:
        advice = "Store plain numbers, with a point for decimals and a result below a limit as '<0.05' inside cens()"
    raise DataError(
        f"Column {name!r} {'is mostly' if mostly else 'holds'} numbers, but {counts[words].sum():,} of its values are "
        f"text, such as {example!r}. {advice}, or {as_category}."
    )


def dates_error(name: str, example: Any) -> DataError:
    return DataError(
        f"Column {name!r} holds dates or times, such as {example}. Convert them to numbers first, such as days since "
        f"the start, or write C({as_written(name)}) for a coefficient each."
    )


def as_written(name: str) -> str:
    """A column's name as it must stand in a formula."""
    return name if name.isidentifier() else f"`{name}`"


def _matches(texts: Any, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(pa.array(texts, pa.large_string()), pattern).to_numpy(zero_copy_only=False)

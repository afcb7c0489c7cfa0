"""Reads the ways in which laboratories write results and remarks."""

import re
from typing import NamedTuple

import numpy as np

_NOT_DETECTED = r"n[./]?d\.?|no[nt][- ]?detect(?:ed|s|able)?|undetect(?:ed|able)|b\.?[dq]\.?l\.?|b[lm][odlq]{1,2}|uj?"
_LIMIT = r"[lu]?l\.?o\.?[dqr]\.?|[a-z]{0,2}[dqr]l|(?:the )?(?:(?:detect|quanti|report)\w*(?: limit)?|limit(?: of \w+)?)"
_WORDS = {
    "less": r"[<≤]=?|below|less than|lt",
    "more": r"[>≥]=?|above|greater than|gt|alq|aloq",
    "undetected": _NOT_DETECTED,
    # J and E mark a value that was detected, but is only an estimate.
    "detected": r"=|detect(?:ed)?|[je]",
    "limit": _LIMIT,
}
_TOKEN = re.compile(
    r"(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)|"
    + "|".join(f"(?P<{kind}>(?:{words})(?:(?<![a-z])|(?![a-z])))" for kind, words in _WORDS.items())
    + r"|[\s()\[\]:@_]+|(?P<other>.)"
)


class Entry(NamedTuple):
    """What a cell says: a number or NaN, and -1 for below a limit, +1 for above one or 0 for measured."""

    number: float
    side: int


def read_entry(text: str) -> Entry | None:
    """Read `0.7`, `<0.05`, `ND<10`, `1 U`, `ND (1)`, `> ULOQ` and the like. None if it is something else."""
    # A hyphen after a word, as in ND-1, is no sign.
    tokens = [token for token in _TOKEN.finditer(re.sub(r"(?<=[a-df-z])-(?=\d)", " ", text.lower())) if token.lastgroup]
    kinds = {token.lastgroup for token in tokens}
    numbers = [float(token[0]) for token in tokens if token.lastgroup == "number"]
    below, above = bool(kinds & {"less", "undetected"}), "more" in kinds
    # Parentheses alone may mean a limit, an estimate or a negative number.
    bare = kinds <= {"number"} and not _TOKEN.fullmatch(text.lower())
    if not tokens or bare or "other" in kinds or len(numbers) > 1 or (below and above):
        return None
    if "limit" in kinds and not (below or above):
        return None
    return Entry(numbers[0] if numbers else np.nan, above - below)


def states_limit(text: str) -> bool:
    return (entry := read_entry(text)) is not None and entry.side != 0

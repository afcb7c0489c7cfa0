"""Turns a column of text cells into numbers, without guessing what a point or a comma means."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute as pc

from censjax.errors import DataError

# R's, Stata's, SAS's and spreadsheets' ways to write a missing value.
MISSING = frozenset(
    ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#NULL!", "."]
    + [f".{letter}" for letter in ascii_lowercase + ascii_lowercase.upper()]
)

_OTHER_MARK = {".": ",", ",": "."}
_USUAL_DECIMAL = {",": ".", ";": ","}
_GROUPING = " '’\u00a0\u202f"
_LIMIT = "(?:[<>≤≥]=? *)?"


def _number_pattern(decimal: str) -> str:
    """A number or a laboratory's limit, such as <0.05. Python and Arrow both read this syntax."""
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[decimal]}{_GROUPING}][0-9]{{3}})+)"
    return f"^{_LIMIT}[-+−]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


_NUMBER = {decimal: _number_pattern(decimal) for decimal in _OTHER_MARK}
_DECORATED = r"^(?:[-+(]?[$€£¥(] ?-?[0-9][0-9.,]*\)?|[-+]?[0-9][0-9.,]*[ \x{a0}]?[-%$€£¥])$"


def decimals_that_fit(cell: str) -> set[str]:
    """The decimal marks under which a cell is a number: both for 12 and for 1,234, and none for a word."""
    return {decimal for decimal, pattern in _NUMBER.items() if re.match(pattern, cell)}


def decimals_in_use(cells: Iterable[str]) -> frozenset[str]:
    """The marks that some cell can only be using for decimals."""
    return frozenset(mark for cell in cells if len(marks := decimals_that_fit(cell)) == 1 for mark in marks)


@dataclass(frozen=True)
class CellReader:
    """Reads the columns of one file.

    Attributes:
        decimal, na_values: as the caller gave them, or None.
        evidence: the decimal marks in use in the first lines, in any column.
        lines: (n,) the line of each row, for messages.
    """

    separator: str
    decimal: str | None
    na_values: Collection[str] | None
    evidence: frozenset[str]
    lines: np.ndarray

    def column(self, name: str, cells: pa.ChunkedArray) -> pd.Series:
        """Floats if every cell is a number or true or false. Otherwise text, with its numbers written plainly."""
        written = pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0")
        blanks = pa.array(["", *(MISSING if self.na_values is None else self.na_values)])
        text = pc.if_else(pc.is_in(written, blanks), None, written)
        if self.na_values is None and text.null_count < len(text) and _matches(text, "^[A-Z]{2}$", True).all():
            advice = "could be a code like the others. Give na_values=['NA'] if it is missing, or na_values=[] if not"
            self._refuse(name, written, _matches(written, "^NA$"), advice)

        text = self._plain_numbers(name, text)
        # As floats, the ids 01 and 1 would merge, and so would long ones. A fit reads such text as numbers.
        if not _matches(text, "^(?:0[0-9]+|[0-9]{16,})$").any():
            try:
                return pd.Series(pc.cast(text, pa.float64()).to_numpy(), name=name)
            except pa.ArrowInvalid:
                if _matches(text, "(?i)^(?:true|false)$", True).all():
                    return pd.Series(pc.cast(pc.cast(text, pa.bool_()), pa.float64()).to_numpy(), name=name)
        return text.to_pandas().str.normalize("NFC").rename(name)

    def _plain_numbers(self, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
        fits = {decimal: _matches(text, pattern) for decimal, pattern in _NUMBER.items()}
        numbers, present = fits["."] | fits[","], len(text) - text.null_count
        if numbers.sum() < present:
            # Left as text, these would enter a model as categories.
            decorated = _matches(text, _DECORATED) & ~numbers
            if 2 * (numbers | decorated).sum() > present:
                advice = "is not a plain number. Save the column without units, or leave it out of columns="
                self._refuse(name, text, decorated, advice)

        own = [decimal for decimal, other in _OTHER_MARK.items() if (fits[decimal] & ~fits[other]).any()]
        decimal = self.decimal or (max(own, key=lambda mark: fits[mark].sum()) if own else None)
        decimal = decimal or self._decimal_from_file(name, text, numbers)
        if 2 * numbers.sum() > present:
            advice = f"does not fit the decimal mark {decimal!r}. Correct the cell, or set decimal="
            self._refuse(name, text, numbers & ~fits[decimal], advice)

        if not (fits[decimal] & _matches(text, f"[{_OTHER_MARK[decimal]},+−{_GROUPING}]")).any():
            return text
        plain = pc.replace_substring_regex(text, rf"^\+|[{_OTHER_MARK[decimal]}{_GROUPING}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
        return pc.if_else(fits[decimal], plain, text)

    def _decimal_from_file(self, name: str, text: pa.ChunkedArray, numbers: np.ndarray) -> str:
        """The mark for a column in which every number, like 1.234, can be read either way."""
        marked = {mark: numbers & _matches(text, f"[{mark}]") for mark in _OTHER_MARK}
        marks = {mark for mark, rows in marked.items() if rows.any()}
        if marks == {"."} and self.separator == "," and self.evidence != {","}:
            return "."
        for decimal in self.evidence if len(self.evidence) == 1 else ():
            if marks == {decimal} or decimal == _USUAL_DECIMAL.get(self.separator):
                return decimal
        advice = "has a mark that may be for decimals or for thousands. Give decimal='.' or decimal=','"
        self._refuse(name, text, marked["."] | marked[","], advice)
        return "."

    def _refuse(self, name: str, text: pa.ChunkedArray, faulty: np.ndarray, advice: str) -> None:
        """Raise for the first faulty cell, if there is one."""
        if faulty.any():
            row = int(faulty.argmax())
            raise DataError(f"Line {self.lines[row]}: {text[row].as_py()!r} in column {name!r} {advice}.")


def _matches(text: pa.ChunkedArray, pattern: str, if_missing: bool = False) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(if_missing).to_numpy()

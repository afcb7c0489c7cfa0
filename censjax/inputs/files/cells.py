"""Turns a column of text cells into numbers, without guessing what a point or a comma means."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute as pc

from censjax.errors import DataError
from censjax.inputs.files.plain import as_numbers, as_words, matches

# R's, Stata's, SAS's and spreadsheets' ways to write a missing value.
MISSING = frozenset(
    ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#NULL!", ".", *(f".{c}" for c in ascii_letters)]
)

UNCALCULATED = "=…"
"""Stands for a sheet's formula that has no stored value."""

_OTHER_MARK = {".": ",", ",": "."}
_GROUPING = " '’\u00a0\u202f"
_DECORATED = r"^(?:[-+(]?[$€£¥(] ?-?[0-9][0-9.,]*\)?|[-+]?[0-9][0-9.,]*[ \x{a0}]?[-%$€£¥])$"
# These may be a day, a month, a time or a section's number, and so prove nothing about decimals.
_DATE_OR_CODE = re.compile(r"(?:[1-9][0-9]?|0[0-9]+)\.(?:[0-9]{1,2}|(?:19|20)[0-9]{2})|(?:19|20)[0-9]{2}\.[0-9]{1,2}")


def _number_pattern(decimal: str) -> str:
    """A number, or a laboratory's result such as <0.05 or 1 U. Python and Arrow both read this syntax."""
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[decimal]}{_GROUPING}][0-9]{{3}})+)"
    number = f"[-+−]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"^(?:(?:(?:ND|nd|<? ?LO[DQ]) ?\(?)?(?:[<>≤≥]=? *)?){number}(?:\)| ?(?:UJ?|J))?$"


_NUMBER = {decimal: _number_pattern(decimal) for decimal in _OTHER_MARK}
_COMPILED = {decimal: re.compile(pattern) for decimal, pattern in _NUMBER.items()}


def decimals_that_fit(cell: Any) -> set[str]:
    """The decimal marks under which a cell is a number: both for 12 and for 1,234, and none for a word."""
    if not isinstance(cell, str):
        return set(_NUMBER)
    return {decimal for decimal, pattern in _COMPILED.items() if pattern.match(cell)}


def decimals_in_use(cells: Iterable[Any]) -> frozenset[str]:
    """The marks that some cell can only be using for decimals."""
    fits = (decimals_that_fit(cell) for cell in cells if not _DATE_OR_CODE.fullmatch(str(cell)))
    return frozenset(mark for marks in fits if len(marks) == 1 for mark in marks)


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
        blanks = pa.array(["", *(MISSING if self.na_values is None else self.na_values)])
        if (plain := self._plain(cells, blanks)) is not None:
            return plain

        # The rest is done once for each distinct cell.
        encoded = pc.dictionary_encode(cells).combine_chunks()
        rows, written = encoded.indices, pc.utf8_trim(pc.utf8_trim_whitespace(encoded.dictionary), "\0")
        text = pc.if_else(pc.is_in(written, blanks), None, written)
        if self.na_values is None and 0 < text.null_count < len(text) and matches(text, "^[A-Z]{2}$", True).all():
            advice = "could be a code like the others. Give na_values=['NA'] if it is missing, or na_values=[] if not"
            self._refuse(name, written, rows, matches(written, "^NA$"), advice)
        advice = "is a formula with no stored value. Open the workbook in a spreadsheet and save it again"
        self._refuse(name, written, rows, np.asarray(pc.equal(written, UNCALCULATED)), advice)
        text = self._plain_numbers(name, text, rows)
        if len(text) - text.null_count < 20 and matches(text, "(?i)^(?:true|false)$", True).all():
            text = text.cast(pa.bool_()).cast(pa.int8()).cast(pa.string())
        if (numbers := as_numbers(pa.chunked_array([text.fill_null("")]), blanks)) is not None:
            return pd.Series(numbers.to_numpy()[rows.to_numpy()])
        if not pc.all(pc.string_is_ascii(text)).as_py():
            text = pa.array(text.to_pandas().str.normalize("NFC"), pa.string(), from_pandas=True)
        return (cells if text.equals(encoded.dictionary) else text.take(rows)).to_pandas()

    def _plain(self, cells: pa.ChunkedArray, blanks: pa.Array) -> pd.Series | None:
        """The column, if its first cells show what it is and the rest agree."""
        first = cells[:1000]
        fits = {decimal: matches(first, pattern) for decimal, pattern in _NUMBER.items()}
        if not (fits["."] | fits[","]).any() and len(first.unique()) > 700:
            return None if matches(first, _DECORATED).any() else as_words(cells, blanks)
        own = [decimal for decimal, other in _OTHER_MARK.items() if (fits[decimal] & ~fits[other]).any()]
        if self.decimal or len(own) == 1:
            return as_numbers(cells, blanks, self.decimal or own[0])
        usual = self.separator == "," and self.evidence != {","}
        return as_numbers(cells, blanks) if usual or not pc.any(pc.match_substring(cells, ".")).as_py() else None

    def _plain_numbers(self, name: str, text: pa.Array, rows: pa.Array) -> pa.Array:
        if not matches(text, "[0-9]").any():
            return text
        counts = np.bincount(rows.to_numpy(), minlength=len(text))
        fits = {decimal: matches(text, pattern) for decimal, pattern in _NUMBER.items()}
        numbers, present = fits["."] | fits[","], counts[text.is_valid().to_numpy(zero_copy_only=False)].sum()
        if counts[numbers].sum() < present:
            # Left as text, these would enter a model as categories.
            decorated = matches(text, _DECORATED) & ~numbers
            if 2 * counts[numbers | decorated].sum() > present:
                advice = "is not a plain number. Save the column without units, or leave it out of columns="
                self._refuse(name, text, rows, decorated, advice)
        if not numbers.any():
            return text

        own = [decimal for decimal, other in _OTHER_MARK.items() if (fits[decimal] & ~fits[other]).any()]
        decimal = self.decimal or (max(own, key=lambda mark: counts[fits[mark]].sum()) if own else None)
        decimal = decimal or self._decimal_from_file(name, text, rows, numbers)
        # A column of months, such as 01.2020, stays as it is.
        if 2 * counts[numbers].sum() > present and not matches(text, r"^[01][0-9]\.(?:19|20)[0-9]{2}$", True).all():
            advice = f"does not fit the decimal mark {decimal!r}. Correct the cell, or set decimal="
            self._refuse(name, text, rows, numbers & ~fits[decimal], advice)
        if not (fits[decimal] & matches(text, f"[{_OTHER_MARK[decimal]},+−{_GROUPING}]")).any():
            return text
        plain = pc.replace_substring_regex(text, rf"^\+|[{_OTHER_MARK[decimal]}{_GROUPING}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
        return pc.if_else(fits[decimal], plain, text)

    def _decimal_from_file(self, name: str, text: pa.Array, rows: pa.Array, numbers: np.ndarray) -> str:
        """The mark for a column in which every number, like 1.234, can be read either way."""
        marked = {mark: numbers & matches(text, f"[{mark}]") for mark in _OTHER_MARK}
        marks = {mark for mark, cells in marked.items() if cells.any()}
        if marks == {"."} and self.separator == "," and self.evidence != {","}:
            return "."
        for decimal in self.evidence if len(self.evidence) == 1 else ():
            if marks == {decimal} or (self.separator, decimal) in ((",", "."), (";", ",")):
                return decimal
        advice = "has a mark that may be for decimals or for thousands. Give decimal='.' or decimal=','"
        self._refuse(name, text, rows, marked["."] | marked[","], advice)
        return "."

    def _refuse(self, name: str, text: pa.Array, rows: pa.Array, faulty: np.ndarray, advice: str) -> None:
        """Raise for the first row with a faulty cell, if there is one."""
        if faulty.any():
            row = int(faulty[rows.to_numpy()].argmax())
            raise DataError(f"Line {self.lines[row]}: {text[rows[row].as_py()].as_py()!r} in column {name!r} {advice}.")

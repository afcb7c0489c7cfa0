"""Converts the columns that need no care, about as fast as Arrow parses them.

Arrow's text functions each take as long as parsing does, so the cells' bytes say which of them are needed.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute as pc


def as_numbers(cells: pa.ChunkedArray, blanks: pa.Array, decimal: str = ".") -> pd.Series | None:
    """None if some cell is no number, or if floats would merge ids. A fit still reads such ids as numbers."""
    # Arrow is slow to fail, so a few cells go first. They are copied, as pyarrow 17's if_else damages a slice.
    if len(cells) > 50 and as_numbers(pa.chunked_array([cells[:50].to_pylist()]), blanks, decimal) is None:
        return None
    # Arrow's pool reuses memory, which is quicker than asking the system for it.
    values, done, padded, longest = np.frombuffer(pa.allocate_buffer(8 * len(cells))), 0, False, 0
    numeric_blanks = matches(blanks, "^[-0-9]").any()
    for chunk in filter(len, cells.chunks):
        letters, starts = _bytes(chunk)
        first, lengths = letters.take(starts[:-1], mode="clip"), np.diff(starts)
        part, done, longest = values[done : done + len(chunk)], done + len(chunk), max(longest, int(lengths.max()))
        whole = longest <= 15 and letters.min() >= ord("0") and letters.max() <= ord("9")
        worded = not whole and ((first - ord("0") > 9) & (first != ord("-"))).any()
        if numeric_blanks or worded or not lengths.all():
            chunk = pc.if_else(pc.is_in(chunk, blanks), None, chunk)
        if decimal == "," and not whole:
            # With the two marks swapped, a point between thousands fails the cast.
            valid, offsets, data = chunk.buffers()
            swapped = np.frombuffer(data, np.uint8)
            swapped = swapped ^ ((swapped | 2) == ord(".")) * np.uint8(ord(".") ^ ord(","))
            chunk = pa.Array.from_buffers(
                chunk.type, len(chunk), [valid, offsets, pa.py_buffer(swapped)], -1, chunk.offset
            )
        try:
            part[:] = chunk.cast(pa.int64() if whole else pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        # Such as 007, 01.2020, or more digits than a float holds.
        odd = ((first == ord("0")) & (lengths > 1 if whole else part >= 1)) | (longest > 15 and part >= 1e15)
        if odd.any() and matches(chunk.filter(odd), "^(?:0[0-9][0-9.]*|[0-9]{16,})$").any():
            return None
        if not whole and longest <= 15 and not padded and decimal == ".":
            padded = bool((part[letters.take(starts[1:] - 1, mode="clip") == ord("0")] % 1 > 0).any())
    return None if padded and longest <= 15 and _has_twins(cells, values) else pd.Series(values, copy=False)


def as_words(cells: pa.ChunkedArray, blanks: pa.Array) -> pd.Series | None:
    """None if some cell is not ASCII or has a space at an end."""
    shortest = np.inf
    for chunk in filter(len, cells.chunks):
        letters, starts = _bytes(chunk)
        filled = (lengths := np.diff(starts)) > 0
        ends = letters[np.concatenate([starts[:-1][filled], starts[1:][filled] - 1])]
        if letters.max() > 127 or (ends <= ord(" ")).any():
            return None
        shortest = min(shortest, lengths.min())
    if shortest <= pc.max(pc.binary_length(blanks)).as_py():
        cells = pc.if_else(pc.is_in(cells, blanks), None, cells)
    return cells.to_pandas()


def matches(text: Any, pattern: str, if_missing: bool = False) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(if_missing), dtype=bool)


def _bytes(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells' bytes in a row, never none, and (n + 1,) where each cell starts."""
    _, offsets, data = chunk.buffers()
    starts = np.frombuffer(offsets, np.int32, len(chunk) + 1, 4 * chunk.offset)
    return np.frombuffer(data[int(starts[0]) : int(starts[-1])] or b"0", np.uint8), starts - starts[0]


def _has_twins(cells: pa.ChunkedArray, values: np.ndarray) -> bool:
    """Whether the cells may be codes, of which two are the same number, as 1.1 and 1.10 are."""
    fractions = values > np.floor(values)
    decimals = pc.subtract(pc.binary_length(cells), pc.find_substring(cells, ".")).to_numpy()
    if (values < 0).any() or np.ptp(decimals[fractions]) == 0:
        return False
    return bool(pd.DataFrame({0: values[fractions], 1: decimals[fractions]}).drop_duplicates()[0].duplicated().any())

"""Keeps users' text as text in LaTeX and in spreadsheets."""

from typing import Any

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}


def for_latex(text: str, leave: str = "") -> str:
    """Escape LaTeX's special characters, other than those to `leave`."""
    # At the start of a row, these would be read as arguments of the \\ before them.
    guard = "{}" if text.startswith(("[", "*")) else ""
    return guard + "".join(character if character in leave else _LATEX.get(character, character) for character in text)


def for_statsmodels_latex(text: str) -> str:
    """Escape only what statsmodels will not."""
    return for_latex(text, leave="#$%&_>|")


def for_spreadsheet(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers are left alone."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

"""Keeps users' text as text in LaTeX and in spreadsheets."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_SYMBOLS = {
    **{"≥": r"\geq", "≤": r"\leq", "≠": r"\neq", "≈": r"\approx", "±": r"\pm", "×": r"\times", "÷": r"\div", "−": "-"},
    **{"∞": r"\infty", "√": r"\surd", "·": r"\cdot", "→": r"\rightarrow", "←": r"\leftarrow", "∑": r"\Sigma"},
    **{"∆": r"\Delta", "∈": r"\in", "∂": r"\partial", "′": r"\prime", "λ": r"\lambda", "Λ": r"\Lambda", "ο": "o"},
    **{"ς": r"\varsigma", "ε": r"\varepsilon", "ϵ": r"\epsilon", "ϕ": r"\phi", "φ": r"\varphi"},
    **{letter: "\\" + unicodedata.name(letter).split()[-1].lower() for letter in "αβγδζηθικμνξπρστυχψω"},
    **{letter: "\\" + unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΥΦΨΩ"},
}
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{symbol: rf"\ensuremath{{{command}}}" for symbol, command in _SYMBOLS.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)),
    # LaTeX reads these from UTF-8 with no package.
    **{character: character for character in "ßæÆøØœŒłŁı€£¥°§©®‰–—‘’“”…¡¿"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)


def for_latex(text: str, leave: str = "") -> str:
    """Escape LaTeX's special characters, other than those to `leave`, and spell out those that it cannot read."""
    # At the start of a row, these would be read as arguments of the \\ before them.
    guard = "{}" if text.lstrip().startswith(("[", "*")) else ""
    return guard + "".join(c if c in leave else _in_latex(c) for c in unicodedata.normalize("NFC", text))


def _in_latex(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    if character.isspace() or not character.isprintable():
        return " "
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and all(mark in _ACCENTS for mark in marks):
        if ord(character) < 256:
            return character
        for mark in marks:
            base = f"\\{_ACCENTS[mark]}{{{base}}}"
        return base
    if (plain := unicodedata.normalize("NFKC", character)) != character:
        form = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}.get(
            unicodedata.decomposition(character).split()[0], ""
        )
        return f"{form}{{{''.join(map(_in_latex, plain.replace('⁄', '/')))}}}"
    # Only XeLaTeX and LuaLaTeX can set any character, so pdfLaTeX gets its number.
    return rf"{{\ifdefined\Umathchar\symbol{{{ord(character)}}}\else(U+{ord(character):04X})\fi}}"


def for_statsmodels_latex(text: str) -> str:
    """Escape only what statsmodels will not."""
    return for_latex(text, leave="#$%&_>|")


def csv_line(cells: Iterable[Any]) -> str:
    """A row in which no text can start a new cell or row, or be run as a formula. Numbers are left alone."""
    return ",".join(_csv_text(cell) if isinstance(cell, str) else str(cell) for cell in cells) + "\n"


def _csv_text(text: str) -> str:
    # A spreadsheet that splits at semicolons or tabs does not see quotes that follow a comma.
    text = re.sub(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@])', r"\1'", text)
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text

"""A table whose cells are text already, in each output format."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import import_module
from itertools import zip_longest
from os import PathLike, fspath
from types import ModuleType

import pandas as pd

from censjax.errors import OptionError
from censjax.report import text
from censjax.report.escape import for_latex

_FOLD = 24


@dataclass(frozen=True, repr=False, eq=False)
class TextTable:
    """A table for a paper. It prints as text, and shows as HTML in a notebook. Names are escaped for each format."""

    _numbers: pd.DataFrame
    _facts: pd.DataFrame
    _notes: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """The cells, as text."""
        return pd.concat([self._numbers, self._facts]) if len(self._facts) else self._numbers.copy()

    def to_html(self) -> str:
        """A `table`, and then any notes."""
        return self.to_frame().to_html() + "".join(f"\n<p>{escape(note)}</p>" for note in self._notes)

    def to_latex(self) -> str:
        """A `tabular` that needs the booktabs package."""
        blocks = (
            [["", *map(for_latex, self._numbers.columns)]],
            [[for_latex(label), *map(_typeset, cells)] for label, *cells in self._numbers.itertuples()],
            [list(map(for_latex, row)) for row in self._facts.itertuples()],
        )
        return latex_tabular([block for block in blocks if block], notes=[for_latex(note) for note in self._notes])

    def to_docx(self, path: str | PathLike) -> None:
        """Write a Word document. It needs the package maketables."""
        made = maketables("A Word table").MTable(self.to_frame(), notes=" ".join(self._notes))
        made.make(type="docx").save(fspath(path))

    def __repr__(self) -> str:
        shown = text.table(self.to_frame())
        if len(self._facts) and len(shown.splitlines()) > 1 + len(self._numbers) + len(self._facts):
            shown = text.table(pd.concat([self._numbers, _folded(self._facts)]))
        return text.on_a_page("\n".join([shown, *self._notes]))

    def _repr_html_(self) -> str:
        return self.to_html()


def maketables(purpose: str) -> ModuleType:
    try:
        return import_module("maketables")
    except ImportError:
        raise OptionError(f"{purpose} needs the package maketables: pip install maketables.") from None


def latex_tabular(blocks: Sequence[Sequence[Iterable[str]]], labels: int = 1, notes: Iterable[str] = ()) -> str:
    """Blocks of rows, with a rule between them. The cells are LaTeX, and the first `labels` are set flush left."""
    columns = "l" * labels + "c" * (len(list(blocks[0][0])) - labels)
    body = "\\midrule\n".join("".join(" & ".join(row) + " \\\\\n" for row in block) for block in blocks)
    below = "".join(
        f"\\multicolumn{{{len(columns)}}}{{p{{0.7\\linewidth}}}}{{\\footnotesize {n}}} \\\\\n" for n in notes
    )
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{body}\\bottomrule\n{below}\\end{{tabular}}\n"


def _folded(facts: pd.DataFrame) -> pd.DataFrame:
    """Long facts over several lines, so that more columns fit a page."""
    lines = [
        (label * (place == 0), *cells)
        for label, *row in facts.itertuples()
        for place, cells in enumerate(zip_longest(*(textwrap.wrap(cell, _FOLD) for cell in row), fillvalue=""))
    ]
    return pd.DataFrame([line[1:] for line in lines], [line[0] for line in lines], facts.columns)


def _typeset(cell: str) -> str:
    """Give numbers a true minus sign in place of a hyphen, and raise their stars."""
    return re.sub(r"\*+", r"$^{\g<0>}$", for_latex(cell).replace("-", "$-$").replace("inf", r"$\infty$"))

"""A table of several fits, with one column each, as text, LaTeX or HTML."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from censjax.errors import check_choice
from censjax.report.escape import for_latex
from censjax.report.fits import Fits, named_fits
from censjax.report.text import over_errors


@dataclass(frozen=True, repr=False, eq=False)
class FitTable:
    """Estimates with their standard errors beneath them, and then each fit's sample and kind of error."""

    _coefficients: pd.DataFrame
    _facts: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """The cells, as text."""
        return pd.concat([self._coefficients, self._facts])

    def to_html(self) -> str:
        return self.to_frame().to_html()

    def to_latex(self) -> str:
        """A `tabular` that needs the booktabs package."""
        blocks = (
            [["", *map(for_latex, self._facts.columns)]],
            [[for_latex(term), *map(_typeset, cells)] for term, *cells in self._coefficients.itertuples()],
            [list(map(for_latex, row)) for row in self._facts.itertuples()],
        )
        return latex_tabular(blocks)

    def __repr__(self) -> str:
        return self.to_frame().to_string()

    def _repr_html_(self) -> str:
        return self.to_html()


def table(fits: Fits, terms: Sequence[str] | str | None = None) -> FitTable:
    """Lay out a fit, a list or dict of fits, or a comparison, for all coefficients or for `terms`."""
    named = named_fits(fits)
    known = tuple(dict.fromkeys(term for fit in named.values() for term in fit.params.index))
    terms = known if terms is None else [terms] if isinstance(terms, str) else terms
    for term in terms:
        check_choice("terms", term, known)
    facts = {name: {"Outcome": fit.outcome} | fit.table_facts() for name, fit in named.items()}
    estimates, errors = (
        pd.DataFrame({name: getattr(fit, part) for name, fit in named.items()}, index=list(terms))
        for part in ("params", "bse")
    )
    return FitTable(over_errors(estimates, errors), pd.DataFrame(facts).fillna(""))


def latex_tabular(blocks: Sequence[Sequence[Iterable[str]]], labels: int = 1) -> str:
    """Blocks of rows, with a rule between them. The cells are LaTeX, and the first `labels` are set flush left."""
    columns = "l" * labels + "c" * (len(list(blocks[0][0])) - labels)
    body = "\\midrule\n".join("".join(" & ".join(row) + " \\\\\n" for row in block) for block in blocks)
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}\n"


def _typeset(number: str) -> str:
    """Give a number a true minus sign, in place of a hyphen."""
    return number.replace("-", "$-$")

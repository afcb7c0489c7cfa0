"""Hands fits to maketables and to statsmodels' `summary_col`, with their names safe for the output."""

import html
from collections.abc import Callable
from typing import Any

import pandas as pd

from censjax.errors import check_choice
from censjax.report.escape import for_latex, for_statsmodels_latex
from censjax.report.fits import Fit, Fits, named_fits
from censjax.report.foreign import ForeignFit
from censjax.report.protocols import Tabulated


class _Column(Tabulated):
    """It has no `params`, which would make maketables take it for a statsmodels fit and ignore its protocol."""

    def __init__(self, fit: Fit, escape: Callable[[str], str], ratios: bool = False) -> None:
        self._fit, self._escape, self._ratios = fit, escape, ratios
        self.outcome, self.llf, self.converged = escape(fit.outcome), fit.llf, fit.converged

    @property
    def nobs(self) -> int:
        return self._fit.nobs

    def tidy(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        return self._fit.tidy(alpha, exponentiate or self._ratios).rename(index=self._escape)

    def table_facts(self) -> dict[str, str]:
        facts = self._fit.table_facts()
        # Only another package's facts hold the user's words.
        return {label: self._escape(v) for label, v in facts.items()} if isinstance(self._fit, ForeignFit) else facts


class _StatsmodelsColumn(_Column):
    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fit"), name)


def for_maketables(fits: Fits, latex: bool = False, exponentiate: bool = False) -> list[Any]:
    """The models for `maketables.ETable`, which then shows the censored and missing shares and the kind of error.

    Args:
        fits: as for `table`, so they may include other packages' fits.
        latex: escape the names for LaTeX, which is the one output that maketables does not escape.
        exponentiate: give ratios, as for `coef_fmt="b:.2f (ci95l:.2f, ci95u:.2f)"`.
    """
    as_given = not latex and not exponentiate
    return [
        fit.fit if as_given and isinstance(fit, ForeignFit) else _Column(fit, for_latex if latex else str, exponentiate)
        for fit in named_fits(fits, ForeignFit.of).values()
    ]


def for_summary_col(fits: Fits, output: str = "text") -> list[Tabulated]:
    """The results for `summary_col`, which escapes no HTML and only some LaTeX.

    Args:
        output: the one that will be asked of the table: "text", "latex" or "html".
    """
    escapes: dict[str, Callable[[str], str]] = {"text": str, "latex": for_statsmodels_latex, "html": html.escape}
    check_choice("output", output, tuple(escapes))
    return [_StatsmodelsColumn(fit, escapes[output]) for fit in named_fits(fits).values()]

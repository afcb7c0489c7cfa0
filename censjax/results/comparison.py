"""Several fits of one model, side by side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from censjax.errors import check_choice
from censjax.report import text
from censjax.report.notebook import comparison_html
from censjax.results.result import Result, Test

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FITS_PER_PANEL = 5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """Fits by name, as in `comparison["naive"]`. Every pandas object that it hands out is a fresh copy.

    Attributes:
        term: the coefficient of most interest.
        baseline: the fit against which the others are measured.
    """

    title: str
    term: str
    baseline: str
    tests: tuple[Test, ...] = ()
    notes: tuple[str, ...] = ()
    _fits: Mapping[str, Result]
    _facts: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Result:
        return self._fits[name]

    @property
    def fits(self) -> dict[str, Result]:
        return dict(self._fits)

    @property
    def params(self) -> pd.DataFrame:
        """The baseline's coefficients, with one column a fit."""
        return self._side_by_side("params")

    @property
    def bse(self) -> pd.DataFrame:
        return self._side_by_side("bse")

    def table(self, term: str | None = None) -> pd.DataFrame:
        """One row a fit, for one coefficient. `efficiency` is the baseline's variance over the fit's."""
        term = term or self.term
        check_choice("term", term, tuple(self.params.index))
        estimate, error = self.params.loc[term], self.bse.loc[term]
        columns = {"estimate": estimate, "std_error": error, "nobs": {n: fit.nobs for n, fit in self._fits.items()}}
        return pd.DataFrame(columns | {"efficiency": (error[self.baseline] / error) ** 2}, index=list(self._fits))

    def summary(self) -> text.Summary:
        percent = "{:z.0%}".format
        table = self.table()
        table = table.assign(**{name: table[name].map(percent, na_action="ignore") for name in table.columns[3:]})
        labels = {"std_error": "std. err.", "nobs": "rows", "expansion_bias": "expansion bias"}
        headline = text.table(table.rename(columns=labels), f"Coefficient of {self.term}, against {self.baseline}")
        sections = [text.facts(self._facts), headline, text.describe(self.tests), *self._panels(), *self._sections()]
        return text.assemble(self.title, [*sections, text.notes(self.notes)])

    def plot(self, term: str | None = None, **options: Any) -> "Axes":
        """Each fit's estimate and interval. The options are those of `censjax.plot.estimators`."""
        from censjax.report import plot

        return plot.estimators(self, term, **options)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return comparison_html(self)

    def _sections(self) -> list[str]:
        """Text for the summary, to follow the coefficients."""
        return []

    def _side_by_side(self, attribute: str) -> pd.DataFrame:
        columns = {name: getattr(fit, attribute) for name, fit in self._fits.items()}
        return pd.DataFrame(columns, index=self[self.baseline].params.index)

    def _panels(self) -> list[str]:
        """All coefficients with their errors beneath them, cut to the width of a page."""
        cells = text.over_errors(self.params, self.bse)
        firsts = range(0, len(self._fits), _FITS_PER_PANEL)
        return [text.table(cells.iloc[:, first : first + _FITS_PER_PANEL]) for first in firsts]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CensoredComparison(Comparison):
    """The treatments of a censored regressor, against complete cases."""

    _shares: pd.DataFrame
    _censored: str = ""

    @property
    def shares(self) -> pd.DataFrame:
        """The rows of each kind, with their share of the sample and, if there are weights, of the population."""
        return self._shares.copy()

    def table(self, term: str | None = None) -> pd.DataFrame:
        """As `Comparison.table`, with the `expansion_bias`: an estimate over the complete-case one, minus 1."""
        table = super().table(term)
        return table.assign(expansion_bias=table["estimate"] / table["estimate"][self.baseline] - 1)

    def _sections(self) -> list[str]:
        shares = self._shares.assign(
            **{name: self._shares[name].map("{:.1%}".format) for name in self._shares.columns[1:]}
        )
        return [text.table(shares, f"Censoring of {self._censored or self.term}")]

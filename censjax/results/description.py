"""The result of `describe`."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from censjax.report.cells import TextTable

EVERYONE, DETECTED, ABOVE = "all", "Detected", "Above a limit"


@dataclass(frozen=True, repr=False, eq=False)
class Description(TextTable):
    """Detection frequencies and percentiles. A percentile that a limit hides prints as "<0.05"."""

    _figures: pd.DataFrame = field(kw_only=True)

    @classmethod
    def of(cls, figures: pd.DataFrame, alpha: float | None, digits: int, notes: tuple[str, ...]) -> "Description":
        cells: dict[str, dict[str, str]] = {}
        for (variable, group, statistic), row in figures.iterrows():
            line = cells.setdefault(variable if group == EVERYONE else f"{variable}, {group}", {})
            estimate, low, high = (
                f"{row[name]:.1%}" if statistic in (DETECTED, ABOVE) else _percentile(row[name], row, digits)
                for name in ("estimate", "conf_low", "conf_high")
            )
            shown = alpha is not None and not np.isnan(row["conf_low"])
            line |= {"Rows": f"{row['rows']:,.0f}", statistic: estimate + f" ({low}, {high})" * shown}
        frame = pd.DataFrame.from_dict(cells, orient="index").fillna("")
        frame = frame[sorted(frame, key=lambda name: name not in ("Rows", DETECTED, ABOVE))]
        level = () if alpha is None else (f"{100 * (1 - alpha):g}% intervals are in brackets.",)
        return cls(frame, pd.DataFrame(), (*level, *notes), _figures=figures)

    def tidy(self) -> pd.DataFrame:
        """The numbers, by variable, group and statistic, with their intervals.

        A percentile or an end that a limit hides is infinite, and lies beyond `lower_limit` or `upper_limit`.
        """
        return self._figures.copy()


def _percentile(value: float, row: pd.Series, digits: int) -> str:
    sign, limit = ("<", row["lower_limit"]) if value < 0 else (">", row["upper_limit"])
    if np.isinf(value) and not np.isnan(limit):
        return sign + np.format_float_positional(limit, 6, fractional=False, trim="-")
    decimals = (
        digits - 1 - int(np.floor(np.log10(abs(float(f"{value:.{digits}g}"))))) if value and np.isfinite(value) else 0
    )
    return f"{value:,.{max(decimals, 0)}f}"

"""Renders a fit, a comparison or a frame of numbers in each of the command line's formats."""

import json
import math
from dataclasses import asdict
from typing import Any

import pandas as pd

from censjax.report import text
from censjax.report.cells import latex_tabular
from censjax.report.escape import csv_line, for_latex
from censjax.report.fits import Fit, Fits, is_comparison, named_fits
from censjax.report.tables import table
from censjax.version import __version__

# A frame with more columns is turned on its side, to fit a page.
_WIDEST = 8


def render(outcome: Fits | pd.DataFrame, style: str) -> str:
    """`style` is "text", "json", "csv" or "latex"."""
    if isinstance(outcome, pd.DataFrame):
        return _frame(outcome, style)
    if style == "text":
        return f"{outcome.summary()}\n"
    if style == "latex":
        return table(outcome).to_latex()
    if style == "json":
        return _json({"censjax": __version__} | (_all(outcome) if is_comparison(outcome) else _fit(outcome)))
    rows = {
        name: fit.tidy().assign(nobs=fit.nobs, converged=fit.converged) for name, fit in named_fits(outcome).items()
    }
    stacked = pd.concat(rows, names=["estimator"])
    return _frame(stacked if is_comparison(outcome) else stacked.droplevel(0), "csv")


def _frame(frame: pd.DataFrame, style: str) -> str:
    if style == "json":
        return _json(frame.reset_index().to_dict("records"))
    if style == "csv":
        flat = frame.reset_index()
        return "".join(map(csv_line, [flat.columns, *flat.to_numpy(dtype=object, na_value="")]))
    cells = frame.map(lambda cell: text.number(cell) if isinstance(cell, float) else str(cell)).mask(frame.isna(), "")
    if len(cells.columns) > _WIDEST and cells.index.nlevels == 1:
        cells = cells.T
    if style == "text":
        return cells.to_string() + "\n"
    header = [*(name or "" for name in cells.index.names), *cells.columns]
    rows = [[for_latex(str(cell)) for cell in row] for row in (header, *cells.reset_index().to_numpy())]
    return latex_tabular([rows[:1], rows[1:]], labels=cells.index.nlevels)


def _fit(fit: Fit) -> dict[str, Any]:
    equations = getattr(fit, "equations", {})
    return {
        "title": fit.title,
        "outcome": fit.outcome,
        "coefficients": fit.tidy().reset_index().to_dict("records"),
        "covariance": fit.cov_params().to_numpy().tolist(),
        "equations": {name: part.reset_index().to_dict("records") for name, part in equations.items()},
        "nobs": fit.nobs,
        "llf": fit.llf,
        "converged": fit.converged,
        "df_inference": fit.df_inference,
        "facts": fit.facts(),
        "rows": {"used": dict(fit.rows.used), "dropped": dict(fit.rows.dropped)},
        "notes": fit.notes,
    }


def _all(comparison: Fits) -> dict[str, Any]:
    return {
        "title": comparison.title,
        "term": comparison.term,
        "baseline": comparison.baseline,
        "fits": {name: _fit(fit) for name, fit in comparison.fits.items()},
        "tests": [asdict(test) for test in comparison.tests],
        "notes": comparison.notes,
    }


def _json(content: Any) -> str:
    return json.dumps(_finite(content), indent=2, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: the first becomes null, and the second text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value

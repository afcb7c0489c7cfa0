"""Plots that set several estimates of one coefficient side by side."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation
from scipy import stats

from censjax.core.inference.distributions import critical_value
from censjax.errors import DataError, OptionError, check_choice
from censjax.report.fits import Fit, Fits, is_comparison, named_fits
from censjax.report.plot import canvas

_MOVED = {"lower": "lower limit", "upper": "upper limit", "independent": "chance of independent censoring"}
_LAWS = {
    "default": ("estimate", "std_error"),
    "normal law": ("normal", "normal_std_error"),
    "complete cases": ("complete_case", "complete_case_std_error"),
}


def estimators(fits: Fits, term: str | None = None, *, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
    """Each fit's estimate and Wald interval for one coefficient. A comparison's baseline is marked by a line."""
    term = term or (fits.term if is_comparison(fits) else None)
    found = _intervals(named_fits(fits), term, alpha)
    ax = canvas.axes(ax, f"coefficient of {term}, with {_percent(alpha)} interval", "")
    if is_comparison(fits):
        ax.axvline(found["estimate"][fits.baseline], color=canvas.GREY, linestyle=":", linewidth=1)
    places = np.arange(len(found))
    ax.hlines(places, found["conf_low"], found["conf_high"], color=canvas.BLUE)
    ax.plot(found["estimate"], places, "o", color=canvas.BLUE)
    ax.set_yticks(places, [canvas.plain(name) for name in found.index])
    ax.set_ylim(len(found) - 0.5, -0.5)
    return ax


def sensitivity(
    results: pd.DataFrame | Mapping[float, Fit],
    term: str | None = None,
    *,
    setting: str = "bandwidth",
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """How an estimate moves with a limit, a bandwidth or any other number.

    Args:
        results: the frame from `censjax.sensitivity`, whose intervals use normal quantiles, or a dict of fits by value.
        term, setting: for a dict, the coefficient to show and the name of what was varied.
    """
    if isinstance(results, pd.DataFrame) and results.index.name in _MOVED:
        setting, term, curves = _MOVED[results.index.name], "the regressor", {}
        for label, (estimate, error) in _LAWS.items():
            centre, margin = results[estimate], critical_value(alpha, None) * results[error]
            curves[label] = pd.DataFrame(
                {"estimate": centre, "conf_low": centre - margin, "conf_high": centre + margin}
            )
    elif isinstance(results, Mapping) and results and all(isinstance(value, Real) for value in results):
        curves = {"estimate": _intervals(results, term, alpha)}
    else:
        raise OptionError("Expected the frame from censjax.sensitivity, or a dict of fits whose keys are numbers.")

    ax = canvas.axes(ax, setting, f"coefficient of {term}, with {_percent(alpha)} interval")
    for place, ((label, curve), colour) in enumerate(zip(curves.items(), canvas.colours(), strict=False)):
        curve = curve.sort_index()
        # Estimates often coincide, so each is drawn a few points to the side.
        shift = ScaledTranslation((place - (len(curves) - 1) / 2) * 5 / 72, 0, ax.figure.dpi_scale_trans)
        style: dict[str, Any] = {"color": colour, "transform": ax.transData + shift}
        ax.plot(curve.index, curve["estimate"], "o-", markersize=4, label=label, **style)
        ax.vlines(curve.index, curve["conf_low"], curve["conf_high"], linewidth=1, **style)
        ax.update_datalim([(value, end) for value, ends in curve[["conf_low", "conf_high"]].iterrows() for end in ends])
    ax.autoscale_view()
    return canvas.legend(ax)


def densities(
    estimates: pd.DataFrame | Mapping[str, Any], truth: float | None = None, *, ax: Axes | None = None
) -> Axes:
    """The smoothed density of each estimator over Monte Carlo replications.

    Args:
        estimates: one column an estimator. Values that are not finite are left out, and counted in the legend.
        truth: the true value, which is marked.
    """
    if not isinstance(estimates, pd.DataFrame | Mapping) or not len(estimates.keys()):
        raise OptionError("Expected a frame or a dict with one column of estimates for each estimator.")
    samples = {}
    for name, column in estimates.items():
        values = np.asarray(column)
        finite = values[np.isfinite(values)] if values.ndim == 1 and values.dtype.kind in "iuf" else values[:0]
        if not finite.size or stats.iqr(finite) == 0:
            raise DataError(f"{name!r} must be a column of numbers that vary, to have a density.")
        failed = f" ({len(values) - len(finite):,} failed)" if len(finite) < len(values) else ""
        samples[f"{name}{failed}"] = finite

    # Weak instruments give tails so heavy that a range or a bandwidth set by all the draws would show nothing.
    fences = [np.quantile(s, [0.25, 0.75]) + np.array([-2.5, 2.5]) * stats.iqr(s) for s in samples.values()]
    grid = np.unique([np.linspace(low, high, 200) for low, high in (*fences, (np.min(fences), np.max(fences)))])
    ax = canvas.axes(ax, "estimate", "density")
    for (label, values), colour in zip(samples.items(), canvas.colours(), strict=False):
        width = 0.9 * min(values.std(), stats.iqr(values, scale="normal")) * len(values) ** -0.2
        density = stats.gaussian_kde(values, width / values.std(ddof=1))(grid)
        ax.plot(grid, density, color=colour, linewidth=2, label=canvas.plain(label))
    if truth is not None:
        ax.axvline(truth, color=canvas.GREY, linestyle=":", label="true value")
    ax.set_ylim(bottom=0)
    return canvas.legend(ax)


def _intervals(fits: Mapping[Any, Fit], term: str | None, alpha: float) -> pd.DataFrame:
    for fit in fits.values():
        canvas.require_estimates(fit)
        check_choice("term", term, tuple(fit.params.index))
    return pd.DataFrame([fit.tidy(alpha).loc[term] for fit in fits.values()], index=list(fits))


def _percent(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"

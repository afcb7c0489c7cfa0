"""Plots of a fit's objective: its surface, its confidence regions and its profile."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from censjax.core.inference.distributions import critical_value
from censjax.errors import OptionError
from censjax.report.fits import Fit, Fits, named_fits
from censjax.report.plot import canvas


def profile(
    fits: Fits,
    term: str,
    *,
    alpha: float = 0.05,
    values: Sequence[float] | None = None,
    calibrate: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The statistic of `lr_test` for each value of a coefficient, against the Wald parabola, for one fit or several.

    The confidence set is where a curve lies below the dotted line. A curve has a gap where the
    statistic is infinite or the restricted fit did not converge.

    Args:
        values: where to evaluate it. By default, over the Wald intervals and as far again.
    """
    labelled = _labelled(fits)
    criticals = {name: critical_value(alpha, fit.df_inference if calibrate else None) for name, fit in labelled.items()}
    grids = {name: _around(fit, term, 2 * criticals[name], 25) for name, fit in labelled.items()}
    everywhere = np.linspace(np.min(list(grids.values())), np.max(list(grids.values())), 25)
    ax = canvas.axes(ax, f"coefficient of {term}", "test statistic")
    for (name, fit), colour in zip(labelled.items(), canvas.colours(), strict=False):
        grid = np.unique(np.r_[grids[name], everywhere] if values is None else values)
        statistics = [fit._ratio_at([term], [value], calibrate) for value in grid]
        ax.plot(grid, statistics, color=colour, linewidth=2, label=f"{name}likelihood ratio")
        fine = np.linspace(grid[0], grid[-1], 400)
        ax.plot(fine, ((fine - fit.params[term]) / fit.bse[term]) ** 2, "--", color=colour, label=f"{name}Wald")
    for place, critical in enumerate(sorted(set(criticals.values()))):
        label = "" if place else f"{100 * (1 - alpha):g}% critical value"
        ax.axhline(critical**2, color=canvas.GREY, linestyle=":", label=label)
    ax.set_ylim(0, 3 * max(criticals.values()) ** 2)
    return canvas.legend(ax)


def regions(
    fits: Fits,
    first: str,
    second: str,
    *,
    levels: Sequence[float] = (0.5, 0.95, 0.999),
    truth: tuple[float, float] | None = None,
    calibrate: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The boundaries from `conf_region` at several levels, for one fit or several. One that is unbounded stays open."""
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise OptionError(f"levels must lie between 0 and 1, as 0.95 does, not {levels!r}.")
    labelled = _labelled(fits)
    ax = canvas.axes(ax, f"coefficient of {first}", f"coefficient of {second}")
    for (name, fit), colour in zip(labelled.items(), canvas.colours(), strict=False):
        for level, width in zip(sorted(levels), np.linspace(2.4, 0.8, len(levels)), strict=True):
            boundary = fit.conf_region(first, second, 1 - level, calibrate).to_numpy()
            label = f"{name}{100 * level:g}%" + (", unbounded" if np.isnan(boundary).any() else "")
            ax.plot(*np.vstack([boundary, boundary[0]]).T, color=colour, linewidth=width, label=label)
        ax.plot(fit.params[first], fit.params[second], "o", color=colour, label=f"{name}estimate")
    if truth is not None:
        ax.plot(*truth, "+", color="black", markersize=12, label="true value")
    return canvas.legend(ax)


def surface(fit: Fit, first: str, second: str, *, span: float = 3.0, points: int = 15, ax: Axes | None = None) -> Axes:
    """Contours of the objective in two coefficients, less its maximum. Any other parameters are maximised out.

    Args:
        span: how many standard errors to show on each side of the estimate.
        points: the size of the grid in each direction, from 3 to 200. Each point is a restricted fit.
    """
    canvas.require_estimates(fit)
    if first == second or points not in range(3, 201) or not 0 < span < np.inf:
        raise OptionError("A surface needs two different coefficients, 3 to 200 points and a positive span.")
    across, up = (_around(fit, term, span, points) for term in (first, second))
    heights = [[-fit._ratio_at([first, second], [a, b], calibrate=False) / 2 for a in across] for b in up]
    ax = canvas.axes(ax, f"coefficient of {first}", f"coefficient of {second}")
    # Levels that are evenly spaced in the root of the loss show both the peak and the slopes.
    levels = np.unique([float(f"{level:.2g}") for level in np.nanmin(heights) * np.linspace(0, 1, 11) ** 2]) + 0.0
    colours = colormaps["viridis"](np.linspace(0, 1, len(levels)))
    filled = ax.contourf(across, up, heights, levels, colors=colours, extend="min")
    ax.figure.colorbar(filled, ax=ax, ticks=levels, format="{x:g}", label="objective, less its maximum")
    ax.plot(fit.params[first], fit.params[second], "o", color="black", label="estimate")
    return canvas.legend(ax)


def _labelled(fits: Fits) -> dict[str, Fit]:
    """The fits, by the words that start their entries in a legend."""
    named = named_fits(fits)
    for fit in named.values():
        canvas.require_estimates(fit)
    return {f"{canvas.plain(name)}: " if len(named) > 1 else "": fit for name, fit in named.items()}


def _around(fit: Fit, term: str, errors: float, points: int) -> np.ndarray:
    place = fit._place(term)
    return fit.params.iloc[place] + errors * fit.bse.iloc[place] * np.linspace(-1, 1, points)

"""Plots of a regression with a censored regressor."""

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from censjax.report.fits import Fit
from censjax.report.plot import canvas

_MOST_POINTS = 2000
_MOST_LAWS = 20_000


def expansion_bias(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Rigobon and Stoker's Figure 1: the line through all rows as recorded, against that through the seen rows.

    The controls' effect, as the complete cases estimate it, is taken out of the outcome. The slopes
    are those of `ols`, and use every row. At most 2,000 rows are drawn.
    """
    canvas.require_estimates(fit, "plot_law", "mle")
    regressor, outcome, x, y, seen, weights, naive, complete = fit._two_lines()
    ax = canvas.axes(ax, f"{regressor}, as recorded", outcome)
    drawn = _some_rows(len(y), _MOST_POINTS)
    for kind, rows, colour in (("seen", seen, canvas.GREY), ("censored", ~seen, canvas.ORANGE)):
        label = f"{kind} ({rows.mean():.0%} of rows)"
        ax.scatter(x[rows & drawn], y[rows & drawn], s=9, color=colour, alpha=0.4, linewidths=0, label=label)
    ends = np.array([x.min(), x.max()])
    for label, slope, used, colour, style in (
        ("complete cases", complete, weights * seen, canvas.BLUE, "-"),
        ("limits taken as values", naive, weights, canvas.RED, "--"),
    ):
        line = np.average(y, weights=used) + slope * (ends - np.average(x, weights=used))
        ax.plot(ends, line, style, color=colour, linewidth=2, label=f"{label}: slope {slope:#.3g}")
    return canvas.legend(ax)


def fitted_law(fit: Fit, *, variable: str | None = None, ax: Axes | None = None) -> Axes:
    """The fitted density of the regressor, or of `variable` over all rows, against a histogram of its seen values.

    Both are on the scale of all rows, so they should agree wherever no limit applies. Rows that are
    censored independently of their value are left out of both.
    """
    canvas.require_estimates(fit, "plot_law", "mle")
    regressor, dist, x, sides, weights, masses, means, sds, censored_share = fit._fitted_density(variable)
    seen, used = sides == 0, _some_rows(len(x), _MOST_LAWS)
    masses, means, sds = (masses * weights[:, None])[used] / weights[used].sum(), means[used], sds[used]
    low, high = np.quantile(means - 2.5 * sds, 0.05), np.quantile(means + 2.5 * sds, 0.95)
    grid = np.linspace(min(low, x.min()), max(high, x.max()), 200)
    density = [(masses * stats.norm.pdf(point, means, sds)).sum() for point in grid]

    ax = canvas.axes(ax, regressor, "density")
    edges = canvas.bin_edges(x[seen])
    heights = np.histogram(x[seen], edges, weights=weights[seen])[0] / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color=canvas.GREY, alpha=0.45, label="seen values")
    ax.plot(grid, density, color=canvas.BLUE, linewidth=2, label=f"fitted {dist} law")
    label = f"censored: {weights[~seen].sum():.1%}, fitted {censored_share:.1%}"
    for side, outermost, end in ((-1, np.max, grid[0]), (1, np.min, grid[-1])):
        if (sides == side).any():
            limit = outermost(x[sides == side])
            ax.axvspan(end, limit, color=canvas.ORANGE, alpha=0.15, linewidth=0, label=label)
            label = ""
    # A common factor would stand where the legend does.
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set(xlim=(grid[0], grid[-1]), ylim=(0, None))
    return canvas.legend(ax)


def _some_rows(count: int, most: int) -> np.ndarray:
    """A mask of a random sample of rows, which is the same each time."""
    return np.random.default_rng(0).permutation(count) < most

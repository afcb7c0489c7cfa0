"""Plots of a regression with a censored regressor."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from censjax.core.arrays import Array
from censjax.core.mixture import components
from censjax.core.normal_model import Scalars
from censjax.errors import OptionError
from censjax.estimators.least_squares import least_squares
from censjax.inputs.censored_data import CensoredData
from censjax.report.plot import canvas
from censjax.results.censored import MLEResult

_MOST_POINTS = 2000
_MOST_LAWS = 20_000


def expansion_bias(fit: MLEResult, *, ax: Axes | None = None) -> Axes:
    """Rigobon and Stoker's Figure 1: the line through all rows as recorded, against that through the seen rows.

    The controls' effect, as the complete cases estimate it, is taken out of the outcome. The slopes
    are those of `ols`, and use every row. At most 2,000 rows are drawn.
    """
    data = _fitted_rows(fit)
    seen, weights, controls = data.side == 0, data.survey.weights, data.equations["gamma"]
    design = {data.regressor: data.x} | controls
    naive, complete = (least_squares(data.y, design, used).estimates for used in (weights, weights * seen))
    effect = complete[1:] @ np.reshape(list(controls.values()), (-1, len(seen)))
    y = data.y - effect + np.average(effect, weights=weights)

    adjusted = ", net of the controls" if controls.keys() - {"Intercept"} else ""
    ax = canvas.axes(ax, f"{data.regressor}, as recorded", data.outcome + adjusted)
    drawn = _some_rows(len(y), _MOST_POINTS)
    for kind, rows, colour in (("seen", seen, canvas.GREY), ("censored", ~seen, canvas.ORANGE)):
        label = f"{kind} ({rows.mean():.0%} of rows)"
        ax.scatter(data.x[rows & drawn], y[rows & drawn], s=9, color=colour, alpha=0.4, linewidths=0, label=label)
    ends = np.array([data.x.min(), data.x.max()])
    for label, slope, used, colour, style in (
        ("complete cases", complete[0], weights * seen, canvas.BLUE, "-"),
        ("limits taken as values", naive[0], weights, canvas.RED, "--"),
    ):
        line = np.average(y, weights=used) + slope * (ends - np.average(data.x, weights=used))
        ax.plot(ends, line, style, color=colour, linewidth=2, label=f"{label}: slope {slope:#.3g}")
    return canvas.legend(ax)


def fitted_law(fit: MLEResult, *, ax: Axes | None = None) -> Axes:
    """The fitted density of the regressor, averaged over the rows, against a histogram of its seen values.

    Both are on the scale of all rows, so they should agree wherever no limit applies. Rows that are
    censored independently of their value are left out of both.
    """
    data, law = _fitted_rows(fit), fit._modelled("A plot of the fitted law")
    scaling = law.sample.scaling
    seen, weights = data.side == 0, data.survey.weights / data.survey.weights.sum()
    chances = fit.censoring_functions()[data.kept]

    used = _some_rows(len(seen), _MOST_LAWS)
    shares, means, sds = law.evaluate(_row_law, jax.tree.map(lambda part: part[..., used], law.sample.unpacked()))
    masses = shares * (weights * (1 - chances["R"].to_numpy()))[used, None] / weights[used].sum()
    means, sds = scaling.x_shift + scaling.x_scale * means, scaling.x_scale * sds
    low, high = np.quantile(means - 2.5 * sds, 0.05), np.quantile(means + 2.5 * sds, 0.95)
    grid = np.linspace(min(low, data.x.min()), max(high, data.x.max()), 200)
    density = [(masses * stats.norm.pdf(point, means, sds)).sum() for point in grid]

    ax = canvas.axes(ax, data.regressor, "density")
    edges = canvas.bin_edges(data.x[seen])
    heights = np.histogram(data.x[seen], edges, weights=weights[seen])[0] / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color=canvas.GREY, alpha=0.45, label="seen values")
    ax.plot(grid, density, color=canvas.BLUE, linewidth=2, label=f"fitted {fit.dist} law")
    label = f"censored: {weights[~seen].sum():.1%}, fitted {weights @ chances['p'].to_numpy():.1%}"
    for side, outermost, end in ((-1, np.max, grid[0]), (1, np.min, grid[-1])):
        if (data.side == side).any():
            limit = outermost(data.x[data.side == side])
            ax.axvspan(end, limit, color=canvas.ORANGE, alpha=0.15, linewidth=0, label=label)
            label = ""
    ax.set(xlim=(grid[0], grid[-1]), ylim=(0, None))
    return canvas.legend(ax)


def _fitted_rows(fit: MLEResult) -> CensoredData:
    canvas.require_estimates(
        fit, "plot_law", "mle with one exogenous censored regressor and an uncensored, continuous outcome"
    )
    data = fit._law.sample.data
    if len(data.y) != fit.nobs:
        raise OptionError("This plot needs all of the fit's rows in memory. Fit a sample of them to draw it.")
    return data


def _row_law(at: Scalars, row: Scalars) -> tuple[Array, Array, Array]:
    log_weights, each = components(at)
    return jnp.exp(log_weights), each["theta"], jnp.exp(each["log_sigma_v"])


def _some_rows(count: int, most: int) -> np.ndarray:
    """A mask of a random sample of rows, which is the same each time."""
    return np.random.default_rng(0).permutation(count) < most

"""Plots of a fit with missing data."""

import numpy as np
from matplotlib.axes import Axes

from censjax.errors import OptionError
from censjax.report.fits import Fit
from censjax.report.plot import canvas


def overlap(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The estimated chance of a complete row, among complete and incomplete rows.

    Incomplete rows near 0, with no complete rows beside them, rest on extrapolation.
    """
    canvas.require_estimates(fit, "plot_overlap", "sel")
    if not fit.missing_data:
        raise OptionError("This fit models no missing values, so it has no response probability to plot.")
    chance, complete = np.clip(fit.response_probability, 0, 1), fit._state.data.observed
    ax = canvas.axes(ax, "estimated chance that a row is complete", "rows")
    edges = np.linspace(0, 1, 41)
    for kind, rows, colour in (("complete", complete, canvas.BLUE), ("incomplete", ~complete, canvas.RED)):
        label = f"{kind} ({rows.sum():,} rows, lowest {chance[rows].min():.3f})"
        ax.stairs(np.histogram(chance[rows], edges)[0], edges, fill=True, color=colour, alpha=0.5, label=label)
    ax.set_xlim(0, 1)
    return canvas.legend(ax)

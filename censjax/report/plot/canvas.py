"""The look that all plots share."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from censjax.errors import ConvergenceError, OptionError

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, RED, GREEN, ORANGE, PINK, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY = "#777777"


def colours() -> Iterator[str]:
    return cycle((BLUE, RED, GREEN, ORANGE, PINK, SKY))


def axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    if ax is None:
        _, ax = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=plain(x_label), ylabel=plain(y_label))
    return ax


def plain(text: Any) -> str:
    """matplotlib reads dollar signs as mathematics, and hides a legend entry that starts with an underscore."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def legend(ax: Axes) -> Axes:
    """Put the legend above the plot, where it cannot cover any data."""
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")
    return ax


def bin_edges(values: np.ndarray) -> np.ndarray:
    return np.histogram_bin_edges(values, int(np.clip(2 * len(values) ** (1 / 3), 10, 60)))


def require_estimates(fit: Any, member: str = "tidy", origin: str = "a fit") -> None:
    """A plot has no room for a warning, so it refuses a fit that did not converge, or lacks `member`."""
    if not hasattr(type(fit), member):
        raise OptionError(f"This plot needs the result of {origin}, not {type(fit).__name__}.")
    if not fit.converged:
        raise ConvergenceError("The fit did not converge, so there are no estimates to plot.")

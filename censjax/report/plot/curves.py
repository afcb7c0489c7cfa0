"""The plot of an outcome against one variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from censjax.report.fits import Fits, named_fits
from censjax.report.plot import canvas


def dose_response(
    fits: Fits,
    variable: str | None = None,
    *,
    values: Sequence[float] | None = None,
    reference: float | None = None,
    at: Mapping[str, Any] | None = None,
    alpha: float = 0.05,
    exponentiate: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The curve of `dose_response` with its pointwise band, for one fit or several. The options are that method's.

    Beyond a limit nothing was measured and the curve rests on the formula, so there it is dashed and the range shaded.
    Several fits share the first one's variable, values and reference.
    """
    named, drawn = named_fits(fits), []
    for fit in named.values():
        canvas.require_estimates(fit)
        drawn.append(found := fit._dose_response(variable, values, reference, at, alpha, exponentiate))
        variable, values, reference = found.curve.index.name, np.sort(found.curve.index), found.reference
    first, fit = drawn[0], next(iter(named.values()))
    effect = f"{fit.ratio_name} for {fit.outcome}" if exponentiate else f"change in {_scale(fit)}"
    ax = canvas.axes(ax, str(variable), f"{effect}, against {reference:.3g}")
    lower, upper = first.limits
    for name, found, colour in zip(named, drawn, canvas.colours(), strict=False):
        curve = found.curve.sort_index()
        x, label = curve.index.to_numpy(), f"{canvas.plain(name)}, with" if len(named) > 1 else "estimate, with"
        # A weak instrument's band has no ends, and fills the plot.
        reach = np.nan_to_num(10 * np.abs(curve["estimate"]).max())
        ends = np.nan_to_num(curve[["conf_low", "conf_high"]].to_numpy(), nan=np.nan, posinf=reach, neginf=-reach)
        open_ended = ", unbounded" * bool(np.isinf(curve["conf_high"]).any())
        ax.fill_between(x, *ends.T, color=colour, alpha=0.2, linewidth=0)
        measured = curve["estimate"].mask((x < lower) | (x > upper))
        ax.plot(x, measured, color=colour, linewidth=2, label=f"{label} {100 * (1 - alpha):g}% band{open_ended}")
        if measured.isna().any():
            ax.plot(
                x,
                curve["estimate"].mask((x > np.fmax(lower, -np.inf)) & (x < np.fmin(upper, np.inf))),
                "--",
                color=colour,
            )
    for word, limit, share, end in zip(("below", "above"), first.limits, first.shares, x[[0, -1]], strict=True):
        if share and x[0] <= limit <= x[-1]:
            label = f"{word} the limit ({share:.0%} of rows)"
            ax.axvspan(end, limit, color=canvas.ORANGE, alpha=0.15, linewidth=0, label=label)
            ax.axvline(limit, color=canvas.ORANGE, linewidth=1)
    ax.axhline(float(exponentiate), color=canvas.GREY, linestyle=":", linewidth=1)
    ax.margins(x=0)
    if first.logarithmic and x[0] > 0:
        ax.set_xscale("log")
        _plain_numbers(ax.xaxis)
    if exponentiate:
        ax.set_yscale("log")
        _plain_numbers(ax.yaxis)
    return canvas.legend(ax)


def _scale(fit: Any) -> str:
    """The words for what the formula's right side is."""
    family = getattr(fit, "family", "") or "gaussian"
    if family in ("gaussian", "probit"):
        return fit.outcome if family == "gaussian" else f"the probit of {fit.outcome}"
    return f"log {fit.ratio_name.removesuffix(' ratio')} of {fit.outcome}"


def _plain_numbers(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1.0,) if high > 1e3 * low else (1.0, 2.0, 5.0)
    axis.set_major_locator(
        ticker.LogLocator(subs=steps) if high > 8 * low else ticker.MaxNLocator(7, steps=[1, 2, 5, 10])
    )
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())

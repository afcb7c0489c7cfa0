"""Plots. Each draws on `ax`, or on a new figure, and returns the Axes."""

from censjax.report.plot.censored import expansion_bias, fitted_law
from censjax.report.plot.curves import dose_response
from censjax.report.plot.estimates import densities, estimators, sensitivity
from censjax.report.plot.likelihood import profile, regions, surface
from censjax.report.plot.missing import overlap

__all__ = [
    "densities",
    "dose_response",
    "estimators",
    "expansion_bias",
    "fitted_law",
    "overlap",
    "profile",
    "regions",
    "sensitivity",
    "surface",
]

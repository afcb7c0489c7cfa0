"""The estimators as pure JAX functions: arrays in, named tuples out. They need JAX's 64-bit mode."""

from censjax.core.censored import CensoredFit, CensoredParams, censored_loglik, fit_censored
from censjax.core.missing import KernelSmoother, Missing, SeriesSmoother, smoothed_missing
from censjax.core.neighbours import Anchors, Neighbourhoods, cell_neighbourhoods, neighbourhoods
from censjax.core.newton import Status
from censjax.core.sandwich import Clusters
from censjax.core.sel import SELFit, fit_sel, sel_objective, transformed_moment

__all__ = [
    "Anchors",
    "CensoredFit",
    "CensoredParams",
    "Clusters",
    "KernelSmoother",
    "Missing",
    "Neighbourhoods",
    "SELFit",
    "SeriesSmoother",
    "Status",
    "cell_neighbourhoods",
    "censored_loglik",
    "fit_censored",
    "fit_sel",
    "neighbourhoods",
    "sel_objective",
    "smoothed_missing",
    "transformed_moment",
]

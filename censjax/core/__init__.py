"""The estimators as pure JAX functions: arrays in, named tuples out. They need JAX's 64-bit mode."""

from censjax.core.inference.intervals import Profiles, ProfileSets
from censjax.core.inference.resampling import bootstrap, influence
from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood.fit_censored import CensoredFit, CensoredParams, censored_loglik, fit_censored
from censjax.core.likelihood.fit_joint import JointFit, fit_joint
from censjax.core.likelihood.natural import JointParams
from censjax.core.likelihood.own import MLEFit, fit_mle
from censjax.core.sel.fit import SELFit, fit_linear_sel, fit_sel, sel_objective, transformed_moment
from censjax.core.sel.missing import KernelSmoother, Missing, SeriesSmoother, fit_logit, smoothed_missing
from censjax.core.sel.neighbours import Anchors, Neighbourhoods, cell_neighbourhoods, neighbourhoods
from censjax.core.solve.newton import Status

__all__ = [
    "Anchors",
    "CensoredFit",
    "CensoredParams",
    "Clusters",
    "JointFit",
    "JointParams",
    "KernelSmoother",
    "MLEFit",
    "Missing",
    "Neighbourhoods",
    "ProfileSets",
    "Profiles",
    "SELFit",
    "SeriesSmoother",
    "Status",
    "bootstrap",
    "cell_neighbourhoods",
    "censored_loglik",
    "fit_censored",
    "fit_joint",
    "fit_linear_sel",
    "fit_logit",
    "fit_mle",
    "fit_sel",
    "influence",
    "neighbourhoods",
    "sel_objective",
    "smoothed_missing",
    "transformed_moment",
]

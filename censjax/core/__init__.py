"""The estimators as pure JAX functions: arrays in, named tuples out. They need JAX's 64-bit mode."""

from censjax.core.censored import CensoredFit, CensoredParams, censored_loglik, fit_censored
from censjax.core.newton import Status
from censjax.core.sandwich import Clusters

__all__ = ["CensoredFit", "CensoredParams", "Clusters", "Status", "censored_loglik", "fit_censored"]

"""The reference distributions of test statistics. A `df` of None means a large sample."""

import numpy as np
from scipy import special

from censjax.errors import OptionError


def critical_value(alpha: float, df: int | None) -> float:
    """The two-sided normal or t quantile."""
    if not 0 < alpha < 1:
        raise OptionError(f"alpha must lie between 0 and 1, not {alpha!r}. For 95% intervals it is 0.05.")
    return float(-(special.ndtri(alpha / 2) if df is None else special.stdtrit(df, alpha / 2)))


def two_sided(t: np.ndarray, df: int | None) -> np.ndarray:
    return 2 * (special.ndtr(-np.abs(t)) if df is None else special.stdtr(df, -np.abs(t)))


def joint_pvalue(statistic: float, restrictions: int, df: int | None) -> float:
    """A χ² test, or with clusters the survey-adjusted F test."""
    if df is None:
        return float(special.chdtrc(restrictions, statistic))
    left = df - restrictions + 1
    if left < 1:
        raise OptionError(f"The clusters give {df} degrees of freedom, too few to test {restrictions} restrictions.")
    return float(special.fdtrc(restrictions, left, statistic * left / (df * restrictions)))


def adjusted_pvalue(statistic: float, restrictions: float, df: int | None) -> float:
    """That of a χ² statistic which was divided by a design effect. Each restriction helps to estimate the effect."""
    if df is None:
        return float(special.chdtrc(restrictions, statistic))
    return float(special.fdtrc(restrictions, restrictions * df, statistic / restrictions))


def as_chi_square(statistic: float, weights: np.ndarray) -> float:
    """The χ² value that has the same tail as `statistic` has under a weighted sum of χ²(1) variables."""
    weights = np.maximum(weights, 1e-4 * weights.max())
    least = weights.min()
    # The sum is `least` times a χ² whose degrees of freedom are random, with this generating function.
    size = 1 << int(60 * weights.max() / least + 2 * weights.sum() / least).bit_length()
    roots, chances = np.exp(-2j * np.pi * np.arange(size // 2 + 1) / size), least / weights[:, None]
    mass = np.fft.irfft(np.prod(np.sqrt(chances / (1 - (1 - chances) * roots)), axis=0), size)
    tail = mass @ special.chdtrc(len(weights) + 2 * np.arange(size), statistic / least)
    if len(weights) == 1 or tail < 1e-12:
        return statistic / weights.max()
    return float(special.chdtri(len(weights), min(tail, 1.0)))

"""What censoring costs in large samples: the bias of ignoring it, and the precision that is lost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from censjax.errors import OptionError


def expansion_bias(
    share: float,
    *,
    limit: float | None = None,
    hidden_mean: float | None = None,
    seen_mean: float | None = None,
    variance: float | None = None,
) -> float:
    """Λ of footnote 15: with no controls, the naive slope tends to β(1 + Λ).

    With `share` alone the regressor is normal and censored in one tail. Otherwise give all of:

    Args:
        share: the probability of censoring.
        limit: the value that censored rows hold.
        hidden_mean, seen_mean: the mean of the true regressor over the censored and the other rows.
        variance: that of the regressor as it is recorded.
    """
    _check_share(share)
    if limit is None and hidden_mean is None and seen_mean is None and variance is None:
        limit = -special.ndtri(share)
        _, hidden_mean, _ = _beyond(limit)
        _, reflected, seen_variance = _beyond(-limit)
        seen_mean = -reflected
        variance = (1 - share) * (seen_variance + share * (limit - seen_mean) ** 2)
    if limit is None or hidden_mean is None or seen_mean is None or variance is None or not variance > 0:
        raise OptionError("Give all of limit, hidden_mean, seen_mean and a positive variance, or none of them.")
    return float(share * (1 - share) * (hidden_mean - limit) * (limit - seen_mean) / variance)


def efficiency(
    share: float | Sequence[float] = (0.2, 0.4, 0.6), correlation: float | None = None, noise: float = 1.0
) -> pd.DataFrame:
    """Table 1: the efficiency of complete cases, and of GLS with g1 known, relative to uncensored data.

    Args:
        share: the shares of a normal regressor that are top-coded.
        correlation: that of the regressor with one normal control, or None for no control.
        noise: Var ε / (β² Var x).

    Returns:
        One row a share and procedure. The columns are `beta` and, with a control, its coefficient `phi`.
    """
    if correlation is not None and not abs(correlation) < 1:
        raise OptionError(f"correlation must lie between -1 and 1, not {correlation!r}.")
    if not 0 < noise < np.inf:
        raise OptionError(f"noise must be positive, not {noise!r}.")
    rows: dict[tuple[float, str], np.ndarray] = {}
    for censored in np.atleast_1d(share).tolist():
        _check_share(censored)
        full, *others = (np.diagonal(np.linalg.inv(part))[1:] for part in _information(censored, correlation, noise))
        rows |= {(censored, name): full / v for name, v in zip(("complete_case", "known_mean"), others, strict=True)}
    index = pd.MultiIndex.from_tuples(rows, names=["share", "procedure"])
    return pd.DataFrame(list(rows.values()), index=index, columns=["beta"] if correlation is None else ["beta", "phi"])


def _information(share: float, correlation: float | None, noise: float) -> list[np.ndarray]:
    """The information on (α, β, φ), times Var ε, of uncensored data, complete cases and the pooled GLS fit."""
    rho, size = correlation or 0.0, 2 if correlation is None else 3
    # The grid over the control is fine enough for the sharp step in the chance of censoring as ρ nears 1.
    w = np.linspace(-9, 9, 36_001)
    density, sd = np.exp(-0.5 * w**2) / np.exp(-0.5 * w**2).sum(), np.sqrt(1 - rho**2)
    cut = (-special.ndtri(share) - rho * w) / sd

    def cross_products(weights: np.ndarray, mean: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
        columns = np.array([np.ones_like(w), rho * w + sd * mean, w])[:size]
        total = (columns * density * weights) @ columns.T
        total[1, 1] += np.sum(density * weights * sd**2 * variance)
        return total

    (seen, below, seen_variance), (hidden, above, hidden_variance) = _beyond(-cut), _beyond(cut)
    complete = cross_products(seen, -below, seen_variance)
    pooled = complete + cross_products(hidden * noise / (noise + sd**2 * hidden_variance), above, 0.0)
    return [cross_products(np.ones_like(w), np.zeros_like(w), 1.0), complete, pooled]


def _beyond(cut: Any) -> tuple[Any, Any, Any]:
    """The probability, mean and variance of a standard normal above `cut`."""
    mean = np.sqrt(2 / np.pi) / special.erfcx(cut / np.sqrt(2))
    return special.ndtr(-cut), mean, np.clip(1 + mean * (cut - mean), 0.0, 1.0)


def _check_share(share: float) -> None:
    if not 0 < share < 1:
        raise OptionError(f"share must lie between 0 and 1, not {share!r}.")

"""What a result hands to its plots."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class TwoLines(NamedTuple):
    """The rows (n,) as recorded, with the slopes through all of them and through the `seen` ones."""

    regressor: str
    outcome: str
    x: np.ndarray
    y: np.ndarray
    seen: np.ndarray
    weights: np.ndarray
    naive: float
    complete: float


class FittedDensity(NamedTuple):
    """A regressor's rows (n,), whose weights add up to 1, with each one's components (n, C) under the law `dist`."""

    regressor: str
    dist: str
    x: np.ndarray
    side: np.ndarray
    weights: np.ndarray
    masses: np.ndarray
    means: np.ndarray
    sds: np.ndarray
    censored_share: float


class DoseResponse(NamedTuple):
    """A curve by the variable's values, with its lower and upper `limits` and the `shares` of rows beyond them."""

    curve: pd.DataFrame
    reference: float
    logarithmic: bool
    limits: tuple[float, float]
    shares: tuple[float, float]

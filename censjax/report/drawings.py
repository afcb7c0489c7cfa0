"""What a result hands to the plots of a censored regression."""

from typing import NamedTuple

import numpy as np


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

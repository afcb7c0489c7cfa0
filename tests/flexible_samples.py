"""Designs in which a hidden variable's law is not normal, for each kind of model that `dist="flexible"` fits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd


class Departure(NamedTuple):
    """A variable is its linear index + curve(w) + spread(w) × error, and the error has mean 0 and variance 1."""

    error: Callable = lambda rng, rows: rng.normal(size=rows)
    spread: Callable = lambda w: 1.0
    curve: Callable = lambda w: 0.0


def _chi_square(df: int) -> Callable:
    return lambda rng, rows: (rng.chisquare(df, rows) - df) / np.sqrt(2 * df)


DEPARTURES = {
    "normal": Departure(),
    "skewed": Departure(_chi_square(3)),
    "heavy tails": Departure(lambda rng, rows: rng.standard_t(3, rows) / np.sqrt(3)),
    "two modes": Departure(lambda rng, rows: 0.85 * rng.choice([-1, 1], rows) + rng.normal(0, 0.527, rows)),
    "rising sd": Departure(spread=lambda w: np.exp(0.4 * w)),
    "U-shaped sd": Departure(spread=lambda w: 0.4 + 0.7 * np.abs(w)),
    "curved": Departure(curve=lambda w: 0.4 * (w**2 - 1)),
    "skewed, 6 df": Departure(_chi_square(6)),
    "skewed, 40 df": Departure(_chi_square(40)),
    "skewed, 400 df": Departure(_chi_square(400)),
    "mild sd and curve": Departure(spread=lambda w: np.exp(0.08 * w), curve=lambda w: 0.06 * (w**2 - 1)),
}

# In each, the first slope is 1.
FORMULAS = {
    "brackets": "y ~ interval(lo, hi) + w",
    "endogenous": "y ~ [cens(x, upper=top) ~ z] + w",
    "outcome": "interval(floor, ceiling) ~ z + w",
    "top code": "y ~ cens(x, upper=top) + w",
}


def draw(model: str, departure: str, rows: int, share: float = 0.3, seed: int = 0) -> pd.DataFrame:
    """`share` of the rows lie beyond a limit, or in the two open brackets of five."""
    rng, law = np.random.default_rng(seed), DEPARTURES[departure]
    w, z, e = rng.normal(size=(3, rows))
    v = law.spread(w) * law.error(rng, rows)
    if model == "outcome":
        # Each row has its own limit, which is recorded only where it binds.
        y, limit = 1 + z + 0.5 * w + law.curve(w) + v, rng.uniform(-0.3, 0.3, rows)
        limit += np.quantile(y - limit, share)
        return pd.DataFrame({"floor": np.where(y > limit, y, np.nan), "ceiling": np.maximum(y, limit), "z": z, "w": w})
    endogenous = model == "endogenous"
    x = 0.5 * w + 0.8 * z * endogenous + law.curve(w) + v
    cuts = np.r_[-np.inf, np.quantile(x, np.linspace(share / 2, 1 - share / 2, 4)), np.inf]
    place, y = np.searchsorted(cuts, x), 1 + x + 0.5 * w + 0.6 * v * endogenous + e
    columns = {"x": x, "top": np.quantile(x, 1 - share), "lo": cuts[place - 1], "hi": cuts[place]}
    return pd.DataFrame({"y": y, "w": w, "z": z} | columns)

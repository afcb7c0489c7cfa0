"""Cohorts whose exposures lie partly below a limit, with a linear, a binary and a timed outcome."""

import numpy as np
import pandas as pd
from scipy import special

TIME = "cens(time, flag=alive, upper=time)"
SLOPE = 0.5
"""That of the first exposure, on the scale on which it enters. w has the same, and the other exposures `OTHERS`."""
OTHERS = 0.1

# Each law gives an exposure's term from its mean and a standard normal score, and says whether it is a logarithm.
LAWS = {
    "normal": (lambda mean, z: mean + z, True),
    "skewed": (lambda mean, z: mean + (special.chdtri(4, special.ndtr(-z)) - 4) / np.sqrt(8), True),
    "skewed to the limit": (lambda mean, z: mean - (special.chdtri(4, special.ndtr(z)) - 4) / np.sqrt(8), True),
    "lognormal": (lambda mean, z: np.exp(0.7 * (mean + z)), False),
}


def cohort(rows: int, seed: int, law: str = "normal", count: int = 1, late: bool = False) -> pd.DataFrame:
    """`count` exposures whose scores have a correlation of 0.5, each 40% below its limit `lod`, which is then recorded.

    The hazard is Weibull's, of shape 1.5. With `late` entry, only those who outlive their `start` are kept.
    """
    rng, (term, logged), drawn = np.random.default_rng(seed), LAWS[law], rows * (1 + 2 * late)
    w, shared, e = rng.normal(size=(3, drawn))
    x = term(0.5 * w, (shared + rng.normal(size=(count, drawn))) / np.sqrt(2))
    limit = np.quantile(term(*np.random.default_rng(0).normal(size=(2, 20_000)) * [[0.5], [1.0]]), 0.4)
    index = SLOPE * (x[0] + w) + OTHERS * x[1:].sum(axis=0)
    event, start = (rng.exponential(size=drawn) / np.exp(index)) ** (1 / 1.5), late * rng.uniform(0, 1, drawn)
    end, (x, limit) = start + rng.uniform(0.2, 2.0, drawn), map(np.exp, (x, limit)) if logged else (x, limit)
    columns = {"w": w, "y": 1 + index + e, "ill": 1.0 * (rng.logistic(size=drawn) < index - 0.3), "lod": limit}
    columns |= {"start": start, "time": np.minimum(event, end), "alive": event > end}
    columns |= {f"true{j}": own for j, own in enumerate(x)} | {f"x{j}": own.clip(limit) for j, own in enumerate(x)}
    return pd.DataFrame(columns)[event > start].head(rows).reset_index(drop=True)


def right_side(law: str = "normal", count: int = 1, marked: bool = True) -> str:
    names = [f"cens(x{j}, lower=lod)" if marked else f"x{j}" for j in range(count)]
    return " + ".join([*(f"log({name})" if LAWS[law][1] else name for name in names), "w"])

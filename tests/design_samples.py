"""Simulated surveys and panels. `references/designs.py` stores other packages' answers for the same rows."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import linalg


def survey_frame(strata=12, size=25, seed=0):
    """Two clusters in each stratum, with x censored below 0. `area` follows the clusters, and `count` has `years`."""
    rng, n = np.random.default_rng(seed), 2 * strata * size
    cluster = np.repeat(np.arange(2 * strata), size)
    w, v, e = rng.normal(size=(3, n))
    x, years = 0.8 + 0.5 * w + v, rng.uniform(0.5, 4, n)
    y = 1 + x - 0.5 * w + e + 0.7 * rng.normal(size=2 * strata)[cluster]
    columns = {"y": y, "x": np.maximum(x, 0), "w": w, "z": v + rng.normal(size=n) / 2, "years": years}
    columns |= {"sick": 1.0 * (y + rng.logistic(size=n) > 2), "count": rng.poisson(years * np.exp(0.4 * x - 0.3 * w))}
    columns |= {"age": rng.integers(20, 90, n), "area": cluster % 3, "wt": rng.uniform(0.5, 3, n)}
    return pd.DataFrame(columns | {"stratum": cluster // 2, "psu": cluster % 2, "unit": cluster})


def panel_frame(people=120, periods=6, seed=0, kept=0.85):
    """y = x - 0.5 w + effects + e. `q` is endogenous, with the instrument z. Some rows are absent."""
    rng, n = np.random.default_rng(seed), people * periods
    person, year = np.divmod(np.arange(n), periods)
    own, trend = rng.normal(size=people)[person], np.sin(year)
    w, v, e, z, u = rng.normal(size=(5, n))
    x, q, years = 0.5 * own + 0.3 * trend + v, z + own + 0.6 * e + 0.8 * u, rng.uniform(0.5, 4, n)
    index = x - 0.5 * w + own + 0.5 * trend
    columns = {"y": index + e, "x": x, "w": w, "z": z, "q": q, "r": q - 0.5 * w + own + trend + e, "years": years}
    columns |= {"sick": 1.0 * (index + rng.logistic(size=n) > 0), "count": rng.poisson(years * np.exp(index / 2 - 1))}
    columns |= {"person": person, "year": 2000 + year, "firm": rng.integers(max(people // 8, 2), size=n)}
    columns |= {"wt": rng.uniform(0.5, 3, n), "own": own}
    return pd.DataFrame(columns)[rng.random(n) < kept].reset_index(drop=True)


def replicate_frame():
    """The survey with replicate weights of each kind, as in `brr1` to `brr16`."""
    frame, rng = survey_frame(), np.random.default_rng(2)
    unit, stratum, psu = (frame[name].to_numpy() for name in ("unit", "stratum", "psu"))
    signs, rows = linalg.hadamard(16), np.arange(len(frame))
    halves, left_out = signs[:, 1 + stratum] * (2 * psu - 1), np.arange(24)[:, None]
    factors = {"brr": 1.0 + halves, "fay": 1 + 0.7 * halves, "jk": (unit != left_out) * 24 / 23}
    factors["jkn"] = np.where(stratum == left_out // 2, 2.0 * (unit != left_out), 1.0)
    factors["sdr"] = 1 + (signs[:, 1 + rows % 15] - signs[:, 1 + (rows + 1) % 15]) / 2**1.5
    factors["boot"] = rng.multinomial(len(frame), np.full(len(frame), 1 / len(frame)), 30)
    columns = {f"{kind}{r}": frame["wt"] * own for kind, many in factors.items() for r, own in enumerate(many, 1)}
    return pd.concat([frame, pd.DataFrame(columns)], axis=1)


def imputed_frame(copies=5):
    """The survey several times over, as `copy` numbers them. In each, x has new noise in a third of the rows."""
    frame = survey_frame(strata=3)
    noise = np.random.default_rng(1).normal(size=(copies, len(frame))) * (frame.index % 3 == 0)
    return pd.concat([frame.assign(x=frame["x"] + own, copy=copy) for copy, own in enumerate(noise)])


@cache
def stored(name):
    return json.loads((Path(__file__).parent / "data/design_reference.json").read_text())[name]


def assert_matches(fit, name, errors=1e-6):
    """Compare a fit with a stored answer, which is returned."""
    answer = stored(name)
    terms = [term.replace("(Intercept)", "Intercept").removeprefix("fit_") for term in answer["terms"]]
    np.testing.assert_allclose(fit.params[terms], answer["estimates"], rtol=1e-6)
    np.testing.assert_allclose(fit.bse[terms], answer["errors"], rtol=errors)
    return answer

"""A sample that every kind of formula fit can use, and a check that a refit returns the fit."""

import numpy as np
import pandas as pd


def study(n=600, seed=0):
    """x is endogenous for `v`, whose noise grows with z, and exogenous for y. `gappy` is v with missing values."""
    rng = np.random.default_rng(seed)
    w0, w1, w2, z, z2, u, e = rng.normal(size=(7, n))
    x = 0.5 + 0.5 * w0 + z + u
    frame = pd.DataFrame({"w0": w0, "w1": w1, "w2": w2, "z": z, "z2": z2, "x": x, "y": 1 + x + 0.5 * w0 - 0.5 * w1 + e})
    frame["v"] = 1 + x + 0.5 * w0 + 0.4 * w1**2 + (0.5 * u + e) * np.exp(0.4 * z + 0.3 * w0)
    frame["gappy"] = frame["v"].where(rng.random(n) < 1 / (1 + np.exp(-1 - 0.4 * x + 0.3 * w0**2)))
    frame["g"], frame["d"] = rng.choice(["a", "b", "c"], n), 1.0 * (z > 0)
    frame["wt"], frame["psu"], frame["year"] = (
        rng.uniform(0.5, 2, n),
        rng.integers(30, size=n),
        rng.integers(12, size=n),
    )
    return frame.assign(stratum=frame["psu"] % 5, lod=np.exp(-1 + 0.3 * w2), level=np.exp(x))


def assert_same(refit, fit, tolerance=1e-5):
    """To this share of a standard error."""
    assert refit.converged and list(refit.params) == list(fit.params.index)
    errors = fit.bse.to_numpy()
    np.testing.assert_allclose((np.array(list(refit.params.values())) - fit.params) / errors, 0, atol=tolerance)
    np.testing.assert_allclose((refit.cov - fit.cov_params()) / np.outer(errors, errors), 0, atol=10 * tolerance)
    assert refit.df_inference == (fit.df_inference or np.inf)

"""Simulated samples and independent answers that several test files share."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

DATA = Path(__file__).parent / "data"


def censored_frame(n=1500, seed=0, lower=-np.inf, upper=np.inf, independent=0.0, bend_v=None, bend_e=None):
    """y = 1 + x + 0.5 w0 - 0.5 w1 + e, with x recorded at its limits and its true value in `truth`.

    `bend_v` and `bend_e` map a standard normal disturbance and w0 to the disturbance that is used.
    """
    rng = np.random.default_rng(seed)
    w0, w1, v, e = rng.normal(size=(4, n))
    v, e = bend_v(v, w0) if bend_v else v, bend_e(e, w0) if bend_e else e
    truth = 0.5 + 0.5 * w0 - 0.3 * w1 + v
    x = np.clip(truth, lower, upper)
    x = np.where(rng.random(n) < independent, lower if np.isfinite(lower).all() else upper, x)
    return pd.DataFrame({"y": 1 + truth + 0.5 * w0 - 0.5 * w1 + e, "x": x, "w0": w0, "w1": w1, "truth": truth})


def skewed(normal, w0):
    return (stats.chi2.ppf(stats.norm.cdf(normal), 3) - 3) / np.sqrt(6)


def heteroskedastic(normal, w0):
    return np.exp(0.3 * w0) * normal


def bimodal(normal, w0):
    return 0.5 * normal + np.where(np.arange(len(normal)) % 10 < 3, 1.4, -0.6)


def with_survey(frame, clusters=40):
    rng = np.random.default_rng(7)
    return frame.assign(wt=rng.uniform(0.5, 3, len(frame)), psu=rng.integers(clusters, size=len(frame)))


def censored_arrays(frame, lower=-np.inf, upper=np.inf):
    """The arguments y, x, side and W of the core."""
    x = frame["x"].to_numpy()
    side = (x >= upper).astype(int) - (x <= lower)
    return frame["y"].to_numpy(), x, side, np.c_[np.ones(len(x)), frame["w0"], frame["w1"]]


def integrated_loglik(y, x, side, outcome_mean, beta, regressor_mean, sigma_e, sigma_v, escape=1.0, pile=-1):
    """Each row's log-likelihood, with the hidden x integrated out by quadrature."""

    def joint(value):
        return stats.norm.pdf(y, outcome_mean + beta * value, sigma_e) * stats.norm.pdf(value, regressor_mean, sigma_v)

    nodes, weights = np.polynomial.legendre.leggauss(150)
    beyond = 7 * weights @ joint(x + side * 7 * (nodes[:, None] + 1))
    anywhere = 12 * weights @ joint(regressor_mean + 12 * nodes[:, None])
    return np.log(np.where(side == 0, escape * joint(x), escape * beyond + (side == pile) * (1 - escape) * anywhere))


def assert_same_fit(first, second, rtol=1e-8):
    np.testing.assert_allclose(first.params, second.params, rtol=rtol, atol=rtol * 1e-2)
    np.testing.assert_allclose(first.bse, second.bse, rtol=100 * rtol)

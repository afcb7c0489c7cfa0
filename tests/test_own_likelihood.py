import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from jax.scipy.special import gammaln
from samples import assert_same_fit

import censjax as cj


def poisson(p, row):
    index = p["a"] + p["b"] * row["income"]
    return row["visits"] * index - jnp.exp(index) - gammaln(row["visits"] + 1)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    income = rng.uniform(1e4, 9e4, 700)
    return pd.DataFrame({"visits": rng.poisson(np.exp(0.5 + 1e-5 * income)), "income": income})


def test_poisson_matches_statsmodels(frame):
    holed = frame.assign(income=frame["income"].mask(frame.index < 3))
    fit = cj.likelihood(lambda p, row: poisson(p, row), holed, start={"a": 0, "b": 0})
    expected = smf.poisson("visits ~ income", holed).fit(disp=0, start_params=[0.5, 1e-5], cov_type="HC0")
    assert_same_fit(fit, expected, rtol=1e-7)
    assert fit.llf == pytest.approx(expected.llf) and fit.rows.dropped == {"income is missing": 3}
    assert pickle.loads(pickle.dumps(fit)).lr_test("b = 0", calibrate=False).statistic == pytest.approx(expected.llr)
    np.testing.assert_allclose(fit.bootstrap(400).std(), fit.bse, rtol=0.12)


def test_other_solvers_reach_the_same_fit(frame):
    fits = [cj.likelihood(poisson, frame, start={"a": 0, "b": 0}, solver=s) for s in ("newton", optax.sgd(0.1))]
    assert_same_fit(*fits)
    with pytest.raises(cj.OptionError, match="solver must be"):
        cj.likelihood(poisson, frame, start={"a": 0, "b": 0}, solver="bfgs")


def test_separation_is_not_convergence(frame):
    def logit(p, row):
        return -jnp.logaddexp(0, (1 - 2 * (row["income"] > 5e4)) * (p[0] + p[1] * row["income"]))

    with pytest.raises(cj.ConvergenceError):
        cj.likelihood(logit, frame, start=[0, 0])


@pytest.mark.parametrize("rare", [False, True])
def test_a_large_sample_matches_statsmodels_even_if_its_subsample_misses_a_dummy(rare):
    rng = np.random.default_rng(1)
    names = [f"w{i}" for i in range(10)]
    large = pd.DataFrame(rng.normal(size=(70_001, 10)), columns=names)
    large["w0"] = 1.0 * (large.index.isin([1, 3]) if rare else large["w0"] > 0)
    large["visits"] = rng.poisson(np.exp(1 + 0.1 * large.sum(axis=1)))

    def loglik(p, row):
        index = p[0] + p[1:] @ jnp.array([row[name] for name in names])
        return row["visits"] * index - jnp.exp(index)

    fit = cj.likelihood(loglik, large, start=np.zeros(11))
    expected = smf.poisson("visits ~ " + " + ".join(names), large).fit(disp=0, cov_type="HC0")
    np.testing.assert_allclose(fit.params, expected.params, atol=1e-7)
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=1e-5)

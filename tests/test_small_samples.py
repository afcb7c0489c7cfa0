"""A regression's default errors allow for leverage and take t quantiles."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import censjax as cj

CENSORED, PLAIN = "y ~ cens(x, lower=0) + w0 + w1", "y ~ x + w0 + w1"
COMPLETE_CASES = pytest.mark.parametrize("fit", [cj.mle, cj.ols])


def sample(n=120, seed=0):
    rng = np.random.default_rng(seed)
    x, w0, w1 = rng.normal(0.5, size=n), rng.lognormal(size=n), rng.normal(size=n)
    y = x + w0 + rng.normal(size=n) * (1 + np.abs(w1))
    group = np.minimum(rng.geometric(0.2, n), 12)
    return pd.DataFrame({"y": y, "x": np.maximum(x, 0), "w0": w0, "w1": w1, "group": group})


def bell_mccaffrey(fitted, groups):
    X, meat = fitted.model.exog, 0
    bread = np.linalg.inv(X.T @ X)
    for group in np.unique(groups):
        own = np.asarray(groups == group)
        variances, axes = np.linalg.eigh(np.eye(own.sum()) - X[own] @ bread @ X[own].T)
        roots = np.where(variances > 1e-9, variances, np.inf) ** -0.5
        total = X[own].T @ (axes * roots) @ axes.T @ fitted.resid[own]
        meat += np.outer(total, total)
    return pd.Series(np.sqrt(np.diagonal(bread @ meat @ bread)), fitted.params.index)


@COMPLETE_CASES
@pytest.mark.parametrize(
    ("option", "name", "use_t"), [("robust", "HC2", True), ("HC0", "HC0", False), ("HC1", "HC1", True)]
)
def test_each_kind_matches_statsmodels(fit, option, name, use_t):
    frame = sample()
    found, expected = (
        fit(CENSORED, frame, cov_type=option),
        smf.ols(PLAIN, frame.query("x > 0")).fit(cov_type=name, use_t=use_t),
    )
    np.testing.assert_allclose([found.bse, found.pvalues], [expected.bse, expected.pvalues], rtol=1e-6)
    np.testing.assert_allclose(found.conf_int(), expected.conf_int(), rtol=1e-6)


@COMPLETE_CASES
def test_clusters_get_bell_and_mccaffreys_correction_or_statas(fit):
    frame = sample()
    seen = frame.query("x > 0")
    found = fit(CENSORED, frame, cluster="group")
    np.testing.assert_allclose(found.bse, bell_mccaffrey(smf.ols(PLAIN, seen).fit(), seen["group"]), rtol=1e-4)
    assert found.df_inference == 11
    stata = smf.ols(PLAIN, seen).fit(cov_type="cluster", cov_kwds={"groups": seen["group"]})
    np.testing.assert_allclose(fit(CENSORED, frame, cluster="group", cov_type="HC1").bse, stata.bse, rtol=1e-6)


@COMPLETE_CASES
def test_dummies_that_are_nested_in_the_clusters_are_not_corrected_for(fit):
    frame = sample()
    seen = frame.query("x > 0")
    expected = bell_mccaffrey(smf.ols(PLAIN + " + C(group)", seen).fit(), seen["group"])
    assert fit(CENSORED + " + C(group)", frame, cluster="group").bse["x"] == pytest.approx(expected["x"], rel=1e-6)


def test_many_small_clusters_are_close_to_the_exact_correction():
    frame = sample(1500).assign(group=np.arange(1500) // 3)
    seen = frame.query("x > 0")
    expected = bell_mccaffrey(smf.ols(PLAIN, seen).fit(), seen["group"])
    np.testing.assert_allclose(cj.ols(CENSORED, frame, cluster="group").bse, expected, rtol=5e-3)


def test_strata_follow_survey_practice_under_every_kind():
    frame = sample().assign(stratum=np.arange(120) % 3)
    errors = [
        cj.ols(CENSORED, frame, cluster="group", strata="stratum", cov_type=k).bse for k in ("robust", "HC0", "HC1")
    ]
    np.testing.assert_allclose(errors[1:], [errors[0]] * 2, rtol=1e-12)


def test_unit_dummies_on_two_periods_cover():
    statistics = []
    for seed in range(150):
        frame = sample(100, seed).assign(unit=np.arange(100) // 2)
        frame = frame[frame.groupby("unit")["x"].transform("max") > 0]
        fit = cj.ols(CENSORED + " + C(unit)", frame)
        statistics.append(stats.t.cdf((fit.params["x"] - 1) / fit.bse["x"], fit.df_inference))
    assert stats.kstest(statistics, "uniform").pvalue > 0.01
    assert np.mean(np.abs(np.array(statistics) - 0.5) < 0.475) > 0.91

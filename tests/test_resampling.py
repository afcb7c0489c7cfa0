import numpy as np
import pytest
from samples import censored_frame
from sel_samples import iv_frame

import censjax as cj

CENSORED = "y ~ cens(x, lower=0) + w0 + w1"
FITS = {
    "normal": (lambda: censored_frame(lower=0), lambda f, **o: cj.mle(CENSORED, f, dist="normal", **o)),
    "auto": (lambda: censored_frame(lower=0), lambda f, **o: cj.mle(CENSORED, f, **o)),
    "ols": (lambda: censored_frame(lower=0), lambda f, **o: cj.ols(CENSORED, f, method="proxy", **o)),
    "sel": (lambda: iv_frame(1500), lambda f, **o: cj.sel("y ~ [z ~ x]", f, bandwidth=0.3, anchors=30, **o)),
    "efficient": (lambda: iv_frame(1500, controls=1), lambda f, **o: cj.sel("y ~ [z ~ x] + w0", f, **o)),
}


@pytest.mark.parametrize("name", ["normal", "ols", "sel"])
def test_influence_predicts_dropping_a_row(name):
    make, fit = FITS[name]
    frame = make().set_axis(np.arange(1500)[::-1])
    frame.loc[1499, "x"] = np.nan
    whole = fit(frame)
    influence = whole.influence()
    row = influence.iloc[:, 1].abs().nlargest(10).index[-1]
    change = fit(frame.drop(row)).params - whole.params
    assert len(influence) == 1499 and change.iloc[1] == pytest.approx(-influence.loc[row].iloc[1], rel=0.1)


@pytest.mark.parametrize("name", FITS)
def test_bootstrap_reproduces_design_based_errors(name):
    make, fit = FITS[name]
    frame = make().assign(psu=np.arange(1500) % 2, stratum=np.arange(1500) // 30)
    frame["y"] += 0.3 * np.random.default_rng(1).normal(size=100)[2 * frame["stratum"] + frame["psu"]]
    result = fit(frame, cluster="psu", strata="stratum")
    draws = result.bootstrap(300)
    assert draws.notna().all(axis=None)
    np.testing.assert_allclose(draws.std(), result.bse, rtol=0.15)

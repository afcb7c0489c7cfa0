import dataclasses
import pickle

import numpy as np
import pytest
import statsmodels.formula.api as smf
from samples import censored_frame
from scipy import stats

import censjax as cj
from censjax.core.inference.distributions import as_chi_square
from censjax.runtime import progress

FRAME = censored_frame(lower=0).assign(psu=np.arange(1500) % 30)
FORMULA = "y ~ cens(x, lower=0) + w0 + w1"


@pytest.fixture(scope="module")
def fit():
    return cj.mle(FORMULA, FRAME, dist="normal")


def test_results_cannot_be_changed(fit):
    before = fit.params["x"]
    params = fit.params
    params["x"] = 0
    assert fit.params["x"] == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.llf = 0


def test_a_pickled_result_can_still_be_tested(fit):
    assert pickle.loads(pickle.dumps(fit)).lr_test("x = 1") == fit.lr_test("x = 1")


@pytest.mark.parametrize("hypothesis", ["x = 1", "w0 = -w1", "x = 1, 2*w0 + w1 = 0.5"])
def test_wald_matches_statsmodels(hypothesis):
    ours = cj.mle("y ~ cens(truth, lower=-99) + w0 + w1", FRAME, dist="normal", cov_type="HC0").wald_test(
        hypothesis.replace("x", "truth")
    )
    theirs = smf.ols("y ~ x + w0 + w1", FRAME.assign(x=FRAME["truth"])).fit(cov_type="HC0")
    expected = theirs.wald_test(hypothesis, scalar=True)
    assert (ours.statistic, ours.pvalue) == pytest.approx((expected.statistic, expected.pvalue), rel=1e-7)


def test_raw_ratio_is_the_gap_to_the_smaller_model(fit):
    smaller = cj.mle("y ~ cens(x, lower=0) + w0", FRAME, dist="normal", proxy="w0 + w1")
    assert fit.lr_test("w1 = 0", calibrate=False).statistic == pytest.approx(2 * (fit.llf - smaller.llf))


def test_the_ratio_does_not_depend_on_how_a_restriction_is_written(fit):
    forms = ["x = 2 * w0", "x / w0 = 2", "log(x) - log(w0) = log(2)", lambda b: b["w0"] / b["x"] - 0.5]
    ratios = [fit.lr_test(form, calibrate=False).statistic for form in forms]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-6)
    far = [fit.lr_test(form, calibrate=False).statistic for form in ("x = 30 * w0", "x / w0 = 30")]
    assert far[0] == pytest.approx(far[1])


@pytest.mark.parametrize("options", [{}, {"cluster": "psu"}])
def test_profile_interval_ends_are_where_the_test_rejects(options):
    fit = cj.mle(FORMULA, FRAME, dist="normal", **options)
    profile = fit.conf_int(0.1, method="lr")
    np.testing.assert_allclose(profile, fit.conf_int(0.1), atol=0.05 * fit.bse.max())
    for end in profile.loc["x"]:
        assert fit.lr_test({"x": end}).pvalue == pytest.approx(0.1, abs=1e-6)


def test_weighted_chi_square_matches_simulation():
    weights = np.array([0.05, 1.0, 4.0])
    draws = np.random.default_rng(0).chisquare(1, (1_000_000, 3)) @ weights
    for value in (1.0, 8.0, 25.0):
        assert stats.chi2.sf(as_chi_square(value, weights), 3) == pytest.approx((draws > value).mean(), rel=0.03)


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("z = 0", "not a coefficient"),
        ("x = 1, x = 2", "contradict"),
        ("x > 0", "Cannot read"),
        ("x.real = 1", "Cannot read"),
    ],
)
def test_bad_hypotheses(fit, hypothesis, message):
    with pytest.raises(cj.OptionError, match=message):
        fit.wald_test(hypothesis)


def test_a_long_fit_shows_progress_at_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    cj.mle(FORMULA, FRAME, dist="normal")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    cj.mle(FORMULA, FRAME, dist="normal")
    assert "Fitting:" in capsys.readouterr().err

"""Contrasts and ratios against statsmodels, and the layout of summaries."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import censjax as cj

FORMULA = "y ~ x * w + I(x**2) + C(g)"
SHOWN = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, w, e, z = rng.normal(size=(4, 400))
    frame = pd.DataFrame({"x": x, "w": w, "g": rng.choice(["a", "b, c"], 400), "z": z + 0.25 * x})
    return frame.assign(y=x + x * w - 0.4 * x**2 + e * np.exp(0.3 * w), case=1.0 * (x + rng.logistic(size=400) > 0))


@pytest.mark.parametrize("estimator", [cj.ols, cj.mle])
def test_linear_contrasts_match_statsmodels(frame, estimator):
    fit, theirs = estimator(FORMULA, frame), smf.ols(FORMULA, frame).fit(cov_type="HC2", use_t=True)
    for text in ("x + x:w", "2 * x - w / 4"):
        expected = theirs.t_test(text).summary_frame(alpha=0.1)
        np.testing.assert_allclose(fit.contrast(text, alpha=0.1)[SHOWN], expected, rtol=1e-7)


def test_a_nonlinear_contrast_has_the_delta_methods_error(frame):
    fit, theirs = cj.ols(FORMULA, frame), smf.ols(FORMULA, frame).fit(cov_type="HC2")
    first, second = (list(theirs.params.index).index(name) for name in ("x", "I(x ** 2)"))
    peak = theirs._get_wald_nonlinear(lambda b: -b[first] / (2 * b[second]))
    found = fit.contrast({"text": "-x / (2 * I(x ** 2))", "function": lambda b: -b["x"] / 2 / b["I(x ** 2)"]})
    assert list(found.index) == ["text", "function"]
    np.testing.assert_allclose(found["estimate"], peak.predicted(), rtol=1e-9)
    np.testing.assert_allclose(found["std_error"], np.ravel(peak.se_vectorized())[0], rtol=1e-6)


def test_every_spelling_of_a_contrast_agrees(frame):
    fit = cj.ols(FORMULA, frame)
    listed = fit.contrast(["x + x:w", "C(g)[T.b, c] - w"])
    pd.testing.assert_frame_equal(fit.contrast("x + x:w, C(g)[T.b, c] = w"), listed)
    np.testing.assert_allclose(fit.contrast({"x": 1, "x:w": 1}), listed.iloc[:1])
    np.testing.assert_allclose(fit.contrast(list(fit.params.index)), fit.tidy(), rtol=1e-12)
    for bad, message in (
        ("x + q", "not a coefficient"),
        ("3", "no coefficient"),
        ("log(-x)", "undefined"),
        ([], "Wri"),
    ):
        with pytest.raises(cj.OptionError, match=message):
            fit.contrast(bad)


def test_odds_ratios_match_statsmodels(frame):
    fit = cj.mle("case ~ x * w", frame, family="logit", cov_type="hessian")
    theirs, ratios = smf.logit("case ~ x * w", frame).fit(disp=0), fit.tidy(exponentiate=True)
    expected = np.c_[np.exp(theirs.params), np.exp(theirs.conf_int()), theirs.pvalues]
    np.testing.assert_allclose(ratios[["estimate", "conf_low", "conf_high", "p_value"]], expected, rtol=1e-5)
    np.testing.assert_allclose(ratios["std_error"], np.exp(theirs.params) * theirs.bse, rtol=1e-5)
    subgroup = fit.contrast("x + x:w", exponentiate=True)[["conf_low", "conf_high"]]
    np.testing.assert_allclose(subgroup, np.exp(theirs.t_test("x + x:w").conf_int()), rtol=1e-5)
    assert "odds ratio" in fit.summary(exponentiate=True) and f"{ratios['estimate']['x']:.4f}" in fit.summary(
        0.05, True
    )
    with pytest.raises(cj.OptionError, match="no ratio"):
        cj.mle("case ~ x", frame, family="probit").tidy(exponentiate=True)


def test_a_contrast_allows_for_weak_instruments(frame):
    fit = cj.sel("y ~ w + [x ~ z]", frame, moments="linear")
    found = fit.contrast("x + 2 * w + 1").iloc[0]
    assert fit.weak_instruments and found["conf_high"] - found["conf_low"] > 4.05 * found["std_error"]
    for end in found[["conf_low", "conf_high"]]:
        assert fit.lr_test(f"x + 2 * w + 1 = {end}").pvalue == pytest.approx(0.05, rel=1e-6)


def test_no_summary_overruns_a_page_or_rounds_a_p_value_to_zero(frame):
    outcome, regressor, control = (f"{name}_{'long_' * 22}name" for name in "yxw")
    frame = frame.assign(**{outcome: frame["y"] + 99 * frame["x"], regressor: frame["x"], control: frame["w"]})
    frame.loc[:9, control] = np.nan
    censored = f"{outcome} ~ cens({regressor}, upper=1) + {control}"
    for fit in (
        cj.mle(censored, frame),
        cj.compare(censored, frame),
        cj.sel(f"{outcome} ~ [{regressor} ~ z] + w", frame),
    ):
        for shown in (fit.summary(), repr(fit)):
            assert max(map(len, shown.splitlines())) <= 100 and not re.search(r" 0\.000\b|p = 0\b(?!\.)", shown)
    assert "<0.001" in fit.summary() and "&lt;0.001" in fit._repr_html_()
    assert all(f"{value:.4f}" in fit.summary() for value in fit.conf_int().loc[regressor])

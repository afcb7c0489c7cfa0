"""What every default shares: limits that differ by row, tests under a design, tables, and freedom from coding."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from samples import assert_same_fit, censored_frame, heteroskedastic, skewed, with_survey
from scipy import stats

import censjax as cj

BOUND = "y ~ cens(x, lower=0) + w0 + w1"
DILUTED = "y ~ log(cens(x, lower=0.8) / creatinine) + w"
EXPOSURE = "log(x / creatinine)"


def diluted(n, seed=0, effect=np.log):
    """The exposure has no effect. Creatinine has, and its projection on w is 0.5 w if `effect` is the logarithm."""
    w, u, exposure, e = np.random.default_rng(seed).normal(size=(4, n))
    creatinine = np.exp(0.5 * w + 0.8 * u)
    x = np.maximum(np.exp(exposure) * creatinine, 0.8)
    return pd.DataFrame({"y": 1 + effect(creatinine) + 0.5 * e, "x": x, "w": w, "creatinine": creatinine})


@pytest.mark.parametrize("effect", [np.log, np.sqrt])
def test_a_limit_that_predicts_the_outcome_is_allowed_for(effect):
    frame = diluted(8000, effect=effect)
    fit, plain = cj.mle(DILUTED, frame), cj.mle(DILUTED, frame, dist="free")
    assert abs(fit.tvalues[EXPOSURE]) < 3 and plain.tvalues[EXPOSURE] < -6
    assert list(fit.params.index) == list(plain.params.index) and "differ by row" in " ".join(fit.notes)
    assert (abs(fit.params - smf.ols("y ~ w", frame).fit().params) < 3 * fit.bse).sum() == 2
    assert_same_fit(cj.compare(DILUTED, frame)["mle"], fit)
    assert cj.sensitivity(DILUTED, frame, lower=[0.8])["estimate"].item() == pytest.approx(fit.params[EXPOSURE])
    np.testing.assert_allclose(fit.marginal_effects()["std_error"], fit.bse[1:])

    text = frame.assign(x=frame["x"].astype(str).mask(frame["x"] == 0.8, "<0.8"))
    written, seen = cj.mle("y ~ log(cens(x) / creatinine) + w", text), frame["x"] > 0.8
    assert_same_fit(written, fit)
    np.testing.assert_allclose(written.predict(text[seen]), fit.predict(frame[seen]))


def test_the_controls_keep_their_meaning_and_their_errors():
    fits = [cj.mle(DILUTED, diluted(600, seed)) for seed in range(150)]
    scores = np.array([(fit.params - [1, 0, 0.5]) / fit.bse for fit in fits])
    assert np.abs(scores.mean(axis=0)).max() < 0.25 and np.abs(scores.std(axis=0) - 1).max() < 0.17


def test_a_limit_for_each_batch_is_a_dummy_for_each_batch():
    frame = censored_frame().assign(limit=np.arange(1500) % 3 / 2)
    frame = frame.assign(y=frame["y"] + frame["limit"] ** 2)
    dummies = cj.ols("y ~ cens(x, lower=limit) + w0 + w1 + C(limit)", frame)
    fit = cj.mle("y ~ cens(x, lower=limit) + w0 + w1", frame)
    assert (fit.params["x"], fit.bse["x"]) == pytest.approx((dummies.params["x"], dummies.bse["x"]))
    controlled = cj.mle("y ~ cens(x, lower=limit) + w0 + w1 + C(limit)", frame)
    assert_same_fit(controlled, dummies)
    assert not controlled.notes


@pytest.mark.parametrize(
    "model",
    ["y ~ cens(x, lower={x}) + {w}", "y ~ cens(x, lower=limit) + {w}", "cens(y, lower={y}) ~ x + {w}"],
)
def test_a_contrast_does_not_depend_on_the_reference_level_the_order_or_the_units(model):
    frame = with_survey(censored_frame(bend_e=heteroskedastic))
    frame = frame.assign(g=np.arange(1500) % 3, limit=np.sin(np.arange(1500)))
    other = frame.assign(y=5 + 100 * frame["y"], w0=2015 - frame["w0"]).sample(frac=1, random_state=0)
    first = cj.mle(model.format(x=0, y=0.5, w="C(g) + w0 + w1"), frame, weights="wt", cluster="psu")
    recoded = "w1 + w0 + C(g, contr.treatment(2))"
    second = cj.mle(model.format(x=0, y=55, w=recoded), other, weights="wt", cluster="psu")
    term = "C(g, contr.treatment(2))[T.0]"
    found = [-second.params[term] / 100, second.bse[term] / 100, second.pvalues[term]]
    np.testing.assert_allclose(found, first.tidy().loc["C(g)[T.2]", ["estimate", "std_error", "p_value"]], rtol=1e-6)
    assert second.hausman_test().pvalue == pytest.approx(first.hausman_test().pvalue, rel=1e-5)


def in_unequal_clusters(frame):
    """Two clusters in each of eight strata. They differ in size, and share nothing."""
    psu = np.random.default_rng(0).choice(16, len(frame), p=np.tile([0.025, 0.1], 8))
    return frame.assign(psu=psu, stratum=psu // 2)


def test_the_tests_of_the_law_keep_their_power_and_their_size_under_a_design():
    design, frame = {"cluster": "psu", "strata": "stratum"}, in_unequal_clusters(censored_frame(lower=0, bend_v=skewed))
    assert cj.mle(BOUND, frame).normality_tests()[0].pvalue < 1e-15
    assert cj.mle(BOUND, frame, **design).normality_tests()[0].pvalue < 1e-6

    def clustered(seed):
        frame = censored_frame(1000, seed, lower=0)
        residual = stats.norm.cdf(frame.eval("y - 1 - truth - 0.5 * w0 + 0.5 * w1"))
        psu = (np.abs(residual - 0.5) + np.random.default_rng(seed).normal(0, 0.5, 1000)).argsort().argsort() // 50
        return cj.mle(BOUND, frame.assign(psu=psu), cluster="psu")

    pvalues = np.array([[test.pvalue for test in clustered(seed).normality_tests()] for seed in range(100)])
    assert (pvalues < 0.05).mean() < 0.08 and (pvalues < 0.5).mean() > 0.3


def test_tables_give_the_method_and_the_rows_used():
    frame = censored_frame(lower=0)
    fits = [cj.mle(BOUND, frame), cj.mle(BOUND, frame, dist="normal"), cj.ols(BOUND, frame, method="naive")]
    cells, seen = cj.table(fits).to_frame(), (frame["x"] > 0).sum()
    assert list(cells.loc["Method"]) == ["complete cases", "normal law", "naive"]
    assert list(cells.loc["Observations"]) == [f"{seen:,}", "1,500", "1,500"] and fits[0].nobs == seen
    assert set(cells.loc["Share censored"]) == {f"{1 - seen / 1500:.3f}"}


def test_the_summary_says_what_the_normal_law_would_gain():
    frame = censored_frame(lower=0)
    fit, normal = cj.mle(BOUND, frame), cj.mle(BOUND, frame, dist="normal")
    assert f"standard error by {1 - normal.bse['x'] / fit.bse['x']:.0%}. These tests pass" in fit.summary()
    assert "These tests reject" in cj.mle(BOUND, censored_frame(lower=0, bend_v=skewed)).summary()


def test_the_boundary_test_is_against_the_equation_that_was_fitted():
    frame = censored_frame(3000, lower=0)
    frame["x"] = frame["x"].mask(np.random.default_rng(1).normal(size=3000) + 1.5 * frame["w1"] > 2, 0)
    fit = cj.mle(BOUND.replace("=0", "=0, mixed=True"), frame, dist="normal")
    test, ratio = fit.independent_censoring_test(), 2 * (fit.llf - cj.mle(BOUND, frame, dist="normal").llf)
    assert (test.statistic, test.df) == (pytest.approx(ratio), 3) and test.pvalue < 1e-6


def test_a_weak_first_step_does_not_make_the_proxy_worse_than_complete_cases():
    formula = "y ~ cens(x, lower=0, mixed=True) + w0 + w1"
    frames = [censored_frame(1500, seed, lower=0, independent=1 / 6) for seed in range(60)]
    fits = [[cj.ols(formula, frame, method=method) for method in ("proxy", "complete_case")] for frame in frames]
    gaps = np.array([[fit.params["x"] - 1 for fit in pair] for pair in fits])
    assert gaps[:, 0].std() < 1.05 * gaps[:, 1].std()
    assert np.mean(np.abs(gaps[:, 0]) < 1.96 * np.array([proxy.bse["x"] for proxy, _ in fits])) >= 0.9

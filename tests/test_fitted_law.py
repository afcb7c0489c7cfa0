"""What a fit says about hidden values, row by row."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from samples import censored_frame
from scipy import stats

import censjax as cj

FRAME = censored_frame(3000, lower=0, upper=2, independent=0.2)
FORMULA = "y ~ cens(x, lower=0, upper=2, mixed=True) + w0 + w1"


@pytest.fixture(scope="module")
def fit():
    return cj.mle(FORMULA, FRAME, dist="normal")


def law_of(fit, frame):
    """The mean and standard deviation of x, the chance of independent censoring and σε."""
    W = np.c_[np.ones(len(frame)), frame[["w0", "w1"]]]
    theta, eta, (sigma_e, sigma_v) = (fit.equations[n]["estimate"] for n in ("regressor", "censoring", "scale"))
    return W @ theta, sigma_v, stats.norm.sf(W @ eta), sigma_e


def test_censoring_functions_match_the_paper():
    frame = censored_frame(lower=0, independent=0.2)
    fit = cj.mle("y ~ cens(x, lower=0, mixed=True) + w0 + w1", frame, dist="normal")
    mean, sd, R, _ = law_of(fit, frame)
    P, density = stats.norm.cdf(-mean / sd), stats.norm.pdf(-mean / sd)
    psi = P * (1 - R) / (R + P * (1 - R))
    expected = [P, R, P + R - P * R, mean + sd * density / (1 - P), mean - psi * sd * density / P, psi]
    np.testing.assert_allclose(fit.censoring_functions().T, expected, rtol=1e-8, atol=1e-10)


def test_two_limits_obey_the_identity_for_g1(fit):
    found, (mean, sd, _, _) = fit.censoring_functions(), law_of(fit, FRAME)
    np.testing.assert_allclose(
        found["g0"][:50], stats.truncnorm.mean(-mean[:50] / sd, (2 - mean[:50]) / sd, mean[:50], sd)
    )
    np.testing.assert_allclose(found["p"] * found["g1"] + (1 - found["p"]) * found["g0"], mean, atol=1e-10)


def test_a_falling_transform_swaps_the_limits(fit):
    falling = cj.mle(FORMULA.replace("cens(", "I(-cens(").replace("True)", "True))"), FRAME, dist="normal")
    np.testing.assert_allclose(
        falling.censoring_functions() * [1, 1, 1, -1, -1, 1], fit.censoring_functions(), atol=1e-7
    )


@pytest.mark.parametrize("given_outcome", [True, False])
def test_hidden_means_match_quadrature(fit, given_outcome):
    rows = FRAME[FRAME["x"].isin([0, 2])].head(40)
    mean, sd, R, sigma_e = law_of(fit, rows)
    grid = np.arange(-9, 11, 1e-3)[:, None] + 5e-4
    chance = np.where(rows["x"] == 0, R + (1 - R) * (grid < 0), (1 - R) * (grid > 2))
    mass = chance * stats.norm.pdf(grid, mean, sd)
    b = fit.params
    controls = (b["Intercept"] + b["w0"] * rows["w0"] + b["w1"] * rows["w1"]).to_numpy()
    if given_outcome:
        mass *= stats.norm.pdf(rows["y"].to_numpy(), controls + b["x"] * grid, sigma_e)
    expected = (grid * mass).sum(axis=0) / mass.sum(axis=0)
    np.testing.assert_allclose(fit.expected_regressor(given_outcome=given_outcome)[rows.index], expected, atol=1e-5)
    np.testing.assert_allclose(fit.expected_regressor(rows, given_outcome), expected, atol=1e-5)
    if not given_outcome:
        np.testing.assert_allclose(fit.predict(rows.drop(columns="y")), controls + b["x"] * expected, atol=1e-5)


def test_new_data_keep_the_levels_and_centres_of_the_fitted_data():
    frame = censored_frame(lower=0).assign(x=lambda f: np.exp(f["x"]), g=np.resize(["a", "b", "c"], 1500))
    frame.loc[5, "w0"] = np.nan
    formula = "y ~ center(log(cens(x, lower=1))) + center(w0) + g"
    fit = pickle.loads(pickle.dumps(cj.mle(formula, frame, dist="free")))
    new = frame[frame["g"] == "c"].head(20).drop(columns="y")
    pd.testing.assert_series_equal(fit.predict(new), fit.predict()[new.index])
    expected = smf.ols("y ~ np.log(x) + w0 + g", frame[frame["x"] > 1]).fit().predict(new).where(new["x"] > 1)
    np.testing.assert_allclose(fit.predict(new), expected)
    with pytest.raises(cj.DataError, match="category"):
        fit.predict(new.assign(g="d"))
    with pytest.raises(cj.OptionError, match="leaves it free"):
        fit.impute()


def test_new_lab_results_need_no_censored_row():
    frame = censored_frame(lower=0)
    lab = frame.assign(x=frame["x"].astype(str).replace("0.0", "<0"))
    fit, new = cj.mle("y ~ cens(x) + w0 + w1", lab, dist="normal"), lab[frame["x"] > 0]
    pd.testing.assert_series_equal(fit.predict(new), fit.predict()[new.index])


def test_later_changes_to_the_frame_do_not_reach_the_fit():
    frame = FRAME.copy()
    fit = cj.mle(FORMULA, frame, dist="normal")
    before = fit.predict()
    frame.loc[:, ["x", "w0"]] = 0.0
    pd.testing.assert_series_equal(fit.predict(), before)


def test_rubins_rules_on_the_imputations_give_back_the_fit(fit):
    copies = fit.impute(100, seed=1)
    seen, top = FRAME["x"].between(0, 2, inclusive="neither"), FRAME["x"] == 2
    np.testing.assert_allclose(copies[seen].sub(FRAME["x"][seen], axis=0), 0, atol=1e-12)
    assert (copies[top] > 2).all(axis=None) and copies.equals(fit.impute(100, seed=1))
    fits = [smf.ols("y ~ x + w0 + w1", FRAME.assign(x=copies[m])).fit() for m in copies]
    slopes, errors = np.array([(f.params["x"], f.bse["x"]) for f in fits]).T
    assert slopes.mean() == pytest.approx(fit.params["x"], abs=0.3 * fit.bse["x"])
    assert np.sqrt(np.mean(errors**2) + slopes.var()) == pytest.approx(fit.bse["x"], rel=0.12)


def test_the_information_falls_to_zero_as_g1_is_freed():
    frame = censored_frame(lower=0)
    fit = cj.mle("y ~ cens(x, lower=0) + w0 + w1", frame, dist="normal")
    table = fit.semiparametric_information()
    assert (np.diff(table["x"]) < 0).all() and table.iloc[-1].max() < 1e-7

    hidden, b, (sigma_e, sigma_v) = frame[frame["x"] == 0], fit.params, fit.equations["scale"]["estimate"]
    W = np.c_[np.ones(len(hidden)), hidden[["w0", "w1"]]]
    mean = W @ fit.equations["regressor"]["estimate"]
    g1, variance = stats.truncnorm.stats(-np.inf, -mean / sigma_v, mean, sigma_v)
    score = (hidden["y"] - W @ b.drop("x") - b["x"] * g1) / (b["x"] ** 2 * variance + sigma_e**2)
    explained = (score**2 @ g1) ** 2 / (score**2).sum() / (score**2 @ g1**2)
    assert table.loc["degree 0", "x"] == pytest.approx(1 - explained)

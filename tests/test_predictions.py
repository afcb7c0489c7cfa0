"""Predictions, residuals and dose-response curves, with their intervals."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure

import censjax as cj

FORMULA = "y ~ np.log(x) * w + g"
MARKED = "y ~ log(cens(x, lower=0.6)) + w"
ENDS = ["conf_low", "conf_high"]


def sample(seed=0, rows=500):
    rng = np.random.default_rng(seed)
    w, v, e, z = rng.normal(size=(4, rows))
    log_x = 0.5 * w + 0.6 * z + 0.8 * v
    frame = pd.DataFrame({"x": np.exp(log_x), "w": w, "z": z, "g": rng.choice(["a", "b", "c"], rows)})
    frame = frame.assign(y=1 + log_x + w + e, case=1.0 * (log_x + rng.logistic(size=rows) > 0))
    return frame.assign(count=rng.poisson(np.exp(0.3 * log_x))).set_axis(np.arange(rows)[::-1] * 3)


FRAME, NEW = sample(), sample(1, 30)


@pytest.mark.parametrize("estimator", [cj.ols, cj.mle, cj.sel])
def test_linear_predictions_match_statsmodels(estimator):
    fit = estimator(FORMULA, FRAME, **{"moments": "linear"} if estimator is cj.sel else {})
    theirs = smf.ols(FORMULA, FRAME).fit(cov_type="HC2", use_t=True)
    expected, new = theirs.get_prediction(NEW).summary_frame(alpha=0.1), NEW.drop(columns="y")
    np.testing.assert_allclose(fit.predict(new, interval=True, alpha=0.1), expected.iloc[:, :4], rtol=1e-7)
    np.testing.assert_allclose(fit.predict(new, "observation", 0.1)[ENDS], expected.iloc[:, 4:], rtol=1e-7)
    pd.testing.assert_series_equal(fit.residuals(), theirs.resid.rename("residual"), atol=1e-7)
    flipped = NEW[["y"]].to_numpy() - expected[["mean_ci_upper", "mean_ci_lower"]].to_numpy()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).residuals(NEW, True, 0.1)[ENDS], flipped, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "outcome", "theirs"),
    [
        ("logit", "case", sm.families.Binomial()),
        ("probit", "case", sm.families.Binomial(sm.families.links.Probit())),
        ("poisson", "count", sm.families.Poisson()),
    ],
    ids=["logit", "probit", "poisson"],
)
def test_chances_and_rates_match_statsmodels(family, outcome, theirs):
    formula = f"{outcome} ~ np.log(x) + w"
    fit = cj.mle(formula, FRAME, family=family, cov_type="hessian")
    expected = smf.glm(formula, FRAME, family=theirs).fit(method="newton").get_prediction(NEW).summary_frame()
    np.testing.assert_allclose(fit.predict(NEW, interval=True), expected, rtol=1e-5)
    with pytest.raises(cj.OptionError, match="continuous outcome"):
        fit.predict(NEW, "observation")


@pytest.mark.parametrize("dist", ["auto", "normal"])
def test_the_error_of_a_hidden_rows_prediction_is_that_of_refits_without_each_group(dist):
    groups, new = np.arange(len(FRAME)) % 25, pd.DataFrame({"x": [0.6, 0.6, 2.0], "w": [-1.0, 1.5, 0.0]})
    found = cj.mle(MARKED, FRAME.assign(group=groups), dist=dist, cluster="group").predict(new, interval=True)
    refits = np.array([cj.mle(MARKED, FRAME[groups != group], dist=dist).predict(new) for group in range(25)])
    np.testing.assert_allclose(found["std_error"], refits.std(axis=0) * np.sqrt(24), rtol=0.06)


def test_a_new_outcome_falls_in_its_interval_whether_or_not_its_regressor_is_hidden():
    fit, new = cj.mle(MARKED, sample(2, 4000)), sample(3, 4000)
    ends = fit.predict(new, "observation", alpha=0.2)
    covered = new["y"].between(ends["conf_low"], ends["conf_high"]).groupby(new["x"] <= 0.6).mean()
    np.testing.assert_allclose(covered, [0.8, 0.8], atol=0.03)


def test_rows_that_a_fit_cannot_predict_are_blank():
    frame = FRAME.assign(w=FRAME["w"].mask(FRAME["g"] == "a", -99))
    blank = (frame["x"] <= 0.6) | (frame["g"] == "a")
    complete, free = cj.ols(MARKED, frame, missing_codes=[-99]), cj.mle(MARKED, frame, dist="free", missing_codes=[-99])
    for data in (None, frame):
        found = complete.predict(data, interval=True)
        assert found.isna().eq(blank, axis=0).all(axis=None)
        pd.testing.assert_frame_equal(found, free.predict(data, interval=True), rtol=1e-6)
    assert free.predict(frame[frame["x"] <= 0.6], interval=True).isna().all(axis=None)
    naive = smf.ols("y ~ np.log(x.clip(0.6)) + w", FRAME).fit()
    np.testing.assert_allclose(cj.ols(MARKED, FRAME, method="naive").residuals(), naive.resid, atol=1e-9)
    with pytest.raises(cj.OptionError, match="interval must be"):
        complete.predict(interval=0.95)


def test_a_censored_outcome_has_only_a_bound_on_its_residual():
    fit, hidden = cj.mle("cens(y, upper=2) ~ w", FRAME, dist="normal"), FRAME["y"] >= 2
    found, means = fit.residuals(interval=True), fit.predict(interval=True)
    assert found["estimate"].isna().equals(hidden) and np.isinf(found["conf_high"]).equals(hidden)
    np.testing.assert_allclose(found["conf_low"], FRAME["y"].clip(upper=2) - means["conf_high"])


def test_sel_predicts_missing_outcomes_and_allows_for_weak_instruments():
    frame = FRAME.assign(y=FRAME["y"].mask(FRAME["g"] == "a"), z=FRAME["z"] + 2.5 * sample(4)["z"])
    fit = cj.sel("y ~ w + [log(x) ~ z]", frame.assign(y=frame["y"].where(np.arange(500) % 2 == 0, FRAME["y"])))
    row = FRAME.iloc[0]
    expected = fit.contrast({"Intercept": 1, "w": row["w"], "log(x)": np.log(row["x"])})
    assert fit.weak_instruments and fit.predict().notna().all() and fit.residuals().isna().any()
    np.testing.assert_allclose(fit.predict(interval=True).iloc[:1], expected[["estimate", "std_error", *ENDS]])


def test_a_moment_function_predicts_by_a_second_function():
    def mean(b, row):
        return jnp.exp(b["a"] + b["b"] * row["w"])

    frame = FRAME.assign(w=np.sign(FRAME["w"]))
    fit = cj.sel(lambda b, row: row["count"] - mean(b, row), frame, given=["w"], start={"a": 0.0, "b": 0.0})
    found = fit.predict({"w": [1.0]}, interval=True, prediction=mean)
    np.testing.assert_allclose(found, fit.contrast("exp(a + b)")[found.columns])
    np.testing.assert_allclose(
        fit.residuals(), frame["count"] - frame.groupby("w")["count"].transform("mean"), atol=1e-6
    )
    with pytest.raises(cj.OptionError, match="prediction="):
        fit.predict()


def test_a_dose_response_curve_is_a_contrast_of_predictions():
    seen = FRAME[FRAME["x"] > 0.6]
    fit = cj.ols("y ~ poly(log(cens(x, lower=0.6)), 2) * g + w", FRAME)
    theirs = smf.ols("y ~ (np.log(x) + I(np.log(x)**2)) * g + w", seen).fit(cov_type="HC2", use_t=True)
    curve, logs = fit.dose_response(values=[0.3, 1, 4], at={"g": "b"}), np.log([0.3, 1, 4, 0.6])
    powers = {"np.log(x)": logs, "I(np.log(x) ** 2)": logs**2}
    slopes = pd.DataFrame(powers | {f"{name}:g[T.b]": own for name, own in powers.items()}, columns=theirs.params.index)
    slopes = slopes.astype(float).fillna(0.0).to_numpy()
    expected = theirs.t_test(slopes[:3] - slopes[3]).summary_frame()
    np.testing.assert_allclose(curve, expected.iloc[:, [0, 1, 4, 5]], rtol=1e-7)
    assert curve.attrs["reference"] == 0.6
    for bad in ({"variable": "g"}, {"at": {"q": 1}}, {"at": {"w": "high"}}, {"values": [np.nan]}):
        with pytest.raises(cj.OptionError):
            fit.dose_response(**bad)


def test_the_plot_marks_the_range_below_the_limit():
    fits = {"ols": cj.ols(MARKED, FRAME), "sel": cj.sel("y ~ w + [log(x) ~ z]", FRAME)}
    ax = cj.plot.dose_response(fits, exponentiate=True, ax=Figure().subplots())
    (shaded,), (solid, dashed) = ax.patches, ax.lines[:2]
    assert shaded.get_x() + shaded.get_width() == pytest.approx(0.6) and ax.get_xscale() == ax.get_yscale() == "log"
    assert f"{(FRAME['x'] <= 0.6).mean():.0%} of rows" in shaded.get_label()
    x, ratio = solid.get_data()
    assert np.array_equal(np.isnan(ratio), x < 0.6) and np.array_equal(np.isnan(dashed.get_ydata()), x > 0.6)
    np.testing.assert_allclose(ratio[x >= 0.6], (x[x >= 0.6] / 0.6) ** fits["ols"].params["log(x)"])
    np.testing.assert_allclose(
        fits["sel"].dose_response("w", values=[2], reference=1)["estimate"], fits["sel"].params["w"]
    )

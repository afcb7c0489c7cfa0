import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit
from sel_samples import iv_frame

import censjax as cj

IV = "y ~ [z ~ x]"


def discrete_design(n, seed):
    rng = np.random.default_rng(seed)
    x, (u, e) = 1.0 * (rng.random(n) < 0.6), rng.normal(size=(2, n))
    z = 1.0 * (x + u + e > 0)
    y = np.where(rng.random(n) < 0.25 + 0.65 * x, 1 + z + (4 - 3 * x) * u, np.nan)
    return pd.DataFrame({"y": y, "z": z, "x": x})


def test_a_mean_outside_the_hull_has_an_infinite_ratio():
    fit = cj.sel(lambda p, row: row["v"] - p["mean"], {"v": [1, 2, 3, 4, 5]}, given=[], start={"mean": 0.0})
    for value in (6, 5, -1e6):
        test = fit.lr_test({"mean": value})
        assert (test.statistic, test.pvalue) == (np.inf, 0) and "convex hull" in test.note
    ((low, high),) = fit.conf_set("mean", alpha=1e-6)
    assert 1 < low < 1.2 and high == pytest.approx(6 - low)


def test_weak_instruments_give_unbounded_and_split_sets():
    shapes = set()
    for seed in range(12):
        frame = iv_frame(300, seed).assign(x=lambda f: np.arange(300) % 2)
        frame[["y", "z"]] += 0.05 * seed * frame[["x"]].to_numpy() * [1, 1]
        frame["y"] += 0.3 * frame["x"] * (seed % 2)
        fit = cj.sel(IV, frame)
        pieces = fit.conf_set("z")
        shapes.add((len(pieces), int(np.isinf(pieces).sum())))
        for value in fit.params["z"] + np.array([-3e3, -20, -3, -1, -0.4, 0.4, 1, 3, 20, 3e3]):
            assert (fit.lr_test({"z": value}).pvalue > 0.05) == any(low <= value <= high for low, high in pieces)
        if len(pieces) == 2:
            assert "] and [" in fit.summary() and np.isinf(fit.conf_int(method="lr", terms="z")).all(axis=None)
    assert shapes == {(1, 0), (1, 2), (2, 2)}


def test_calibration_corrects_a_wide_bandwidth_and_clusters():
    frame = iv_frame(400)
    copies = pd.concat([frame] * 4).rename_axis("unit").reset_index()
    once, clustered = cj.sel(IV, frame, bandwidth=0.8), cj.sel(IV, copies, bandwidth=0.8, cluster="unit")
    width = np.ptp(once.conf_set("z"))
    assert width == pytest.approx(2 * 1.96 * once.bse["z"], rel=0.05)
    assert np.ptp(once.conf_set("z", calibrate=False)) > 3 * width
    np.testing.assert_allclose(clustered.conf_set("z"), once.conf_set("z"), atol=0.005 * width)


def test_joint_region_is_where_the_test_rejects():
    fit = cj.sel(IV + " + w0", iv_frame(controls=1))
    for _, point in fit.conf_region("z", "w0", alpha=0.1, points=6).iterrows():
        assert fit.lr_test(point.to_dict()).pvalue == pytest.approx(0.1, abs=1e-5)


def test_nonlinear_restrictions_and_pickling():
    fit = cj.sel(IV, iv_frame())
    ratio = fit.lr_test("z = 1.2 * Intercept", calibrate=False).statistic
    assert pickle.loads(pickle.dumps(fit)).lr_test("z / Intercept = 1.2", calibrate=False).statistic == pytest.approx(
        ratio
    )


def test_efficiency_bounds_match_the_known_ones():
    bounds = cj.sel(IV, discrete_design(400_000, 0)).efficiency_bounds().loc["z"]
    np.testing.assert_allclose(bounds[["validation", "full"]], [2389.66, 1824.98], rtol=0.05)


def test_first_stage_strength_matches_statsmodels():
    frame = iv_frame(controls=2)
    expected = smf.ols("z ~ x + w0 + w1", frame).fit(cov_type="HC0").f_test("x = 0, w1 = 0").fvalue
    assert cj.sel("y ~ w0 + [z ~ x + w1]", frame).first_stage()["z"] == pytest.approx(expected)


def test_specification_and_response_tests_have_size_and_power():
    fits = [cj.sel(IV, iv_frame(400, seed, response=lambda f: expit(2 - 2 * f["x"]))) for seed in range(60)]
    assert stats.kstest([fit.specification_test().pvalue for fit in fits], "uniform").pvalue > 0.01
    assert stats.kstest([fit.response_test().pvalue for fit in fits], "uniform").pvalue > 0.01
    curved = iv_frame(400).assign(y=lambda f: f["y"] + 4 * (f["x"] - 0.5) ** 2)
    assert cj.sel(IV, curved).specification_test().pvalue < 1e-4
    with pytest.raises(cj.OptionError, match="just identified"):
        cj.sel(IV, discrete_design(1000, 0)).specification_test()


def test_partial_effects_of_a_formula_and_a_function_follow_the_delta_method():
    frame = iv_frame(800, controls=1).assign(d=np.arange(800) % 2)
    fit = cj.sel("y ~ d + x + I(x**2) + d:x", frame, bandwidth=0.3)
    effects, b = fit.average_partial_effects(), fit.params
    by_row = b["x"] + 2 * b["I(x ** 2)"] * frame["x"] + b["d:x"] * frame["d"]
    slopes = np.array([0, 0, 1, 2 * frame["x"].mean(), 0.5])
    assert effects.loc["x", "estimate"] == pytest.approx(by_row.mean())
    assert effects.loc["d", "estimate"] == pytest.approx(b["d"] + b["d:x"] * frame["x"].mean())
    assert effects.loc["x", "std_error"] ** 2 == pytest.approx(
        slopes @ fit.cov_params() @ slopes + by_row.var() / 800, rel=0.02
    )

    def moment(p, row):
        return row["y"] - p @ jnp.array([1, row["d"], row["x"], row["x"] ** 2, row["d"] * row["x"]])

    function = cj.sel(moment, frame, given=["d", "x"], start=np.zeros(5), bandwidth=0.3)
    np.testing.assert_allclose(function.average_partial_effects(), effects, rtol=1e-5, atol=1e-9)


def test_partial_effects_average_over_the_missing_rows_too():
    frame = iv_frame(20_000).assign(y=lambda f: f["y"] + 0.2 * f["z"] ** 2)
    truth = 1 + 0.4 * frame["z"].mean()
    frame["z"] = frame["z"].where(np.random.default_rng(4).random(20_000) < expit(2 - 3 * frame["x"]))
    effect = cj.sel("y ~ [z + I(z**2) ~ x]", frame).average_partial_effects().loc["z"]
    assert abs(effect["estimate"] - truth) < 3 * effect["std_error"] < 0.15

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from causaldata import cps_mixtape
from samples import DATA, assert_same_fit, censored_arrays, censored_frame, integrated_loglik
from scipy import optimize, stats

import censjax as cj

BOUND = "y ~ cens(x, lower=0) + w0 + w1"
MIXED = "y ~ cens(x, lower=0, mixed=True) + w0 + w1"


def normal(formula, data, **options):
    return cj.mle(formula, data, dist="normal", **options)


def test_mixed_reference():
    """The expected values come from a separate maximisation with SciPy."""
    fit = normal(MIXED, pd.read_csv(DATA / "mixed.csv"))
    assert fit.params["x"] == pytest.approx(1.0099574, abs=1e-7)
    assert fit.bse["x"] == pytest.approx(0.0252949, abs=1e-7)
    assert fit.llf == pytest.approx(-8211.02295, abs=1e-5)
    assert list(fit.params.index) == ["Intercept", "x", "w0", "w1"]


def test_cps_earnings_reference():
    formula = "re78 ~ cens(re75, lower=0, upper=25243.55) + age + educ + black + hisp + marr"
    fit = normal(formula, cps_mixtape.load_pandas().data)
    assert fit.params["re75"] == pytest.approx(0.54256, abs=1e-5)
    assert fit.bse["re75"] == pytest.approx(0.0058, abs=5e-5)


def test_two_limits_and_separate_equations_match_scipy_on_quadrature():
    frame = censored_frame(300, lower=0, upper=1.5, independent=0.2)
    fit = normal("y ~ cens(x, lower=0, upper=1.5, mixed=True) + w0", frame, proxy="w0 + w1", censoring="1")
    y, x, side, W = censored_arrays(frame, 0, 1.5)

    def loss(p):
        law = (W @ p[3:6], *np.exp(p[6:8]), stats.norm.cdf(p[8]))
        return -integrated_loglik(y, x, side, p[0] + p[2] * W[:, 1], p[1], *law).sum()

    best = optimize.minimize(loss, np.array([1, 1, 0.5, 0.5, 0.5, -0.3, 0, 0, 0.8]), method="BFGS")
    parts = [fit.equations[name]["estimate"] for name in ("regressor", "scale", "censoring")]
    np.testing.assert_allclose(np.r_[fit.params, parts[0], np.log(parts[1]), parts[2]], best.x, atol=1e-4)
    assert fit.llf == pytest.approx(-best.fun, abs=1e-6)


@pytest.mark.parametrize(
    ("marker", "design"),
    [
        ("upper=1", {"upper": 1}),
        ("upper=1, mixed=True", {"upper": 1, "independent": 0.2}),
        ("lower=0, upper=2, mixed=True", {"lower": 0, "upper": 2, "independent": 0.2}),
    ],
)
def test_large_samples_recover_the_truth(marker, design):
    fit = normal(f"y ~ cens(x, {marker}) + w0 + w1", censored_frame(150_000, **design))
    assert np.abs((fit.params - [1, 1, 0.5, -0.5]) / fit.bse).max() < 3.5


def test_per_row_limits_with_a_flag_and_substituted_values():
    limits = np.random.default_rng(1).choice([-0.5, 0.0, 0.5], 1500)
    frame = censored_frame(lower=limits).assign(lod=limits)
    below = frame["x"] <= limits
    lab = frame.assign(below=below, x=frame["x"].mask(below), lod=frame["lod"].where(below))
    expected = normal("y ~ cens(x, lower=lod) + w0 + w1", frame)
    assert abs(expected.params["x"] - 1) < 3 * expected.bse["x"]
    for hidden_value in (np.nan, -9.0):
        flagged = lab.assign(x=lab["x"].fillna(hidden_value))
        assert_same_fit(normal("y ~ cens(x, lower=lod, flag=below) + w0 + w1", flagged), expected)


@pytest.mark.parametrize("mixed", [False, True])
def test_transforms_move_limits_and_swap_sides(mixed):
    frame = censored_frame(lower=0, upper=2, independent=0.2 * mixed)
    frame["level"] = np.exp(frame["x"])
    expected = normal(f"y ~ cens(x, lower=0, upper=2, mixed={mixed}) + w0 + w1", frame)
    marker = f"cens(level, lower=1, upper=exp(2), mixed={mixed})"
    rising = normal(f"y ~ log({marker}) + w0 + w1", frame)
    falling = normal(f"y ~ log(1 / {marker}) + w0 + w1", frame)
    assert_same_fit(rising, expected)
    assert falling.params["log(1 / level)"] == pytest.approx(-rising.params["log(level)"], rel=1e-8)
    assert falling.llf == pytest.approx(expected.llf)


def test_categorical_controls_equal_their_dummies():
    frame = censored_frame(lower=0).assign(region=np.resize(["n", "s", "w"], 1500))
    dummies = frame.assign(s=frame["region"] == "s", w=frame["region"] == "w")
    fit = normal("y ~ cens(x, lower=0) + C(region)", frame)
    assert list(fit.params.index) == ["Intercept", "x", "C(region)[T.s]", "C(region)[T.w]"]
    assert_same_fit(fit, normal("y ~ cens(x, lower=0) + s + w", dummies))


def test_no_intercept_is_respected():
    frame = censored_frame(20_000, lower=0)
    fit = normal("I(y - 1) ~ 0 + cens(x, lower=0) + w0 + w1", frame)
    assert np.abs((fit.params - [1, 0.5, -0.5]) / fit.bse).max() < 3.5


def test_nothing_censored_is_ols():
    frame = censored_frame()
    fit, ols = (
        normal("y ~ cens(x, lower=-99) + w0 + w1", frame),
        smf.ols("y ~ x + w0 + w1", frame).fit(cov_type="HC2"),
    )
    assert_same_fit(fit, ols)
    assert "No row of x is censored" in fit.summary()


def test_clusters_and_strata_follow_the_survey_formula():
    rng = np.random.default_rng(2)
    frame = censored_frame().assign(wt=rng.uniform(1, 5, 1500), psu=rng.integers(3, size=1500))
    frame["stratum"] = rng.integers(8, size=1500)
    frame.loc[frame["stratum"] == 7, "psu"] = 0
    fit = normal("y ~ cens(x, lower=-99) + w0 + w1", frame, weights="wt", cluster="psu", strata="stratum")

    wls = smf.wls("y ~ x + w0 + w1", frame, weights=frame["wt"]).fit()
    scores = pd.DataFrame(wls.model.exog).mul(wls.resid * frame["wt"], axis=0)
    totals = scores.groupby([frame["stratum"], frame["psu"]]).sum()
    spread = sum(
        len(t) * t.cov().to_numpy() if len(t) > 1 else t.to_numpy().T @ t.to_numpy() for _, t in totals.groupby(level=0)
    )
    inverse = wls.normalized_cov_params.to_numpy()
    np.testing.assert_allclose(fit.cov_params(), inverse @ spread @ inverse, rtol=1e-7)
    np.testing.assert_allclose(fit.conf_int()[1] - fit.params, stats.t.ppf(0.975, 22 - 8) * fit.bse)
    assert "grand mean" in fit.summary()


def test_doubling_a_weight_is_duplicating_the_row():
    frame = censored_frame(lower=0, independent=0.2).assign(wt=np.resize([1, 2], 1500), unit=np.arange(1500))
    repeated = frame.loc[frame.index.repeat(frame["wt"])]
    assert_same_fit(normal(MIXED, frame, weights="wt", cluster="unit"), normal(MIXED, repeated, cluster="unit"))


def test_hessian_errors_agree_with_the_sandwich_when_the_model_is_right():
    frame = censored_frame(50_000, lower=0)
    ratio = normal(BOUND, frame, cov_type="hessian").bse / normal(BOUND, frame).bse
    assert 0 < np.abs(ratio - 1).max() < 0.02


def test_boundary_returns_the_bound_only_fit():
    at_boundary = 0
    for seed in range(12):
        frame = censored_frame(800, seed, lower=0)
        mixed, bound = normal(MIXED, frame), normal(BOUND, frame)
        assert mixed.llf >= bound.llf - 1e-8
        if mixed.boundary:
            at_boundary += 1
            assert_same_fit(mixed, bound)
            assert "bound-only" in mixed.summary() and "censoring" not in mixed.equations
    assert 0 < at_boundary < 12


def test_a_dummy_that_separates_in_the_censoring_equation_is_named():
    frame = censored_frame(4000, lower=-1).assign(phone=np.resize([0, 1], 4000))
    frame.loc[(frame["phone"] == 0) & (np.random.default_rng(5).random(4000) < 0.3), "x"] = -1
    frame = frame[(frame["phone"] == 0) | (frame["x"] > -1) | (frame["y"] < -1)]
    fit = normal("y ~ cens(x, lower=-1, mixed=True) + w0 + w1", frame, censoring="phone")
    assert "by phone" in " ".join(fit.notes) and fit.mixed
    assert np.isfinite(fit.equations["censoring"].loc["Intercept", "std_error"])
    assert 0.01 < fit.bse["x"] < 0.04


@pytest.mark.parametrize("seed", range(3))
def test_units_and_row_order_change_nothing(seed):
    frame = censored_frame(seed=seed, lower=0, independent=0.2)
    formula = "y ~ cens(x, lower={}, mixed=True) + w0 + w1 + I(w1**2)"
    fit = normal(formula.format(0), frame)
    other = frame.assign(y=frame["y"] * 1e-6, x=frame["x"] * 1e4 + 1e6, w0=frame["w0"] + 2015, w1=frame["w1"] * 1e5)
    moved = normal(formula.format(1e6), other.sample(frac=1, random_state=seed))
    units = 1e6 * np.array([1e4, 1, 1e5, 1e10])
    np.testing.assert_allclose(moved.params.iloc[1:] * units, fit.params.iloc[1:], rtol=1e-8)
    np.testing.assert_allclose(moved.bse.iloc[1:] * units, fit.bse.iloc[1:], rtol=1e-8)


def test_a_32_bit_program_keeps_its_settings():
    assert not jax.config.jax_enable_x64
    fit = normal(BOUND, censored_frame(lower=0))
    assert not jax.config.jax_enable_x64 and fit.params.dtype == np.float64


def test_secant_steps_end_at_newtons_maximum(monkeypatch):
    frame, formula = censored_frame(120_000, lower=0), "y ~ cens(x, lower=0) + w0 + w1"
    newton = cj.mle(formula, frame, dist="normal")
    monkeypatch.setattr("censjax.runtime.likelihood.Likelihood._gradients_pay", lambda likelihood: True)
    np.testing.assert_allclose(cj.mle(formula, frame, dist="normal").tidy(), newton.tidy(), rtol=1e-6)

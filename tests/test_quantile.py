"""The default for a censored outcome, against linear programming, quadrature and simulated truth."""

import pickle

import jax
import numpy as np
import pytest
import statsmodels.formula.api as smf
from samples import assert_same_fit, censored_frame, skewed, with_survey
from scipy import integrate, stats

import censjax as cj
from censjax.core.likelihood.quantile import Window

FORMULA = "cens(y, lower=1) ~ truth + w0 + w1"
TRUTH = np.array([1, 1, 0.5, -0.5])
ERRORS = {
    "monotone": lambda e, w0: np.exp(0.5 * w0) * e,
    "U-shaped": lambda e, w0: (0.5 + 0.5 * w0**2) * e,
    "skewed": lambda e, w0: skewed(e, w0) - skewed(0.0, w0),
    "Cauchy": lambda e, w0: stats.cauchy.ppf(stats.norm.cdf(e)),
}


@pytest.mark.parametrize("level", [0.5, 0.8])
@pytest.mark.parametrize("high", [0.3, 2.0])
def test_the_objective_and_its_curvature_follow_from_the_score(level, high):
    width, grid = min(0.4, high / 2), np.linspace(-0.31, 2.3, 12)
    for y in np.array([0.0, 0.1, 0.55, 0.9, 1.0]) * high:

        def score(q, y=y):
            reach = np.clip(min(q, high - q), 0, width)
            return np.clip(y - q, -reach, reach) + (2 * level - 1) * reach

        window = Window.of({"y": y, "y_low": 0.0, "y_high": high, "bandwidth": 0.4, "step": 0.0})
        kinks = [0, width, high - width, high, y / 2, (high + y) / 2, y - width, y + width]
        areas = [integrate.quad(score, -1, q, points=kinks)[0] for q in grid]
        np.testing.assert_allclose(window.integral(grid, level) - window.integral(-1.0, level), areas, atol=1e-9)
        slopes = [(score(q - 1e-7) - score(q + 1e-7)) / 2e-7 for q in grid]
        np.testing.assert_allclose(window.curvature(grid, level), slopes, atol=1e-6)


@pytest.mark.parametrize("level", [0.25, 0.5])
def test_with_nothing_censored_it_is_the_usual_quantile_regression(level):
    frame = censored_frame(8000, bend_e=skewed)
    fit, exact = (
        cj.mle("y ~ truth + w0 + w1", frame, quantile=level),
        smf.quantreg("y ~ truth + w0 + w1", frame).fit(level),
    )
    assert (abs(fit.params - exact.params) < 0.7 * exact.bse).all()
    np.testing.assert_allclose(fit.bse, exact.bse, rtol=0.2)
    np.testing.assert_allclose(fit.predict(), exact.model.exog @ fit.params)


@pytest.mark.parametrize("name", ERRORS)
def test_the_default_finds_the_median_whatever_the_error(name):
    frame = censored_frame(8000, 1, bend_e=ERRORS[name])
    fit = cj.mle(FORMULA, frame)
    assert (fit.dist, fit.quantile, fit.nobs) == ("quantile", 0.5, 8000)
    assert (abs(fit.params - TRUTH) < 3 * fit.bse).all() and fit.bse.max() < 0.1
    assert min(test.pvalue for test in fit.normality_tests()) < 1e-6


@pytest.mark.parametrize("curve", [lambda w: 0.5 * w**2, np.abs])
def test_a_curve_that_the_formula_omits_leaves_the_other_slopes_alone(curve):
    frame = censored_frame(8000, 3).assign(y=lambda f: f["y"] + curve(f["w0"]))
    fit = cj.mle(FORMULA.replace("=1", "=2"), frame)
    assert (abs(fit.params - TRUTH) < 3 * fit.bse)[["truth", "w1"]].all() and fit.bse["truth"] < 0.04


def test_a_refit_keeps_the_curves():
    frame = censored_frame(2000, 3).assign(y=lambda f: f["y"] + 0.5 * f["w0"] ** 2)
    fit = cj.mle("cens(y, lower=2) ~ truth + w0", frame)
    with jax.enable_x64(True):
        found = fit.as_function()({name: frame[name].to_numpy() for name in ("y", "truth", "w0")})
    assert fit._fit.likelihood.curves and float(found.params["truth"]) == pytest.approx(fit.params["truth"], rel=1e-5)


def test_a_curve_that_the_formula_holds_keeps_its_coefficients():
    frame = censored_frame(8000, 3).assign(square=lambda f: f["w0"] ** 2, y=lambda f: f["y"] + 0.3 * f["w0"] ** 2)
    fit = cj.mle(FORMULA + " + square", frame)
    assert (abs(fit.params - [*TRUTH, 0.3]) < 3 * fit.bse).all() and fit.bse["square"] < 0.03


def test_its_errors_match_its_spread():
    frames = (with_survey(censored_frame(1000, seed, bend_e=ERRORS["monotone"])) for seed in range(120))
    fits = [cj.mle("cens(y, lower=0.5) ~ truth + w0 + w1", frame, weights="wt", cluster="psu") for frame in frames]
    scores = np.array([(fit.params - TRUTH) / fit.bse for fit in fits])
    assert np.abs(scores.mean(axis=0)).max() < 0.3 and np.abs(scores.std(axis=0) - 1).max() < 0.22


def test_heavy_censoring_moves_the_quantile_away_from_the_limit():
    frame = censored_frame(4000).assign(noise=lambda f: f.eval("y - 1 - truth - 0.5 * w0 + 0.5 * w1"))
    fit = cj.mle("cens(noise, lower=0.7) ~ w0", frame)
    assert fit.quantile > 0.75 and f"{fit.quantile} quantile regression" in repr(cj.table(fit))
    assert (abs(fit.params - [stats.norm.ppf(fit.quantile), 0]) < 3 * fit.bse).all()
    assert abs(fit.predict().mean()) < 0.15 and fit.hausman_test(["Intercept", "w0"]).df == 1

    mirrored = cj.mle("cens(noise, upper=-0.7) ~ w0", frame.assign(noise=-frame["noise"]))
    np.testing.assert_allclose([1 - mirrored.quantile, *-mirrored.params], [fit.quantile, *fit.params], rtol=1e-6)
    with pytest.raises(cj.IdentificationError, match=r"0\.5 quantile of noise inside"):
        cj.mle("cens(noise, lower=0.7) ~ w0", frame, quantile=0.5)


def test_two_limits_that_differ_by_row_and_a_censored_regressor():
    frame = censored_frame(8000, 2, lower=0, bend_e=ERRORS["monotone"]).assign(floor=np.arange(8000) % 3)
    fit = cj.mle("cens(y, lower=floor, upper=floor + 3) ~ cens(x, lower=0) + w0 + w1", frame)
    assert fit.quantile == 0.5 and fit.nobs == (frame["x"] > 0).sum()
    assert (abs(fit.params - TRUTH) < 3 * fit.bse).all()


def test_the_rule_follows_what_is_known_of_the_limits():
    frame = censored_frame().assign(floor=np.arange(1500) % 2)

    def as_text(limit):
        return frame.assign(y=np.where(frame["y"] <= limit, "<" + limit.astype(str), frame["y"].astype(str)))

    assert_same_fit(cj.mle("cens(y) ~ truth + w0 + w1", as_text(0 * frame["floor"] + 1)), cj.mle(FORMULA, frame))
    for formula, data, reason in (
        ("cens(y) ~ truth + w0 + w1", as_text(frame["floor"]), "known only where"),
        (FORMULA, frame.head(40), "too few rows"),
    ):
        fit = cj.mle(formula, data)
        assert fit.quantile is None and reason in fit.reason
        with pytest.raises(cj.IdentificationError, match=reason):
            cj.mle(formula, data, quantile=0.1)


def test_a_rounded_outcome_keeps_its_slopes():
    frame = censored_frame(8000)
    fit = cj.mle("cens(y, lower=0) ~ truth + w0 + w1", frame.assign(y=frame["y"].round()))
    assert (abs(fit.params - TRUTH) < 3.5 * fit.bse).all()
    groups, exact = (
        cj.mle("cens(y, lower=0) ~ I(w0 > 0)", frame.assign(y=y)) for y in (frame["y"].round(), frame["y"])
    )
    assert (abs(groups.params - exact.params) < 3 * exact.bse).all() and (groups.bse > exact.bse / 2).all()


def test_a_heap_at_the_quantile_is_pointed_out():
    frame = censored_frame(4000)
    hours = (30 + 10 * frame["y"]).round().mask(frame.index % 3 > 0, 40)
    fit = cj.mle("cens(hours, lower=0) ~ w0", frame.assign(hours=hours))
    np.testing.assert_allclose(fit.params, [40, 0], atol=0.5)
    assert "share one value" in fit.notes[-1] and not cj.mle(FORMULA, frame).notes


def test_weights_count_as_copies_of_rows():
    frame = censored_frame(3000, bend_e=skewed).assign(wt=lambda f: 1 + 3 * (f["y"] > 2), psu=np.arange(3000))
    fit, copies = (
        cj.mle(FORMULA, frame, weights="wt"),
        cj.mle(FORMULA, frame.loc[frame.index.repeat(frame["wt"])], cluster="psu"),
    )
    assert (abs(fit.params - copies.params) < 0.5 * fit.bse).all()
    np.testing.assert_allclose(fit.bse, copies.bse, rtol=0.15)
    assert abs(fit.params - cj.mle(FORMULA, frame).params).max() > 5 * fit.bse.max()


def test_its_members_work_and_name_their_law():
    frame = censored_frame(3000)
    fit, tobit = pickle.loads(pickle.dumps(cj.mle(FORMULA, frame))), cj.mle(FORMULA, frame, dist="normal")
    copies, predictions, hidden = fit.impute(1), fit.predict(frame.drop(columns="y")), frame["y"] <= 1
    assert copies.attrs["law"] == predictions.attrs["law"] == fit.equations["scale"].attrs["law"] == "normal"
    assert stats.ks_2samp(copies[1][hidden], frame["y"][hidden]).pvalue > 0.01
    np.testing.assert_allclose(predictions, np.c_[np.ones(3000), frame[["truth", "w0", "w1"]]] @ fit.params, atol=1e-9)
    np.testing.assert_allclose(fit.marginal_effects()[["estimate", "std_error"]].T, [fit.params[1:], fit.bse[1:]])
    np.testing.assert_allclose(fit.conf_int(method="lr"), fit.conf_int(), atol=0.5 * fit.bse.max())
    draws = fit.bootstrap(100)
    assert draws.notna().all(axis=None) and (abs(draws.std() / fit.bse - 1) < 0.3).all()
    np.testing.assert_allclose(np.linalg.norm(fit.influence(), axis=0), fit.bse, rtol=0.02)
    np.testing.assert_allclose(cj.mle(FORMULA, frame, cov_type="hessian").bse, fit.bse, rtol=0.2)
    for summary in (fit.summary(), tobit.summary()):
        assert all(f"{own.params['truth']:.4f}" in summary for own in (fit, tobit)) and "a normal error" in summary
    assert "These tests pass" in fit.summary() and not jax.config.jax_enable_x64


def test_a_stream_and_devices_give_the_same_fit(tmp_path):
    frame = with_survey(censored_frame(5000, bend_e=skewed))
    frame.to_parquet(path := tmp_path / "rows.parquet", row_group_size=1500)
    design = {"weights": "wt", "cluster": "psu"}
    whole = cj.mle(FORMULA, frame, **design)
    assert_same_fit(cj.mle(FORMULA, cj.stream(path, part_rows=1500), **design), whole, 1e-6)
    assert_same_fit(cj.mle(FORMULA, frame, devices="local", **design), whole, 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantile": 50}, cj.OptionError, "between 0 and 1"),
        ({"quantile": "median"}, cj.OptionError, "between 0 and 1"),
        ({"quantile": 0.5, "dist": "normal"}, cj.OptionError, "assumes no law"),
        ({"quantile": 0.5, "family": "poisson"}, cj.IdentificationError, "models a mean"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cj.mle(FORMULA, censored_frame().assign(y=lambda f: f["y"].round().abs()), **options)

"""Effects and offsets in fits that are not least squares."""

import itertools

import numpy as np
import pandas as pd
import pytest
from design_samples import assert_matches, panel_frame, survey_frame
from samples import assert_same_fit
from scipy import optimize, special

import censjax as cj

PANEL, SURVEY = panel_frame(), survey_frame()
RIGHT = "cens(x, upper=1) + w"
TRUTH = pd.Series({"x": 1.0, "w": -0.5})


def assert_near(fit, truth=TRUTH):
    assert (abs(fit.params - truth) < 3 * fit.bse).all(), fit


def test_the_conditional_logit_matches_clogit():
    fit = cj.mle(f"sick ~ {RIGHT} | person + year", PANEL, family="logit", cov_type="hessian")
    assert [fit.llf] == pytest.approx(assert_matches(fit, "conditional logit")["df"])
    large = cj.mle("sick ~ x + w | year", PANEL, family="logit", offset="z / 2", cov_type="hessian")
    assert_matches(large, "conditional logit, large groups")
    assert "odds ratio" in fit.summary(exponentiate=True) and 0 < fit.lr_test("x = 1").pvalue < 1
    with pytest.raises(cj.OptionError, match="cannot predict"):
        fit.predict()


def test_the_conditional_logit_is_the_sum_over_all_arrangements():
    frame = PANEL[:200].assign(
        wt=1.0 + PANEL["person"] % 3, x=PANEL["x"].mask(PANEL.index % 40 == 0, 30 * PANEL["sick"])
    )
    fit = cj.mle("sick ~ x + w | person", frame, family="logit", weights="wt", cov_type="HC0")
    scores = []
    for _, group in frame.groupby("person"):
        design, cases = group[["x", "w"]].to_numpy(), int(group["sick"].sum())
        sums = np.array([design[list(own)].sum(axis=0) for own in itertools.combinations(range(len(group)), cases)])
        scores += [group["wt"].iloc[0] * (group["sick"] @ design - special.softmax(sums @ fit.params) @ sums)]
    np.testing.assert_allclose(np.sum(scores, axis=0), 0, atol=1e-6)
    influence = fit.influence().groupby(frame["person"]).sum()
    scores = np.array(scores)[influence.index]
    np.testing.assert_allclose(scores @ np.linalg.lstsq(scores, influence)[0], influence, atol=1e-8)


def test_dummies_for_pairs_get_the_conditional_logit():
    frame = panel_frame(people=450, periods=2, kept=1)
    fit = cj.mle("sick ~ x + w + C(person)", frame, family="logit")
    assert_near(fit)
    assert_same_fit(fit, cj.mle("sick ~ x + w | person", frame, family="logit"))
    assert "would bias this fit" in fit.notes[-1]


def test_counts_and_large_groups_match_fixest():
    fit = cj.mle(f"count ~ {RIGHT} | person + year", PANEL, family="poisson", offset="log(years)")
    assert [fit.df_inference, fit.nobs] == assert_matches(fit, "effects, poisson", 1e-5)["df"]
    used = PANEL.loc[fit.influence().index]
    for means in (fit.predict().dropna(), fit.predict(used)):
        np.testing.assert_allclose((used["count"] - means).groupby(used["person"]).sum(), 0, atol=1e-7)
    np.testing.assert_allclose(fit.conf_int(method="lr", terms="w"), fit.conf_int(terms="w"), rtol=0.03)
    # fixest takes a probit's expected information, and censjax its observed one.
    probit = cj.mle(f"sick ~ {RIGHT} | firm + year", PANEL, family="probit", cluster="firm")
    assert_matches(probit, "large groups, probit", 0.06)
    plain, dummies = (
        cj.mle(f"sick ~ x + w {end}", PANEL, family="probit", cov_type="HC0") for end in ("| year", "+ C(year)")
    )
    np.testing.assert_allclose(plain.bse, dummies.bse[["x", "w"]], rtol=1e-5)


def test_a_probit_in_groups_of_twenty_is_corrected_for_bias():
    frame = panel_frame(people=1000, periods=20, kept=1)
    fit = cj.mle("I(1 * (y > 0)) ~ x + w | person + year", frame, family="probit")
    assert_near(fit)
    assert "corrected for bias" in fit.title and fit.bse["x"] < 0.02


def test_a_top_coded_outcome_in_pairs_is_consistent():
    frame = panel_frame(people=6000, periods=2, kept=1)
    noise = np.random.default_rng(0).exponential(size=len(frame)) * np.exp(frame["own"] / 3)
    frame = frame.assign(y=frame["y"] + noise, top=1.5 + frame["year"] % 2)
    compared = cj.compare("cens(y, lower=-2, upper=top) ~ x + w | person + year", frame)
    assert_near(compared["mle"])
    assert compared["naive"].params["x"] < 0.7 and "trimmed least squares" in compared["mle"].summary()


def test_trimmed_least_squares_minimise_honores_sum_over_pairs():
    frame = PANEL.assign(y=PANEL["y"].clip(lower=0))
    pairs = frame.merge(frame, on="person").query("year_x < year_y")
    first, second, size = (
        pairs["y_x"].to_numpy(),
        pairs["y_y"].to_numpy(),
        pairs["person"].map(frame["person"].value_counts()),
    )
    gaps = pairs[["x_x", "w_x"]].to_numpy() - pairs[["x_y", "w_y"]].to_numpy()

    def loss(slopes):
        d = gaps @ slopes
        beyond = np.where(d <= -second, first**2 - 2 * first * (second + d), second**2 - 2 * second * (first - d))
        return np.where((-second < d) & (d < first), (first - second - d) ** 2, beyond) @ (1 / size)

    fit = cj.mle("cens(y, lower=0) ~ x + w | person", frame)
    np.testing.assert_allclose(fit.params, optimize.minimize(loss, [0.0, 0.0]).x, rtol=1e-5)
    barely = cj.mle(f"cens(y, lower={PANEL['y'].min()}) ~ x + w | person + year", PANEL, weights="wt")
    plain = cj.ols("y ~ x + w | person + year", PANEL, weights="wt")
    np.testing.assert_allclose([barely.params, barely.bse], [plain.params, plain.bse], rtol=0.02)


def test_large_groups_get_dummies_in_any_fit():
    found, written = (cj.mle(f"y ~ {RIGHT} {end}", PANEL, dist="normal") for end in ("| year", "+ C(year)"))
    assert_same_fit(found, written)


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        (
            "cens(y, upper=1) ~ x + C(person)",
            {"dist": "normal"},
            "120 levels with 5.. rows each, and this fit needs 30",
        ),
        ("cens(y, upper=1) ~ x | person", {"quantile": 0.5}, "needs 30"),
        ("y ~ x | person", {"quantile": 0.5}, "needs 30"),
        (f"y ~ {RIGHT} | person", {"dist": "normal"}, "needs 30"),
        ("r ~ w + [cens(q, upper=1) ~ z] | person", {}, "needs 30"),
        ("cens(count, upper=3) ~ x | person", {"family": "poisson"}, "needs 30"),
        ("sick ~ x + C(person)", {"family": "probit"}, 'Use family="logit"'),
        ("sick ~ x | person", {"family": "logit", "weights": "wt"}, "one weight a level"),
        ("cens(y, upper=1) ~ x | person", {"cluster": "firm"}, "whole levels"),
        ("sick ~ x + sure | person", {"family": "logit"}, "'sure' predicts the outcome perfectly"),
        ("count ~ x + none | person", {"family": "poisson"}, "'none' predicts the outcome"),
        ("count ~ x", {"family": "poisson", "offset": "log(count)"}, "cannot also be a regressor"),
        ("count ~ x", {"family": "poisson", "offset": "log(years - 1)"}, "undefined"),
        ("count ~ x", {"family": "poisson", "offset": "C(year)"}, "one number for each row"),
        ("count ~ x", {"family": "poisson", "offset": PANEL["years"]}, "column or a formula"),
        ("y ~ x", {"offset": "cens(w, upper=1)"}, "cannot be censored"),
    ],
    ids=lambda value: value if isinstance(value, str) and "~" in value else "",
)
def test_a_fit_that_would_mislead_is_refused(formula, options, words):
    with pytest.raises(cj.CensjaxError, match=words):
        cj.mle(formula, PANEL.eval("sure = sick * (w > 1)\nnone = (count == 0) & (w > 1)"), **options)


def test_an_offset_matches_r_and_serves_predictions():
    design = {"weights": "wt", "cluster": "psu", "strata": "stratum"}
    fit = cj.mle("count ~ cens(x, lower=0) + w", SURVEY, family="poisson", offset="log(years)", **design)
    assert_matches(fit, "offset")
    assert list(fit.as_function()(SURVEY).params.values()) == pytest.approx(list(fit.params))
    new = pd.DataFrame({"x": 1.0, "w": 0.0, "years": [1.0, 10.0]})
    np.testing.assert_allclose(fit.predict(new), new["years"] * np.exp(fit.params["Intercept"] + fit.params["x"]))


@pytest.mark.parametrize("dist", ["normal", "flexible"])
def test_an_offset_along_a_control_moves_only_its_coefficient(dist):
    moved, plain = (
        cj.mle("count ~ cens(x, lower=0) + w", SURVEY, family="poisson", dist=dist, offset=offset)
        for offset in ("12 + 2 * w", "0 * w")
    )
    np.testing.assert_allclose(plain.params - moved.params, [12, 0, 2], atol=1e-4)
    np.testing.assert_allclose([*plain.bse, *plain.predict()], [*moved.bse, *moved.predict()], rtol=1e-3)


def test_a_linear_model_takes_its_offset_from_the_outcome():
    for fit in (cj.mle, cj.ols, cj.sel):
        found, written = fit("y ~ x", SURVEY, offset="z + w"), fit("I(y - z - w) ~ x", SURVEY)
        np.testing.assert_allclose([*found.params, *found.residuals(SURVEY)], [*written.params, *written.residuals()])
    found = cj.mle("cens(y, upper=3) ~ x", SURVEY, offset="w", dist="normal")
    assert_same_fit(found, cj.mle("cens(y, upper=top) ~ x", SURVEY.eval("top = 3 - w\ny = y - w"), dist="normal"))


def test_a_dummy_that_was_dropped_for_separation_is_not_ignored_in_new_rows():
    frame = SURVEY.assign(rare=1.0 * ((SURVEY["sick"] == 1) & (SURVEY["age"] > 85)))
    fit = cj.mle("sick ~ cens(x, lower=-1) + rare + w", frame, family="logit")
    pd.testing.assert_series_equal(fit.predict(frame), fit.predict())
    assert fit.predict(frame).isna().tolist() == (frame["rare"] == 1).tolist()

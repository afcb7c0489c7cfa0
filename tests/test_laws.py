"""The default's choice of law, the other laws and the tests on them."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import statsmodels.formula.api as smf
from causaldata import cps_mixtape
from samples import (
    assert_same_fit,
    bimodal,
    censored_arrays,
    censored_frame,
    heteroskedastic,
    integrated_loglik,
    skewed,
    with_survey,
)
from scipy import special, stats

import censjax as cj
from censjax.core.likelihood.laws import LAWS
from censjax.core.likelihood.laws.law import Components, Law

BOUND = "y ~ cens(x, lower=0) + w0 + w1"
MIXED = "y ~ cens(x, lower=0, mixed=True) + w0 + w1"
TRUTH = np.array([1, 1, 0.5, -0.5])


def test_the_free_law_is_complete_cases():
    frame = with_survey(censored_frame(lower=0))
    seen = frame[frame["x"] > 0]
    expected = smf.wls("y ~ x + w0 + w1", seen, weights=seen["wt"]).fit(cov_type="HC2")
    assert_same_fit(cj.mle(BOUND, frame, dist="free", weights="wt"), expected)
    free, plain = cj.mle(BOUND, frame, dist="free"), smf.ols("y ~ x + w0 + w1", seen).fit()
    ratio = plain.compare_lr_test(smf.ols("y ~ x + w0", seen).fit())[0]
    assert (free.llf, free.lr_test("w1 = 0", calibrate=False).statistic) == pytest.approx((plain.llf, ratio))


@pytest.mark.parametrize("options", [{}, {"weights": "wt", "cluster": "psu"}])
@pytest.mark.parametrize("formula", [BOUND, MIXED])
def test_the_default_is_complete_cases_with_the_normal_estimate_beside_it(formula, options):
    frame = with_survey(censored_frame(3000, 3, lower=0, independent=0.2 * (formula == MIXED)))
    fit, normal = (cj.mle(formula, frame, dist=dist, **options) for dist in ("auto", "normal"))
    assert fit.dist == "free"
    assert_same_fit(fit, cj.ols(formula, frame, **options))
    np.testing.assert_allclose(fit.conf_int(method="lr"), fit.conf_int(), atol=0.1 * fit.bse.max())
    assert min(test.pvalue for test in fit.normality_tests()) > 1e-3
    for shown in (fit.summary(), normal.summary()):
        assert "Hausman" in shown and all(f"{f.params['x']:.4f}" in shown for f in (fit, normal))


@pytest.mark.parametrize(
    ("departure", "cause"),
    [
        ({"bend_v": skewed}, "a normal law for x"),
        ({"bend_v": bimodal}, "a normal law for x"),
        ({"bend_v": heteroskedastic}, "the variance of x"),
        ({"bend_v": lambda v, w0: v + 0.3 * w0**2}, "a linear mean for x"),
        ({"bend_e": skewed}, "a normal error"),
        ({"bend_e": heteroskedastic}, "the error's variance"),
    ],
)
def test_each_departure_is_named_and_gets_complete_cases(departure, cause):
    frame = censored_frame(4000, lower=0, **departure)
    fit = cj.mle(BOUND, frame)
    assert fit.dist == "free" and cause in [test.hypothesis for test in fit.normality_tests() if test.pvalue < 1e-4]
    assert_same_fit(fit, cj.ols(BOUND, frame))


def test_the_default_is_not_misled_by_cps_earnings():
    formula = "re78 ~ cens(re75, lower=0, upper=25243.55) + age + educ + black + hisp + marr"
    fit = cj.mle(formula, cps_mixtape.load_pandas().data)
    assert (fit.params["re75"], fit.bse["re75"]) == pytest.approx((0.662, 0.011), abs=5e-4)
    assert fit.hausman_test().pvalue < 1e-10 and "0.5426" in fit.summary()


def test_the_default_needs_neither_tests_nor_censored_rows():
    frame = with_survey(censored_frame(lower=0), clusters=4)
    assert "Score test of the error's variance" in cj.mle(BOUND, frame, cluster="psu").summary()
    uncensored = cj.mle("y ~ cens(truth, lower=-99) + w0 + w1", frame)
    assert_same_fit(uncensored, smf.ols("y ~ truth + w0 + w1", frame).fit(cov_type="HC2"))


def test_the_tests_of_the_law_have_their_reference_distributions():
    frames = (with_survey(censored_frame(1000, seed, lower=0)) for seed in range(150))
    fits = [cj.mle(BOUND, frame, weights="wt") for frame in frames]
    pvalues = np.array([[test.pvalue for test in (fit.hausman_test(), *fit.normality_tests())] for fit in fits])
    assert stats.kstest(pvalues, "uniform").pvalue.min() > 1e-3
    boundary = np.array([fit.independent_censoring_test().pvalue for fit in fits[:60]])
    assert (boundary < 0.05).mean() < 0.12 and 0.35 < (boundary == 1).mean() < 0.85


def test_the_boundary_test_is_half_the_tail_of_the_likelihood_ratio():
    frame = censored_frame(lower=0, independent=0.05)
    ratio = 2 * (cj.mle(MIXED, frame, dist="normal", censoring="1").llf - cj.mle(BOUND, frame, dist="normal").llf)
    for formula, options in ((BOUND, {}), (MIXED, {"censoring": "1"})):
        fit = cj.mle(formula, frame, dist="normal", **options)
        test = fit.independent_censoring_test()
        assert (test.statistic, test.pvalue) == pytest.approx((ratio, stats.chi2.sf(ratio, 1) / 2), rel=1e-5)
    assert "Boundary test" in fit.summary()


def test_the_choice_and_its_tests_do_not_depend_on_units_or_order():
    frame = censored_frame(lower=0)
    other = frame.assign(y=frame["y"] * 1e-4, x=frame["x"] * 1e3, w0=frame["w0"] + 2015).sample(frac=1, random_state=0)
    first, second = (
        [t.statistic for t in (fit.hausman_test(), *fit.normality_tests())]
        for fit in (cj.mle(BOUND, frame), pickle.loads(pickle.dumps(cj.mle(BOUND, other))))
    )
    np.testing.assert_allclose(first, second, rtol=1e-5)


def test_a_mixture_recovers_a_bimodal_regressor_and_matches_quadrature():
    frame = censored_frame(4000, lower=0, bend_v=bimodal)
    fit = cj.mle(BOUND, frame, dist="mixture", components=2)
    assert np.abs((fit.params - TRUTH) / fit.bse).max() < 3
    assert abs(cj.mle(BOUND, frame, dist="normal").params["x"] - 1) > 5 * fit.bse["x"]
    np.testing.assert_allclose(fit.conf_int(method="lr", terms="x"), fit.conf_int(terms="x"), atol=0.1 * fit.bse["x"])

    y, x, side, W = censored_arrays(frame, 0)
    theta, (sigma_e, sigma_v), parts = (fit.equations[n]["estimate"] for n in ("regressor", "scale", "components"))
    beta, controls = fit.params["x"], W @ fit.params.drop("x")
    each = [
        np.log(parts[f"weight_{k}"])
        + integrated_loglik(y, x, side, controls, beta, W @ theta + parts[f"mean_{k}"], sigma_e, parts[f"sd_{k}"])
        for k in (1, 2)
    ]
    assert fit.llf == pytest.approx(special.logsumexp(each, axis=0).sum(), abs=1e-6)
    assert min(parts["weight_1"], parts["weight_2"]) == pytest.approx(0.3, abs=0.04)
    moments = [parts[f"weight_{k}"] * (parts[f"mean_{k}"] ** 2 + parts[f"sd_{k}"] ** 2) for k in (1, 2)]
    assert sigma_v == pytest.approx(np.sqrt(sum(moments)))
    hidden = frame["x"] == 0
    assert abs((fit.expected_regressor() - frame["truth"])[hidden].mean()) < 0.05


def test_a_mixture_is_found_although_a_subsample_misleads(monkeypatch):
    # The first block gets one of the four rows, whose variance can then shrink to nothing.
    monkeypatch.setattr("censjax.estimators.censored.fitting._TRIAL_ROWS", 4096)
    frame = censored_frame(9000, lower=0, bend_v=bimodal).assign(rare=0.0)
    frame.loc[frame.index[frame["x"] > 0][[0, 1, 3, 5]], "rare"] = 1.0
    fit = cj.mle(f"{BOUND} + rare", frame, dist="mixture", components=2, error_variance="rare")
    assert abs(fit.params["x"] - 1) < 3 * fit.bse["x"] < 0.06


@dataclass(frozen=True)
class Contaminated(Law):
    """A tenth of the disturbances have a wider law, by a ratio whose log is the one trait."""

    name, title = "contaminated", "contaminated normal law"

    def trait_count(self, variables):
        return self.size - 1

    def components(self, traits, variables):
        return Components(np.log([0.9, 0.1]), [0.0] * variables, [traits[0] * np.arange(2)] * variables)

    def candidates(self):
        return [Contaminated(2)]

    def starts(self, smaller, variables):
        yield np.ones(1), np.zeros(variables)


def test_a_new_law_is_one_object(monkeypatch):
    def contaminated(normal, w0):
        return normal * np.where(np.arange(len(normal)) % 10, 1, 3)

    monkeypatch.setitem(LAWS, "contaminated", Contaminated())
    for formula, bend, title in (
        (BOUND, "bend_v", "components"),
        ("cens(y, lower=0) ~ truth + w0 + w1", "bend_e", "error_components"),
    ):
        fit = cj.mle(formula, censored_frame(4000, lower=0, **{bend: contaminated}), dist="contaminated")
        assert np.abs((fit.params - TRUTH) / fit.bse).max() < 3 and fit.impute(1).notna().all(axis=None)
        np.testing.assert_allclose(fit.equations[title]["estimate"][["sd_1", "sd_2"]], [1, 3], rtol=0.1)


def test_the_bic_keeps_one_component_for_normal_data():
    frame = censored_frame(lower=0)
    fit = cj.mle(BOUND, frame, dist="mixture")
    assert fit.components == 1
    assert_same_fit(fit, cj.mle(BOUND, frame, dist="normal"))


def test_modelled_variances_recover_the_truth_and_match_quadrature():
    frame = censored_frame(6000, lower=0, bend_v=heteroskedastic, bend_e=lambda e, w0: 2 * np.exp(-0.2 * w0) * e)
    fit = cj.mle(BOUND, frame, dist="normal", regressor_variance="w0", error_variance="w0")
    assert min(test.pvalue for test in fit.normality_tests()) > 1e-3
    # This sample's slope is low under every estimator, so the yardstick is the fit to its true regressor.
    uncensored = smf.wls("y ~ truth + w0 + w1", frame, weights=np.exp(0.4 * frame["w0"])).fit()
    assert np.abs((fit.params - uncensored.params.to_numpy()) / fit.bse).max() < 3
    theta, log_e, log_v = (fit.equations[n]["estimate"] for n in ("regressor", "error_log_sd", "regressor_log_sd"))
    np.testing.assert_allclose([*log_e, *log_v], [np.log(2), -0.2, 0, 0.3], atol=0.04)
    y, x, side, W = censored_arrays(frame, 0)
    sigmas = np.exp(W[:, :2] @ log_e), np.exp(W[:, :2] @ log_v)
    rows = integrated_loglik(y, x, side, W @ fit.params.drop("x"), fit.params["x"], W @ theta, *sigmas)
    assert fit.llf == pytest.approx(rows.sum(), abs=1e-3)


def test_sensitivity_to_the_floor_is_refitting():
    frame = censored_frame(lower=0)
    table = cj.sensitivity(BOUND, frame, lower=[0, 0.5])
    for floor, row in table.iterrows():
        formula = f"y ~ cens(x, lower={floor}) + w0 + w1"
        expected = [cj.mle(formula, frame, dist=dist).params["x"] for dist in ("auto", "normal", "free")]
        assert list(row[["estimate", "normal", "complete_case"]]) == pytest.approx(expected)
    with pytest.raises(cj.DataError, match="true values"):
        cj.sensitivity(BOUND, frame, lower=[-1])


def test_a_fixed_chance_of_independent_censoring_meets_the_estimated_one():
    frame = censored_frame(lower=0, independent=0.2)
    fits = cj.mle(BOUND, frame, dist="normal"), cj.mle(MIXED, frame, dist="normal", censoring="1")
    chance = stats.norm.sf(fits[1].equations["censoring"]["estimate"].item())
    table = cj.sensitivity(MIXED, frame, independent=[0, chance])
    np.testing.assert_allclose(table[["normal", "normal_llf"]], [(f.params["x"], f.llf) for f in fits], rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (cj.mle, {"dist": "gamma"}, "dist must be"),
        (cj.mle, {"components": 2}, "mixture"),
        (cj.mle, {"dist": "mixture", "components": 9}, "components must be"),
        (cj.sensitivity, {}, "exactly one"),
        (cj.sensitivity, {"independent": [1.0]}, "probabilities"),
        (cj.sensitivity, {"lower": ["a"]}, "finite numbers"),
    ],
)
def test_bad_options(call, options, message):
    with pytest.raises(cj.OptionError, match=message):
        call(BOUND, censored_frame(lower=0), **options)

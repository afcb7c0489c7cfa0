"""Models that combine the engine's parts, against statsmodels, closed forms and simulated truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from formulaic import model_matrix
from joint_samples import CASES, A, B, population
from samples import assert_same_fit, bimodal, censored_frame, heteroskedastic
from scipy import optimize, stats

import censjax as cj

FRAME = population(1500).assign(g=np.arange(1500) % 4, psu=np.arange(1500) // 5)
TOBIT = "cens(y, lower=0.5) ~ truth + w0 + w1"


@pytest.mark.parametrize(
    ("outcome", "family", "model"),
    [("y", "gaussian", smf.ols), ("logit", "logit", smf.logit), ("probit", "probit", smf.probit)],
)
def test_a_formula_with_no_marker_is_the_usual_model(outcome, family, model):
    fit = cj.mle(f"{outcome} ~ a + w", FRAME, family=family, cov_type="HC0")
    expected = model(f"{outcome} ~ a + w", FRAME).fit(cov_type="HC0", **{"disp": 0} if outcome != "y" else {})
    assert_same_fit(fit, expected, 1e-7)
    np.testing.assert_allclose([fit.llf, *fit.predict()], [expected.llf, *expected.predict()], rtol=1e-7)
    assert fit.dist == "none" and "ensored" not in fit.summary()


@pytest.mark.parametrize("right", ["{a} * w + {b}", "{a} + I({a} ** 2) + C(g)", "a + w"])
def test_ols_takes_any_regressors(right):
    marked, plain = right.format(a=A, b=B), "y ~ " + right.format(a="a", b="b")
    seen = ((FRAME["a"] < 0.7) | ("{a}" not in right)) & ((FRAME["b"] > -0.6) | ("{b}" not in right))
    recorded = FRAME.assign(a=FRAME["a"].clip(upper=0.7), b=FRAME["b"].clip(-0.6)) if "{" in right else FRAME
    for method, frame in (("complete_case", FRAME[seen]), ("naive", recorded)):
        fit, expected = (
            cj.ols(f"y ~ {marked}", FRAME, method=method, cov_type="HC0"),
            smf.ols(plain, frame).fit(cov_type="HC0"),
        )
        names = fit.params.index
        np.testing.assert_allclose([fit.params, fit.bse], [expected.params[names], expected.bse[names]], rtol=1e-8)
        assert fit.nobs == len(frame)


def test_an_exact_endogenous_regressor_gives_iv_and_the_control_function():
    ones, (d, w, z, y) = np.ones(1500), FRAME[["d", "w", "z", "y_endogenous"]].T.to_numpy()
    regressors, instruments = np.c_[ones, w, d], np.c_[ones, w, z]
    linear, inverse = cj.mle("y_endogenous ~ w + [d ~ z]", FRAME), np.linalg.inv(instruments.T @ regressors)
    estimates = inverse @ instruments.T @ y
    errors = np.linalg.norm(inverse @ instruments.T * (y - regressors @ estimates), axis=1)
    np.testing.assert_allclose([linear.params, linear.bse], [estimates, errors], rtol=1e-6)

    # Just identified, the likelihood's estimates are those of Rivers and Vuong's two steps.
    probit = cj.mle("I(y_endogenous > 1) ~ w + [d ~ z]", FRAME, family="probit")
    steps = sm.Probit(y > 1, np.c_[regressors, sm.OLS(d, instruments).fit().resid]).fit(disp=0, tol=1e-12)
    np.testing.assert_allclose([*probit.params, *probit.equations["endogeneity"]["estimate"]], steps.params, rtol=1e-6)
    assert probit.exogeneity_test().pvalue < 1e-6

    curved = cj.mle("y_endogenous ~ w + [d + I(d ** 2) + d:w ~ z]", FRAME)
    assert curved.regressors == ("d",) and (abs(curved.tvalues[["I(d ** 2)", "d:w"]]) < 3).all()


def test_a_count_that_is_mixed_at_zero_is_the_zero_inflated_model():
    frame = FRAME.assign(count=FRAME["count"].mask(FRAME["z"] > 0.7, 0))
    fit = cj.mle("cens(count, lower=0, mixed=True) ~ a + w", frame, family="poisson", censoring="1")
    model = sm.ZeroInflatedPoisson(frame["count"], sm.add_constant(frame[["a", "w"]]))
    best = optimize.minimize(lambda p: -model.loglike(p), np.zeros(4), jac=lambda p: -model.score(p), tol=1e-9)
    np.testing.assert_allclose([*fit.params, fit.llf], [*best.x[1:], -best.fun], rtol=1e-5)
    assert fit.independent_censoring_test().pvalue < 1e-10


def test_large_counts_in_brackets():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(11 + 0.002 * (w := rng.normal(size=300))))
    low = counts // 200 * 200.0
    frame = {"w": w, "low": low, "high": np.where(low >= 60_000, np.inf, low + 199)}
    fit = cj.mle("interval(low, high) ~ w", frame, family="poisson")
    law = stats.poisson(np.exp(fit.params["Intercept"] + fit.params["w"] * w))
    assert fit.llf == pytest.approx(np.log(law.cdf(frame["high"]) - law.cdf(low - 1)).sum(), abs=1e-5)
    assert (abs(fit.params - [11, 0.002]) < 3 * fit.bse).all()


def test_the_tobits_tests_find_a_wrong_variance_and_its_equation_mends_it():
    frame = censored_frame(4000, bend_e=heteroskedastic)
    plain, mended = (cj.mle(TOBIT, frame, dist="normal", error_variance=side) for side in (None, "w0"))
    assert [test.hypothesis for test in plain.normality_tests()] == ["a normal error", "the error's variance"]
    assert plain.normality_tests()[1].pvalue < 1e-10 < 0.01 < min(t.pvalue for t in mended.normality_tests())
    assert "Score test of the error's variance" in plain.summary()
    assert (abs(mended.params - [1, 1, 0.5, -0.5]) < 3 * mended.bse).all()


def test_the_tobits_tests_have_their_reference_distribution():
    fits = (cj.mle(TOBIT, censored_frame(1000, seed), dist="normal") for seed in range(150))
    assert stats.kstest([[t.pvalue for t in fit.normality_tests()] for fit in fits], "uniform").pvalue.min() > 1e-3


def test_a_mixture_tobit_matches_its_reported_components():
    frame = censored_frame(4000, bend_e=bimodal)
    fit, hidden = cj.mle(TOBIT, frame, dist="mixture", components=2), frame["y"] <= 0.5
    parts, index = fit.equations["error_components"]["estimate"], fit.predict()
    laws = {parts[f"weight_{c}"]: stats.norm(index + parts[f"mean_{c}"], parts[f"sd_{c}"]) for c in (1, 2)}
    rows = sum(weight * np.where(hidden, law.cdf(0.5), law.pdf(frame["y"])) for weight, law in laws.items())
    assert fit.llf == pytest.approx(np.log(rows).sum(), abs=1e-6) and fit.components == 2
    np.testing.assert_allclose(parts, [0.7, 0.3, -0.6, 1.4, 0.5, 0.5], atol=0.05)
    assert (abs(fit.params - [1, 1, 0.5, -0.5]) < 3 * fit.bse).all() and fit.normality_tests()[0].pvalue < 1e-10
    assert stats.ks_2samp(fit.impute(1)[1][hidden], frame["y"][hidden]).pvalue > 0.01


def test_the_kernel_and_the_general_rows_do_not_drift():
    frame = censored_frame(4000, lower=0, bend_v=bimodal)
    frame = frame.assign(low=frame["x"].where(frame["x"] > 0))
    for options in ({"dist": "normal", "proxy": "0 + w0"}, {"dist": "mixture", "components": 2}):
        kernel, general = (
            cj.mle(f"y ~ {x} + w0 + w1", frame, **options) for x in ("cens(x, lower=0)", "interval(low, x)")
        )
        assert_same_fit(kernel, general, 1e-6)
        assert list(kernel.equations) == list(general.equations)
        for name, table in kernel.equations.items():
            pd.testing.assert_frame_equal(table.iloc[:, :2], general.equations[name].iloc[:, :2], rtol=1e-4)
        assert ("Intercept" in kernel.equations["regressor"].index) == ("proxy" not in options)


def test_a_default_fit_finds_a_law_when_it_is_first_needed():
    frame, formula = censored_frame(4000, lower=0, bend_v=bimodal), "y ~ cens(x, lower=0) + w0 + w1"
    fit, hidden = cj.mle(formula, frame), frame["x"] == 0
    means = fit.expected_regressor(given_outcome=False)
    assert fit.dist == "free" and means.attrs["law"] == fit.impute(1).attrs["law"] == "mixture"
    assert abs((means - frame["truth"])[hidden].mean()) < 0.05
    np.testing.assert_allclose(fit.predict(), np.c_[np.ones(4000), means, frame[["w0", "w1"]]] @ fit.params)


def test_profile_intervals_and_the_bootstrap_of_a_joint_model():
    fit = cj.mle(CASES["logit"].formula, FRAME, family="logit", dist="normal", cluster="psu")
    ((low, high),) = fit.conf_set("a")
    assert [fit.lr_test(f"a = {end}").pvalue for end in (low, high)] == pytest.approx([0.05, 0.05], rel=1e-3)
    np.testing.assert_allclose([low, high], fit.conf_int().loc["a"], atol=0.15 * fit.bse["a"])

    draws, influence = fit.bootstrap(60), fit.influence()
    assert draws.notna().all(axis=None) and (abs(draws.mean() - fit.params) < 0.5 * fit.bse).all()
    np.testing.assert_allclose(draws.std(), fit.bse, rtol=0.3)
    change = cj.mle(CASES["logit"].formula, FRAME.drop(7), family="logit", dist="normal").params - fit.params
    np.testing.assert_allclose(change, -influence.loc[7], atol=0.05 * influence.loc[7].abs().max())


@pytest.mark.parametrize(
    "basis",
    [
        "bs({}, df=5)",
        "bs({}, knots=[0, 0, 1])",
        "cr({}, df=4, constraints='center')",
        "poly({}, 3)",
        "bs({}, df=2, degree=1)",
    ],
)
def test_a_curve_is_formulaics_basis(basis):
    fit = cj.ols(f"y_square ~ {basis.format('cens(a, lower=-99)')}", FRAME, cov_type="HC0")
    expected = sm.OLS(FRAME["y_square"], model_matrix(basis.format("a"), FRAME)).fit(cov_type="HC0")
    assert_same_fit(fit, expected, 1e-7)
    assert list(fit.params.index) == list(expected.params.index)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize(
    ("outcome", "family", "stuck"),
    [("cens(y, lower=0)", "gaussian", 0), ("logit", "logit", 0), ("probit", "probit", 1), ("count", "poisson", 0)],
)
def test_a_level_with_one_outcome_is_dropped_and_named_once(outcome, family, stuck, level):
    name, rows = "y" if "cens" in outcome else outcome, FRAME["g"] == level
    frame = FRAME.assign(**{name: FRAME[name].mask(rows, stuck)})
    fit = cj.mle(f"{outcome} ~ a + C(g)", frame, family=family)
    assert_same_fit(fit, cj.mle(f"{outcome} ~ a + C(g)", frame[~rows], family=family))
    assert fit.rows.dropped == {f"g = {level} predicts the outcome perfectly": 375}
    assert sum("g = " in note or "C(g)" in note for note in fit.notes) == 1


def test_a_column_of_both_signs_separates_nothing():
    frame = FRAME.assign(odd=FRAME["z"] * (FRAME["logit"] == 0) * (FRAME["g"] == 0))
    expected = smf.logit("logit ~ a + odd", frame).fit(disp=0, cov_type="HC0")
    assert_same_fit(cj.mle("logit ~ a + odd", frame, family="logit", cov_type="HC0"), expected, 1e-7)


@pytest.mark.parametrize("fit", [cj.mle, cj.ols])
@pytest.mark.parametrize("column", ["y", "w0", "limit"])
def test_a_code_in_a_row_that_the_fit_does_not_use_changes_nothing(fit, column):
    frame = censored_frame(lower=0).assign(limit=0.0)
    coded = frame.copy()
    coded.loc[frame.index[frame["x"] == 0][0], column] = 99999999
    formula = "y ~ cens(x, lower=limit) + w0 + w1"
    assert_same_fit(fit(formula, coded), fit(formula, frame))


@pytest.mark.parametrize("column", ["y", "x", "w0"])
def test_extreme_units_give_the_same_fit_or_a_clear_error(column):
    frame, formula = censored_frame(lower=0), "y ~ cens(x, lower=0) + w0 + w1"
    for size in (1e60, 1e-60):
        fit = cj.mle(formula, frame.assign(**{column: frame[column] * size}), dist="normal")
        np.testing.assert_allclose(fit.tvalues, cj.mle(formula, frame, dist="normal").tvalues, rtol=1e-7)
    for size in (1e160, 1e-160):
        with pytest.raises(cj.DataError, match=f"'{column}' holds values of size"):
            cj.mle(formula, frame.assign(**{column: frame[column] * size}))


def test_five_regressors_condition_on_each_other_in_arrays():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(np.zeros(5), 0.4 + 0.6 * np.eye(5), 600)
    frame = pd.DataFrame(x, columns=list("abcde")).assign(y=x.sum(axis=1) + rng.normal(size=600))
    terms = ["cens(a, upper=9)", "cens(b, upper=0.5)", *(f"cens({name}, upper=9)" for name in "cde")]
    fit = cj.mle("y ~ " + " + ".join(terms), frame, dist="normal")
    # The other four are always seen, so their law factors out and they are controls.
    assert_same_fit(fit, cj.mle("y ~ a + cens(b, upper=0.5) + c + d + e", frame, dist="normal"), 1e-6)

"""The joint models from a formula: against R, statsmodels and simulated truth, and what they refuse."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from joint_samples import CASES, A, B, population
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import censjax as cj

FRAME = population(1500).assign(wt=1 + np.arange(1500) % 3, group=np.arange(1500) // 3)
CONTROLS = sm.add_constant(FRAME[["a", "w"]])


def fit(name, frame=FRAME, **options):
    return cj.mle(CASES[name].formula, frame, **{"dist": "normal", **CASES[name].options, **options})


def assert_recovers(result, truth):
    for name, value in truth.items():
        assert abs(result.params[name] - value) < 3 * result.bse[name] < 0.25


def test_the_tobit_and_interval_regression_match_survreg():
    # survival::survreg with Surv(l, h, type = "interval2"): coefficients, scale, errors and log-likelihood.
    tobit = cj.mle("cens(y, lower=0, upper=2.5) ~ a + w", FRAME, dist="normal", cov_type="hessian")
    found = [*tobit.params, tobit.equations["scale"]["estimate"].item(), *tobit.bse, tobit.llf]
    expected = [1.05013199155, 0.999631885596, 0.501745395895, 1.01797510805]
    np.testing.assert_allclose(
        found, [*expected, 0.0298382782677, 0.0364416331313, 0.0361965729961, -1568.74220856], 1e-7
    )
    assert "rest on a normal error" in tobit.summary()

    # With weights = wt.
    brackets = cj.mle("interval(some_lo, some_hi) ~ b + w", FRAME, dist="normal", weights="wt")
    best = np.array([0.00767912845073, 0.4786112221215, 0.65321859134926, 0.8414887165892])
    np.testing.assert_allclose(brackets.params, best[:3], rtol=1e-7)

    def logs(params):
        law = stats.norm(params[0] + params[1] * FRAME["b"] + params[2] * FRAME["w"], params[3])
        low, high = FRAME["some_lo"], FRAME["some_hi"]
        return FRAME["wt"].to_numpy() * np.log(np.where(low == high, law.pdf(low), law.cdf(high) - law.cdf(low)))

    influence = np.linalg.solve(approx_hess(best, lambda p: logs(p).sum()), approx_fprime(best, logs, centered=True).T)
    np.testing.assert_allclose(brackets.bse, np.linalg.norm(influence[:3], axis=1), rtol=1e-5)


@pytest.mark.parametrize("name", ["brackets", "brackets and values", "0-1 censoring", "missing", "square"])
def test_simulated_truth_is_recovered(name):
    assert_recovers(fit(name), CASES[name].truth)


def test_one_regressor_written_as_an_interval_is_the_plain_model():
    frame = FRAME.assign(low=FRAME["a"].clip(upper=0.7), high=FRAME["a"].where(FRAME["a"] < 0.7))
    for dist in ("auto", "normal"):
        options = {"dist": dist, "weights": "wt", "cluster": "group"}
        joint, plain = cj.mle("y ~ interval(low, high) + w", frame, **options), cj.mle(f"y ~ {A} + w", frame, **options)
        assert joint.dist == {"auto": "free"}.get(dist, dist)
        np.testing.assert_allclose(joint.tidy(), plain.tidy(), rtol=1e-6, atol=1e-12)
        np.testing.assert_allclose(joint.influence(), plain.influence(), atol=1e-9)
    assert joint.llf == pytest.approx(plain.llf, abs=1e-7)
    assert joint.hausman_test().statistic == pytest.approx(plain.hausman_test().statistic, rel=1e-5)
    assert joint.lr_test("w = 0.4").statistic == pytest.approx(plain.lr_test("w = 0.4").statistic, rel=1e-5)
    for name in ("regressor", "scale"):
        pd.testing.assert_frame_equal(joint.equations[name], plain.equations[name], rtol=1e-5)


def test_a_transform_of_brackets_opens_and_swaps_their_ends():
    frame = FRAME.assign(low=np.exp(-FRAME["hi"]), high=np.exp(-FRAME["lo"]))
    falling = cj.mle("y ~ I(-log(interval(low, high))) + w", frame, dist="normal")
    np.testing.assert_allclose(falling.tidy(), fit("brackets").tidy(), rtol=1e-7)


@pytest.mark.parametrize("missing", ["drop", "keep"])
def test_a_bracket_that_fills_the_domain_of_a_logarithm_is_missing(missing):
    blank = FRAME.index < 20
    frame = FRAME.assign(low=np.exp(FRAME["lo"]).mask(blank, 0), high=np.exp(FRAME["hi"]).mask(blank, np.inf))
    logged = cj.mle("y ~ log(interval(low, high)) + w", frame, dist="normal", missing=missing)
    plain = fit("brackets", FRAME.assign(lo=FRAME["lo"].mask(blank), hi=FRAME["hi"].mask(blank)), missing=missing)
    np.testing.assert_allclose([logged.nobs, *logged.params], [plain.nobs, *plain.params], rtol=1e-7)


def test_a_splines_errors_allow_for_leverage_as_hc3_does():
    seen = FRAME[FRAME["a"] < 0.7]
    a, root = seen["a"], np.sqrt(seen["wt"])
    design = np.c_[a**0, a, a**2, a**3, np.maximum(a, 0) ** 3, seen["w"]]
    expected = sm.OLS(seen["y_square"] * root, design * root.to_numpy()[:, None]).fit()
    result = fit("spline", dist="free", weights="wt")
    assert result.bse["w"] == pytest.approx(expected.HC3_se.iloc[-1], rel=1e-7)


def test_a_weak_instrument_does_not_inflate_a_curves_leverage():
    z, v, e = np.random.default_rng(3).normal(size=(3, 400))
    frame = pd.DataFrame({"z": z, "x": 0.2 * z + v, "y": 0.2 * z + 1.6 * v + 0.8 * e})
    result = cj.mle("y ~ [poly(cens(x, lower=-50), 3) ~ z]", frame, dist="normal")
    ratio = result.bse / np.sqrt((result.influence() ** 2).sum())
    assert 1 < ratio.iloc[1] < 1.05


def test_units_and_the_basis_of_a_polynomial_change_nothing():
    plain, year = fit("square"), "cens(a, upper=2022)"
    frame = FRAME.assign(a=2015 + 10 * FRAME["a"], y_square=1e5 * FRAME["y_square"])
    moved = cj.mle(f"y_square ~ {year} + I({year} ** 2) + w", frame, dist="normal")
    np.testing.assert_allclose(moved.tvalues.iloc[2:], plain.tvalues.iloc[2:], rtol=1e-8)
    orthogonal = cj.mle(f"y_square ~ poly({A}, 2) + w", FRAME, dist="normal")
    assert orthogonal.llf == pytest.approx(plain.llf, abs=1e-7)


def test_an_endogenous_regressor_is_corrected_and_tested():
    result = pickle.loads(pickle.dumps(fit("endogenous", dist="auto")))
    assert_recovers(result, CASES["endogenous"].truth)
    assert result.exogeneity_test().pvalue < 1e-10
    assert result.dist == "flexible" and "normal law" in result.summary() and not result.notes
    assert (
        fit("endogenous", FRAME.assign(y_endogenous=FRAME["y"] - FRAME["a"] + FRAME["d"])).exogeneity_test().pvalue
        > 0.05
    )
    assert "are weak" in cj.mle(f"y ~ w + [{A} ~ z]", FRAME, dist="normal").notes[-1]
    with pytest.raises(cj.IdentificationError, match="inconsistent with an endogenous"):
        fit("endogenous", dist="free")

    comparison = cj.compare(CASES["endogenous"].formula, FRAME)
    assert (
        list(comparison.fits) == ["naive", "mle_normal", "mle"] and "complete_case is left out" in comparison.summary()
    )
    # Just identified, the naive fit is plain IV on the recorded values.
    recorded, instruments = (
        np.c_[np.ones(1500), FRAME["w"], FRAME["d"].clip(upper=0.7)],
        sm.add_constant(FRAME[["w", "z"]]),
    )
    iv = np.linalg.solve(instruments.T @ recorded, instruments.T @ FRAME["y_endogenous"])
    np.testing.assert_allclose(comparison["naive"].params, iv, rtol=1e-7)


def test_the_default_drops_the_normal_law_for_a_skewed_regressor(monkeypatch):
    # A third component would only add a compilation.
    monkeypatch.setattr("censjax.core.likelihood.laws.mixture.MAX_COMPONENTS", 2)
    skewed = population(4000, skewed=True)
    assert "in brackets" in fit("brackets and values", skewed, dist="auto").reason
    result, mixture = (fit("brackets", skewed, dist=dist) for dist in ("auto", "mixture"))
    assert result.dist == "flexible" and not result.notes and result.impute(1).attrs["law"] == "mixture"
    assert mixture.llf > fit("brackets", skewed).llf + 15 and "rest on the mixture" in mixture.notes[-1]
    assert_recovers(result, CASES["brackets"].truth)
    assert_recovers(mixture, CASES["brackets"].truth)


def test_missingness_that_follows_the_outcome_is_no_ground_for_complete_cases():
    result = fit("missing", dist="auto")
    assert result.nobs == 1500 and "depends on the outcome" in result.notes[0]
    assert result.bse["gappy"] == pytest.approx(fit("missing").bse["gappy"], rel=1e-12)
    at_random = fit("missing", FRAME.assign(gappy=FRAME["a"].where(FRAME["z"] < 1)), dist="auto")
    assert at_random.dist == "free" and not at_random.notes


@pytest.mark.parametrize(
    ("outcome", "family", "model"),
    [("logit", "logit", sm.Logit), ("probit", "probit", sm.Probit), ("count", "poisson", sm.Poisson)],
)
def test_complete_cases_and_their_marginal_effects_match_statsmodels(outcome, family, model):
    seen = FRAME["a"] < 0.7
    expected = model(FRAME[outcome][seen], CONTROLS[seen]).fit(disp=0, tol=1e-12)
    result = cj.mle(f"{outcome} ~ {A} + w", FRAME, family=family, dist="free", cov_type="hessian")
    np.testing.assert_allclose(
        [*result.params, *result.bse, result.llf], [*expected.params, *expected.bse, expected.llf], 1e-7
    )
    effects, margins = result.marginal_effects(), expected.get_margeff()
    np.testing.assert_allclose(effects[["estimate", "std_error"]].T, [margins.margeff, margins.margeff_se], rtol=1e-6)
    assert set(effects["over"]) == {"seen"}
    with pytest.raises(cj.OptionError, match="needs a law"):
        result.marginal_effects(over="all")


def test_marginal_effects_average_over_the_hidden_values_too():
    result = cj.mle(f"logit ~ {A} * w", FRAME, family="logit", dist="normal", weights="wt")
    assert_recovers(result, {"a": 0.8, "w": 0.5})
    (one, slope, control, product), theta = result.params, result.equations["regressor"]["estimate"]
    w, draws = FRAME[["w"]].to_numpy(), special.ndtri((np.arange(2000) + 0.5) / 2000)
    a = theta["Intercept"] + theta["w"] * w + result.equations["scale"]["estimate"].item() * draws
    chance = special.expit(one + slope * a + control * w + product * a * w)
    slopes = [(chance * (1 - chance) * part).mean(axis=1) for part in (slope + product * w, control + product * a)]
    np.testing.assert_allclose(result.marginal_effects()["estimate"], np.average(slopes, 1, FRAME["wt"]), rtol=1e-4)


def test_simulation_is_seeded_small_and_free_of_the_order_of_rows():
    # Only rows that hide all three values or none are kept, to compile two programs in place of six.
    hidden = np.c_[FRAME["a"] >= 0.7, FRAME["b"] <= -0.6, FRAME["y_two"] >= 2]
    frame, formula = FRAME[hidden.all(axis=1) | ~hidden.any(axis=1)], f"cens(y_two, upper=2) ~ {A} + {B} + w"
    result = cj.mle(formula, frame, dist="normal")
    np.testing.assert_allclose(cj.mle(formula, frame[::-1], dist="normal").params, result.params, rtol=1e-9)
    moved = (cj.mle(formula, frame, dist="normal", seed=1).params - result.params).abs()
    assert (moved > 0).all() and (moved < 5 * result.integration_error).all()
    assert (result.integration_error < 0.01 * result.bse).all() and "quasi-Monte Carlo with seed 0" in result.summary()


def test_another_solver_reaches_the_same_maximum():
    for formula in (f"y ~ {A} + w", CASES["tobit"].formula):
        newton, other = (cj.mle(formula, FRAME, dist="normal", solver=solver) for solver in ("newton", "lbfgs"))
        np.testing.assert_allclose(other.tidy(), newton.tidy(), rtol=1e-4, atol=1e-9)
        assert other._surface.best.steps < newton._surface.best.steps


def test_a_dummy_that_predicts_censoring_is_named():
    frame = FRAME.assign(rich=1.0 * ((FRAME["some_hi"] == np.inf) & (FRAME["z"] > 1)))
    formula = "y ~ interval(some_lo, some_hi) + rich"
    for dist in ("free", "normal"):
        dropped = cj.mle(formula, frame, dist=dist).rows.dropped
        assert dropped["rich predicts censoring perfectly"] == frame["rich"].sum()
    with pytest.raises(cj.ConvergenceError, match="rich in the equation of"):
        cj.mle("y ~ interval(lo, hi) + rich", frame, dist="normal")


ODD = FRAME.assign(
    zero_above=np.where(FRAME["a"] > 0, 0, np.nan),
    zero_below=np.where(FRAME["a"] > 0, np.nan, 0),
    w_above=FRAME["w"].where(FRAME["a"] > FRAME["w"]),
    w_below=FRAME["w"].where(FRAME["a"] <= FRAME["w"]),
)


@pytest.mark.parametrize(
    ("formula", "options", "error", "words"),
    [
        ("y ~ interval(zero_above, zero_below) + w", {}, cj.IdentificationError, "which side of one threshold"),
        ("y ~ interval(w_above, w_below) + w", {}, cj.IdentificationError, "other regressors determine"),
        ("y ~ interval(hi, lo)", {}, cj.DataError, "lower end is above the upper"),
        ("y ~ interval(lo)", {}, cj.FormulaError, "two ends"),
        ("y ~ log(interval(lo, hi))", {}, cj.DataError, "undefined"),
        ("y ~ interval(lo, hi)", {"dist": "free"}, cj.IdentificationError, "no row shows every regressor"),
        (f"y ~ {A} + cens(b, lower=-9, upper=-8)", {}, cj.DataError, "Every row of 'b' is censored"),
        (f"y ~ {A} + exp({A})", {}, cj.FormulaError, "only through a polynomial"),
        (f"y ~ {A} + I(cens(a, upper=1) ** 2)", {}, cj.FormulaError, "marked in different ways"),
        (f"y ~ I({A} + {B})", {}, cj.FormulaError, "more than once"),
        (f"y ~ {A} + {B} + a", {}, cj.FormulaError, "cannot also appear outside"),
        (f"count ~ {A}", {"family": "poisson", "error_variance": "w"}, cj.OptionError, "error_variance= has no"),
        ("probit ~ [logit ~ z]", {"family": "probit"}, cj.IdentificationError, "takes two values"),
        (f"y ~ w + [{A} + {B} ~ z]", {}, cj.IdentificationError, "only 1 instruments"),
        (f"y ~ w + [{A} ~ I(2 * w)]", {}, cj.IdentificationError, "only 0 instruments"),
        (f"cens(logit, upper=1) ~ {A}", {"family": "logit"}, cj.FormulaError, "censored outcome has no meaning"),
        (f"count ~ {A}", {"family": "logit"}, cj.DataError, "to be 0 or 1"),
        (f"y ~ {A}", {"family": "poisson"}, cj.DataError, "to be a count"),
        (f"y ~ {A}", {"family": "gamma"}, cj.OptionError, "family must be one of"),
        (f"y ~ {A}", {"solver": "bfgs"}, cj.OptionError, "solver must be"),
        ("cens(y, lower=0) ~ w", {"dist": "free"}, cj.IdentificationError, "by their outcome"),
        ("logit ~ w", {"dist": "mixture", "family": "logit"}, cj.OptionError, "there is neither"),
        ("y ~ " + " + ".join(f"cens(z + {k} * w ** {k}, upper=1)" for k in range(7)), {}, cj.DataError, "more than 6"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(formula, options, error, words):
    with pytest.raises(error, match=words):
        cj.mle(formula, ODD, **options)

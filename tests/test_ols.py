"""The least-squares estimators, their comparison and the large-sample formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from samples import assert_same_fit, censored_frame, heteroskedastic, with_survey
from scipy import optimize, stats
from statsmodels.sandbox.regression.gmm import IV2SLS

import censjax as cj

FRAME = with_survey(censored_frame(upper=1)).assign(d=lambda f: 1.0 * (f["x"] == 1))
FORMULA = "y ~ cens(x, upper=1) + w0 + w1"
PLAIN = "y ~ x + w0 + w1"


@pytest.mark.parametrize(
    ("options", "formula", "frame"),
    [
        ({}, PLAIN, FRAME[FRAME["d"] == 0]),
        ({"method": "naive"}, PLAIN, FRAME),
        ({"method": "dummy"}, f"{PLAIN} + d", FRAME),
        ({"method": "dummy_interacted"}, f"{PLAIN} + d + d:w0 + d:w1", FRAME),
        ({"method": "substitute", "substitute": 1.5}, PLAIN, FRAME.assign(x=FRAME["x"] + 0.5 * FRAME["d"])),
        ({"method": "tail_mean", "known_mean": "truth"}, PLAIN, FRAME.assign(x=FRAME["truth"])),
    ],
)
def test_one_step_methods_match_statsmodels(options, formula, frame):
    model = smf.wls(formula, frame, weights=frame["wt"])
    assert_same_fit(cj.ols(FORMULA, FRAME, weights="wt", **options), model.fit(cov_type="HC2"))
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": frame["psu"], "use_correction": False})
    fit = cj.ols(FORMULA, FRAME, weights="wt", cluster="psu", cov_type="HC0", **options)
    np.testing.assert_allclose(fit.bse, clustered.bse * np.sqrt(40 / 39))
    assert fit.nobs == len(frame) and fit.rows.total == len(FRAME)


def test_likelihood_ratios_match_statsmodels():
    fit, full = cj.ols(FORMULA, FRAME, method="naive"), smf.ols(PLAIN, FRAME).fit()
    ratio = full.compare_lr_test(smf.ols("y ~ x + w0", FRAME).fit())[0]
    assert (fit.llf, fit.lr_test("w1 = 0", calibrate=False).statistic) == pytest.approx((full.llf, ratio))
    np.testing.assert_allclose(fit.conf_int(method="lr"), fit.conf_int(), atol=0.01 * fit.bse.max())


def test_the_default_substitute_is_the_limit_over_root_two_in_the_columns_units():
    frame = censored_frame(lower=0).assign(x=lambda f: 3 * np.exp(f["x"]))
    expected = smf.ols("y ~ np.log(x) + w0", frame.replace({"x": {3: 3 / np.sqrt(2)}})).fit(cov_type="HC2")
    assert_same_fit(cj.ols("y ~ log(cens(x, lower=3)) + w0", frame, method="substitute"), expected)
    with pytest.raises(cj.OptionError, match="untransformed"):
        cj.ols("y ~ log(cens(x, upper=20)) + w0", frame, method="proxy", known_mean=300)


def test_the_proxy_is_gls_on_a_tobits_tail_mean():
    W, hidden = np.c_[np.ones(len(FRAME)), FRAME[["w0", "w1"]]], FRAME["d"] == 1

    def loss(p):
        law = stats.norm(W @ p[:3], np.exp(p[3]))
        return -np.where(hidden, law.logsf(1), law.logpdf(FRAME["x"])).mean()

    p = optimize.minimize(loss, np.zeros(4), tol=1e-7).x
    mean, sd = W[hidden] @ p[:3], np.exp(p[3])
    g1, variance = stats.truncnorm.stats((1 - mean) / sd, np.inf, mean, sd)
    complete, filled = smf.ols(PLAIN, FRAME[~hidden]).fit(), FRAME.assign(excess=0.0)
    filled.loc[hidden, ["x", "excess"]] = np.c_[g1, complete.params["x"] ** 2 * variance]
    expected = smf.wls(PLAIN, filled, weights=1 / (np.mean(complete.resid**2) + filled["excess"])).fit()
    np.testing.assert_allclose(cj.ols(FORMULA, FRAME, method="proxy").params, expected.params, atol=1e-5)


@pytest.mark.parametrize(
    ("marker", "design", "options"),
    [
        ("upper=0.3", {"upper": 0.3}, {"method": "proxy"}),
        ("upper=0.3", {"upper": 0.3}, {"method": "tail_mean"}),
        ("lower=-9", {"lower": -9, "independent": 0.5}, {"method": "proxy", "assume": "independent"}),
        ("lower=0, mixed=True", {"lower": 0, "independent": 0.3}, {"method": "proxy"}),
    ],
)
def test_two_step_errors_match_the_derivative_in_the_weights(marker, design, options):
    """The infinitesimal jackknife refits both steps. A small error makes the first step's share large."""
    frame = with_survey(censored_frame(20_000, bend_e=lambda e, w0: 0.7 * e, **design), clusters=8)
    formula = f"y ~ cens(x, {marker}) + w0 + w1"

    def refit(weights, **more):
        return cj.ols(formula, frame.assign(wt=weights), weights="wt", **options, **more)

    fit = refit(frame["wt"], cluster="psu")
    moves = [(refit(frame["wt"] * (1 + 1e-3 * (frame["psu"] == g))).params - fit.params) / 1e-3 for g in range(8)]
    np.testing.assert_allclose(fit.bse, np.sqrt(8 * np.var(moves, axis=0, ddof=1)), rtol=0.05)
    if options["method"] == "proxy":
        assert np.abs((fit.params - [1, 1, 0.5, -0.5]) / fit.bse).max() < 4.5


def test_2sls_is_given_only_on_request_and_labelled():
    formula = "y ~ w0 + [cens(x, upper=1) ~ w1]"
    for method, frame in (("naive", FRAME), ("complete_case", FRAME[FRAME["d"] == 0])):
        fit, columns = cj.ols(formula, FRAME, method=method, cov_type="hessian"), frame.assign(one=1.0)
        expected = IV2SLS(frame["y"], columns[["one", "w0", "x"]], columns[["one", "w0", "w1"]]).fit()
        np.testing.assert_allclose(fit.params, expected.params)
        np.testing.assert_allclose(fit.bse, expected.bse * np.sqrt(1 - 3 / len(frame)))
        assert "BIASED" in fit.summary()
    with pytest.raises(cj.OptionError, match="no consistent form"):
        cj.ols(formula, FRAME)
    with pytest.raises(cj.IdentificationError, match="only 0 instruments"):
        cj.ols("y ~ w0 + [cens(x, upper=1) ~ I(2 * w0)]", FRAME, method="naive")


def test_the_bias_test_keeps_its_size_under_heteroskedasticity_and_clusters():
    pvalues = []
    for seed in range(200):
        frame = with_survey(censored_frame(800, seed, upper=1, bend_e=heteroskedastic))
        # The values at the limit are true ones.
        frame["y"] += frame["x"] - frame["truth"] + np.random.default_rng(seed + 1).normal(size=40)[frame["psu"]]
        pvalues.append([cj.censoring_bias_test(FORMULA, frame, terms=t, cluster="psu").pvalue for t in (None, "x")])
    assert stats.kstest(pvalues, "uniform").pvalue.min() > 1e-3
    biased = cj.censoring_bias_test(FORMULA, FRAME)
    assert biased.df == 3 and biased.pvalue < 1e-6


def test_compare_holds_each_estimator_as_it_is_fitted_alone():
    options = {"weights": "wt", "cluster": "psu"}
    comparison = pickle.loads(pickle.dumps(cj.compare(FORMULA, FRAME, **options)))
    alone = {"mle": cj.mle(FORMULA, FRAME, **options), "mle_normal": cj.mle(FORMULA, FRAME, dist="normal", **options)}
    alone |= {name: cj.ols(FORMULA, FRAME, method=name, **options) for name in comparison.fits if name not in alone}
    assert len(alone) == 9
    table, base = comparison.table(), alone["complete_case"]
    for name, fit in alone.items():
        assert_same_fit(comparison[name], fit)
        expected = fit.params["x"] / base.params["x"] - 1, (base.bse["x"] / fit.bse["x"]) ** 2
        assert tuple(table.loc[name, ["expansion_bias", "efficiency"]]) == pytest.approx(expected)
        assert f"({fit.bse['w1']:.4f})" in comparison.summary()
    shares = FRAME["d"].sum(), FRAME["d"].mean(), np.average(FRAME["d"], weights=FRAME["wt"])
    assert tuple(comparison.shares.loc["censored"]) == pytest.approx(shares)


def test_units_change_no_estimator():
    moved = FRAME.assign(y=FRAME["y"] * 1e-5, w0=FRAME["w0"] + 2015, w1=FRAME["w1"] * 1e6)
    first, second = (cj.compare(FORMULA, frame).table() for frame in (FRAME, moved))
    np.testing.assert_allclose(second * [1e5, 1e5, 1, 1, 1], first, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mean"}, "method must be"),
        ({"substitute": 2}, "no effect"),
        ({"method": "proxy", "known_mean": 2, "proxy": "w0"}, "no effect"),
        ({"method": "proxy", "cov_type": "hessian"}, "first step"),
        ({"method": "tail_mean", "known_mean": np.nan}, "missing or infinite"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cj.CensjaxError, match=message):
        cj.ols(FORMULA, FRAME, **options)


def test_efficiency_reproduces_table_1():
    def percent(**options):
        return (100 * cj.efficiency(**options)).round().unstack()

    assert percent().to_numpy().T.tolist() == [[47, 25, 12], [88, 78, 66]]
    assert percent(correlation=0.5).xs("complete_case", axis=1, level=1).T.values.tolist() == [
        [52, 30, 15],
        [80, 60, 40],
    ]
    assert percent(correlation=0.9)["beta", "complete_case"].tolist() == [70, 48, 28]


def test_efficiency_and_bias_match_a_large_sample():
    rng, n = np.random.default_rng(0), 400_000
    w, v, e = rng.normal(size=(3, n))
    x, limit = 0.6 * w + 0.8 * v, stats.norm.ppf(0.7)
    g1 = 0.6 * w + 0.8 * stats.norm.pdf(cut := (limit - 0.6 * w) / 0.8) / stats.norm.sf(cut)
    frame = pd.DataFrame({"y": x + w + e, "alone": x + e, "x": x, "w": w, "g1": g1})
    full = cj.ols("y ~ cens(x, upper=99) + w", frame).bse[1:]
    for name, options in (("complete_case", {}), ("known_mean", {"method": "proxy", "known_mean": "g1"})):
        errors = cj.ols("y ~ cens(x, upper=limit) + w", frame, **options).bse[1:]
        np.testing.assert_allclose((full / errors) ** 2, cj.efficiency(0.3, 0.6).loc[0.3, name], rtol=0.02)

    assert cj.ols("alone ~ cens(x, upper=limit)", frame, method="naive").params["x"] - 1 == pytest.approx(
        cj.expansion_bias(0.3), abs=0.007
    )
    hidden, recorded = x > limit, np.minimum(x, limit)
    moments = {"hidden_mean": x[hidden].mean(), "seen_mean": x[~hidden].mean(), "variance": recorded.var()}
    assert cj.expansion_bias(hidden.mean(), limit=limit, **moments) == pytest.approx(np.polyfit(recorded, x, 1)[0] - 1)

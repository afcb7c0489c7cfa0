"""`dist="flexible"`, against numerical integrals, finite differences, refits and simulated truth."""

import pickle
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from flexible_samples import FORMULAS, draw
from joint_samples import CASES, population
from samples import assert_same_fit
from scipy import integrate, interpolate, optimize, special, stats

import censjax as cj
from censjax.core.flexible import law
from censjax.core.flexible.likelihood import Expansion
from censjax.core.flexible.series import Sizes
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, unpack
from censjax.core.likelihood.recorded import FAR
from censjax.runtime.flexible import expansion

SHAPE = 0.6 * np.sin(np.arange(12)) - 0.1 * np.abs(np.arange(12) - 5)
BRACKET = "interval(lo, hi)"


def transform(shape):
    """g, as the integral of SciPy's B-spline."""
    knots, slopes = 1.5 * np.sinh(np.linspace(-2.1, 2.1, len(shape) + 1)), np.exp(3 * np.tanh(shape / 3))
    spline = interpolate.BSpline(np.pad(knots, 2, "edge"), np.pad(slopes, 1, "edge"), 2)
    integral = spline.antiderivative()

    def value(t):
        inner = np.clip(t, knots[0], knots[-1])
        return integral(inner) - integral(0.0) + spline(inner) * (t - inner)

    return value, lambda t: spline(np.clip(t, knots[0], knots[-1]))


@cache
def fitted(model, departure, rows=4000):
    data = draw(model, departure, rows, seed=1)
    return cj.mle(FORMULAS[model], data, dist="flexible"), data


def assert_covers(fit, truth, errors=3.0):
    names = list(truth)
    assert fit.converged and ((fit.params[names] - pd.Series(truth)).abs() < errors * fit.bse[names]).all()


@pytest.mark.parametrize(("hidden", "mixed"), [(False, False), (True, False), (False, True), (True, True)])
def test_the_law_and_its_derivatives_match_an_independent_spline(hidden, mixed):
    rng = np.random.default_rng(0)
    series, low = np.array([np.ones(40), rng.normal(size=40)]), 3 * rng.normal(size=40)
    high = low + hidden * np.where(np.arange(40) % 4, rng.random(40), FAR)
    names, pile = ["location", "log_scale", *["eta"] * mixed], 1.0 * (np.arange(40) % 3 > 0)
    layout = ParameterLayout((*(Index(name, "series", 2) for name in names), Index("shape", size=12)))
    block = Block({"series": series}, {"low": low, "high": high, "pile": pile}, rng.random(40), {})
    params = np.r_[0.2, 0.5, 0.1, 0.4, [1.0, -0.3] * mixed, SHAPE]

    def independent(params):
        (value, slope), index = transform(params[-12:]), params[2:4] @ series
        scale, escape = np.exp(index / (1 + (index / 3) ** 4) ** 0.25), special.ndtr(params[4:6] @ series) ** mixed
        bottom, top = ((end - params[:2] @ series) / scale for end in (low, high))
        if hidden:
            sign = np.where(value(bottom) > 0, -1, 1)
            between = sign * (special.ndtr(sign * value(top)) - special.ndtr(sign * value(bottom)))
            return block.weights @ np.log(escape * between + (1 - escape) * pile)
        return block.weights @ (stats.norm.logpdf(value(bottom)) + np.log(escape * slope(bottom) / scale))

    def ours(params):
        return unpack(expansion(hidden, layout, params, block).packed(), layout)

    (value, gradient, hessian), steps = ours(params), 1e-5 * np.eye(layout.size)
    assert value == pytest.approx(independent(params), rel=1e-7)
    np.testing.assert_allclose(expansion(hidden, layout, params, block).scores().sum(axis=1), gradient, rtol=1e-9)
    with jax.enable_x64(True):
        traced = jax.jit(lambda params: Expansion.of(hidden, layout, params, block).packed())(params)
    np.testing.assert_allclose(traced, np.r_[value, gradient, hessian.ravel()], rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(gradient, [(ours(params + s)[0] - ours(params - s)[0]) / 2e-5 for s in steps], atol=1e-5)
    np.testing.assert_allclose(hessian, [(ours(params + s)[1] - ours(params - s)[1]) / 2e-5 for s in steps], atol=1e-4)


def test_conditional_means_match_numerical_integrals():
    ends, (value, slope) = (
        np.array([[-0.3, 0.8], [1.2, FAR], [-FAR, -2.0], [-1.0, FAR], [9.0, FAR]]),
        transform(SHAPE / 2),
    )
    at = {"location": 0.0, "log_scale": 0.0} | {f"shape_{k}": part / 2 for k, part in enumerate(SHAPE)}

    def means(ends):
        nodes = law.hidden_law(jax.tree.map(jax.numpy.asarray, at), {"low": ends[0], "high": ends[1]})
        return nodes.mean, *(rule.chances @ rule.values**3 for rule in (nodes, nodes.as_pair()))

    with jax.enable_x64(True):
        found, cubes, of_pairs = map(np.asarray, jax.jit(jax.vmap(means))(ends))
    grids = [np.linspace(*np.clip(own, -40, 40), 40_001) for own in ends]
    densities = [stats.norm.pdf(value(t)) * slope(t) for t in grids]
    expected = [integrate.simpson(t * f) / integrate.simpson(f) for t, f in zip(grids, densities, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_allclose(of_pairs, cubes, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "departure", "term"),
    [("brackets", "skewed", BRACKET), ("endogenous", "curved", "x"), ("outcome", "U-shaped sd", "z")],
)
def test_the_default_is_flexible_and_right_where_the_normal_law_is_not(model, departure, term):
    data = draw(model, departure, 12_000, 0.5, seed=2)
    fit, normal = cj.mle(FORMULAS[model], data), cj.mle(FORMULAS[model], data, dist="normal")
    assert fit.dist == "flexible" and fit.automatic and fit.bse[term] < 0.04 and fit.nobs == len(data)
    assert_covers(fit, {term: 1.0, "w": 0.5})
    assert (abs(normal.params[[term, "w"]] - [1, 0.5]) / normal.bse[[term, "w"]]).max() > 3
    assert "normal law" in fit.summary() and fit.table_facts()["Method"] == "flexible law"


def test_the_shape_grows_with_the_sample_and_a_hard_edge_converges():
    large = cj.mle(FORMULAS["brackets"], draw("brackets", "skewed", 20_000, seed=9))
    assert large.dist == "flexible"
    assert_covers(large, {BRACKET: 1.0, "w": 0.5})
    assert [Sizes.of(rows).shape for rows in (100, 2000, 20_000, 10**6)] == [8, 12, 16, 20]
    assert large._fit.laws[0].layout["shape"].size == 16


def test_it_gains_on_complete_cases_with_a_skewed_regressor():
    frames = [draw("top code", "skewed, 6 df", 3000, seed=seed) for seed in range(6)]
    flexible, free = (
        pd.DataFrame([cj.mle(FORMULAS["top code"], data, dist=dist).tidy().loc["x"] for data in frames]).mean()
        for dist in ("flexible", "free")
    )
    assert flexible["std_error"] < free["std_error"]
    assert abs(flexible["estimate"] - 1) < 3 * flexible["std_error"] / np.sqrt(len(frames))


def test_narrow_brackets_give_least_squares_and_2sls():
    data = draw("endogenous", "skewed", 1500).eval("lo = x - 1e-5\nhi = x + 1e-5\nz2 = z * (z > 0)")
    x, z = (data.assign(one=1.0)[names].to_numpy() for names in (["one", "x", "w"], ["one", "z", "z2", "w"]))
    for formula, instruments in ((f"y ~ {BRACKET} + w", x), (f"y ~ [{BRACKET} ~ z + z2] + w", z)):
        lever = np.linalg.pinv(instruments @ np.linalg.lstsq(instruments, x)[0])
        fit, names, expected = cj.mle(formula, data, cov_type="HC0"), ["Intercept", BRACKET, "w"], lever @ data["y"]
        np.testing.assert_allclose(fit.params[names], expected, rtol=1e-5)
        np.testing.assert_allclose(fit.bse[names], np.sqrt(lever**2 @ (data["y"] - x @ expected) ** 2), rtol=1e-4)


def test_influence_is_the_derivative_of_both_steps_in_the_weights():
    data = draw("endogenous", "skewed", 3000, 0.5).assign(wt=1.0)
    fit, push = (
        cj.mle(FORMULAS["endogenous"], data, weights="wt"),
        np.sign(data["x"].clip(upper=data["top"]) - data["z"]),
    )
    moved = [cj.mle(FORMULAS["endogenous"], data.assign(wt=1 + h * push), weights="wt").params for h in (0.01, -0.01)]
    expected = fit.influence().mul(push - push.mean(), axis=0).sum()
    assert expected.abs().max() > 0.1
    np.testing.assert_allclose((moved[0] - moved[1]) / 0.02, expected, atol=0.15 * expected.abs().max())


def test_order_coding_and_units_change_nothing():
    rng, data = np.random.default_rng(3), draw("brackets", "skewed", 2500)
    data = data.assign(g=rng.choice(list("abc"), len(data)))
    fit = cj.mle(f"y ~ {BRACKET} * C(g) + w + z", data)
    other = data.assign(
        g=data["g"].replace("a", "d"), w=2000 - 50 * data["w"], lo=-10 * data["hi"], hi=-10 * data["lo"]
    )
    recoded = cj.mle(f"y ~ z + w + C(g) * {BRACKET}", other.sample(frac=1, random_state=0))
    for ours, theirs, factor in ((f"{BRACKET}:C(g)[T.b]", f"C(g)[T.d]:{BRACKET}", 10), ("w", "w", -50), ("z", "z", 1)):
        assert fit.params[ours] == pytest.approx(factor * recoded.params[theirs], abs=1e-3 * fit.bse[ours])
        assert fit.bse[ours] == pytest.approx(abs(factor) * recoded.bse[theirs], rel=1e-3)


def test_streams_and_devices_give_the_same_fit_and_clusters_count(tmp_path):
    once, data = fitted("endogenous", "skewed")
    data = data.assign(psu=np.arange(len(data)) // 2, wt=1 + np.arange(len(data)) % 3)
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=1500)
    formula, design = FORMULAS["endogenous"], {"cluster": "psu", "weights": "wt"}
    fit = cj.mle(formula, data, **design)
    assert_same_fit(cj.mle(formula, cj.stream(tmp_path, part_rows=1500), **design), fit, 1e-5)
    assert_same_fit(cj.mle(formula, data, devices="local", **design), fit, 1e-5)
    twice = cj.mle(formula, pd.concat([data, data]).assign(row=np.tile(data.index, 2)), cluster="row")
    np.testing.assert_allclose(twice.bse[["x", "w"]], once.bse[["x", "w"]], rtol=0.15)
    assert not np.allclose(fit.params, once.params, rtol=1e-3)


@pytest.mark.parametrize("name", ["two regressors", "both censored", "square", "logit", "0-1 censoring"])
def test_other_models_recover_the_truth(name):
    case = CASES[name]
    fit = cj.mle(case.formula, population(4000, 4, skewed=True), dist="flexible", **case.options)
    assert_covers(fit, case.truth)
    assert (fit.bse < 0.15).all()


def test_independent_censoring_is_allowed_for():
    data = draw("endogenous", "skewed", 4000)
    lost = np.random.default_rng(5).random(len(data)) < special.ndtr(0.4 * data["w"] - 1)
    data["x"] = data["x"].clip(lower=-1.0).mask(lost, -1.0)
    assert_covers(cj.mle("y ~ [cens(x, lower=-1, mixed=True) ~ z] + w", data), {"x": 1.0, "w": 0.5})


def test_a_fixed_chance_of_independent_censoring_is_used():
    data = draw("endogenous", "normal", 4000)
    data["x"] = data["x"].clip(lower=-1.0).mask(np.arange(len(data)) % 4 == 0, -1.0)
    table = cj.sensitivity("y ~ [cens(x, lower=-1) ~ z] + w", data, independent=[0.0, 0.25])
    wrong, right = ((table["estimate"] - 1) / table["std_error"]).abs()
    assert (table["law"] == "flexible").all() and right < 3 and table["estimate"].nunique() == 2 and right < wrong


def test_a_logits_effects_and_predictions_are_the_true_ones():
    data = population(4000, 4, skewed=True)
    fit, chance = (
        cj.mle(f"logit ~ {BRACKET} + w", data, family="logit"),
        special.expit(-0.2 + 0.8 * data.a + 0.5 * data.w),
    )
    effects = fit.marginal_effects()
    gaps = effects["estimate"] - np.array([0.8, 0.5]) * np.mean(chance * (1 - chance))
    assert (gaps.abs() < 3 * effects["std_error"]).all() and (effects["std_error"] < 0.015).all()
    assert (fit.predict() - chance).groupby(data["lo"]).mean().abs().max() < 0.03


def test_the_members_of_a_result_work():
    fit, data = fitted("endogenous", "skewed")
    fit, kappa = pickle.loads(pickle.dumps(fit)), fit.equations["endogeneity"].loc["kappa"]
    assert abs(kappa["estimate"] - 0.6) < 3 * kappa["std_error"] and fit.exogeneity_test().pvalue < 1e-10
    first = fit.equations["regressor"].loc["z"]
    assert abs(first["estimate"] - 0.8) < 3 * first["std_error"] and "scale" in fit.equations
    np.testing.assert_allclose(fit.predict(data.drop(columns="y").head(50)), fit.predict().head(50))
    assert abs((data["y"] - fit.predict()).mean()) < 0.03 and fit.predict().attrs["law"] == "flexible"
    np.testing.assert_allclose(fit.marginal_effects().loc[["x", "w"], "std_error"], fit.bse[["x", "w"]], rtol=1e-6)
    np.testing.assert_allclose(fit.conf_int(method="lr"), fit.conf_int(), atol=0.01)
    np.testing.assert_allclose(fit.bootstrap(400).std(), fit.bse, rtol=0.15)
    copies = fit.impute(2)
    assert copies.attrs["law"] == "mixture" and (copies[1][data["x"] > data["top"]] >= data["top"][0]).all()


def test_an_irrelevant_instrument_gives_an_unbounded_set():
    data = fitted("endogenous", "skewed")[1]
    fit = cj.mle(FORMULAS["endogenous"], data.assign(z=np.random.default_rng(7).normal(size=len(data))))
    assert any("weak" in note for note in fit.notes) and np.isinf(fit.conf_set("x")).any()


def test_an_outcomes_bounds_are_attained_and_a_regressors_hold_the_truth():
    data = draw("brackets", "skewed", 1500)
    data = data.assign(floor=np.floor(data["y"]), lo=np.floor(2 * data["x"]) / 2).eval(
        "ceiling = floor + 1\nhi = lo + 0.5"
    )
    lever = np.linalg.pinv(data.assign(one=1.0)[["one", "x", "w"]])[1]
    ends = [sign * optimize.linprog(sign * lever, bounds=data[["floor", "ceiling"]].to_numpy()).fun for sign in (1, -1)]
    np.testing.assert_allclose(cj.mle("interval(floor, ceiling) ~ x + w", data).bounds().loc["x"], ends)
    fit = cj.mle(f"y ~ {BRACKET} + w", data)
    lower, upper = fit.bounds().loc[BRACKET]
    assert 0.7 < lower < 0.95 < 1.05 < upper < 1.4 and "Manski and Tamer" in fit.summary()
    with pytest.raises(cj.OptionError, match="closed bracket"):
        fitted("top code", "skewed")[0].bounds()


def test_refusals_give_a_reason_and_the_default_still_fits():
    data = population(800)
    with pytest.raises(cj.OptionError, match="may depend on the outcome"):
        cj.mle(CASES["missing"].formula, data, dist="flexible", missing="keep")
    with pytest.raises(cj.OptionError, match="no Hessian"):
        cj.mle(CASES["brackets"].formula, data, dist="flexible", cov_type="hessian")
    assert cj.mle(CASES["brackets"].formula, data, cov_type="hessian").dist == "normal"

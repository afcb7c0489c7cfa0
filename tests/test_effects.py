"""Absorbed effects in linear fits."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from design_samples import assert_matches, panel_frame

import censjax as cj
from censjax.cli import main

PANEL = panel_frame()
MODEL = "y ~ cens(x, upper=1) + w"
FORMULA = f"{MODEL} | person + year"


def assert_same_slopes(fit, other, tolerance=1e-8):
    np.testing.assert_allclose(fit.params, other.params[fit.params.index], rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("effects", FORMULA, {}),
        ("effects", f"{MODEL} | C(year) + person", {"cluster": "person", "cov_type": "HC1"}),
        ("effects, HC1", FORMULA, {"cov_type": "HC1"}),
        ("effects, hessian", FORMULA, {"cov_type": "hessian"}),
        ("effects, two ways", FORMULA, {"cluster": ["person", "firm"], "weights": "wt"}),
        ("effects, not nested", FORMULA, {"cluster": "firm"}),
        ("three effects", "y ~ cens(x, upper=1) * w | firm + year + person", {"weights": "wt"}),
        ("interacted effects", f"{MODEL} | person + firm^year", {}),
        ("interacted effects", f"{MODEL} | year:firm + person", {}),
        ("large groups", f"{MODEL} | year", {}),
    ],
)
def test_complete_cases_match_fixest(name, formula, options):
    fits = [cj.mle(formula, PANEL, **options), cj.ols(formula, PANEL, **options)]
    if name != "effects, hessian":
        fits.append(cj.sel(formula.replace("cens(x, upper=1)", "x"), PANEL, subset="x < 1", **options))
    for fit in fits:
        df, rows = assert_matches(fit, name)["df"]
        assert (fit.df_inference or df, fit.nobs, fit.rows.total) == (df, rows, len(PANEL))


def test_other_linear_fits_match_fixest():
    assert_matches(cj.ols(FORMULA, PANEL, method="naive"), "effects, naive")
    fit = cj.sel("r ~ w + [q ~ z] | person + year", PANEL, weights="wt")
    assert_matches(fit, "effects, 2sls")
    assert "effects are absorbed" in fit.summary() and fit.first_stage()["q"] > 100


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dummy"},
        {"method": "substitute"},
        {"method": "tail_mean", "known_mean": 2},
    ],
)
def test_the_other_treatments_are_those_with_dummies(options):
    found = cj.ols(f"{MODEL} | firm + year", PANEL, **options)
    assert_same_slopes(found, cj.ols(f"{MODEL} + C(firm) + C(year)", PANEL, **options))


def test_limits_that_differ_by_row_are_held_as_with_dummies():
    frame, model = PANEL.assign(top=1 + 0.3 * np.tanh(PANEL["w"] + PANEL["z"])), "y ~ cens(x, upper=top) + w"
    found, dummies = (cj.mle(model + end, frame, cov_type="HC0") for end in ("| year", "+ C(year)"))
    assert_same_slopes(found, dummies)
    np.testing.assert_allclose(found.bse, dummies.bse[found.bse.index], rtol=1e-6)
    assert "controls for them" in found.notes[-1]


def test_comparisons_and_tests_take_effects():
    compared, test = cj.compare(FORMULA, PANEL), cj.censoring_bias_test(FORMULA, PANEL, terms="x")
    assert_matches(compared["mle"], "effects")
    assert_matches(compared["naive"], "effects, naive")
    assert compared.tests == (test,) and test.pvalue < 0.01 and "person" in compared.summary()
    absorbed, dummies = (
        cj.censoring_bias_test(MODEL + end, PANEL, terms="x", cov_type="HC0") for end in ("| year", "+ C(year)")
    )
    assert absorbed.statistic == pytest.approx(dummies.statistic)
    moved = cj.sensitivity(FORMULA, PANEL, upper=[0.5, 1.0])
    assert moved["estimate"][1.0] == pytest.approx(compared["mle"].params["x"]) != moved["estimate"][0.5]


def test_a_result_has_tests_tables_and_predictions():
    fit = pickle.loads(pickle.dumps(cj.mle(FORMULA, PANEL)))
    assert "person (" in fit.summary() and "Absorbed levels" in cj.table(fit).to_latex()
    np.testing.assert_allclose(fit.conf_int(method="lr"), fit.conf_int(), rtol=5e-3)
    np.testing.assert_allclose(fit.bootstrap(400).std(), fit.bse, rtol=0.15)
    used = PANEL.loc[fit.influence().index]
    design = pd.get_dummies(used[["x", "w", "person", "year"]], columns=["person", "year"]).to_numpy(float)
    fitted = design @ np.linalg.lstsq(design, used["y"])[0]
    effects = fit.fixed_effects()
    by_hand = used[["x", "w"]] @ fit.params + used["person"].map(effects["person"]) + used["year"].map(effects["year"])
    by_sel = cj.sel("y ~ x + w | person + year", used).predict(used)
    for found in (fit.predict().dropna(), fit.predict(used.drop(columns="y")), by_hand, by_sel):
        np.testing.assert_allclose(found, fitted, atol=1e-8)
    assert fit.predict(used[:2].assign(person=[-1, used["person"].iloc[0]], x=[0, 5])).isna().all()
    np.testing.assert_allclose(fit.residuals().dropna(), used["y"] - fitted, atol=1e-8)
    assert fit.dose_response(values=[2], reference=0)["estimate"].item() == pytest.approx(2 * fit.params["x"])
    with pytest.raises(cj.OptionError, match="absorbs effects"):
        fit.impute()


def test_coding_order_and_units_do_not_matter():
    frame = PANEL.sample(frac=1, random_state=0).assign(w=PANEL["w"] + 1e5, y=PANEL["y"] - 1e5)
    frame = frame.assign(person="no. " + frame["person"].astype(str), region=frame["person"] % 7, all=1)
    fit = cj.mle("y ~ 0 + own + w + cens(x, upper=1) | year + region + all + person", frame)
    assert_same_slopes(fit, cj.mle(FORMULA, PANEL))
    assert "leave no variation: own" in fit.notes[-1]
    gappy = cj.ols(FORMULA, PANEL.assign(person=PANEL["person"].mask(PANEL.index < 3)))
    assert gappy.rows.dropped["person is missing"] == 3


def test_a_long_chain_of_levels_is_solved():
    rng, links = np.random.default_rng(0), np.arange(1200) // 3
    frame = pd.DataFrame({"worker": links // 2, "firm": (links + 1) // 2, "x": rng.normal(size=1200)})
    frame["y"] = frame["x"] + frame["worker"] - 0.7 * frame["firm"] + rng.normal(size=1200)
    # With no loop in the chain, each link has an effect of its own.
    assert_same_slopes(cj.ols("y ~ x | worker + firm", frame), cj.ols("y ~ x | worker:firm", frame))


def test_memory_grows_with_the_rows_and_not_with_the_levels():
    frame = panel_frame(people=10_000, periods=4)
    tracemalloc.start()
    fit = cj.mle(f"{FORMULA} + firm", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * len(frame) and abs(fit.params["x"] - 1) < 4 * fit.bse["x"]


def with_gaps(frame, seed=0):
    """r is missing more often where the endogenous q is high, and for some people than for others."""
    chance = 1 / (1 + np.exp(1.2 * frame["q"] - 1.5 * frame["own"] - 1))
    return frame.assign(r=frame["r"].where(np.random.default_rng(seed).random(len(frame)) < chance))


def test_sel_mends_the_bias_of_complete_cases_within_people():
    frame, formula = with_gaps(panel_frame(people=8000, periods=3)), "r ~ w + [q ~ z] | person + year"
    compared = cj.compare(formula, frame)
    fit, dropped = compared["efficient"], compared["validation"]
    assert abs(fit.params["q"] - 1) < 3 * fit.bse["q"] and dropped.params["q"] < 1 - 4 * dropped.bse["q"]
    assert fit.average_partial_effects()["estimate"]["q"] == pytest.approx(fit.params["q"])
    assert "within the effects" in fit.summary()
    assert fit.bootstrap(400)["q"].std() == pytest.approx(fit.bse["q"], rel=0.15)


def test_sel_errors_are_those_of_leaving_out_each_person():
    frame, formula = with_gaps(panel_frame(people=60, periods=8)), "r ~ [q ~ z] | person"
    fit = cj.sel(formula, frame, response="exogenous")
    moves = [
        fit.params["q"] - cj.sel(formula, frame[frame["person"] != p], response="exogenous").params["q"]
        for p in range(12)
    ]
    influence = fit.influence()["q"].groupby(frame["person"]).sum()[:12]
    assert np.linalg.norm(influence - moves) < 0.2 * np.linalg.norm(moves)


def test_with_nothing_else_seen_a_missing_outcome_leaves_complete_cases():
    fit = cj.sel("y ~ x + w | person + year", PANEL.assign(y=PANEL["y"].where(PANEL["x"] < 1)))
    assert_matches(fit, "effects")
    assert "add nothing" in fit.notes[-1]


@pytest.mark.parametrize(
    ("fit", "formula", "options", "words"),
    [
        (cj.mle, f"{MODEL} | person | year", {}, "comes once"),
        (cj.sel, "r ~ w | person | q ~ z", {}, r"\[x ~ z\]"),
        (cj.mle, f"{MODEL} | 1", {}, "names no effect"),
        (cj.mle, f"{MODEL} | log(year)", {}, "is neither"),
        (cj.mle, f"{MODEL} | persons", {}, "Did you mean 'person'"),
        (cj.mle, f"{MODEL} | person:year", {}, "alone in its level"),
        (cj.mle, "y ~ cens(own, upper=1) + w | person", {}, "'own' is not identified"),
        (cj.ols, "y ~ own | person", {}, "No regressor varies"),
        (cj.ols, "own ~ w | person", {}, "exactly"),
        (cj.ols, FORMULA, {"method": "proxy"}, "needs 30"),
        (cj.sel, "r ~ w + [q ~ own] | person", {}, "no variation in its instruments"),
        (cj.sel, "r ~ w + [q ~ z] | person", {"moments": "conditional"}, "need 30 rows"),
    ],
)
def test_what_cannot_be_absorbed_is_refused(fit, formula, options, words):
    with pytest.raises(cj.CensjaxError, match=words):
        fit(formula, PANEL, **options)


def test_a_stream_takes_effects_as_dummies(tmp_path):
    PANEL.to_parquet(path := tmp_path / "panel.parquet")
    assert_same_slopes(
        cj.mle(f"{MODEL} | year", PANEL), cj.mle(f"{MODEL} | year", cj.stream(path, part_rows=300)), 1e-6
    )


def test_the_command_line_takes_effects_and_an_offset(tmp_path, capsys):
    PANEL.assign(y=PANEL["y"] + np.log(PANEL["years"])).to_csv(path := tmp_path / "panel.csv", index=False)
    assert main(["mle", str(path), FORMULA, "--offset", "log(years)", "--no-cache", "--format", "csv"]) == 0
    assert float(capsys.readouterr().out.splitlines()[1].split(",")[2]) == pytest.approx(
        cj.mle(FORMULA, PANEL).bse["x"]
    )
    assert main(["mle", str(path), FORMULA, "--offset", "open('a')"]) != 0

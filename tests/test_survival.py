"""Weibull and Cox models, against R's survival package, brute-force integrals and simulated truth."""

import json
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from exposure_samples import SLOPE, TIME, cohort, right_side
from samples import assert_same_fit
from scipy import integrate, optimize, stats

import censjax as cj

DATA = Path(__file__).parent / "data"
PLAIN, MARKED = f"{TIME} ~ {right_side(marked=False)}", f"{TIME} ~ {right_side()}"
LATE = cohort(600, 1, late=True)


@cache
def reference():
    """The rows and the fits that `data/survival_reference.R` writes."""
    return pd.read_csv(DATA / "survival.csv"), json.loads((DATA / "survival_reference.json").read_text())


@cache
def fitted(family, dist):
    return cj.mle(MARKED, LATE, family=family, entry="start", dist=dist)


@pytest.mark.parametrize(("case", "outcome"), [("weibull", TIME), ("brackets", "interval(low, high)")])
def test_a_weibull_fit_is_survreg(case, outcome):
    frame, expected = reference()[0], reference()[1][case]
    fit = cj.mle(f"{outcome} ~ x + w", frame, family="weibull", cov_type="hessian")
    np.testing.assert_allclose(fit.params, expected["params"], atol=1e-7)
    np.testing.assert_allclose(fit.bse, expected["bse"], rtol=1e-6)
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-7)
    shape = fit.equations["baseline"].loc["shape", "estimate"]
    law = stats.weibull_min(shape, scale=np.exp(-(np.c_[np.ones(3), frame[["x", "w"]][:3]] @ fit.params) / shape))
    np.testing.assert_allclose(fit.predict(frame[["x", "w"]][:3]), law.mean())
    np.testing.assert_allclose(fit.survival([200], frame[:3])[200], law.sf(200))


@pytest.mark.parametrize(
    ("case", "time", "options"),
    [
        ("cox", "time", {}),
        ("ties", "years", {}),
        ("entry", "time", {"entry": "start"}),
        ("design", "time", {"weights": "wt", "cluster": "psu"}),
    ],
)
def test_a_cox_fit_is_coxph(case, time, options):
    frame, expected = reference()[0], reference()[1][case]
    fit = cj.mle(f"cens({time}, flag=alive, upper={time}) ~ x + w", frame, family="cox", **options)
    assert list(fit.params.index) == ["x", "w"] and fit.events == (frame["alive"] == 0).sum()
    assert (abs(fit.params - expected["params"]) < 0.05 * np.array(expected["bse"])).all()
    np.testing.assert_allclose(fit.bse, expected["bse"], rtol=0.04)
    if case == "cox":
        np.testing.assert_allclose(fit.survival([100, 400], frame[:1]).iloc[0], expected["survival"], atol=0.005)
        np.testing.assert_allclose(fit.residuals()[:20], expected["residuals"], rtol=0.05, atol=0.005)
        assert fit.llf == pytest.approx(expected["llf"], abs=0.5)


def test_only_the_order_of_times_matters_to_cox_and_no_unit_to_weibull():
    bent = LATE.assign(time=np.log(LATE["time"]), start=np.log(LATE["start"])).sample(frac=1, random_state=0)
    assert_same_fit(cj.mle(MARKED, bent, family="cox", entry="start"), fitted("cox", "auto"))
    slow = LATE.assign(time=3e4 * LATE["time"] ** 0.1, start=3e4 * LATE["start"] ** 0.1)
    other = cj.mle(MARKED, slow, family="weibull", entry="start")
    np.testing.assert_allclose(other.params[1:], fitted("weibull", "auto").params[1:], rtol=1e-6)


def test_delayed_entry_under_a_law_is_the_integral_over_the_survivors():
    fit = fitted("weibull", "normal")
    (intercept, slope, control), equations = fit.params, {k: part["estimate"] for k, part in fit.equations.items()}
    shape, x = equations["baseline"]["shape"], np.log(LATE["x0"])
    law = stats.norm(
        LATE.assign(Intercept=1.0)[equations["regressor"].index] @ equations["regressor"], equations["scale"]["sigma_v"]
    )

    def times(x):
        return stats.weibull_min(shape, scale=np.exp(-(intercept + slope * x + control * LATE["w"]) / shape))

    def joint(x):
        return law.pdf(x) * np.where(LATE["alive"], times(x).sf(LATE["time"]), times(x).pdf(LATE["time"]))

    grid = np.linspace(-7, x.min(), 401), np.linspace(-7, 7, 201)
    hidden = integrate.simpson([joint(point) for point in grid[0]], x=grid[0], axis=0)
    entered = integrate.simpson([law.pdf(u) * times(u).sf(LATE["start"]) for u in grid[1]], x=grid[1], axis=0)
    assert fit.llf == pytest.approx(np.log(np.where(x > x.min(), joint(x), hidden) / entered).sum(), abs=1e-4)


def test_delayed_entry_without_a_law_is_the_maximum():
    rows = LATE[LATE["x0"] > LATE["lod"]]

    def loss(params):
        index = params[0] + params[1] * np.log(rows["x0"]) + params[2] * rows["w"]
        law = stats.weibull_min(np.exp(params[3]), scale=np.exp(-index / np.exp(params[3])))
        return -np.sum(
            np.where(rows["alive"], law.logsf(rows["time"]), law.logpdf(rows["time"])) - law.logsf(rows["start"])
        )

    np.testing.assert_allclose(fitted("weibull", "auto").params, optimize.minimize(loss, np.zeros(4)).x[:3], atol=1e-4)


@pytest.mark.parametrize("family", ["weibull", "cox"])
def test_a_law_gains_on_complete_cases_and_its_members_work(family, tmp_path):
    default, normal = fitted(family, "auto"), fitted(family, "normal")
    for fit in (default, normal):
        assert (abs(fit.params - SLOPE) < 3 * fit.bse)[["log(x0)", "w"]].all()
    assert default.dist == "free" and normal.bse["log(x0)"] < 0.85 * default.bse["log(x0)"]
    assert "hazard ratio" in default.summary(exponentiate=True) and "normal law" in default.summary()
    assert min(test.pvalue for test in default.normality_tests()) > 1e-3
    normal.save(tmp_path / "fit.json")
    np.testing.assert_allclose(cj.load(tmp_path / "fit.json").predict(LATE), normal.predict())
    hidden = LATE["x0"] == LATE["lod"]
    assert (default.impute(1)[1][hidden] < np.log(LATE["lod"][0])).all()
    assert default.survival(1.0)[1.0].isna().equals(hidden)
    assert normal.predict(LATE.drop(columns=["time", "alive", "start"])).gt(0).all()
    assert default.lr_test("w = 0.5").statistic == pytest.approx(
        default.wald_test("w = 0.5").statistic, rel=0.1, abs=0.01
    )


def test_a_stream_gives_the_same_fit(tmp_path):
    LATE.to_parquet(path := tmp_path / "rows.parquet", row_group_size=250)
    streamed = cj.mle(MARKED, cj.stream(path, part_rows=250), family="cox", entry="start")
    assert_same_fit(streamed, fitted("cox", "auto"), 1e-6)


def test_a_weibull_fit_is_a_function_of_its_columns():
    other = cohort(600, 2, late=True)
    with jax.enable_x64(True):
        found = fitted("weibull", "auto").as_function()({name: other[name].to_numpy(float) for name in other})
    expected = cj.mle(MARKED, other, family="weibull", entry="start").params
    assert {name: float(value) for name, value in found.params.items()} == pytest.approx(dict(expected), rel=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("y ~ w", {"entry": "start"}, cj.OptionError, "needs family"),
        (PLAIN, {"family": "cox", "entry": "y"}, cj.DataError, "not after the time of entry"),
        (PLAIN, {"family": "weibull", "entry": "w"}, cj.DataError, "enter before it"),
        (PLAIN + " - 1", {"family": "cox"}, cj.FormulaError, "baseline hazard"),
        ("y ~ w", {"family": "weibull"}, cj.DataError, "positive time"),
        ("cens(time, lower=0.5) ~ w", {"family": "cox"}, cj.DataError, "right-censored"),
        ("cens(time, upper=1, mixed=True) ~ w", {"family": "weibull"}, cj.FormulaError, "cannot be mixed"),
        (MARKED, {"family": "cox", "dist": "flexible"}, cj.OptionError, "a hazard"),
    ],
)
def test_bad_input(formula, options, error, message):
    with pytest.raises(error, match=message):
        cj.mle(formula, LATE, **options)

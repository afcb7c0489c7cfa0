"""`impute`, against the values that were hidden, an exact conditional law and the fits of the full data."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from exposure_samples import SLOPE, TIME, cohort, right_side
from scipy import special, stats

import censjax as cj
from censjax.core.imputation.convergence import split_r_hat

ROWS, LINEAR = 2000, f"y ~ {right_side()}"


@cache
def imputed(law):
    frame = cohort(ROWS, 0, law)
    return frame, cj.impute(f"y ~ {right_side(law)}", frame, copies=10)


def assert_near_the_full_fit(formula, copies, full, **options):
    """Imputation may move an estimate by as much as the information that is missing allows."""
    pooled, whole = cj.pool(cj.mle(formula, copy, **options) for copy in copies), cj.mle(formula, full, **options)
    assert (abs(pooled.params - whole.params) < 2.5 * pooled.bse).all()
    assert (pooled.bse > 0.9 * whole.bse).all() and (pooled.bse < 3 * whole.bse).all()


@pytest.mark.parametrize("law", ["normal", "skewed", "lognormal"])
def test_draws_follow_the_hidden_values_and_leave_the_rest_alone(law):
    frame, copies = imputed(law)
    hidden = frame["x0"] == frame["lod"]
    assert len(copies) == 10 and copies.converged and copies.convergence["imputed"].iloc[0] == hidden.sum()
    for copy in copies:
        pd.testing.assert_frame_equal(copy.assign(x0=copy["x0"].mask(hidden, frame["lod"])), frame, check_exact=True)
        assert copy["x0"][hidden].between(0, frame["lod"][0], inclusive="neither").all()
    draws = pd.concat([copy[hidden] for copy in copies])
    assert stats.ks_2samp(draws["x0"], frame["true0"][hidden]).statistic < 0.1
    assert_near_the_full_fit(f"y ~ {right_side(law, marked=False)}", copies, frame.assign(x0=frame["true0"]))


def test_draws_lean_on_the_outcome_as_the_exact_conditional_law_does():
    frame, copies = imputed("normal")
    rows, variance = frame[frame["x0"] == frame["lod"]], 1 / (1 + SLOPE**2)
    mean, sd = variance * (0.5 * rows["w"] + SLOPE * (rows["y"] - 1 - SLOPE * rows["w"])), np.sqrt(variance)
    draws = np.log([copy["x0"][rows.index] for copy in copies])
    exact = stats.truncnorm(-np.inf, (np.log(rows["lod"]) - mean) / sd, mean, sd).mean()
    given = np.c_[np.ones(len(rows)), rows[["y", "w"]]]
    found, wanted = (np.linalg.lstsq(given, own)[0] for own in (draws.mean(axis=0), exact))
    assert found[1] == pytest.approx(wanted[1], rel=0.35) and abs(draws.mean() - exact.mean()) < 0.15
    # The copies differ by more than the draws alone would make them, since the parameters differ too.
    assert draws.mean(axis=1).std() > 1.5 * draws.std(axis=0).mean() / np.sqrt(len(rows))


def test_a_seed_repeats_and_any_container_serves():
    frame, copies = imputed("normal")
    again = pickle.loads(pickle.dumps(cj.impute(LINEAR, dict(frame.items()), copies=2)))
    pd.testing.assert_frame_equal(again[1], copies[1])
    assert not cj.impute(LINEAR, frame, copies=1, seed=1)[0].equals(copies[0]) and "r_hat" in repr(again)


def test_text_a_limit_for_each_row_and_rows_that_are_left_out():
    frame = cohort(ROWS, 1).assign(urine=np.exp(np.sin(np.arange(ROWS)) / 3)).set_axis(np.arange(ROWS)[::-1] // 2)
    hidden = (frame["true0"] * frame["urine"] < 0.75).to_numpy()
    frame = frame.assign(
        x0=np.where(hidden, "<0.75", frame["true0"] * frame["urine"]), urine=frame["urine"].mask(np.arange(ROWS) < 20)
    )
    copies = cj.impute("y ~ log10(cens(x0) / urine) + w", frame, copies=5)
    lost = frame["urine"].isna().to_numpy()
    assert dict(copies.rows.dropped) == {"urine is missing": 20} and copies[0].index.equals(frame.index)
    assert (copies[0]["x0"].isna() == (hidden & lost)).all() and copies[0]["x0"][hidden].max() < 0.75
    assert_near_the_full_fit("y ~ log10(x0 / urine) + w", copies, frame.assign(x0=frame["true0"] * frame["urine"]))


def test_controls_of_every_kind_brackets_curves_and_the_outcome_are_filled():
    rng, full = np.random.default_rng(0), cohort(ROWS, 2, count=2)
    group = np.array(["a", "b", "c"])[np.digitize(full["w"] + rng.logistic(size=ROWS), [-1, 1])]
    full = full.assign(g=group, age=(50 + 8 * np.log(full["true0"]) + 6 * rng.normal(size=ROWS)).round().clip(18))
    full = full.assign(x0=full["true0"], lo=np.log(full["true1"]))
    full["y"] += full.eval("0.3 * log(x0)**2 + (g == 'b') * (1 + 0.5 * lo) + 2 * log(age)")
    gaps = {name: full[name].mask(rng.random(ROWS) < special.expit(0.7 * full["y"] - 8.5)) for name in ("g", "age")}
    frame = full.assign(
        **gaps, lo=np.floor(full["lo"]), hi=np.floor(full["lo"]) + 1, y=full["y"].mask(rng.random(ROWS) < 0.05)
    )
    formula = "y ~ log({0}) + I(log({0}) ** 2) + {1} * g + log(age) + w"
    copies = cj.impute(formula.format("cens(x0, lower=lod)", "interval(lo, hi)"), frame, copies=10)
    first = copies[0]
    assert first.notna().all(axis=None) and first["g"].dtype == full["g"].dtype and not (first["age"] % 1).any()
    assert first["lo"].between(frame["lo"], frame["hi"]).all() and first["lo"].equals(first["hi"].rename("lo"))
    pd.testing.assert_frame_equal(first[["g", "age", "y"]].where(frame.notna()), frame[["g", "age", "y"]])
    assert_near_the_full_fit(formula.format("x0", "lo"), copies, full)
    assert abs(first["y"] - full["y"])[frame["y"].isna()].mean() < 1.5


def test_many_exposures_for_a_binary_outcome_and_another_tool():
    frame = cohort(1000, 3, "skewed", 12)
    copies = cj.impute(f"ill ~ {right_side(count=12)}", frame, family="logit", copies=5)
    formula = "ill ~ " + right_side(count=12, marked=False).replace("log", "np.log")
    pooled = cj.pool(smf.logit(formula, copy).fit(disp=False) for copy in copies)
    whole = smf.logit(formula, frame.assign(**{f"x{j}": frame[f"true{j}"] for j in range(12)})).fit(disp=False)
    assert (abs(pooled.params - whole.params) < 2 * pooled.bse).all()
    assert np.log(copies[0][["x0", "x11"]]).corr().iloc[0, 1] == pytest.approx(
        np.log(frame[["true0", "true11"]]).corr().iloc[0, 1], abs=0.03
    )


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_a_time_to_an_event_with_delayed_entry(family):
    frame, options = cohort(ROWS, 4, "skewed", late=True), {"family": family, "entry": "start"}
    copies = cj.impute(f"{TIME} ~ {right_side()}", frame, copies=5, **options)
    assert copies[0]["time"].equals(frame["time"])
    assert_near_the_full_fit(f"{TIME} ~ {right_side(marked=False)}", copies, frame.assign(x0=frame["true0"]), **options)


def test_weights_undo_a_sample_that_was_drawn_by_its_outcome():
    everyone, design = cohort(3 * ROWS, 5), {"weights": "wt", "cluster": "psu"}
    chance = np.where(abs(everyone["y"] - 1 - everyone["w"]) > 1.2, 1.0, 0.15)
    frame = everyone.assign(wt=1 / chance, psu=np.arange(3 * ROWS) % 80)[
        np.random.default_rng(0).random(3 * ROWS) < chance
    ]
    hidden, copies = frame["x0"] == frame["lod"], cj.impute(LINEAR, frame, copies=10, **design)
    assert_near_the_full_fit("y ~ log(x0) + w", copies, frame.assign(x0=frame["true0"]), **design)
    spreads = [
        np.cov(np.log(x[hidden]), frame["y"][hidden])[0, 1] for x in (frame["true0"], *(c["x0"] for c in copies))
    ]
    assert np.mean(spreads[1:]) == pytest.approx(spreads[0], rel=0.4)


def test_a_censored_count_with_an_offset():
    frame = cohort(300, 6).assign(years=np.linspace(1, 5, 300))
    full = frame.assign(
        x0=frame["true0"], n=np.random.default_rng(0).poisson(frame.eval("years * true0 ** 0.5 * exp(0.3 * w)"))
    )
    options = {"family": "poisson", "offset": "log(years)"}
    copies = cj.impute(
        f"cens(n, upper=9) ~ {right_side()}", frame.assign(n=full["n"].clip(upper=9)), copies=5, **options
    )
    assert (copies[0]["n"].clip(upper=9) == full["n"].clip(upper=9)).all() and copies[0]["n"].max() > 12
    assert_near_the_full_fit("n ~ log(x0) + w", copies, full, **options)


def test_chains_that_have_not_converged_are_refused():
    noise = np.random.default_rng(0).normal(size=(5, 400, 1))
    assert split_r_hat(noise) < 1.02 and split_r_hat(noise + np.linspace(0, 8, 400)[:, None]) > 1.25
    assert split_r_hat(noise + np.arange(5)[:, None, None]) > 1.25
    frame = imputed("normal")[0]
    with pytest.raises(cj.ConvergenceError, match="After 8 sweeps"):
        cj.impute(LINEAR, frame, sweeps=8)
    assert not cj.impute(LINEAR, frame, sweeps=8, allow_unconverged=True).converged


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        (LINEAR, {"copies": 0}, cj.OptionError, "copies must be"),
        (LINEAR, {"sweeps": 2.5}, cj.OptionError, "sweeps must be"),
        (LINEAR, {"family": "logit"}, cj.DataError, "0 or 1"),
        (LINEAR, {"freq_weights": "ill"}, cj.OptionError, "share their draws"),
        (LINEAR + " + x0", {}, cj.FormulaError, "outside cens"),
        ("y ~ w", {}, cj.DataError, "nothing to impute"),
        ("y ~ cens(log(x0), lower=0)", {}, cj.FormulaError, "name them directly"),
        ("y ~ cens(x0, lower=lod, mixed=True)", {}, cj.FormulaError, "lost at random"),
        ("y ~ [cens(x0, lower=lod) ~ w]", {}, cj.FormulaError, "instruments"),
    ],
)
def test_bad_input(formula, options, error, message):
    with pytest.raises(error, match=message):
        cj.impute(formula, cohort(200, 0), **options)

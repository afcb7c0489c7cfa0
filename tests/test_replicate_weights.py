"""Replicate weights."""

import numpy as np
import pandas as pd
import pytest
from design_samples import assert_matches, replicate_frame
from samples import assert_same_fit

import censjax as cj
from censjax.cli import main

SURVEY, FORMULA = replicate_frame(), "y ~ cens(x, lower=0) + w"
KINDS = {
    "brr": {"replicate_type": "brr"},
    "fay": {"replicate_type": "brr", "fay": 0.3},
    "jk": {"replicate_type": "jackknife"},
    "jkn": {"replicate_scale": [0.5] * 24},
    "sdr": {"replicate_type": "sdr"},
    "boot": {"replicate_type": "bootstrap"},
}


def design(kind):
    return {"weights": "wt", "replicate_weights": f"{kind}*", **KINDS[kind]}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_matches_r(kind):
    options = design(kind) | {"subset": "age >= 40"}
    plain = cj.sel("y ~ x + w", SURVEY, **options | {"subset": "age >= 40 & x > 0"})
    for fit in (cj.mle(FORMULA, SURVEY, **options), cj.ols(FORMULA, SURVEY, **options), plain):
        assert [fit.df_inference] == assert_matches(fit, kind)["df"]
    logit = cj.mle("sick ~ cens(x, lower=0) + w", SURVEY, family="logit", **design(kind))
    assert_matches(logit, f"{kind}, logit", 3e-3)


def squares(params, row):
    return -((row["y"] - params["a"] - params["b"] * row["x"]) ** 2)


GAPPY = SURVEY.assign(y=SURVEY["y"].where(SURVEY["age"] % 3 > 0), x=1.0 * (SURVEY["x"] > 1), z=1.0 * (SURVEY["z"] > 0))


@pytest.mark.parametrize(
    ("fit", "tolerance"),
    [
        (lambda **options: cj.mle(FORMULA, SURVEY, dist="normal", **options), 2e-3),
        (lambda **options: cj.sel("y ~ [x ~ z]", GAPPY, moments="linear", **options), 1e-6),
        (lambda **options: cj.likelihood(squares, SURVEY, start={"a": 0.0, "b": 0.0}, **options), 2e-3),
        # The replicates keep the fit's choice of curves, so the loop needs a model in which it chooses none.
        (lambda **options: cj.mle("cens(y, upper=3) ~ z + w", SURVEY, **options), 0.03),
        # These apply the replicate weights to the rows' influence.
        (lambda **options: cj.mle(f"{FORMULA} | unit", SURVEY, **options), 0.05),
    ],
    ids=["normal law", "missing values", "own likelihood", "quantile", "effects"],
)
def test_the_batch_is_a_loop_over_the_replicates(fit, tolerance):
    found = fit(**design("fay"))
    moves = np.array([fit(weights=f"fay{r}").params - found.params for r in range(1, 17)])
    np.testing.assert_allclose(found.bse, np.sqrt((moves**2).mean(axis=0)) / 0.7, rtol=tolerance)


def test_the_quick_refits_of_sel_are_its_compiled_ones():
    frame = SURVEY.assign(y=SURVEY["y"].where((SURVEY["x"] < 1) | (SURVEY["age"] % 2 == 0)))
    found = cj.sel("y ~ w + [x ~ z]", frame, moments="linear", **design("fay"))
    refit = cj.sel("y ~ w + [x ~ z]", frame, moments="linear", weights="wt").as_function()
    refits = [list(refit(frame, frame[f"fay{r}"] / frame["wt"]).params.values()) for r in range(1, 17)]
    moves = np.array(refits) - found.params.to_numpy()
    np.testing.assert_allclose(found.bse, np.sqrt(np.mean(np.square(moves), axis=0)) / 0.7, rtol=2e-3)


def test_efficient_moments_move_as_their_influence_says():
    rng = np.random.default_rng(0)
    w, z, v, e = rng.normal(size=(4, 3000))
    factors = rng.choice([0.9, 1.1], (60, 3000))
    frame = {"y": z + v + 2 * w**2 + e + v, "x": z + v, "w": w, "z": z, "wt": 1.0}
    frame |= {f"rep{r}": own for r, own in enumerate(factors)}
    fit = cj.sel("y ~ w + [x ~ z]", frame, weights="wt", replicate_weights="rep*", replicate_type="brr", fay=0.9)
    assert fit.moments == "efficient"
    np.testing.assert_allclose(fit.bse, np.sqrt((((factors - 1) @ fit.influence()) ** 2).mean()) / 0.1, rtol=0.01)


def test_every_test_follows_the_design_that_the_replicates_hold():
    nested = {"weights": "wt", "cluster": "psu", "strata": "stratum"}
    found, stated = (
        cj.compare(FORMULA, SURVEY, mixture=False, known_mean=-0.6, **own) for own in (design("fay"), nested)
    )
    np.testing.assert_allclose(found.bse["mle"], stated.bse["mle"], rtol=0.05)
    np.testing.assert_allclose(*([test.statistic for test in own.tests[:2]] for own in (found, stated)), rtol=0.1)
    assert "16 BRR replicate weights, with Fay's factor 0.3; t with 12 df" in found["mle"].summary()


def test_weights_are_read_as_surveys_ship_them():
    counts = pd.DataFrame({f"mm{r}": (SURVEY[f"boot{r}"] / SURVEY["wt"]).replace(0, np.nan) for r in range(1, 31)})
    weights = pd.DataFrame({f"wt{r:03}": 5 * SURVEY["wt"] for r in range(30, 0, -1)})
    frame, expected = pd.concat([SURVEY, counts, weights], axis=1), cj.ols(FORMULA, SURVEY, **design("boot"))
    for columns in ("wt*:mm*", SURVEY.filter(regex="^boot").columns):
        assert_same_fit(cj.ols(FORMULA, frame, **design("boot") | {"replicate_weights": columns}), expected)
    with pytest.raises(cj.DataError, match="multiply each of them"):
        cj.ols(FORMULA, frame, **design("boot") | {"replicate_weights": "mm*"})


def test_a_replicate_that_lacks_a_category_is_approximated():
    fit = cj.ols(f"{FORMULA} + I(unit == 3)", SURVEY, **design("brr"))
    assert "8 of the 16 replicates could not be fitted" in fit.notes[-1]
    assert fit.bse["x"] == pytest.approx(
        cj.ols(f"{FORMULA} + I(unit == 3)", SURVEY, **design("fay")).bse["x"], rel=0.05
    )
    for member in (fit.bootstrap, fit.as_function):
        with pytest.raises(cj.OptionError, match=r"replicate.weights"):
            member()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"replicate_type": None}, "needs replicate_type"),
        ({"replicate_type": "fay"}, "must be one of"),
        ({"replicate_weights": None}, "need replicate_weights"),
        ({"replicate_weights": "rep*"}, "No column matches"),
        ({"replicate_weights": "brr"}, r"one \*"),
        ({"replicate_weights": "brr*:jk*"}, "same numbers"),
        ({"replicate_weights": ["brr1", "brr1"]}, "only once"),
        ({"replicate_weights": ["brr1", "bbr2"]}, "Did you mean"),
        ({"replicate_weights": SURVEY[["brr1", "brr2"]]}, "list of column names"),
        ({"weights": None}, "need weights="),
        ({"cluster": "unit"}, "hold the design"),
        ({"fay": 1}, "below 1"),
        ({"fay": 0.5, "replicate_type": "sdr"}, "goes with"),
        ({"replicate_scale": [1, 2]}, "one for each of 16"),
        ({"subset": "unit == 3"}, "all alike"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_replicates_are_refused(changes, words):
    with pytest.raises(cj.CensjaxError, match=words):
        cj.ols(FORMULA, SURVEY, **design("brr") | changes)


def test_the_command_line_takes_replicate_weights(tmp_path, capsys):
    SURVEY.to_csv(path := tmp_path / "survey.csv", index=False)
    flags = ["--weights", "wt", "--replicate-weights", "fay*", "--replicate-type", "brr", "--fay", "0.3"]
    assert main(["sel", str(path), "y ~ x", "--no-cache", "--format", "csv", *flags]) == 0
    expected = cj.ols("y ~ x", SURVEY, **design("fay"))
    assert float(capsys.readouterr().out.splitlines()[2].split(",")[2]) == pytest.approx(expected.bse["x"])

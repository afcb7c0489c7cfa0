"""Subpopulations, frequency weights and clusters in several ways."""

import pickle

import numpy as np
import pandas as pd
import pytest
from design_samples import assert_matches, panel_frame, survey_frame
from samples import assert_same_fit

import censjax as cj
from censjax.cli import main

SURVEY, PANEL = survey_frame(), panel_frame()
DESIGN = {"weights": "wt", "cluster": "psu", "strata": "stratum"}
FORMULA, DOMAIN = "y ~ cens(x, lower=0) + w", "area > 0 & age >= 40"
INSIDE = (SURVEY["area"] > 0) & (SURVEY["age"] >= 40)


def squares(params, row):
    return -((row["y"] - params["Intercept"] - params["x"] * row["x"] - params["w"] * row["w"]) ** 2)


@pytest.mark.parametrize(
    "fit",
    [
        lambda **options: cj.mle(FORMULA, SURVEY, subset=DOMAIN, **options),
        lambda **options: cj.ols(FORMULA, SURVEY, subset=INSIDE, **options),
        lambda **options: cj.sel("y ~ x + w", SURVEY, subset=f"{DOMAIN} and x > 0", **options),
        lambda **options: cj.mle(FORMULA, SURVEY.assign(wt=SURVEY["wt"] * INSIDE), **options),
        lambda **options: cj.mle(FORMULA, SURVEY.assign(w=SURVEY["w"].where(INSIDE)), **options),
        lambda **options: cj.likelihood(
            squares, SURVEY, start=dict.fromkeys(["Intercept", "x", "w"], 0.0), subset=f"{DOMAIN} & x > 0", **options
        ),
    ],
    ids=["condition", "marks", "sel", "zero weights", "missing values", "own likelihood"],
)
def test_a_subpopulation_keeps_the_whole_design_as_in_r(fit):
    assert_matches(found := fit(**DESIGN), "domain")
    assert found.df_inference == 12


def test_a_cluster_whose_rows_are_all_censored_gives_no_degree_of_freedom(tmp_path):
    frame = SURVEY.assign(x=SURVEY["x"] * (SURVEY["unit"] < 7))
    frame.to_parquet(path := tmp_path / "survey.parquet")
    for options in (DESIGN, {"cluster": "unit"}, {"cluster": ["age", "unit"]}):
        fits = [fit(FORMULA, frame, **options) for fit in (cj.mle, cj.ols)]
        fits += [cj.mle(FORMULA, cj.stream(path), **options), cj.ols(FORMULA, frame, subset="x > 0", **options)]
        assert {fit.df_inference for fit in fits} == {4 if options is DESIGN else 6}


def test_other_domains_match_r():
    logit = cj.mle("sick ~ cens(x, lower=0) + w", SURVEY, family="logit", subset=DOMAIN, **DESIGN)
    assert_matches(logit, "domain, logit")
    assert logit.rows.dropped["outside the subset"] == (~INSIDE).sum()
    assert "16 clusters have rows" in logit.facts()["Standard errors"]
    assert_matches(
        cj.ols("y ~ x + w", SURVEY, subset="age >= 70", weights="wt", strata="stratum"), "domain, strata only"
    )
    alone = cj.ols("y ~ x + w", SURVEY, subset="area == 0", weights="wt", cluster="unit", cov_type="HC0")
    assert [alone.df_inference] == assert_matches(alone, "domain, clusters only")["df"]


@pytest.mark.parametrize("cov_type", ["robust", "HC1"])
def test_without_strata_a_subset_of_clusters_is_fitted_as_if_alone(cov_type):
    found = cj.ols(FORMULA, SURVEY, subset="area == 0", cluster="unit", cov_type=cov_type)
    assert_same_fit(found, cj.ols(FORMULA, SURVEY[SURVEY["area"] == 0], cluster="unit", cov_type=cov_type))
    assert found.df_inference == 7


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("30 <= age < oldest", lambda f: f["age"].between(30, 59)),
        ("not age > 50 | `the kind` == 'a & b'", lambda f: (f["age"] <= 50) | (f["area"] == 0)),
        ("area not in [0, 2]", lambda f: f["area"] == 1),
        ("gappy != 1", lambda f: f["gappy"] == 0),
        ("gappy", lambda f: f["gappy"] == 1),
        ("gappy.isna() || gappy == 1", lambda f: f["gappy"] != 0),
    ],
)
def test_a_condition_is_read_row_by_row(condition, expected):
    oldest = 60  # noqa: F841
    frame = SURVEY.assign(gappy=np.resize([0, 1, np.nan], len(SURVEY)))
    frame["the kind"] = np.where(frame["area"] == 0, "a & b", "c")
    fit = cj.ols("y ~ w", frame, subset=condition)
    assert list(fit.influence().index) == list(frame.index[expected(frame)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"subset": "age"}, "True or False for each row, and age gives"),
        ({"subset": "1 > 0"}, "True or False for each row"),
        ({"subset": "agee > 1"}, "Did you mean 'age'"),
        ({"subset": "age > 200"}, "outside the subset"),
        ({"subset": [True, False]}, "subset has 2 values"),
        ({"subset": np.arange(len(SURVEY))}, "gives 2"),
        ({"subset": "unit == 3", **DESIGN}, "gives the sample one cluster"),
        ({"freq_weights": "wt"}, "must be whole numbers"),
        ({"freq_weights": "huge"}, "add up to"),
        ({"cluster": ["unit", "age"], "strata": "stratum"}, "cannot be nested in strata"),
        ({"cluster": ["unit", "huge"]}, "'huge' gives the sample one cluster"),
        ({"cluster": SURVEY["unit"]}, "name of a column"),
    ],
)
def test_a_bad_design_is_refused(options, words):
    with pytest.raises(cj.CensjaxError, match=words):
        cj.ols(FORMULA, SURVEY.assign(huge=10**12), **options)


@pytest.mark.parametrize(
    "options",
    [{"subset": DOMAIN, **DESIGN}, {"cluster": ["unit", "age"]}, {"freq_weights": "count", "subset": "unit > 8"}],
)
def test_a_stream_has_the_same_design(options, tmp_path):
    SURVEY.to_parquet(path := tmp_path / "survey.parquet", row_group_size=25)
    streamed, whole = cj.mle(FORMULA, cj.stream(path, part_rows=25), **options), cj.mle(FORMULA, SURVEY, **options)
    assert_same_fit(streamed, whole, 1e-6)
    assert (streamed.df_inference, streamed.nobs) == (whole.df_inference, whole.nobs)
    with pytest.raises(cj.OptionError, match="each row alone"):
        cj.mle(FORMULA, cj.stream(path, part_rows=100), subset="age > age.mean()")


def test_a_table_of_brackets_with_counts_gives_the_fit_of_its_rows():
    rows = pd.DataFrame({"low": np.floor(SURVEY["y"]), "group": 1.0 * (SURVEY["x"] > 1)}).eval("high = low + 1")
    table, formula = rows.value_counts().reset_index(name="people"), "interval(low, high) ~ group"
    counted = cj.mle(formula, table, dist="normal", freq_weights="people")
    assert_same_fit(counted, expanded := cj.mle(formula, rows, dist="normal"), 1e-7)
    assert counted.nobs == len(rows) > 20 * len(table) and counted.llf == pytest.approx(expanded.llf)


def test_counts_combine_with_the_other_options():
    frame = SURVEY.assign(count=SURVEY["count"].mask(SURVEY.index == 30), y=SURVEY["y"].where(SURVEY["age"] > 30))
    expanded = frame.loc[frame.index.repeat(frame["count"].fillna(0))]
    counted = cj.sel("y ~ w + [x ~ z]", frame, freq_weights="count", subset=frame["area"] > 0, **DESIGN)
    assert_same_fit(counted, cj.sel("y ~ w + [x ~ z]", expanded, subset="area > 0", **DESIGN))
    assert counted.rows.dropped["count is missing"] == 1
    assert pickle.loads(pickle.dumps(counted)).wald_test("x = 1") == counted.wald_test("x = 1")


def test_clusters_in_two_ways_match_pyfixest():
    ways = ["person", "firm"]
    for fit in (cj.mle, cj.ols):
        found = fit("y ~ cens(x, upper=1) + w", PANEL, cluster=ways, weights="wt")
        assert found.df_inference == assert_matches(found, "two ways")["df"]
    assert_matches(cj.sel("r ~ w + [q ~ z]", PANEL, cluster=ways[::-1]), "two ways, 2sls")
    with pytest.raises(cj.OptionError, match="several ways"):
        found.bootstrap(10)


def test_three_ways_sum_the_pairs_of_rows_that_share_any_cluster():
    frame, ways = PANEL.assign(third=np.arange(len(PANEL)) % 23), ["person", "firm", "third"]
    fit = cj.ols("y ~ x", frame, cluster=ways, cov_type="HC0")
    linked = np.any([np.equal.outer(*[frame[way].to_numpy()] * 2) for way in ways], axis=0)
    influence = fit.influence().to_numpy()
    np.testing.assert_allclose(fit.cov_params(), influence.T @ linked @ influence * 15 / 14)


def test_a_two_way_variance_is_positive_in_any_coding():
    fit, recoded = (
        cj.ols("y ~ x + w + C(year)", PANEL.assign(w=w), cluster=["person", "year"])
        for w in (PANEL["w"], 1000 * PANEL["w"] + 50)
    )
    assert np.linalg.eigvalsh(fit.cov_params())[0] > 0
    assert recoded.bse["x"] == pytest.approx(fit.bse["x"], rel=1e-6)


def test_the_command_line_takes_a_design(tmp_path, capsys):
    SURVEY.to_csv(path := tmp_path / "survey.csv", index=False)
    flags = ["--subset", DOMAIN, "--cluster", "unit,age", "--freq-weights", "count", "--format", "csv"]
    assert main(["sel", str(path), "y ~ x + w", "--no-cache", *flags]) == 0
    expected = cj.sel("y ~ x + w", SURVEY, subset=DOMAIN, cluster=["unit", "age"], freq_weights="count")
    assert float(capsys.readouterr().out.splitlines()[2].split(",")[2]) == pytest.approx(expected.bse["x"])
    assert main(["sel", str(path), "y ~ x", "--subset", "open('a') > 0"]) != 0
    assert "open is not allowed" in capsys.readouterr().err

"""Saved fits: old files still give their answers, new ones give the fit's, and no file runs code."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from saved_samples import FITS, FOLDER, LEAD, answers, sample

import censjax as cj

DATA, NEW = sample(), sample(1, 20)


@pytest.fixture
def reopened(tmp_path):
    def through_a_file(fit, **options):
        fit.save(tmp_path / "fit.json", **options)
        return cj.load(tmp_path / "fit.json")

    return through_a_file


def assert_same(found, expected):
    for part, numbers in found.items():
        np.testing.assert_allclose(numbers, expected[part], rtol=1e-6, atol=1e-9, err_msg=part)


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*-*.json")), ids=lambda file: file.stem)
def test_a_stored_file_gives_what_its_fit_gave(file):
    version, name = file.stem.split("-")
    stored, fit = json.loads((FOLDER / f"{version}.expected.json").read_text()), cj.load(file)
    assert_same(answers(fit, pd.DataFrame(stored["new"])), stored["fits"][name])
    assert fit.facts() == stored["fits"][name]["facts"] and fit.outcome in fit.summary()
    assert getattr(fit, "weak_instruments", False) == (name == "weak")


@pytest.mark.parametrize("name", [name for name in FITS if name != "mixture"])
def test_a_loaded_fit_gives_what_the_fit_does(name, reopened):
    fit = FITS[name](DATA)
    loaded = pickle.loads(pickle.dumps(reopened(fit)))
    assert_same(answers(loaded, NEW), answers(fit, NEW))
    assert loaded.summary() == fit.summary() and repr(cj.table(loaded)) == repr(cj.table(fit))
    assert (loaded.rows.censored_share, loaded.cov_type) == (fit.rows.censored_share, fit.cov_type)
    with pytest.raises(cj.OptionError, match="keeps no rows"):
        loaded.predict()
    with pytest.raises(AttributeError, match="fit the model again"):
        loaded.lr_test("w = 0")


def test_a_file_is_strict_json_that_does_not_grow_with_the_rows(tmp_path):
    for rows in (400, 4000):
        FITS["curves"](data := sample(rows=rows)).save(file := tmp_path / f"{rows}.json")
        json.loads(text := file.read_text(), parse_constant=pytest.fail)
        assert sum(repr(value) in text for value in data[["y", "x", "w", "age"]].to_numpy().ravel().tolist()) < 15
    assert file.stat().st_size < 1.05 * (tmp_path / "400.json").stat().st_size < 20_000


def test_ratios_observations_and_pooling_survive(reopened):
    fits = [cj.ols("y ~ x + w", sample(seed)) for seed in range(2)]
    loaded = [reopened(fit) for fit in fits]
    pd.testing.assert_frame_equal(loaded[0].predict(NEW, "observation"), fits[0].predict(NEW, "observation"))
    pd.testing.assert_frame_equal(cj.pool(loaded).predict(NEW, True), cj.pool(fits).predict(NEW, True))
    np.testing.assert_allclose(cj.pool(fits).predict(NEW), (fits[0].predict(NEW) + fits[1].predict(NEW)) / 2)
    assert (
        cj.load(FOLDER / "1-rate.json").ratio_name == "rate ratio" and cj.load(FOLDER / "1-default.json").dist == "free"
    )
    with pytest.raises(cj.OptionError, match="same levels and knots"):
        cj.pool([cj.ols("y ~ bs(x, df=4)", sample(seed)) for seed in range(2)]).predict(NEW)


def test_replicate_weights_keep_their_errors_and_stay_out_of_the_file(reopened, tmp_path):
    replicates = {f"r{left}": 1.0 * (DATA["psu"] != left) for left in range(20)}
    design = {"weights": "wt", "replicate_weights": list(replicates), "replicate_type": "jackknife"}
    fit = cj.ols("y ~ cens(x, upper=1) + w", DATA.assign(wt=1.0, **replicates), **design)
    assert_same(answers(reopened(fit), NEW), answers(fit, NEW))
    assert (tmp_path / "fit.json").stat().st_size < 5000


@pytest.mark.parametrize("family", ["weibull", "cox"])
def test_a_survival_fit_is_saved_and_pooled_rightly_or_refused(family, reopened):
    data, new = (own.assign(t=np.exp(-own["y"] / 2).clip(upper=2)) for own in (DATA, NEW))
    fit = cj.mle("cens(t, upper=2) ~ x + w", data, family=family)
    loaded, pooled = reopened(fit), reopened(cj.pool([fit, fit]))
    pd.testing.assert_frame_equal(loaded.predict(new, interval=True), fit.predict(new, interval=True))
    np.testing.assert_allclose(pooled.dose_response("x", exponentiate=True), fit.dose_response("x", exponentiate=True))
    assert loaded.ratio_name == "hazard ratio" and loaded.summary() == fit.summary()
    with pytest.raises(cj.OptionError, match="do not predict a time"):
        pooled.predict(new)
    if family == "cox":
        with pytest.raises(cj.OptionError, match="residuals"):
            loaded.residuals(new)
    else:
        pd.testing.assert_series_equal(loaded.residuals(new), fit.residuals(new))


def test_rows_that_were_separated_stay_without_a_prediction(reopened):
    fit = cj.mle(
        "count ~ x + d", DATA.assign(d=(d := 1.0 * (DATA["w"] > 1.5)), count=DATA["count"] * (1 - d)), family="poisson"
    )
    assert reopened(fit).predict({"x": [0.0, 0.0], "d": [0.0, 1.0]}).isna().tolist() == [False, True]


def test_the_callers_constants_are_kept_and_the_readers_are_not_used(reopened):
    top, level = 1.0, "b"
    fit = cj.ols("y ~ cens(x, upper=top) + I(w - top)", DATA, missing_codes=[1.0])
    loaded, top = reopened(fit), 2.0
    pd.testing.assert_series_equal(loaded.predict(NEW), fit.predict(NEW))
    assert top == 2 and loaded.predict(NEW).isna().equals(NEW["x"] >= 1)
    with pytest.raises(cj.OptionError, match="predictions=False"):
        reopened(cj.ols("y ~ C(g, contr.treatment(level))", DATA))
    assert level == "b"


def test_what_has_no_plain_form_is_refused_by_name(reopened, tmp_path):
    def log(x):
        return np.log10(x)

    def twice(x):
        return 2 * x

    cases = {"log(age)": "your own log", "twice(w)": "twice is not allowed", "I(w.rank())": "other rows"}
    for right, words in (cases | {"w | psu": "absorbed effects"}).items():
        fit = cj.ols(f"y ~ {right}", DATA)
        with pytest.raises(cj.OptionError, match=f"{words}.*predictions=False"):
            fit.save(tmp_path / "refused.json")
        loaded = reopened(fit, predictions=False)
        assert loaded.summary() == fit.summary() and not (tmp_path / "refused.json").exists()
        with pytest.raises(cj.OptionError, match="saved without"):
            loaded.predict(NEW)
    assert twice(log(10)) == 2


def test_a_kind_of_result_that_a_file_would_change_is_refused(tmp_path):
    @dataclass(frozen=True, kw_only=True, repr=False, eq=False)
    class Shifted(cj.OLSResult):
        def predict(self, *arguments):
            return super().predict(*arguments) + 1

    with pytest.raises(cj.OptionError, match="same predictions as this Shifted"):
        Shifted(**vars(cj.ols(f"y ~ {LEAD}", DATA))).save(tmp_path / "fit.json")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("weak", "gappy ~ w", "gappy ~ I(w.to_csv('ran')) + w"),
        ("default", "lower=lod))", "lower=lod, mixed=open('ran', 'w')))"),
        ("rate", '"offset": "log(years)"', '"offset": "np.save(\'ran\', years)"'),
        ("default", '"hold_limits"', '"proxy": "I(w.to_csv(\'ran\'))", "hold_limits"'),
        ("quantile", '"hold_limits"', '"absorbed": [["w"]], "hold_limits"'),
    ],
)
def test_an_edited_formula_is_refused_before_it_runs(name, old, new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (FOLDER / f"1-{name}.json").read_text()
    assert old in text
    (tmp_path / "edited.json").write_text(text.replace(old, new))
    with pytest.raises(cj.CensjaxError, match=r"is not allowed|no saved form"):
        cj.load("edited.json")
    assert not list(tmp_path.glob("ran*"))


def test_other_files_get_a_clear_error(tmp_path):
    text, file = (FOLDER / "1-weak.json").read_text(), tmp_path / "file"
    cases = {
        text.replace('"format": 1', '"format": 99').encode(): "format 99.*Upgrade",
        text[:900].encode(): "damaged",
        text.replace('"names": ["Intercept", ', '"names": [').encode(): "damaged",
        pickle.dumps([1.0]): "no saved fit",
        b"[1]": "not written by",
    }
    for content, words in cases.items():
        file.write_bytes(content)
        with pytest.raises(cj.DataError, match=words):
            cj.load(file)
    with pytest.raises(cj.DataError, match="No such file"):
        cj.load(tmp_path / "absent")
    with pytest.raises(cj.OptionError, match="Cannot write"):
        cj.load(FOLDER / "1-weak.json").save(tmp_path / "absent" / "fit.json")

import numpy as np
import polars as pl
import pytest
from samples import assert_same_fit, censored_frame

import censjax as cj

FORMULA = "y ~ cens(x, lower=0) + w0 + w1"


def normal(formula, data, **options):
    return cj.mle(formula, data, dist="normal", **options)


@pytest.fixture
def frame():
    return censored_frame(600, lower=0)


def test_one_mask_covers_every_column_and_counts_each_cause(frame):
    frame = frame.assign(wt=np.resize([1.0, 2.0], 600), psu=np.arange(600) // 10.0, lod=0.0)
    holed = frame.copy()
    for row, name in enumerate(["y", "w0", "wt", "psu", "x", "lod"]):
        holed.loc[row, name] = np.nan
    holed.loc[6, "wt"] = 0
    holed.index = np.zeros(600)
    formula, options = "y ~ cens(x, lower=lod) + w0 + w1", {"weights": "wt", "cluster": "psu"}
    fit = normal(formula, holed, **options)
    assert_same_fit(fit, normal(formula, frame[7:], **options))
    assert fit.nobs == 593 and fit.rows.total == 600 and list(fit.rows.dropped.values()) == [1] * 7
    assert "dropped: wt is zero" in fit.summary()


def test_a_missing_category_is_dropped_and_not_made_the_base_level(frame):
    frame["g"] = np.resize(np.array(["a", "b", None, "c"], dtype=object), 600)
    formula = "y ~ cens(x, lower=0) + g"
    assert_same_fit(normal(formula, frame), normal(formula, frame.dropna()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: f.convert_dtypes(),
        lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
        lambda f: f.astype(object).where(f.notna(), None),
        lambda f: f.astype("string"),
        pl.from_pandas,
        lambda f: pl.from_pandas(f).to_arrow(),
        lambda f: f.to_dict("list"),
    ],
    ids=["nullable", "arrow-backed", "object", "text", "polars", "arrow", "dict"],
)
def test_every_column_type_gives_the_same_fit(frame, convert):
    frame["w1"] = (3 * frame["w1"]).round()
    frame.loc[3, "w1"] = np.nan
    assert_same_fit(normal(FORMULA, convert(frame)), normal(FORMULA, frame))


def test_small_integers_do_not_overflow(frame):
    age = np.resize(np.arange(20, 70), 600)
    formula = "y ~ cens(x, lower=0) + age + I(age**2)"
    assert_same_fit(
        normal(formula, frame.assign(age=age.astype(np.int8))), normal(formula, frame.assign(age=age * 1.0))
    )


def test_missing_codes(frame):
    coded = frame.assign(psu=np.arange(600) % 100)
    coded.loc[:4, "w0"] = 99
    expected = normal(FORMULA, coded[5:], cluster="psu")
    assert_same_fit(normal(FORMULA, coded, cluster="psu", missing_codes=[99]), expected)
    assert_same_fit(normal(FORMULA, coded, cluster="psu", missing_codes={"w0": 99}), expected)


def test_sas_zeros_count_as_zero(frame):
    tiny = 5.397605346934028e-79
    sas = frame.assign(x=frame["x"].replace(0, tiny), below=np.where(frame["x"] == 0, 1, tiny))
    assert_same_fit(normal(FORMULA, sas), normal(FORMULA, frame))
    assert_same_fit(normal("y ~ cens(x, lower=0, flag=below) + w0 + w1", sas), normal(FORMULA, frame))


def test_a_top_code_stored_in_32_bits(frame):
    frame["x"] = np.minimum(frame["truth"] * 1e4 + 2e4, 25564.67).astype(np.float32)
    fit = normal("y ~ cens(x, upper=25564.67) + w0 + w1", frame)
    assert fit.rows.used["censored at the upper limit"] == (frame["x"] == frame["x"].max()).sum()
    with pytest.raises(cj.DataError, match=r"pile up at 25564\.669"):
        normal("y ~ cens(x, upper=25565) + w0 + w1", frame)
    with pytest.raises(cj.DataError, match=r"pile up at 25564\.669"):
        normal("y ~ cens(x, lower=10_000, upper=25565) + w0 + w1", frame)


def test_lab_results_as_text():
    frame = censored_frame(600, lower=0, upper=2)
    frame["lab"] = frame["x"].astype(str).replace({"0.0": "< 0", "2.0": ">2"})
    expected = normal("y ~ cens(x, lower=0, upper=2) + w0 + w1", frame)
    assert_same_fit(normal("y ~ cens(lab) + w0 + w1", frame), expected)
    frame["lab"] = frame["lab"].replace("< 0", "ND")
    assert_same_fit(normal("y ~ cens(lab, lower=0) + w0 + w1", frame), expected)
    with pytest.raises(cj.DataError, match="'ND' with no limit"):
        normal("y ~ cens(lab) + w0 + w1", frame)


def test_odd_names_and_the_callers_constants(frame):
    floor = 0  # noqa: F841
    renamed = frame.rename(columns={"x": "wealth (€)", "w0": "=a%b", "y": "<b>"})
    fit = cj.mle("`<b>` ~ cens(`wealth (€)`, lower=floor) + `=a%b` + w1", renamed, dist="normal")
    assert_same_fit(fit, normal(FORMULA, frame))
    assert list(fit.params.index) == ["Intercept", "wealth (€)", "=a%b", "w1"]
    assert "<b>" not in fit.summary()._repr_html_()


def test_a_redundant_control_is_dropped_and_named(frame):
    frame["south"] = np.resize([0, 1], 600)
    fit = normal(FORMULA + " + south + I(1 - south)", frame)
    assert_same_fit(fit, normal(FORMULA + " + south", frame))
    assert "I(1 - south)" in fit.notes[0]


def test_a_dummy_that_predicts_censoring_is_named(frame):
    frame["poor"] = (frame["x"] == 0) & (frame.index < 60)
    fit = normal(FORMULA + " + poor", frame)
    assert_same_fit(fit, normal(FORMULA, frame[~frame["poor"]]))
    assert fit.rows.dropped == {"poor predicts censoring perfectly": frame["poor"].sum()}


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ C(cens(x, lower=0))", {}, {}, "cannot be a category"),
        ("y ~ cens(log(truth), lower=-1)", {}, {}, "undefined in"),
        ("y ~ cens(x) + w0", {}, {}, "needs a limit"),
        ("y ~ cens(x, lowr=0)", {}, {}, "no argument 'lowr'"),
        ("y ~ cens(x, lower=0) + W0", {}, {}, "Did you mean 'w0'"),
        ("y ~ cens(x, lower=0) +", {}, {}, "Cannot read"),
        ("cens(x, lower=0) + w0", {}, {}, "no outcome"),
        ("y ~ cens(x, lower=2, upper=1)", {}, {}, "not below its upper"),
        ("y ~ log(cens(x, lower=0))", {}, {}, "no logarithm"),
        ("y ~ I((cens(x, lower=0) - 1)**2)", {}, {}, "rise or fall"),
        ("y ~ cens(x, lower=0) + I(x**2)", {}, {}, "outside cens"),
        ("y ~ cens(x, lower=0) + log(w0)", {}, {}, r"'log\(w0\)' is infinite or undefined"),
        ("y ~ cens(x, lower=99)", {}, {}, "Every row of 'x' is censored"),
        ("y ~ cens(x, lower=0, flag=w0)", {}, {}, "flag 'w0' must be 0, 1"),
        ("y ~ cens(x, lower=0) + C(w0)", {}, {}, "600 categories"),
        (FORMULA, {"w0": lambda f: 2 * f["x"]}, {}, "coefficient of 'x' is not identified"),
        (FORMULA, {"w0": lambda f: f["x"] == 0}, {}, "'w0' predicts censoring perfectly"),
        (FORMULA, {"y": lambda f: f["x"] + f["w0"]}, {}, "fit 'y' exactly"),
        (FORMULA, {"w0": np.r_[np.inf, np.ones(599)]}, {}, "'w0' is infinite"),
        (FORMULA, {"w0": ["n/a"] + ["1.5"] * 599}, {}, "mostly numbers"),
        (FORMULA, {"y": np.nan}, {}, "No rows are left"),
        (FORMULA, {"y": np.r_[1, 2, 3, np.full(597, np.nan)]}, {}, "too few rows"),
        ("y ~ cens(x, lower=0, upper=9, flag=f)", {"f": 1, "x": np.nan}, {}, "side is unknown"),
        (FORMULA, {}, {"weights": "w0"}, "negative"),
        (FORMULA, {"psu": 1}, {"cluster": "psu"}, "one cluster"),
        (FORMULA, {"psu": 1}, {"cluster": "psu", "cov_type": "hessian"}, "not valid with"),
        (FORMULA, {}, {"censoring": "w0"}, "mixed=True"),
    ],
)
def test_bad_input_names_its_cause(frame, formula, change, options, message):
    with pytest.raises(cj.CensjaxError, match=message):
        normal(formula, frame.assign(**change), **options)

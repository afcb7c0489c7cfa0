"""A formula means after the fit what it meant at the fit."""

import pickle
import time
from math import log  # noqa: F401  A namesake of the formula's own function.

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from scipy.interpolate import BSpline

import censjax as cj
from censjax.inputs.formula.design import join
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, caller_scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.formula.syntax import parse_formula, parse_right_side
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table

UNIT = 10.0


def in_units(column):
    return column / UNIT


def frame(rows=300):
    rng = np.random.default_rng(1)
    numbers = {"w": rng.normal(size=rows), "v": rng.lognormal(size=rows), "k": rng.integers(1, 4, rows)}
    return pd.DataFrame(numbers | {"g": rng.choice(list("abc"), rows), "s": rng.choice(["01", "02", "2"], rows)})


def encode(text, data, encoder=None):
    encoder, terms, table = encoder or Encoder(caller_scope()), parse_right_side(text, "terms"), Table(data)
    variables = encoder.read(terms, table, mask := RowMask(table.rows))
    return pd.DataFrame(join(encoder.design(terms, mask.select_all(variables), mask.count).values()))


TERMS = [
    "w + log(v) + g",
    "0 + g + w:g + C(k)",
    "w * g * C(k, contr.sum)",
    "(w + v + g + k)**3 - w:v",
    "g / w + 2:v",
    "C(g, contr.treatment('b')) + C(k, levels=[3, 1, 2]) + I(w > 0)",
    "bs(w, df=5):g + cr(v, df=3) + poly(k, 2) + scale(center(w) ** 2)",
    "I((w - w.mean()) / np.std(w)) + I(v > v[w > 0].median()) + {v / len(v)}",
    "bs(w, knots=np.quantile(w, [0.3, 0.6])) + np.where(w > np.median(w), v, 0)",
]


@pytest.mark.parametrize("text", TERMS)
def test_any_rows_are_encoded_as_formulaic_encodes_them_among_all(text):
    data, encoder = frame(), Encoder(caller_scope())
    whole = encode(text, data, encoder)
    expected = pd.DataFrame(model_matrix(text, data, context={})).astype(float)
    pd.testing.assert_frame_equal(whole, expected)
    for rows in ([7], np.flatnonzero(data.g == "c"), np.random.default_rng(0).permutation(300)[:40]):
        part = encode(text, data.iloc[rows], pickle.loads(pickle.dumps(encoder)))
        pd.testing.assert_frame_equal(part, whole.iloc[rows].reset_index(drop=True))


def test_constants_and_functions_are_kept_from_the_fit(monkeypatch):
    data, shift, table = frame(), 1.0, np.array([0.0, 5.0, 7.0, 8.0])

    def scale(column):
        return table[column.astype(int)] + shift

    text, encoder = "scale(k) + I(w - shift) + in_units(v) + exp10(w)", Encoder(caller_scope())
    first = encode(text, data, encoder)
    np.testing.assert_allclose(first.iloc[:, 1:].T, [table[data.k] + 1, data.w - 1, data.v / 10, 10**data.w])
    shift, table[:] = 2.0, 0
    monkeypatch.setitem(globals(), "UNIT", 3.0)
    for later in (encoder, pickle.loads(pickle.dumps(encoder))):
        pd.testing.assert_frame_equal(encode(text, data, later), first)


def test_a_limit_is_kept_from_the_fit():
    marker, encoder = Marker.find(Expression.parse("cens(w, lower=w.quantile(0.3))")), Encoder(caller_scope())
    whole, part = (
        encoder.reading(marker, Table(data), RowMask(len(data)), fitting=len(data) > 20)
        for data in (frame(), frame().head(20))
    )
    np.testing.assert_array_equal(part.values, whole.values[:20])
    assert encoder.learnt == ["lower=w.quantile(0.3)"]


@pytest.mark.parametrize(
    "text", ["w.rank()", "trimmed(v)", "zscore(w)", "pd.qcut(w, 3)", "I(w.groupby(k).transform('mean'))"]
)
def test_what_cannot_be_kept_is_refused_on_other_rows(text):
    def zscore(column):
        return (column - column.mean()) / column.std()

    def trimmed(column):
        return column.clip(upper=column.mean() + 5 * column.std())

    encoder = Encoder(caller_scope())
    pd.testing.assert_frame_equal(encode(text, frame(), encoder), encode(text, frame(), encoder))
    with pytest.raises(cj.FormulaError, match="depends on the other rows"):
        encode(text, frame().head(50), encoder)


def test_levels_and_types_are_kept_from_the_fit():
    data, encoder = frame().assign(s=lambda d: d.s.replace("2", "x").astype("category")), Encoder(caller_scope())
    whole, digits = encode("s + w", data, encoder), (data.s != "x").to_numpy()
    np.testing.assert_array_equal(encode("s + w", data[digits].astype({"s": str}), encoder), whole[digits])
    assert not encoder.learnt
    with pytest.raises(cj.DataError, match="does not have: 'y' in s"):
        encode("s + w", data.assign(s="y"), encoder)
    with pytest.raises(cj.DataError, match="'w' must hold numbers"):
        encode("s + w", data.assign(w="high"), encoder)


def test_a_spline_can_be_rebuilt_from_its_knots():
    data, encoder = frame(), Encoder(caller_scope())
    columns = encode("0 + bs(w, df=5, degree=2)", data, encoder)
    (spline,) = encoder.splines("bs(w, df=5, degree=2)")
    np.testing.assert_allclose(BSpline(spline.knots, np.eye(6), spline.degree)(data.w)[:, 1:], columns, atol=1e-12)


def test_comparisons_and_blank_tests_mean_what_they_say():
    data = frame().assign(v=lambda d: d.v.mask(d.w > 1))
    columns = encode("0 + I(s != '02') + I(k == '2') + v.isna() + v.fillna(0) + I(g == ')')", data)
    np.testing.assert_array_equal(columns.T, [data.s != "02", data.k == 2, data.w > 1, data.v.fillna(0), 0 * data.w])
    with pytest.raises(cj.FormulaError, match="k holds numbers"):
        encode("I(k == 'two')", data)


def test_names_are_never_confused():
    names = ["x", "x lod", "x_lod", "1", "log", "class", "it's (a)", "y.obs", "w_hat", "µg", "μg"]
    data = pd.DataFrame(np.random.default_rng(2).lognormal(size=(20, len(names))), columns=names)
    np.testing.assert_array_equal(encode(" + ".join(f"`{name}`" for name in names), data).iloc[:, 1:], data)
    total = encode("0 + log(" + " + ".join(f"`{name}`" for name in names) + ")", data)
    np.testing.assert_allclose(total.iloc[:, 0], np.log(data.sum(axis=1)))
    np.testing.assert_allclose(encode("0 + µg + I(µg - μg)", data).T, [data["µg"], data["µg"] - data["μg"]])
    inner = Expression.parse("log(ab) + log(a) + I(xlog(a))").replacing(
        *(Expression.parse(c).tree for c in ("log(a)", "b"))
    )
    assert inner.code == "log(ab) + b + I(xlog(a))"


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("w + w^2", r"I\(w\*\*2\)"),
        ("w + w:w", r"I\(w\*\*2\)"),
        ("I(w^2)", r"Write \*\*"),
        ("w - v", r"I\(a - b\)"),
        ("w | v ~ k", r"\[x ~ z\]"),
        ("Intercept", r"I\(Intercept\)"),
        ("log(w.obs)", "`w.obs`"),
        ("factor(k)", r"C\(g\)"),
        ("w:v + `w:v`", r"I\(`w:v`\)"),
        ("log(v) + `log(v)`", r"I\(`log\(v\)`\)"),
    ],
)
def test_a_term_that_would_vanish_gets_its_spelling(text, spelling):
    data = frame().assign(**dict.fromkeys(["w.obs", "w:v", "log(v)"], 1.0))
    with pytest.raises(cj.FormulaError, match=spelling):
        parse_formula(f"y ~ {text}"), encode(text, data)


@pytest.mark.parametrize(
    "text",
    [
        "bs(w, df=20000)",
        "cr(w, 20000)",
        "bs(w, df=900):cr(v, df=900)",
        "cr(w, df=900):C(i)",
        "poly(w, 500)",
        "hashed(g, 10**9)",
        "C(i // 1):C(j // 1)",
        f"({' + '.join(f'I(w + {k})' for k in range(12))})**6",
        " * ".join(f"I(w + {k})" for k in range(40)),
    ],
)
def test_too_wide_a_design_is_refused_at_once(text):
    data, start = frame(3000).assign(i=np.arange(3000) % 400, j=np.arange(3000) % 300), time.process_time()
    with pytest.raises(cj.CensjaxError, match="the limit is"):
        encode(text, data)
    assert time.process_time() - start < 5


@pytest.mark.skipif(pd.__version__ < "3", reason="older pandas edits shared columns in place")
def test_plain_columns_are_not_copied():
    data, encoder, terms = frame(), Encoder(caller_scope()), parse_right_side("w + g", "terms")
    design = join(encoder.design(terms, encoder.read(terms, Table(data), None), len(data)).values())
    assert np.shares_memory(design["w"], data.w.to_numpy())


def test_a_number_in_a_hypothesis_is_not_a_column_of_that_name():
    data = frame().rename(columns={"k": "2"})
    numbered, named = (
        cj.mle(f"w ~ cens(v, lower=0.5) + {k}", d, dist="normal") for k, d in (("`2`", data), ("k", frame()))
    )
    assert numbered.wald_test("v = 2, `2` = 0").statistic == pytest.approx(named.wald_test("v = 2, k = 0").statistic)

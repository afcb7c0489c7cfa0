"""Every way in which a laboratory lays out its results gives the same censored rows, or a message."""

import numpy as np
import pandas as pd
import pytest
from samples import assert_same_fit

import censjax as cj
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.markers import Marker
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table

TOP = 6.0


def results(seed=0, rows=600):
    """True values with two detection limits and a top of the range, in many layouts."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    true, lod = np.exp(0.5 * x + rng.normal(size=rows)), rng.choice([0.3, 0.7], rows)
    nd, over = true < lod, true > TOP
    frame = pd.DataFrame({"x": x, "lod": lod, "nd": nd, "over": over, "v": np.maximum(true, lod)})
    return frame.assign(
        both=frame.v.clip(upper=TOP),
        blank=frame.v.mask(nd),
        only=frame.lod.where(nd),
        root=np.where(nd, lod / 2**0.5, true),
        short=frame.lod.astype(np.float32),
        remark=np.select([nd, true < 1], ["<", "E"], ""),
        sign=np.select([nd, over], ["<", ">"], None),
        word=np.where(nd, "Non-detect", "Detected"),
        one=np.where(nd, 1, np.nan),
        code=np.select([nd, true < 0.8], [2, 1], np.nan),
        signed=1 * over - nd,
        detected=~nd,
        none=np.nan,
    )


def read(code, frame, encoder=None, **options):
    mask, marker = RowMask(len(frame)), Marker.find(Expression.parse(code))
    reading = (encoder or Encoder(Scope())).reading(marker, Table(frame, **options), mask, fitting=len(frame) > 50)
    return reading, mask.account({}).dropped


LAYOUTS = [
    "cens(v, lower=lod)",
    "cens(v, lower=short)",
    "cens(v, lower=only)",
    "cens(root, lower=only)",
    "cens(v, lower=v, flag=nd)",
    "cens(root, lower=root * sqrt(2), flag=nd)",
    "cens(root, lower=lod, flag=(remark == '<'))",
    "cens(v, lower=v, flag=remark.isin(['<', 'ND']))",
    "cens(v, lower=v, flag=remark.str.contains('<'))",
    "cens(v, lower=v, flag=(remark != 'E'))",
    "cens(v, lower=v, flag=(remark != '') & (remark != 'E'))",
    "cens(v, flag=remark)",
    "cens(v, flag=word)",
    "cens(v, lower=lod, flag='remark')",
    "cens(v, lower=v, flag=one)",
    "cens(v, lower=v, flag=(code == 2))",
    "cens(v, lower=v, flag=one.notna())",
    "cens(blank, lower=lod, flag=blank.isna())",
    "cens(blank, lower=only, flag=np.isnan(blank))",
    "cens(blank, lower=only, flag=remark)",
    "cens(blank.fillna(0), lower=lod)",
    "cens(both, flag=sign)",
    "cens(both, lower=lod, flag=sign)",
    "cens(both, flag=signed)",
    "cens(both, lower=both, upper=both, flag=signed)",
    "cens(both, lower=lod, upper=6, flag=signed)",
    "cens(both, lower=lod, upper=6, flag=nd | over)",
    "cens(v, lower=v, flag=~detected)",
]


@pytest.mark.parametrize("code", [*LAYOUTS, "cens(blank, lower=only)"])
@pytest.mark.parametrize("seed", range(2))
def test_every_layout_finds_the_same_rows_at_the_same_limits(code, seed):
    frame, encoder = results(seed), Encoder(Scope())
    values, side = (frame.both, frame.signed) if "both" in code else (frame.v, -1 * frame.nd)
    reading, dropped = read(code, frame, encoder)
    np.testing.assert_array_equal(reading.side, side)
    np.testing.assert_allclose(reading.values, values, rtol=1e-7)
    assert not dropped and len(reading.notes) == (code not in LAYOUTS) and not encoder.learnt
    # Later rows need not show the layout again.
    for kind in (-1, 0, 1):
        if len(rows := np.flatnonzero(side == kind)[:3]):
            later, dropped = read(code, frame.iloc[rows], encoder)
            assert (later.side == kind).all() and not dropped


@pytest.mark.parametrize(
    "spelling",
    [
        *("<{}", "< {}", "≤{}", "<={}", "ND<{}", "ND <{}", "{} U", "{}U", "<{} U", "{} UJ", "ND ({})", "ND(<{})"),
        *("ND @ {}", "<LOD ({})", "< MDL={}", "{} (ND)", "ND", "n.d.", "N/D", "< LOD", "<LLOQ", "BDL", "BLOQ"),
        *("Non-detect", "nondetect", "Not Detected", "below detection limit", "U"),
    ],
)
def test_spellings_of_a_non_detect(spelling):
    frame = results()
    frame["lab"] = np.where(frame.nd, frame.lod.map(spelling.format), frame.v.astype(str) + np.resize(["", " J"], 600))
    reading, dropped = read("cens(lab)" if "{}" in spelling else "cens(lab, lower=only)", frame)
    np.testing.assert_array_equal([reading.values, reading.side], [frame.v, -1 * frame.nd])
    assert not dropped
    with pytest.raises(cj.DataError, match=r"inside cens\(lab\)") as outside:
        Table(frame.assign(lab=frame.lab.str.removesuffix(" J"))).values("lab")
    assert "missing_codes" not in str(outside.value)


@pytest.mark.parametrize("text", ["<1 mg/L", "trace", "<0,5", "(1)", "<1>", "1-5", "LOD"])
def test_an_unknown_spelling_is_never_advised_to_be_missing(text):
    with pytest.raises(cj.DataError, match="neither a number nor a limit") as raised:
        read("cens(lab, lower=0)", pd.DataFrame({"lab": ["2", text]}))
    assert "missing" not in str(raised.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("cens(both, lower=lod, flag=nd + over)", "contradicts it, such as 6 .* give upper= too"),
        ("cens(v, lower=lod, flag=detected)", r"contradicts it.*flag=\(detected == 0\)"),
        ("cens(v, lower=lod, flag=1 - nd, mixed=True)", "contradicts it"),
        ("cens(v, lower=0.3, flag=nd)", "write lower=v"),
        ("cens(v, lower=v, flag=1 - nd)", "look like measurements"),
        ("cens(v, lower=only, flag=1 - nd)", "None of the .* has a limit"),
        ("cens(v, upper=6, flag=nd)", "contradicts it"),
        ("cens(both, lower=lod, flag=signed)", "Add upper="),
        ("cens(both, lower=both, upper=both, flag=nd + over)", "side is unknown"),
        ("cens(root, flag=nd)", r"lower=root, flag=nd.*NHANES.*root \* sqrt\(2\)"),
        ("cens(blank, lower=lod)", r"flag=blank\.isna\(\)"),
        ("cens(blank, lower=blank, flag=nd)", "None of the .* has a limit"),
        ("cens(v, lower=lod, flag=(remark == 'nd'))", "marks no row"),
        ("cens(v, lower=lod, flag=(none == '<'))", "marks no row"),
        ("cens(v, lower=lod, flag=code)", r"flag=\(code == 2\)"),
    ],
)
def test_what_the_values_contradict_is_refused(code, message):
    with pytest.raises(cj.CensjaxError, match=message):
        read(code, results())


def test_dropped_rows_are_counted_under_their_real_cause():
    frame = results().assign(nd=lambda f: f.nd.astype(float))
    seen, hidden = np.flatnonzero(frame.nd == 0), np.flatnonzero(frame.nd)
    frame.loc[seen[0], "nd"], frame.loc[hidden[:2], "lod"], frame.loc[seen[1:4], "blank"] = np.nan, np.nan, -9
    causes = {"the limit of blank is missing": 2, "blank is missing": 3}
    assert read("cens(blank, lower=lod, flag=nd)", frame, missing_codes=[-9])[1] == causes | {"nd is missing": 1}
    assert read("cens(blank, lower=lod, flag=blank.isna())", frame, missing_codes=[-9])[1] == causes


@pytest.mark.parametrize(
    ("estimator", "formula"),
    [(cj.mle, "log({}) ~ x"), (cj.mle, "x ~ log({})"), (cj.ols, "x ~ log({})")],
)
def test_the_layouts_give_one_fit(estimator, formula):
    frame, options = results(), {"dist": "normal"} if estimator is cj.mle else {}
    expected = estimator(formula.format("cens(v, lower=lod)"), frame, **options)
    for code in ("cens(v, flag=remark)", "cens(root, lower=root * sqrt(2), flag=nd)", "cens(blank, lower=only)"):
        assert_same_fit(estimator(formula.format(code), frame, **options), expected)


def test_a_stream_reads_a_layout_that_no_single_part_shows(tmp_path):
    frame = results().sort_values("nd")
    frame.to_parquet(tmp_path / "lab.parquet", row_group_size=50)
    parts, expected = (
        cj.stream(tmp_path / "lab.parquet", 50),
        cj.mle("log(cens(v, lower=lod)) ~ x", frame, dist="normal"),
    )
    for code in (
        "cens(v, flag=remark)",
        "cens(v, lower=only)",
        "cens(blank, lower=only)",
        "cens(v, lower=v, flag=one)",
    ):
        assert_same_fit(cj.mle(f"log({code}) ~ x", parts, dist="normal"), expected, 1e-7)
    with pytest.raises(cj.DataError, match=f"{frame.nd.sum()} are blank"):
        cj.mle("log(cens(blank, lower=lod)) ~ x", parts, dist="normal")

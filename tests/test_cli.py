"""The command line gives Python's numbers, and one clear line on bad input."""

import contextlib
import csv
import inspect
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from samples import censored_frame, with_survey
from sel_samples import iv_frame

import censjax as cj
from censjax.cli import main
from censjax.cli.arguments import FILE_OPTIONS, MODELS, build_parser
from censjax.cli.columns import needed_columns
from censjax.estimators.censored.comparison import compare_censored
from censjax.report.export import render

FORMULA = "y ~ cens(x, lower=0) + w0 + w1"
FRAME = with_survey(censored_frame(lower=0))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # `share` cannot be read, so a command fails if it loads more than it needs.
    FRAME.assign(share="5%").to_csv("data.csv", sep=";", decimal=",", index=False)

    def command(*arguments, status=0):
        assert main([*arguments, "--no-cache"]) == status
        return capsys.readouterr()

    return command


def test_demo_fits_both_estimators(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "11,237 used of 15,992" in printed and "missing IQ, modelled" in printed
    assert "These tests reject its law" in printed and "These tests pass" in printed


def test_the_quantile_is_an_option(run):
    formula = "cens(y, lower=0) ~ w0"
    expected = cj.mle(formula, FRAME, quantile=0.75).summary()
    assert run("mle", "data.csv", formula, "--quantile", "0.75").out == f"{expected}\n" and "0.75 quantile" in expected


def test_mle_gives_pythons_numbers_in_every_format(run, tmp_path):
    fit = cj.mle(FORMULA, FRAME, dist="normal", weights="wt", cluster="psu")
    command = ["mle", "data.csv", FORMULA, "--dist", "normal", "--weights", "wt", "--cluster", "psu"]
    assert run(*command).out == f"{fit.summary()}\n"
    assert run(*command, "--format", "latex").out == cj.table(fit).to_latex()
    written = pd.read_csv(io.StringIO(run(*command, "--format", "csv").out), index_col="term")
    np.testing.assert_allclose(written[fit.tidy().columns], fit.tidy(), rtol=1e-10)
    assert run(*command, "-o", "fit.json").out == ""
    record = json.loads((tmp_path / "fit.json").read_text())
    np.testing.assert_allclose(record["covariance"], fit.cov_params(), rtol=1e-10)
    np.testing.assert_allclose(
        [row["estimate"] for row in record["equations"]["scale"]], fit.equations["scale"].estimate
    )
    assert record["rows"]["used"] == fit.rows.used and record["facts"]["Weights"] == "wt"


def test_sel_takes_missing_codes(run):
    frame = iv_frame(response=lambda frame: 0.25 + 0.65 * frame["x"])
    frame.fillna(-999).to_stata("iv.dta")
    record = json.loads(run("sel", "iv.dta", "y ~ [z ~ x]", "--missing-codes", "y=-999", "--format", "json").out)
    np.testing.assert_allclose([row["estimate"] for row in record["coefficients"]], cj.sel("y ~ [z ~ x]", frame).params)


def test_compare_keeps_names_as_text_and_notes_in_sight(run):
    FRAME.rename(columns={"w0": "=1+a"}).to_parquet("data.parquet")
    command = ["compare", "data.parquet", FORMULA.replace("w0", "`=1+a`"), "--format"]
    printed = run(*command, "csv")
    written = pd.read_csv(io.StringIO(printed.out), index_col=["estimator", "term"])["estimate"]
    expected = cj.compare(FORMULA, FRAME).params
    np.testing.assert_allclose(written[:, "'=1+a"], expected.loc["w0"])
    assert written["naive", "w1"] < 0 and "The estimate to report" in printed.err
    assert list(json.loads(run(*command, "json").out)["fits"]) == list(expected)


def test_replicate_in_every_format(run):
    command = ["replicate", "censoring_efficiency", "--n", "2000", "--reps", "1", "--seed", "3"]
    expected = cj.replicate("censoring_efficiency", n=2000, reps=1, seed=3)
    for style, parse in (("csv", pd.read_csv), ("json", pd.read_json)):
        np.testing.assert_allclose(parse(io.StringIO(run(*command, "--format", style).out))[expected.columns], expected)
    assert run(*command, "--format", "latex").out.count("\\\\\n") == len(expected) + 1
    assert f"{expected.iloc[0, 0]:.4f}" in run(*command).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mle", "absent.csv", FORMULA], "No such file"),
        (["mle", "data.csv", FORMULA + " + Truht"], "Did you mean 'truth'?"),
        (["mle", "data.csv", "y ~ cens(x"], "Cannot read the formula"),
        (["mle", "data.csv", FORMULA, "--decimal", "."], "set --decimal."),
        (["mle", "data.csv", FORMULA, "--components", "2"], "--components needs --dist mixture"),
        (["compare", "data.csv", FORMULA, "--kernel", "uniform"], "--kernel applies only to a formula without cens()"),
        (["mle", "data.csv", FORMULA, "-o", "data.csv"], "would replace the data"),
        (["mle", "data.csv", FORMULA, "-o", "absent/fit.txt"], "does not exist"),
        (["mle", "data.csv", FORMULA, "-o", "fit.docx"], "--format"),
        *(
            (["mle", "data.csv", FORMULA, "--proxy", f"I({code})"], "is not allowed here")
            for code in (
                "open('made', 'w')",
                "w0.to_csv('made')",
                "np.save('made', w0)",
                "w0.__class__",
                "(lambda: 1)()",
            )
        ),
        (["mle", "data.csv", "y ~ cens(x, lower=eval('0'))"], "eval is not allowed"),
        (["mle", "data.csv", FORMULA + " + w0.map(main)"], "no column 'main'"),
        (["replicate", "everything"], "name must be one of"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    printed = run(*arguments, status=1)
    assert printed.out == "" and printed.err.count("\n") == 1 and message in printed.err
    assert os.listdir() == ["data.csv"]


def test_no_text_can_start_a_cell_of_its_own_in_csv():
    names = ["b\r=1+1", "c\n@d", "e;=1", "f\t-1", ' "=g', "plain, too", "a - b"]
    written = render(pd.DataFrame({"x": -1.5, "y": np.nan}, index=pd.Index(names, name="term")), "csv")
    rows = list(csv.reader(io.StringIO(written, newline="")))
    assert [[row[0].replace("'", ""), *row[1:]] for row in rows[1:]] == [[name, "-1.5", ""] for name in names]
    for separator in ",;\t":
        cells = (cell for row in csv.reader(io.StringIO(written, newline=""), delimiter=separator) for cell in row)
        assert not any(cell.lstrip().startswith(("=", "@", "-")) for cell in cells if cell != "-1.5")


def test_symbols_are_spelt_for_latex():
    written = render(pd.DataFrame({"β ≥ 2 µg/m³": [1]}, index=["PM₂ ć é\r中"]), "latex")
    assert r"\ensuremath{\beta} \ensuremath{\geq} 2 {\ensuremath{\mu}}g/m\textsuperscript{3}" in written
    assert r"PM\textsubscript{2} \'{c} é {\ifdefined\Umathchar\symbol{20013}\else(U+4E2D)\fi}" in written


def test_a_wide_table_is_turned_to_fit_a_page():
    wide = pd.DataFrame({f"mean_{place}": [0.5, np.nan] for place in range(12)}, index=["FS", "VS"]).assign(reps=20)
    assert render(wide, "text").splitlines()[-1].split() == ["reps", "20", "20"]
    assert "mean\\_0 & 0.5000 &  \\\\" in render(wide, "latex")


def test_bad_usage_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["mle", "data.csv", FORMULA, "--skip-lines", "last"])
    assert capsys.readouterr().err.count("\n") == 1


def test_a_failed_write_leaves_the_old_file(run, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "fit.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in run("mle", "data.csv", FORMULA, "--dist", "free", "-o", "fit.csv", status=1).err
    assert (tmp_path / "fit.csv").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_the_needed_columns_are_found_in_any_marker_and_option():
    formula = "cens(y, upper='top') ~ interval(lo, hi) + np.log(`a b`):C(g) + [e ~ z]"
    options = {"proxy": "p", "weights": "wt", "auxiliary": ["u"], "missing_codes": {"m": [9]}, "known_mean": 2.0}
    needed = {"y", "top", "lo", "hi", "a b", "g", "e", "z", "p", "wt", "u", "m"}
    assert set(needed_columns(formula, options, [*needed, "np", "C", "other"])) == needed


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--bandwidth=0.5", 0.5),
        ("--bandwidth=0.5,2", [0.5, 2]),
        ("--bandwidth=a=0.5,b=2", {"a": 0.5, "b": 2}),
        ("--anchors=none", None),
        ("--anchors=50", 50),
        ("--missing-codes -9,refused", [-9, "refused"]),
        ("--missing-codes=a=98,99;b=-1", {"a": [98, 99], "b": [-1]}),
        ("--skip-lines=", []),
    ],
)
def test_flags_become_pythons_values(flag, expected):
    assert list(vars(build_parser().parse_args(["sel", "file", "formula", *flag.split()])).values())[-1] == expected


def test_every_option_that_can_be_text_has_a_flag():
    def keywords(function):
        parameters = inspect.signature(function).parameters
        shared = cj.FitOptions.__annotations__ if "shared" in parameters else ()
        return {p.name for p in parameters.values() if p.kind is p.KEYWORD_ONLY} | set(shared)

    flags = {name: {option for group in model.groups.values() for option in group} for name, model in MODELS.items()}
    assert flags["mle"] == keywords(cj.mle) - {"progress"}
    assert flags["sel"] == keywords(cj.sel) - {"given", "start", "progress"}
    either = keywords(compare_censored) | (flags["sel"] - {"missing"})
    assert flags["compare"] == either - {"cov_type", "allow_unconverged"}
    assert set(FILE_OPTIONS) == keywords(cj.read)


def test_a_fresh_process_imports_only_what_it_needs_and_keeps_and_mends_a_private_cache(run, tmp_path):
    script = f"""
import contextlib, sys, censjax, censjax.cli
with contextlib.suppress(SystemExit):
    censjax.cli.main(["mle", "--help"])
assert not {{"jax", "pandas"}} & set(sys.modules)
censjax.read("data.csv", ["y"])
assert "jax" not in sys.modules
assert censjax.cli.main(["mle", "data.csv", "{FORMULA}", "--dist", "free", "--format", "csv"]) == 0
assert "matplotlib" not in sys.modules

import jax, pathlib, warnings
entries, filters = list(pathlib.Path().rglob("*-cache")), list(warnings.filters)
for entry in entries:
    entry.write_bytes(b"damaged")
jax.clear_caches()
for kernel in vars(sys.modules["censjax.runtime.kernels"]).values():
    getattr(kernel, "_compiled", dict()).clear()
for entry in pathlib.Path().rglob("*.program"):
    entry.unlink()
assert censjax.cli.main(["mle", "data.csv", "{FORMULA}", "--dist", "free", "--format", "csv"]) == 0
assert entries and not any(entry.exists() and entry.read_bytes() == b"damaged" for entry in entries)
assert warnings.filters == filters and jax.config.jax_compilation_cache_dir is None
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "CENSJAX_"))}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    (folder,) = {entry.parent for entry in tmp_path.rglob("*-cache")}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_output_can_be_captured_in_a_string(run):
    with contextlib.redirect_stdout(io.StringIO()) as captured:
        assert main(["mle", "data.csv", FORMULA, "--dist", "free", "--no-cache"]) == 0
    assert "Intercept" in captured.getvalue()

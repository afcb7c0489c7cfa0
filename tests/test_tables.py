"""Tables of fits, our own and other packages', and their display in notebooks."""

from dataclasses import replace

import maketables
import numpy as np
import pytest
from samples import censored_frame, with_survey
from statsmodels.iolib.summary2 import summary_col

import censjax as cj

FORMULA = "y ~ cens(x, lower=0) + w0 + w1"
AWKWARD = {"y": "pay_%", "w0": "<b>é x", "w1": "=1&{a}"}


@pytest.fixture(scope="module")
def frame():
    frame = with_survey(censored_frame(lower=0))
    return frame.assign(w0=frame["w0"].mask(frame.index < 150))


@pytest.fixture(scope="module")
def fits(frame):
    naive = cj.ols("y ~ cens(x, lower=0) + w0", frame, method="naive", weights="wt", cluster="psu")
    return {"naive": naive, "complete": cj.ols(FORMULA, frame)}


@pytest.fixture(scope="module")
def awkward(frame):
    return cj.ols("`pay_%` ~ cens(x, lower=0) + `<b>é x` + `=1&{a}`", frame.rename(columns=AWKWARD))


def test_a_table_has_each_fits_numbers_and_sample(frame, fits):
    cells, censored = cj.table(fits).to_frame(), frame["x"][150:] <= 0
    place = list(cells.index).index("x")
    for name, fit in fits.items():
        assert cells[name].iloc[place : place + 2].tolist() == [f"{fit.params['x']:.4f}", f"({fit.bse['x']:.4f})"]
    assert cells.loc["w1", "naive"] == ""
    assert cells.loc["Observations"].tolist() == ["1,350", f"{(~censored).sum():,}"]
    assert set(cells.loc["Share censored"]) == {f"{censored.mean():.3f}"}
    assert set(cells.loc["Share missing"]) == {"0.100"}
    assert cells.loc["Standard errors"].tolist() == ["clustered, weighted", "robust"]
    assert list(cj.table(fits, "x").to_frame().index[:3]) == ["x", "", "Outcome"]
    for bad in ({"fits": []}, {"fits": "fit"}, {"fits": fits, "terms": ["z"]}):
        with pytest.raises(cj.OptionError):
            cj.table(**bad)


def test_other_packages_show_the_same(fits):
    made = maketables.ETable(cj.for_maketables(fits), coef_fmt="b:.4f (se:.4f)").df.to_string()
    shown = made, str(summary_col(list(fits.values()))), str(summary_col(cj.for_summary_col(fits)))
    for text in shown:
        for fit in fits.values():
            assert all(part in text for part in (f"{fit.params['x']:.4f}", f"({fit.bse['x']:.4f})"))
            assert all(value in text for value in fit.table_facts().values())
    assert f"{fits['naive'].params['x']:.3f}" in maketables.ETable(list(fits.values())).make(type="tex")


def test_a_fit_that_did_not_converge_is_marked_in_every_table(fits):
    mixed = [fits["naive"], replace(fits["complete"], converged=False)]
    for table in (cj.table(mixed), maketables.ETable(cj.for_maketables(mixed)).df, summary_col(mixed)):
        assert "Converged" in str(table) and "NO" in str(table)


def test_names_stay_text_in_latex(awkward):
    for latex in (
        cj.table(awkward).to_latex(),
        maketables.ETable(cj.for_maketables(awkward, latex=True)).make(type="tex"),
        summary_col(cj.for_summary_col(awkward, "latex")).as_latex(),
    ):
        assert all(part in latex for part in (r"pay\_\%", r"\textless{}b", "é x", r"=1\&\{a\}"))


def test_names_stay_text_in_html_and_word(awkward):
    for html in (
        awkward._repr_html_(),
        cj.table({"<b>": awkward})._repr_html_(),
        maketables.ETable(cj.for_maketables(awkward)).make(type="html"),
        summary_col(cj.for_summary_col(awkward, "html")).as_html(),
    ):
        assert "&lt;b&gt;é x" in html and "pay_%" in html and "<b>" not in html
    (word,) = maketables.ETable(cj.for_maketables(awkward)).make(type="docx").tables
    assert set(AWKWARD.values()) <= {cell.text for row in word.rows for cell in row.cells}


def test_notebooks_show_estimates_and_notes(frame, fits):
    fit = replace(fits["naive"], notes=("x < y",))
    assert all(part in fit._repr_html_() for part in (f"{fit.params['x']:.4f}", "1,350", "x &lt; y"))
    comparison = cj.compare(FORMULA, frame)
    html = comparison._repr_html_()
    assert np.all([f"{estimate:.4f}" in html for estimate in comparison.params.loc["x"]])
    assert "The estimate to report" in html

"""Tables of fits, our own and other packages', and their display in notebooks."""

from dataclasses import replace

import docx
import maketables
import numpy as np
import pytest
import statsmodels.formula.api as smf
from linearmodels import IV2SLS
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


def test_digits_stars_labels_and_p_values(frame):
    fit = cj.ols("y ~ x * w1", frame.assign(y=frame["y"] - 0.08 * frame["x"] * frame["w1"]))
    labels, tidy = {"x": "Lead", "w1": "Age", "y": "Pressure"}, fit.tidy()
    level = 1.01 * tidy["p_value"]["x:w1"]
    table = cj.table(fit, ["x", "x:w1"], digits=2, stars=[level / 2, level], labels=labels, show=["errors", "p"])
    cells = table.to_frame().iloc[:, 0]
    assert list(cells.index[:7]) == ["Lead", "", "", "Lead × Age", "", "", "Outcome"] and cells["Outcome"] == "Pressure"
    assert cells.iloc[:3].tolist() == [f"{fit.params['x']:.2f}**", f"({fit.bse['x']:.2f})", "p < 0.001"]
    assert cells.iloc[[3, 5]].tolist() == [f"{fit.params['x:w1']:.2f}*", f"p = {fit.pvalues['x:w1']:.3f}"]
    assert "$^{**}$" in table.to_latex() and r"p \textless{} 0.001" in table.to_latex() and "** p <" in repr(table)
    for bad in ({"digits": -1}, {"stars": [5]}, {"show": "t"}, {"labels": {"x": "w1"}}):
        with pytest.raises(cj.OptionError):
            cj.table(fit, **bad)


def test_ratios_stand_beside_other_packages_fits(frame, tmp_path):
    frame = frame.dropna()
    ours, theirs = (
        cj.ols("y ~ x + w1", frame, cov_type="HC1"),
        smf.ols("y ~ x + w1", frame).fit(cov_type="HC1", use_t=True),
    )
    fits = {"ours": ours, "statsmodels": theirs, "iv": IV2SLS.from_formula("y ~ 1 + x + w1", frame).fit(debiased=True)}
    table, (low, high) = cj.table(fits, exponentiate=True, digits=3), np.exp(theirs.conf_int().loc["x"])
    cells, expected = table.to_frame(), f"{np.exp(theirs.params['x']):.3f} ({low:.3f}, {high:.3f})"
    assert set(cells.loc["x"]) == {expected} and set(cells.loc["Observations"]) == {"1,350"}
    assert cells.loc["Method"].tolist() == ["least squares", "statsmodels OLS", "linearmodels IV2SLS"]
    made = maketables.ETable(cj.for_maketables(fits, exponentiate=True), coef_fmt="b:.3f (ci95l:.3f, ci95u:.3f)")
    assert made.df.to_string().count(expected) == 3 and cj.for_maketables(fits)[1] is theirs
    cj.table(fits, digits=3, show=["intervals", "p"], exponentiate=True).to_docx(tmp_path / "table.docx")
    (word,) = docx.Document(tmp_path / "table.docx").tables
    assert [cell.text for row in word.rows for cell in row.cells].count(expected) == 3
    with pytest.raises(cj.OptionError, match="95%"):
        cj.table(fits, alpha=0.1)


@pytest.mark.parametrize("estimator", [cj.ols, cj.mle, cj.sel])
def test_a_binary_outcome_fitted_as_linear_is_pointed_out(frame, estimator):
    cases = frame.assign(y=1.0 * (frame["y"] > 1))
    assert "linear probability" in estimator("y ~ w1", cases).summary()
    assert not estimator("y ~ w1", cases.assign(y=cases["y"].mask(cases.index == 999, 2))).notes

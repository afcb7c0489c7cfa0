"""Rubin's rules."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from design_samples import assert_matches, imputed_frame, stored

import censjax as cj
from censjax.cli import main

STACKED = imputed_frame()
COPIES = [copy for _, copy in STACKED.groupby("copy")]
FITS = [cj.ols("y ~ x + w", copy) for copy in COPIES]


def test_pooled_least_squares_match_mice():
    pooled = cj.pool(smf.ols("y ~ x + w", copy).fit() for copy in COPIES)
    found = pooled.missing_information()
    np.testing.assert_allclose([*found["df"], *found["fraction"]], assert_matches(pooled, "pooled")["df"], rtol=1e-6)
    assert (pooled.outcome, pooled.nobs, pooled.copies) == ("y", len(COPIES[0]), 5)


def test_the_joint_test_matches_mitml():
    pooled = cj.pool(smf.ols("y ~ x + w", copy).fit(use_t=False) for copy in COPIES)
    test, answer = pooled.wald_test("x = 0.6, w = -0.3"), stored("pooled, joint test")
    np.testing.assert_allclose([test.statistic / 2, test.pvalue], answer["estimates"] + answer["errors"], rtol=1e-6)


def test_tests_intervals_and_tables_agree():
    pooled = pickle.loads(pickle.dumps(cj.pool(dict(enumerate(FITS)))))
    robust = cj.pool([smf.ols("y ~ w + x", copy).fit(cov_type="HC2", use_t=True) for copy in COPIES])
    pd.testing.assert_frame_equal(pooled.tidy(), robust.tidy().loc[pooled.params.index])
    ((low, high),) = pooled.conf_set("x")
    assert pooled.wald_test({"x": low}).pvalue == pytest.approx(0.05) == pooled.lr_test({"x": high}).pvalue
    assert pooled.conf_int(method="wald").loc["x"].tolist() == [low, high]
    assert "5 copies pooled" in cj.table([FITS[0], pooled]).to_latex() and "fraction missing" in pooled.summary()
    with pytest.raises(cj.OptionError, match="keep no rows"):
        pooled.bootstrap(5)


def test_the_order_of_the_terms_does_not_matter():
    mixed = cj.pool([*FITS[:-1], cj.sel("y ~ w + x", COPIES[-1])])
    np.testing.assert_allclose(mixed.cov_params(), cj.pool(FITS).cov_params())


def test_identical_copies_give_the_fit_itself():
    pooled = cj.pool([fit := cj.ols("y ~ x + w", COPIES[0], cov_type="HC0")] * 3)
    pd.testing.assert_frame_equal(pooled.tidy(), fit.tidy())
    assert pooled.wald_test("x = 0.6, w = 0").pvalue == pytest.approx(fit.wald_test("x = 0.6, w = 0").pvalue)
    assert "same estimates" in pooled.notes[-1]


@pytest.mark.parametrize(
    ("fits", "words"),
    [
        (FITS[0], "list of fits"),
        (FITS[:1], "at least 2"),
        (COPIES, "item 1 is a DataFrame"),
        ([FITS[0], cj.ols("y ~ x", COPIES[1])], "Only one of fits 1 and 2 has w"),
        ([FITS[0], cj.ols("z ~ x + w", COPIES[1])], "differ in their outcome"),
        ([FITS[0], replace(FITS[1], converged=False)], "Fit 2 did not converge"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_pooled_is_refused(fits, words):
    with pytest.raises(cj.CensjaxError, match=words):
        cj.pool(fits)


def test_the_command_line_pools_a_stacked_file(tmp_path, capsys):
    STACKED.to_csv(path := tmp_path / "implicates.csv", index=False)
    assert main(["sel", str(path), "y ~ x + w", "--pool", "copy", "--no-cache", "--format", "csv"]) == 0
    assert float(capsys.readouterr().out.splitlines()[2].split(",")[2]) == pytest.approx(cj.pool(FITS).bse["x"])


def test_a_contrast_is_pooled_as_a_coefficient_is():
    recoded = cj.pool([cj.ols("y ~ x + I(w - x)", copy) for copy in COPIES])
    np.testing.assert_allclose(cj.pool(FITS).contrast("x + w"), recoded.tidy().loc[["x"]], rtol=1e-8)

"""What is drawn is what the fits report."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from samples import censored_frame, with_survey
from scipy import stats
from sel_samples import iv_frame

import censjax as cj

FORMULA = "y ~ cens(x, lower=0) + w0 + w1"
FRAME = with_survey(censored_frame(lower=0))


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    # Faults in labels show only when they are drawn.
    ax.figure.savefig(io.BytesIO(), dpi=30)


@pytest.fixture(scope="module")
def censored():
    return cj.mle(FORMULA, FRAME, dist="normal", weights="wt")


@pytest.fixture(scope="module")
def missing():
    return cj.sel("y ~ [z ~ x]", iv_frame(response=lambda frame: 0.25 + 0.65 * frame["x"]))


def curves(ax):
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_expansion_bias_has_the_slopes_of_ols(censored, ax):
    slopes = [np.polyfit(*line, 1)[0] for line in curves(censored.plot_expansion_bias(ax=ax)).values()]
    expected = [cj.ols(FORMULA, FRAME, method=m, weights="wt").params["x"] for m in ("complete_case", "naive")]
    np.testing.assert_allclose(slopes, expected)


def test_fitted_law_is_the_regressors_density(censored, ax):
    grid, density = curves(censored.plot_law(ax=ax))["fitted normal law"]
    np.testing.assert_allclose(density, stats.norm.pdf(grid, 0.5, np.sqrt(1.34)), atol=0.02)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(np.average(FRAME["x"] > 0, weights=FRAME["wt"]))


def test_estimators_are_drawn_with_their_intervals(censored, ax):
    fits = {"_a $x^$": censored, "ols": cj.ols(FORMULA, FRAME, cluster="psu")}
    cj.plot.estimators(fits, "x", alpha=0.1, ax=ax)
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, [fit.conf_int(0.1).loc["x"] for fit in fits.values()])


def test_sensitivity_takes_a_frame_or_fits(censored, ax):
    moved = cj.sensitivity(FORMULA, FRAME, lower=[0.1, 0.0])
    drawn = curves(cj.plot.sensitivity(moved, ax=ax))
    np.testing.assert_allclose(drawn["complete cases"], [[0, 0.1], moved["complete_case"][::-1]])
    assert ax.get_ylim()[1] > (moved["complete_case"] + 1.96 * moved["complete_case_std_error"]).max()
    drawn = curves(cj.plot.sensitivity({2: censored}, "w0", ax=ax))
    np.testing.assert_allclose(drawn["estimate"], [[2], [censored.params["w0"]]])


def test_the_profile_crosses_the_critical_value_at_the_intervals_ends(censored, missing, ax):
    for fit, term in ((censored, "x"), (missing, "z")):
        ax.clear()
        drawn = curves(fit.plot_profile(term, values=fit.conf_set(term)[0], ax=ax))
        np.testing.assert_allclose(drawn["likelihood ratio"][1], drawn["95% critical value"][1], rtol=1e-3)
        values, wald = drawn["Wald"]
        assert wald[0] == pytest.approx(fit.wald_test(f"{term} = {values[0]}").statistic)


def test_regions_and_surface_agree_with_the_ratio(missing, ax):
    boundary = curves(missing.plot_regions("Intercept", "z", levels=[0.9], truth=(1, 1), ax=ax))["90%"]
    assert missing.lr_test("Intercept = {}, z = {}".format(*boundary[:, 3])).pvalue == pytest.approx(0.1, rel=1e-2)
    ax.clear()
    missing.plot_surface("Intercept", "z", span=1, points=3, ax=ax)
    corners = [missing.params + sign * missing.bse for sign in (-1, 1)]
    ratios = [missing.lr_test("Intercept = {}, z = {}".format(*at), calibrate=False).statistic for at in corners]
    assert ax.collections[0].zmin == pytest.approx(-max(ratios) / 2)


def test_overlap_counts_every_row(missing, ax):
    assert [bars.get_data().values.sum() for bars in missing.plot_overlap(ax=ax).patches] == [
        *missing.rows.used.values()
    ]


def test_densities_survive_heavy_tails_and_count_failures():
    draws = np.r_[np.nan, np.random.default_rng(0).standard_cauchy(4000)]
    ax = cj.plot.densities(pd.DataFrame({"weak": draws}), truth=0)
    pyplot.close(ax.figure)
    grid, density = curves(ax)["weak (1 failed)"]
    np.testing.assert_allclose(density, stats.cauchy.pdf(grid), atol=0.04)
    assert np.ptp(grid) < 15


def test_plots_refuse_what_they_cannot_show(censored, missing, ax):
    for message, draw in {
        "needs the result of mle": lambda: cj.plot.fitted_law(missing),
        "leaves it free": lambda: cj.mle(FORMULA, FRAME, dist="free").plot_law(),
        "did not converge": lambda: replace(censored, converged=False).plot_profile("x"),
        "no coefficient 'q'": lambda: censored.plot_profile("q"),
        "term must be one of": lambda: cj.plot.estimators([censored]),
        "levels must lie": lambda: missing.plot_regions("Intercept", "z", levels=[95]),
        "two different": lambda: missing.plot_surface("z", "z"),
        "numbers that vary": lambda: cj.plot.densities({"a": [1, 1, 1]}),
        "keys are numbers": lambda: cj.plot.sensitivity({"a": censored}, "x"),
    }.items():
        with pytest.raises(cj.CensjaxError, match=message):
            draw()

"""The first table, and exposure categories."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

import censjax as cj
from censjax.core.inference.kaplan_meier import reverse_kaplan_meier

LEAD = "cens(lead, lower=lod, flag=low)"


def assays(seed=0, rows=400):
    """A lognormal exposure that is rounded, so that it ties with its three limits."""
    rng = np.random.default_rng(seed)
    truth, lod = np.exp(rng.normal(size=rows)).round(2) + 0.01, rng.choice([0.3, 0.6, 1.5], rows)
    columns = {"truth": truth, "lead": np.maximum(truth, lod), "lod": lod, "low": truth < lod}
    columns |= {"sex": rng.choice(["f", "m"], rows), "count": rng.integers(1, 4, rows), "psu": np.arange(rows) % 20}
    return pd.DataFrame(columns | {"y": np.log(truth) + rng.normal(size=rows)})


FRAME = assays()


def estimates(table, group="all", variable="lead"):
    return table.tidy().xs(variable).xs(group)["estimate"]


def test_the_law_and_its_errors_match_statsmodels_on_the_flipped_values():
    law = reverse_kaplan_meier(FRAME["lead"].to_numpy(), FRAME["low"].to_numpy(), np.ones(len(FRAME)))
    theirs = SurvfuncRight(-FRAME["lead"], ~FRAME["low"])
    np.testing.assert_allclose(law.points[1:], -theirs.surv_times[::-1])
    np.testing.assert_allclose(law.edges[1:-1], theirs.surv_prob[::-1])
    errors = [np.linalg.norm(law.influence(edge)) for edge in range(1, len(law.points))]
    np.testing.assert_allclose(errors, theirs.surv_prob_se[::-1])


def test_percentiles_are_right_under_limits_that_differ_by_row():
    frame, levels = assays(1, 40_000), np.array([25, 50, 90])
    found = estimates(cj.describe(LEAD, frame, percentiles=levels))
    np.testing.assert_allclose(found.iloc[1:], stats.lognorm.ppf(levels / 100, 1) + 0.01, rtol=0.03)
    assert found["Detected"] == pytest.approx(1 - frame["low"].mean())


def test_weights_count_as_copies_and_a_group_is_a_subset():
    weighted = cj.describe(LEAD, FRAME, by="sex", weights="count", cluster="psu")
    copies = cj.describe(LEAD, FRAME, by="sex", freq_weights="count", cluster="psu")
    pd.testing.assert_frame_equal(weighted.tidy().drop(columns="rows"), copies.tidy().drop(columns="rows"))
    women = cj.describe(LEAD, FRAME, subset="sex == 'f'", weights="count", cluster="psu").tidy()
    pd.testing.assert_frame_equal(women.xs("all", level=1), weighted.tidy().xs("sex = f", level=1))


def test_with_nothing_hidden_they_are_the_usual_percentiles_and_upper_limits_mirror_lower_ones():
    plain = estimates(cj.describe("truth", FRAME, weights="count"), variable="truth").iloc[1:]
    expected = np.percentile(FRAME["truth"], [25, 50, 75, 95], weights=FRAME["count"], method="inverted_cdf")
    np.testing.assert_allclose(plain, expected)
    lower = cj.describe(LEAD, FRAME, percentiles=[5, 40, 80.1]).tidy().iloc[1:]
    upper = cj.describe("cens(-lead, upper=-lod, flag=low)", FRAME, percentiles=[95, 60, 19.9]).tidy().iloc[2:]
    np.testing.assert_allclose(
        lower[["estimate", "conf_low", "conf_high"]], -upper[["estimate", "conf_high", "conf_low"]]
    )


def test_the_intervals_cover():
    ends = pd.concat(
        cj.describe(LEAD, assays(seed), percentiles=[40], alpha=0.2).tidy().iloc[1:] for seed in range(200)
    )
    truth = np.round(stats.lognorm.ppf(0.4, 1), 2) + 0.01
    assert 0.74 < ((ends["conf_low"] <= truth) & (truth <= ends["conf_high"])).mean() < 0.9


def test_a_hidden_percentile_shows_its_limit():
    frame = FRAME.assign(sex=FRAME["sex"].mask(FRAME["lod"] == 1.5, "<b>_%"))
    both = "cens(truth, lower=0.4, upper=3)"
    table = cj.describe(f"{LEAD} + {both}", frame, by="sex", percentiles=[5, 50, 95], intervals=True)
    cells = table.to_frame()
    assert cells.loc["lead", "P5"] == "<0.3 (<0.3, 0.320)" and cells.loc["lead, sex = <b>_%", "P50"].startswith("<1.5")
    assert cells.loc["truth", "P95"].startswith(">3") and cells.loc["truth", "P5"].startswith("<0.4")
    assert cells.loc["truth", "P50"].startswith(f"{np.percentile(frame['truth'], 50, method='inverted_cdf'):#.3g} (")
    assert (
        "<b>" not in table.to_html() and r"\_\%" in table.to_latex() and max(map(len, repr(table).split("\n"))) <= 100
    )
    nothing = cj.describe(LEAD, FRAME[FRAME["low"]]).to_frame().iloc[0]
    assert (nothing["Detected"], nothing["P95"]) == ("0.0%", "<1.5")


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ("truth:y", {}, "no interactions"),
        ("sex", {}, "numbers"),
        ("interval(lod, lead)", {}, "brackets"),
        (LEAD, {"percentiles": [0.5]}, "as 50 is"),
        (LEAD, {"by": "age"}, "no column"),
        ("cens(truth, lower=lod, upper=2 * lod)", {}, "one side only"),
    ],
)
def test_what_cannot_be_described_is_refused(variables, options, words):
    with pytest.raises(cj.CensjaxError, match=words):
        cj.describe(variables, FRAME, **options)


def test_the_non_detects_are_the_reference_of_a_fit():
    frame = FRAME.assign(truth=FRAME["truth"].mask(FRAME.index < 5) + 1e-6 * FRAME["y"]).set_axis(FRAME.index[::-1])
    groups = cj.exposure_categories("cens(truth, lower=0.505)", frame, groups=4)
    detected = frame["truth"] > 0.505
    assert groups.cat.categories[0] == "not detected" and groups.isna().equals(frame["truth"].isna())
    in_order = groups[frame["truth"][detected].sort_values().index].cat.codes
    assert in_order.is_monotonic_increasing and np.ptp(np.bincount(in_order, minlength=5)[1:]) <= 1
    means = frame["y"].groupby(groups, observed=True).mean()
    np.testing.assert_allclose(cj.ols("y ~ level", frame.assign(level=groups)).params[1:], means[1:] - means.iloc[0])


@pytest.mark.parametrize(("limit", "reference"), [(None, "below 1.5"), (0.6, "below 0.6")])
def test_no_row_is_in_a_category_that_its_true_value_contradicts(limit, reference):
    groups = cj.exposure_categories(LEAD, FRAME, groups=[2, 4], limit=limit)
    common, truth = limit or 1.5, FRAME["truth"]
    assert list(groups.cat.categories) == [reference, f"{common} to 2", "2 to 4", "above 4"]
    assert groups.isna().equals(FRAME["low"] & (FRAME["lod"] > common))
    assert (groups.cat.codes == 1 * (truth >= common) + (truth > 2) + (truth > 4))[groups.notna()].all()
    for bad in ({"groups": 0}, {"groups": [0.1, 2]}, {"limit": 0.1}):
        with pytest.raises(cj.OptionError):
            cj.exposure_categories(LEAD, FRAME, **bad)


def test_the_reference_can_be_the_non_detects_whatever_their_limits():
    groups = cj.exposure_categories(LEAD, FRAME, groups=2, limit="own", weights="count")
    shares = FRAME["count"].groupby(groups, observed=True).sum().iloc[1:]
    assert (groups == "not detected").equals(FRAME["low"]) and abs(shares.iloc[0] / shares.sum() - 0.5) < 0.02

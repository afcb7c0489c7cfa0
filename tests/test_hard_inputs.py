"""Inputs that break neighbouring tools, through every estimator, and seeded properties that all of them keep."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import assert_same_fit

import censjax as cj
from censjax.inputs import limits

N = 600


def linear_moment(p, row):
    return row["y"] - p["Intercept"] - p["x"] * row["x"] - p["w"] * row["w"]


FORMULAS = {
    "mle": lambda more, data, **o: cj.mle(f"y ~ cens(x, lower=floor) + w{more}", data, **o),
    "tobit": lambda more, data, **o: cj.mle(f"cens(y, upper=3) ~ x + w{more}", data, **o),
    "probit": lambda more, data, **o: cj.mle(
        f"I(y > 2) ~ cens(x, lower=floor) + w{more}", data, family="probit", dist="normal", **o
    ),
    "ols": lambda more, data, **o: cj.ols(f"y ~ cens(x, lower=floor) + w{more}", data, method="proxy", **o),
    "sel": lambda more, data, **o: cj.sel(f"y ~ [x ~ z] + w{more}", data, **o),
}
ESTIMATORS = FORMULAS | {
    "moment": lambda _, data, **o: cj.sel(
        linear_moment, data, given=["z", "w"], start={"Intercept": 0, "x": 0, "w": 0}, **o
    ),
    "likelihood": lambda _, data, **o: cj.likelihood(
        lambda p, row: -(linear_moment(p, row) ** 2), data, start={"Intercept": 0, "x": 0, "w": 0}, **o
    ),
}
every_estimator = pytest.mark.parametrize("fit", ESTIMATORS.values(), ids=ESTIMATORS)
every_formula = pytest.mark.parametrize("fit", FORMULAS.values(), ids=FORMULAS)


def sample(seed=0, n=N):
    rng = np.random.default_rng(seed)
    z, v, e = rng.normal(size=(3, n))
    w = rng.integers(0, 21, n).astype(float)
    x = 0.3 + z + 0.05 * w + v
    frame = pd.DataFrame({"y": x + 0.1 * w + e, "x": np.maximum(x, 0), "z": z, "w": w, "floor": 0.0})
    return frame.assign(south=rng.random(n) < 0.4, wt=rng.integers(1, 3, n), psu=np.arange(n) // 6)


@every_formula
def test_dollars_beside_their_square_and_a_calendar_year(fit):
    frame = sample().assign(income=np.random.default_rng(1).uniform(1, 9, N), year=np.arange(N) % 15)
    more = " + income + I(income**2) + year + south"
    small, large = fit(more, frame), fit(more, frame.assign(income=frame["income"] * 1e4, year=frame["year"] + 2001))
    units = np.array([1, 1, 1e4, 1e8, 1, 1])
    np.testing.assert_allclose(
        [large.params[1:] * units, large.bse[1:] * units], [small.params[1:], small.bse[1:]], rtol=1e-8
    )


@every_estimator
@pytest.mark.parametrize("seed", range(2))
def test_row_order_and_the_index_change_nothing(fit, seed):
    frame = sample(seed)
    frame.loc[5, "w"] = np.nan
    options = {"weights": "wt", "cluster": "psu"}
    shuffled = fit("", frame.sample(frac=1, random_state=seed).set_axis(np.zeros(N)), **options)
    assert_same_fit(shuffled, fit("", frame.dropna(), **options))
    dropped = {cause: count for cause, count in shuffled.rows.dropped.items() if "censored" not in cause}
    assert dropped == {"w is missing": 1} and "100 clusters of psu" in shuffled.summary()
    assert shuffled.cov_type == "cluster" and shuffled.table_facts()["Standard errors"] == "clustered, weighted"


@pytest.mark.parametrize("name", ESTIMATORS)
def test_doubling_a_weight_is_duplicating_the_row(name):
    frame, fit, bandwidth = sample(), ESTIMATORS[name], {"bandwidth": {"z": 1, "w": 6}}
    fixed = {"mle": {"dist": "normal"}, "tobit": {"dist": "normal"}, "sel": bandwidth, "moment": bandwidth}
    options = fixed.get(name, {}) | {"cluster": "psu"}
    repeated = frame.loc[frame.index.repeat(frame["wt"])]
    assert_same_fit(fit("", frame, weights="wt", **options), fit("", repeated, **options), 1e-7)


@every_estimator
def test_column_types(fit):
    frame = sample()
    frame.loc[3, ["w", "y"]] = np.nan
    expected = fit("", frame)
    for data in (frame.convert_dtypes(), frame.astype(object).where(frame.notna(), None), pl.from_pandas(frame)):
        assert_same_fit(fit("", data), expected)


@every_estimator
def test_missing_codes_are_honoured_or_pointed_out(fit):
    frame = sample()
    frame.loc[:5, "w"] = [98, 99, 99, 99, -999, -999]
    notes = " ".join(fit("", frame).notes)
    assert "w is -999 in 2 rows" in notes
    assert "w is 98, 99 in 4 rows" in " ".join(fit("", frame, missing_codes=[-999]).notes)
    declared = fit("", frame, missing_codes=[98, 99, -999])
    assert_same_fit(declared, fit("", frame[6:]))
    assert "missing_codes" not in declared.summary()


@every_formula
def test_a_term_that_tests_for_blanks_keeps_their_rows(fit):
    frame = sample().assign(v=lambda f: f["wt"].mask(f["south"]))
    stored = frame.assign(a=frame["v"].fillna(0), b=frame["south"])
    assert_same_fit(fit(" + v.fillna(0) + v.isna()", frame), fit(" + a + b", stored))


@every_formula
def test_redundant_controls_and_empty_cells_are_dropped_and_named(fit):
    frame = sample().assign(group=lambda f: np.where(f["south"], "a", np.resize(["a", "b"], N)))
    result = fit(" + south + I(1 - south) + group + south:group", frame)
    assert "I(1 - south), south:group[T.b]" in " ".join(result.notes)
    assert result.params["x"] == pytest.approx(fit(" + south + group", frame).params["x"], rel=1e-8)


@every_estimator
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f[:3], {}, "too few rows|not identified"),
        (lambda f: f.assign(y=np.nan), {}, "y'? is missing"),
        (lambda f: f.assign(w=np.r_[np.inf, f["w"][1:]]), {}, "'w' is infinite"),
        (lambda f: f.assign(w=np.r_[["unknown"], f["w"][1:]]), {}, "'w' is mostly numbers"),
        (lambda f: f.assign(w=f["w"] * 1e160), {}, "'w' holds values of size 2e.161"),
        (lambda f: f.assign(w=f["w"] * 1e-170), {}, "'w' holds values of size"),
        (lambda f: f.assign(w=f["w"].astype(str).mask(f["z"] < 0.4, "-")), {}, r"'w' holds numbers, but"),
        (lambda f: f.assign(w=pd.to_datetime(f["w"], unit="D").dt.date), {}, "'w' holds dates"),
        (lambda f: f.assign(wt=-f["wt"]), {"weights": "wt"}, "negative"),
        (lambda f: f.assign(psu=1), {"cluster": "psu"}, "one cluster"),
        (lambda f: f, {"cluster": "pus"}, "Did you mean 'psu'"),
    ],
)
def test_hopeless_input_names_its_cause(fit, change, options, message):
    with pytest.raises(cj.CensjaxError, match=message):
        fit("", change(sample()), **options)


@every_formula
def test_limits_are_refused_before_the_design_is_built(fit, monkeypatch):
    frame = sample(n=3000).assign(person=np.arange(3000), town=np.arange(3000) % 400)
    with pytest.raises(cj.DataError, match=r"limit is 1,000. Most come from bs"):
        cj.mle("y ~ bs(cens(x, lower=0), df=20):C(town)", frame)
    monkeypatch.setattr("censjax.inputs.formula.design.ModelSpec", None)
    with pytest.raises(cj.DataError, match=r"'person' has 3,000 categories, and the limit"):
        fit(" + C(person)", frame)
    with pytest.raises(cj.DataError, match=r"limit is 1,000. Most come from C\(town\):C\(psu\)"):
        fit(" + C(town):C(psu)", frame)
    monkeypatch.setattr(limits, "_memory", lambda: 1e4)
    with pytest.raises(cj.DataError, match="this machine has"):
        fit("", frame)


def awkward_frame(rng):
    """A sample whose columns are at random rescaled, skewed, rounded, holed, tied or constant."""
    frame = sample(rng.integers(1000), rng.choice([8, 40, 300, 700]))
    damage = [
        lambda c: c * 10.0 ** rng.integers(-9, 9),
        lambda c: np.exp(c.clip(-9, 9)),
        lambda c: c.round(),
        lambda c: c.mask(rng.random(len(c)) < rng.choice([0.05, 0.5, 0.95])),
        lambda c: c.mask(rng.random(len(c)) < 0.9, 0.0),
        lambda c: c.mask(c.index == 0, 1e7),
        lambda c: 0 * c,
    ]
    for name in rng.choice(["y", "x", "z", "w"], 2):
        frame[name] = damage[rng.integers(len(damage))](frame[name])
    return frame


@every_formula
def test_any_frame_gives_a_finite_converged_fit_or_a_clear_error(fit):
    rng, fitted = np.random.default_rng(0), 0
    for _ in range(40):
        try:
            result = fit("", awkward_frame(rng))
        except cj.CensjaxError:
            continue
        # Only weak instruments may leave an interval without an end.
        tidy = result.tidy()
        finite = tidy.iloc[:, :4] if getattr(result, "weak_instruments", False) else tidy
        assert result.converged and np.isfinite(finite).all(axis=None) and tidy.notna().all(axis=None)
        assert (result.bse > 0).all()
        fitted += 1
    assert fitted >= 10

import pickle
from functools import cache, partial

import jax
import numpy as np
import pytest
from refit_samples import assert_same, study

import censjax as cj
from censjax.core import Status
from censjax.core.inference.resampling import bootstrap_weights
from censjax.errors import DataError, OptionError, PrecisionError

FRAME = study()
CENSORED, MISSING = "y ~ cens(x, lower=0) + w0 + w1", "gappy ~ w0 + w1 + w2 + [x ~ z]"
DEFAULTS = {
    "free": lambda frame, **options: cj.mle(CENSORED, frame, **options),
    "quantile": lambda frame, **options: cj.mle("cens(y, lower=0.5) ~ x + w0 + w1", frame, **options),
    "flexible": lambda frame, **options: cj.mle("v ~ w0 + [cens(x, lower=0) ~ z]", frame, **options),
    "efficient": lambda frame, **options: cj.sel(MISSING, frame, **options),
}


@cache
def default(name):
    fit = DEFAULTS[name](FRAME)
    assert name in (getattr(fit, "dist", None), getattr(fit, "moments", None))
    return fit, fit.as_function()


def slope_and_error(found):
    name = next(name for name in found.params if "x" in name)
    return found.params[name] + 10 * found.bse[name]


def assert_batches_and_derivatives(function, step=1e-8, tolerance=1e-4):
    """One batch holds another sample, and the fit's own with its columns and then its weights moved both ways."""
    rng, own = np.random.default_rng(1), (function.columns(), np.ones(len(FRAME)))
    turn = jax.tree.map(lambda column: rng.normal(size=len(column)), own)
    turn[0].update({name: 0 * turn[0][name] for name in turn[0].keys() & {"psu", "g", "lo", "hi", "d"}})
    samples = [(function.columns(study(seed=1)), rng.uniform(0.5, 2, len(FRAME)))]
    for part, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        moved = jax.tree.map(lambda a, b, sign=sign: a + sign * step * b, own[part], turn[part])
        samples.append((moved, own[1]) if part == 0 else (own[0], moved))
    with jax.enable_x64(True):
        batch = jax.vmap(function)(*jax.tree.map(lambda *parts: np.stack(parts), *samples))
        gradient = jax.grad(lambda both: slope_and_error(function(*both)))(own)
        values, gradient = np.asarray(slope_and_error(batch)), jax.tree.map(np.asarray, gradient)
    np.testing.assert_allclose(values, [slope_and_error(function(*sample)) for sample in samples], rtol=1e-9)
    along = [sum(jax.tree.leaves(jax.tree.map(np.dot, a, b))) for a, b in zip(gradient, turn, strict=True)]
    np.testing.assert_allclose(along, (values[1::2] - values[2::2]) / (2 * step), rtol=tolerance)


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_default_returns_the_fit_and_its_batches_and_derivatives_are_right(name):
    fit, function = default(name)
    assert_same(function(function.columns(), np.ones(len(FRAME))), fit)
    assert_batches_and_derivatives(function)


@pytest.mark.parametrize(("name", "tolerance"), [("free", 1e-5), ("quantile", 1e-3), ("flexible", 0.02)])
def test_other_rows_and_weights_give_what_mle_gives(name, tolerance):
    """A censored variable keeps its spread, on which a first bandwidth depends, and a law keeps its series."""
    other, function = study(seed=2), default(name)[1]
    other.loc[:9, "wt"], other.loc[10:19, "w0"] = 0, np.nan
    assert_same(function(other, other["wt"]), DEFAULTS[name](other, weights="wt"), tolerance)


def test_monte_carlo_compiles_it_and_finds_what_a_loop_over_fits_finds():
    def design(key):
        w, v, e = jax.random.normal(key, (3, 200))
        return {"y": 2 * w + v + e, "x": w + v, "w": w}

    fit = partial(cj.ols, "y ~ cens(x, lower=0) + w")
    with jax.enable_x64(True):
        function = fit(design(jax.random.key(9))).as_function()
    calls = []
    estimators = {"compiled": lambda sample: calls.append(1) or function(sample), "looped": fit}
    runs = cj.monte_carlo(design, estimators, truth={"x": 1}, reps=12)
    assert len(calls) < 12
    np.testing.assert_allclose(*runs.table()[["mean_bias", "coverage_90", "length_95"]].to_numpy(), rtol=1e-9)


def test_response_and_mean_are_estimated_again():
    def fit(frame):
        return cj.sel("gappy ~ g + [strong ~ d]", frame.assign(strong=1.0 * (frame["x"] > 0.5)))

    other = study(seed=2)
    first = fit(FRAME)
    assert "cell means" in first.missing_data
    function = first.as_function()
    assert_same(function(other.assign(strong=1.0 * (other["x"] > 0.5))), fit(other))
    other.loc[(other["g"] == "a") & (other["d"] == 1), "gappy"] = np.nan
    assert function(other.assign(strong=1.0 * (other["x"] > 0.5))).status == Status.NOT_IDENTIFIED


def with_laboratory_columns(frame):
    low = frame["level"] < frame["lod"]
    return frame.assign(
        result=np.where(low, "<" + frame["lod"].round(3).astype(str), frame["level"].round(4).astype(str)),
        recorded=np.maximum(frame["level"], frame["lod"]),
        remark=np.where(low, "<", ""),
        count=frame["psu"] % 3,
        w0=frame["w0"].mask(frame.index == 3, -99),
        g=frame["g"].mask(frame.index == 5),
    )


OTHERS = {
    "terms": lambda f: cj.mle(
        "y ~ log(cens(level, lower=lod)) * g + bs(w0, df=4) + center(w1):C(year > 5) + poly(w2, 2)",
        f,
        weights="wt",
        cluster="psu",
        subset="g != 'c' or z > -1",
        missing_codes=[-99],
    ),
    "text": lambda f: cj.ols("y ~ log(cens(result)) + w1", f, method="substitute", cluster=["psu", "year"]),
    "remarks": lambda f: cj.ols(
        "y ~ log(cens(recorded, lower=recorded, flag=remark)) + w1",
        f,
        method="dummy_interacted",
        strata="stratum",
        freq_weights="count",
        subset=(f["z"] > -1).to_numpy(),
    ),
    "normal": lambda f: cj.mle(CENSORED, f, dist="normal", cluster="psu", strata="stratum", missing_codes=[-99]),
    "proxy": lambda f: cj.ols(CENSORED, f, method="proxy", missing_codes=[-99]),
    "conditional": lambda f: cj.sel("gappy ~ [x ~ z]", f),
    "balanced": lambda f: cj.sel("v ~ w1 + d + [x ~ z]", f, moments="conditional", cluster="psu"),
    "weighted": lambda f: cj.sel("gappy ~ w1 + [x ~ z2 + w2]", f, missing="ipw", cluster="psu", weights="wt"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_every_kind_of_fit_is_returned_on_its_own_data(name):
    frame = with_laboratory_columns(FRAME)
    fit = OTHERS[name](frame)
    function = pickle.loads(pickle.dumps(fit.as_function()))
    assert_same(function(function.columns()), fit)
    if name != "remarks":
        assert_same(function(frame), fit)


def test_the_bootstrap_estimates_the_mean_again():
    """Here μ alone removes the bias, since π is not given what response depends on. Held fixed, it would not vary."""
    frame = study(1500).assign(gappy=lambda f: f["y"].where(np.random.default_rng(3).random(1500) < 0.1 + 0.8 * f["d"]))
    fit = cj.sel("gappy ~ w0", frame, **(options := {"auxiliary": "d", "response": "exogenous"}))
    with jax.enable_x64(True):
        weights = [
            np.asarray(bootstrap_weights(jax.random.fold_in(jax.random.key(0), r), 1500, None)) for r in range(3)
        ]
    refits = [cj.sel("gappy ~ w0", frame.assign(wt=own), weights="wt", **options).params for own in weights]
    np.testing.assert_allclose(fit.bootstrap(3) - fit.params, np.array(refits) - fit.params.to_numpy(), rtol=0.03)


def test_clustered_errors_have_derivatives():
    assert_batches_and_derivatives(cj.ols(CENSORED, FRAME, cluster="psu").as_function(), 1e-6, 1e-6)


def test_a_sample_that_cannot_be_fitted_has_a_status_and_no_numbers():
    function = cj.ols("y ~ log(cens(level, lower=1)) + g + w0 + w1", FRAME).as_function()
    cases = [
        (FRAME.assign(g=FRAME["g"].mask(FRAME.index == 0, "new")), Status.UNKNOWN_ROW),
        (FRAME.assign(w0=FRAME["w0"].mask(FRAME.index == 0, np.inf)), Status.UNKNOWN_ROW),
        (FRAME.assign(w0=2 * FRAME["w1"] + 1), Status.NOT_IDENTIFIED),
        (FRAME.assign(g=FRAME["g"].replace("a", "b")), Status.NOT_IDENTIFIED),
    ]
    for frame, status in cases:
        found = function(frame)
        assert found.status == status and np.isnan([*found.params.values(), *found.bse.values()]).all()
    other = study(seed=2)
    assert default("free")[1](other.assign(w0=3 * other["w1"]), other["wt"]).status == Status.NOT_IDENTIFIED
    assert default("efficient")[1](other.assign(z=other["w1"]), other["wt"]).status == Status.NOT_IDENTIFIED


def test_rows_that_were_dropped_for_separation_are_dropped_again():
    frame = FRAME.assign(gappy=FRAME["gappy"].mask(FRAME["g"] == "c"))
    fit = cj.sel("gappy ~ g + [x ~ z]", frame, moments="linear")
    assert any("perfectly" in cause for cause in fit.rows.dropped)
    assert_same(fit.as_function()(frame), fit)


def test_what_cannot_be_followed_is_refused_by_name():
    with pytest.raises(OptionError, match="rank"):
        cj.ols("y ~ cens(x, lower=0) + w0.rank()", FRAME).as_function()
    function = default("free")[1]
    with pytest.raises(DataError, match="no column 'w1'"):
        function({name: FRAME[name].to_numpy() for name in ("y", "x", "w0")})
    with pytest.raises(DataError, match="For a batch"):
        function({name: np.stack([column] * 2) for name, column in function.columns().items()})
    with pytest.raises(PrecisionError):
        jax.jit(function)(function.columns())

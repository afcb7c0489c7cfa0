"""`monte_carlo` with estimators and designs that JAX cannot trace, with names, and over grids."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from samples import DATA
from test_compilation import counting_programs
from tqdm import tqdm

import censjax as cj
from censjax.simulate import program

FORMULA = "y ~ cens(x, upper=1)"


def top_coded(key, n=60, slope=1.0):
    x, e = jax.random.normal(key, (2, n))
    return {"y": 3 + slope * x + e, "x": jnp.minimum(x, 1)}


def samples(count, design=top_coded):
    with jax.enable_x64(True):
        return [design(program.replication_key(0, number)) for number in range(count)]


def in_jax(sample):
    return {"x": jnp.polyfit(sample["x"], sample["y"], 1)[0]}


def in_numpy(sample):
    slopes, covariance = np.polyfit(sample["x"], sample["y"], 1, cov=True)
    return slopes[0], covariance[0, 0] ** 0.5


def in_statsmodels(sample):
    return sm.OLS(np.asarray(sample["y"]), sm.add_constant(pd.DataFrame({"x": sample["x"]}))).fit()


def run(estimators, design=top_coded, **options):
    return cj.monte_carlo(design, estimators, **{"truth": {"x": 1}, "reps": 24, "progress": False} | options)


def test_any_estimator_gets_the_same_samples_and_is_judged_by_its_own_intervals():
    estimators = {"jax": in_jax, "numpy": in_numpy, "sm": in_statsmodels, "mle": lambda s: cj.mle(FORMULA, s)}
    runs = run(estimators, chunk=7)
    estimates, errors, fits = runs.estimates(), runs.errors(), [cj.mle(FORMULA, sample) for sample in samples(24)]
    np.testing.assert_allclose(estimates[["jax", "numpy"]], estimates[["sm", "sm"]])
    np.testing.assert_allclose(errors["numpy"], errors["sm"])
    np.testing.assert_allclose(estimates["mle"], [fit.params["x"] for fit in fits])
    low, high = np.transpose([fit.conf_int(0.1).loc["x"] for fit in fits])
    found = runs.table().loc["mle", ["length_90", "coverage_90"]]
    np.testing.assert_allclose(found, [np.median(high - low), np.mean((low <= 1) & (high >= 1))])
    with jax.enable_x64(True):
        assert program.Program(top_coded, estimators, ("x",), 0, None, 5).plan.estimators == ("jax",)


def test_a_design_may_use_numpy_and_pandas_but_not_ignore_its_key():
    def frame(key):
        return pd.DataFrame(
            np.random.default_rng(jax.random.key_data(key).tolist()).normal(size=(30, 2)), columns=["x", "y"]
        )

    with ThreadPoolExecutor(2) as pool:
        runs = run({"sm": in_statsmodels}, frame, truth={"Intercept": 0, "x": 0}, chunk=5, executor=pool)
    np.testing.assert_allclose(runs.estimates()["sm"], [in_numpy(sample)[0] for sample in samples(24, frame)])
    rng = np.random.default_rng(0)
    for design in (
        lambda key: top_coded(jax.random.key(0)),
        lambda key: {"x": rng.random(9), "y": rng.random(9)},
        lambda key: pd.DataFrame(jax.device_get(top_coded(jax.random.key(0)))),
        lambda key: frame(key) + rng.random(),
    ):
        with pytest.raises(cj.OptionError, match="ignores its key"):
            run({"numpy": in_numpy}, design)


def test_an_unlucky_sample_is_a_failure_and_a_mistake_is_an_error(tmp_path):
    def in_the_tail(sample):
        return np.asarray(sample["x"])[0] > 0

    def fragile(sample):
        if in_the_tail(sample):
            raise np.linalg.LinAlgError("Singular matrix")
        return in_statsmodels(sample)

    run({"fragile": fragile}, reps=21, chunk=1, checkpoint=tmp_path / "run.npz")
    runs = run({"fragile": fragile}, chunk=2, checkpoint=tmp_path / "run.npz")
    assert list(runs.failures()["replication"]) == [r for r, sample in enumerate(samples(24)) if in_the_tail(sample)]
    assert "failed: LinAlgError: Singular matrix" in runs.summary()
    for estimator, error, message in (
        (lambda sample: sample["z"], KeyError, "z"),
        (lambda sample: cj.mle("y ~ z", sample), cj.OptionError, "first 20 samples.*no column 'z'"),
        (lambda sample: cj.mle(FORMULA, sample, dist="cauchy"), cj.OptionError, "dist must"),
        (lambda sample: "slope", cj.OptionError, "must return a fit"),
        (lambda sample: ({"x": 1.0}, {"z": 1.0}), cj.OptionError, "one standard error for each"),
    ):
        with pytest.raises(error, match=message):
            run({"faulty": estimator})


def test_the_truth_is_matched_by_name():
    def core_fit(sample):
        return cj.core.fit_censored(sample["y"], sample["x"], 1 * (sample["x"] == 1), jnp.ones((60, 1)))

    def named_pair(sample):
        return {"x": 1.0, "Intercept": 3.0}, pd.Series({"x": 0.1, "Intercept": 0.3})

    def on_arrays(sample):
        return sm.OLS(np.asarray(sample["y"]), np.c_[sample["x"], np.ones(60)]).fit()

    runs = run({"core": core_fit, "sm": on_arrays, "pair": named_pair}, truth={"Intercept": 3, "x": 1})
    assert [runs.estimates(term).mean().round().tolist() for term in runs.truth] == [[3, 3, 3], [1, 1, 1]]
    assert runs.errors("x")["pair"][0] == 0.1
    with pytest.raises(cj.OptionError, match="slope first"):
        run({"core": core_fit}, truth={"Intercept": 3, "income": 1})
    # Two numbers for a truth of two are both estimates.
    both = run({"both": lambda sample: (sample["y"].mean(), 7.0)}, truth={"a": 3, "b": 7})
    assert both.estimates("b")["both"][0] == 7


def test_a_grid_is_its_points_and_compiles_once_for_each_size(tmp_path):
    estimators, grid = {"jax": in_jax, "numpy": in_numpy}, {"n": [31, 32], "slope": [0, 0.5, 2]}
    options = {"truth": lambda slope: {"x": slope}, "checkpoint": tmp_path / "grid.npz"}
    with counting_programs() as lowered:
        run(estimators, grid=grid | {"slope": [0, 0.5]}, reps=24, **options)
    assert sum(details["fun_name"] == "jit(user_function)" for details in lowered) == 2
    runs = run(estimators, grid=grid, reps=30, **options)
    table = runs.table()
    assert list(table.columns[:3]) == ["n", "slope", "estimator"] and len(table) == 12 and "0.5, jax" in runs.summary()
    alone = run(estimators, lambda key: top_coded(key, 32, 0.5), truth={"x": 0.5}, reps=30)
    pd.testing.assert_frame_equal(runs.at(n=32, slope=0.5).table(), alone.table())
    np.testing.assert_allclose(table.query("n == 32 and slope == 0.5")["mean_bias"], alone.table()["mean_bias"])
    pd.testing.assert_frame_equal(cj.load_monte_carlo(options["checkpoint"]).estimates(), runs.estimates())
    with ThreadPoolExecutor(2) as pool:
        spread = run(estimators, grid=grid, reps=30, truth=options["truth"], executor=pool)
    pd.testing.assert_frame_equal(spread.estimates(), runs.estimates())
    with pytest.raises(cj.OptionError, match="different grid"):
        run(estimators, grid=grid | {"n": [31]}, **options)
    for wrong in ({}, {"n": []}, {"n": [9, 9]}, [{"n": 9}, {"slope": 1}]):
        with pytest.raises(cj.OptionError, match="grid"):
            run(estimators, grid=wrong)


def test_workers_leave_room_for_each_other_on_a_device(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)

    def reserves(sample):
        return float(sample["x"][0]) * 0 + (os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") != "false")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The worker is already running, as on a cluster.
        pool.submit(int).result()
        runs = run({"reserves": reserves}, lambda key: {"x": jax.random.normal(key, (3,))}, executor=pool)
    assert not runs.estimates().any(axis=None)
    monkeypatch.setattr(program, "on_accelerator", lambda: True)
    alone, shared = (
        program.Program(top_coded, {"jax": in_jax}, ("x",), 0, None, 10**6, {"n": 1000}, k) for k in (1, 4)
    )
    assert shared.shape[0] == alone.shape[0] // 4


def test_profile_sets_that_the_first_release_saved_are_resumed(tmp_path):
    path, design = shutil.copy(DATA / "checkpoint_format_1_profiles.npz", tmp_path), cj.design("missing_discrete", 500)
    stored = cj.load_monte_carlo(path)
    runs = cj.monte_carlo(design, reps=12, checkpoint=path, progress=False)
    assert (stored.reps, runs.reps) == (8, 12) and "wald_coverage_95" in stored.table()
    pd.testing.assert_frame_equal(runs.estimates()[:8], stored.estimates())


@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_bar_shows_only_at_a_terminal(terminal, capsys, monkeypatch):
    monkeypatch.setattr("censjax.simulate.engine.tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    cj.monte_carlo(jax.random.normal, {"draw": lambda x: x}, truth={"m": 0.0}, reps=2)
    assert bool(capsys.readouterr().err) == terminal

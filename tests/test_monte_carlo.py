import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from samples import DATA

import censjax as cj
from censjax.simulate import program


def normal_sample(key):
    return 2 + jax.random.normal(key, (50,))


def mean_or_failure(sample):
    """The sample mean as a fit, which fails if the first value is large."""
    status = jnp.where(sample[0] > 3.5, cj.core.Status.STALLED.value, 0)
    return cj.core.MLEFit(sample.mean()[None], sample.var()[None, None] / 50, 0.0, status == 0, status, 1)


def run(design=normal_sample, **options):
    estimators = {"mean": mean_or_failure, "median": lambda sample: jnp.median(sample)}
    return cj.monte_carlo(design, estimators, **{"truth": {"mu": 2.0}, "reps": 100, "progress": False} | options)


def test_table_matches_theory_and_counts_failures():
    runs = run(reps=4000)
    table, failures = runs.table(), runs.failures()
    assert table.loc["mean", "failed"] == len(failures) == runs.estimates()["mean"].isna().sum() > 200
    assert set(failures["cause"]) == {"stalled"} and "fits of mean failed" in runs.summary()
    for column, expected in {"sd": 50**-0.5, "coverage_95": 0.944, "gain": 0.53, "length_95": 0.544}.items():
        assert abs(table.loc["mean", column] - expected) < 4 * table.loc["mean", f"{column}_mcse"]
    assert table.loc["median", "mean_bias_mcse"] == pytest.approx(table.loc["median", "sd"] / 4000**0.5, rel=0.25)


def test_a_replication_does_not_depend_on_how_the_work_is_split(monkeypatch):
    expected = run().estimates()
    with ThreadPoolExecutor(3) as pool:
        pd.testing.assert_frame_equal(run(chunk=7, executor=pool).estimates(), expected)
    pd.testing.assert_frame_equal(run(chunk=1, reps=9).estimates(), expected[:9])
    monkeypatch.setattr(program, "on_accelerator", lambda: True)
    pd.testing.assert_frame_equal(run(chunk=64).estimates(), expected)
    assert not np.isclose(run(seed=1).estimates(), expected).any()


def test_a_design_that_is_run_again_is_not_compiled_again():
    def compiled():
        design = cj.design("mixed", 200)
        with jax.enable_x64(True):
            return program.Program(design, design.estimators, tuple(design.truth), 0, None, 32)._compiled

    assert compiled() is compiled()


def test_parameters_in_a_dict_are_matched_by_name():
    estimators = {"moments": lambda sample: {"mu": sample.mean(), "both": jnp.array([sample.std(), 7])}}
    runs = cj.monte_carlo(normal_sample, estimators, truth={"mu": 2, "both[1]": 7, "both[0]": 1}, reps=20)
    assert [runs.estimates(term).mean().round().item() for term in runs.truth] == [2, 7, 1]
    with pytest.raises(cj.OptionError, match="must have those names"):
        cj.monte_carlo(normal_sample, estimators, truth={"a": 2, "b": 1, "c": 7}, reps=20)


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    path, whole, firsts = tmp_path / "run.npz", program.Program.run, []

    def interrupted(self, first, device=None):
        firsts.append(first)
        if firsts.count(40) == 1 and first == 40:
            raise KeyboardInterrupt
        return whole(self, first, device)

    monkeypatch.setattr(program.Program, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(chunk=10, checkpoint=path)
    assert cj.load_monte_carlo(path).reps == 40
    resumed = run(chunk=20, checkpoint=path)
    assert firsts.count(20) == 1
    pd.testing.assert_frame_equal(resumed.table(), run().table())
    assert run(reps=5, checkpoint=path).reps == 5 and cj.load_monte_carlo(path).reps == 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"truth": {"mu": 3}}, "truth"),
        ({"design": lambda key: normal_sample(key)[1:]}, "design"),
    ],
)
def test_a_checkpoint_from_other_settings_is_refused_and_kept(tmp_path, change, message):
    run(checkpoint=(path := tmp_path / "run.npz"))
    before = path.read_bytes()
    with pytest.raises(cj.OptionError, match=f"different {message}"):
        run(checkpoint=path, reps=200, **change)
    assert path.read_bytes() == before


def test_a_second_run_cannot_overwrite_a_checkpoint_in_use(tmp_path, monkeypatch):
    path, whole, refused = tmp_path / "run.npz", program.Program.run, []

    def with_a_rival(self, first, device=None):
        if not first:
            with pytest.raises(cj.OptionError, match="Another run") as raised:
                run(checkpoint=path, reps=5)
            refused.append(raised)
        return whole(self, first, device)

    monkeypatch.setattr(program.Program, "run", with_a_rival)
    run(checkpoint=path)
    assert refused and cj.load_monte_carlo(path).reps == 100 and list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_that_cannot_be_written_loses_nothing(tmp_path, monkeypatch, caplog):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with pytest.raises(cj.OptionError, match="cannot be written"):
        run(checkpoint=tmp_path / ("n" * 251))
    run(checkpoint=(path := tmp_path / "run.npz"))
    monkeypatch.setattr(os, "fsync", full_disk)
    assert run(checkpoint=path, reps=200).reps == 200 and "No space left" in caplog.text
    assert cj.load_monte_carlo(path).reps == 100 and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_an_executor_that_forks_is_refused():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(cj.OptionError, match="spawn"),
    ):
        run(executor=pool)


def test_another_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "notes.txt").write_text("precious")
    with pytest.raises(cj.DataError, match="checkpoint"):
        run(checkpoint=path)
    assert path.read_text() == "precious"


def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    path = shutil.copy(DATA / "checkpoint_format_1.npz", tmp_path)
    assert cj.load_monte_carlo(path).reps == 20
    pd.testing.assert_frame_equal(run(checkpoint=path).estimates(), run().estimates())


def test_compiled_replications_match_the_formula_fits():
    design = cj.design("missing_discrete", 500, levels=(0.9, 0.95, 0.99))
    runs = cj.monte_carlo(design, reps=32, progress=False)
    unbounded = 0
    for replication in range(32):
        with jax.enable_x64(True):
            frame = pd.DataFrame(jax.device_get(design(program.replication_key(0, replication))))
        for name, options in {"FS": {"response": "exogenous"}, "VS": {"missing": "drop"}}.items():
            fit, pieces = cj.sel("y ~ [z ~ x]", frame, **options), runs._records[name]["pieces"][replication, 0, 2]
            assert runs.estimates()[name][replication] == pytest.approx(fit.params["z"])
            assert runs.errors()[name][replication] == pytest.approx(fit.bse["z"])
            np.testing.assert_allclose(pieces[~np.isnan(pieces[:, 0])], fit.conf_set("z", 0.01), rtol=1e-4, atol=1e-5)
            unbounded += np.isinf(pieces).any()
    assert unbounded

    table = cj.replicate("missing_discrete", n=500, reps=1500, progress=False)
    assert list(table.index) == ["FS", "VS"] and not table[["failed", "no_interval"]].any(axis=None)
    np.testing.assert_allclose(table["coverage_95"], 0.953, atol=0.02)
    np.testing.assert_allclose(table["bounded_95"], [1, 0.942], atol=0.025)


def test_table_one_matches_its_exact_values():
    table = cj.replicate("censoring_efficiency", n=50_000)
    np.testing.assert_allclose(table[["beta", "phi"]], table[["beta_exact", "phi_exact"]], atol=0.03)


def test_the_printed_likelihood_is_biased_and_the_corrected_one_is_not():
    table = cj.replicate("printed_likelihood", n=4000, reps=16, progress=False)
    bias = table["mean_bias"] / table["mean_bias_mcse"]
    assert abs(bias["corrected"]) < 3 and bias["printed"] > 10 and not table["failed"].any()


def test_a_constant_in_a_sample_stays_static():
    def trimmed_mean(sample):
        return jnp.sort(sample["y"])[sample["trim"] : -sample["trim"]].mean()

    def design(key):
        return {"y": normal_sample(key), "trim": 24}

    runs = cj.monte_carlo(design, {"median": trimmed_mean}, truth={"mu": 2.0}, reps=100, progress=False)
    np.testing.assert_allclose(runs.estimates()["median"], run().estimates()["median"])

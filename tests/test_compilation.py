"""A kind of model is compiled once, for every formula and for later processes."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
import pytest

import censjax as cj
from censjax.runtime import cache
from censjax.runtime.programs import Program


@contextmanager
def counting_programs():
    """Counts what is lowered, which precedes both compiling and a look in JAX's own cache."""
    lowered = []

    def listener(event, duration, **details):
        lowered.extend([details] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield lowered
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def sample(rows, levels):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(rng.normal(size=(rows, 7)), columns=["z", "a", "b", "c", "v", "e", "u"])
    x = frame["z"] + frame["v"]
    y = x + frame["a"] + frame["e"]
    frame = frame.assign(x=x.clip(lower=-0.5), full=x, y=y, top=y.clip(upper=1.5), gappy=y.where(frame["u"] < 0.5))
    frame = frame.assign(binary=1.0 * (y > 0), d=frame["z"] > 0, t=x > 0, sex=frame["b"] > 0)
    return frame.assign(g=rng.integers(levels, size=rows), psu=np.arange(rows) % 60, wt=rng.uniform(1, 2, rows))


KINDS = {
    "default": (cj.mle, "y ~ cens(x, lower=-0.5)", {}),
    "normal": (cj.mle, "y ~ cens(x, lower=-0.5)", {"dist": "normal"}),
    "tobit": (cj.mle, "cens(top, upper=1.5) ~ full", {"dist": "normal"}),
    "censored outcome": (cj.mle, "cens(top, upper=1.5) ~ full", {}),
    "flexible": (cj.mle, "y ~ [cens(x, lower=-0.5) ~ z]", {}),
    "proxy": (cj.ols, "y ~ cens(x, lower=-0.5)", {"method": "proxy"}),
    "compare": (cj.compare, "y ~ cens(x, lower=-0.5)", {}),
    "sel": (cj.sel, "gappy ~ [full ~ z]", {}),
}


@pytest.mark.parametrize(("fit", "formula", "options"), KINDS.values(), ids=KINDS)
def test_other_controls_rows_levels_weights_and_clusters_compile_nothing(fit, formula, options, monkeypatch):
    fit(f"{formula} + a", sample(900, 2), **options).summary()
    # A program that loaded from disk would not be counted.
    monkeypatch.setenv("CENSJAX_CACHE", "off")
    with counting_programs() as lowered:
        fit(f"{formula} + a + b + c + C(g)", sample(9000, 7), **options).summary()
        fit(f"{formula} + a * b", sample(400, 2), weights="wt", cluster="psu", **options).summary()
    assert not lowered


def test_discrete_variables_with_missing_outcomes_compile_nothing():
    with counting_programs() as lowered:
        assert "cell means" in cj.sel("gappy ~ sex + [t ~ d]", sample(3000, 2)).summary()
        jax.jit(lambda x: x + 1)(0.0)
    assert len(lowered) == 1


SCRIPT = """
import jax, numpy as np, censjax as cj
traced = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: traced.append("compile" in event))
x, e, w = np.random.default_rng(0).normal(size=(3, 200))
fit = cj.mle("y ~ cens(x, lower=0)" + {controls!r}, dict(y=x + e, x=x.clip(0), w=w), dist="free")
assert jax.config.jax_compilation_cache_dir is None and not jax.config.jax_enable_x64
print(any(traced), fit.params["x"])
"""


def test_a_later_process_loads_the_programs_and_mends_damaged_ones(tmp_path):
    def run(controls=""):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMP")}
        command = [sys.executable, "-W", "error", "-c", SCRIPT.format(controls=controls)]
        done = subprocess.run(command, env=environment | {"CENSJAX_CACHE": str(tmp_path / "c")}, capture_output=True)
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()
        return done.stdout.decode().split()

    (compiled, first), (again, _) = run(), run(" + w")
    assert (compiled, again) == ("True", "False") and (tmp_path / "c").stat().st_mode & 0o777 == 0o700
    entries = {entry: entry.read_bytes()[:-1] for entry in (tmp_path / "c").iterdir()}
    for entry, content in entries.items():
        entry.write_bytes(content)
    assert run() == ["True", first] and all(entry.read_bytes() != content for entry, content in entries.items())


def test_conditional_sel_keeps_its_programs_but_never_a_moment_function(monkeypatch):
    frame, fits, sought = sample(300, 2), [], []
    monkeypatch.setattr("censjax.runtime.anchors._kept_share._compiled", {})
    monkeypatch.setattr("censjax.runtime.programs.load", sought.append)
    for shift in (0.0, 5.0):
        moment = lambda p, row, shift=shift: row["y"] + shift - p[0] - p[1] * row["full"]  # noqa: E731
        fits.append(cj.sel(moment, frame, given="z", start=[0.0, 0.0], kernel="triangular", bandwidth=9).params)
        assert sought
    np.testing.assert_allclose(fits[1] - fits[0], [5, 0], atol=1e-6)


def test_the_folder_is_bounded_private_and_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("CENSJAX_CACHE", str(tmp_path / "c"))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
    for age, key in enumerate("ab"):
        cache.store(key, key.encode() * 1000)
        os.utime(tmp_path / "c" / f"{key}.program", (age, age))
    assert cache.load("a") == b"a" * 1000
    cache.store("c", b"c" * 1000)
    assert [key for key in "abc" if cache.load(key)] == ["a", "c"]
    (tmp_path / "c").chmod(0o777)
    assert cache.load("a") is None
    for setting in ("off", str(tmp_path / "c" / "a.program" / "below a file")):
        monkeypatch.setenv("CENSJAX_CACHE", setting)
        cache.store("d", b"d")
        assert cache.load("d") is None


@dataclass(frozen=True)
class Shift:
    by: float

    def __call__(self, at, row):
        return at["a"] + self.by


def test_code_that_is_not_censjaxs_is_never_kept(tmp_path, monkeypatch):
    from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, row_values

    monkeypatch.setenv("CENSJAX_CACHE", str(tmp_path))
    program, layout = Program(row_values, 2), ParameterLayout((Index("a", "some"),))
    found = [program(Shift(by), layout, {"a": np.ones(2)}, Block({}, {}, np.ones(2), {})) for by in (1.0, 2.0)]
    assert np.array(found).tolist() == [[2, 2], [3, 3]] and not list(tmp_path.iterdir())

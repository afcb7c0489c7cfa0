"""A function that is used again with other numbers gives the other result, and with the same ones compiles nothing."""

import pickle
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import censjax as cj
from censjax.core.closures import surroundings, unchanged
from censjax.core.user_functions import Fingerprinted

LEVELS = np.zeros(200)
FRAME = pd.DataFrame({"y": np.random.default_rng(0).normal(size=120), "k": np.arange(120) % 3})


def from_a_global(x):
    return x + jnp.asarray(LEVELS)[77]


def shifts(level):
    """Functions that add a number, which each has hidden in another way."""
    table = np.zeros(200)
    table[77], LEVELS[77] = level, level
    return {
        "array": lambda x: x + jnp.asarray(table).sum(),
        "global": from_a_global,
        "nested": jax.jit(lambda x: jax.lax.cond(x < 1e9, lambda: x + jnp.asarray(table)[77], lambda: x)),
        "callback": lambda x: (
            x + jax.pure_callback(lambda: table[77], jax.ShapeDtypeStruct((), float), vmap_method="sequential")
        ),
    }


@pytest.fixture(params=shifts(0))
def shift(request):
    return lambda level: shifts(level)[request.param]


def test_equal_programs_are_those_with_equal_numbers():
    def program(level, scale=1.0):
        table, key = np.full(200, level), jax.random.key(0)
        return Fingerprinted.of(lambda x: jax.nn.softplus(scale * x + table) * jax.random.normal(key, (200,)), 1.0)

    def with_rule(slope):
        own = jax.custom_jvp(lambda x: x)
        own.defjvps(lambda tangent, *_: slope * tangent)
        return Fingerprinted.of(own, 1.0)

    with jax.enable_x64(True):
        assert program(1.0) == program(1.0) and hash(program(1.0)) == hash(program(1.0))
        assert program(1.0) not in (program(2.0), program(1.0, 1 + 1e-15)) and with_rule(1.0) != with_rule(2.0)


@pytest.mark.parametrize("pool", [nullcontext, ThreadPoolExecutor])
def test_a_second_monte_carlo_uses_the_second_numbers(shift, pool):
    for level in (1.0, 50.0):
        with pool() as executor:
            options = {"truth": {"m": level}, "reps": 2, "progress": False, "executor": executor}
            runs = cj.monte_carlo(lambda key: 0 * jax.random.normal(key), {"mean": shift(level)}, **options)
        assert runs.estimates()["mean"].tolist() == [level, level]


def test_a_second_fit_uses_the_second_numbers_and_the_first_keeps_its_own(shift):
    def fit(add):
        return cj.likelihood(lambda p, row: -((add(row["y"]) - p["m"]) ** 2), FRAME, start={"m": 0.0})

    first, second = fit(shift(1.0)), fit(shift(50.0))
    for level, result in ((1, first), (50, second), (1, pickle.loads(pickle.dumps(first)))):
        assert result.params["m"] == pytest.approx(FRAME["y"].mean() + level)
        assert result.conf_int(method="lr").to_numpy().mean() == pytest.approx(result.params["m"], abs=1e-4)


def test_the_core_sees_a_change_in_the_same_function():
    def loglik(params, row):
        return -((from_a_global(row) - params) ** 2)

    def moment(params, row):
        return from_a_global(row) - params

    with jax.enable_x64(True):
        near = cj.core.cell_neighbourhoods(np.zeros(len(FRAME), int), 1)
        for level in (1.0, 50.0):
            LEVELS[77], y = level, FRAME["y"].to_numpy()
            assert cj.core.sel_objective(y.mean() + level, moment, y, near) == pytest.approx(0, abs=1e-9)
            assert cj.core.fit_mle(loglik, 0.0, y).params == pytest.approx(FRAME["y"].mean() + level)


def test_sel_uses_the_second_numbers(shift):
    for level in (1.0, 50.0):
        add = shift(level)
        fit = cj.sel(lambda p, row, add=add: add(row["y"]) - p["m"], FRAME, given=[], start={"m": level})
        assert fit.params["m"] == pytest.approx(FRAME["y"].mean() + level)


def test_a_moment_with_a_jump_is_named_as_the_cause():
    def fit(moment):
        return cj.sel(lambda p, row: moment(row["y"] - p["m"]), FRAME, given=[], start={"m": 0.0})

    with pytest.raises(cj.CensjaxError, match=r"a comparison .* not be smooth"):
        fit(lambda r: (r > 0) - 0.5)
    with pytest.raises(cj.CensjaxError, match="smooth"):
        fit(lambda r: r * (jnp.abs(r) < 1.5))


def test_a_function_that_is_not_smooth_is_named_as_the_cause():
    def fit(loss):
        return cj.likelihood(lambda p, row: -loss(row["y"] - p["m"]), FRAME, start={"m": 0.0})

    with pytest.raises(cj.ConvergenceError, match=r"takes abs\(\) .* not be smooth"):
        fit(jnp.abs)
    with pytest.raises(cj.OptionError, match="not smooth near the estimates"):
        fit(lambda r: jnp.minimum(r**2, 2))
    huber = fit(lambda r: jnp.where(jnp.abs(r) < 1, r**2 / 2, jnp.abs(r) - 0.5))
    assert np.clip(FRAME["y"] - huber.params["m"], -1, 1).mean() == pytest.approx(0, abs=1e-8)


def test_a_forked_process_is_refused_before_it_can_hang(monkeypatch):
    fit = cj.likelihood(lambda p, row: -((row["y"] - p["m"]) ** 2), FRAME, start={"m": 0.0})
    monkeypatch.setattr("os.getpid", lambda: -1)
    for work in (lambda: cj.mle("y ~ cens(k, lower=0)", FRAME), lambda: fit.conf_int(method="lr"), fit.bootstrap):
        with pytest.raises(cj.OptionError, match="forked"):
            work()


def test_a_change_in_anything_that_a_function_reads_is_noticed():
    settings, module, number = {"table": [np.zeros(200)]}, types.ModuleType("settings"), 1.0
    module.level = 0.0

    def function(x):
        return jnp.exp(x) + jax.vmap(from_a_global)(x) + settings["table"][0][3] + module.level + number

    def after(change):
        before = surroundings(function)
        change()
        return unchanged(before, surroundings(function))

    def assign():
        nonlocal number
        number = 2.0

    assert after(lambda: None)
    for change in (
        assign,
        lambda: LEVELS.fill(7),
        lambda: settings["table"][0].fill(1),
        lambda: setattr(module, "level", 1),
    ):
        assert not after(change)

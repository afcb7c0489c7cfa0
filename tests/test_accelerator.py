"""The code paths for a GPU, run on the CPU."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator import accelerator_paths, returned_bytes
from refit_samples import study

import censjax as cj
from censjax.estimators.moments import curves, resident
from censjax.runtime.reduction import _joins

CALLS = {
    "free": lambda frame: cj.mle("y ~ cens(x, lower=0) + w0", frame, cluster="psu"),
    "efficient": lambda frame: cj.sel("gappy ~ w0 + [x ~ z]", frame),
}


@pytest.fixture(autouse=True)
def small_subsample(monkeypatch):
    for module in (curves, resident):
        monkeypatch.setattr(module, "SEARCH_ROWS", 1000)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the bytes are counted through __buffer__")
@pytest.mark.parametrize("name", CALLS)
def test_the_bytes_that_return_do_not_grow_with_the_rows(name):
    returned = {}
    for rows in (4000, 16_000):
        frame = study(rows)
        expected = CALLS[name](frame)
        with accelerator_paths(), returned_bytes() as sizes:
            summary = str((fit := CALLS[name](frame)).summary())
        assert summary == str(expected.summary()) and name in (
            getattr(fit, "dist", None),
            getattr(fit, "moments", None),
        )
        returned[rows] = sum(sizes)
    # Further curves may be chosen. One more column of the rows would add 96,000 bytes, however many there were before.
    assert 0 < returned[16_000] < returned[4000] + 60_000
    again = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(again.influence(), expected.influence(), atol=1e-9)


def test_columns_may_be_jax_arrays():
    frame = study()
    with jax.enable_x64(True):
        columns = {name: jnp.asarray(frame[name].to_numpy()) for name in ("y", "x", "w0", "psu", "gappy", "z")}
    for call in CALLS.values():
        np.testing.assert_array_equal(call(columns).params, call(frame).params)


def test_padding_stays_under_a_tenth():
    with accelerator_paths():
        for blocks in (*range(25, 600), 25_001):
            assert blocks <= np.prod(_joins(blocks, 1)) < 1.1 * (blocks - 1)

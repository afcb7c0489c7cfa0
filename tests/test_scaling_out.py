"""Streams, several devices, several hosts and the code paths of a GPU give the results of one process."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from accelerator import accelerator_paths
from host_job import censored_fit, joint_fit, numbers, sample_mean_runs, sel_fit, survey_frame
from samples import censored_arrays, censored_frame

import censjax as cj
from censjax import core

HERE = Path(__file__).parent
# A network of their own, with nothing but loopback, keeps these libraries from looking up any other address.
ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-c"]
LOOPBACK_UP = (
    "import fcntl, socket, struct; socket.sethostname('localhost'); "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"
)


def in_own_network(script):
    """Run shell commands, in which $P is Python, and return the JSON lines that they print."""
    environment = os.environ | {"P": sys.executable, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}

    def run(commands):
        command = [*ISOLATED, f'"$P" -c "{LOOPBACK_UP}" && {{ {commands}; }}']
        return subprocess.run(command, env=environment, cwd=HERE, capture_output=True, text=True, timeout=400)

    if sys.platform != "linux" or run("true").returncode:
        pytest.skip("needs Linux network namespaces")
    done = run(script)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert lines, done.stderr
    return lines


@pytest.fixture(scope="module")
def whole():
    return censored_fit(survey_frame())


def test_a_stream_matches_the_frame(whole, tmp_path):
    for name, part in survey_frame().groupby("stratum"):
        part.to_parquet(tmp_path / f"{name}.parquet", row_group_size=500)
    streamed = censored_fit(cj.stream(tmp_path, part_rows=1000))
    np.testing.assert_allclose(numbers(streamed), numbers(whole), rtol=1e-9)
    assert streamed.summary() == whole.summary()
    assert pickle.loads(pickle.dumps(streamed)).lr_test("x = 1").pvalue == pytest.approx(whole.lr_test("x = 1").pvalue)
    np.testing.assert_allclose(streamed.predict(survey_frame()), whole.predict(), rtol=1e-8)
    for needs_rows in (streamed.predict, streamed.influence, streamed.bootstrap):
        with pytest.raises(cj.OptionError, match="streamed"):
            needs_rows()
    for right in ("cens(x, lower=0) + center(w0)", "cens(x, lower=0) + I(w0 - w0.mean())", "cens(x, upper=x.median())"):
        with pytest.raises(cj.FormulaError, match="learns from the whole column"):
            cj.mle(f"y ~ {right}", cj.stream(tmp_path))
    survey_frame().assign(w0=lambda f: f["w0"].mask(f.index < 9, 999)).to_parquet(coded := tmp_path / "coded")
    assert "w0 is 999" in censored_fit(cj.stream(coded), dist="normal", missing_codes={"truth": [9]}).notes[0]
    with pytest.raises(cj.DataError, match="Only mle"):
        cj.sel("y ~ w0", cj.stream(tmp_path))


def test_two_hosts_with_two_devices_each_match_one_process(whole, tmp_path):
    job, held = 'timeout 300 "$P" host_job.py 127.0.0.1:47001', shlex.quote(str(tmp_path / "first"))
    # One host's output waits in a file, so that the two lines cannot run together.
    hosts = in_own_network(f"{job} 0 > {held} & {job} 1; wait; cat {held}")
    assert len(hosts) == 2 and hosts[0] == hosts[1]
    np.testing.assert_allclose(hosts[0]["mle"], numbers(whole), rtol=1e-9)
    np.testing.assert_allclose([hosts[0]["joint"], hosts[0]["local"]], [numbers(joint_fit(survey_frame()))] * 2, 1e-7)
    np.testing.assert_allclose(hosts[0]["sel"], numbers(sel_fit()), rtol=1e-9)
    assert hosts[0]["runs"] == sample_mean_runs() and "On host 1: The weights 'wt' are negative" in hosts[0]["error"]


def test_a_dask_cluster_that_loses_a_worker_matches_a_serial_run():
    (found,) = in_own_network('timeout 300 "$P" dask_job.py')
    assert found["killed"] == 1 and found["cluster"] == found["serial"]


def test_the_paths_for_an_accelerator_match_the_cpus():
    def fits():
        return [
            *numbers(cj.mle("y ~ cens(x, lower=0) + w0 + w1", censored_frame(lower=0), dist="normal")),
            *numbers(sel_fit()),
        ]

    expected = fits()
    with accelerator_paths():
        np.testing.assert_allclose(fits(), expected, rtol=1e-7)


def test_the_programs_lower_for_cuda():
    def both(y, x, side, W, key):
        design = cj.design("missing_continuous", 100)
        return core.fit_censored(y, x, side, W, mixed=True).cov, design.estimators["FS"](design(key)).sets.pieces

    with jax.enable_x64(True):
        arguments = *censored_arrays(censored_frame(100, lower=0), 0), jax.random.key(0)
        exported = jax.export.export(jax.jit(both), platforms=["cuda"])(*arguments)
    assert exported.platforms == ("cuda",) and "lapack" not in exported.mlir_module()

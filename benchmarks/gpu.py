"""Times the default calls and three large jobs on the default device and on the CPU, and checks that they agree.

A large job's floor is the least time that the device's measured memory bandwidth and float64 arithmetic allow.
"""

import argparse
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import mle_speed
import numpy as np
import pandas as pd
import sel_exact
from refit_speed import DEFAULTS, simulate
from timing import best_time, machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from accelerator import accelerator_paths, returned_bytes


def limits(size: int) -> tuple[float, float]:
    """The default device's bytes and floating-point operations a second."""
    with jax.enable_x64(True):
        vector, matrix = jnp.ones(8 * size**2), jnp.ones((size, size))
        copy, _ = best_time(lambda: (vector + 1).block_until_ready())
        product, _ = best_time(lambda: (matrix @ matrix).block_until_ready())
    return 2 * vector.nbytes / copy, 2 * size**3 / product


def jobs(small: bool) -> dict[str, tuple[Callable[[], object], float, float]]:
    """Each job, with the bytes that it must read and the operations that it must do."""
    rows, points, reps = (50_000, 2000, 32) if small else (100_000_000, 200_000, 10_000)
    censored, linear = mle_speed.simulate(rows, 9), sel_exact.simulate(points)
    sizes = (500,) if small else (500, 2000, 8000)

    def slides() -> object:
        return [cj.replicate("missing_discrete", n, reps, progress=False)["mad"] for n in sizes]

    # Four passes read 15 columns, and spend about 2,000 operations a row on derivatives and products.
    # SEL makes about 12 passes over its pairs, at 20 operations each. A replication of the slides takes
    # about 200 such passes over its rows.
    pairs = 2 * sel_exact.BANDWIDTH * points**2
    return {
        f"Mixed MLE, {rows:,} rows": (lambda: mle_speed.with_censjax(censored), 4 * 120 * rows, 4 * 2000 * rows),
        f"Exact SEL, {points:,} rows": (lambda: sel_exact.fit(linear).params, 12 * 40 * points, 12 * 20 * pairs),
        f"The slides, {reps:,} replications": (slides, 24 * reps * sum(sizes), 200 * 20 * reps * sum(sizes)),
    }


def default_calls(rows: int, fits: int) -> None:
    """Each from a frame to a summary, and then as a function of columns that are on the device already."""
    frame = pd.DataFrame(simulate(rows))
    for name, call in list(DEFAULTS.items())[:fits]:
        (whole, resident, estimates), cpu = _timed(call, frame), jax.devices("cpu")[0]
        with jax.default_device(cpu):
            cpu_whole, cpu_resident, expected = _timed(call, frame)
        np.testing.assert_allclose(estimates, expected, rtol=1e-4, atol=1e-6)
        print(
            f"{name}, {rows:,} rows: {whole:.2f} s to a summary, CPU {cpu_whole:.2f} s ({cpu_whole / whole:.1f}x); "
            f"{resident:.3f} s on resident columns, CPU {cpu_resident:.3f} s ({cpu_resident / resident:.1f}x)",
            flush=True,
        )


def _timed(call: Callable[[pd.DataFrame], cj.Result], frame: pd.DataFrame) -> tuple[float, float, np.ndarray]:
    whole, (fit, _) = best_time(lambda: ((fit := call(frame)), fit.summary()), 1)
    with jax.enable_x64(True):
        columns = jax.device_put((refit := fit.as_function()).columns())
    return whole, best_time(lambda: refit(columns), 1)[0], fit.params.to_numpy()


def host_shares(rows: int, fits: int) -> None:
    """With the paths for a GPU run on this CPU: what comes back, and the processor time outside compiled programs."""
    frame = pd.DataFrame(simulate(rows))
    for name, call in list(DEFAULTS.items())[:fits]:
        # A module that is first imported by a fit must be there before its paths can be changed.
        call(frame[:2000]).summary()
        with accelerator_paths():
            with returned_bytes() as sizes:
                call(frame).summary()
            marks = [_clocks()]
            fit = call(frame)
            marks.append(_clocks())
            fit.summary()
            marks.append(_clocks())
        spans = [np.subtract(mark, marks[0]) for mark in marks[1:]]
        to_fit, to_summary = (f"{host:.2f} of {total:.2f} s ({host / total:.0%})" for host, total in spans)
        print(f"{name}: {sum(sizes) / 1e6:.2f} MB back; outside, {to_fit} to a fit and {to_summary} to a summary")


def _clocks() -> tuple[float, float]:
    """The processor time of Python's threads, and of all. XLA runs its programs in threads of its own."""
    threads = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.ident)
    return sum(map(time.clock_gettime, threads)), time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that a CPU finishes in a few minutes")
    parser.add_argument("--rows", type=int, help="for the default calls")
    parser.add_argument("--fits", type=int, default=len(DEFAULTS), help="time only the first so many default calls")
    parser.add_argument("--host-share", action="store_true", help="measure what a GPU would leave to the host")
    options = parser.parse_args()
    if options.host_share:
        host_shares(options.rows or 1_000_000, options.fits)
        return
    bandwidth, arithmetic = limits(1024 if options.small else 8192)
    print(f"{machine()}: {bandwidth / 1e9:,.0f} GB/s, {arithmetic / 1e9:,.0f} GFLOP/s")
    if jax.default_backend() == "cpu":
        print("No accelerator was found, so both columns are the CPU.")
    default_calls(options.rows or (50_000 if options.small else 10_000_000), options.fits)
    for name, (job, read, operations) in jobs(options.small).items():
        seconds, result = best_time(job, 1)
        with jax.default_device(jax.devices("cpu")[0]):
            cpu_seconds, expected = best_time(job, 1)
        np.testing.assert_allclose(np.asarray(result), np.asarray(expected), rtol=1e-6)
        floor = max(read / bandwidth, operations / arithmetic)
        print(
            f"{name}: {seconds:.2f} s, CPU {cpu_seconds:.2f} s ({cpu_seconds / seconds:.1f}x), "
            f"{seconds / floor:.0f} times the floor; results agree"
        )


if __name__ == "__main__":
    main()

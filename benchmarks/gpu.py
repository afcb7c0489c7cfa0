"""Times three large jobs on the default device and on the CPU, checks that they agree, and estimates their floors.

A floor is the least time that the device's measured memory bandwidth and float64 arithmetic allow.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mle_speed
import numpy as np
import sel_exact
from timing import best_time, machine

import censjax as cj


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that a CPU finishes in a minute")
    small = parser.parse_args().small
    bandwidth, arithmetic = limits(1024 if small else 8192)
    print(f"{machine()}: {bandwidth / 1e9:,.0f} GB/s, {arithmetic / 1e9:,.0f} GFLOP/s")
    if jax.default_backend() == "cpu":
        print("No accelerator was found, so both columns are the CPU.")
    for name, (job, read, operations) in jobs(small).items():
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

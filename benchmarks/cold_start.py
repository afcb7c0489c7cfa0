"""Times the first normal mixed fit in a new process, and the next with a few more rows, beside plain JAX."""

import statistics
import sys
import time

from mle_speed import simulate, with_censjax, with_plain_jax
from timing import in_new_process, machine

import censjax as cj

ROWS, CONTROLS, PROCESSES = 5000, 9, 5


def main() -> None:
    if len(sys.argv) > 1:
        # Both sides are timed from the call, with their imports done.
        fit = {"censjax": cj.mle and with_censjax, "plain": with_plain_jax}[sys.argv[1]]
        for frame in (simulate(ROWS, CONTROLS), simulate(ROWS + 37, CONTROLS, seed=1)):
            began = time.perf_counter()
            fit(frame)
            print(time.perf_counter() - began)
        return

    runs = [[in_new_process(__file__, side).split() for side in ("censjax", "plain")] for _ in range(PROCESSES)]
    first, second, plain = (statistics.median(float(run[i][j]) for run in runs) for i, j in ((0, 0), (0, 1), (1, 0)))
    print(f"{ROWS:,} rows, {CONTROLS} controls, median of {PROCESSES} processes. {machine()}")
    print(f"plain JAX, first fit  {plain:6.3f} s")
    print(f"censjax, first fit    {first:6.3f} s  {first / plain:.2f} of that")
    print(f"censjax, next fit     {second:6.3f} s  {second / plain:.3f} of that")


if __name__ == "__main__":
    main()

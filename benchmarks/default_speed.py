"""Times the default `mle` beside PyFixest's least squares with robust errors, on the same frame."""

from timeit import timeit

import numpy as np
import pyfixest
from mle_speed import simulate
from timing import machine

import censjax as cj

REPEATS = 5


def beside_pyfixest(rows: int, controls: int) -> str:
    frame = simulate(rows, controls, independent=False)
    terms = " + ".join(frame.columns[2:])
    works = (
        lambda: pyfixest.feols(f"y ~ x + {terms}", frame, vcov="hetero").se(),
        lambda: cj.mle(f"y ~ cens(x, lower=0) + {terms}", frame).bse,
        lambda: cj.mle(f"y ~ cens(x, lower=0) + {terms}", frame).summary(),
    )
    peer, fit, summary = np.min([[timeit(work, number=1) for work in works] for _ in range(REPEATS)], axis=0)
    return f"PyFixest {peer:.3f} s, mle {fit:.3f} s ({fit / peer:.2f}x), with its summary {summary:.3f} s"


if __name__ == "__main__":
    print(machine())
    for rows, controls in ((5000, 8), (100_000, 8), (1_000_000, 8), (1_000_000, 50)):
        print(f"{rows:,} rows, {controls} controls: {beside_pyfixest(rows, controls)}", flush=True)

"""Times twelve ordinary models with their summaries in a new process, with and without compiled programs on disk."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import best_time, in_new_process, in_r, machine

PROCESSES = 3
EXPOSURE, SECOND, OUTCOME = "log(cens(a, lower=0.5))", "log(cens(b, lower=0.4))", "cens(top, upper=2)"


def survey(rows: int, seed: int) -> pd.DataFrame:
    """Two exposures below detection limits, with ten controls and a region."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 10)), columns=[f"w{i}" for i in range(10)])
    (u, v, e, z), shared = rng.normal(size=(4, rows)), frame.iloc[:, :4].sum(axis=1) / 4
    a, b = shared + u, shared + 0.4 * u + v
    y = 1 + 0.5 * a + 0.2 * b + shared + e
    frame = frame.assign(
        a=np.exp(a).clip(lower=0.5), b=np.exp(b).clip(lower=0.4), y=y, top=y.clip(upper=2), z=z, x=z + e + v
    )
    return frame.assign(ill=1.0 * (y > 1.5), gappy=y.where(rng.random(rows) < 0.7), region=rng.integers(6, size=rows))


def twelve_models(frame: pd.DataFrame, first: int) -> None:
    """`first` says which controls the formulas begin with, and so how wide they are."""
    import censjax as cj

    def controls(count: int) -> str:
        return " + ".join(f"w{i}" for i in range(first + count))

    for count in (1, 2, 4):
        cj.mle(f"y ~ {EXPOSURE} + {controls(count)}", frame).summary()
    cj.mle(f"y ~ {EXPOSURE} + {controls(5)} + C(region)", frame).summary()
    cj.mle(f"y ~ {EXPOSURE} * w0 + {controls(3)}", frame).summary()
    cj.mle(f"y ~ {EXPOSURE} + {SECOND} + {controls(3)}", frame).summary()
    for count in (2, 5):
        cj.mle(f"ill ~ {EXPOSURE} + {controls(count)}", frame, family="logit").summary()
        cj.mle(f"{OUTCOME} ~ {controls(count)}", frame).summary()
        cj.sel(f"gappy ~ {controls(count)} + [x ~ z]", frame).summary()


def timed_models(task: str) -> float:
    import censjax as cj

    # The clock starts at the first call, as it does for plain JAX.
    frame, _ = survey(*((3000, 1) if task == "others" else (8000, 2))), (cj.mle, cj.sel)
    began = time.perf_counter()
    twelve_models(frame, 0 if task == "others" else 3)
    return time.perf_counter() - began


def import_time(code: str) -> float:
    return median_time("-c", f"import time; began = time.perf_counter(); {code}; print(time.perf_counter() - began)")


def median_time(script: str, *arguments: str) -> float:
    return statistics.median(float(in_new_process(script, *arguments).split()[0]) for _ in range(PROCESSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("task", nargs="?", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        print(timed_models(options.task))
        return
    import censjax as cj

    os.environ["CENSJAX_CACHE"] = "off"
    plain = median_time(str(Path(__file__).with_name("cold_start.py")), "plain")
    print(f"Medians of {PROCESSES} processes. {machine()}\nPlain JAX's first fit of one model: {plain:.2f} s")
    uncached = median_time(__file__, "timed")
    print(f"Twelve models, no cache: {uncached:.2f} s, {uncached / plain:.1f}x")
    with tempfile.TemporaryDirectory() as os.environ["CENSJAX_CACHE"]:
        in_new_process(__file__, "others")
        cached = median_time(__file__, "timed")
        print(f"Twelve models, cache filled by other formulas: {cached:.2f} s, {cached / plain:.1f}x")
        frame, formula = survey(5000, 3), f"y ~ {EXPOSURE} + w0 + w1 + w2 + w3"
        warm, _ = best_time(lambda: cj.mle(formula, frame).summary(), 9)
        print(f"A warm fit of 5,000 rows with its summary: {warm:.3f} s")
    if theirs := in_r(options.rscript, "first_answer.R", survey(8000, 2)):
        print(f"R: the twelve nearest calls {theirs[0]:.2f} s, and a warm survreg with its summary {theirs[1]:.3f} s")
    own, peers = import_time("import censjax; censjax.mle"), import_time("import jax, pandas")
    print(f"Importing: {own:.2f} s, {own / peers:.2f}x JAX and pandas")


if __name__ == "__main__":
    main()

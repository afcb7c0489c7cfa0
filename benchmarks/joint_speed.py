"""Times each joint model against the one-regressor fit, from a DataFrame to standard errors, after compilation."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from joint_samples import CASES, A, Case, population


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--controls", type=int, default=5)
    parser.add_argument("--dist", default="normal")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    noise = np.random.default_rng(1).normal(size=(options.controls - 1, options.rows))
    extra = {f"w{i}": column for i, column in enumerate(noise)}
    frame = population(options.rows).assign(**extra)

    def seconds(case: Case) -> np.ndarray:
        began = np.array([time.perf_counter(), time.process_time()])
        cj.mle(" + ".join([case.formula, *extra]), frame, dist=options.dist, **case.options)
        return np.array([time.perf_counter(), time.process_time()]) - began

    print(f"{options.rows:,} rows, {options.controls} controls, dist={options.dist}. {machine()}")
    print(f"{'model':20} {'wall s':>7} {'CPU s':>7} {'wall ratio':>10} {'CPU ratio':>10} {'first fit, CPU s':>17}")
    plain = Case(f"y ~ {A} + w", {}, {})
    for name, case in {"one regressor": plain, **{name: CASES[name] for name in options.only}}.items():
        first = seconds(case)[1]
        # Taking turns exposes both fits to the same load on the machine.
        own, base = np.min(
            [[seconds(case), seconds(plain)] for _ in range(1 if name.startswith("three") else 3)], axis=0
        )
        wall, cpu = own / base
        print(f"{name:20} {own[0]:7.3f} {own[1]:7.3f} {wall:10.1f} {cpu:10.1f} {first:17.1f}", flush=True)


if __name__ == "__main__":
    main()

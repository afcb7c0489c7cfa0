"""Measures the coverage of Weibull and Cox fits with one exposure, 40% of which is below its limit."""

import argparse
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from mle_coverage import covered, line
from studies import measured
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exposure_samples import SLOPE, TIME, cohort, right_side

TRUTH = {"log(x0)": SLOPE, "w": SLOPE}


def cell(family: str, late: bool, dist: str, rows: int, reps: int) -> str:
    """The default assumes no law, so it gets a skewed exposure."""
    draw = partial(cohort, rows, law="skewed" if dist == "auto" else "normal", late=late)

    def measure(frame: pd.DataFrame) -> list[float]:
        fit = cj.mle(f"{TIME} ~ {right_side()}", frame, family=family, dist=dist, entry="start" if late else None)
        return [fit.params["log(x0)"] - SLOPE, fit.bse["log(x0)"], *covered(fit, TRUTH)]

    gap, *means = measured(draw, measure, ["gap", "error", *TRUTH], reps).to_numpy().T
    return line([family, "delayed" if late else "at 0", dist], [gap.mean(), gap.std(), *np.mean(means, axis=1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=400)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--dists", nargs="+", default=["auto", "normal"])
    options = parser.parse_args()
    print(f"{options.reps} replications of {options.rows:,} rows. {machine()}")
    print("| Family | Entry | `dist` | Bias | Sd | Mean error | Covers β | Covers γ |\n" + "|---" * 8 + "|")
    for dist, family, late in product(options.dists, ("weibull", "cox"), (False, True)):
        print(cell(family, late, dist, options.rows, options.reps), flush=True)


if __name__ == "__main__":
    main()

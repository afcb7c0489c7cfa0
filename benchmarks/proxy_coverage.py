"""Measures the proxy estimator's coverage with a third of the rows below the limit, and more hidden at random."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from mle_coverage import line, simulate
from scipy import special
from studies import figures, run
from timing import machine

import censjax as cj

LIMIT = np.sqrt(1.25) * special.ndtri(1 / 3)
FORMULA = f"y ~ cens(x, lower={LIMIT}, mixed=True) + w"
ESTIMATORS = {method: partial(cj.ols, FORMULA, method=method) for method in ("proxy", "complete_case")}


def draw(rows: int, chance: float, replication: int) -> pd.DataFrame:
    frame, lost = (
        simulate("normal", rows, [4, replication]),
        np.random.default_rng([5, replication]).random(rows) < chance,
    )
    return frame.assign(x=frame["x"].mask(lost, LIMIT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=1_000)
    parser.add_argument("--rows", type=int, default=1_500)
    parser.add_argument("--hidden", type=float, nargs="+", default=[1 / 6], help="the chance of being lost")
    options = parser.parse_args()
    print(f"{options.reps} replications of {options.rows:,} rows. {machine()}")
    print(
        "| Hidden at random | Bias | Sd | Mean error | Covers β | Covers γ | Sd of complete cases |\n"
        + "|---" * 7
        + "|"
    )
    for chance in options.hidden:
        runs = run(partial(draw, options.rows, chance), ESTIMATORS, {"x": 1, "w": 0.5}, options.reps)
        slope, control = figures(runs, "x"), figures(runs, "w").loc["proxy", "coverage"]
        own = slope.loc["proxy", ["mean_bias", "sd", "mean_error", "coverage"]]
        print(line([f"{chance:.0%}"], [*own, control, slope.loc["complete_case", "sd"]]), flush=True)


if __name__ == "__main__":
    main()

"""Measures the proxy estimator's coverage with a third of the rows below the limit, and more hidden at random."""

import argparse

import numpy as np
from mle_coverage import covered, line, simulate
from scipy import special
from timing import machine

import censjax as cj

LIMIT = np.sqrt(1.25) * special.ndtri(1 / 3)
FORMULA = f"y ~ cens(x, lower={LIMIT}, mixed=True) + w"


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
        records = []
        for replication in range(options.reps):
            frame = simulate("normal", options.rows, [4, replication])
            lost = np.random.default_rng([5, replication]).random(options.rows) < chance
            frame["x"] = frame["x"].mask(lost, LIMIT)
            fit, complete = (cj.ols(FORMULA, frame, method=method) for method in ("proxy", "complete_case"))
            records.append((fit.params["x"] - 1, fit.bse["x"], *covered(fit, {"x": 1, "w": 0.5}), complete.params["x"]))
        gap, *means, plain = np.array(records).T
        print(line([f"{chance:.0%}"], [gap.mean(), gap.std(), *np.mean(means, axis=1), plain.std()]), flush=True)


if __name__ == "__main__":
    main()

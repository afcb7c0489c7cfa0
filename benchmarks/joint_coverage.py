"""Measures the bias and the coverage of 95% intervals for each joint model."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from joint_samples import CASES, Case, population

SKEWED = ("two regressors", "brackets", "endogenous", "logit")


def study(case: Case, draw: Callable[[int], pd.DataFrame], reps: int, dist: str) -> dict[str, object]:
    fits = []
    for seed in range(reps):
        try:
            fit = cj.mle(case.formula, draw(seed), dist=dist, **case.options)
        except cj.ConvergenceError:
            continue
        names = list(case.truth)
        fits.append((fit.params[names] - pd.Series(case.truth), fit.bse[names], fit.dist))
    gaps, errors, laws = (np.array(part) for part in zip(*fits, strict=True))
    # A fit that fails counts as a miss.
    coverage = (np.abs(gaps) < 1.96 * errors).sum(axis=0) / reps
    return {
        "bias": f"{gaps[:, 0].mean():.4f}",
        "sd": f"{gaps[:, 0].std():.4f}",
        "mean error": f"{errors[:, 0].mean():.4f}",
        "coverage": " ".join(f"{share:.3f}" for share in coverage),
        "failed": reps - len(fits),
        "laws": " ".join(f"{law} {np.mean(laws == law):.2f}" for law in np.unique(laws)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--reps", type=int, default=1000)
    parser.add_argument("--dist", default="normal")
    parser.add_argument("--skewed", action="store_true", help="give the first regressor a chi-squared(6) error")
    parser.add_argument("--only", nargs="+", choices=list(CASES))
    options = parser.parse_args()
    print(f"{options.rows:,} rows, {options.reps} replications, dist={options.dist}. {machine()}")
    print("Bias, sd and mean error are of the first coefficient. Coverage is of each slope, with that of w last.")
    for name in options.only or (SKEWED if options.skewed else CASES):
        found = study(
            CASES[name], lambda seed: population(options.rows, seed, options.skewed), options.reps, options.dist
        )
        print(f"{name:20}", "  ".join(f"{label} {value}" for label, value in found.items()), flush=True)


if __name__ == "__main__":
    main()

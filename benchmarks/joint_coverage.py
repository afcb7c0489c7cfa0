"""Measures the bias and the coverage of 95% intervals for each joint model."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from studies import measured
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from joint_samples import CASES, Case, population

LAWS = ("flexible", "free", "mixture", "none", "normal", "quantile")
SKEWED = ("two regressors", "brackets", "endogenous", "logit")


def study(case: Case, draw: Callable[[int], pd.DataFrame], reps: int, dist: str) -> dict[str, object]:
    terms = list(case.truth)

    def measure(frame: pd.DataFrame) -> list[float]:
        fit = cj.mle(case.formula, frame, dist=dist, **case.options)
        gaps, errors = fit.params[terms] - pd.Series(case.truth), fit.bse[terms]
        return [gaps.iloc[0], errors.iloc[0], *(gaps.abs() < 1.96 * errors), *(fit.dist == law for law in LAWS)]

    found = measured(draw, measure, ["gap", "error", *terms, *LAWS], reps)
    return {
        "bias": f"{found['gap'].mean():.4f}",
        "sd": f"{found['gap'].std():.4f}",
        "mean error": f"{found['error'].mean():.4f}",
        # A fit that fails counts as a miss.
        "coverage": " ".join(f"{found[term].sum() / reps:.3f}" for term in terms),
        "failed": found["gap"].isna().sum(),
        "laws": " ".join(f"{law} {found[law].mean():.2f}" for law in LAWS if found[law].any()),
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

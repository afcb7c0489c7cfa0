"""Measures the bias, spread and coverage of `dist="flexible"`, beside the normal law."""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from flexible_samples import DEPARTURES, FORMULAS, draw


def study(model: str, departure: str, rows: int, share: float, reps: int) -> str:
    """A fit that fails counts as a miss. Under normality the spread is set against the normal law's."""
    found = np.full((reps, 5), np.nan)
    for seed, line in enumerate(found):
        data = draw(model, departure, rows, share, seed)
        try:
            slope = cj.mle(FORMULAS[model], data, dist="flexible").tidy().drop(["Intercept", "w"]).iloc[0]
        except cj.ConvergenceError:
            continue
        line[:4] = slope[["estimate", "std_error", "conf_low", "conf_high"]]
        if departure == "normal":
            line[4] = cj.mle(FORMULAS[model], data, dist="normal").params[slope.name]
    estimate, error, low, high, normal = found.T
    ratio = f"  sd ratio {np.nanstd(estimate) / np.nanstd(normal):.2f}" if departure == "normal" else ""
    return (
        f"bias {np.nanmean(estimate) - 1:6.3f}  sd {np.nanstd(estimate):.3f}  mean error {np.nanmean(error):.3f}  "
        f"coverage {np.mean((low < 1) & (high > 1)):.3f}  failed {np.isnan(estimate).sum()}{ratio}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.3, 0.5])
    parser.add_argument("--reps", type=int, default=200)
    parser.add_argument("--models", nargs="+", choices=list(FORMULAS), default=list(FORMULAS))
    parser.add_argument("--departures", nargs="+", choices=list(DEPARTURES), default=list(DEPARTURES))
    options = parser.parse_args()
    print(f"{options.reps} replications. {machine()}")
    for rows, model, share, departure in product(options.rows, options.models, options.shares, options.departures):
        line = study(model, departure, rows, share, options.reps)
        print(f"{rows:6} {model:10} {share:.0%} {departure:17} {line}", flush=True)


if __name__ == "__main__":
    main()

"""Measures the bias, spread and coverage of `dist="flexible"`, beside the normal law."""

import argparse
import sys
from functools import partial
from itertools import product
from pathlib import Path

from studies import figures, run
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from flexible_samples import DEPARTURES, FORMULAS, draw


def study(model: str, departure: str, rows: int, share: float, reps: int) -> str:
    """A fit that fails counts as a miss. Under normality the spread is set against the normal law's."""
    formula, sample = FORMULAS[model], partial(draw, model, departure, rows, share)
    laws = ["flexible", *["normal"] * (departure == "normal")]
    (slope,) = cj.mle(formula, sample(0), dist="normal").params.index.drop(["Intercept", "w"])
    table = figures(run(sample, {law: partial(cj.mle, formula, dist=law) for law in laws}, {slope: 1}, reps), slope)
    found = table.loc["flexible"]
    ratio = f"  sd ratio {found['sd'] / table.loc['normal', 'sd']:.2f}" if departure == "normal" else ""
    return (
        f"bias {found['mean_bias']:6.3f}  sd {found['sd']:.3f}  mean error {found['mean_error']:.3f}  "
        f"coverage {found['coverage']:.3f}  failed {found['failed']:.0f}{ratio}"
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

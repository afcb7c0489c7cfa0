"""Measures the coverage of fits that are pooled over imputed copies, with exposures that are each 40% censored."""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
from mle_coverage import line
from studies import measured
from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exposure_samples import LAWS, OTHERS, SLOPE, TIME, cohort, right_side

OUTCOMES = {"gaussian": "y", "logit": "ill", "cox": TIME}


def cell(law: str, family: str, options: argparse.Namespace) -> str:
    count = options.exposures
    marked, plain = (f"{OUTCOMES[family]} ~ {right_side(law, count, own)}" for own in (True, False))
    truth = [SLOPE, *[OTHERS] * (count - 1), SLOPE]

    def measure(seed: int) -> list[float]:
        frame = cohort(options.rows, seed, law, count)
        copies = cj.impute(marked, frame, family=family, copies=options.copies, seed=seed)
        table = cj.pool(cj.mle(plain, copy, family=family) for copy in copies).tidy().tail(len(truth))
        covers = ((table["conf_low"] <= truth) & (truth <= table["conf_high"])).to_numpy()
        first = table.iloc[0]
        return [first["estimate"] - SLOPE, first["std_error"], covers[0], covers.mean(), copies.sweeps]

    found = measured(int, measure, ["gap", "error", "first", "all", "sweeps"], options.reps)
    gap, *means, sweeps = found.to_numpy().T
    labels = [str(count), law, family, f"{sweeps.mean():.0f}"]
    return line(labels, [gap.mean(), gap.std(), *np.mean(means, axis=1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--exposures", type=int, default=1)
    parser.add_argument("--laws", nargs="+", choices=list(LAWS), default=["skewed"])
    parser.add_argument("--families", nargs="+", choices=list(OUTCOMES), default=list(OUTCOMES))
    options = parser.parse_args()
    print(f"{options.reps} replications of {options.rows:,} rows, in {options.copies} copies. {machine()}")
    print("| Exposures | Law | Family | Sweeps | Bias | Sd | Mean error | Covers β | All slopes |\n" + "|---" * 9 + "|")
    for law, family in product(options.laws, options.families):
        print(cell(law, family, options), flush=True)


if __name__ == "__main__":
    main()

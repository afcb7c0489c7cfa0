"""Measures the bias and coverage of fits with person and year effects. The true slope is 1."""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import special
from studies import figures, run
from timing import machine

import censjax as cj

EFFECTS = "| person + year"
FITS = {
    "regressor": lambda panel: cj.mle(f"y ~ cens(x, upper=0.6) + w {EFFECTS}", panel),
    "missing": lambda panel: cj.sel(f"gappy ~ w + [x ~ z] {EFFECTS}", panel),
    "dropped": lambda panel: cj.sel(f"gappy ~ w + [x ~ z] {EFFECTS}", panel, missing="drop"),
    "outcome": lambda panel: cj.mle(f"cens(skewed, upper=1) ~ x + w {EFFECTS}", panel),
    "logit": lambda panel: cj.mle(f"logit ~ x + w {EFFECTS}", panel, family="logit"),
    "probit": lambda panel: cj.mle(f"probit ~ x + w {EFFECTS}", panel, family="probit"),
}


def simulate(people: int, periods: int, seed: int) -> pd.DataFrame:
    """The regressor follows the effects. Response depends on them, and on the part of x that is endogenous."""
    rng, shape = np.random.default_rng([periods, seed]), (people, periods)
    own, trend = rng.normal(size=(people, 1)), np.sin(np.arange(periods))
    w, z, v, e = rng.normal(size=(4, *shape))
    x = 0.5 * own + 0.3 * trend + 0.8 * z + 0.6 * v
    index = x - 0.5 * w + own + 0.5 * trend
    lasting = (e + np.cumsum(rng.normal(size=shape), axis=1) / 3) * np.exp(0.3 * x)
    columns = {"x": x, "w": w, "z": z, "y": index + lasting}
    columns["gappy"] = np.where(rng.random(shape) < special.expit(1 - x + 0.8 * own), index + 0.8 * v + lasting, np.nan)
    columns["skewed"] = index + (rng.exponential(size=shape) - 1) * np.exp(0.3 * own)
    columns |= {"logit": 1.0 * (index + rng.logistic(size=shape) > 0), "probit": 1.0 * (index + e > 0)}
    columns["person"], columns["year"] = np.indices(shape)
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=1_000)
    parser.add_argument("--people", type=int, default=500)
    parser.add_argument("--periods", type=int, nargs="+", default=[2, 3, 10])
    parser.add_argument("--fits", nargs="+", choices=list(FITS), default=list(FITS)[:-1])
    options = parser.parse_args()
    print(f"{options.reps} replications of {options.people:,} people. {machine()}")
    print("| Fit | Periods | Bias | Sd | Mean error | Coverage | Failed |\n" + "|---" * 7 + "|")
    for name, periods in product(options.fits, options.periods):
        runs = run(partial(simulate, options.people, periods), {name: FITS[name]}, {"x": 1}, options.reps)
        found = figures(runs, "x").loc[name]
        cells = " | ".join(f"{found[column]:.3f}" for column in ("mean_bias", "sd", "mean_error", "coverage"))
        print(f"| {name} | {periods} | {cells} | {found['failed']:.0f} |", flush=True)


if __name__ == "__main__":
    main()

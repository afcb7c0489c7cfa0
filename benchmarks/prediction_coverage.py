"""How often the default fit's 95% interval covers the mean of a row that hides a value.

python benchmarks/prediction_coverage.py [replications [model ...]]
"""

import sys

import numpy as np
import pandas as pd
from scipy import special, stats
from studies import measured

import censjax as cj

ROWS, W, Z = 1000, 0.5, -0.5


def draw(rng: np.random.Generator) -> pd.DataFrame:
    w, z, v, e = rng.normal(size=(4, ROWS))
    x, endogenous = 0.5 * w + v, 0.5 * w + z + v
    columns = {"w": w, "z": z, "x": x, "lo": np.floor(x), "hi": np.floor(x) + 1, "endogenous": endogenous}
    columns |= {"y": x + w + e, "case": 1.0 * (x + w + rng.logistic(size=ROWS) > 0)}
    return pd.DataFrame(columns | {"confounded": endogenous + w + 0.5 * v + e})


def between(low: float, high: float, centre: float, function=lambda x: x) -> float:
    return stats.norm.expect(function, loc=centre, lb=low, ub=high, conditional=True)


ROW = {"w": [W], "z": [Z], "x": [0.0], "lo": [0.0], "hi": [1.0], "endogenous": [0.0]}
CENTRE = 0.5 * W
MODELS = {
    "regressor below a limit": ("y ~ cens(x, lower=0) + w", "gaussian", between(-np.inf, 0, CENTRE) + W),
    "the same, logit": (
        "case ~ cens(x, lower=0) + w",
        "logit",
        between(-np.inf, 0, CENTRE, lambda x: special.expit(x + W)),
    ),
    "censored outcome": ("cens(y, lower=-0.5) ~ x + w", "gaussian", W),
    "regressor in brackets": ("y ~ interval(lo, hi) + w", "gaussian", between(0, 1, CENTRE) + W),
    "endogenous, below a limit": (
        "confounded ~ w + [cens(endogenous, lower=0) ~ z]",
        "gaussian",
        between(-np.inf, 0, CENTRE + Z, lambda x: x + W + 0.5 * (x - CENTRE - Z)),
    ),
}


def study(formula: str, family: str, truth: float, reps: int) -> pd.DataFrame:
    def measure(frame: pd.DataFrame) -> list[float]:
        found = cj.mle(formula, frame, family=family).predict(ROW, interval=True).iloc[0]
        return [found["estimate"], found["std_error"], found["conf_low"] <= truth <= found["conf_high"]]

    return measured(lambda rep: draw(np.random.default_rng(rep)), measure, ["estimate", "error", "covered"], reps)


if __name__ == "__main__":
    reps = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for name in sys.argv[2:] or MODELS:
        found = study(*MODELS[name], reps)
        covered, ratio = found["covered"].sum() / reps, found["error"].mean() / found["estimate"].std()
        print(
            f"{name:28} coverage {covered:.1%}, mean error over the spread {ratio:.2f}, {reps} replications", flush=True
        )

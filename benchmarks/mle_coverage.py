"""Measures the default fit's coverage and variance when the normal law is right, wrong and nearly right."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from timing import machine

import censjax as cj

Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]
"""Draws a disturbance for each value of the control."""


def normal(rng: np.random.Generator, w: np.ndarray) -> np.ndarray:
    return rng.normal(size=len(w))


def skewed(rng: np.random.Generator, w: np.ndarray, df: int = 3) -> np.ndarray:
    return (rng.chisquare(df, len(w)) - df) / np.sqrt(2 * df)


def heteroskedastic(rng: np.random.Generator, w: np.ndarray) -> np.ndarray:
    return np.exp(0.4 * w - 0.16) * normal(rng, w)


# The disturbances of the regressor and of the outcome.
DESIGNS: dict[str, tuple[Draw, Draw]] = {
    "normal": (normal, normal),
    "skewed x": (skewed, normal),
    "heavy-tailed x": (lambda rng, w: rng.standard_t(4, len(w)) / np.sqrt(2), normal),
    "bimodal x": (lambda rng, w: 0.9 * rng.choice([-1, 1], len(w)) + 0.44 * normal(rng, w), normal),
    "heteroskedastic x": (heteroskedastic, normal),
    "nonlinear mean": (lambda rng, w: 0.3 * (w**2 - 1) + normal(rng, w), normal),
    "skewed error": (normal, skewed),
    "heteroskedastic error": (normal, heteroskedastic),
} | {f"chi2({df}) x": (partial(skewed, df=df), normal) for df in (15, 40, 150, 600)}


def simulate(design: str, rows: int, seed: list[int], survey: bool = False, mixed: bool = False) -> pd.DataFrame:
    """y = 1 + x + 0.5 w + e, before censoring. A survey has unequal weights and 60 clusters that share a part of e."""
    rng, (regressor, error) = np.random.default_rng(seed), DESIGNS[design]
    w = rng.normal(size=rows)
    x, e = 0.5 * w + regressor(rng, w), error(rng, w)
    columns = {"w": w, "x": x, "lost": mixed & (rng.random(rows) < 0.15)}
    if survey:
        psu = np.arange(rows) % 60
        e = np.sqrt(0.9) * e + np.sqrt(0.1) * rng.normal(size=60)[psu]
        columns |= {"psu": psu, "wt": rng.lognormal(0, 0.5, rows)}
    return pd.DataFrame(columns | {"y": 1 + x + 0.5 * w + e})


def cell(design: str, rows: int, share: float, options: argparse.Namespace) -> str:
    limit = np.quantile(simulate(design, 400_000, [0])["x"], 1 - share)
    formula = f"y ~ cens(x, upper={limit}, mixed={options.mixed}) + w"
    sampling = {"weights": "wt", "cluster": "psu"} if options.survey else {}
    records = []
    for replication in range(options.reps):
        frame = simulate(design, rows, [1, rows, round(100 * share), replication], options.survey, options.mixed)
        frame["x"] = frame["x"].mask(frame["lost"], limit)
        fit = cj.mle(formula, frame, **sampling)
        low, high = fit.conf_int().to_numpy()[1:].T
        covered = (low <= [1, 0.5]) & (high >= [1, 0.5])
        plain = cj.mle(formula, frame, dist="normal", **sampling) if design == "normal" else fit
        records.append((*covered, fit.params["x"], fit.bse["x"], plain.params["x"]))
    slope, control, estimate, error, plain_estimate = np.array(records).T
    ratio = f"{estimate.var() / plain_estimate.var():.3f}" if design == "normal" else ""
    figures = [estimate.mean() - 1, estimate.std(), error.mean(), slope.mean(), control.mean()]
    return f"| {design} | {rows:,} | {share:.0%} | " + " | ".join(f"{f:z.3f}" for f in figures) + f" | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=500)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.3, 0.6])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--survey", action="store_true", help="draw and use weights and clusters")
    parser.add_argument("--mixed", action="store_true", help="also hide 15%% of x at random, and fit the mixed model")
    options = parser.parse_args()
    print(f"{options.reps} replications. {machine()}")
    print("| Design | Rows | Censored | Bias | Sd | Mean error | Covers β | Covers γ | Variance ratio |")
    print("|---" * 9 + "|")
    for rows in options.rows:
        for design in options.designs:
            for share in options.shares:
                print(cell(design, rows, share, options), flush=True)


if __name__ == "__main__":
    main()

"""Measures the default's coverage with a censored outcome, whose error has a median of zero but any shape."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from mle_coverage import Draw, covered, line, normal, parser, report
from scipy import stats
from studies import measured

import censjax as cj

TRUTH = {"Intercept": 1.0, "x": 1.0, "w": 0.5}


def skewed(rng: np.random.Generator, w: np.ndarray, df: int = 3) -> np.ndarray:
    return (rng.chisquare(df, len(w)) - stats.chi2.median(df)) / np.sqrt(2 * df)


def monotone(rng: np.random.Generator, w: np.ndarray, slope: float = 0.5) -> np.ndarray:
    return np.exp(slope * w) * normal(rng, w)


def omitted(rng: np.random.Generator, w: np.ndarray, size: float) -> np.ndarray:
    return size * (w**2 - 1) + normal(rng, w)


ERRORS: dict[str, Draw] = {
    "normal": normal,
    "noisy normal": lambda rng, w: 2 * normal(rng, w),
    "skewed": skewed,
    "skewed to the limit": lambda rng, w: -skewed(rng, w),
    "heavy-tailed": lambda rng, w: rng.standard_t(3, len(w)),
    "bimodal": lambda rng, w: 0.9 * rng.choice([-1, 1], len(w)) + 0.6 * normal(rng, w),
    "sd exp(0.5w)": monotone,
    "sd U-shaped": lambda rng, w: (0.5 + 0.5 * w**2) * normal(rng, w),
    "skewed, sd exp(0.5w)": lambda rng, w: np.exp(0.5 * w) * skewed(rng, w),
    "curved": normal,
    "chi2(15)": partial(skewed, df=15),
    "chi2(150)": partial(skewed, df=150),
    "sd exp(0.15w)": partial(monotone, slope=0.15),
    "sd exp(0.05w)": partial(monotone, slope=0.05),
    "omitted 0.3w²": partial(omitted, size=0.3),
    "omitted 0.1w²": partial(omitted, size=0.1),
    "omitted 0.05w²": partial(omitted, size=0.05),
    "omitted abs(w)": lambda rng, w: np.abs(w) - np.sqrt(2 / np.pi) + normal(rng, w),
}


def simulate(design: str, rows: int, seed: list[int], survey: bool = False) -> pd.DataFrame:
    """y = 1 + x + 0.5 w + e, before censoring. In the curved design both x and y also hold w²."""
    rng = np.random.default_rng(seed)
    w, psu = rng.normal(size=rows), np.arange(rows) % 60
    curve = 0.3 * w**2 * (design == "curved")
    x, e = 0.5 * w + curve + normal(rng, w), ERRORS[design](rng, w)
    if survey:
        # Shuffling by noisy ranks correlates a cluster's errors and leaves their law as it is.
        psu = np.argsort(np.argsort(stats.rankdata(e) / rows + rng.normal(size=rows))) * 60 // rows
    return pd.DataFrame(
        {"y": 1 + x + 0.5 * w + curve + e, "x": x, "w": w, "psu": psu, "wt": rng.lognormal(0, 0.5, rows)}
    )


def cell(design: str, rows: int, share: float, options: argparse.Namespace) -> str:
    limit = np.quantile(simulate(design, 400_000, [0])["y"], share)
    formula = f"cens(y, lower={limit}) ~ x + w" + " + I(w**2)" * (design == "curved")
    sampling = {"weights": "wt", "cluster": "psu"} if options.survey else {}

    def draw(replication: int) -> pd.DataFrame:
        return simulate(design, rows, [3, rows, round(100 * share), replication], options.survey)

    def measure(frame: pd.DataFrame) -> list[float]:
        fit = cj.mle(formula, frame, **sampling)
        tobit = cj.mle(formula, frame, dist="normal", **sampling).params["x"] if "normal" in design else 0.0
        return [fit.quantile == 0.5, *covered(fit, TRUTH), fit.params["x"], fit.bse["x"], tobit]

    found = measured(draw, measure, ["median", *TRUTH, "estimate", "error", "tobit"], options.reps)
    median, intercept, slope, control, estimate, error, tobit = found.to_numpy().T
    ratio = estimate.std() / tobit.std() if "normal" in design else np.nan
    figures = [median.mean(), estimate.mean() - 1, estimate.std(), error.mean(), slope.mean(), control.mean()]
    return line([design, f"{rows:,}", f"{share:.0%}"], [*figures, intercept.mean(), ratio])


if __name__ == "__main__":
    given = parser(__doc__, list(ERRORS)).parse_args()
    report("Median | Bias | Sd | Mean error | Covers β | Covers γ | Covers α | Sd ratio", cell, given.designs, given)

"""Measures the default's coverage with a censored regressor, whether the normal law is right, wrong or nearly right."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import special
from studies import figures, run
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

# How creatinine enters the outcome.
DILUTIONS = {
    "logarithmic": lambda creatinine: 0.5 * np.log(creatinine),
    "linear": lambda creatinine: 0.5 * creatinine,
}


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


def covered(fit: cj.MLEResult, truth: dict[str, float]) -> list[bool]:
    ends = fit.conf_int(terms=list(truth)).to_numpy()
    return [low <= value <= high for value, (low, high) in zip(truth.values(), ends, strict=True)]


def line(labels: list[str], numbers: list[float]) -> str:
    return "| " + " | ".join([*labels, *("" if np.isnan(figure) else f"{figure:z.3f}" for figure in numbers)]) + " |"


def cell(design: str, rows: int, share: float, options: argparse.Namespace) -> str:
    limit = np.quantile(simulate(design, 400_000, [0])["x"], 1 - share)
    extra = [f"noise{place}" for place in range(options.controls - 1)]
    formula = " + ".join([f"y ~ cens(x, upper={limit}, mixed={options.mixed}) + w", *extra])
    sampling = {"weights": "wt", "cluster": "psu"} if options.survey else {}

    def draw(replication: int) -> pd.DataFrame:
        seed = [1, rows, round(100 * share), replication]
        frame = simulate(design, rows, seed, options.survey, options.mixed)
        frame["x"] = frame["x"].mask(frame["lost"], limit)
        if extra:
            frame[extra] = np.random.default_rng([*seed, 1]).normal(size=(rows, len(extra)))
        return frame

    laws = {"own": options.dist} | ({"normal": "normal"} if design == "normal" and rows >= 1000 else {})
    estimators = {name: partial(cj.mle, formula, dist=law, **sampling) for name, law in laws.items()}
    runs = run(draw, estimators, {"x": 1, "w": 0.5}, options.reps)
    slope, control = figures(runs, "x"), figures(runs, "w")
    own = slope.loc["own", ["mean_bias", "sd", "mean_error", "coverage"]]
    ratio = own["sd"] / slope["sd"].get("normal", np.nan)
    return line([design, f"{rows:,}", f"{share:.0%}"], [*own, control.loc["own", "coverage"], ratio])


def creatinine_cell(curve: str, rows: int, share: float, options: argparse.Namespace) -> str:
    """An exposure is diluted by creatinine, which alone affects the outcome. The figure is a rejection rate."""
    limit = np.exp(np.sqrt(1.36) * special.ndtri(share))
    formula, term = f"y ~ log(cens(x, lower={limit}) / creatinine) + w", "log(x / creatinine)"

    def draw(replication: int) -> dict[str, np.ndarray]:
        w, dilution, exposure, e = np.random.default_rng([2, rows, replication]).normal(size=(4, rows))
        creatinine = np.exp(0.6 * dilution)
        x, y = np.maximum(np.exp(exposure) * creatinine, limit), 0.5 * w + DILUTIONS[curve](creatinine) + e
        return {"x": x, "y": y, "w": w, "creatinine": creatinine}

    runs = run(draw, {"own": partial(cj.mle, formula, dist=options.dist)}, {term: 0}, options.reps)
    return line([curve, f"{rows:,}", f"{share:.0%}"], [1 - figures(runs, term).loc["own", "coverage"]])


def parser(description: str | None, designs: list[str]) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--reps", type=int, default=500)
    flags.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000])
    flags.add_argument("--shares", type=float, nargs="+", default=[0.3, 0.5])
    flags.add_argument("--designs", nargs="+", choices=designs, default=designs)
    flags.add_argument("--survey", action="store_true", help="draw and use weights and clusters")
    return flags


def report(columns: str, measure: Callable[..., str], designs: list[str], options: argparse.Namespace) -> None:
    print(f"{options.reps} replications. {machine()}")
    print(f"| Design | Rows | Censored | {columns} |\n" + "|---" * (columns.count("|") + 4) + "|")
    for rows, design, share in product(options.rows, designs, options.shares):
        print(measure(design, rows, share, options), flush=True)


def main() -> None:
    flags = parser(__doc__, list(DESIGNS))
    flags.add_argument("--dist", default="auto")
    flags.add_argument("--controls", type=int, default=1, help="the number of controls, of which only w matters")
    flags.add_argument("--mixed", action="store_true", help="also hide 15%% of x at random, and fit the mixed model")
    flags.add_argument("--creatinine", action="store_true", help="test a true null under limits that differ by row")
    options = flags.parse_args()
    if options.creatinine:
        report("Rejects", creatinine_cell, list(DILUTIONS), options)
    else:
        report("Bias | Sd | Mean error | Covers β | Covers γ | Sd ratio", cell, options.designs, options)


if __name__ == "__main__":
    main()

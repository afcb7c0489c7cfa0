"""Measures the errors, intervals and tests of the estimators that a user asks for by name, where each is right."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from mle_coverage import simulate
from studies import measured
from timing import machine

import censjax as cj

BOUND, MIXED = "y ~ cens(x, upper=0.3) + w", "y ~ cens(x, upper=0.3, mixed=True) + w"
AT_RANDOM = "y ~ cens(x, upper=99, flag=lost) + w"
SURVEY = {"weights": "wt", "cluster": "psu"}

# The design, its options and the estimator.
ESTIMATORS: dict[str, tuple[str, dict, Callable[..., cj.Result]]] = {
    "normal": ("normal", {}, partial(cj.mle, BOUND, dist="normal")),
    "normal, survey": ("normal", {"survey": True}, partial(cj.mle, BOUND, dist="normal", **SURVEY)),
    "mixture of 2, bimodal": ("bimodal x", {}, partial(cj.mle, BOUND, dist="mixture", components=2)),
    "regressor_variance": ("heteroskedastic x", {}, partial(cj.mle, BOUND, dist="normal", regressor_variance="w")),
    "error_variance": ("heteroskedastic error", {}, partial(cj.mle, BOUND, dist="normal", error_variance="w")),
    "proxy, bound": ("normal", {}, partial(cj.ols, BOUND, method="proxy")),
    "proxy, bound, survey": ("normal", {"survey": True}, partial(cj.ols, BOUND, method="proxy", **SURVEY)),
    "proxy, independent": (
        "skewed x",
        {"mixed": True},
        partial(cj.ols, AT_RANDOM, method="proxy", assume="independent"),
    ),
}


def draw(design: str, rows: int, seed: int, **options: bool) -> pd.DataFrame:
    frame = simulate(design, rows, [2, seed], **options)
    return frame.assign(x=frame["x"].mask(frame["lost"], 0.3))


def measure_estimators(rows: int, reps: int) -> None:
    print("| Estimator | Bias | Sd | Mean error | Wald covers | LR covers | Failed |\n" + "|---" * 7 + "|")
    for name, (design, options, estimator) in ESTIMATORS.items():
        sample, measure = partial(draw, design, rows, **options), partial(_slope_and_tests, estimator)
        found = measured(sample, measure, ["gap", "error", "wald", "ratio"], reps)
        gap, *others = found.mean()
        figures = " | ".join(f"{figure:z.3f}" for figure in (gap, found["gap"].std(), *others))
        print(f"| {name} | {figures} | {found['gap'].isna().sum()} |", flush=True)


def _slope_and_tests(estimator: Callable[..., cj.Result], frame: pd.DataFrame) -> list[float]:
    fit = estimator(frame)
    return [fit.params["x"] - 1, fit.bse["x"], *(test("x = 1").pvalue > 0.05 for test in (fit.wald_test, fit.lr_test))]


def _pvalues(sampling: dict[str, str], frame: pd.DataFrame) -> list[float]:
    fit, mixed = (cj.mle(formula, frame, dist="normal", **sampling) for formula in (BOUND, MIXED))
    bias = cj.censoring_bias_test(BOUND, frame.assign(y=frame["y"] - np.maximum(frame["x"] - 0.3, 0)), **sampling)
    tests = bias, fit.hausman_test(), fit.independent_censoring_test(), mixed.independent_censoring_test()
    return [test.pvalue for test in (*tests, *fit.normality_tests())]


def measure_tests(rows: int, reps: int) -> None:
    print("Rejections of a true null at 5%")
    print("| Design | Censoring bias | Hausman | Boundary | With slopes | Score tests |\n" + "|---" * 6 + "|")
    for name, sampling in (("independent rows", {}), ("survey", SURVEY)):
        sample, measure = partial(draw, "normal", rows, survey=bool(sampling)), partial(_pvalues, sampling)
        pvalues = measured(sample, measure, [f"test {place}" for place in range(len(measure(sample(0))))], reps)
        rates = np.less(pvalues.dropna().to_numpy(), 0.05).mean(axis=0)
        figures = [*(f"{rate:.3f}" for rate in rates[:4]), f"{rates[4:].min():.3f} to {rates[4:].max():.3f}"]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=500)
    parser.add_argument("--rows", type=int, default=2_000)
    parser.add_argument("--tests", action="store_true", help="measure the size of the tests instead")
    options = parser.parse_args()
    print(f"{options.reps} replications of {options.rows:,} rows. {machine()}")
    (measure_tests if options.tests else measure_estimators)(options.rows, options.reps)


if __name__ == "__main__":
    main()

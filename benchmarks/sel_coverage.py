"""Coverage, bias and spread of `sel` with default options, over many simulated samples."""

import argparse
import itertools
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from studies import in_turn, measured
from timing import machine

import censjax as cj

# Each maps the instrument, the sum of the controls and the endogenous regressor, all in standard units, to a logit.
RESPONSES = {
    "X, linear": lambda x, w, z: 0.6 - 0.8 * x + 0.4 * w,
    "X, curved": lambda x, w, z: 1.4 - 0.7 * x**2 + 0.5 * np.sin(2 * w) + 0.4 * x * w,
    "Z, linear": lambda x, w, z: 0.6 + 0.9 * z - 0.4 * x + 0.3 * w,
    "Z, curved": lambda x, w, z: 1.6 - 1.3 * np.abs(z - 0.3) + 0.4 * np.tanh(z * x),
}
COMPLETE = ("none, homoskedastic", "none, heteroskedastic")


def simulate(rng: np.random.Generator, rows: int, controls: int, design: str) -> pd.DataFrame:
    """y = 1 + z + controls + u. The controls are in turn normal, binary, skewed and uniform."""
    x = (rng.random(rows) - 0.5) * 12**0.5
    laws = itertools.cycle(
        [
            lambda: 0.3 * x + 0.95 * rng.normal(size=rows),
            lambda: ((rng.random(rows) < 0.4) - 0.4) / 0.49,
            lambda: rng.exponential(size=rows) - 1,
            lambda: (rng.random(rows) - 0.5) * 12**0.5,
        ]
    )
    W = {f"w{i}": next(laws)() for i in range(controls)}
    w = sum(W.values(), np.zeros(rows)) / max(controls, 1) ** 0.5
    v, e = rng.normal(size=(2, rows))
    z = 0.6 * x + 0.3 * w + v
    y = 1 + z + 0.5 * w + (0.6 * v + 0.8 * e) * (1.0 if design == COMPLETE[0] else np.exp(0.4 * x))
    if design in RESPONSES:
        y[rng.random(rows) > expit(RESPONSES[design](x, w, z / 1.2))] = np.nan
    return pd.DataFrame({"y": y, "z": z, "x": x} | W)


def two_stage(frame: pd.DataFrame) -> float:
    frame = frame.dropna().assign(one=1.0)
    instruments, regressors = (frame.drop(columns=["y", other]).to_numpy() for other in ("z", "x"))
    return np.linalg.solve(instruments.T @ regressors, instruments.T @ frame["y"])[0]


def measure(frame: pd.DataFrame) -> list[float]:
    fit = cj.sel("y ~ [z ~ x]" + "".join(f" + {name}" for name in frame.columns[3:]), frame)
    low, high = fit.conf_int().loc["z"]
    # A profile interval covers the truth exactly when this test does not reject it.
    return [fit.params["z"], two_stage(frame), low <= 1 <= high, fit.lr_test("z = 1").pvalue > 0.05]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--reps", type=int, default=1000)
    parser.add_argument("--controls", type=int, nargs="+", default=[0, 2, 8])
    options = parser.parse_args()
    print(f"n = {options.rows:,}, {options.reps:,} replications. {machine()}")
    print("| Controls | Response depends on | Shown | Profile | Bias / sd | sd / sd of 2SLS | Failed |")
    for controls, (number, design) in itertools.product(options.controls, enumerate([*COMPLETE, *RESPONSES])):
        draw = in_turn(partial(simulate, rows=options.rows, controls=controls, design=design), [controls, number])
        runs = measured(draw, measure, ["sel", "2sls", "shown", "profile"], options.reps)
        mean, sd = runs.mean(), runs.std()
        print(
            f"| {controls} | {design} | {mean['shown']:.3f} | {mean['profile']:.3f} | "
            f"{(mean['sel'] - 1) / sd['sel']:.2f} | {sd['sel'] / sd['2sls']:.2f} | {runs['sel'].isna().sum()} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

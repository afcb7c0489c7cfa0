"""Times exact SEL, from a DataFrame to standard errors, beside the R package smoothemplik where it is installed."""

import argparse

import numpy as np
import pandas as pd
from timing import best_time, in_r, machine, peak_gigabytes

import censjax as cj

BANDWIDTH = 0.11


def simulate(rows: int, seed: int = 0) -> pd.DataFrame:
    """A heteroskedastic linear model with one instrument, which is uniform on (0, 1)."""
    rng = np.random.default_rng(seed)
    x, (v, e) = rng.random(rows), rng.normal(size=(2, rows))
    z = 1 + 3 * x + v
    return pd.DataFrame({"y": 1 + z + (0.6 * v + 0.8 * e) * np.sqrt((x + 1 / 3) ** 2 + 1 / 15), "z": z, "x": x})


def fit(frame: pd.DataFrame) -> "cj.SELResult":
    return cj.sel("y ~ [z ~ x]", frame, kernel="epanechnikov", bandwidth=BANDWIDTH, anchors=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--profile", action="store_true", help="time the slope's 95%% profile interval instead")
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    frame, repeats = simulate(options.rows), 10 if options.rows <= 4000 else 2
    if options.profile:
        # A result remembers its intervals, so each run gets a fit of its own.
        fits = [fit(frame) for _ in range(repeats + 1)]
        seconds, ours = best_time(lambda: fits.pop().conf_set("z", calibrate=False)[0], repeats)
    else:
        seconds, ours = best_time(lambda: fit(frame).params.to_numpy(), repeats)
    print(f"{options.rows:,} rows. {machine()}")
    print(f"censjax       {seconds:8.4f} s  {np.round(ours, 6)}  {peak_gigabytes():.2f} GB")
    if theirs := in_r(
        options.rscript, "smoothemplik_fit.R", frame, str(BANDWIDTH), "profile" if options.profile else "fit"
    ):
        print(f"smoothemplik  {theirs[0]:8.4f} s  {np.round(theirs[1:], 6)}")
        print(f"censjax is {theirs[0] / seconds:.0f}x as fast")


if __name__ == "__main__":
    main()

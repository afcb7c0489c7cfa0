"""Measures each fit's peak memory in copies of its design, which is the unit of the limit on rows."""

import argparse

import numpy as np
import pandas as pd
from timing import in_new_process, machine, peak_gigabytes

import censjax as cj

BOUND, IV = "y ~ cens(x, lower=0) + C(g)", "holed ~ [x ~ z] + C(g)"
FITS = {
    "mle": (cj.mle, BOUND, {}),
    "mle, flexible": (cj.mle, "y ~ [cens(x, lower=0) ~ z] + C(g)", {}),
    "ols": (cj.ols, BOUND, {"method": "proxy"}),
    "compare": (cj.compare, BOUND, {}),
    "sel": (cj.sel, IV, {}),
    "sel, conditional": (cj.sel, IV, {"moments": "conditional"}),
}


def simulate(rows: int, levels: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    (z, v, e), g = rng.normal(size=(3, rows)), rng.integers(levels, size=rows)
    y = z + v + np.sin(g) + e
    return pd.DataFrame({"y": y, "x": z + v + 1, "z": z, "g": g, "holed": np.where(rng.random(rows) < 0.7, y, np.nan)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--levels", type=int, default=50)
    parser.add_argument("--only", nargs="+", default=list(FITS), choices=FITS)
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        # The smaller fit also takes what does not grow with the rows: the libraries and the compiler.
        (fit, formula, settings), peaks = FITS[options.here], []
        for rows in (options.rows // 3, options.rows):
            fit(formula, simulate(rows, options.levels), **settings).summary()
            peaks.append(peak_gigabytes())
        print(*peaks)
        return
    print(f"{options.rows:,} rows and {options.levels} levels, with the summary. {machine()}")
    sizes = ["--rows", str(options.rows), "--levels", str(options.levels)]
    for name in options.only:
        before, peak = map(float, in_new_process(__file__, *sizes, "--here", name).split())
        copies = 1e9 * (peak - before) / (8 * options.rows * 2 / 3 * (options.levels + 2))
        print(f"{name:18} {peak:.2f} GB, growing by {copies:.1f} copies", flush=True)


if __name__ == "__main__":
    main()

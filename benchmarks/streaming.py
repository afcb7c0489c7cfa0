"""Writes a large Parquet data set, then fits it as a stream in a new process and reports that one's peak memory."""

import argparse
import tempfile
import time
from pathlib import Path

from mle_speed import simulate
from timing import in_new_process, machine, peak_gigabytes

import censjax as cj

FILE_ROWS = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--controls", type=int, default=9)
    parser.add_argument("--fit", help="fit this folder in this process")
    options = parser.parse_args()
    if options.fit:
        formula = "y ~ cens(x, lower=0, mixed=True)" + "".join(f" + w{i}" for i in range(options.controls))
        began = time.perf_counter()
        fit = cj.mle(formula, cj.stream(options.fit), dist="normal")
        print(f"{fit.nobs:,} rows in {time.perf_counter() - began:.0f} s, peak {peak_gigabytes():.2f} GB, ", end="")
        print(f"estimate {fit.params['x']:.5f} ({fit.bse['x']:.5f})")
        return
    with tempfile.TemporaryDirectory() as folder:
        for seed, first in enumerate(range(0, options.rows, FILE_ROWS)):
            frame = simulate(min(FILE_ROWS, options.rows - first), options.controls, seed)
            frame.to_parquet(Path(folder) / f"{seed:04}.parquet", use_dictionary=False, compression=None)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"{size / 1e9:.1f} GB of Parquet. {machine()}")
        print(in_new_process(__file__, "--fit", folder, "--controls", str(options.controls)))


if __name__ == "__main__":
    main()

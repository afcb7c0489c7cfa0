"""Times twenty copies of 5,000 rows by 30 exposures, beside R's mice with the same number of sweeps."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import machine

import censjax as cj

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exposure_samples import cohort, right_side

ROWS, EXPOSURES, COPIES = 5000, 30, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mice-copies", type=int, default=COPIES, help="run fewer, and scale the time up")
    parser.add_argument("--mice-sweeps", type=int, help="run fewer, and scale the time up")
    options = parser.parse_args()
    frame = cohort(ROWS, 0, "skewed", EXPOSURES)
    print(machine())
    start, processor = time.perf_counter(), time.process_time()
    copies = cj.impute(f"y ~ {right_side('skewed', EXPOSURES)}", frame, copies=COPIES)
    seconds, processor = time.perf_counter() - start, time.process_time() - processor
    print(f"censjax: {copies.sweeps} sweeps in {seconds:.1f} s ({processor:.1f} s of CPU), with any compilation")

    # mice knows no limits, so it gets the same cells as missing values.
    gaps = frame[["y", "w"]].join(frame.filter(regex="^x").where(lambda x: x > frame["lod"][0]).transform("log"))
    counts = options.mice_copies, options.mice_sweeps or copies.sweeps
    with tempfile.TemporaryDirectory() as folder:
        gaps.to_csv(path := Path(folder) / "gaps.csv", index=False)
        command = ["Rscript", Path(__file__).with_name("mice_fit.R"), path, *map(str, counts)]
        measured = float(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
    scaled = measured * COPIES * copies.sweeps / (counts[0] * counts[1])
    print(f"mice: {counts[0]} copies of {counts[1]} sweeps in {measured:.1f} s, so {scaled:.0f} s for the same work")
    print(f"ratio {scaled / seconds:.0f}")


if __name__ == "__main__":
    main()

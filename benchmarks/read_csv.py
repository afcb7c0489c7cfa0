"""Times `cj.read` on CSV files of 1,000,000 rows, beside `pyarrow.csv.read_csv` with `to_pandas`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import censjax as cj

ROWS, REPEATS = 1_000_000, 5


def tables() -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(0)
    floats = pd.DataFrame(rng.normal(size=(ROWS, 8))).add_prefix("x")
    survey = pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "age": rng.integers(18, 90, ROWS),
            "income": rng.lognormal(10, 1, ROWS).round(2),
            "lead": np.where(rng.random(ROWS) < 0.1, np.nan, rng.lognormal(size=ROWS).round(3)),
            "weight": rng.uniform(100, 9000, ROWS),
            "region": rng.choice(["north", "south", "east", "west"], ROWS),
            "remark": rng.choice(["", "<", "E"], ROWS),
        }
    )
    counts = pd.DataFrame(rng.integers(0, 100, (ROWS, 8))).add_prefix("k")
    survey["name"] = "P" + survey["id"].astype(str)
    return {"8 floats": floats, "8 floats, 4 decimals": floats.abs().round(4), "8 counts": counts, "a survey": survey}


def seconds(read, path: Path) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


if __name__ == "__main__":
    readers = (cj.read, lambda path: pyarrow.csv.read_csv(path).to_pandas())
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in tables().items():
            pyarrow.csv.write_csv(pa.Table.from_pandas(frame), path := Path(folder) / "data.csv")
            ours, arrow = np.min([[seconds(read, path) for read in readers] for _ in range(REPEATS)], axis=0)
            print(f"{name:22} censjax {ours:.3f} s   pyarrow {arrow:.3f} s   ratio {ours / arrow:.2f}")

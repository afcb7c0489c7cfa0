"""Saves and loads the finished replications of a Monte Carlo run."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np

from censjax.errors import DataError
from censjax.simulate.runs import MonteCarlo

FORMAT = 1
"""A NumPy .npz archive. `settings` is JSON, and `<estimator's place>/<field>` holds one entry a replication."""


def save(runs: MonteCarlo, path: Path) -> None:
    settings = {"format": FORMAT, "seed": runs.seed, "truth": dict(runs.truth), "estimators": list(runs._records)}
    records = enumerate(runs._records.values())
    arrays = {f"{place}/{field}": values for place, record in records for field, values in record.items()}
    # Renaming a finished file means that an interruption never costs the last checkpoint.
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, settings=json.dumps(settings), **arrays)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_monte_carlo(path: str | os.PathLike[str]) -> MonteCarlo:
    """Open the replications in a checkpoint, without running any."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        settings = json.loads(str(arrays.pop("settings")))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path} as a Monte Carlo checkpoint ({type(error).__name__}).") from error
    if settings["format"] > FORMAT:
        raise DataError(f"{path} has the checkpoint format {settings['format']}, which needs a newer censjax.")
    records = {
        name: {key.partition("/")[2]: values for key, values in arrays.items() if key.startswith(f"{place}/")}
        for place, name in enumerate(settings["estimators"])
    }
    return MonteCarlo(settings["truth"], settings["seed"], records)

"""Saves and loads the finished replications of a Monte Carlo run."""

import json
import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from censjax.errors import DataError, OptionError
from censjax.runtime.files import replacing
from censjax.simulate.runs import MonteCarlo

FORMAT = 1
"""A NumPy .npz archive. `settings` is JSON, and `<estimator's place>/<field>` holds one entry a replication."""


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other runs from a checkpoint, and find before any work is done that it cannot be written."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        # Some network file systems have no locks.
        with suppress(NotImplementedError):
            lock.acquire()
    except Timeout:
        raise OptionError(f"Another run is using the checkpoint {path}. Wait for it, or use another file.") from None
    except OSError as error:
        raise OptionError(f"The checkpoint {path} cannot be written: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def save(runs: MonteCarlo, path: Path) -> None:
    """A failure is logged and not raised, since that would lose the replications in memory too."""
    settings = {"format": FORMAT, "seed": runs.seed, "truth": dict(runs.truth), "estimators": list(runs._records)}
    records = enumerate(runs._records.values())
    arrays: dict[str, Any] = {
        f"{place}/{field}": values for place, record in records for field, values in record.items()
    }
    try:
        with replacing(path) as file:
            np.savez(file, settings=json.dumps(settings), **arrays)
    except OSError as error:
        logging.getLogger("censjax").warning(
            "The checkpoint %s was not saved, but the results are kept: %s", path, error
        )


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

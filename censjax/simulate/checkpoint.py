"""Saves and loads the finished replications of a Monte Carlo run."""

import json
import logging
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from censjax.errors import DataError, OptionError
from censjax.runtime.files import replacing
from censjax.simulate.grid import MonteCarloGrid
from censjax.simulate.runs import MonteCarlo

FORMAT = 2
"""A NumPy .npz archive. `settings` is JSON, and `<estimator's place>/<field>` holds one entry a replication.

That is format 1, which a run with no grid still has. Format 2 puts the number of the grid's point before the place.
"""

Cells = list[tuple[Mapping[str, Any], MonteCarlo]]
"""The points of a grid with their replications. With no grid there is one, which is empty."""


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


def save(cells: Cells, path: Path) -> None:
    """A failure is logged and not raised, since that would lose the replications in memory too."""
    (point, first), arrays = cells[0], dict[str, Any]()
    settings: dict[str, Any] = {
        "format": FORMAT if point else 1,
        "seed": first.seed,
        "estimators": list(first._records),
    }
    if point:
        settings["cells"] = [{"point": point, "truth": dict(runs.truth)} for point, runs in cells]
    else:
        settings["truth"] = dict(first.truth)
    for number, (point, runs) in enumerate(cells):
        for place, record in enumerate(runs._records.values()):
            arrays |= {f"{_folder(point, number, place)}{field}": values for field, values in record.items()}
    try:
        with replacing(path) as file:
            np.savez(file, settings=json.dumps(settings), **arrays)
    except OSError as error:
        logging.getLogger("censjax").warning(
            "The checkpoint %s was not saved, but the results are kept: %s", path, error
        )


def _folder(point: Mapping[str, Any], number: int, place: int) -> str:
    return f"{number}/" * bool(point) + f"{place}/"


def load_cells(path: str | os.PathLike[str]) -> Cells:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        settings = json.loads(str(arrays.pop("settings")))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path} as a Monte Carlo checkpoint ({type(error).__name__}).") from error
    if settings["format"] > FORMAT:
        raise DataError(f"{path} has the checkpoint format {settings['format']}, which needs a newer censjax.")

    def inside(folder: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(folder): values for key, values in arrays.items() if key.startswith(folder)}

    cells: Cells = []
    for number, cell in enumerate(settings.get("cells") or [{"point": {}, "truth": settings["truth"]}]):
        names = enumerate(settings["estimators"])
        records = {name: inside(_folder(cell["point"], number, place)) for place, name in names}
        cells.append((cell["point"], MonteCarlo(cell["truth"], settings["seed"], records)))
    return cells


def load_monte_carlo(path: str | os.PathLike[str]) -> MonteCarlo | MonteCarloGrid:
    """Open the replications in a checkpoint, without running any."""
    points, cells = zip(*load_cells(path), strict=True)
    return MonteCarloGrid(points, cells) if points[0] else cells[0]

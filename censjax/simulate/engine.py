"""`monte_carlo`: runs a design's replications in chunks, on local devices or through an executor."""

import inspect
import os
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import cycle
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, overload

import cloudpickle
import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from censjax.core.arrays import on_accelerator
from censjax.core.solve.newton import Status
from censjax.errors import OptionError
from censjax.runtime.devices import cores, in_order
from censjax.runtime.forks import USE_SPAWN
from censjax.runtime.progress import is_watched
from censjax.simulate import checkpoint as storage
from censjax.simulate.designs import Estimator
from censjax.simulate.grid import Grid, MonteCarloGrid, labelled, points_of
from censjax.simulate.program import Program, run_packed, share_devices
from censjax.simulate.records import Records, joined
from censjax.simulate.runs import MonteCarlo

Truth: TypeAlias = Mapping[str, float] | Callable[..., Mapping[str, float]]

_SECONDS_BETWEEN_SAVES = 10
_QUEUED_ON_A_CLUSTER = 2048
# A cluster does not say how many of its workers are on one device.
_SHARERS = 8
# An estimator that raises on so many samples from the first on has a fault of its own.
_PATIENCE = 20


@overload
def monte_carlo(
    design: Callable[..., Any], estimators: Any = None, *, grid: None = None, **options: Any
) -> MonteCarlo: ...
@overload
def monte_carlo(
    design: Callable[..., Any], estimators: Any = None, *, grid: Grid, **options: Any
) -> MonteCarloGrid: ...
def monte_carlo(  # type: ignore[misc]
    design: Callable[..., Any],
    estimators: Mapping[str, Estimator] | None = None,
    *,
    reps: int = 1000,
    seed: int = 0,
    truth: Truth | None = None,
    grid: Grid | None = None,
    chunk: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> MonteCarlo | MonteCarloGrid:
    """Simulate and fit many samples. What JAX can trace is compiled, and the rest runs in Python.

    Args:
        design: a `Design`, or any function from a JAX random key, and the grid's parameters by name, to a sample.
        estimators: functions of a sample, by name. By default the design's. Each returns a fit, its estimates, or a
            pair of estimates and standard errors.
        truth: the true coefficients by name, or a function of the grid's parameters that gives them. By default the
            design's. Estimates that have no names are taken in its order.
        grid: each design parameter's values, all of whose combinations are run, or a list of the combinations.
        chunk: the replications in one call of the program. It changes no sample.
        checkpoint: a file that keeps the finished replications. A later call goes on from it, perhaps to more `reps`.
        executor: runs the chunks elsewhere, such as on a Dask cluster. By default they share the local devices.
        progress: whether to show a progress bar, at a terminal or in a notebook, once a run has taken two seconds.
    """
    estimators = estimators or getattr(design, "estimators", None)
    truth = getattr(design, "truth", None) if truth is None else truth
    points = [{}] if grid is None else points_of(grid)
    truths = [_truth_at(truth, point) for point in points]
    if not isinstance(estimators, Mapping) or not estimators or not all(truths):
        raise OptionError('Name the estimators and the true values, as in estimators={"mle": fit}, truth={"x": 1.0}.')
    for option, value, least in (("reps", reps, 1), ("seed", seed, 0), ("chunk", 1 if chunk is None else chunk, 1)):
        if not isinstance(value, Integral) or value < least:
            raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    path = None if checkpoint is None else Path(checkpoint).expanduser().resolve()
    if path and not path.parent.is_dir():
        raise OptionError(f"The checkpoint's folder {path.parent} does not exist.")
    if (context := getattr(executor, "_mp_context", None)) and context.get_start_method() == "fork":
        raise OptionError(f"The executor forks its workers, and JAX cannot run in those. {USE_SPAWN}")
    if executor is not None:
        share_devices()
    sharers = 1 if executor is None else getattr(executor, "_max_workers", _SHARERS)
    program = Program(design, dict(estimators), (), int(seed), chunk, int(reps), sharers=sharers)
    cells = [_Cell(replace(program, names=tuple(t), point=p), t) for p, t in zip(points, truths, strict=True)]

    def stored() -> list[tuple[Mapping[str, Any], MonteCarlo]]:
        return storage.load_cells(path) if path and path.exists() else []

    # A checkpoint that already holds enough is only read.
    full = [point for point, runs in stored() if runs.reps >= reps]
    writes = path and not all(labelled(point) in full for point in points)
    with storage.claimed(path) if path and writes else nullcontext():
        _run(cells, stored(), path, executor, progress)
    found = tuple(cell.so_far(reps) for cell in cells)
    return found[0] if grid is None else MonteCarloGrid(tuple(map(labelled, points)), found)


def _truth_at(truth: Any, point: Mapping[str, Any]) -> dict[str, float]:
    if callable(truth):
        wanted = inspect.signature(truth).parameters
        takes_all = any(own.kind is own.VAR_KEYWORD for own in wanted.values())
        truth = truth(**{name: value for name, value in point.items() if takes_all or name in wanted})
    return {str(k): float(v) for k, v in truth.items()} if isinstance(truth, Mapping | pd.Series) else {}


@dataclass
class _Cell:
    """One point of the grid, with the chunks that are finished."""

    program: Program
    truth: dict[str, float]
    parts: list[Records] = field(default_factory=list)
    done: int = 0

    def add(self, part: Records, most: int | None = None) -> int:
        self.parts.append(jax.tree.map(lambda array: np.array(array[:most]), part))
        self.done += (count := len(next(iter(self.parts[-1].values()))["status"]))
        return count

    def so_far(self, most: int | None = None) -> MonteCarlo:
        records = {name: joined([part[name] for part in self.parts]) for name in self.program.estimators}
        cut = {name: {field: values[:most] for field, values in record.items()} for name, record in records.items()}
        return MonteCarlo(self.truth, self.program.seed, cut)


def _run(
    cells: list[_Cell],
    stored: list[tuple[Mapping[str, Any], MonteCarlo]],
    path: Path | None,
    executor: Executor | None,
    progress: bool,
) -> None:
    reps, labels = cells[0].program.reps, [labelled(cell.program.point) for cell in cells]
    for point, runs in stored:
        if point not in labels:
            raise OptionError(f"The checkpoint {path} comes from a run with a different grid. Use another file.")
        cell = cells[labels.index(dict(point))]
        cell.add(_resumed(runs, cell.program, cell.truth, path))

    def save() -> float:
        if path:
            storage.save([(label, c.so_far()) for label, c in zip(labels, cells, strict=True) if c.done], path)
        return time.monotonic()

    resumed, saved, unsaved = sum(min(cell.done, reps) for cell in cells), time.monotonic(), False
    hidden = not (progress and is_watched())
    bar = tqdm(total=reps * len(cells), initial=resumed, unit="rep", delay=2, leave=False, disable=hidden)
    try:
        with bar, closing(_chunks(cells, executor)) as chunks:
            for cell, part in chunks:
                before = cell.done
                bar.update(cell.add(part, reps - before))
                if cell is cells[0] and before < min(_PATIENCE, reps) <= cell.done:
                    unsaved = False
                    _require_some_fit(cell.so_far(_PATIENCE))
                unsaved = True
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    saved, unsaved = save(), False
    finally:
        if unsaved:
            save()


def _require_some_fit(runs: MonteCarlo) -> None:
    for name, record in runs._records.items():
        if (record["status"] == Status.RAISED.value).all():
            raise OptionError(f"{name!r} raised on each of the first {runs.reps} samples. {record['message'][0]}")


def _chunks(cells: list[_Cell], executor: Executor | None) -> Generator[tuple[_Cell, Records], None, None]:
    work = [(cell, range(cell.done, cell.program.reps, cell.program.shape[0])) for cell in cells]
    if executor is not None:
        packed = cells[0].program.packed()

        def tasks() -> Generator[Any, None, None]:
            for cell, firsts in work:
                # The chunk's size is settled here, so that every worker agrees.
                own = {"point": cell.program.point, "names": cell.program.names, "chunk": firsts.step}
                setting = cloudpickle.dumps(own)
                yield from (executor.submit(run_packed, packed, setting, first) for first in firsts)

        owners = (cell for cell, firsts in work for _ in firsts)
        yield from zip(owners, in_order(tasks(), _QUEUED_ON_A_CLUSTER), strict=True)
        return
    for cell, firsts in work:
        with closing(_local_chunks(cell.program, firsts)) as chunks:
            yield from ((cell, part) for part in chunks)


def _local_chunks(program: Program, firsts: range) -> Generator[Records, None, None]:
    # The first chunk runs alone, so that the threads do not each compile the program. Python code gains nothing from
    # threads, and may not be safe in them.
    alone = len(firsts) if program.untraced else 1
    yield from map(program.run, firsts[:alone])
    devices = jax.local_devices()
    # One replication is too small for XLA to split, so a lone CPU device gets a thread a core.
    workers = len(devices) if on_accelerator() or len(devices) > 1 else cores()
    with ThreadPoolExecutor(workers) as pool:
        tasks = (pool.submit(program.run, first, device) for first, device in zip(firsts[alone:], cycle(devices)))
        yield from in_order(tasks, 2 * workers)


def _resumed(stored: MonteCarlo, program: Program, truth: Mapping[str, float], path: Path | None) -> Records:
    """A checkpoint's replications, if this program reproduces its first ones. That catches any changed setting."""
    settings = {
        "seed": (stored.seed, program.seed),
        "truth": (list(stored.truth.items()), list(truth.items())),
        "list of estimators": (list(stored._records), list(program.estimators)),
    }
    different = [name for name, (old, new) in settings.items() if old != new]
    if not different:
        fresh, count = program.run(0), min(stored.reps, program.shape[0])

        def same(old: np.ndarray, new: np.ndarray) -> bool:
            return old.shape == new.shape and np.allclose(old, new, 1e-6, 0, equal_nan=True)

        old, new = (_without_failures(records, count) for records in (stored._records, fresh))
        same_fields = all(old[name].keys() == new[name].keys() for name in old)
        if not same_fields or not jax.tree.all(jax.tree.map(same, old, new)):
            different = ["design or estimator"]
    if different:
        raise OptionError(f"The checkpoint {path} comes from a run with a different {different[0]}. Use another file.")
    return stored._records


def _without_failures(records: Records, count: int) -> Records:
    """The first replications. The numbers of a fit that failed need not repeat, and it may have none."""
    found: Records = {}
    for name, record in records.items():
        fitted = record["status"][:count] == 0
        fields = [field for field in record if field != "message" and fitted.any()]
        found[name] = {field: np.where(fitted, record[field][:count].T, np.nan).T for field in fields}
    return found

"""`monte_carlo`: runs a design's replications in chunks, on local devices or through an executor."""

import os
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import cycle
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from censjax.core.arrays import Array, on_accelerator
from censjax.errors import OptionError
from censjax.runtime.devices import cores, in_order
from censjax.runtime.forks import USE_SPAWN
from censjax.simulate import checkpoint as storage
from censjax.simulate.designs import Estimator
from censjax.simulate.program import Program, Records, run_packed
from censjax.simulate.runs import MonteCarlo

_SECONDS_BETWEEN_SAVES = 10
_QUEUED_ON_A_CLUSTER = 2048


def monte_carlo(
    design: Callable[[Array], Any],
    estimators: Mapping[str, Estimator] | None = None,
    *,
    reps: int = 1000,
    seed: int = 0,
    truth: Mapping[str, float] | None = None,
    chunk: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> MonteCarlo:
    """Simulate and fit many samples, each chunk of them in one compiled program.

    Args:
        design: a `Design`, or any pure function from a JAX random key to a sample.
        estimators: pure functions of a sample, by name. By default the design's.
        truth: the true coefficients by name, in the estimators' order. By default the design's.
        chunk: the replications in one call of the program. It changes no sample.
        checkpoint: a file that keeps the finished replications. A later call goes on from it, perhaps to more `reps`.
        executor: runs the chunks elsewhere, such as on a Dask cluster. By default they share the local devices.
        progress: whether to show a progress bar once a run has taken two seconds.
    """
    estimators, truth = estimators or getattr(design, "estimators", None), truth or getattr(design, "truth", None)
    if not isinstance(estimators, Mapping) or not isinstance(truth, Mapping) or not estimators:
        raise OptionError('Name the estimators and the true values, as in estimators={"mle": fit}, truth={"x": 1.0}.')
    for option, value, least in (("reps", reps, 1), ("seed", seed, 0), ("chunk", 1 if chunk is None else chunk, 1)):
        if not isinstance(value, Integral) or value < least:
            raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    truth = {str(name): float(value) for name, value in truth.items()}
    path = None if checkpoint is None else Path(checkpoint).expanduser().resolve()
    if path and not path.parent.is_dir():
        raise OptionError(f"The checkpoint's folder {path.parent} does not exist.")
    if (context := getattr(executor, "_mp_context", None)) and context.get_start_method() == "fork":
        raise OptionError(f"The executor forks its workers, and JAX cannot run in those. {USE_SPAWN}")
    program = Program(design, dict(estimators), tuple(truth), int(seed), chunk, int(reps))
    # A checkpoint that already holds enough is only read.
    writes = path and not (path.exists() and storage.load_monte_carlo(path).reps >= reps)
    with storage.claimed(path) if path and writes else nullcontext():
        return _run(program, truth, path, executor, progress)


def _run(
    program: Program, truth: dict[str, float], path: Path | None, executor: Executor | None, progress: bool
) -> MonteCarlo:
    reps = program.reps
    parts = [_resume(path, program, truth)] if path and path.exists() else []
    done, saved = sum(_length(part) for part in parts), time.monotonic()

    def so_far(most: int | None = None) -> MonteCarlo:
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:most], *parts)
        return MonteCarlo(truth, program.seed, {name: joined[name] for name in program.estimators})

    bar = tqdm(total=reps, initial=min(done, reps), unit="rep", delay=2, leave=False, disable=not progress)
    resumed = done
    try:
        with bar, closing(_chunks(program, range(done, reps, program.shape[0]), executor)) as chunks:
            for part in chunks:
                parts.append(jax.tree.map(lambda array, left=reps - done: np.array(array[:left]), part))
                done += _length(parts[-1])
                bar.update(_length(parts[-1]))
                if path and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    storage.save(so_far(), path)
                    saved = time.monotonic()
    finally:
        if path and done > resumed:
            storage.save(so_far(), path)
    return so_far(reps)


def _length(records: Records) -> int:
    return len(next(iter(records.values()))["status"])


def _chunks(program: Program, firsts: range, executor: Executor | None) -> Generator[Records, None, None]:
    if executor is not None:
        packed = program.packed()
        yield from in_order((executor.submit(run_packed, packed, first) for first in firsts), _QUEUED_ON_A_CLUSTER)
        return
    devices = jax.local_devices()
    # One replication is too small for XLA to split, so a lone CPU device gets a thread a core.
    workers = len(devices) if on_accelerator() or len(devices) > 1 else cores()
    # The first chunk runs alone, so that the threads do not each compile the program.
    yield from map(program.run, firsts[:1])
    with ThreadPoolExecutor(workers) as pool:
        tasks = (pool.submit(program.run, first, device) for first, device in zip(firsts[1:], cycle(devices)))
        yield from in_order(tasks, 2 * workers)


def _resume(path: Path, program: Program, truth: Mapping[str, float]) -> Records:
    """A checkpoint's replications, if this program reproduces its first ones. That catches any changed setting."""
    stored = storage.load_monte_carlo(path)
    settings = {
        "seed": (stored.seed, program.seed),
        "truth": (list(stored.truth.items()), list(truth.items())),
        "list of estimators": (list(stored._records), list(program.estimators)),
    }
    different = [name for name, (old, new) in settings.items() if old != new]
    if not different:
        fresh, count = program.run(0), min(stored.reps, program.shape[0])

        def same(old: np.ndarray, new: np.ndarray) -> bool:
            return old.shape[1:] == new.shape[1:] and np.allclose(old[:count], new[:count], 1e-6, 0, equal_nan=True)

        # The numbers of a fit that failed need not repeat.
        old, new = (_without_failures(records) for records in (stored._records, fresh))
        same_fields = all(old[name].keys() == new[name].keys() for name in old)
        if not same_fields or not jax.tree.all(jax.tree.map(same, old, new)):
            different = ["design or estimator"]
    if different:
        raise OptionError(f"The checkpoint {path} comes from a run with a different {different[0]}. Use another file.")
    return stored._records


def _without_failures(records: Records) -> Records:
    return {
        name: {field: np.where(record["status"] == 0, values.T, np.nan).T for field, values in record.items()}
        for name, record in records.items()
    }

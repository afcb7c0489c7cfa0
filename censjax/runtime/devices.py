"""Work that is split over several threads, devices or hosts."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from censjax.core.arrays import Array
from censjax.errors import check_choice
from censjax.runtime.blas import blas_threads_at_most
from censjax.runtime.forks import computing

AXIS = "shards"
T = TypeVar("T")
_LONGEST_RUN = 8


def check_devices(devices: str | None) -> None:
    check_choice("devices", devices, (None, "local", "all"))


def mesh(devices: str) -> Mesh:
    """A line of this host's devices ("local"), or of every host's ("all")."""
    return Mesh(np.array(jax.local_devices() if devices == "local" else jax.devices()), (AXIS,))


def put_in_shards(array: np.ndarray) -> Array:
    """Split an array's first axis over this host's devices."""
    return jax.device_put(array, NamedSharding(mesh("local"), PartitionSpec(AXIS)))


def sum_over_devices(function: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """Run a function on each of this host's devices, with all of its first argument and a shard of its second."""
    specs: Any = {"in_specs": (PartitionSpec(), PartitionSpec(AXIS)), "out_specs": PartitionSpec(), "check_vma": False}
    return jax.shard_map(lambda whole, shard: jax.lax.psum(function(whole, shard), AXIS), mesh=mesh("local"), **specs)


def scan_in_shards(scan: Callable[[Array], tuple[Any, Any]], count: int, devices: str) -> tuple[Any, Any]:
    """Deal the numbers below `count` to some devices, with larger numbers as padding, and run `scan` on each hand.

    Its first result is summed over the devices. Its second, with one entry a number, is put back in order.
    """
    line = mesh(devices)

    def on_device(hand: Array) -> tuple[Any, Any]:
        sums, entries = scan(hand[:, 0])
        return jax.lax.psum(sums, AXIS), jax.lax.all_gather(entries, AXIS, axis=1)

    numbers = jnp.arange(count + -count % line.size).reshape(-1, line.size)
    split, whole = PartitionSpec(None, AXIS), PartitionSpec()
    sums, entries = jax.shard_map(on_device, mesh=line, in_specs=split, out_specs=whole, check_vma=False)(numbers)
    return sums, jax.tree.map(lambda entry: entry.reshape(-1, *entry.shape[2:])[:count], entries)


def cores() -> int:
    """The threads to use: the cores that this process may run on, up to the number that Python can keep busy."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


def in_threads(work: Callable[..., T], tasks: Sequence[tuple[Any, ...]]) -> Iterator[T]:
    """Run small compiled tasks on all cores, since XLA gives each only one. Results come in order.

    That also lets the programs of a first fit compile side by side.
    """
    if len(tasks) < 2:
        yield from (work(*task) for task in tasks)
        return
    # A thread also waits for Python's lock and for XLA, so one more keeps the cores busy.
    device, workers = jax.config.jax_default_device, cores() + 1

    def run(first: int) -> list[T]:
        # JAX's settings are local to a thread.
        with computing(), jax.default_device(device), np.errstate(all="ignore"):
            return [work(*task) for task in tasks[first : first + length]]

    length = int(np.clip(len(tasks) // (2 * workers), 1, _LONGEST_RUN))
    pool = _pool(os.getpid(), workers)
    with blas_threads_at_most(max(cores() // 2, 1)):
        for results in in_order((pool.submit(run, first) for first in range(0, len(tasks), length)), 2 * workers):
            yield from results


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """Starting threads anew would take half of a small pass. A forked process has none of its parent's."""
    return ThreadPoolExecutor(workers, "censjax")


def in_order(tasks: Iterator[Future[T]], ahead: int) -> Iterator[T]:
    """Results in the order of their tasks, with only so many tasks started ahead."""
    queue = deque(islice(tasks, ahead))
    try:
        while queue:
            yield queue.popleft().result()
            queue.extend(islice(tasks, 1))
    finally:
        for task in queue:
            task.cancel()


def sum_over_hosts(values: np.ndarray) -> np.ndarray:
    """Every host adds the same terms in the same order, so that all go on to take the same decisions."""
    with computing():
        return multihost_utils.process_allgather(np.asarray(values, dtype=float)).sum(axis=0)


def gather_from_hosts(value: Any) -> list[Any]:
    """Each host's small Python object. The hosts of one job trust each other."""
    data = np.frombuffer(pickle.dumps(value), dtype=np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]

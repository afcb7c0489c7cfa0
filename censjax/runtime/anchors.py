"""Shares SEL's anchors among threads or devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace, on_accelerator, to_numpy
from censjax.core.sel.neighbours import Neighbourhoods
from censjax.core.sel.problem import SELProblem
from censjax.runtime.devices import cores, in_threads, scan_in_shards

T = TypeVar("T")
_PAIRS_PER_THREAD = 300_000
_MAX_THREADS = 8


@dataclass(frozen=True)
class OverDevices:
    """A `Neighbourhoods.scan` for the "local" devices or for "all", each of which has every row."""

    devices: str

    def __call__(self, scan: Callable[[Array], tuple[Any, Any]], count: int) -> tuple[Any, Any]:
        return scan_in_shards(scan, count, self.devices)


class ThreadedProblem(SELProblem):
    """Under the Python driver, each core takes a share of the anchors."""

    __slots__ = ()

    def over_anchors(self, function: Callable[..., T], params: Array, *arguments: Any, effort: float = 0.2) -> T:
        count = self._threads(params, effort)
        if count == 1:
            return function(self.near, *arguments)
        tasks = [(function, self.near, number, count, *arguments) for number in range(count)]
        shares = in_threads(lambda *task: to_numpy(_share(*task)), tasks)
        # An anchor outside a share has zeros there, and counts as solved.
        return jax.tree.map(lambda *parts: np.all(parts, axis=0) if parts[0].dtype == bool else sum(parts), *shares)

    def _threads(self, params: Array, effort: float) -> int:
        if namespace(params) is jnp or on_accelerator() or self.near.scan:
            return 1
        tiles = np.asarray(self.near.runs)[1]
        work = effort * tiles.sum() * np.prod(self.near.tile)
        return max(1, min(int(work) // _PAIRS_PER_THREAD, cores(), int(np.count_nonzero(tiles)), _MAX_THREADS))


@partial(jax.jit, static_argnums=0)
def _share(function: Callable[..., T], near: Neighbourhoods, number: Array, count: Array, *arguments: Any) -> T:
    return function(near.share(number, count), *arguments)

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
from censjax.runtime.programs import Program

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
        if namespace(params) is jnp:
            return function(self.near, *arguments)
        return shared_out(function, self.near, *arguments, effort=effort)


def shared_out(function: Callable[..., T], near: Neighbourhoods, *arguments: Any, effort: float = 0.2) -> T:
    """`SELProblem.over_anchors` for the Python driver."""
    if on_accelerator() or near.scan:
        return function(near, *arguments)
    tiles = np.asarray(near.runs)[1]
    work = effort * tiles.sum() * np.prod(near.tile)
    count = min(int(work) // _PAIRS_PER_THREAD, cores(), int(np.count_nonzero(tiles)), _MAX_THREADS)
    if count <= 1:
        # A program that queued behind this one would run on XLA's thread, where a user's callback loses its 64 bits.
        return jax.block_until_ready(_kept_share(function, near, 0, 1, *arguments))
    tasks = [(function, near, number, count, *arguments) for number in range(count)]
    shares = in_threads(lambda *task: to_numpy(_kept_share(*task)), tasks)
    # An anchor outside a share has zeros there, and counts as solved.
    return jax.tree.map(lambda *parts: np.all(parts, axis=0) if parts[0].dtype == bool else sum(parts), *shares)


@partial(jax.jit, static_argnums=0)
def _share(function: Callable[..., T], near: Neighbourhoods, number: Array, count: Array, *arguments: Any) -> T:
    return function(near.share(number, count), *arguments)


# A user's moment function never enters these programs: they take its values and its Jacobian.
_kept_share = Program(_share, 1)

"""Simulates and fits a chunk of replications: in one compiled program as far as JAX can trace them."""

import os
import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from numbers import Real
from typing import Any

import cloudpickle
import jax
import numpy as np

from censjax.core.arrays import Array, on_accelerator, to_numpy
from censjax.core.jaxprs import depends_on
from censjax.core.user_functions import Fingerprinted
from censjax.errors import OptionError
from censjax.inputs.snapshot import snapshot
from censjax.runtime.forks import computing
from censjax.simulate.designs import Estimator
from censjax.simulate.records import Records, record_of
from censjax.simulate.untraced import IGNORED_KEY, fit_each, require_keyed

# A fit's temporary arrays take about this many times the memory of its sample.
_WORKSPACE = 100
_CPU_CHUNK = 32


def replication_key(seed: Array, replication: Array) -> Array:
    """The random key of one replication. It depends on nothing else."""
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), replication)


@dataclass(frozen=True)
class Plan:
    """What JAX can trace.

    Attributes:
        parameters: those of the design that are arguments of the program. The others are compiled into it.
        size: the numbers in a sample, or None if the design cannot be traced.
    """

    parameters: tuple[str, ...] = ()
    estimators: tuple[str, ...] = ()
    size: int | None = None


@dataclass(frozen=True)
class Program:
    """Everything that a worker needs.

    Attributes:
        names: the terms of the truth.
        chunk: the replications in one call, or None to size it to the device's memory.
        point: the design's parameters.
        sharers: how many workers may be using one device.
        known: the plans and compiled programs, which the points of a grid share.
    """

    simulate: Callable[..., Any]
    estimators: Mapping[str, Estimator]
    names: tuple[str, ...]
    seed: int
    chunk: int | None
    reps: int
    point: Mapping[str, Any] = field(default_factory=dict)
    sharers: int = 1
    known: dict[Any, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def plan(self) -> Plan:
        with computing():
            numbers = [name for name, v in self.point.items() if isinstance(v, Real) and not isinstance(v, bool)]
            free = tuple(name for name in numbers if self._traced_draw((name,)))
            return self._once(("plan", free), free, partial(self._planned, free))

    @property
    def untraced(self) -> dict[str, Estimator]:
        return {name: own for name, own in self.estimators.items() if name not in self.plan.estimators}

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The replications in a chunk, and how many of them run side by side under `vmap`."""
        needed, wide = _WORKSPACE * 8 * (self.plan.size or 1), on_accelerator() and not self.untraced
        budget = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**32) // 2
        budget //= self.sharers if on_accelerator() else 1
        fitting = int(np.clip(budget // needed, 1, 2**14 if wide else _CPU_CHUNK))
        chunk = min(self.chunk or fitting, self.reps)
        # Lanes wait for the slowest of them and skip no work, which on a CPU costs more than they gain.
        widest = min(fitting, chunk) if on_accelerator() else 1
        return chunk, max(lanes for lanes in range(1, widest + 1) if chunk % lanes == 0)

    def run(self, first: int, device: Any = None) -> Records:
        """One chunk, from replication `first` on."""
        count, records = min(self.shape[0], self.reps - first), dict[str, Any]()
        with computing():
            samples: Iterator[Any] = map(self._draw, range(first, first + count))
            if self.plan.size is not None:
                records, drawn = self._compiled(*jax.device_put(self._arguments(first), device))
                samples = self._each_sample(drawn, first, count)
            return to_numpy(records) | (fit_each(self.untraced, samples, self.names) if self.untraced else {})

    def _draw(self, replication: Array, seed: Array = None, free: Mapping[str, Array] | None = None) -> Any:
        key = replication_key(self.seed if seed is None else seed, replication)
        return self.simulate(key, **{**self.point, **(free or {})})

    def _free(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {name: np.asarray(self.point[name]) for name in names}

    def _once(self, key: tuple[Any, ...], free: tuple[str, ...], compute: Callable[[], Any]) -> Any:
        """Share a result among the points that differ only in the values of the `free` parameters."""
        # Holding a value keeps its id from being used again.
        fixed = {name: type(value) if name in free else value for name, value in self.point.items()}
        key += tuple((type(v), v) if isinstance(v, Real | str) else id(v) for v in fixed.values())
        if key not in self.known:
            self.known[key] = compute(), fixed
        return self.known[key][0]

    def _traced_draw(self, free: tuple[str, ...]) -> Any:
        """The design's program, or None. A fault of its own is raised when it then runs in Python."""

        def arrays(*given: Any) -> list[Array]:
            return [leaf for leaf in jax.tree.leaves(self._draw(*given)) if isinstance(leaf, jax.core.Tracer)]

        try:
            return jax.make_jaxpr(arrays)(np.asarray(0), np.asarray(0), self._free(free))
        except Exception:
            return None

    def _planned(self, free: tuple[str, ...]) -> Plan:
        if (design := self._traced_draw(free)) is None:
            require_keyed(self._draw)
            return Plan()
        if not depends_on(design, 0):
            raise OptionError(IGNORED_KEY)

        def traces(estimator: Estimator) -> bool:
            try:
                jax.make_jaxpr(lambda *given: estimator(self._draw(*given)) is None)(0, 0, self._free(free))
            except Exception:
                return False
            return True

        traced = tuple(name for name, estimator in self.estimators.items() if traces(estimator))
        return Plan(free, traced, sum(aval.size for aval in design.out_avals))

    def _arguments(self, first: int) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        return np.asarray(self.seed), np.arange(first, first + self.shape[0]), self._free(self.plan.parameters)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        """Gives the traced estimators' records and, if others need them, the samples' arrays."""

        def draw(seed: Array, free: dict[str, Array], replication: Array) -> list[Array]:
            leaves = jax.tree.leaves(self._draw(replication, seed, free))
            return [leaf if isinstance(leaf, jax.core.Tracer) else None for leaf in leaves]

        def fit(seed: Array, free: dict[str, Array], drawn: list[Array]) -> Records:
            # The rest of this draw is never run.
            sample = _with_constants(drawn, self._draw(0, seed, free))
            return {name: record_of(name, self.estimators[name](sample), self.names) for name in self.plan.estimators}

        def run(seed: Array, numbers: Array, free: dict[str, Array]) -> tuple[Records, list[Array]]:
            # In one loop, XLA would draw a sample again for each of its uses.
            each = partial(jax.lax.map, batch_size=self.shape[1])
            drawn = each(partial(draw, seed, free), numbers)
            return each(partial(fit, seed, free), drawn), drawn if self.untraced else []

        def traced() -> Fingerprinted:
            return _shared(Fingerprinted.of(run, *self._arguments(0)))

        return self._once(("program", self.shape), self.plan.parameters, traced)

    def _each_sample(self, drawn: list[Array], first: int, count: int) -> Iterator[Any]:
        examples: list[Any] = []
        jax.eval_shape(lambda seed, free: examples.append(self._draw(0, seed, free)), *self._arguments(first)[::2])
        keys = [leaf is not None and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in drawn]
        drawn = [leaf if is_key else to_numpy(leaf) for leaf, is_key in zip(drawn, keys, strict=True)]
        for place in range(count):
            yield _with_constants([None if leaf is None else leaf[place] for leaf in drawn], examples[0])

    def packed(self) -> bytes:
        """The program for `run_packed`. It serves every point of a grid."""
        # cloudpickle would send a module's function by name, without the variables that it reads.
        frozen = replace(self, simulate=snapshot(self.simulate), estimators=snapshot(self.estimators), known={})
        try:
            # With a token, no worker takes it for an earlier run's, whose callbacks may have given other numbers.
            return cloudpickle.dumps((frozen, secrets.token_bytes()))
        except (TypeError, pickle.PicklingError) as error:
            raise OptionError(f"The design and estimators cannot be sent to the executor: {error}") from error


def _with_constants(drawn: list[Array], example: Any) -> Any:
    """A sample from its random arrays. Its constants, such as a count of cells, stay as the design gave them."""
    leaves, structure = jax.tree.flatten(example)
    return jax.tree.unflatten(structure, [own if new is None else new for new, own in zip(drawn, leaves, strict=True)])


@lru_cache(maxsize=16)
def _shared(program: Fingerprinted) -> Fingerprinted:
    """The first program that computed the same thing, which is already compiled."""
    return program


def share_devices() -> None:
    """Keep a process that has not used its GPU yet from reserving most of that memory, which its peers need too."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def run_packed(packed: bytes, cell: bytes, first: int) -> Records:
    """Run a chunk in a worker, which compiles the program once. `cell` holds the point, names and chunk size."""
    share_devices()
    return _at(packed, cell).run(first)


@lru_cache(maxsize=2)
def _at(packed: bytes, cell: bytes) -> Program:
    return replace(_unpacked(packed), **cloudpickle.loads(cell))


@lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> Program:
    return cloudpickle.loads(packed)[0]

"""The compiled program that simulates and fits a chunk of replications."""

import pickle
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from censjax.core.arrays import Array, on_accelerator, to_numpy
from censjax.core.solve.newton import Status
from censjax.core.user_functions import Fingerprinted
from censjax.errors import OptionError
from censjax.inputs.snapshot import snapshot
from censjax.runtime.forks import computing
from censjax.simulate.designs import Estimator

Records = dict[str, dict[str, np.ndarray]]
"""By estimator, arrays with one entry a replication: `estimates`, `errors`, `status` and any profile sets."""

# A fit's temporary arrays take about this many times the memory of its sample.
_WORKSPACE = 100
_CPU_CHUNK = 32


def replication_key(seed: Array, replication: Array) -> Array:
    """The random key of one replication. It depends on nothing else."""
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), replication)


@dataclass(frozen=True)
class Program:
    """Everything that a worker needs.

    Attributes:
        names: the coefficients that each estimator must return.
        chunk: the replications in one call, or None to size it to the device's memory.
    """

    simulate: Callable[[Array], Any]
    estimators: Mapping[str, Estimator]
    names: tuple[str, ...]
    seed: int
    chunk: int | None
    reps: int

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The replications in a chunk, and how many of them run side by side under `vmap`."""
        with computing():
            sample = jax.eval_shape(lambda key: self.simulate(key), replication_key(0, 0))
        needed = _WORKSPACE * 8 * max(sum(leaf.size for leaf in jax.tree.leaves(sample)), 1)
        budget = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**32) // 2
        fitting = int(np.clip(budget // needed, 1, 2**14 if on_accelerator() else _CPU_CHUNK))
        chunk = min(self.chunk or fitting, self.reps)
        # Lanes wait for the slowest of them and skip no work, which on a CPU costs more than they gain.
        widest = min(fitting, chunk) if on_accelerator() else 1
        return chunk, max(lanes for lanes in range(1, widest + 1) if chunk % lanes == 0)

    def run(self, first: int, device: Any = None) -> Records:
        """One chunk, from replication `first` on."""
        with computing():
            return to_numpy(self._compiled(*jax.device_put(self._arguments(first), device)))

    def _arguments(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.seed), np.arange(first, first + self.shape[0])

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        def draw(seed: Array, replication: Array) -> Any:
            return self.simulate(replication_key(seed, replication))

        def fit(seed: Array, drawn: Any) -> Records:
            # A sample's constants, such as a count of cells, must stay static. The rest of this draw is never run.
            sample = jax.tree.map(lambda a, b: a if isinstance(b, jax.core.Tracer) else b, drawn, draw(seed, 0))
            return {name: self._record(name, estimator(sample)) for name, estimator in self.estimators.items()}

        def run(seed: Array, numbers: Array) -> Records:
            # In one loop, XLA would draw a sample again for each of its uses.
            each = partial(jax.lax.map, batch_size=self.shape[1])
            return each(partial(fit, seed), each(partial(draw, seed), numbers))

        return _shared(Fingerprinted.of(run, *self._arguments(0)))

    def _record(self, name: str, fit: Any) -> dict[str, Array]:
        params = getattr(fit, "coef", getattr(fit, "params", fit))
        estimates = ravel_pytree(params)[0].astype(float)
        if len(estimates) != len(self.names):
            raise OptionError(f"{name!r} returns {len(estimates)} estimates, but truth has {len(self.names)}.")
        order = np.arange(len(estimates))
        if isinstance(params, Mapping):
            # JAX sorts a dict's keys, so its entries are matched to the truth by name.
            flat = [
                key if jnp.size(params[key]) == 1 else f"{key}[{i}]"
                for key in sorted(params)
                for i in range(jnp.size(params[key]))
            ]
            if sorted(flat) != sorted(self.names):
                raise OptionError(f"{name!r} returns {', '.join(flat)}, so truth must have those names.")
            order = np.array([flat.index(term) for term in self.names])
        status = getattr(fit, "status", jnp.where(getattr(fit, "converged", True), 0, Status.TOO_MANY_STEPS.value))
        record = {
            "estimates": estimates[order],
            "errors": jnp.sqrt(jnp.diagonal(fit.cov))[order] if hasattr(fit, "cov") else estimates * jnp.nan,
            "status": jnp.where((status == 0) & ~jnp.isfinite(estimates).all(), Status.NOT_FINITE.value, status),
        }
        sets = getattr(fit, "sets", None)
        if sets is None:
            return record
        return record | sets._asdict() | {"coefficients": jnp.asarray(np.argsort(order))[sets.coefficients]}

    def packed(self) -> bytes:
        """The program for `run_packed`, with its chunk size settled here so that every worker agrees."""
        # cloudpickle would send a module's function by name, without the variables that it reads.
        frozen = replace(
            self, simulate=snapshot(self.simulate), estimators=snapshot(self.estimators), chunk=self.shape[0]
        )
        try:
            # With a token, no worker takes it for an earlier run's, whose callbacks may have given other numbers.
            return cloudpickle.dumps((frozen, secrets.token_bytes()))
        except (TypeError, pickle.PicklingError) as error:
            raise OptionError(f"The design and estimators cannot be sent to the executor: {error}") from error


@lru_cache(maxsize=4)
def _shared(program: Fingerprinted) -> Fingerprinted:
    """The first program that computed the same thing, which is already compiled."""
    return program


def run_packed(packed: bytes, first: int) -> Records:
    """Run a chunk in a worker, which compiles the program once."""
    return _unpacked(packed).run(first)


@lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> Program:
    return cloudpickle.loads(packed)[0]

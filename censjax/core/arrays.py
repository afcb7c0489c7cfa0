"""Lets one piece of small-matrix code run traced in JAX or at once in NumPy.

Solvers do little arithmetic of their own. Given JAX arrays they become part of a compiled program;
given NumPy arrays they run in Python around compiled passes over the data, and cost no compilation.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from censjax.errors import PrecisionError

# A JAX or NumPy array. The two share no static type.
Array: TypeAlias = Any
T = TypeVar("T")

CACHED_ROWS = 4096
"""Rows to a block on a CPU. One size fits the cache, and serves every sample with one compilation."""

ACCELERATED_ROWS = 2**20
"""The most rows to a block on an accelerator."""


def require_x64() -> None:
    """Refuse to run in 32-bit mode, where JAX would truncate the data in silence."""
    if not jax.config.read("jax_enable_x64"):
        raise PrecisionError(
            'censjax.core needs 64-bit floats. Call jax.config.update("jax_enable_x64", True) '
            "before you make any arrays."
        )


def namespace(*trees: Any) -> Any:
    """Return `jax.numpy` if any leaf is a JAX array, and `numpy` otherwise."""
    leaves = jax.tree.leaves(trees)
    # JAX's own test is slow, and a small fit makes it thousands of times.
    return jnp if any(type(leaf) is not np.ndarray and isinstance(leaf, jax.Array) for leaf in leaves) else np


def is_traced(*trees: Any) -> bool:
    """Whether any leaf has no value yet, as under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def safe_root(values: Array) -> Array:
    """The square root, with a derivative of zero at zero, as the weight of a dropped row needs."""
    if not is_traced(values):
        return values**0.5
    return jnp.where(values > 0, jnp.sqrt(jnp.where(values > 0, values, 1.0)), 0.0)


def repeat(xp: Any, going: Callable[[T], Array], step: Callable[[T], T], state: T, most: int) -> T:
    """As `loop`, for at most so many steps. Unlike that, it can be differentiated in reverse mode."""
    if xp is np:
        for _ in range(most):
            state = step(state) if going(state) else state
        return state

    def turn(state: T, _: None) -> tuple[T, None]:
        needed = going(state)
        return jax.lax.cond(in_any_lane(needed), lambda: choose(needed, step(state), state), lambda: state), None

    return jax.lax.scan(jax.checkpoint(turn), state, length=most)[0]


def loop(xp: Any, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """Apply `step` while `going` holds."""
    if xp is jnp:
        return jax.lax.while_loop(going, step, state)
    # Like compiled code, a solver looks for NaN and inf in its results and needs no warning of them.
    with np.errstate(all="ignore"):
        while going(state):
            state = step(state)
    return state


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """Pick one of two pytrees by a scalar condition."""
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return if_true if condition else if_false


@jax.custom_batching.custom_vmap
def in_any_lane(condition: Array) -> Array:
    """A scalar condition that under `vmap` holds for the whole batch if it holds in one lane.

    A branch on it stays a branch. One on a batched condition runs both sides, and has no reverse mode
    inside a derivative rule.
    """
    return condition


@in_any_lane.def_vmap
def _in_any_lane_batched(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_any_lane(condition.any()), False


def computed_once(condition: Array, compute: Callable[[], T]) -> T:
    """Keep XLA from fusing `compute` into, and so repeating it for, each use of its results.

    A branch is the one barrier that XLA keeps on the CPU. The results are NaN unless `condition` holds, which must
    depend on the data so that the compiler cannot remove the branch.
    """
    compute = jax.jit(compute)

    def blank() -> T:
        return jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.nan), jax.eval_shape(compute))

    return jax.lax.cond(in_any_lane(condition), compute, blank)


def add_at(totals: Array, ids: Array, values: Array) -> Array:
    """Add column j of `values` to column `ids[j]` of `totals`, which must not be used afterwards."""
    if namespace(totals, ids, values) is jnp:
        return jnp.asarray(totals).at[:, ids].add(values)
    # NumPy's fast path for this takes one dimension at a time.
    for total, value in zip(totals, values, strict=True):
        np.add.at(total, ids, value)
    return totals


def to_numpy(tree: T) -> T:
    """Bring a pytree of arrays to the host."""
    return jax.tree.map(np.asarray, tree)


def fetched(tree: T) -> T:
    """Bring small results to the host, unless they are traced."""
    return tree if is_traced(tree) or namespace(tree) is np else jax.tree.map(np.array, tree)


def like(params: Array, result: T) -> T:
    """Bring a result to the host if the parameters are there."""
    return result if namespace(params) is jnp else to_numpy(result)


def block_rows(rows: int) -> int:
    """The most rows to a block of a compiled program."""
    return min(ACCELERATED_ROWS, max(CACHED_ROWS, rows)) if on_accelerator() else CACHED_ROWS


def on_accelerator() -> bool:
    """Whether computations go to a GPU or TPU, which want far larger blocks than a CPU's cache."""
    device = jax.config.jax_default_device
    return getattr(device, "platform", device or jax.default_backend()) != "cpu"

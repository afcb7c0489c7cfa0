"""First-order solvers from optax and jaxopt, as alternatives to Newton's method."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.errors import OptionError

Solver: TypeAlias = Any
"""'newton', 'lbfgs', an optax optimiser, or a jaxopt solver or solver class."""

_MAX_STEPS = 5000
_TOLERANCE = 1e-7


def check_solver(solver: Solver) -> None:
    known = solver in ("newton", "lbfgs") if isinstance(solver, str) else hasattr(solver, "update")
    if not known:
        raise OptionError(f'solver must be "newton", "lbfgs", an optax optimiser or a jaxopt solver, not {solver!r}.')


def approach(solver: Solver, objective: Any, start: Array, memory: Any, rows: Array) -> Array:
    """Run a solver on the mean loss, in internal units, until its gradient vanishes or it runs out of steps.

    Newton's method then starts from the result. It confirms the maximum, or finishes what the solver
    left, and supplies the Hessian for the errors. So every solver ends at the same tolerance.

    Args:
        objective: a pytree that can be called as a `newton.Objective` under `jit`.
    """
    check_solver(solver)
    if isinstance(solver, str) and solver == "newton":
        return start
    return namespace(start).asarray(_approach(objective, start, memory, rows, solver=solver))


@partial(jax.jit, static_argnames="solver")
def _approach(objective: Any, start: Array, memory: Any, rows: Array, *, solver: Solver) -> Array:
    @jax.custom_jvp
    def loss(params: Array) -> Array:
        return -objective(params, memory).value / rows

    @loss.defjvp
    def loss_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        found = objective(primals[0], memory)
        return -found.value / rows, -found.gradient @ tangents[0] / rows

    if hasattr(solver, "run"):
        bound = solver(fun=loss) if isinstance(solver, type) else dataclasses.replace(solver, fun=loss)
        end = bound.run(start).params
    else:
        end = _run_optax(solver, loss, start)
    # A step size that is too long for the problem must not lose the fit.
    return jnp.where(loss(end) <= loss(start), end, start)


def _run_optax(solver: Solver, loss: Callable[[Array], Array], start: Array) -> Array:
    # optax takes a third of a second to import, which the default solver should not pay.
    import optax

    optimiser = optax.with_extra_args_support(optax.lbfgs() if isinstance(solver, str) else solver)

    def step(carry: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        params, state, _, count = carry
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradient, state, params, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(params, updates), state, jnp.abs(gradient).max(), count + 1

    first = (start, optimiser.init(start), jnp.asarray(jnp.inf), jnp.asarray(0))
    return jax.lax.while_loop(lambda carry: (carry[2] > _TOLERANCE) & (carry[3] < _MAX_STEPS), step, first)[0]

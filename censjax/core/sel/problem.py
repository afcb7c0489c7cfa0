"""A SEL objective: moments, their data and the neighbourhoods, with the search for its maximum."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, like, loop, namespace
from censjax.core.sel.derivatives import (
    Memory,
    exact_scores,
    first_multipliers,
    pilot_derivatives,
    sel_derivatives,
    sel_scores,
)
from censjax.core.sel.missing import Missing
from censjax.core.sel.multipliers import moment_scale
from censjax.core.sel.neighbours import Neighbourhoods, local_means, with_mass
from censjax.core.solve.newton import Derivatives, Solution, Status, maximise, maximise_sum
from censjax.core.solve.solvers import Solver, approach

T = TypeVar("T")


class LinearMoments(NamedTuple):
    """ρ = outcome - θ'regressors, with (N,) and (p, N) already transformed and in sorted order."""

    outcome: Array
    regressors: Array

    def __call__(self, params: Array) -> Array:
        return (self.outcome - params @ self.regressors)[None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowMoments:
    """A user's moment function, at the flat parameters `origin + basis @ θ`. With no θ, at `origin`.

    Attributes:
        moment: maps flat parameters, one row of `data` and `constants` to a scalar or a vector.
        order: the neighbourhoods' order of the rows.
        reverse: differentiate in reverse mode, which costs p and not p² a row, but unlike forward mode lets a NaN
            through from the unused side of a `where`.
    """

    moment: Callable[..., Array] = field(metadata={"static": True})
    constants: tuple[Array, ...]
    data: Any
    order: Array
    missing: Missing | None
    origin: Array
    basis: Array = None
    reverse: bool = field(default=False, metadata={"static": True})

    def flat(self, params: Array | None) -> Array:
        if params is None:
            return self.origin
        return self.origin + (params if self.basis is None else self.basis @ params)

    def unsorted(self, params: Array | None = None) -> Array:
        """The moments g (q, n), before any transformation."""
        return self._over_rows(self._of_row, params)

    def __call__(self, params: Array | None = None) -> Array:
        return self._arranged(self.unsorted(params))

    def jacobian(self, params: Array) -> Array:
        """(q, p, N)."""
        differentiate = jax.jacrev if self.reverse else jax.jacfwd
        slopes = self._over_rows(differentiate(self._of_row), params)
        return self._arranged(slopes if self.basis is None else self.basis.T @ slopes)

    def _of_row(self, flat: Array, row: Any) -> Array:
        parts = jax.tree.leaves(self.moment(flat, row, *self.constants))
        return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=float)

    def _over_rows(self, function: Callable[[Array, Any], Array], params: Array | None) -> Array:
        data = self.data
        if self.missing is not None:
            # A complete row stands in for the others, so that NaN cannot reach a gradient.
            seen = self.missing.observed > 0
            stand_in = jnp.where(seen, jnp.arange(len(seen)), jnp.argmax(seen))
            data = jax.tree.map(lambda column: jnp.asarray(column)[stand_in], data)
        return jax.vmap(partial(function, self.flat(params)), out_axes=-1)(data)

    def _arranged(self, values: Array) -> Array:
        transformed = values if self.missing is None else self.missing.transform(values)
        return jnp.take(transformed, self.order, axis=-1, mode="clip")


Moments = LinearMoments | RowMoments


@jax.jit
def linearise(moments: Moments, params: Array) -> tuple[Array, Array]:
    """The moments (q, N) and their Jacobian (q, p, N)."""
    if isinstance(moments, LinearMoments):
        return moments(params), -moments.regressors[None]
    return moments(params), moments.jacobian(params)


unsorted_moments = jax.jit(RowMoments.unsorted)


@jax.jit
def _curvature(moments: Moments, params: Array, pull: Array) -> Array:
    return jax.hessian(lambda params: (pull * moments(params)).sum())(params)


@jax.jit
def _scale(moments: Moments, near: Neighbourhoods, params: Array) -> Array:
    return moment_scale(near, moments(params))


class SELProblem(NamedTuple):
    """An objective for either driver: its results are NumPy arrays if the parameters are."""

    moments: Moments
    near: Neighbourhoods

    def __call__(self, params: Array, memory: Memory) -> Derivatives:
        found, pull = self.over_anchors(
            sel_derivatives, params, *linearise(self.moments, params), params, memory, effort=1.0
        )
        # These two are no sums over the anchors.
        found = found._replace(memory=found.memory._replace(params=params, scale=memory.scale))
        if not isinstance(self.moments, LinearMoments):
            found = found._replace(hessian=found.hessian + _curvature(self.moments, params, pull))
        # The warm start stays where it is.
        return like(params, found._replace(memory=None))._replace(memory=found.memory)

    def over_anchors(self, function: Callable[..., T], params: Array, *arguments: Any, effort: float = 0.2) -> T:
        """Run a function of the neighbourhoods whose results add up over the anchors, so that they may be shared out.

        Its `effort` is its cost for each pair of an anchor and a row, beside that of the derivatives.
        """
        return function(self.near, *arguments)

    def scores(self, params: Array, extra: Array = 0.0, memory: Memory | None = None) -> Array:
        """(p, N) in sorted order. Given the `memory` of the solution, they hold for a wrong model too."""
        function, solved = (sel_scores, ()) if memory is None else (exact_scores, (memory,))
        return like(params, self.over_anchors(function, params, *linearise(self.moments, params), *solved, extra))

    def reweighted(self, factors: Array) -> "SELProblem":
        """Multiply the rows' weights by `factors` (n,). π and μ stay, since ρ does not feel small changes in them."""
        factors = self.near.arrange(factors)
        outer = self.near.anchors.weights * local_means(self.near, factors)
        near = with_mass(self.near, self.near.rows.mass * factors)
        return self._replace(near=replace(near, anchors=near.anchors._replace(weights=outer)))

    def pilot(self, start: Array) -> Array:
        """A consistent estimate that a poor start can reach. The moments are rescaled until their size settles."""
        xp = namespace(start)
        if isinstance(self.moments, LinearMoments):
            found = self._pilot_derivatives(start, np.ones(1))
            return start + xp.linalg.pinv(-found.hessian, rtol=1e-13, hermitian=True) @ found.gradient

        def search(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            params, scale, _, rounds = state

            def objective(params: Array, last: tuple[Array, Array]) -> Derivatives:
                found, (damping, before) = self._pilot_derivatives(params, scale), last
                # Marquardt's damping, which fades step by step, keeps a parameter whose effect is
                # shrinking, as in exp(), from leaping onto a plateau. If no effect changes, there is no such risk.
                sizes = -xp.diagonal(found.hessian)
                fading = xp.where((xp.abs(sizes - before) <= 1e-9 * sizes).all(), 1e-4, 0.3)
                damping = xp.where(damping > 0, fading * damping, sizes)
                return found._replace(hessian=found.hessian - xp.diag(damping), memory=(damping, sizes))

            params = maximise(objective, params, (xp.zeros_like(start),) * 2, tolerance=1e-6, radius=1.0).params
            rescaled = like(start, _scale(self.moments, self.near, params))
            return params, rescaled, (xp.abs(xp.log(rescaled / scale)) > 1).any(), rounds + 1

        state = (start, like(start, _scale(self.moments, self.near, start)), xp.asarray(True), xp.asarray(0))
        return loop(xp, lambda state: state[2] & (state[3] < 20), search, state)[0]

    def _pilot_derivatives(self, params: Array, scale: Array) -> Derivatives:
        return like(params, self.over_anchors(pilot_derivatives, params, *linearise(self.moments, params), scale))

    def centred_at(self, params: Array) -> "SELProblem":
        """Change a moment function's parameters so that `params` is zero and the Jacobian there is orthonormal."""
        assert isinstance(self.moments, RowMoments)
        xp, moments = namespace(params), self.moments
        scale = like(params, _scale(moments, self.near, params))
        slopes = like(params, linearise(moments, params)[1]) / scale[:, None, None]
        mass = xp.asarray(self.near.rows.mass)
        stacked = xp.moveaxis(slopes * xp.sqrt(mass / mass.sum()), 1, 0).reshape(len(params), -1)
        norms = xp.linalg.norm(stacked, axis=1)
        # The ridge keeps an unidentified direction finite and flat, for `solve` to report.
        ridge = xp.diag(xp.where(norms > 0, 1e-9 * norms, 1.0))
        basis = xp.linalg.inv(xp.linalg.qr(xp.concatenate([stacked.T, ridge]), mode="r"))
        basis = basis if moments.basis is None else xp.asarray(moments.basis) @ basis
        return self._replace(moments=replace(moments, origin=moments.flat(params), basis=basis))

    def solve(self, start: Array, solver: Solver = "newton") -> Solution:
        """Maximise from a start near the optimum, in parameters that have a common scale."""
        xp = namespace(start)
        guess = self.over_anchors(first_multipliers, start, linearise(self.moments, start)[0])
        (moments, anchors), scale = guess.shape, _scale(self.moments, self.near, start)
        memory = Memory(start, guess, xp.zeros((moments, len(start), anchors)), scale, xp.zeros(anchors, dtype=bool))
        rows = xp.asarray(self.near.anchors.weights).sum()
        start = approach(solver, self, start, memory, rows)
        solution = maximise_sum(self.__call__, start, memory, rows, max_steps=100)
        return self.judged(solution)

    def judged(self, solution: Solution) -> Solution:
        """Withdraw convergence that rests on the continuation, on failed inner solves or on a flat objective."""
        xp = namespace(solution.params)
        found = solution.derivatives
        cause = xp.where(xp.asarray(found.memory.solved).all(), Status.OUTSIDE_HULL.value, Status.INNER_FAILED.value)
        curvature = xp.linalg.eigvalsh(xp.nan_to_num(-found.hessian))
        flat = xp.abs(curvature).min() <= 1e-11 * curvature[-1]
        status = xp.where(found.exact, xp.where(flat, Status.NOT_IDENTIFIED.value, solution.status), cause)
        status = xp.where(solution.status == Status.NOT_FINITE.value, solution.status, status)
        return solution._replace(status=status).failing(curvature[0] < 0, Status.NOT_IDENTIFIED)

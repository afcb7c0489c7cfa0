"""Refits an estimate under each of a survey's replicate weights, in one batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, on_accelerator
from censjax.core.inference.sandwich import Replicates
from censjax.core.solve.newton import Solution
from censjax.inputs.traced.table import reweighted
from censjax.results.refit import Recipe, estimated
from censjax.results.resampling import likelihood_influence, reweighted_maximum
from censjax.results.surface import HostObjective, Surface
from censjax.runtime.forks import computing
from censjax.runtime.likelihood import Likelihood

Moves = Callable[[np.ndarray], np.ndarray]
"""Maps the relative changes (R, n) in the weights to the changes (R, k) in the estimates, which are NaN on failure."""

# A search ends once its step is a tenth of a typical replicate's move. That last step leaves a small part of itself.
_SETTLED = 1e-2
# But `maximise` takes a last step only if its square is below this, which a small sample's need not be.
_UNCHECKED = 1e-4
# So many rows at once, over all the lanes of a batch, fit a CPU's cache or fill an accelerator.
_CPU_ROWS, _ACCELERATOR_ROWS = 2**13, 2**24


def refitted_covariance(
    covariance: np.ndarray, influence: np.ndarray, replicates: Replicates, source: Moves | Surface | Recipe | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Puts the spread of the refits in place of its linear approximation, which `covariance` holds, with notes."""
    if source is None:
        return covariance, ("The errors apply the replicate weights to each row's influence, and not to refits.",)
    linear = replicates.changes @ influence.T
    with computing():
        if isinstance(source, Surface):
            moves = _climbed(source, replicates.changes, linear)
        else:
            moves = source(replicates.changes) if callable(source) else _estimated(source, replicates.changes)
    failed, notes = ~np.isfinite(moves).all(axis=1), tuple[str, ...]()
    if failed.any():
        notes = (
            f"{failed.sum()} of the {len(failed)} replicates could not be fitted, as when one lacks a rare category. "
            "A linear approximation stands in for them.",
        )
    moves = np.where(failed[:, None], linear, moves)
    return covariance - replicates.variance(linear) + replicates.variance(moves), notes


def _climbed(surface: Surface, changes: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Newton's method on the fit's own objective, from the linear approximation."""
    objective, best = surface.objective, surface.best
    if isinstance(objective, Likelihood):
        everything = replace(surface, jacobian=np.eye(len(best.params)))
        traced, steps = objective.stacked, changes @ likelihood_influence(everything, changes.shape[1]).T
    else:
        assert isinstance(objective, HostObjective)
        traced, steps = objective.on_device, np.linalg.solve(surface.jacobian, linear.T).T
    typical = abs(np.mean(np.sum(steps @ best.derivatives.hessian * steps, axis=1)))
    tolerance = np.clip(
        _UNCHECKED * np.linalg.eigvalsh(-best.derivatives.hessian)[0], _SETTLED**3 * typical, _SETTLED * typical
    )
    lanes = _lanes(changes) if best.derivatives.memory is None else 1
    found = _maxima(traced, best, changes, best.params + steps, tolerance, lanes=lanes, radius=surface.radius)
    return (np.asarray(found) - best.params) @ surface.jacobian.T


@partial(jax.jit, static_argnames=("lanes", "radius"))
def _maxima(
    objective: Any, best: Solution, changes: Array, starts: Array, tolerance: Array, *, lanes: int, radius: float
) -> Array:
    def refit(own: tuple[Array, Array]) -> Array:
        return reweighted_maximum(objective, best._replace(params=own[1]), 1 + own[0], tolerance, radius)

    return jax.lax.map(refit, (changes, starts), batch_size=lanes)


def _estimated(recipe: Recipe, changes: np.ndarray) -> np.ndarray:
    """Every step of the estimator again. Its regressions cannot take a negative weight, which counts as zero."""

    def estimates(arrays: Any, weights: Array, changes: Array) -> Array:
        def refit(own: Array) -> Array:
            survey = reweighted(replace(recipe.survey, clusters=None), weights * jnp.maximum(1 + own, 0.0))
            return estimated(recipe, arrays, survey).coefficients

        return jax.lax.map(refit, changes, batch_size=_lanes(changes) if on_accelerator() else None)

    # Measured from a refit under the fit's own weights, even a jackknife's small moves keep their digits.
    changes = np.vstack([np.zeros(changes.shape[1]), changes])
    found = np.asarray(jax.jit(estimates)(recipe.own(), recipe.survey.weights, changes))
    return found[1:] - found[0]


def _lanes(changes: np.ndarray) -> int:
    """The most replicates that suit the device at once and leave none over, which would be compiled apart."""
    count, rows = changes.shape
    most = max(1, (_ACCELERATOR_ROWS if on_accelerator() else _CPU_ROWS) // rows)
    return max(lanes for lanes in range(1, min(most, count) + 1) if count % lanes == 0)

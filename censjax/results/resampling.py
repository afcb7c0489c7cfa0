"""Row influence and bootstrap draws for a fitted result."""

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, add_at, on_accelerator
from censjax.core.inference.resampling import bootstrap
from censjax.core.inference.sandwich import Clusters, meat
from censjax.core.solve.newton import Solution, maximise
from censjax.errors import OptionError
from censjax.inputs.survey import Survey
from censjax.inputs.traced.table import reweighted
from censjax.results.refit import Recipe, estimated
from censjax.results.surface import HostObjective, Surface
from censjax.runtime.forks import computing
from censjax.runtime.likelihood import Likelihood


def likelihood_influence(surface: Surface, rows: int) -> np.ndarray:
    """(k, n) for a fit on the assembler."""
    assert isinstance(surface.objective, Likelihood)
    surface.objective.reduction.require_whole("Each row's influence")
    lever, influence = surface.jacobian @ surface.bread, np.zeros((len(surface.jacobian), rows))
    for scores, positions in surface.objective.scores(surface.best.params):
        influence = add_at(influence, positions, lever @ scores)
    return influence


def bootstrap_draws(
    source: Surface | Recipe | None,
    estimates: np.ndarray,
    errors: np.ndarray,
    influence: np.ndarray,
    survey: Survey,
    reps: int,
    seed: int,
) -> np.ndarray:
    """(reps, k) changes in the estimates. Without a source of refits, they follow the rows' influence."""
    if not isinstance(reps, Integral) or reps < 1:
        raise OptionError(f"reps must be a positive whole number, not {reps!r}.")
    if not isinstance(survey.clusters, Clusters | None):
        raise OptionError(
            "bootstrap() draws rows or clusters. It does not suit replicate weights or clusters in several ways."
        )
    rows = len(survey.weights)
    with computing():
        key = jax.random.key(seed)
        if source is None:
            moves = np.asarray(_linearised(influence, key, survey.clusters, reps=reps))
        elif not isinstance(source, Surface):
            moves = _estimated_again(source, key, reps) - estimates
        else:
            surface, objective = source, source.objective
            assert isinstance(objective, HostObjective | Likelihood)
            traced = objective.on_device if isinstance(objective, HostObjective) else objective.stacked
            refits = _refitted(traced, surface.best, key, survey.clusters, rows=rows, reps=reps, radius=surface.radius)
            moves = (np.asarray(refits) - surface.best.params) @ surface.jacobian.T
    if survey.is_sandwich:
        # Where the reported errors allow for leverage, so must the draws.
        moves = moves * errors / np.sqrt(np.diagonal(meat([(influence, slice(None))], survey.clusters)))
    return moves


def _estimated_again(recipe: Recipe, key: Array, reps: int) -> np.ndarray:
    def draws(arrays: Any, weights: Array, clusters: Clusters | None, key: Array) -> Array:
        def refit(factors: Array) -> Array:
            survey = reweighted(replace(recipe.survey, clusters=clusters), weights * factors)
            return estimated(recipe, arrays, survey).coefficients

        return bootstrap(refit, key, len(weights), reps, clusters, lanes=None if on_accelerator() else 1)

    return np.asarray(jax.jit(draws)(recipe.own(), recipe.survey.weights, recipe.survey.clusters, key))


@partial(jax.jit, static_argnames="reps")
def _linearised(influence: Array, key: Array, clusters: Clusters | None, *, reps: int) -> Array:
    return bootstrap(lambda factors: influence @ (factors - 1), key, influence.shape[1], reps, clusters)


@partial(jax.jit, static_argnames=("rows", "reps", "radius"))
def _refitted(
    objective: Any, best: Solution, key: Array, clusters: Clusters | None, *, rows: int, reps: int, radius: float
) -> Array:
    refit = partial(reweighted_maximum, objective, best, tolerance=1e-6, radius=radius)
    return bootstrap(refit, key, rows, reps, clusters, lanes=None if best.derivatives.memory is None else 1)


def reweighted_maximum(objective: Any, best: Solution, factors: Array, tolerance: Array, radius: float) -> Array:
    """The parameters under these factors (n,) on the weights, from `best` on. They are NaN if the search fails."""
    memory = best.derivatives.memory
    if memory is not None:
        # The multipliers belong to the old weights, so they are a start and no longer a solution.
        memory = memory._replace(solved=jnp.zeros_like(memory.solved))
    found = maximise(
        objective.reweighted(factors), best.params, memory, tolerance=tolerance, max_steps=60, radius=radius
    )
    return jnp.where(found.converged & found.derivatives.exact, found.params, jnp.nan)

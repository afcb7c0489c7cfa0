"""Row influence and bootstrap draws for a fitted result."""

from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, add_at
from censjax.core.inference.resampling import bootstrap
from censjax.core.inference.sandwich import Clusters, meat
from censjax.core.likelihood import Likelihood
from censjax.core.solve.newton import Solution, maximise
from censjax.core.stacked import StackedLikelihood
from censjax.errors import OptionError
from censjax.inputs.survey import Survey
from censjax.results.surface import HostObjective, Surface

if TYPE_CHECKING:
    from censjax.results.result import Coefficients


def likelihood_influence(surface: Surface, rows: int) -> np.ndarray:
    """(k, n) for a fit on the assembler."""
    assert isinstance(surface.objective, Likelihood)
    surface.objective.require_whole("Each row's influence")
    lever, influence = surface.jacobian @ surface.bread, np.zeros((len(surface.jacobian), rows))
    with jax.enable_x64(True):
        for scores, positions in surface.objective.scores(surface.best.params):
            influence = add_at(influence, positions, lever @ scores)
    return influence


def bootstrap_draws(
    surface: Surface | None, fitted: "Coefficients", influence: np.ndarray, survey: Survey, reps: int, seed: int
) -> np.ndarray:
    """(reps, k). Without a surface to refit, the draws move the estimates by the rows' influence."""
    if not isinstance(reps, Integral) or reps < 1:
        raise OptionError(f"reps must be a positive whole number, not {reps!r}.")
    rows = len(survey.weights)
    with jax.enable_x64(True):
        key = jax.random.key(seed)
        if surface is None:
            moves = np.asarray(_linearised(influence, key, survey.clusters, reps=reps))
        else:
            objective = surface.objective
            assert isinstance(objective, HostObjective | Likelihood)
            traced = objective.on_device if isinstance(objective, HostObjective) else StackedLikelihood.of(objective)
            refits = _refitted(traced, surface.best, key, survey.clusters, rows=rows, reps=reps, radius=surface.radius)
            moves = (np.asarray(refits) - surface.best.params) @ surface.jacobian.T
    if survey.cov_type == "robust":
        # A law that was chosen from the data reports wider errors than its own sandwich, and so must its draws.
        moves = moves * fitted.errors / np.sqrt(np.diagonal(meat([(influence, slice(None))], survey.clusters)))
    return fitted.estimates + moves


@partial(jax.jit, static_argnames="reps")
def _linearised(influence: Array, key: Array, clusters: Clusters | None, *, reps: int) -> Array:
    return bootstrap(lambda factors: influence @ (factors - 1), key, influence.shape[1], reps, clusters)


@partial(jax.jit, static_argnames=("rows", "reps", "radius"))
def _refitted(
    objective: Any, best: Solution, key: Array, clusters: Clusters | None, *, rows: int, reps: int, radius: float
) -> Array:
    memory = best.derivatives.memory
    if memory is not None:
        # The multipliers belong to the old weights, so they are a start and no longer a solution.
        memory = memory._replace(solved=jnp.zeros_like(memory.solved))

    def refit(factors: Array) -> Array:
        found = maximise(
            objective.reweighted(factors), best.params, memory, tolerance=1e-6, max_steps=60, radius=radius
        )
        return jnp.where(found.converged & found.derivatives.exact, found.params, jnp.nan)

    return bootstrap(refit, key, rows, reps, clusters, lanes=None if memory is None else 1)

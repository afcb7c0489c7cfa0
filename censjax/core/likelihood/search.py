"""Climbs a likelihood in internal units, with the rules for a maximum that has no independent censoring."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, choose, loop, namespace
from censjax.core.inference.sandwich import bread, flat_directions
from censjax.core.likelihood.assembler import ParameterLayout
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.scaling import Scaling
from censjax.core.solve.newton import Objective, Solution, Status, maximise_sum

FLAT = 1e-4
"""A curvature below this, in internal units, is no information: it means a standard error above 100."""

NEVER_CENSORED = FAR
"""At this index Φ is exactly 1 and its derivatives are exactly 0, so Newton's method leaves η alone."""

NOISY_ROWS = 10**8
"""A quadrature's value jumps a little when its nodes move. A search tolerates that as it would this many rows'
rounding, and still ends within 0.001 standard errors of the maximum."""

# With standard errors of η below this, the fit without independent censoring cannot compete.
_SHARP = 0.15


def escape_masks(layout: ParameterLayout) -> np.ndarray:
    """(M, p) the parameters of each mixed variable's η."""
    masks = [layout.mask(index.name) for index in layout.indices if index.name.startswith("eta_")]
    return np.array(masks, dtype=bool).reshape(-1, layout.size)


def climb(objective: Objective, layout: ParameterLayout, start: Array, rows: Array) -> Solution:
    """Maximise a likelihood. Only η may be left undetermined."""
    solution = maximise_sum(objective, start, None, rows, radius=1.0)
    xp, hessian = namespace(start), solution.derivatives.hessian
    undetermined = xp.diagonal(flat_directions(hessian, FLAT)) @ ~escape_masks(layout).any(axis=0) > 1e-2
    saddle = xp.trace(flat_directions(hessian, -FLAT)) > 0.5
    return solution.failing(undetermined | saddle, Status.NOT_IDENTIFIED)


def maximum(
    search: Callable[[Array], Solution], layout: ParameterLayout, scaling: Scaling, start: Array
) -> tuple[Solution, Array]:
    """Search from `start`, and again with each doubtful η at its boundary. Also returns which (M,) stayed there."""
    xp = namespace(start)
    masks = xp.asarray(escape_masks(layout))
    never = NEVER_CENSORED * layout.join({i.name: scaling.constant(i) for i in layout.indices})
    turns = xp.arange(len(masks))
    if not len(masks):
        return search(start), turns < 0

    def step(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        turn, parked, best = state
        trial = parked | (turns == turn)
        latest = search(xp.where((trial[:, None] & masks).any(axis=0), never, start))
        adopted = (turn < 0) | _at_boundary(masks[turn], choose(turn < 0, latest, best), latest)
        parked, best = choose(adopted, (trial, latest), (parked, best))
        return xp.where((turns > turn) & ~_well_inside(masks, best), turns, len(masks)).min(), parked, best

    # A loop compiles one search for all the fits, and skips those that it can.
    blank: Any = None if xp is np else jax.tree.map(jnp.zeros_like, jax.eval_shape(search, start))
    _, parked, best = loop(xp, lambda state: state[0] < len(masks), step, (xp.asarray(-1), turns < 0, blank))
    return best, parked


def _well_inside(masks: Array, mixed: Solution) -> Array:
    xp, hessian = namespace(mixed.params), mixed.derivatives.hessian
    sharp = (xp.diagonal(bread(hessian, FLAT)) * masks).max(axis=1) < _SHARP**2
    return mixed.converged & sharp & (masks @ xp.diagonal(flat_directions(hessian, FLAT)) < 0.5)


def _at_boundary(mask: Array, mixed: Solution, bound_only: Solution) -> Array:
    """Whether the bound-only fit is the mixed model's answer.

    It is when the mixed fit gains nothing on it. It also is when all of η has run off to infinity for
    a gain that chance explains: η then merely fences off a few censored rows at the edge of the data,
    which is possible in almost any sample.
    """
    count, ratio = mask.sum(), 2 * (mixed.derivatives.value - bound_only.derivatives.value)
    runaway = mask @ namespace(mask).diagonal(flat_directions(mixed.derivatives.hessian, FLAT)) > count - 0.5
    # Four standard deviations above the mean of a χ² with one degree of freedom a coefficient.
    by_chance = ratio < count + 4 * (2 * count) ** 0.5
    return bound_only.converged & (~(ratio > 1e-6) | ((runaway | ~mixed.converged) & by_chance))

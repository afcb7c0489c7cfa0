"""Starting values for the normal model, and the rules for a maximum with no independent censoring."""

from collections.abc import Mapping

from censjax.core.arrays import Array, namespace
from censjax.core.assembler import Layout
from censjax.core.inference.sandwich import bread, flat_directions
from censjax.core.scaling import Columns
from censjax.core.solve.linear import regress
from censjax.core.solve.newton import Objective, Solution, Status, maximise_sum

FLAT = 1e-4
"""A curvature below this, in internal units, is no information: it means a standard error above 100."""

NEVER_CENSORED = 1e4
"""At this index Φ is exactly 1 and its derivatives are exactly 0, so Newton's method leaves η alone."""


def starting_values(layout: Layout, designs: Mapping[str, str], everyone: Columns, seen: Columns) -> Array:
    """Least squares on the seen rows for y, and on all rows for x. The columns are in internal units."""
    xp = namespace(everyone)
    total, seen_total = everyone.one @ everyone.one, seen.one @ seen.one
    outcome, y_left = regress(seen.y, xp.concatenate([seen.x[None], seen.designs[designs["gamma"]]]))
    theta, x_left = regress(everyone.x, everyone.designs[designs["theta"]])
    seen_share = seen_total / total
    parts = {
        "beta": outcome[0],
        "gamma": outcome[1:],
        "theta": theta,
        "log_sigma_e": 0.5 * xp.log(y_left @ y_left / seen_total),
        # Moving hidden values to their limit shrinks the spread by about the share that is seen.
        "log_sigma_v": 0.5 * xp.log(x_left @ x_left / total / seen_share),
        "eta": 0.3 + seen_share,
    }
    for name in ("eta", "log_sigma_e", "log_sigma_v"):
        if name in designs:
            parts[name] = parts[name] * (everyone.designs[designs[name]] @ everyone.one / total)
    return layout.join(parts)


def without_independent_censoring(layout: Layout, params: Array, constant: Array) -> Array:
    """Move η to the boundary. A search from here fits the bound-only model with the mixed model's code."""
    return layout.join(layout.split(params) | {"eta": NEVER_CENSORED * constant})


def climb(objective: Objective, layout: Layout, start: Array, rows: Array) -> Solution:
    """Maximise a likelihood in internal units. Only η may be left undetermined."""
    solution = maximise_sum(objective, start, None, rows, radius=1.0)
    xp = namespace(start)
    hessian = solution.derivatives.hessian
    undetermined = xp.diagonal(flat_directions(hessian, FLAT)) @ ~layout.mask("eta") > 1e-2
    saddle = xp.trace(flat_directions(hessian, -FLAT)) > 0.5
    return solution.failing(undetermined | saddle, Status.NOT_IDENTIFIED)


def well_inside(layout: Layout, mixed: Solution) -> Array:
    """Whether η is so sharply determined that the bound-only fit cannot compete and need not be run."""
    xp, hessian = namespace(mixed.params), mixed.derivatives.hessian
    sharp = (xp.diagonal(bread(hessian, FLAT)) * layout.mask("eta")).max() < 0.15**2
    return mixed.converged & sharp & (xp.trace(flat_directions(hessian, FLAT)) < 0.5)


def at_boundary(layout: Layout, mixed: Solution, bound_only: Solution) -> Array:
    """Whether the bound-only fit is the mixed model's answer.

    It is when the mixed fit gains nothing on it. It also is when all of η has run off to infinity for
    a gain that chance explains: η then merely fences off a few censored rows at the edge of the data,
    which is possible in almost any sample.
    """
    xp = namespace(mixed.params)
    count = int(layout.mask("eta").sum())
    ratio = 2 * (mixed.derivatives.value - bound_only.derivatives.value)
    runaway = xp.trace(flat_directions(mixed.derivatives.hessian, FLAT)) > count - 0.5
    # Four standard deviations above the mean of a χ² with one degree of freedom a coefficient.
    by_chance = ratio < count + 4 * (2 * count) ** 0.5
    return bound_only.converged & (~(ratio > 1e-6) | ((runaway | ~mixed.converged) & by_chance))

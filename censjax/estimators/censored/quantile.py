"""Fits a censored quantile regression, with a bandwidth that suits the data and a quantile that they identify."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import Array, fetched, namespace, repeat
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.quantile import window_share
from censjax.core.likelihood.rows import Row
from censjax.core.solve.newton import Derivatives, Solution, Status
from censjax.estimators.censored.quantile_curves import control_curves
from censjax.inputs.censored.sample import Sample
from censjax.inputs.faults import possibly
from censjax.results.censored.quantile import QuantileFit
from censjax.runtime.quantile import Curves, QuantileLikelihood

LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
"""The quantiles to try in turn under a lower limit. Under an upper one they are mirrored."""

# In all, the tether pulls as hard as this share of one row.
_TETHER = 0.01
_MOST_ROUNDS = 6
# The density's estimate can be trusted from a bandwidth that is within this factor of the right one.
_NEAR = 3.0
# The rows clear of the limits must hold this share of every contrast's variation, and be worth this many rows.
_LEAST_SHARE, _LEAST_WORTH = 0.015, 15
# So many of them must lie on the thinner side of the quantile, for each coefficient and in all.
_TAIL_ROWS_EACH, _TAIL_ROWS = 3, 25
# A quantile that the user asks for need meet only this part of those demands.
_LENIENCY = 0.2


def why_no_quantile(sample: Sample) -> str | None:
    """Why no quantile of the outcome is identified by these data and this model, if that is so."""
    model, name = sample.model, sample.data.names[-1]
    if not model.family.has_units:
        return f'family="{sample.specification.options.family}" models a {"hazard" if model.family.is_time else "mean"}'
    if sample.unanchored:
        return sample.unanchored
    if model.regressors in model.mixed or (sample.specification.options.independent or [None])[0] == model.regressors:
        return f"{name} is also hidden independently of its value"
    if sample.moments.kinds[-1, 1] or (sample.moments.kinds[-1, 1:].any() and not sample.data.limits[-1]):
        return f"{name} comes in brackets"

    def unknown(row: Row, block: Block) -> np.ndarray:
        ends = block.columns.get("y_low", 0.0) + block.columns.get("y_high", 0.0)
        return fetched(namespace(ends).isnan(ends).any())

    counts = (count for count, _ in sample.likelihood(replace(model, law=None)).terms(unknown))
    if sample.reduction.total(np.array([1.0 * sum(counts)])).any():
        return f"the limits of {name} differ by row and are known only where it is censored"
    return None


def fit_quantile(sample: Sample, level: float | None) -> QuantileFit | str:
    """Fit this quantile or, if it is None, the nearest to the median that enough rows support. Or say why not."""
    (below, above), resolution = sample.moments.kinds[-1, 2:4], _resolution(sample)
    for trial in [level] if level else [step if below >= above else round(1 - step, 2) for step in LEVELS]:
        fit = _fit_at(sample, trial, resolution)
        if _supported(fit, _LENIENCY if level else 1.0):
            curved = _with_curves(fit, curves) if (curves := control_curves(fit)) else fit
            return curved if curved.solution.converged else fit
    which, name = f"the {level:g} quantile" if level else "any quantile", sample.data.names[-1]
    return f"too few rows, in all or in some group, have {which} of {name} inside its limits"


def quantile_again(fit: QuantileFit, sample: Sample) -> QuantileFit:
    """The same quantile and curves for traced rows, with their own bandwidth. Too few inside the limits fail."""
    step = fit.likelihood.setting["step"] * fit.sample.scaling.y_scale / sample.scaling.y_scale
    found = _fit_at(sample, fit.level, step)
    unsupported = ~_supported(found, _LENIENCY)
    if curves := fit.likelihood.curves:
        ours, theirs = (own.scaling.whiteners["gamma"] for own in (sample, fit.sample))
        found = _with_curves(found, curves.after(theirs @ namespace(ours).linalg.inv(ours)))
    return replace(found, solution=found.solution.failing(unsupported, Status.NOT_IDENTIFIED))


class _Round(NamedTuple):
    """A solution with its bandwidth, and the `next` one, which may be `final`."""

    solution: Solution
    bandwidth: Array
    next: Array
    final: Array
    done: Array


def _fit_at(sample: Sample, level: float, step: Array) -> QuantileFit:
    """Fit with a wide window, and narrow it until it holds the right share of the rows."""
    plain, rows = sample.likelihood(replace(sample.model, law=None)), sample.moments.complete_rows
    layout = replace(plain.layout, indices=plain.layout.indices[: len(plain.model.outcome_equations)], wide=False)
    start, size, xp = layout.join(sample.start), layout.size, namespace(sample.start)

    def objective(bandwidth: Array) -> QuantileLikelihood:
        setting = {"bandwidth": bandwidth, "step": step, "tether": _TETHER / rows}
        arrays = {"level": np.asarray(level)} | {name: xp.asarray(own, dtype=float) for name, own in setting.items()}
        return QuantileLikelihood(plain.model, layout, plain.reduction, plain.rule, arrays)

    def narrowed(last: _Round) -> _Round:
        likelihood = objective(last.next)
        solution = likelihood.followed(likelihood.search(last.solution.params, rows, near=last.bandwidth > 0))
        if not possibly(~last.final):
            return last._replace(solution=solution, bandwidth=last.next, done=last.final)
        density, inside, _ = QuantileFit(sample, likelihood, solution).windows
        wanted = xp.maximum(window_share(level, xp.maximum(inside, 1e-9), size) / (2 * xp.maximum(density, 1e-9)), step)
        following = xp.minimum(wanted, _NEAR * last.next)
        return _Round(solution, last.next, following, wanted > last.next / _NEAR, last.final | (density == 0))

    # This starts from the normal law's density, as the residuals have a variance near 1 in internal units.
    first, no = xp.maximum(window_share(level, rows, size) / min(level, 1 - level), step), xp.asarray(False)
    nothing = Derivatives(xp.zeros(()), 0 * start, xp.zeros((size, size)), None, no)
    state = _Round(Solution(start, nothing, xp.asarray(0), xp.asarray(0), xp.zeros(())), 0 * first, first, no, no)
    last = repeat(xp, lambda state: ~state.done, narrowed, state, _MOST_ROUNDS)
    return QuantileFit(sample, objective(last.bandwidth), last.solution)


def _with_curves(straight: QuantileFit, curves: Curves) -> QuantileFit:
    likelihood, sample, params = straight.likelihood.with_curves(curves), straight.sample, straight.solution.params
    start = namespace(params).pad(params, (0, len(curves.recipe)))
    solution = likelihood.search(start, sample.moments.complete_rows, near=True)
    return QuantileFit(sample, likelihood, likelihood.followed(solution))


def _resolution(sample: Sample) -> float:
    """The typical step between the outcome's values, if most are tied. A narrower window would fall between them."""
    y = sample.data.y
    values, counts = np.unique(y.value[~y.hidden], return_counts=True)
    if not 1 < len(values) <= counts.sum() / 2:
        return 0.0
    steps = np.diff(values)
    between = np.minimum(np.append(steps, np.inf), np.append(np.inf, steps))
    return float(np.median(np.repeat(between, counts)) / sample.scaling.y_scale)


def _supported(fit: QuantileFit, strictness: float) -> Array:
    if not possibly(fit.solution.converged):
        return False
    (rows, share), moments = fit.support, fit.sample.moments
    worth = share * moments.complete_rows * moments.rows / moments.square_weights
    tail = rows * min(fit.level, 1 - fit.level) / max(_TAIL_ROWS_EACH * fit.layout.size, _TAIL_ROWS)
    return namespace(share).array([share / _LEAST_SHARE, worth / _LEAST_WORTH, tail]).min() >= strictness

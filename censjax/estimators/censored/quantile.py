"""Fits a censored quantile regression, with a bandwidth that suits the data and a quantile that they identify."""

from dataclasses import replace

import numpy as np

from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.quantile import window_share
from censjax.core.likelihood.rows import Row
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.quantile import QuantileFit
from censjax.runtime.quantile import QuantileLikelihood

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
        return f'family="{sample.specification.options.family}" models a mean'
    if sample.unanchored:
        return sample.unanchored
    if model.regressors in model.mixed or (sample.specification.options.independent or [None])[0] == model.regressors:
        return f"{name} is also hidden independently of its value"
    if sample.moments.kinds[-1, 1] or (sample.moments.kinds[-1, 1:].any() and not sample.data.limits[-1]):
        return f"{name} comes in brackets"

    def unknown(row: Row, block: Block) -> np.ndarray:
        return np.isnan(block.columns.get("y_low", 0.0) + block.columns.get("y_high", 0.0)).any()

    counts = (count for count, _ in sample.likelihood(replace(model, law=None)).each_block(unknown))
    if sample.reduction.total(np.array([1.0 * sum(counts)])).any():
        return f"the limits of {name} differ by row and are known only where it is censored"
    return None


def fit_quantile(sample: Sample, level: float | None) -> QuantileFit | str:
    """Fit this quantile or, if it is None, the nearest to the median that enough rows support. Or say why not."""
    below, above = sample.moments.kinds[-1, 2:4]
    for trial in [level] if level else [step if below >= above else round(1 - step, 2) for step in LEVELS]:
        fit = _fit_at(sample, trial)
        if _supported(fit, _LENIENCY if level else 1.0):
            return fit
    which, name = f"the {level:g} quantile" if level else "any quantile", sample.data.names[-1]
    return f"too few rows, in all or in some group, have {which} of {name} inside its limits"


def _fit_at(sample: Sample, level: float) -> QuantileFit:
    """Fit with a wide window, and narrow it until it holds the right share of the rows."""
    plain, rows = sample.likelihood(replace(sample.model, law=None)), sample.moments.complete_rows
    layout = replace(plain.layout, indices=plain.layout.indices[: len(plain.model.outcome_equations)], wide=False)
    params, size, step = layout.join(sample.start), layout.size, _resolution(sample)
    # This starts from the normal law's density, as the residuals have a variance near 1 in internal units.
    bandwidth, settled = max(window_share(level, rows, size) / min(level, 1 - level), step), False
    for done in range(_MOST_ROUNDS):
        setting = {"level": level, "bandwidth": bandwidth, "step": step, "tether": _TETHER / rows}
        arrays = {name: np.asarray(value, dtype=float) for name, value in setting.items()}
        likelihood = QuantileLikelihood(plain.model, layout, plain.reduction, plain.rule, arrays)
        fit = QuantileFit(sample, likelihood, likelihood.search(params, rows, near=done > 0))
        if settled or not fit.windows.density:
            break
        wanted = max(window_share(level, fit.windows.rows, size) / (2 * fit.windows.density), step)
        params, bandwidth, settled = fit.solution.params, min(wanted, _NEAR * bandwidth), wanted > bandwidth / _NEAR
    return fit


def _resolution(sample: Sample) -> float:
    """The typical step between the outcome's values, if most are tied. A narrower window would fall between them."""
    y = sample.data.y
    values, counts = np.unique(y.value[~y.hidden], return_counts=True)
    if not 1 < len(values) <= counts.sum() / 2:
        return 0.0
    steps = np.diff(values)
    between = np.minimum(np.append(steps, np.inf), np.append(np.inf, steps))
    return float(np.median(np.repeat(between, counts)) / sample.scaling.y_scale)


def _supported(fit: QuantileFit, strictness: float) -> bool:
    if not fit.solution.converged:
        return False
    (rows, share), moments = fit.support, fit.sample.moments
    worth = share * moments.complete_rows * moments.rows / moments.square_weights
    tail = rows * min(fit.level, 1 - fit.level) / max(_TAIL_ROWS_EACH * fit.layout.size, _TAIL_ROWS)
    return min(share / _LEAST_SHARE, worth / _LEAST_WORTH, tail) >= strictness

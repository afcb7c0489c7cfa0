"""Fits a mixture of normals for the regressor, growing it one component at a time."""

from collections.abc import Iterator

import numpy as np

from censjax.core.assembler import Layout
from censjax.core.likelihood import Group, Likelihood
from censjax.core.mixture import TRAITS, component_count, mixture_hidden_row, mixture_layout, mixture_seen_row
from censjax.errors import ConvergenceError
from censjax.estimators.law_fit import LawFit, first_guess, fit_from

MAX_COMPONENTS = 4

# The likelihood is unbounded as a component shrinks onto one value, so narrower ones than this are no estimate.
LEAST_WIDTH = 0.05
# Ways to split a component in two. Each half has a weight, a shift and a width, relative to the whole.
SPLITS = np.array(
    [
        [[0.5, -0.8, 0.6], [0.5, 0.8, 0.6]],
        [[0.7, -0.35, 0.6], [0.3, 0.8, 1.2]],
        [[0.7, 0.35, 0.6], [0.3, -0.8, 1.2]],
    ]
)


def fit_mixture(normal: LawFit, count: int | None) -> LawFit:
    """The best fit found with `count` components or, if that is None, with as many as improve the BIC."""
    (rows, _, mean_square), best = normal.sample.size, normal
    # Unequal weights inflate a likelihood ratio by their mean square.
    penalty = 0.5 * len(TRAITS) * np.log(rows) * mean_square
    for size in range(2, (count or MAX_COMPONENTS) + 1):
        grown = _grow(best, normal)
        if count and grown is None:
            raise ConvergenceError(
                f"No mixture of {size} normals could be fitted: its components merge, or shrink onto single values. "
                "Ask for fewer components."
            )
        if grown is None or (not count and grown.loglik - best.loglik < penalty):
            break
        best = grown
    return best


def _grow(fit: LawFit, normal: LawFit) -> LawFit | None:
    sample, layout = fit.sample, mixture_layout(normal.layout, component_count(fit.layout) + 1)
    likelihood = Likelihood(layout, (Group(mixture_seen_row, sample.seen), Group(mixture_hidden_row, sample.hidden)))
    least = _log_width(normal) + np.log(LEAST_WIDTH)
    tried = (fit_from(sample, likelihood, start) for start in _starts(fit, normal, layout))
    sound = [f for f in tried if f.solution.converged and _log_width(f) + _traits(f)[:, 2].min() > least]
    return max(sound, key=lambda f: f.loglik, default=None)


def _starts(fit: LawFit, normal: LawFit, layout: Layout) -> Iterator[np.ndarray]:
    parts, traits = fit.layout.split(fit.solution.params), _traits(fit)
    if "eta" in parts:
        # The smaller fit may have parked η at infinity, from which no step leads back.
        parts["eta"] = normal.layout.split(first_guess(fit.sample, normal.layout))["eta"]
    for k, (logit, shift, log_ratio) in enumerate(traits):
        for weight, move, width in SPLITS.transpose(0, 2, 1):
            halves = np.c_[logit + np.log(weight), shift + move * np.exp(log_ratio), log_ratio + np.log(width)]
            grown = np.r_[traits[:k], halves, traits[k + 1 :]]
            base = grown[0, 2]
            relative = (grown - grown[0]) * [1, np.exp(-base), 1]
            named = {f"{name}_{j}": row[t] for j, row in enumerate(relative) for t, name in enumerate(TRAITS)}
            yield layout.join(parts | named | {"log_sigma_v": parts["log_sigma_v"] + base * _constant(fit)})


def _traits(fit: LawFit) -> np.ndarray:
    """(K, 3) each component's logit, shift and log ratio, which come last among the parameters."""
    first = fit.layout.size - len(TRAITS) * (component_count(fit.layout) - 1)
    return np.r_[np.zeros(len(TRAITS)), fit.solution.params[first:]].reshape(-1, len(TRAITS))


def _constant(fit: LawFit) -> np.ndarray:
    design = fit.sample.designs.get("log_sigma_v")
    return fit.sample.scaling.constants[design] if design else np.ones(1)


def _log_width(fit: LawFit) -> float:
    """The mean of log σv over the rows."""
    return float(fit.layout.split(fit.solution.params)["log_sigma_v"] @ _constant(fit))

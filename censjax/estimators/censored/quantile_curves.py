"""Curves in the controls, for a censored quantile regression.

Only the rows inside the limits inform that fit, and which they are depends on every regressor. So a curve in one
control that the formula omits would bias the slopes of all the others, as it does not without censoring.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.quantile import Window
from censjax.core.likelihood.rows import Row
from censjax.inputs.censored.conditioning import continuous, in_tiers
from censjax.results.censored.quantile import QuantileFit
from censjax.runtime.quantile import Curves

# Each control is offered a square, and two further curves.
_DEGREE = 3
_LEAST_ROWS = 150
# If the other columns leave less than this share of a control's square, the formula has a curve in it already.
_OMITTED = 0.1
# Curves must gain this much each, in χ². One that gains less moves the other slopes by a small part of an error.
_PRICE = 5.0
_NO_CURVE = 1e-5


def control_curves(fit: QuantileFit) -> Curves | None:
    """The curves that are worth adding to a straight fit, such that the formula's coefficients keep their meaning.

    What the formula's columns explain of a curve over all rows stays with them, as it would without censoring. What is
    left gets no level, and no slope in its own control, among the rows inside the limits. Only those show it.
    """
    sample, constant = fit.sample, fit.sample.scaling.constants["gamma"]
    width, rows = len(constant), 2 * min(fit.level, 1 - fit.level) * fit.windows.rows
    measured = np.reshape(continuous(sample, {"gamma": np.eye(width)}), (-1, width))
    selected = sample.moments.kinds[-1, 1:].any() and fit.layout.size > 2
    if not (selected and len(measured) and rows >= _LEAST_ROWS and np.isclose(constant @ constant, 1)):
        return None
    measured -= np.outer(measured @ constant, constant)
    axes = np.eye(width + _DEGREE * len(measured))
    raw = Curves(measured / np.linalg.norm(measured, axis=1, keepdims=True), _DEGREE, axes)

    def summand(window: Window, q: np.ndarray, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
        columns, factors = raw.design(design[:width]), (1.0, window.reach(q), window.curvature(q, fit.level))
        return np.array([columns * (weights * factor) @ columns.T for factor in factors])

    everyone, inside, information = (gram / (constant @ gram[:width, :width] @ constant) for gram in fit.total(summand))
    controls, kept, (scores, spread) = axes[:width], [axes[:0]], _scores(fit, raw)

    def distinct(curves: np.ndarray) -> np.ndarray:
        new = _beyond(curves, controls, inside)
        return in_tiers(new @ inside @ new.T, [len(curves)], _NO_CURVE)[0] @ curves

    def net_gain(curves: np.ndarray) -> float:
        new = _beyond(distinct(curves), controls, information)
        return (new @ scores) @ np.linalg.lstsq(new @ spread @ new.T, new @ scores)[0] - _PRICE * len(new)

    for j, control in enumerate(raw.measured):
        own, line = axes[width + j :: len(measured)], np.array([constant, control]) @ controls
        left, bent = _beyond(own, controls, everyone), _beyond(own[0], line, everyone)
        if left[0] @ everyone @ left[0] > _OMITTED * bent @ everyone @ bent:
            offered = _beyond(left, line, inside)
            kept.append(max((offered[:0], offered[:1], offered), key=net_gain))
    recipe = distinct(np.vstack(kept))
    return replace(raw, recipe=recipe) if 0 < len(recipe) <= rows**0.5 else None


def _scores(fit: QuantileFit, curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """The objective's slopes in some curves' coefficients, with their variance under the sampling design."""
    constant, sums = fit.sample.scaling.constants["gamma"], []

    def of_block(row: Row, block: Block) -> np.ndarray:
        return curves.design(block.designs["gamma"]) * (constant @ fit.scores(row, block)[: len(constant)])

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for terms, positions in fit.likelihood.each_block(of_block):
            sums.append(terms.sum(axis=1))
            yield terms, positions

    spread = fit.meat(blocks())
    return fit.sample.reduction.total(np.sum(sums, axis=0)), spread


def _beyond(columns: np.ndarray, given: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """The residuals of some columns on others. Each is a combination of those whose cross-products are `gram`."""
    return columns - columns @ gram @ given.T @ np.linalg.pinv(given @ gram @ given.T, hermitian=True) @ given

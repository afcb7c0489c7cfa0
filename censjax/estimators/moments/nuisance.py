"""Estimates the response probability π and the regression μ: by cells, by a kernel or by a series."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from censjax.core.arrays import Array, is_traced, like, namespace
from censjax.core.sel.missing import CellSmoother, KernelSmoother, Missing, SeriesSmoother, Smoother, smoothed_missing
from censjax.core.sel.neighbours import Anchors, neighbourhoods
from censjax.errors import IdentificationError, check_choice
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.series import SeriesFit, fit_series
from censjax.inputs.moments.anchors import at_every_point
from censjax.inputs.moments.basis import whitened
from censjax.inputs.moments.conditioning import Conditioning, bounded
from censjax.inputs.moments.data import MomentData
from censjax.results.moments.state import Overlap

_SMALLEST_CELL = 5
_ROWS_PER_CELL = 15
# Overlap is lost if this share of the rows have under this part of the usual chance of being complete.
_LOST_SHARE, _HOPELESS = 0.02, 1e-3


@dataclass(frozen=True)
class NuisanceOptions:
    """The options that say how missing values are treated."""

    missing: str = "efficient"
    response: str = "observed"
    nuisance: str = "auto"

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("efficient", "ipw", "drop"))
        check_choice("response", self.response, ("observed", "exogenous"))
        check_choice("nuisance", self.nuisance, ("auto", "kernel", "series"))


@dataclass(frozen=True)
class Nuisance:
    """π and μ, with how they were estimated.

    Attributes:
        projection: for inverse-probability weighting, the regression that accounts for π's estimation.
        curves: they remember the terms and bandwidths that were chosen.
        lacks_overlap: whether some rows have no complete ones like them, which only traced rows can.
    """

    missing: Missing
    projection: Smoother | None
    description: str
    notes: tuple[str, ...]
    curves: Curves
    lacks_overlap: Array = False
    series: SeriesFit | None = None

    @cached_property
    def overlap(self) -> Overlap:
        observed, chance, _ = self.missing
        rarest = namespace(chance).where(observed > 0, chance, 1.0).min()
        return Overlap(float(chance.min()), float(chance.max()), 1 / float(rarest))

    def allow_for_weights(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """With plain weighting, estimating π removes from the scores (..., n) what response's own residual explains."""
        assert self.projection is not None
        observed, probability, _ = self.missing
        explained = self.projection(
            scores / namespace(scores).where((observed > 0) & (weights > 0), weights * probability, 1.0)
        )
        return scores - weights * (observed - probability) * explained


def estimate_nuisance(data: MomentData, options: NuisanceOptions, targets: np.ndarray, curves: Curves) -> Nuisance:
    """`targets` (t, n) are what μ has to predict, up to terms that are linear in the seen variables."""
    everything = data.everything
    for_response = everything if options.response == "observed" else data.given
    observed, weights = 1.0 * data.observed, data.survey.weights

    # With a continuous variable, the kernel's intervals covered 87% in simulations where the series' covered 93%.
    suits_kernel = not everything.continuous and curves.once("cells", lambda: _cells_suffice(everything, observed))
    projection: Smoother | None
    series = None
    if options.nuisance == "kernel" or (options.nuisance == "auto" and suits_kernel):
        projection, response_width = _kernel(for_response, observed[None], observed**0, data, curves, "response")
        regression, moment_width = _kernel(everything, targets, observed, data, curves, "mean")
        missing = smoothed_missing(observed, projection, regression)
        widths = [f"{width:.2g} sd" if width else "none" for width in (response_width, moment_width)]
        description = f"Nadaraya-Watson, with bandwidths {' and '.join(widths)}" if moment_width else "cell means"
        chance = missing.probability
    else:
        series = fit_series(data, for_response, curves, targets)
        missing, projection = Missing(observed, series.probability, series.regression), None
        description, chance = series.description, series.unlevelled
        if options.missing == "ipw":
            projection = SeriesSmoother.of(series.response_basis, weights * chance * (1 - chance))

    if options.missing == "ipw":
        missing = missing._replace(regression=None)
    if is_traced(chance):
        hopeless = (weights > 0) & (chance < _HOPELESS * chance.mean(where=weights > 0))
        lost = hopeless.mean(where=weights > 0) > (0.0 if suits_kernel else _LOST_SHARE)
        return Nuisance(missing, projection, description, (), curves, lost)

    notes = _check_overlap(chance, data.observed, for_response)
    if not data.always_seen.variables:
        notes += (
            "No endogenous or auxiliary variable is always seen, so in large samples the incomplete rows "
            "bring no gain over the complete cases.",
        )
    return Nuisance(*like(weights, (missing, projection)), description, notes, curves, series=series)


def _cells_suffice(variables: Conditioning, observed: np.ndarray) -> bool:
    complete = CellSmoother.of(variables.cells, observed, variables.cell_count).totals
    factor = 5 ** len(variables.continuous)
    return len(complete) == 1 or bool(
        complete.min() >= _SMALLEST_CELL * factor and complete.mean() >= _ROWS_PER_CELL * factor
    )


def _kernel(
    variables: Conditioning, targets: np.ndarray, fitted_on: np.ndarray, data: MomentData, curves: Curves, purpose: str
) -> tuple[KernelSmoother | CellSmoother, float | None]:
    """A smoother with the bandwidth that best predicts each of the rows `fitted_on` from the others."""
    matched = curves.once(f"cells for the {purpose}", lambda: _cells_suffice(variables, 1.0 * data.observed))
    cells, weights = variables.cells if matched else np.zeros(variables.rows, dtype=int), data.survey.weights
    if matched and not variables.continuous:
        return CellSmoother.of(cells, weights, variables.cell_count), None

    points, traced = variables.coordinates(1.5, variables.continuous if matched else None).T, is_traced(weights)
    anchors, home = (
        (Anchors(points, weights, cells), np.arange(len(cells))) if traced else at_every_point(points, cells, weights)
    )

    def smoother(width: float) -> KernelSmoother:
        near = neighbourhoods(points, width, weights=weights, cells=cells, anchors=anchors, padded=not traced)
        return KernelSmoother(near, home)

    def best() -> float:
        return _best_width(smoother, targets, fitted_on, weights * fitted_on, cells.max() + 1, points.shape[1])

    width = curves.once(f"bandwidth for the {purpose}", best)
    return smoother(width), width


def _best_width(
    smoother: Callable[[float], KernelSmoother],
    targets: np.ndarray,
    fitted_on: np.ndarray,
    mass: np.ndarray,
    cells: int,
    dimension: int,
) -> float:
    targets = whitened((targets - (targets @ mass / mass.sum())[:, None]) * fitted_on, mass)

    def error(width: float) -> float:
        fitted = smoother(width).among(fitted_on)
        own = mass * np.asarray(fitted.near.inverse_totals)[fitted.near.anchor_place[fitted.home]]
        # An isolated row cannot be left out, and must not decide the bandwidth either.
        return float((((targets - fitted(targets)) / (1 - np.minimum(own, 0.8))) ** 2 @ mass).sum())

    # The range is short of what prediction alone would pick, since bias costs more here than noise.
    rule = (mass.sum() / cells) ** (-1 / (4 + dimension))
    return min(rule * np.array([0.5, 0.7, 1.0, 1.4]), key=error)


def _check_overlap(probability: np.ndarray, observed: np.ndarray, variables: Conditioning) -> tuple[str, ...]:
    typical = float(probability.mean())
    hopeless, rare = (int((probability < part * typical).sum()) / len(observed) for part in (_HOPELESS, 0.03))
    if rare * len(probability) < 1 or (rare < 0.005 and not (observed & (probability <= 0.03 * typical)).any()):
        return ()
    chance = probability - typical
    suspect = max(variables.terms, key=lambda name: abs(chance @ bounded(variables.terms[name], 3.0)))
    if hopeless > _LOST_SHARE:
        raise IdentificationError(
            f"Overlap is lost: {hopeless:.0%} of the rows have almost no chance of being complete, given "
            f"{suspect}. Nothing in the data can stand in for them. If only exogenous variables decide that, "
            'use missing="drop".'
        )
    return (
        f"Overlap is weak: {rare:.1%} of the rows have under {0.03 * typical:.1%} chance of being complete, given "
        f"{suspect}. The estimates lean on extrapolation or on a few large weights, which are not trimmed.",
    )

"""A more precise instrument, which still takes its answer from the excluded instruments alone.

Chamberlain's instrument for a partially linear model is (z - c(w)) / σ²(z, w), with a mean of zero given the controls
w. Here σ² is a function of w times one of z̃, the instruments' residuals on w. The first becomes the rows' weights, and
the second reshapes the instrument. Curves in w are partialled out, so they are never instruments.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy import optimize

from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.instrumental import System

# Weights of σ² to the power -2/3 keep nine tenths of the gain, and lean less on the fitted variance.
_POWER = 2 / 3
# Weights also change what is estimated if effects differ, and a test misses differences of a few of 2SLS's errors.
# So they are softened until they leave this share of the variance, which keeps such a bias under one error.
_LEAST_VARIANCE = 0.54
# Weights that would leave as little as this all but ignore some rows, whose effect no test can then see. They fade out.
_IGNORING = (0.1, 0.25)
# They fade in between these first-stage Fs, below which a few of 2SLS's errors are an ordinary difference in effects.
_DISCERNING = (90.0, 200.0)
# No squared residual counts as more than this many variances, and no fitted log variance lies further from the mean.
_LARGEST_SQUARE = 12.0
_LARGEST_INDEX = 3.5
_SCORING_STEPS = 5


class Weighting(NamedTuple):
    """Controls with their curves (k, n), factors on the rows' weights (n,) and instruments (m, n).

    Attributes:
        precision: (n,) a power of 1 / σ² that has not been softened, or None if the variance is constant.
    """

    controls: np.ndarray
    factors: np.ndarray
    instruments: np.ndarray
    precision: np.ndarray | None


def efficient_weighting(system: System, curves: Curves, among: Collection[str], strength: float) -> Weighting | None:
    """None if there is neither a curve nor a variance to gain from. `among` names the controls' variables."""
    linear, some, count = system.two_stage, curves.rows, len(system.weights)
    base, weights, mass = system.controls[:, some], system.weights[some], system.survey.weights[some]
    residuals = linear.contrast @ system.plain.columns[:, some]
    omitted = curves.select(base, residuals[None], weights, among)
    residuals = residuals - SeriesSmoother.of(np.concatenate([base, curves.on_sample(omitted)]), weights)(residuals)
    squares = (residuals * weights / mass) ** 2

    # Given w, any function of a binary instrument is linear in it, so reshaping could only let curves in.
    first, binary = linear.form.instruments, len(system.excluded) == 1 and _is_binary(system.excluded[0])
    of_instruments = [] if binary else [system.reduced_form.instruments, np.sqrt(1 + (first**2).sum(axis=0))[None]]
    groups = [system.controls, *of_instruments]
    variance = _LogVariance(system, some, squares, groups)
    if bends := curves.select(variance.basis, variance.working[None], mass, among):
        variance = _LogVariance(system, some, squares, [*groups, curves.beside(np.empty((0, count)), bends)])
    indices = [variance.shrunken(place) for place in range(len(groups) + bool(bends))]
    varies = any(index.any() for index in indices)
    if not omitted and not varies:
        return None

    by_controls = indices[0] + sum(indices[len(groups) :])
    by_instruments = sum(indices[1 : len(groups)], np.zeros(count))
    whole = by_controls + by_instruments
    power = _softened_power(whole[some], first[:, some], weights, strength)
    if not power and not omitted:
        return None
    factors = _precision(by_controls, power)
    if of_instruments:
        shape = _precision(by_instruments, power)
        share = system.weights * factors * shape
        first = (first - (first @ share / share.sum())[:, None]) * shape
    # A curve that the instrument shares with the outcome would bias it, so those of either are partialled out.
    terms = curves.select(base, first[:, some], weights * factors[some], among, omitted)
    return Weighting(
        curves.beside(system.controls, terms), factors, first, _precision(whole, _POWER) if varies and power else None
    )


def _is_binary(column: np.ndarray) -> bool:
    return bool(((column == column.min()) | (column == column.max())).all())


def _softened_power(log_variance: np.ndarray, instruments: np.ndarray, weights: np.ndarray, strength: float) -> float:
    """The largest power whose weights leave enough of 2SLS's variance, by the fitted variances."""
    noise = weights**2 * _precision(log_variance, -1.0)

    def variance(power: float) -> float:
        precision = _precision(log_variance, power)
        shaped = (instruments - (instruments @ (weights * precision) / (weights @ precision))[:, None]) * precision
        return float((shaped**2 @ noise).sum() / (shaped * instruments @ weights).sum() ** 2)

    plain, least = variance(0.0), variance(_POWER)
    trust = np.interp(least / plain, _IGNORING, (0, 1)) * np.interp(strength, _DISCERNING, (0, 1))
    if not trust:
        return 0.0
    wanted = plain * (1 - trust * (1 - _LEAST_VARIANCE))
    return _POWER if least >= wanted else optimize.brentq(lambda power: variance(power) - wanted, 0.0, _POWER)


def _precision(log_variance: np.ndarray, power: float) -> np.ndarray:
    scaled = np.clip(log_variance, -_LARGEST_INDEX, _LARGEST_INDEX)
    return np.exp(np.multiply(scaled, -power, out=scaled), out=scaled)


class _LogVariance:
    """A gamma regression of the squared residuals on groups of columns (k, n), fitted on some of the rows."""

    def __init__(self, system: System, some: np.ndarray | slice, squares: np.ndarray, groups: list[np.ndarray]) -> None:
        self._clusters, self._some, self._groups = system.survey.clusters, some, groups
        self._mass = mass = system.survey.weights[some]
        self.basis = np.concatenate([group[:, some] for group in groups])
        regression, squares = SeriesSmoother.of(self.basis, mass), squares / (squares @ mass / mass.sum())
        # With a log link the information is constant, so every scoring step is the same regression.
        self._target = np.zeros(len(mass))
        for _ in range(_SCORING_STEPS + 1):
            index = np.clip(regression(self._target), -2 * _LARGEST_INDEX, 2 * _LARGEST_INDEX)
            ratios = np.minimum(squares * np.exp(-index), _LARGEST_SQUARE)
            self.working = ratios - 1
            self._target = index + self.working
        self._coefficients = np.split(regression.coefficients(self._target), np.cumsum([len(g) for g in groups]))

    def shrunken(self, place: int) -> np.ndarray:
        """(n,) one group's part of the log variance, centred and shrunk by the share of it that is noise."""
        group, mass = self._groups[place], self._mass
        sample = group[:, self._some]
        means = sample @ mass / mass.sum()
        alone = SeriesSmoother.of(np.concatenate([np.ones((1, len(mass))), sample]), mass)
        part = (self._coefficients[place] @ sample) - self._coefficients[place] @ means
        scores = (alone.basis - np.r_[0.0, means][:, None])[1:] * (mass * self.working)
        noise = np.sum(alone.inverse[1:, 1:] * meat([(scores, self._some)], self._clusters))
        own = alone.leverages() - mass / mass.sum()
        # The margin is one standard deviation of the noise's χ² law.
        share = max(0.0, 1 - noise * (1 + np.sqrt(2 / max(own.sum(), 1.0))) / max(part**2 @ mass, 1e-300))
        if not share or own.sum() < 0.5:
            return np.zeros(group.shape[1])
        index = self._coefficients[place] @ group - self._coefficients[place] @ means
        # A row's weight must not follow its own residual.
        index[self._some] -= own * self.working
        return share * index

"""A more precise instrument, which still takes its answer from the excluded instruments alone.

Chamberlain's instrument for a partially linear model is (z - c(w)) / σ²(z, w), with a mean of zero given the controls
w. Here σ² is a function of w times one of z̃, the instruments' residuals on w. The first becomes the rows' weights, and
the second reshapes the instrument. Curves in w are partialled out, so they are never instruments.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy import optimize

from censjax.core.arrays import add_at, fetched, namespace
from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.core.solve.implicit import falling_root
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.instrumental import Partialled, System
from censjax.inputs.faults import possibly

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


class Tuning(NamedTuple):
    """How far the weights are trusted: the share of each part of the log variance that is kept, and their power."""

    shares: list[float]
    power: float


class Weighting(NamedTuple):
    """Controls with their curves (k, n), factors on the rows' weights (n,) and instruments (m, n).

    Attributes:
        precision: (n,) a power of 1 / σ² that has not been softened, or None if the variance is constant.
    """

    controls: np.ndarray
    factors: np.ndarray
    instruments: np.ndarray
    precision: np.ndarray | None
    tuning: Tuning

    def applied(self, system: System) -> Partialled:
        return system.partialled(self.controls, system.weights * self.factors)


def efficient_weighting(
    system: System, curves: Curves, among: Collection[str], strength: float, tuning: Tuning | None = None
) -> Weighting | None:
    """None if there is neither a curve nor a variance to gain from, which traced rows cannot show.

    Args:
        among: the controls' variables.
        tuning: if given, it is used in place of what these rows suggest.
    """
    linear, count, xp = system.two_stage, len(system.weights), namespace(system.weights)
    base, weights, mass = map(curves.sampled, (system.controls, system.weights, system.survey.weights))
    residuals, some = linear.contrast @ curves.sampled(system.plain.columns), namespace(base)
    omitted = curves.select("outcome", base, residuals[None], weights, among)
    residuals = residuals - SeriesSmoother.of(some.concatenate([base, curves.on_sample(omitted)]), weights)(residuals)
    squares = (residuals * weights / some.where(mass > 0, mass, 1.0)) ** 2

    # Given w, any function of a binary instrument is linear in it, so reshaping could only let curves in.
    first, binary = linear.form.instruments, curves.once("binary", lambda: _is_binary(system.excluded))
    of_instruments = [] if binary else [system.reduced_form.instruments, xp.sqrt(1 + (first**2).sum(axis=0))[None]]
    groups = [system.controls, *of_instruments]
    variance = _LogVariance(system, curves, squares, groups)
    if bends := curves.select("variance", variance.basis, variance.working[None], mass, among):
        variance = _LogVariance(system, curves, squares, [*groups, curves.beside(xp.empty((0, count)), bends)])
    places = range(len(groups) + bool(bends))
    indices, shares = zip(*(variance.shrunken(p, tuning and tuning.shares[p]) for p in places), strict=True)
    varies = possibly(some.array(shares))
    if not omitted and not varies:
        return None

    by_controls = indices[0] + sum(indices[len(groups) :])
    by_instruments = sum(indices[1 : len(groups)], xp.zeros(count))
    whole = by_controls + by_instruments
    power = tuning.power if tuning else _softened_power(curves.sampled(whole), curves.sampled(first), weights, strength)
    if not omitted and some is np and not power:
        return None
    factors = _precision(by_controls, power)
    if of_instruments:
        shape = _precision(by_instruments, power)
        share = system.weights * factors * shape
        first = (first - (first @ share / share.sum())[:, None]) * shape
    # A curve that the instrument shares with the outcome would bias it, so those of either are partialled out.
    terms = curves.select("instrument", base, curves.sampled(first), weights * curves.sampled(factors), among, omitted)
    precision = _precision(whole, _POWER) if varies and possibly(power) else None
    return Weighting(curves.beside(system.controls, terms), factors, first, precision, Tuning(list(shares), power))


def _is_binary(instruments: np.ndarray) -> bool:
    return len(instruments) == 1 and bool(
        ((instruments == instruments.min()) | (instruments == instruments.max())).all()
    )


def _softened_power(log_variance: np.ndarray, instruments: np.ndarray, weights: np.ndarray, strength: float) -> float:
    """The largest power whose weights leave enough of 2SLS's variance, by the fitted variances."""
    xp, noise = namespace(log_variance), weights**2 * _precision(log_variance, -1.0)

    def variance(power: float) -> float:
        precision = _precision(log_variance, power)
        shaped = (instruments - (instruments @ (weights * precision) / (weights @ precision))[:, None]) * precision
        return (shaped**2 @ noise).sum() / (shaped * instruments @ weights).sum() ** 2

    def faded(value: float, ends: tuple[float, float]) -> float:
        return xp.clip((value - ends[0]) / (ends[1] - ends[0]), 0.0, 1.0)

    plain, least = variance(0.0), variance(_POWER)
    trust = faded(least / plain, _IGNORING) * faded(strength, _DISCERNING)
    wanted = plain * (1 - trust * (1 - _LEAST_VARIANCE))
    if xp is not np:
        root = falling_root(lambda power: variance(power) / wanted - 1, 0.0, _POWER)
        return xp.where(trust > 0, xp.where(least >= wanted, _POWER, root), 0.0)
    if not trust:
        return 0.0
    return _POWER if least >= wanted else optimize.brentq(lambda power: variance(power) - wanted, 0.0, _POWER)


def _precision(log_variance: np.ndarray, power: float) -> np.ndarray:
    xp = namespace(log_variance)
    return xp.exp(xp.clip(log_variance, -_LARGEST_INDEX, _LARGEST_INDEX) * -power)


class _LogVariance:
    """A gamma regression of the squared residuals on groups of columns (k, n), fitted on the curves' sample."""

    def __init__(self, system: System, curves: Curves, squares: np.ndarray, groups: list[np.ndarray]) -> None:
        self._clusters, self._some, self._groups = system.survey.clusters, curves.rows, groups
        self._mass, self._samples = curves.sampled(system.survey.weights), list(map(curves.sampled, groups))
        xp, mass = namespace(squares), self._mass
        self.basis = xp.concatenate(self._samples)
        regression, squares = SeriesSmoother.of(self.basis, mass), squares / (squares @ mass / mass.sum())
        # With a log link the information is constant, so every scoring step is the same regression.
        target = xp.zeros(len(mass))
        for _ in range(_SCORING_STEPS + 1):
            index = xp.clip(regression(target), -2 * _LARGEST_INDEX, 2 * _LARGEST_INDEX)
            self.working = xp.minimum(squares * xp.exp(-index), _LARGEST_SQUARE) - 1
            target = index + self.working
        self._coefficients = xp.split(regression.coefficients(target), np.cumsum([len(g) for g in groups]))

    def shrunken(self, place: int, share: float | None) -> tuple[np.ndarray, float]:
        """(n,) one group's part of the log variance, centred, and the `share` of it that is kept as more than noise."""
        group, sample, mass, xp = self._groups[place], self._samples[place], self._mass, namespace(self.working)
        means = sample @ mass / mass.sum()
        alone = SeriesSmoother.of(xp.concatenate([xp.ones((1, len(mass))), sample]), mass)
        own, centre = alone.leverages() - mass / mass.sum(), self._coefficients[place] @ means
        if share is None:
            part, scores = (
                self._coefficients[place] @ sample - centre,
                (sample - means[:, None]) * (mass * self.working),
            )
            noise = xp.sum(alone.inverse[1:, 1:] * fetched(meat([(scores, self._some)], self._clusters)))
            # The margin is one standard deviation of the noise's χ² law.
            noise *= 1 + xp.sqrt(2 / xp.maximum(own.sum(), 1.0))
            share = xp.maximum(0.0, 1 - noise / xp.maximum(part**2 @ mass, 1e-100)) * (own.sum() >= 0.5)
        if not possibly(share):
            return namespace(group).zeros(group.shape[1]), share
        # A row's weight must not follow its own residual.
        index, pull = self._coefficients[place] @ group - centre, own * self.working
        index = index - pull if isinstance(self._some, slice) else add_at(index[None], self._some, -pull[None])[0]
        return share * index, share

"""Fits a formula from its own instruments alone, and chooses between the linear and the efficient moments."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.arrays import add_at, namespace
from censjax.core.inference.distributions import joint_pvalue
from censjax.core.inference.sandwich import Grouping
from censjax.errors import IdentificationError
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.efficient import Weighting, efficient_weighting
from censjax.estimators.moments.instrumental import Slopes, System
from censjax.estimators.moments.strength import Strength, limited_information
from censjax.estimators.moments.systems import Systems
from censjax.inputs.survey import Survey
from censjax.results.moments.ratios import Ratios
from censjax.results.result import Coefficients, Test

# With fewer rows or clusters, a fitted variance adds more noise than it takes away.
_LEAST_ROWS = 200
_ROWS_PER_COEFFICIENT = 20
_LEAST_CLUSTERS = 50
# A smaller gain in variance may be chance, and choosing it would understate the error.
_LEAST_GAIN = 0.97
_DISAGREEMENT = 0.005


@dataclass(frozen=True)
class LinearFit:
    """The slopes from one set of moments.

    Attributes:
        strength: of the instruments, in this system.
        reason: why those moments were used, in words.
        weighting: what makes them efficient, or None if they are linear.
        roots: as in `Ratios`, if spare instruments were combined as in LIML.
        curves: those that gave the weighting.
    """

    systems: Systems
    system: System
    slopes: Slopes
    strength: Strength
    reason: str
    weighting: Weighting | None = None
    roots: tuple[float, float] | None = None
    curves: Curves | None = None

    @property
    def _sizes(self) -> tuple[int, int]:
        return int(self.systems.data.observed.sum()), len(self.systems.model.regressors)

    @property
    def survey(self) -> Survey:
        """The design, with the quantiles that this fit takes."""
        survey = self.system.survey
        return survey if survey.clusters else survey.of_regression(*self._sizes)

    @cached_property
    def influence(self) -> np.ndarray:
        """(p, n)."""
        return self.system.whole(self.slopes)

    @cached_property
    def ratios(self) -> Ratios:
        system, estimates = self.system, self.system.coefficients(self.slopes)
        both = system.covariance(system.influence(self.slopes), system.denominator(self.slopes))
        both *= system.survey.inflation(*self._sizes)
        coefficients = Coefficients(tuple(self.systems.model.regressors), estimates, both[:-1, :-1])
        ratios = Ratios(coefficients, both[-1, :-1], float(both[-1, -1]), self.survey.df)
        spare = len(system.reduced_form.instruments) - len(self.slopes.estimates)
        return ratios if self.roots is None else replace(ratios, spare=spare, roots=self.roots)

    @property
    def suits_wald(self) -> bool:
        """Whether the instruments are strong enough for that, as they are and as they were weighted."""
        count = len(self.slopes.estimates)
        return self.strength.suits_wald and (not self.weighting or Strength(count / self.ratios.noise).suits_wald)

    def plain_influence(self) -> np.ndarray:
        """(p, n) the derivatives of the coefficients in the rows' weights, which take no account of leverage."""
        system = replace(self.system, leveraged=False)
        part = system.plain if self.weighting is None else self.weighting.applied(system)
        return system.whole(system.slopes(part, self.slopes.form.instruments))

    def overidentification_test(self) -> Test | None:
        """A robust score test that the spare instruments agree with the estimate."""
        system, form = self.system, self.system.reduced_form
        count, df = len(form.instruments) - len(self.slopes.estimates), system.survey.df
        if not 0 < count <= (df or count):
            return None
        slopes = self.slopes if self.roots else system.two_stage
        spare = np.linalg.qr(form.lever @ slopes.form.instruments.T, mode="complete")[0][:, -count:].T
        totals, spread = (
            spare @ form.coefficients @ slopes.contrast,
            system.covariance(system.scores(form, spare, slopes.contrast)),
        )
        statistic = float(totals @ np.linalg.lstsq(spread, totals)[0])
        return Test("Score test", "the spare instruments", statistic, count, joint_pvalue(statistic, count, df))

    def validation_covariance(self) -> np.ndarray:
        """That of the same procedure on D g / π, with π taken as known."""
        weighted = replace(self.systems.weighted, first_step=None)
        return _chosen(self.systems, weighted, self.systems.curves()).ratios.coefficients.covariance


def fit_linear(systems: Systems, efficient: bool) -> LinearFit:
    """With `efficient`, use the efficient moments where they are safe and gain something."""
    model = systems.model
    if len(model.excluded) < len(model.endogenous):
        raise IdentificationError(
            f"The {len(model.endogenous)} endogenous regressors are not identified by {len(model.excluded)} "
            "instruments. Add one for each, such as the square of an instrument for the square of a regressor."
        )
    if efficient:
        return _chosen(systems, systems.full, systems.nuisance.curves if systems.nuisance else None)
    return linear_moments(systems, systems.full, Strength.of(systems.full), "as asked")


def linear_moments(systems: Systems, system: System, strength: Strength, reason: str) -> LinearFit:
    """Two-stage least squares, unless spare weak instruments would bias it."""
    if len(system.reduced_form.instruments) > len(system.columns) - 1 and strength.is_weak:
        slopes, roots = limited_information(system)
        return LinearFit(systems, system, slopes, strength, f"{reason}, combined as in LIML", roots=roots)
    return LinearFit(systems, system, system.two_stage, strength, reason)


def _chosen(systems: Systems, system: System, curves: Curves | None) -> LinearFit:
    def linear(reason: str) -> LinearFit:
        return linear_moments(systems, system, strength, f"as {reason}")

    model, survey, strength = systems.model, system.survey, Strength.of(system)
    weights = survey.weights * systems.data.observed
    if not model.endogenous:
        return linear("no regressor is endogenous, and other weights would change what least squares estimates")
    if strength.is_weak:
        return linear(f"the instruments are weak (effective F {strength.least:.1f})")
    if _effective(weights) < max(_LEAST_ROWS, _ROWS_PER_COEFFICIENT * len(model.regressors)):
        return linear("the rows are few for the parameters")
    if survey.clusters and min(survey.df or 0, _effective(_totals(survey.clusters, weights))) < _LEAST_CLUSTERS:
        return linear("the clusters are few")
    if not model.has_constant:
        return linear("the model has no constant")
    curves = curves or systems.curves()
    weighting = efficient_weighting(system, curves, model.control_variables, strength.least)
    if weighting is None:
        return linear("the residuals show nothing that could safely be gained from")

    plain, part = system.two_stage, weighting.applied(system)
    slopes = system.slopes(part, weighting.instruments)
    # The noisiest rows blunt a comparison with 2SLS. An effect that follows the noise shows best in the quiet ones.
    rivals = [plain]
    if weighting.precision is not None:
        rivals.append(system.slopes(part, slopes.form.instruments * weighting.precision))
    count, everyone = len(slopes.estimates), [slopes, *rivals]
    # These comparisons can take μ as known, which saves a pass for each.
    known = replace(system, transformation=None)
    spread = known.covariance(*(known.scores(s.form, s.inverse, s.contrast) for s in everyone))
    spread = spread.reshape(len(everyone), count, len(everyone), count).swapaxes(1, 2)
    gains = np.linalg.eigvals(np.linalg.solve(spread[1, 1], spread[0, 0])).real
    if gains.mean() > _LEAST_GAIN or gains.max() > 1 / _LEAST_GAIN:
        return linear("the efficient ones would be no more precise")
    pvalues = []
    for place, rival in enumerate(rivals, 1):
        gap, noise = slopes.estimates - rival.estimates, spread[0, 0] - spread[0, place] - spread[place, 0]
        statistic = float(gap @ np.linalg.solve(noise + spread[place, place], gap))
        pvalues.append(joint_pvalue(statistic, count, survey.df))
        if pvalues[-1] < _DISAGREEMENT:
            cause = "the efficient estimate disagrees with them" if place == 1 else "the effect varies with the noise"
            return linear(f"{cause} (Hausman test, p = {pvalues[-1]:.2g})")
    reason = f"as the instruments are strong; Hausman test against the linear moments, p = {pvalues[0]:.2g}"
    return LinearFit(systems, system, slopes, strength, reason, weighting, curves=curves)


def _totals(clusters: Grouping, weights: np.ndarray) -> np.ndarray:
    return add_at(namespace(weights).zeros((1, len(clusters.strata))), clusters.ids, weights[None])[0]


def _effective(weights: np.ndarray) -> float:
    """Kish's effective number."""
    return float(weights.sum() ** 2 / (weights @ weights))

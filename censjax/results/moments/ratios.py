"""Tests and confidence sets that hold however weak the instruments are.

By Cramer's rule every instrumental-variables coefficient is a ratio N / D, whose denominator is the first stage's
determinant. Fieller's test of N - tD = 0 never divides by it. For one endogenous regressor that is the test of
Anderson and Rubin. With spare instruments it takes the conditional law of Moreira's likelihood ratio.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
from scipy import special

from censjax.core.inference.distributions import critical_value, joint_pvalue
from censjax.core.solve.newton import Derivatives, Solution, Status, equilibrate
from censjax.core.solve.restricted import Restriction
from censjax.inputs.records import Record
from censjax.results.coefficients import Coefficients, Columns, variances_of
from censjax.results.surface import Pieces, Surface


@dataclass(frozen=True)
class Ratios:
    """Estimates with the noise in their common denominator D.

    Attributes:
        cross: (p,) their covariances with log D.
        noise: the variance of log D, which for one instrument is 1 / F.
        spare: the number of instruments beyond the endogenous regressors, if they were combined as in LIML.
        roots: the two smallest roots of the reduced form's rank test then.
    """

    kind: ClassVar[str] = "weak instruments"

    coefficients: Coefficients
    cross: np.ndarray
    noise: float
    df: int | None
    spare: int = 0
    roots: tuple[float, float] = (0.0, np.inf)

    def record(self) -> Record:
        numbers = {name: getattr(self, name) for name in ("cross", "noise", "df", "spare", "roots")}
        return {"coefficients": self.coefficients.record(), **numbers}

    @classmethod
    def restored(cls, record: Record) -> "Ratios":
        own: Record = {**record, "coefficients": Coefficients.restored(record["coefficients"])}
        return cls(**own)

    def combined(self, names: tuple[str, ...], slopes: np.ndarray, more: np.ndarray) -> "Ratios":
        """Linear combinations (e, p) of the estimates, which have a further covariance (e, e) of their own."""
        covariance = slopes @ self.coefficients.covariance @ slopes.T + more
        combinations = Coefficients(names, slopes @ self.coefficients.estimates, covariance)
        return replace(self, coefficients=combinations, cross=slopes @ self.cross)

    def statistic(self, gaps: np.ndarray, slopes: np.ndarray) -> float:
        """The test of r linear restrictions with these slopes (r, p), which the estimates miss by `gaps` (r,)."""
        cross = np.outer(gaps, slopes @ self.cross)
        spread = slopes @ self.coefficients.covariance @ slopes.T + cross + cross.T + self.noise * np.outer(gaps, gaps)
        scaled, scale = equilibrate(spread)
        return float(gaps / scale @ np.linalg.lstsq(scaled, gaps / scale)[0])

    def pvalue(self, statistic: float, restrictions: int = 1) -> float:
        if not self.spare:
            return joint_pvalue(statistic, restrictions, self.df)
        # Given the larger root b, the ratio is χ²(r) / (1 - q / b), where q is χ² with the spare degrees of freedom.
        smaller, larger = self.roots
        top, (angles, shares) = min(larger, 4.0 * self.spare + 400), _quarter_circle()
        spare, half = top * np.sin(angles) ** 2, self.spare / 2
        density = np.exp(special.xlogy(half - 1, spare / 2) - spare / 2 - special.gammaln(half)) / 2
        scaled = statistic * (1 - smaller / larger) * (1 - spare / larger)
        tails = np.array([joint_pvalue(value, restrictions, self.df) for value in scaled])
        return float(min(1.0, special.chdtrc(self.spare, top) + (tails * density * top * np.sin(2 * angles)) @ shares))

    def judged(self, statistic: float, restrictions: int) -> tuple[float, float]:
        """The statistic on the scale of a test with no spare instruments, and its p-value."""
        pvalue = self.pvalue(statistic, restrictions)
        if not self.spare or pvalue < 1e-100:
            return statistic, pvalue
        if self.df is None:
            return float(special.chdtri(restrictions, pvalue)), pvalue
        left = self.df - restrictions + 1
        return float(self.df * (1 / special.betaincinv(left / 2, restrictions / 2, pvalue) - 1)), pvalue

    def critical(self, alpha: float) -> float:
        """The statistic for one coefficient at which its p-value is `alpha`."""
        least = critical_value(alpha, self.df) ** 2
        if not self.spare:
            return least
        if self.pvalue(1e9 * least) >= alpha:
            return np.inf
        from scipy import optimize

        return float(
            np.exp(optimize.brentq(lambda v: self.pvalue(np.exp(v)) - alpha, *np.log([least / 2, 1e9 * least])))
        )

    def confidence_set(self, place: int, critical: float) -> Pieces:
        """The values of one coefficient at which the statistic is at most `critical`."""
        estimate, variance = self.coefficients.estimates[place], self.coefficients.covariance[place, place]
        curve, cross = 1 / critical - self.noise, self.cross[place]
        if (discriminant := cross**2 + curve * variance) < 0 or (discriminant == 0 and curve <= 0):
            return ((-np.inf, np.inf),)
        low, high = sorted(float(estimate - (cross + sign * discriminant**0.5) / curve) for sign in (1, -1))
        return ((low, high),) if curve > 0 else ((-np.inf, low), (high, np.inf))

    def columns(self, constants: np.ndarray, slopes: np.ndarray, alpha: float, tests: bool = True) -> Columns:
        """The hull of the set for each of `constants + slopes @ estimates` and, with `tests`, the test of zero."""
        values, cross = constants + slopes @ self.coefficients.estimates, slopes @ self.cross
        variances, curve = variances_of(slopes, self.coefficients.covariance), 1 / self.critical(alpha) - self.noise
        columns = {}
        for name, sign in (("conf_low", -1), ("conf_high", 1)):
            if curve > 0:
                columns[name] = values + (sign * np.sqrt(cross**2 + curve * variances) - cross) / curve
            else:
                columns[name] = np.where(slopes.any(axis=1), sign * np.inf, values)
        if not tests:
            return columns
        with np.errstate(divide="ignore", invalid="ignore"):
            squares = values**2 / (variances + (2 * cross + self.noise * values) * values)
            statistics, pvalues = np.transpose([self.judged(square, 1) for square in squares])
        return columns | {"statistic": np.sign(values) * np.sqrt(statistics), "p_value": pvalues}

    @cached_property
    def surface(self) -> "RatioSurface":
        scaled, scale = equilibrate(self.coefficients.covariance)
        variances, axes = np.linalg.eigh(scaled)
        # With fewer clusters than coefficients, some directions have no variance.
        roots = np.sqrt(np.maximum(variances, 1e-14))
        lean = axes.T @ (self.cross / scale) / roots * (variances > 1e-12)
        objective, zeros = _Fieller(lean, max(self.noise - lean @ lean, 0.0)), np.zeros(len(lean))
        best = Solution(zeros, objective(zeros), np.asarray(Status.CONVERGED.value), 0, 0.0)
        jacobian = scale[:, None] * axes * roots
        return RatioSurface(objective, best, self.coefficients.estimates, jacobian, np.eye(len(lean)), ratios=self)


@dataclass(frozen=True, kw_only=True)
class RatioSurface(Surface):
    """Minus half of the statistic, whose linear restrictions and profile sets need no search."""

    ratios: Ratios

    def ratio(self, restrict: Callable[[np.ndarray], Restriction]) -> float:
        at = restrict(self.coefficients)
        is_linear = not at.hessians.any() and np.array_equal(at.jacobian, restrict(1.1 * self.coefficients).jacobian)
        return self.ratios.statistic(at.value, at.jacobian) if is_linear else super().ratio(restrict)

    def confidence_set(self, coefficient: int, critical: float) -> Pieces:
        return self.ratios.confidence_set(coefficient, max(critical, 1e-300))


@dataclass(frozen=True)
class _Fieller:
    """-u'u / 2((1 - lean'u)² + spread u'u), in whitened distances u from the estimates."""

    lean: np.ndarray
    spread: float

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        square, line, identity = params @ params, 1 - self.lean @ params, np.eye(len(params))
        below, slope = line**2 + self.spread * square, self.spread * params - line * self.lean
        ratio = square / below
        gradient = (ratio * slope - params) / below
        both = 2 * np.outer(gradient, slope)
        hessian = ratio * (np.outer(self.lean, self.lean) + self.spread * identity) - identity - both - both.T
        return Derivatives(-ratio / 2, gradient, hessian / below)


@cache
def _quarter_circle() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(96)
    return (nodes + 1) * np.pi / 4, weights * np.pi / 4

"""Instrumental variables on the transformed columns, with each row's influence.

The controls are partialled out first. Every estimate here then has one instrument for each endogenous regressor, and
they differ only in that instrument and in the rows' weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import add_at, fetched, is_traced, namespace, safe_root
from censjax.core.inference.sandwich import Grouping, meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.errors import IdentificationError
from censjax.estimators.moments.regression import enlarged_by, leverages, regressed
from censjax.inputs.faults import possibly
from censjax.inputs.moments.basis import product, whitened
from censjax.inputs.survey import Survey
from censjax.results.leverage import enlargement
from censjax.runtime.passes import ByBlock, blocks, filled, summed

_MOST_CLUSTER_LEVERAGE = 0.9
# Between these leverages in the instruments, the pooled variance takes the place of a row's own squared residual.
_POOLING = (0.1, 0.25)


@dataclass(frozen=True)
class Partialled:
    """What a weighted regression on the controls leaves of the outcome and the endogenous regressors.

    Attributes:
        columns: (1 + m, n) those residuals.
        coefficients: (1 + m, k) of that regression.
        leveraged: whether the errors allow for the leverage of the rows or, if there are `clusters`, of those.
    """

    regression: SeriesSmoother
    columns: np.ndarray
    coefficients: np.ndarray
    leveraged: bool
    clusters: Grouping | None

    def purged(self, instruments: np.ndarray) -> np.ndarray:
        """An orthonormal basis for what some instruments (l, n) add to the controls."""
        return whitened(regressed(self.regression, instruments)[1], self.regression.weights)

    def reduced_form(self, purged: np.ndarray) -> "ReducedForm":
        lever = purged * (self.regression.weights / self.regression.weights.sum())
        return ReducedForm(
            self.columns, purged, fetched(lever @ self.columns.T), lever, self._enlargement(purged, lever)
        )

    @cached_property
    def _leverage(self) -> np.ndarray:
        return leverages(self.regression)

    def _enlargement(self, purged: np.ndarray, lever: np.ndarray) -> np.ndarray:
        if not self.leveraged:
            return enlarged_by(None, self.regression.weights)
        xp = namespace(lever)
        if self.clusters is None:
            return enlargement(self._leverage + xp.einsum("ln,ln->n", lever, purged))
        # A cluster's leverage is taken along the instruments, where dummies that are nested in it have none.
        (basis, weights, inverse), (ids, strata) = self.regression, self.clusters[:2]
        fitted, whole = xp.zeros((2, len(strata)))
        for share in lever:
            controls, own = (add_at(xp.zeros((len(part), len(strata))), ids, part * share) for part in (basis, purged))
            fitted += xp.einsum("kg,kg->g", inverse @ controls, controls) + (own**2).sum(axis=0) / weights.sum()
            whole = add_at(whole[None], ids, (share**2 / xp.where(weights > 0, weights, 1.0))[None])[0]
        # This is the jackknife's factor, less the one that the plain sandwich has already.
        leverage = xp.minimum(fitted / xp.maximum(whole, 1e-100), _MOST_CLUSTER_LEVERAGE)
        return xp.maximum((1 - 1 / len(strata)) / (1 - leverage), 1.0)[ids]


class ReducedForm(NamedTuple):
    """The regression of partialled columns (1 + m, n) on instruments (l, n) that are orthonormal and purged.

    Attributes:
        coefficients: (l, 1 + m).
        lever: (l, n) their derivative in a column's rows.
        enlargement: (n,) what restores the residuals, which fitting their own rows has shrunk.
    """

    columns: np.ndarray
    instruments: np.ndarray
    coefficients: np.ndarray
    lever: np.ndarray
    enlargement: np.ndarray


class Slopes(NamedTuple):
    """The endogenous regressors' coefficients (m,), and the reduced form on the m instruments that gave them."""

    estimates: np.ndarray
    form: ReducedForm

    @property
    def contrast(self) -> np.ndarray:
        """(1 + m,) what turns the columns into the residual."""
        return namespace(self.estimates).append(1.0, -self.estimates)

    @property
    def inverse(self) -> np.ndarray:
        """(m, m) of the first stage."""
        return namespace(self.estimates).linalg.inv(self.form.coefficients[:, 1:])


class Transformation(NamedTuple):
    """How the columns became μ + D (column - μ) / π.

    Attributes:
        gappy: (1 + m,) which columns have missing values.
        residuals: (t, n) those columns minus μ on the complete rows, and 0 elsewhere.
        inverse: (n,) D / π.
        regression: μ's, if it is a series, with the `enlargement` (n,) for each row's leverage in it.
    """

    gappy: np.ndarray
    residuals: np.ndarray
    inverse: np.ndarray
    regression: SeriesSmoother | None
    enlargement: np.ndarray


class Influence(NamedTuple):
    """Each row's effect (q, n) on some estimates.

    Attributes:
        given: maps some rows (r,) and residuals (1 + m,) of the columns to what the effect (q, r) would be with those.
    """

    own: ByBlock
    given: Callable[[np.ndarray | slice, np.ndarray], np.ndarray]

    @classmethod
    def mixing(cls, mix: np.ndarray, parts: "list[Influence]") -> "Influence":
        """Of linear combinations (q, ·) of the parts' estimates."""
        return cls(
            lambda rows: mix @ _stacked([part.own(rows) for part in parts]),
            lambda rows, left: mix @ _stacked([part.given(rows, left) for part in parts]),
        )


@dataclass(frozen=True)
class System:
    """A linear model on n rows.

    Attributes:
        controls: (k, n) a well-conditioned basis.
        columns: (1 + m, n) the outcome and the endogenous regressors.
        excluded: (l, n) the instruments.
        weights: (n,) the sampling weights, times D / π if the rows are weighted and not transformed.
        restore: (p, k + m) takes the basis's coefficients and the slopes to the coefficients that are reported.
        leveraged: whether the errors allow for leverage.
        first_step: adds to some influences (q, n) what the estimation of D / π in the weights does.
    """

    controls: np.ndarray
    columns: np.ndarray
    excluded: np.ndarray
    weights: np.ndarray
    survey: Survey
    restore: np.ndarray
    leveraged: bool
    transformation: Transformation | None = None
    first_step: Callable[[np.ndarray], np.ndarray] | None = None

    def partialled(self, controls: np.ndarray, weights: np.ndarray) -> Partialled:
        regression = SeriesSmoother.of(controls, weights)
        coefficients, residuals = regressed(regression, self.columns)
        return Partialled(regression, residuals, coefficients, self.leveraged, self.survey.clusters)

    @cached_property
    def plain(self) -> Partialled:
        return self.partialled(self.controls, self.weights)

    @cached_property
    def reduced_form(self) -> ReducedForm:
        return self.plain.reduced_form(self.plain.purged(self.excluded))

    @cached_property
    def two_stage(self) -> Slopes:
        form = self.reduced_form
        if len(form.instruments) == len(self.columns) - 1:
            return self._solved(form)
        return self.combining(form.coefficients[:, 1:])

    def combining(self, combinations: np.ndarray) -> Slopes:
        """The slopes from m combinations (l, m) of the reduced form's instruments."""
        axes = namespace(combinations).linalg.qr(combinations)[0]
        return self._solved(self.plain.reduced_form(axes.T @ self.reduced_form.instruments))

    def slopes(self, part: Partialled, instruments: np.ndarray) -> Slopes:
        """The slopes from any m instruments."""
        return self._solved(part.reduced_form(part.purged(instruments)))

    def _solved(self, form: ReducedForm) -> Slopes:
        stages, xp = form.coefficients[:, 1:], namespace(form.coefficients)
        sizes = xp.maximum(fetched(form.columns[1:].max(axis=1)), 1e-300)
        if len(stages) < len(sizes) or (xp is np and (np.linalg.svd(stages / sizes, compute_uv=False) < 1e-13).any()):
            raise IdentificationError(
                "The endogenous regressors are not identified: given the controls, the instruments are exactly "
                "uncorrelated with them or with a combination of them."
            )
        return Slopes(xp.linalg.solve(stages, form.coefficients[:, 0]), form)

    def coefficients(self, slopes: Slopes) -> np.ndarray:
        """(p,). The controls' are those of least squares, given the slopes."""
        return self.restore @ _stacked([slopes.contrast @ self.plain.coefficients, slopes.estimates])

    def influence(self, slopes: Slopes) -> Influence:
        """(p, n) each row's, on `coefficients`."""
        part, enlarged = self.plain, self.two_stage.form.enlargement
        direct, through_slopes = self.restore[:, : len(self.controls)], self.restore[:, len(self.controls) :]
        through_slopes, direct = through_slopes - direct @ part.coefficients[1:].T, direct @ part.regression.inverse
        of_slopes = self.scores(slopes.form, slopes.inverse, slopes.contrast)
        of_controls = self._scores(
            lambda rows: self.controls[:, rows] * self.weights[rows],
            lambda rows: slopes.contrast @ part.columns[:, rows],
            slopes.contrast,
            enlarged,
        )
        return Influence.mixing(_stacked([direct.T, through_slopes.T]).T, [of_controls, of_slopes])

    def denominator(self, slopes: Slopes) -> Influence:
        """(1, n) each row's influence on the logarithm of the first stage's determinant."""
        pairs = zip(slopes.inverse, np.eye(len(self.columns))[1:], strict=True)
        parts = [self.scores(slopes.form, row[None], column) for row, column in pairs]
        # With no endogenous regressor the determinant is 1.
        parts = parts or [self.scores(slopes.form, np.zeros((1, 0)), slopes.contrast)]
        return Influence.mixing(np.ones((1, len(parts))), parts)

    def scores(self, form: ReducedForm, mix: np.ndarray, contrast: np.ndarray) -> Influence:
        """(q, n) each row's influence on mix @ form.coefficients @ contrast."""
        fitted = form.coefficients @ contrast

        def residuals(rows: slice) -> np.ndarray:
            return contrast @ form.columns[:, rows] - product(fitted[None], form.instruments[:, rows])[0]

        return self._scores(lambda rows: product(mix, form.lever[:, rows]), residuals, contrast, form.enlargement)

    def _scores(self, lever: ByBlock, residuals: ByBlock, contrast: np.ndarray, enlarged: np.ndarray) -> Influence:
        own = self._own_scores(lever, residuals, contrast, enlarged)
        return Influence(own, lambda rows, left: lever(rows) * (contrast @ left))

    def _own_scores(self, lever: ByBlock, residuals: ByBlock, contrast: np.ndarray, enlarged: np.ndarray) -> ByBlock:
        """(q, n) each row's influence on lever @ (contrast @ columns), which leaves these residuals (n,)."""
        count, moved = len(self.weights), self.transformation

        def as_if_seen(rows: slice) -> np.ndarray:
            return lever(rows) * (residuals(rows) * enlarged[rows])

        if self.first_step and len(lever(slice(1))):
            whole = self.first_step(as_if_seen(slice(None)))
            return lambda rows: whole[:, rows]
        if not moved or not possibly(contrast[moved.gappy]) or not (mean := moved.regression):
            return as_if_seen
        # A complete row also moves μ, and so every row that μ stands in for. That fades if π is right.
        shared = summed(count, lambda rows: lever(rows) * (1 - moved.inverse[rows]) @ mean.basis[:, rows].T)
        through_mean = shared @ mean.inverse

        def transformed(rows: slice) -> np.ndarray:
            surprise, own = product(contrast[None, moved.gappy], moved.residuals[:, rows])[0], residuals(rows)
            if self.leveraged and self.survey.clusters:
                own, surprise = own * enlarged[rows], surprise * enlarged[rows]
            elif self.leveraged:
                own = (own - surprise * moved.inverse[rows]) * enlarged[rows]
                surprise = surprise * moved.enlargement[rows]
                own += surprise * moved.inverse[rows]
            return lever(rows) * own + through_mean @ mean.basis[:, rows] * (surprise * mean.weights[rows])

        return transformed

    def covariance(self, *influences: Influence) -> np.ndarray:
        """Of the estimates that have these influences, one after another."""
        places, pooled, roots = self._sparse_rows

        def own(rows: slice) -> tuple[np.ndarray, slice]:
            stacked = _stacked([part.own(rows) for part in influences])
            return stacked * safe_root(1 - pooled[rows]) if len(roots) and not self.survey.clusters else stacked, rows

        spread = meat(map(own, blocks(len(self.weights))), self.survey.clusters)
        for left in roots:
            stacked = _stacked([part.given(places, left) for part in influences])
            spread += stacked * pooled[places] @ stacked.T
        return fetched(spread)

    @cached_property
    def _sparse_rows(self) -> tuple[np.ndarray | slice, np.ndarray, np.ndarray]:
        """The rows that an instrument nearly singles out, whose residuals say nothing of their variance.

        Also returns each row's share (n,) of the pooled covariance of the residuals, and a root of that.
        """
        form, xp = self.reduced_form, namespace(self.columns)
        leverage = xp.einsum("ln,ln->n", form.lever, form.instruments)
        if self.survey.cov_type != "robust" or not (is_traced(leverage) or leverage.max() > _POOLING[0]):
            return np.zeros(0, dtype=int), np.zeros(0), np.zeros((0, len(self.columns)))
        left = (form.columns - form.coefficients.T @ form.instruments) * form.enlargement
        root = fetched(xp.linalg.qr((left * safe_root(self.weights / self.weights.sum())).T, mode="r"))
        pooled = xp.clip((leverage - _POOLING[0]) / (_POOLING[1] - _POOLING[0]), 0.0, 1.0)
        return np.flatnonzero(pooled) if xp is np else slice(None), pooled, root

    def whole(self, slopes: Slopes) -> np.ndarray:
        """`influence` as one array."""
        return filled(len(self.restore), len(self.weights), self.influence(slopes).own)


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    return namespace(parts).concatenate(parts)

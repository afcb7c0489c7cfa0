"""Instrumental variables on the transformed columns, with each row's influence.

The controls are partialled out first. Every estimate here then has one instrument for each endogenous regressor, and
they differ only in that instrument and in the rows' weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from censjax.core.inference.sandwich import meat
from censjax.core.sel.missing import SeriesSmoother
from censjax.errors import IdentificationError
from censjax.estimators.moments.regression import enlarged_by, leverages, regressed
from censjax.inputs.moments.basis import product, whitened
from censjax.inputs.survey import Survey
from censjax.runtime.passes import ByBlock, blocks, filled, summed


@dataclass(frozen=True)
class Partialled:
    """What a weighted regression on the controls leaves of the outcome and the endogenous regressors.

    Attributes:
        columns: (1 + m, n) those residuals.
        coefficients: (1 + m, k) of that regression.
        leverage: (n,) each row's in it, or None if the errors take no account of that.
    """

    regression: SeriesSmoother
    columns: np.ndarray
    coefficients: np.ndarray
    leverage: np.ndarray | None

    def purged(self, instruments: np.ndarray) -> np.ndarray:
        """An orthonormal basis for what some instruments (l, n) add to the controls."""
        return whitened(regressed(self.regression, instruments)[1], self.regression.weights)

    def reduced_form(self, purged: np.ndarray) -> "ReducedForm":
        lever = purged * (self.regression.weights / self.regression.weights.sum())
        leverage = None if self.leverage is None else self.leverage + np.einsum("ln,ln->n", lever, purged)
        return ReducedForm(self.columns, purged, lever @ self.columns.T, lever, enlarged_by(leverage, lever.shape[1]))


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
        return np.r_[1.0, -self.estimates]

    @property
    def inverse(self) -> np.ndarray:
        """(m, m) of the first stage."""
        return np.linalg.inv(self.form.coefficients[:, 1:])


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
        return Partialled(regression, residuals, coefficients, leverages(regression) if self.leveraged else None)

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
        return self._solved(self.plain.reduced_form(np.linalg.qr(combinations)[0].T @ self.reduced_form.instruments))

    def slopes(self, part: Partialled, instruments: np.ndarray) -> Slopes:
        """The slopes from any m instruments."""
        return self._solved(part.reduced_form(part.purged(instruments)))

    def _solved(self, form: ReducedForm) -> Slopes:
        stages, sizes = form.coefficients[:, 1:], np.maximum(form.columns[1:].max(axis=1), 1e-300)
        if len(stages) < len(sizes) or (np.linalg.svd(stages / sizes, compute_uv=False) < 1e-13).any():
            raise IdentificationError(
                "The endogenous regressors are not identified: given the controls, the instruments are exactly "
                "uncorrelated with them or with a combination of them."
            )
        return Slopes(np.linalg.solve(stages, form.coefficients[:, 0]), form)

    def coefficients(self, slopes: Slopes) -> np.ndarray:
        """(p,). The controls' are those of least squares, given the slopes."""
        return self.restore @ np.r_[slopes.contrast @ self.plain.coefficients, slopes.estimates]

    def influence(self, slopes: Slopes) -> ByBlock:
        """(p, n) each row's, on `coefficients`."""
        part, enlarged = self.plain, self.two_stage.form.enlargement
        direct, through_slopes = np.split(self.restore, [len(self.controls)], axis=1)
        through_slopes, direct = through_slopes - direct @ part.coefficients[1:].T, direct @ part.regression.inverse
        of_slopes = self.scores(slopes.form, slopes.inverse, slopes.contrast)
        of_controls = self._scores(
            lambda rows: self.controls[:, rows] * self.weights[rows],
            lambda rows: slopes.contrast @ part.columns[:, rows],
            slopes.contrast,
            enlarged,
        )
        mix = np.hstack([direct, through_slopes])
        return lambda rows: mix @ np.concatenate([of_controls(rows), of_slopes(rows)])

    def denominator(self, slopes: Slopes) -> ByBlock:
        """(1, n) each row's influence on the logarithm of the first stage's determinant."""
        pairs = zip(slopes.inverse, np.eye(len(self.columns))[1:], strict=True)
        parts = [self.scores(slopes.form, row[None], column) for row, column in pairs]
        return lambda rows: sum((part(rows) for part in parts), np.zeros((1, len(self.weights[rows]))))

    def scores(self, form: ReducedForm, mix: np.ndarray, contrast: np.ndarray) -> ByBlock:
        """(q, n) each row's influence on mix @ form.coefficients @ contrast."""
        fitted = form.coefficients @ contrast

        def residuals(rows: slice) -> np.ndarray:
            return contrast @ form.columns[:, rows] - product(fitted[None], form.instruments[:, rows])[0]

        return self._scores(lambda rows: product(mix, form.lever[:, rows]), residuals, contrast, form.enlargement)

    def _scores(self, lever: ByBlock, residuals: ByBlock, contrast: np.ndarray, enlarged: np.ndarray) -> ByBlock:
        """(q, n) each row's influence on lever @ (contrast @ columns), which leaves these residuals (n,)."""
        count, moved = len(self.weights), self.transformation

        def as_if_seen(rows: slice) -> np.ndarray:
            return lever(rows) * (residuals(rows) * enlarged[rows])

        if self.first_step:
            whole = self.first_step(as_if_seen(slice(None)))
            return lambda rows: whole[:, rows]
        if not moved or not contrast[moved.gappy].any() or not (mean := moved.regression):
            return as_if_seen
        # A complete row also moves μ, and so every row that μ stands in for. That fades if π is right.
        shared = summed(count, lambda rows: lever(rows) * (1 - moved.inverse[rows]) @ mean.basis[:, rows].T)
        through_mean = shared @ mean.inverse

        def transformed(rows: slice) -> np.ndarray:
            surprise, own = product(contrast[None, moved.gappy], moved.residuals[:, rows])[0], residuals(rows)
            if self.leveraged:
                own = (own - surprise * moved.inverse[rows]) * enlarged[rows]
                surprise = surprise * moved.enlargement[rows]
                own += surprise * moved.inverse[rows]
            return lever(rows) * own + through_mean @ mean.basis[:, rows] * (surprise * mean.weights[rows])

        return transformed

    def covariance(self, *influences: ByBlock) -> np.ndarray:
        """Of the estimates that have these influences, one after another."""
        stacked = ((np.concatenate([part(rows) for part in influences]), rows) for rows in blocks(len(self.weights)))
        return meat(stacked, self.survey.clusters)

    def whole(self, slopes: Slopes) -> np.ndarray:
        """`influence` as one array."""
        return filled(len(self.restore), len(self.weights), self.influence(slopes))

"""Efficiency bounds and tests of a SEL fit's assumptions."""

import numpy as np
import pandas as pd

from censjax.core.arrays import to_numpy
from censjax.core.inference.distributions import as_chi_square, joint_pvalue
from censjax.core.inference.sandwich import meat
from censjax.core.sel.derivatives import implied_instruments, local_fit
from censjax.core.sel.missing import Missing, SeriesSmoother, fit_logit
from censjax.core.sel.problem import linearise
from censjax.errors import OptionError
from censjax.inputs.moments.basis import whitened
from censjax.inputs.moments.conditioning import bounded
from censjax.inputs.moments.data import MomentData
from censjax.results.moments.state import SELState
from censjax.results.result import Test

_TEST_ANCHORS = 256
_BLOCK = 4096


def response_test(data: MomentData) -> Test:
    """A robust score test that the always-seen endogenous variables add nothing to a logit of response on X."""
    if not data.incomplete or not data.always_seen.variables:
        raise OptionError(
            "The response test needs missing values and a variable that is endogenous or auxiliary and always seen."
        )
    weights, observed = data.survey.weights, 1.0 * data.observed
    exogenous, others = ([bounded(1.0 * f.values, 2.0) for f in x.features] for x in (data.given, data.always_seen))
    # Z could otherwise pass for a predictor by standing in for a curve or an interaction in X.
    curves = [column**power for column in exogenous for power in (2, 3)]
    few = len(exogenous) ** 2 / 2 < min(50, observed.sum() / 30)
    pairs = [a * b for place, a in enumerate(exogenous if few else ()) for b in exogenous[:place]]
    null = whitened(np.array([np.ones(len(weights)), *data.given.coordinates(2.0), *curves, *pairs]), weights)
    chance, _ = fit_logit(null, observed, weights)

    regression = SeriesSmoother.of(null, weights * chance * (1 - chance))
    tested = np.array([*data.always_seen.coordinates(2.0), *(column**2 for column in others)])
    tested = whitened(tested - regression(tested), regression.weights, scale=1.0) * weights
    totals = tested @ (observed - chance)
    # Given X a response's variance is known, which is far less noisy than its squared residual.
    variances = chance * (1 - chance) / (1 - np.minimum(regression.leverages(), 0.5))
    residuals = observed - chance if data.survey.clusters else np.sqrt(variances)
    spread = meat([(tested * residuals, slice(None))], data.survey.clusters)
    statistic = float(totals @ np.linalg.lstsq(spread, totals)[0])
    hypothesis = f"response independent of {', '.join(data.always_seen.variables)}, given the exogenous variables"
    return Test("Score test", hypothesis, statistic, len(totals), joint_pvalue(statistic, len(totals), data.survey.df))


def efficiency_bounds(state: SELState, names: tuple[str, ...]) -> pd.DataFrame:
    """n times the variance that the estimated optimal instruments give, for D g / π and for ρ."""
    if state.missing is None or state.missing.regression is None:
        raise OptionError('Efficiency bounds compare samples, so they need missing values and missing="efficient".')
    count = len(state.data.observed)
    if fit := state.closed_form:
        covariances = fit.validation_covariance(), fit.ratios.coefficients.covariance
    else:
        covariances = _conditional_covariances(state, state.missing)
    validation, full = (count * np.diagonal(covariance) for covariance in covariances)
    return pd.DataFrame({"validation": validation, "full": full, "gain": validation / full - 1}, index=list(names))


def _conditional_covariances(state: SELState, missing: Missing) -> tuple[np.ndarray, np.ndarray]:
    problem, count = state.conditional()[0], len(state.data.observed)
    transformed, jacobian = linearise(problem.moments, state.surface.best.params)
    weighted = problem.near.arrange(missing._replace(regression=None).transform(state.untransformed))

    def bound(moments: np.ndarray) -> np.ndarray:
        instruments = np.asarray(implied_instruments(problem.near, moments, jacobian))
        slope = np.einsum("qpn,qrn->pr", instruments, jacobian, optimize=True)
        scores = np.einsum("qpn,qn->pn", instruments, moments)
        influence = state.surface.jacobian @ np.linalg.solve(slope, problem.near.restore(scores, count))
        return meat([(influence, slice(None))], state.data.survey.clusters)

    return bound(weighted), bound(transformed)


def specification_test(state: SELState) -> Test:
    """Test that the moments' local means are zero, by their sum of squares and its weighted χ² law."""
    if state.missing is not None and state.missing.regression is None:
        raise OptionError('The specification test does not allow for the weights of missing="ipw". Use "efficient".')
    (problem, params, units), count = state.conditional(), len(state.data.observed)
    moments, jacobian = (np.asarray(part) for part in linearise(problem.moments, params))
    near = to_numpy(problem.near)
    means, slopes, variances = (np.asarray(part) for part in local_fit(problem.near, moments, jacobian))

    # Neighbouring anchors say the same, so a few of them, each with its neighbours' weight, are enough.
    used = np.flatnonzero(near.anchors.weights > 0)
    groups = np.array_split(used, min(len(used), max(_TEST_ANCHORS // len(moments) // (1 if count < 50_000 else 4), 8)))
    chosen = np.array([group[len(group) // 2] for group in groups])
    curvature, axes = np.linalg.eigh(np.moveaxis(variances[..., chosen], -1, 0))
    shares = np.array([near.anchors.weights[group].sum() for group in groups])
    roots = np.sqrt(
        shares[:, None] / np.where(curvature > 1e-12 * curvature.max(axis=1, keepdims=True), curvature, np.inf)
    )
    standardise = np.swapaxes(axes, 1, 2) * roots[:, :, None]

    totals = np.einsum("mrq,qm->mr", standardise, means[:, chosen]).ravel()
    pull = np.einsum("mrq,qpm->mrp", standardise, slopes[..., chosen]).reshape(len(totals), -1)
    influence = near.arrange(np.linalg.solve(units, state.influence)) * (near.rows.mass > 0)

    def parts(first: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(first, first + _BLOCK)
        own = (standardise @ moments[:, rows]) * np.asarray(near.weights_between(chosen, rows))[:, None]
        return own.reshape(len(totals), -1) + pull @ influence[:, rows], near.order[rows]

    spread = np.linalg.eigvalsh(meat(map(parts, range(0, count, _BLOCK)), state.data.survey.clusters))
    if spread[-1] < 1e-9 or totals @ totals < 1e-14:
        raise OptionError("The model is just identified, so the data cannot contradict it.")
    large = spread > 5e-3 * spread[-1]
    statistic = as_chi_square(max(float(totals @ totals - spread[~large].sum()), 0.0), spread[large])
    df = int(large.sum())
    return Test(
        "Specification test", "the conditional moment restriction", statistic, df, joint_pvalue(statistic, df, None)
    )

"""Instrument strength, efficiency bounds and tests of a SEL fit's assumptions."""

import numpy as np
import pandas as pd

from censjax.core.arrays import to_numpy
from censjax.core.inference.distributions import as_chi_square, joint_pvalue
from censjax.core.inference.sandwich import meat
from censjax.core.sel.derivatives import implied_instruments, local_fit
from censjax.core.sel.missing import SeriesSmoother, fit_logit
from censjax.core.sel.problem import linearise
from censjax.errors import OptionError
from censjax.inputs.moments.conditioning import bounded, whitened
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel
from censjax.results.moments.state import SELState
from censjax.results.result import Test

_TEST_ANCHORS = 256
_BLOCK = 4096


def first_stage_strength(model: LinearModel, data: MomentData) -> dict[str, float]:
    """The robust F statistic of the excluded instruments, for each endogenous regressor, on the complete rows."""
    if not model.endogenous:
        return {}
    weights = data.survey.weights * data.observed
    controls = [column for name, column in model.instruments.items() if name in model.regressors]
    excluded = np.array([column for name, column in model.instruments.items() if name not in model.regressors])
    base = np.linalg.qr(np.array(controls).reshape(-1, len(weights)).T)[0].T

    def residual(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return values - SeriesSmoother.of(basis, weights)(values) if len(basis) else values

    instruments = residual(excluded, base)
    instruments /= np.linalg.norm(instruments, axis=1, keepdims=True)
    targets = residual(np.array([model.regressors[name] for name in model.endogenous]), base)
    fitted, strengths = targets - residual(targets, instruments), {}
    for place, name in enumerate(model.endogenous):
        # Sanderson and Windmeijer: the instruments must explain what the other regressors' first stages do not.
        others = np.arange(len(targets)) != place
        slopes = np.linalg.lstsq((fitted[others] * weights**0.5).T, fitted[place] * weights**0.5)[0]
        target, spare = targets[place] - slopes @ targets[others], len(instruments) - others.sum()
        scores = instruments * weights * residual(target, instruments)
        total, spread = instruments @ (weights * target), meat([(scores, slice(None))], data.survey.clusters)
        strengths[name] = float(total @ np.linalg.lstsq(spread, total)[0] / spare) if spare > 0 else 0.0
    return strengths


def response_test(data: MomentData) -> Test:
    """A robust Wald test that the always-seen endogenous variables add nothing to a logit of response on X."""
    if not data.incomplete or not data.always_seen.variables:
        raise OptionError(
            "The response test needs missing values and a variable that is endogenous or auxiliary and always seen."
        )
    exogenous, others = ([bounded(c, 2.0) for c in part.terms.values()] for part in (data.given, data.always_seen))
    # Z could otherwise pass for a predictor by standing in for a curve or an interaction in X.
    curves = [column**power for column in exogenous for power in (2, 3)]
    pairs = [a * b for place, a in enumerate(exogenous) for b in exogenous[:place]]
    flexible = exogenous + curves + (pairs if len(pairs) < min(50, data.observed.sum() / 30) else [])
    ones = np.ones((1, len(data.observed)))
    kept = len(whitened(np.array(flexible))) if flexible else 0
    basis = np.concatenate([ones, whitened(np.array(flexible + others + [column**2 for column in others]))])

    weights = data.survey.weights
    chance, solution = fit_logit(basis, 1.0 * data.observed, weights)
    inverse = np.linalg.pinv(-solution.derivatives.hessian, rtol=1e-9, hermitian=True)[1 + kept :]
    spread = meat([(inverse @ basis * weights * (data.observed - chance), slice(None))], data.survey.clusters)
    slopes = solution.params[1 + kept :]
    statistic = float(slopes @ np.linalg.lstsq(spread, slopes)[0])
    hypothesis = f"response independent of {', '.join(data.always_seen.variables)}, given the exogenous variables"
    return Test("Wald test", hypothesis, statistic, len(slopes), joint_pvalue(statistic, len(slopes), data.survey.df))


def efficiency_bounds(state: SELState, names: tuple[str, ...]) -> pd.DataFrame:
    """n times the variance that the estimated optimal instruments give, for D g / π and for ρ."""
    if state.missing is None or state.missing.regression is None:
        raise OptionError('Efficiency bounds compare samples, so they need missing values and missing="efficient".')
    problem, count = state.problem, len(state.data.observed)
    transformed, jacobian = linearise(problem.moments, state.surface.best.params)
    weighted = problem.near.arrange(state.missing._replace(regression=None).transform(state.untransformed))

    def bound(moments: np.ndarray) -> np.ndarray:
        instruments = np.asarray(implied_instruments(problem.near, moments, jacobian))
        slope = np.einsum("qpn,qrn->pr", instruments, jacobian, optimize=True)
        scores = np.einsum("qpn,qn->pn", instruments, moments)
        influence = state.surface.jacobian @ np.linalg.solve(slope, problem.near.restore(scores, count))
        return count * np.diagonal(meat([(influence, slice(None))], state.data.survey.clusters))

    validation, full = bound(weighted), bound(transformed)
    return pd.DataFrame({"validation": validation, "full": full, "gain": validation / full - 1}, index=list(names))


def specification_test(state: SELState) -> Test:
    """Test that the moments' local means are zero, by their sum of squares and its weighted χ² law."""
    if state.missing is not None and state.missing.regression is None:
        raise OptionError('The specification test does not allow for the weights of missing="ipw". Use "efficient".')
    problem, surface, count = state.problem, state.surface, len(state.data.observed)
    moments, jacobian = (np.asarray(part) for part in linearise(problem.moments, surface.best.params))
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
    influence = near.arrange(np.linalg.solve(surface.jacobian, state.influence)) * (near.rows.mass > 0)

    def parts(first: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(first, first + _BLOCK)
        own = (standardise @ moments[:, rows]) * np.asarray(near.weights_between(chosen, rows))[:, None]
        return own.reshape(len(totals), -1) + pull @ influence[:, rows], near.order[rows]

    spread = np.linalg.eigvalsh(meat(map(parts, range(0, count, _BLOCK)), state.data.survey.clusters))
    if spread[-1] < 1e-9:
        raise OptionError("The model is just identified, so the data cannot contradict it.")
    large = spread > 5e-3 * spread[-1]
    statistic = as_chi_square(max(float(totals @ totals - spread[~large].sum()), 0.0), spread[large])
    df = int(large.sum())
    return Test(
        "Specification test", "the conditional moment restriction", statistic, df, joint_pvalue(statistic, df, None)
    )

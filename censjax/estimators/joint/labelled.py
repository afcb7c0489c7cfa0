"""Fits the law that `dist` names or chooses for a joint model, and labels the result."""

from functools import partial

import numpy as np
import pandas as pd

from censjax.core.joint.scaling import Bounds
from censjax.core.solve.newton import Status
from censjax.errors import ConvergenceError, OptionError
from censjax.estimators.convergence import require_convergence
from censjax.estimators.joint.effects import marginal_effects
from censjax.estimators.joint.equations import side_equations, undetermined, weak_instruments
from censjax.estimators.joint.evidence import JointEvidence
from censjax.estimators.joint.fitting import JointFit
from censjax.estimators.law_choice import GUARD_NOTE, guarded
from censjax.inputs.joint.data import JointData
from censjax.results.joint import JointResult
from censjax.results.surface import Surface
from censjax.runtime.progress import fitting

_TITLES = {"gaussian": "Regression", "logit": "Logit", "probit": "Probit", "poisson": "Poisson regression"}
_LEVERAGE_NOTE = "A few rows decide the ends of a curve, so the sandwich allows for their leverage, as HC3 does."


def joint_result(evidence: JointEvidence, dist: str, allow_unconverged: bool = False) -> JointResult:
    data, automatic, reason = evidence.sample.data, dist == "auto", "it was asked for"
    if not data.regressors:
        if dist in ("mixture", "free"):
            raise OptionError(f'dist="{dist}" is a law for censored regressors, and the formula has none.')
        dist, reason, automatic = "none", "no regressor is censored", False
    with fitting():
        if automatic:
            dist, reason = evidence.choice()
        fit: JointFit = getattr(evidence, "free" if dist == "none" else dist)
        notes = _convergence(fit, allow_unconverged)
        equations = side_equations(fit)
        guard = automatic and dist == "normal" and not evidence.unanchored
        coefficients = guarded(evidence.contrast) if guard else fit.coefficients
        if fit.solution.converged:
            notes += (GUARD_NOTE,) * guard + _assumptions(evidence, dist) + weak_instruments(fit, equations)
            notes += (_LEVERAGE_NOTE,) * fit.jackknifed
        return JointResult(
            title=f"{_TITLES[data.family]} with censored data, by maximum likelihood",
            outcome=data.outcome,
            llf=fit.loglik,
            converged=bool(fit.solution.converged),
            rows=data.rows,
            notes=data.notes + notes,
            family=data.family,
            regressors=data.regressors,
            dist=dist,
            reason=reason,
            automatic=automatic,
            components=fit.model.components if fit.law else 0,
            integration=_integration(fit),
            _coefficients=coefficients,
            _survey=data.survey,
            _surface=Surface(fit.likelihood, fit.solution, *fit.outcome_map, fit.inverse, radius=1.0),
            _equations=equations,
            _evidence=evidence,
            _integration_error=fit.integration_error,
            _interest=tuple(name for name in data.order if name not in data.controls),
            _censoring=censoring_counts(data),
            _all_seen=bool(data.complete.all()),
            _effects=partial(marginal_effects, fit, coefficients),
        )


def censoring_counts(data: JointData) -> pd.DataFrame:
    """Each marked variable's rows by what is known of it, on the formula's scale."""
    variables = dict(zip(data.regressors, map(Bounds, *data.x.bounds), strict=True))
    counts = {}
    for name, bounds in (({data.outcome: data.y} if data.y.hidden.any() else {}) | variables).items():
        kinds = np.where(bounds.hidden, 1 + np.isinf(bounds.low) + 2 * np.isinf(bounds.high), 0)
        counts[name] = np.bincount(kinds, minlength=5)
    table = pd.DataFrame(counts, index=["seen", "bracketed", "below a limit", "above a limit", "missing"]).T
    return table.loc[:, table.any()]


def _convergence(fit: JointFit, allow_unconverged: bool) -> tuple[str, ...]:
    try:
        return require_convergence(fit.solution, allow_unconverged)
    except ConvergenceError as error:
        if fit.solution.status == Status.NOT_FINITE.value or not (names := undetermined(fit)):
            raise
        raise ConvergenceError(
            f"{error} The data do not determine: {', '.join(names)}. A regressor may predict the outcome or the "
            "censoring perfectly."
        ) from None


def _assumptions(evidence: JointEvidence, dist: str) -> tuple[str, ...]:
    data, notes = evidence.sample.data, []
    if data.y.hidden.any():
        notes.append("The outcome is censored, so the estimates rest on a normal error with a constant variance.")
    if dist in ("normal", "mixture") and evidence.unanchored:
        law = "normal law" if dist == "normal" else "mixture of normals"
        notes.append(
            f"The estimates and their errors rest on the {law} for {', '.join(data.regressors)}, and on the "
            f"outcome's law. Complete cases cannot check them, because {evidence.unanchored}."
        )
    elif dist == "free" and evidence.unanchored:
        notes.append(f"These estimates are biased: {evidence.unanchored}.")
    if dist in ("normal", "mixture") and data.missing.any():
        notes.append("Missing regressors are kept, as missing at random given the rest of the row.")
    return tuple(notes)


def _integration(fit: JointFit) -> str:
    if any(row.simulated for row in fit.rows):
        return f"quasi-Monte Carlo with seed {fit.seed}"
    return f"quadrature with {fit.model.points} nodes" if any(row.approximate for row in fit.rows) else "exact"

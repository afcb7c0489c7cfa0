"""Fits the law that `dist` names or chooses, and labels the result."""

from functools import partial

import numpy as np
import pandas as pd

from censjax.core.likelihood.families.gaussian import Gaussian
from censjax.core.solve.newton import Status
from censjax.errors import ConvergenceError
from censjax.estimators.censored.default import default_law
from censjax.estimators.censored.evidence import Evidence
from censjax.estimators.censored.flexible import flexible_surface
from censjax.estimators.censored.refit import FlexibleRecipe, LikelihoodRecipe
from censjax.estimators.convergence import require_convergence
from censjax.inputs.censored.observations import KINDS
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.equations import side_equations, undetermined
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.flexible import FlexibleResult
from censjax.results.censored.flexible_tables import tables
from censjax.results.censored.quantile import QuantileFit
from censjax.results.censored.result import LAWLESS, MLEResult
from censjax.results.censored.survival import SurvivalResult
from censjax.results.surface import Surface
from censjax.runtime.progress import fitting

_LEVERAGE_NOTE = "A few rows decide the ends of a curve, so the sandwich allows for their leverage, as HC3 does."
_TIES_NOTE = "Many rows share one value at this quantile, so that it hardly moves. Another quantile= may show more."


def mle_result(evidence: Evidence, dist: str, allow_unconverged: bool = False) -> MLEResult:
    sample, data, automatic = evidence.sample, evidence.sample.data, dist == "auto"
    with fitting():
        dist, reason = default_law(evidence) if automatic else (dist, "it was asked for")
        if dist == "flexible":
            return _flexible_result(evidence, reason, automatic, allow_unconverged)._replicated()
        fit = evidence.fit(dist)
        notes, equations, model = _convergence(fit, allow_unconverged), side_equations(fit), fit.model
        quantile = fit if isinstance(fit, QuantileFit) else None
        how = quantile.name if quantile else "maximum likelihood"
        if fit.solution.converged:
            notes += (*_assumptions(evidence, fit), *(note for part in equations.values() for note in part.notes))
            notes += (_LEVERAGE_NOTE,) * fit.jackknifed
        censoring = censoring_counts(sample)
        hides = any(j < model.regressors for j in sample.specification.marked)
        if model.family.is_time and not model.regressors:
            dist, reason, automatic = "none", "the formula marks no regressor", False
        if not sample.specification.markers and not model.is_mixture and not quantile:
            dist, reason, automatic = "none", "the formula marks no variable", False
        return (SurvivalResult if model.family.is_time else MLEResult)(
            title=f"{model.family.title}{' with censored data' * bool(len(censoring))}, by {how}",
            outcome=data.names[-1],
            llf=fit.loglik,
            converged=bool(fit.solution.converged),
            rows=data.rows if model.law else sample.complete_account,
            notes=data.notes + notes,
            family=sample.specification.options.family,
            regressors=data.names[:-1],
            dist=dist,
            quantile=quantile.level if quantile else None,
            reason=reason,
            automatic=automatic,
            components=0
            if dist in (*LAWLESS, "none")
            else (model.law if model.law and hides else model.error_law).size,
            mixed=any(name.startswith("censoring") for name in equations),
            boundary=bool(fit.at_boundary),
            integration=_integration(fit),
            _coefficients=fit.coefficients,
            _survey=fit.survey,
            _surface=Surface(fit.likelihood, fit.solution, *fit.outcome_map, fit.inverse, radius=1.0),
            _recipe=LikelihoodRecipe(sample, not model.law, fit),
            _equations=equations,
            _integration_error=fit.integration_error,
            _censoring=censoring,
            _fit=fit,
            _evidence=evidence,
        )._replicated(partial(_least_squares_moves, sample) if _is_least_squares(fit) else None)


def _is_least_squares(fit: LikelihoodFit) -> bool:
    model = fit.model
    plain = type(model.family) is Gaussian and not model.is_mixture and not model.design("log_sigma_e")
    return plain and fit.is_regression and not model.modelled and not fit.sample.held


def _least_squares_moves(sample: Sample, changes: np.ndarray) -> np.ndarray:
    from censjax.estimators.least_squares import least_squares

    data = sample.data
    return least_squares(data.y.value, sample.recorded_design(), data.survey.weights * data.complete).moves(changes)


def _flexible_result(evidence: Evidence, reason: str, automatic: bool, allow_unconverged: bool) -> FlexibleResult:
    (fit, solution), sample, data = evidence.flexible, evidence.sample, evidence.sample.data
    notes = (*data.notes, *require_convergence(solution, allow_unconverged), *_held_notes(sample))
    coefficients, equations = tables(fit)
    return FlexibleResult(
        title=f"{fit.model.family.title} with censored data, on the means of the hidden values",
        outcome=data.names[-1],
        llf=np.nan,
        converged=bool(solution.converged),
        rows=data.rows,
        notes=notes + tuple(note for part in equations.values() for note in part.notes),
        family=sample.specification.options.family,
        regressors=data.names[:-1],
        dist="flexible",
        reason=reason,
        automatic=automatic,
        components=0,
        mixed=bool(sample.model.mixed),
        boundary=False,
        integration="exact",
        _coefficients=coefficients,
        _survey=data.survey,
        _surface=flexible_surface(fit),
        _recipe=FlexibleRecipe(sample, False, fit),
        _equations=equations,
        _integration_error=np.zeros(len(sample.order)),
        _censoring=censoring_counts(sample),
        _fit=fit,
        _evidence=evidence,
    )


def censoring_counts(sample: Sample) -> pd.DataFrame:
    """Each marked variable's rows by what is known of it, on the formula's scale."""
    marked = list(sample.specification.marked)
    counts = sample.moments.kinds[marked]
    shown = [place for place in range(len(KINDS)) if not place or counts[:, place].any()]
    return pd.DataFrame(counts[:, shown], [sample.data.names[j] for j in marked], [KINDS[place] for place in shown])


def _convergence(fit: LikelihoodFit, allow_unconverged: bool) -> tuple[str, ...]:
    try:
        return require_convergence(fit.solution, allow_unconverged)
    except ConvergenceError as error:
        if fit.solution.status == Status.NOT_FINITE.value or not (names := undetermined(fit)):
            raise
        raise ConvergenceError(
            f"{error} The data do not determine: {', '.join(names)}. A regressor may predict the outcome or the "
            "censoring perfectly."
        ) from None


def _assumptions(evidence: Evidence, fit: LikelihoodFit) -> list[str]:
    names, kinds, law = evidence.sample.data.names, evidence.sample.moments.kinds, fit.model.law
    notes = [
        f"The likelihood is highest at the boundary with no independent censoring of {names[j]}, so this is the "
        "bound-only fit."
        for j in fit.at_boundary
    ]
    notes += _held_notes(evidence.sample)
    if isinstance(fit, QuantileFit):
        return notes + [_TIES_NOTE] * fit.on_a_heap
    if kinds[-1, 1:].any() and not fit.model.family.is_time:
        variance = "the variance equation" if fit.model.design("log_sigma_e") else "a constant variance"
        error = "a normal error" if fit.model.error_law.size == 1 else f"an error that is a {fit.model.error_law.title}"
        rests = f"{error} with {variance}" if fit.model.family.has_units else "its family's law"
        notes.append(f"The outcome is censored, so the estimates rest on {rests}.")
    if law and kinds[:-1, 1:].any() and evidence.unanchored:
        notes.append(
            f"The estimates and their errors rest on the {law.title} for {', '.join(names[:-1])}, and on the "
            f"outcome's law. Complete cases cannot check them, because {evidence.unanchored}."
        )
    elif not law and evidence.unanchored and not evidence.sample.few_complete_rows:
        notes.append(f"These estimates are biased: {evidence.unanchored}.")
    if law and kinds[:, -1].any():
        notes.append("Missing regressors are kept, as missing at random given the rest of the row.")
    return notes


def _held_notes(sample: Sample) -> list[str]:
    held = ", ".join(dict.fromkeys(sample.data.held[name] for name in sample.held))
    return [f"The limits of {held} differ by row and may predict the outcome, so the fit controls for them."] * bool(
        held
    )


def _integration(fit: LikelihoodFit) -> str:
    rows = fit.likelihood.rows
    if any(row.simulated for row in rows):
        return f"quasi-Monte Carlo with seed {fit.seed}"
    return f"quadrature with {fit.points} nodes" if any(row.approximate for row in rows) else "exact"

"""Turns a solved moment model into a result."""

from dataclasses import replace
from typing import Any

import numpy as np

from censjax.core.arrays import to_numpy
from censjax.core.sel.divergences import TITLES, reported
from censjax.core.sel.problem import unsorted_moments
from censjax.estimators.convergence import require_convergence
from censjax.estimators.moments.baseline import Baseline
from censjax.estimators.moments.conditional import SolvedSEL
from censjax.estimators.moments.conditional_errors import conditional_errors
from censjax.estimators.moments.linear import LinearFit
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions
from censjax.estimators.moments.refit import ConditionalRecipe, LinearRecipe
from censjax.estimators.moments.systems import Systems
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.results.moments.result import SELResult
from censjax.results.moments.state import SELState
from censjax.results.result import Coefficients
from censjax.results.surface import HostObjective, Surface


def linear_result(fit: LinearFit, options: NuisanceOptions) -> SELResult:
    """Label a fit by linear or efficient moments."""
    systems, surface = fit.systems, fit.ratios.surface
    model, data, nuisance = systems.model, systems.data, systems.nuisance
    state = SELState(model, data, nuisance, surface, Baseline(systems, fit))
    return SELResult(
        title="Linear model, by moment restrictions",
        outcome=model.outcome,
        llf=0.0,
        converged=True,
        notes=data.notes + (nuisance.notes if nuisance else ()),
        moments="linear" if fit.weighting is None else "efficient",
        moments_reason=fit.reason,
        neighbourhoods="one, of all rows",
        anchors=None,
        _coefficients=fit.ratios.coefficients,
        _survey=fit.survey,
        _recipe=LinearRecipe.of(
            systems, options, fit.curves, combined=bool(fit.roots), tuning=fit.weighting and fit.weighting.tuning
        ),
        **_shared(state, nuisance, options),
    )


def conditional_result(
    model: LinearModel | FunctionModel,
    data: MomentData,
    solved: SolvedSEL,
    options: NuisanceOptions,
    reason: str,
    allow_unconverged: bool,
) -> SELResult:
    """Label a fit by the full restriction. `reason` says why it was used."""
    solution, nuisance, untransformed, baseline = solved.solution, solved.nuisance, None, None
    notes = data.notes + (nuisance.notes if nuisance else ()) + require_convergence(solution, allow_unconverged)
    if isinstance(model, LinearModel):
        baseline = Baseline(Systems(model, data, nuisance), None)
        untransformed = model.residuals(solution.params)[None] if nuisance else None
    elif nuisance:
        untransformed = np.asarray(unsorted_moments(solved.problem.moments, solution.params))

    # Later tests run on one device, so that they need no other host.
    problem = to_numpy(solved.problem._replace(near=replace(solved.problem.near, scan=None)))
    surface = Surface.around(HostObjective(problem), solution, solved.offset, solved.jacobian)
    systems, recipe = baseline.systems if baseline else None, None
    influence, covariance = conditional_errors(solved, data, surface.bread, systems, untransformed)
    if systems:
        arrangement = replace(solved.arrangement, near=problem.near)
        recipe = ConditionalRecipe.of(systems, options, None, arrangement=arrangement)
    names = tuple(model.regressors) if isinstance(model, LinearModel) else model.parameters.names
    state = SELState(model, data, nuisance, surface, baseline, influence, untransformed)
    return SELResult(
        title=f"Conditional moment restriction, by {TITLES[problem.near.divergence]}",
        outcome=model.outcome if isinstance(model, LinearModel) else "moment function",
        llf=min(float(reported(problem.near, solution.derivatives.value)), 0.0),
        converged=bool(solution.converged),
        notes=notes,
        moments="conditional",
        moments_reason=reason,
        neighbourhoods=solved.arrangement.description,
        anchors=solved.arrangement.anchors,
        _coefficients=Coefficients(names, surface.coefficients, covariance),
        _survey=data.survey,
        _recipe=recipe,
        **_shared(state, nuisance, options),
    )


def _shared(state: SELState, nuisance: Nuisance | None, options: NuisanceOptions) -> dict[str, Any]:
    """The members of a result that do not depend on its moments."""
    data = state.data
    method = {"efficient": "efficient transformed moment", "ipw": "inverse-probability weighting"}.get(options.missing)
    seen = (data.everything if options.response == "observed" else data.given).variables
    return {
        "rows": data.rows,
        "missing_data": nuisance and f"{method}; response given {', '.join(seen) or 'nothing'}; {nuisance.description}",
        "_surface": state.surface,
        "_linearised": options.missing == "ipw" and nuisance is not None,
        "_state": state,
    }

"""`dist="flexible"`: a flexible law for each hidden variable, and then a regression on the conditional means."""

from dataclasses import dataclass, replace

import numpy as np

from censjax.core.arrays import Array, choose, namespace, repeat
from censjax.core.solve.newton import Derivatives, Solution, Status
from censjax.estimators.censored.flexible_laws import fit_flexible_law
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.surface import Surface

_MOST_STEPS = 60
# Later steps take the laws' further moves as linear, which they nearly are by then.
_MOVES_OF_LAWS = 6
# The last step is at most a tenth of a standard error, and leaves a small part of that.
_SETTLED = 1e-2


def why_not_flexible(sample: Sample) -> str | None:
    kinds = sample.moments.kinds
    if kinds[:, -1].any():
        return "which values are missing may depend on the outcome, and only a law for the outcome allows for that"
    if sample.model.family.is_time:
        return "a hazard is not a function of the hidden values' means"
    if kinds[-1, 1:].any() and not sample.model.family.has_units:
        return "the family already fixes the law of a censored count"
    if not kinds[:, 1:].any():
        return "no value is hidden"
    if sample.data.survey.cov_type == "hessian":
        return 'an estimator in two steps has no Hessian from which cov_type="hessian" could take its errors'
    return None


def fit_flexible(sample: Sample, earlier: FlexibleFit | None = None) -> tuple[FlexibleFit, Solution]:
    """The fit, with the first solve that failed or else the last. Traced rows repeat an `earlier` fit."""
    hidden = np.flatnonzero(sample.moments.kinds[:, 1:].any(axis=1)).tolist()
    known = {law.conditioning.variable: law.conditioning for law in (earlier.laws if earlier else ())}
    laws = tuple(fit_flexible_law(sample, j, known.get(j)) for j in sorted({*hidden, *sample.model.endogenous}))
    fit = FlexibleFit(sample, laws, np.zeros(0))
    start = [sample.start[index.name] for index in fit.layout.indices if index.name in sample.start]
    xp, doubt = namespace(start), fit.working_doubt
    found = {name: xp.zeros_like(getattr(earlier or fit, name)) for name in FlexibleFit.FOUND_BY_STEPS}
    found |= {"params": xp.hstack([*start, *(law.solution.params for law in laws)]), "noise": xp.ones(2)}

    def step(state: tuple[dict[str, Array], Array, Array]) -> tuple[dict[str, Array], Array, Array]:
        # A tail's mean is so convex in its shape that full steps can swing to and fro. The first only finds the noise.
        found, _, turn = state
        moved, length = replace(fit, **found).stepped(2 / (2 + turn) * ((turn > 0) & (turn <= _MOVES_OF_LAWS)), doubt)
        return {name: getattr(moved, name) for name in found}, length, turn + 1

    state = found, xp.asarray(np.inf, dtype=float), xp.asarray(0)
    found, length, _ = repeat(xp, lambda state: state[1] > _SETTLED, step, state, _MOST_STEPS)
    status = xp.where(xp.isnan(length), Status.NOT_FINITE.value, Status.CONVERGED.value)
    solution = laws[0].solution._replace(status=xp.where(length > _SETTLED, Status.TOO_MANY_STEPS.value, status))
    for own in (law.solution for law in reversed(laws)):
        solution = choose(own.converged, solution, solution._replace(status=own.status) if earlier else own)
    return replace(fit, **found), solution


def flexible_surface(fit: FlexibleFit) -> Surface:
    size, (offset, jacobian) = fit.size, fit.outcome_map
    products = fit.residual_products / fit.residual_products[0, 0]
    objective = _ScaledMoments(
        fit.information, products if fit.model.family.has_units else np.diag(np.eye(size + 1)[0])
    )
    top = Solution(np.zeros(size), objective(np.zeros(size)), np.asarray(Status.CONVERGED.value), 0, 0.0)
    return Surface.around(objective, top, offset + jacobian @ fit.params, jacobian[:, :size])


@dataclass(frozen=True)
class _ScaledMoments:
    """Minus half the moments' squared length, over the residual variance, after a move from the estimates.

    With one instrument for each regressor this is Anderson and Rubin's statistic, which holds for weak instruments.
    """

    information: np.ndarray
    products: np.ndarray

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        point, pull = np.append(1.0, params), self.information @ params
        variance, rise = point @ self.products @ point, self.products[1:] @ point
        ratio = params @ pull / variance
        gradient = (ratio * rise - pull) / variance
        crossed = 2 * np.outer(gradient, rise)
        hessian = (ratio * self.products[1:, 1:] - self.information - crossed - crossed.T) / variance
        return Derivatives(-ratio / 2, gradient, hessian)

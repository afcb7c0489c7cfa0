"""Maximises the joint likelihood, with integrals that are fine enough not to matter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.joint.fit import NOISY_ROWS
from censjax.core.joint.model import JointModel, JointRow
from censjax.core.joint.scaling import outcome_map
from censjax.core.likelihood import Likelihood
from censjax.core.newton import Solution, Status
from censjax.core.normal_search import climb
from censjax.core.solvers import Solver
from censjax.errors import ConvergenceError
from censjax.estimators.law_fit import LikelihoodFit, head_start, search
from censjax.estimators.mixture_fit import LEAST_WIDTH, MAX_COMPONENTS, SPLITS
from censjax.inputs.joint.sample import JointSample

# An error of this many standard errors adds a quarter of a percent to an estimate's variance.
_ALLOWED_ERROR = 0.05
_MOST_POINTS = 256
_SIMULATION_REPEATS = 4
_TRIAL_BLOCKS = 3


@dataclass(frozen=True)
class JointFit(LikelihoodFit):
    """A fit of the joint model. Without `law` it is that of complete cases."""

    sample: JointSample
    model: JointModel
    law: bool
    seed: int

    @property
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        names = self.sample.coefficient_names
        chosen = [names.index(name) for name in self.sample.data.order]
        offset, jacobian = outcome_map(self.sample.scaling, self.layout)
        return offset[chosen], jacobian[chosen]

    @property
    def loglik(self) -> float:
        """In the data's units."""
        data = self.sample.data
        weights = data.survey.weights if self.law else data.survey.weights * data.complete
        seen = ~data.y.hidden @ weights, self.law * (~data.x.bounds.hidden @ weights)
        return float(self.solution.derivatives.value + self.sample.scaling.log_jacobian(*seen))

    @property
    def rows(self) -> list[JointRow]:
        return [group.row for group in self.likelihood.groups if isinstance(group.row, JointRow)]

    @cached_property
    def integration_error(self) -> np.ndarray:
        """(k,) by how much other nodes, or other seeds, move the coefficients."""
        params, inexact = self.solution.params, [row.approximate for row in self.rows]
        if not any(inexact):
            return np.zeros(len(self.sample.data.order))

        def gradient(variant: int) -> np.ndarray:
            groups = self.sample.likelihood(self.model, self.law, self.seed, variant).groups
            part = Likelihood(self.layout, tuple(g for g, chosen in zip(groups, inexact, strict=True) if chosen))
            return np.sum([scores.sum(axis=1) for scores, _ in part.scores(params)], axis=0)

        repeats = _SIMULATION_REPEATS if any(row.simulated for row in self.rows) else 1
        own, *others = map(gradient, range(repeats + 1))
        moves = (np.array(others) - own) @ self.inverse @ self.outcome_map[1].T
        return np.sqrt(np.mean(moves**2, axis=0))


def fit_law(sample: JointSample, law: bool, solver: Solver, seed: int) -> JointFit:
    """Fit the normal law or, without `law`, complete cases."""
    likelihood = sample.likelihood(sample.model, law, seed)
    start = head_start(solver, likelihood, likelihood.layout.join(sample.start), len(sample.data.survey.weights))
    return _refined(_fit(sample, sample.model, law, seed, start, likelihood))


def fit_mixture(normal: JointFit, count: int | None) -> JointFit:
    """The best fit found with `count` components or, if that is None, with as many as improve the BIC."""
    weights, best = normal.sample.data.survey.weights, normal
    # Unequal weights inflate a likelihood ratio by their mean square.
    penalty = 0.5 * (1 + 2 * normal.model.regressors) * np.log(len(weights)) * np.mean(weights**2)
    for size in range(2, (count or MAX_COMPONENTS) + 1):
        grown = _grow(best, normal)
        if count and grown is None:
            raise ConvergenceError(
                f"No mixture of {size} normals could be fitted: its components merge, shrink onto single values or "
                "are not told apart by the brackets. Ask for fewer components."
            )
        if grown is None or (not count and grown.loglik - best.loglik < penalty):
            break
        best = grown
    return _refined(best)


def _fit(
    sample: JointSample,
    model: JointModel,
    law: bool,
    seed: int,
    start: np.ndarray,
    likelihood: Likelihood | None = None,
) -> JointFit:
    likelihood = likelihood or sample.likelihood(model, law, seed)
    fit = JointFit(sample, likelihood, search(likelihood, start, len(sample.data.survey.weights)), model, law, seed)
    if fit.solution.status == Status.STALLED.value and any(row.approximate for row in fit.rows):
        return replace(fit, solution=climb(likelihood, fit.layout, fit.solution.params, NOISY_ROWS))
    return fit


def _refined(fit: JointFit) -> JointFit:
    """Double the nodes until the integrals' error is small beside the standard errors."""
    while fit.solution.converged and not (fit.integration_error <= _ALLOWED_ERROR * fit.coefficients.errors).all():
        if fit.model.points >= _MOST_POINTS:
            raise ConvergenceError(
                f"The integrals over the hidden values are still too rough with {_MOST_POINTS} nodes: the outcome "
                "depends on them too sharply. Use a lower degree, fewer knots or fewer censored regressors."
            )
        fit = _fit(fit.sample, replace(fit.model, points=2 * fit.model.points), fit.law, fit.seed, fit.solution.params)
    return fit


def _grow(fit: JointFit, normal: JointFit) -> JointFit | None:
    sample, model = fit.sample, replace(fit.model, components=fit.model.components + 1)
    likelihood, rows = sample.likelihood(model, seed=fit.seed), len(sample.data.survey.weights)
    layout, trial = likelihood.layout, likelihood.thinned(_TRIAL_BLOCKS)
    least = normal.layout.split(normal.solution.params)["log_sigma_v"] + np.log(LEAST_WIDTH)

    def sound(solution: Solution) -> bool:
        parts = layout.split(solution.params)
        ratios = parts["log_ratio"].reshape(-1, model.regressors).min(axis=0, initial=0.0)
        return bool(solution.converged and (parts["log_sigma_v"] + ratios > least).all())

    tried = [climb(trial, layout, layout.join(start), max(rows, NOISY_ROWS)) for start in _starts(fit)]
    for solution in sorted(filter(sound, tried), key=lambda solution: -solution.derivatives.value):
        grown = _fit(sample, model, True, fit.seed, solution.params, likelihood)
        if sound(grown.solution):
            return grown
    return None


def _starts(fit: JointFit) -> Iterator[dict[str, np.ndarray]]:
    """Split each component along each regressor, in each way."""
    parts, count = fit.layout.split(fit.solution.params), fit.model.regressors
    logits = np.r_[0.0, parts.get("logit", [])]
    shifts, ratios = (np.r_[np.zeros(count), parts.get(n, [])].reshape(-1, count) for n in ("shift", "log_ratio"))
    for c in range(len(logits)):
        for axis in np.eye(count):
            for weight, move, width in SPLITS.transpose(0, 2, 1):
                logit = np.r_[np.delete(logits, c), logits[c] + np.log(weight)]
                shift = np.r_[np.delete(shifts, c, axis=0), shifts[c] + np.outer(move, axis) * np.exp(ratios[c])]
                ratio = np.r_[np.delete(ratios, c, axis=0), ratios[c] + np.outer(np.log(width), axis)]
                yield parts | {
                    "log_sigma_v": parts["log_sigma_v"] + ratio[0],
                    "logit": logit[1:] - logit[0],
                    "shift": ((shift[1:] - shift[0]) * np.exp(-ratio[0])).ravel(),
                    "log_ratio": (ratio[1:] - ratio[0]).ravel(),
                }

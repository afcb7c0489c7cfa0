"""Maximises the joint likelihood, with integrals that are fine enough not to matter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.assembler import Layout, block_scores
from censjax.core.joint.fit import NOISY_ROWS
from censjax.core.joint.leverage import InformationRoot
from censjax.core.joint.model import JointModel, JointRow, Powers
from censjax.core.joint.scaling import outcome_map
from censjax.core.likelihood import Group, Likelihood
from censjax.core.mixture import TRAITS
from censjax.core.normal_search import climb
from censjax.core.solve.newton import Status
from censjax.core.solve.solvers import Solver
from censjax.errors import ConvergenceError
from censjax.estimators.law_fit import LikelihoodFit, head_start, search
from censjax.estimators.mixture_search import Traits, best_mixture
from censjax.inputs.joint.sample import JointSample

# An error of this many standard errors adds a quarter of a percent to an estimate's variance.
_ALLOWED_ERROR = 0.05
_MOST_POINTS = 256
_SIMULATION_REPEATS = 4
_MOST_LEVERAGE = 0.9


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

    @property
    def jackknifed(self) -> bool:
        """Whether the sandwich allows for leverage. It does for splines, and for cubics and above."""
        basis = self.model.basis
        atoms = [atom for feature in basis.features for atom in feature] if isinstance(basis, Powers) else []
        flexible = any(power > 2 or knot is not None for _, power, knot in atoms)
        return flexible and self.sample.data.survey.cov_type == "robust"

    def sandwich_scores(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if not self.jackknifed:
            return super().sandwich_scores()
        params = self.solution.params

        def left_out(group: Group, place: int) -> tuple[np.ndarray, np.ndarray]:
            assert isinstance(group.row, JointRow)
            block = group.rows.nearest_copy(place)
            scores = np.asarray(block_scores(group.row, self.layout, params, block))
            if not group.row.hidden:
                # This takes the row's own information out of the bread, by the Sherman-Morrison formula.
                rooted = block._replace(weights=block.weights**0.5)
                root = np.asarray(block_scores(InformationRoot(group.row), self.layout, params, rooted))
                pull = self.inverse @ root
                leverage = np.minimum((pull * root).sum(axis=0), _MOST_LEVERAGE)
                scores = scores + root * (pull * scores).sum(axis=0) / (1 - leverage)
            return scores, group.rows.positions[place]

        return self.likelihood.each_block(left_out)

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
    weights = normal.sample.data.survey.weights
    return _refined(best_mixture(_Mixtures(normal), count, len(weights), np.mean(weights**2)))


def _fit(
    sample: JointSample,
    model: JointModel,
    law: bool,
    seed: int,
    start: np.ndarray,
    likelihood: Likelihood | None = None,
) -> JointFit:
    likelihood = likelihood or sample.likelihood(model, law, seed)
    solution = search(likelihood, start, len(sample.data.survey.weights), near=model.components > 1)
    fit = JointFit(sample, likelihood, solution, model, law, seed)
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


@dataclass(frozen=True)
class _Mixtures:
    normal: JointFit

    def likelihood(self, components: int) -> Likelihood:
        return self.normal.sample.likelihood(replace(self.normal.model, components=components), seed=self.normal.seed)

    def starts(self, smaller: JointFit, layout: Layout) -> Iterator[np.ndarray]:
        parts = smaller.layout.split(smaller.solution.params)
        for traits, base in self._traits(parts).splits():
            named = {name: trait[1:].ravel() for name, trait in zip(TRAITS, traits, strict=True)}
            yield layout.join(parts | named | {"log_sigma_v": parts["log_sigma_v"] + base})

    def log_widths(self, layout: Layout, params: np.ndarray) -> np.ndarray:
        parts = layout.split(params)
        return parts["log_sigma_v"] + self._traits(parts).log_ratios

    def fit(self, components: int, likelihood: Likelihood, start: np.ndarray) -> JointFit:
        normal = self.normal
        return _fit(normal.sample, replace(normal.model, components=components), True, normal.seed, start, likelihood)

    def _traits(self, parts: dict[str, np.ndarray]) -> Traits:
        count = self.normal.model.regressors
        shifts, ratios = (np.r_[np.zeros(count), parts.get(name, [])].reshape(-1, count) for name in TRAITS[1:])
        return Traits(np.r_[0.0, parts.get("logit", [])], shifts, ratios)

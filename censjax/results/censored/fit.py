"""A likelihood's maximum in internal units, with its covariance. Results keep it for refits and predictions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.inference.sandwich import bread, meat
from censjax.core.likelihood.assembler import Block, ParameterLayout, block_scores
from censjax.core.likelihood.departures import InformationRoot
from censjax.core.likelihood.integrals import integration_rule
from censjax.core.likelihood.model import Model, Powers
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.search import FLAT
from censjax.core.solve.newton import Solution
from censjax.inputs.censored.sample import Sample
from censjax.results.result import Coefficients
from censjax.runtime.likelihood import Likelihood

_SIMULATION_REPEATS = 4
_MOST_LEVERAGE = 0.9


@dataclass(frozen=True)
class LikelihoodFit:
    """`at_boundary` are the mixed variables whose η is parked at infinity, and `seed` is that of the integrals."""

    sample: Sample
    likelihood: Likelihood
    solution: Solution
    at_boundary: tuple[int, ...] = ()
    seed: int = 0

    @property
    def model(self) -> Model:
        return self.likelihood.model

    @property
    def layout(self) -> ParameterLayout:
        return self.likelihood.layout

    @property
    def parts(self) -> dict[str, np.ndarray]:
        return self.layout.split(self.solution.params)

    @property
    def points(self) -> int:
        return len(self.likelihood.rule["nodes"])

    @cached_property
    def inverse(self) -> np.ndarray:
        return bread(self.solution.derivatives.hessian, FLAT)

    @cached_property
    def covariance(self) -> np.ndarray:
        """(p, p) of the kind that the user asked for."""
        if self.sample.data.survey.cov_type == "hessian":
            return self.inverse
        return self.inverse @ self.meat(self.likelihood.each_block(self.sandwich_scores)) @ self.inverse

    def meat(self, terms: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """The variance of a sum over the sample's rows, given this host's blocks of terms."""
        return meat(terms, self.sample.data.survey.clusters, self.sample.reduction.total)

    @cached_property
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and Jacobian that give the outcome equation's coefficients, in the user's order and units."""
        place = {name: place for place, name in enumerate(self.sample.coefficient_names)}
        offset, jacobian = self.sample.scaling.outcome_map(self.layout)
        chosen = [place[name] for name in self.sample.order]
        return offset[chosen], jacobian[chosen]

    def equation_map(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The same for any other index."""
        offset, matrix = self.sample.scaling.equation_map(self.layout[name])
        return offset, matrix @ np.eye(self.layout.size)[self.layout.slices[name]]

    def labelled(self, names: Iterable[str], offset: np.ndarray, jacobian: np.ndarray) -> Coefficients:
        estimates = offset + jacobian @ self.solution.params
        return Coefficients(tuple(names), estimates, jacobian @ self.covariance @ jacobian.T)

    @property
    def coefficients(self) -> Coefficients:
        return self.labelled(self.sample.order, *self.outcome_map)

    @property
    def loglik(self) -> float:
        """In the data's units. Under the free law it is that of y given x, over the complete rows."""
        weights = self.sample.moments.weights
        seen = sum(w * ~np.array([*p.regressors, p.outcome]) for p, w in weights.items() if self.likelihood.counts(p))
        jacobian = self.sample.scaling.log_jacobian(np.take(seen, -1), bool(self.model.law) * np.delete(seen, -1))
        return float(self.solution.derivatives.value + jacobian)

    @property
    def jackknifed(self) -> bool:
        """Whether the sandwich allows for leverage. It does for splines, and for cubics and above."""
        basis = self.model.basis
        atoms = [atom for feature in basis.features for atom in feature] if isinstance(basis, Powers) else []
        flexible = any(power > 2 or knot is not None for _, power, knot in atoms)
        return flexible and self.sample.data.survey.cov_type == "robust"

    def scores(self, row: Row, block: Block) -> np.ndarray:
        """Each row's weighted gradient, (p, B)."""
        return np.asarray(block_scores(row, self.layout, self.solution.params, block))

    def sandwich_scores(self, row: Row, block: Block) -> np.ndarray:
        scores = self.scores(row, block)
        if row.hidden or not self.jackknifed:
            return scores
        # This takes the row's own information out of the bread, by the Sherman-Morrison formula.
        rooted = block._replace(weights=block.weights**0.5)
        root = np.asarray(block_scores(InformationRoot(row), self.layout, self.solution.params, rooted))
        pull = self.inverse @ root
        leverage = np.minimum((pull * root).sum(axis=0), _MOST_LEVERAGE)
        return scores + root * (pull * scores).sum(axis=0) / (1 - leverage)

    @cached_property
    def integration_error(self) -> np.ndarray:
        """(k,) by how much other nodes, or other seeds, move the coefficients."""
        rows = self.likelihood.rows
        if not any(row.approximate for row in rows):
            return np.zeros(len(self.sample.order))

        def gradients(variant: int) -> Iterator[np.ndarray]:
            other = replace(self.likelihood, rule=integration_rule(self.points, variant, self.seed))
            return (scores.sum(axis=1) for scores, _ in other.each_block(self.scores, lambda row: row.approximate))

        variants = range(1 + (_SIMULATION_REPEATS if any(row.simulated for row in rows) else 1))
        sums = self.sample.reduction.total(np.array([sum(gradients(v), np.zeros(self.layout.size)) for v in variants]))
        return np.sqrt(np.mean(((sums[1:] - sums[0]) @ self.inverse @ self.outcome_map[1].T) ** 2, axis=0))

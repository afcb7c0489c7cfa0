"""A likelihood's maximum in internal units, with its covariance. Results keep it for refits and predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.inference.sandwich import bread, meat
from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.core.likelihood.integrals import integration_rule
from censjax.core.likelihood.model import Model, Powers
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.search import FLAT
from censjax.core.solve.linear import square_root
from censjax.core.solve.newton import Solution
from censjax.inputs.censored.sample import Sample
from censjax.inputs.survey import Survey
from censjax.results.censored.held import projection_influence, reporting_matrix
from censjax.results.leverage import clustered_meat, enlargement
from censjax.results.result import Coefficients
from censjax.runtime.forks import computing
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
        survey, count = self.sample.data.survey, len(self.sample.order)
        if not survey.is_sandwich:
            return self.inverse
        if not (survey.clusters and self._regression_leverage):
            counted = count if self.is_regression and self.model.family.has_units else 1
            return self.sandwich * survey.inflation(self.rows_used, counted)
        root = square_root(self.inverse)

        def whitened(row: Row, block: Block) -> tuple[np.ndarray, np.ndarray]:
            scores, roots = self.likelihood.scores_and_roots(row, self.solution.params, block)
            return root.T @ scores, root.T @ roots

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            return ((*both, positions) for both, positions in self.likelihood.terms(whitened))

        reduction = self.sample.reduction
        with computing():
            return (
                root @ clustered_meat(blocks, survey.clusters, reduction.total if reduction.source else None) @ root.T
            )

    @cached_property
    def sandwich(self) -> np.ndarray:
        """(p, p) from `sandwich_scores` alone."""
        plain = not (self.sample.data.survey.clusters or self.jackknifed or self._regression_leverage)
        products = self.likelihood.score_products(self.solution.params) if plain else None
        return self.inverse @ (self.spread(self.sandwich_scores) if products is None else products) @ self.inverse

    @property
    def is_regression(self) -> bool:
        """Whether every row in the fit shows all its variables, and no regressor is endogenous."""
        counted = (pattern for pattern in self.sample.moments.weights if self.likelihood.counts(pattern))
        return not self.model.endogenous and not any(any(p.regressors) or p.outcome for p in counted)

    @property
    def rows_used(self) -> int:
        return self.sample.moments.rows if self.model.law else self.sample.moments.complete_rows

    @property
    def survey(self) -> Survey:
        """The design, with the quantiles that this fit takes."""
        sample, survey = self.sample, self.sample.data.survey
        if survey.clusters and self.rows_used < sample.moments.rows:
            places: Iterable[np.ndarray] = [sample.data.complete]
            if sample.reduction.source:
                places = (own[real] for real, own in self.likelihood.each_block(lambda row, block: block.weights > 0))
            survey = survey.among(places, sample.reduction.total)
        takes_t = self.is_regression and (self.model.family.has_units or survey.cov_type == "robust")
        return survey.of_regression(self.rows_used, len(self.sample.order)) if takes_t else survey

    @cached_property
    def _regression_leverage(self) -> bool:
        return self.sample.data.survey.allows_for_leverage and self.is_regression

    def spread(self, terms: Callable[[Row, Block], np.ndarray]) -> np.ndarray:
        """The variance of the sum of some terms (m, B) over the fitted rows."""
        if self.sample.data.survey.clusters:
            return self.meat(self.likelihood.terms(terms))
        # Independent rows add up block by block, so each thread can do its own share.
        parts = self.likelihood.terms(lambda row, block: meat([(terms(row, block), None)], None))
        with computing():
            return fetched(self.sample.reduction.total(sum((part for part, _ in parts), np.zeros(()))))

    def meat(self, terms: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """The variance of a sum over the sample's rows, given this host's blocks of terms."""
        with computing():
            return fetched(meat(terms, self.sample.data.survey.clusters, self.sample.reduction.total))

    @cached_property
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and Jacobian that give the outcome equation's coefficients, in the user's order and units."""
        (offset, jacobian), matrix = self.sample.scaling.outcome_map(self.layout), reporting_matrix(self.sample)
        return matrix @ offset, matrix @ jacobian

    def equation_map(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The same for any other index."""
        offset, matrix = self.sample.scaling.equation_map(self.layout[name])
        return offset, matrix @ np.eye(self.layout.size)[self.layout.slices[name]]

    def labelled(self, names: Iterable[str], offset: np.ndarray, jacobian: np.ndarray) -> Coefficients:
        estimates = offset + jacobian @ self.solution.params
        return Coefficients(tuple(names), estimates, jacobian @ self.covariance @ jacobian.T)

    @property
    def coefficients(self) -> Coefficients:
        found = self.labelled(self.sample.order, *self.outcome_map)
        return replace(found, covariance=found.covariance + self.held_covariance)

    @cached_property
    def held_covariance(self) -> np.ndarray:
        """(k, k) what the coefficients' covariance gains because the controls for limits are taken out of them."""
        sample = self.sample
        if not sample.held:
            return np.zeros((len(sample.order),) * 2)
        offset, jacobian = sample.scaling.outcome_map(self.layout)
        influence = projection_influence(sample, offset + jacobian @ self.solution.params)
        return self.meat(sample.likelihood(sample.model).terms(influence))

    @property
    def loglik(self) -> float:
        """In the data's units. Under the free law it is that of y given x, over the complete rows."""
        weights = self.sample.moments.weights
        seen = sum(w * ~np.array([*p.regressors, p.outcome]) for p, w in weights.items() if self.likelihood.counts(p))
        jacobian = self.sample.scaling.log_jacobian(np.take(seen, -1), bool(self.model.law) * np.delete(seen, -1))
        return float(self.solution.derivatives.value + jacobian)

    @property
    def jackknifed(self) -> bool:
        """Whether the sandwich leaves each row out of its own fit, as it does for splines, cubics and above."""
        basis = self.model.basis
        atoms = [atom for feature in basis.features for atom in feature] if isinstance(basis, Powers) else []
        flexible = any(power > 2 or knot is not None for _, power, knot in atoms)
        survey = self.sample.data.survey
        return flexible and survey.cov_type == "robust" and not (survey.clusters and self._regression_leverage)

    def adapted(self, block: Block) -> Block:
        """A block of the sample's model, with any further designs that this fit has."""
        return block

    def scores(self, row: Row, block: Block) -> np.ndarray:
        """Each row's weighted gradient, (p, B)."""
        return self.likelihood.block_scores(row, self.solution.params, block)

    def sandwich_scores(self, row: Row, block: Block) -> np.ndarray:
        by_row = self._regression_leverage and not self.sample.data.survey.clusters
        if row.hidden or not (self.jackknifed or by_row):
            return self.scores(row, block)
        scores, root = self.likelihood.scores_and_roots(row, self.solution.params, block)
        xp = namespace(scores)
        pull = self.inverse @ root
        leverage = xp.maximum(xp.einsum("pb,pb->b", pull, root), 1e-100)
        # The jackknife takes the row's own information out of the bread, by the Sherman-Morrison formula.
        factor = 1 / (1 - xp.minimum(leverage, _MOST_LEVERAGE)) if self.jackknifed else enlargement(leverage)
        root *= xp.einsum("pb,pb->b", pull, scores) * (factor - 1) / leverage
        root += scores
        return root

    @cached_property
    def integration_error(self) -> np.ndarray:
        """(k,) by how much other nodes, or other seeds, move the coefficients."""
        rows = self.likelihood.rows
        if not any(row.approximate for row in rows):
            return np.zeros(len(self.sample.order))

        def total(row: Row, block: Block) -> np.ndarray:
            return fetched(self.scores(row, block).sum(axis=1))

        def gradients(variant: int) -> Iterator[np.ndarray]:
            other = replace(self.likelihood, rule=integration_rule(self.points, variant, self.seed))
            return (own for own, _ in other.terms(total, lambda row: row.approximate))

        variants = range(1 + (_SIMULATION_REPEATS if any(row.simulated for row in rows) else 1))
        sums = self.sample.reduction.total(np.array([sum(gradients(v), np.zeros(self.layout.size)) for v in variants]))
        return np.sqrt(np.mean(((sums[1:] - sums[0]) @ self.inverse @ self.outcome_map[1].T) ** 2, axis=0))

"""Runs `sel` again on traced rows, through the code that fitted a formula."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.sel.fit import solved_in_jax
from censjax.core.sel.problem import LinearMoments, SELProblem
from censjax.core.solve.newton import Status
from censjax.estimators.moments.conditional import SolvedSEL
from censjax.estimators.moments.conditional_errors import conditional_errors
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.efficient import Tuning, efficient_weighting
from censjax.estimators.moments.nuisance import NuisanceOptions, estimate_nuisance
from censjax.estimators.moments.strength import Strength, limited_information
from censjax.estimators.moments.systems import Systems
from censjax.inputs.moments.bandwidths import Arrangement
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.traced_model import MomentColumns, read_traced
from censjax.inputs.survey import Survey
from censjax.inputs.traced.table import TracedDesign, TracedTable
from censjax.results.refit import Refitted

# A regression leaves out a direction with a hundredth of this share of the variance, and would not say so.
_LEAST_SHARE = 1e-9


@dataclass(frozen=True, kw_only=True)
class _MomentRecipe:
    """`curves` remember what the fit chose, and `leveraged` is as in `System`."""

    model: LinearModel
    data: MomentData
    options: NuisanceOptions
    curves: Curves | None
    leveraged: bool

    @classmethod
    def of(cls, systems: Systems, options: NuisanceOptions, curves: Curves | None, **own: Any) -> Self:
        curves = systems.nuisance.curves if systems.nuisance else curves
        curves, leveraged = curves and curves.without_rows(), systems.complete.leveraged
        return cls(model=systems.model, data=systems.data, options=options, curves=curves, leveraged=leveraged, **own)

    @property
    def survey(self) -> Survey:
        return self.data.survey

    def own(self) -> MomentColumns:
        return MomentColumns.of(self.model, self.data)

    def encode(self, table: TracedTable, design: TracedDesign) -> tuple[MomentColumns, Survey]:
        return read_traced(self.model, self.data, table, design, self.options.missing != "drop")

    def _systems(self, columns: MomentColumns, survey: Survey) -> tuple[Systems, Curves | None]:
        """With π and μ estimated again."""
        (model, data), nuisance = columns.in_place_of(self.model, self.data, survey), None
        curves = self.curves and self.curves.again(data, self._searched(self.curves, len(survey.weights)))
        if data.incomplete and curves:
            nuisance = estimate_nuisance(data, self.options, model.targets, curves)
        return Systems(model, data, nuisance, self.leveraged), curves

    def _searched(self, curves: Curves, count: int) -> np.ndarray | slice:
        """A large fit took its variances and starting values from some of the rows. Equally many have the same ones."""
        kept = self.survey.kept
        if isinstance(curves.rows, slice) or count == kept.sum():
            return curves.rows
        return np.flatnonzero(kept)[curves.rows] if count == len(kept) else slice(None)


@dataclass(frozen=True, kw_only=True)
class LinearRecipe(_MomentRecipe):
    """Linear moments, perhaps `combined` as in LIML, or efficient ones if the fit has their `tuning`.

    Attributes:
        keeps_tuning: for the bootstrap, whose random weights would pass for noise and weaken the instruments.
    """

    combined: bool
    tuning: Tuning | None
    keeps_tuning: bool = False

    def estimate(self, columns: MomentColumns, survey: Survey) -> Refitted:
        systems, curves = self._systems(columns, survey)
        system, rows = systems.full, systems.data.observed.sum()
        slopes = limited_information(system)[0] if self.combined else system.two_stage
        if self.tuning and curves:
            among, strength = systems.model.control_variables, Strength.of(system).least
            weighting = efficient_weighting(system, curves, among, strength, self.tuning if self.keeps_tuning else None)
            slopes = system.slopes(weighting.applied(system), weighting.instruments) if weighting else slopes
        covariance = system.covariance(system.influence(slopes)) * survey.inflation(rows, len(system.restore))
        return Refitted(system.coefficients(slopes), covariance, _status(systems, Status.CONVERGED.value), rows)


@dataclass(frozen=True, kw_only=True)
class ConditionalRecipe(_MomentRecipe):
    """The full restriction, on the neighbourhoods of the fit."""

    arrangement: Arrangement

    def estimate(self, columns: MomentColumns, survey: Survey) -> Refitted:
        systems, fitted = self._systems(columns, survey)[0], self.arrangement.near
        model, data, nuisance = systems.model, systems.data, systems.nuisance
        near = replace(
            self.arrangement.placement.again(fitted, data.given, survey.weights), divergence=fitted.divergence
        )
        values = near.arrange(
            nuisance.missing.transform(model.internal_columns()) if nuisance else model.internal_columns()
        )
        problem = SELProblem(LinearMoments(values[0], values[1:]), near)
        solution = solved_in_jax(problem)
        solved = SolvedSEL(
            problem, solution, model.offset, model.jacobian, replace(self.arrangement, near=near), nuisance
        )
        bread: Array = jnp.linalg.inv(-solution.derivatives.hessian)
        _, covariance = conditional_errors(solved, data, bread, systems, model.residuals(solution.params)[None])
        coefficients = model.offset + model.jacobian @ solution.params
        return Refitted(coefficients, covariance, _status(systems, solution.status), data.observed.sum())


def _status(systems: Systems, status: Array) -> Array:
    """Withdraws convergence if the complete rows do not identify the coefficients, or cannot stand in for the rest."""
    system = systems.complete
    weights = system.weights / system.weights.sum()
    others = jnp.concatenate([system.columns[1:], system.excluded])
    left = others - (others @ weights)[:, None] * systems.model.has_constant
    sizes = jnp.sqrt(left**2 @ weights)
    lost = ~(sizes > 1e-12 * jnp.sqrt(others**2 @ weights)).all()
    for part in jnp.split(left / sizes[:, None], [len(system.columns) - 1]):
        design = jnp.concatenate([system.controls, part])
        shares = jnp.linalg.eigvalsh(design * weights @ design.T)
        lost |= ~(shares[0] > _LEAST_SHARE * shares[-1]) if len(design) else False
    lost |= systems.nuisance.lacks_overlap if systems.nuisance else False
    return jnp.where(lost, Status.NOT_IDENTIFIED.value, status)

"""Runs `sel` again on traced rows, through the code that fitted a formula."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.solve.newton import Status
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.linear import LinearFit
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.estimators.moments.systems import Systems
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.traced_model import MomentColumns, read_traced
from censjax.inputs.survey import Survey
from censjax.inputs.traced.table import TracedDesign, TracedTable
from censjax.results.refit import Refitted

# A regression leaves out a direction with a hundredth of this share of the variance, and would not say so.
_LEAST_SHARE = 1e-9


@dataclass(frozen=True)
class _MomentRecipe:
    model: LinearModel
    data: MomentData
    nuisance: Nuisance | None
    options: NuisanceOptions

    @property
    def survey(self) -> Survey:
        return self.data.survey

    def own(self) -> MomentColumns:
        return MomentColumns.of(self.model, self.data)

    def encode(self, table: TracedTable, design: TracedDesign) -> tuple[MomentColumns, Survey]:
        return read_traced(self.model, self.data, table, design, self.options.missing != "drop")

    def _systems(
        self, columns: MomentColumns, survey: Survey, leveraged: bool, curves: Curves | None = None
    ) -> tuple[Systems, Curves | None]:
        """With π and μ estimated again."""
        model, data = columns.in_place_of(self.model, self.data, survey)
        curves, nuisance = self.nuisance.curves if self.nuisance else curves, None
        curves = curves and curves.again(data, self._searched(curves, len(survey.weights)))
        if self.nuisance and curves:
            targets: Array = jnp.array(list(model.incomplete.values()))
            nuisance = estimate_nuisance(data, self.options, targets, curves)
        return Systems(model, data, nuisance, leveraged), curves

    def _searched(self, curves: Curves, count: int) -> np.ndarray | slice:
        """A large fit took its variances and starting values from some of the rows. Equally many have the same ones."""
        kept = self.survey.kept
        if isinstance(curves.rows, slice) or count == kept.sum():
            return curves.rows
        return np.flatnonzero(kept)[curves.rows] if count == len(kept) else slice(None)


@dataclass(frozen=True)
class LinearRecipe(_MomentRecipe):
    """Linear or efficient moments.

    Attributes:
        keeps_tuning: for the bootstrap, whose random weights would pass for noise and weaken the instruments.
    """

    fit: LinearFit
    keeps_tuning: bool = False

    def estimate(self, columns: MomentColumns, survey: Survey) -> Refitted:
        fit = self.fit
        systems, curves = self._systems(columns, survey, fit.system.leveraged, fit.curves)
        tuning = fit.weighting.tuning if fit.weighting and self.keeps_tuning else None
        return Refitted(
            *fit.again(systems, curves, tuning), _status(systems, Status.CONVERGED.value), systems.data.observed.sum()
        )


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

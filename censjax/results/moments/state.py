"""What a SEL fit keeps, so that its diagnostics can be computed when they are asked for."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from censjax.core.sel.missing import Missing
from censjax.core.sel.problem import SELProblem
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.results.moments.ratios import Ratios
from censjax.results.result import Test
from censjax.results.surface import HostObjective, Surface


class Overlap(NamedTuple):
    """The range of the chances of a complete row, and the largest weight that one gets."""

    least: float
    most: float
    largest_weight: float


class Response(Protocol):
    """The estimates of π and μ."""

    @property
    def missing(self) -> Missing: ...

    @property
    def overlap(self) -> Overlap: ...


class ClosedForm(Protocol):
    """A fit by linear or efficient moments."""

    @property
    def ratios(self) -> Ratios: ...

    @property
    def influence(self) -> np.ndarray: ...

    def plain_influence(self) -> np.ndarray: ...

    def overidentification_test(self) -> Test | None: ...

    def validation_covariance(self) -> np.ndarray: ...


class LinearChecks(Protocol):
    """What a formula's fit can compute on request. `estimators.moments.baseline` describes the members."""

    @property
    def fit(self) -> ClosedForm | None: ...

    @property
    def first_stage(self) -> dict[str, float]: ...

    @property
    def two_stage(self) -> ClosedForm | None: ...

    @property
    def when_weak(self) -> Ratios | None: ...

    def conditional_problem(self) -> SELProblem: ...


@dataclass(frozen=True)
class SELState:
    """A model with its data and solution.

    Attributes:
        checks: None for a moment function.
        untransformed: g (q, n) at the estimate of a conditional fit with missing values, on the complete rows.
    """

    model: LinearModel | FunctionModel
    data: MomentData
    response: Response | None
    surface: Surface
    checks: LinearChecks | None
    _influence: np.ndarray | None = None
    untransformed: np.ndarray | None = None

    @property
    def missing(self) -> Missing | None:
        return self.response.missing if self.response else None

    @property
    def closed_form(self) -> ClosedForm | None:
        return self.checks.fit if self.checks else None

    @property
    def influence(self) -> np.ndarray:
        """(p, n) each row's weighted contribution to the coefficients' error."""
        influence = self.closed_form.influence if self.closed_form else self._influence
        assert influence is not None
        return influence

    def conditional(self) -> tuple[SELProblem, np.ndarray, np.ndarray]:
        """The full restriction, the estimate in its parameters, and the coefficients' Jacobian (p, p) in those."""
        model, surface = self.model, self.surface
        if isinstance(surface.objective, HostObjective):
            return surface.objective.on_device, surface.best.params, surface.jacobian
        assert isinstance(model, LinearModel) and self.checks
        params = np.linalg.solve(model.jacobian, surface.coefficients - model.offset)
        return self.checks.conditional_problem(), params, model.jacobian

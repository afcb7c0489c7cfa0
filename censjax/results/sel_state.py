"""What a SEL fit keeps, so that its diagnostics can be computed when they are asked for."""

from dataclasses import dataclass

import numpy as np

from censjax.core.missing import Missing
from censjax.core.sel_problem import SELProblem, unsorted_moments
from censjax.inputs.function_model import FunctionModel
from censjax.inputs.linear_model import LinearModel
from censjax.inputs.moment_data import MomentData
from censjax.results.surface import Kept, Surface


@dataclass(frozen=True)
class SELState:
    """A model with its data and solution.

    Attributes:
        influence: (p, n) each row's weighted contribution to the coefficients' error.
    """

    model: LinearModel | FunctionModel
    data: MomentData
    missing: Missing | None
    surface: Surface
    influence: np.ndarray

    @property
    def problem(self) -> SELProblem:
        assert isinstance(self.surface.objective, Kept)
        return self.surface.objective.on_device

    def untransformed_moments(self) -> np.ndarray:
        """g (q, n) at the estimate, in the units of the problem. It is meaningless on incomplete rows."""
        params = self.surface.best.params
        if isinstance(self.model, LinearModel):
            return (np.r_[1.0, -params] @ self.model.internal_columns())[None]
        return np.asarray(unsorted_moments(self.problem.moments, params))[:, : len(self.data.observed)]

"""What a SEL fit keeps, so that its diagnostics can be computed when they are asked for."""

from dataclasses import dataclass

import numpy as np

from censjax.core.sel.missing import Missing
from censjax.core.sel.problem import SELProblem
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.results.surface import HostObjective, Surface


@dataclass(frozen=True)
class SELState:
    """A model with its data and solution.

    Attributes:
        untransformed: g (q, n) at the estimate, if values are missing. It is meaningless on incomplete rows.
        influence: (p, n) each row's weighted contribution to the coefficients' error.
    """

    model: LinearModel | FunctionModel
    data: MomentData
    missing: Missing | None
    untransformed: np.ndarray | None
    surface: Surface
    influence: np.ndarray

    @property
    def problem(self) -> SELProblem:
        assert isinstance(self.surface.objective, HostObjective)
        return self.surface.objective.on_device

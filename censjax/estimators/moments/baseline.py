"""What the linear moments say of any formula's fit: complete-case 2SLS, and the strength of the instruments."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.polynomial import legendre

from censjax.core.sel.problem import SELProblem
from censjax.estimators.moments.conditional import unsolved_linear
from censjax.estimators.moments.linear import LinearFit, linear_moments
from censjax.estimators.moments.strength import Strength, first_stages
from censjax.estimators.moments.systems import Systems
from censjax.results.moments.ratios import Ratios


@dataclass(frozen=True)
class Baseline:
    """Each member is computed when it is first asked for. `fit` is None if the moments were conditional."""

    systems: Systems
    fit: LinearFit | None

    @cached_property
    def first_stage(self) -> dict[str, float]:
        return dict(zip(self.systems.model.endogenous, first_stages(self.systems.complete), strict=True))

    @cached_property
    def two_stage(self) -> LinearFit | None:
        """On the complete cases, if there are enough instruments."""
        model, system = self.systems.model, self.systems.complete
        if len(model.excluded) < len(model.endogenous):
            return None
        if self.fit is None and len(model.controls) <= 1:
            # SEL with no controls has the plain sandwich, and the two errors are there to be compared.
            system = replace(system, leveraged=False)
        return LinearFit(self.systems, system, system.two_stage, Strength.of(system), "as asked")

    def conditional_problem(self) -> SELProblem:
        return unsolved_linear(self.systems.model, self.systems.data, self.systems.nuisance)

    @cached_property
    def when_weak(self) -> Ratios | None:
        """What gives the tests and intervals if the instruments are too weak for Wald's, and otherwise None."""
        if self.fit is not None:
            return None if self.fit.suits_wald else self.fit.ratios
        if not self.systems.model.endogenous or Strength.of(system := self.systems.full).suits_wald:
            return None
        # Conditional moments also draw on curves in the instruments, so those must count towards their strength.
        continuous = self.systems.data.given.continuous
        ranks = [
            pd.Series(continuous[name]).rank().to_numpy() for name in self.systems.model.excluded if name in continuous
        ]
        curves = [legendre.legvander((2 * rank - 1) / len(rank) - 1, 3).T[2:] for rank in ranks]
        system = replace(system, excluded=np.concatenate([system.excluded, *curves]))
        if (strength := Strength.of(system)).suits_wald or len(system.reduced_form.instruments) < len(
            system.columns
        ) - 1:
            return None
        return linear_moments(self.systems, system, strength, "as the instruments are weak").ratios

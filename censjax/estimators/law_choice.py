"""The evidence about a sample's law, and the rule by which `dist="auto"` acts on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np

from censjax.core.solve.solvers import Solver
from censjax.errors import ConvergenceError
from censjax.estimators.law_checks import against_complete_cases, independent_censoring_test, normality_checks
from censjax.estimators.law_fit import LawFit, LikelihoodFit, fit_free, fit_normal
from censjax.estimators.mixture_fit import fit_mixture
from censjax.inputs.censored_sample import CensoredSample
from censjax.results.contrast import Contrast
from censjax.results.result import Coefficients, Test

# A false alarm trades the normal estimate for one with several times its variance. Coverage comes
# from `guarded`, not from the power of the tests, so they can be this strict.
_LEVEL = 1e-4
_LEAST_CLUSTER_DF = 10

GUARD_NOTE = (
    "No test can rule out a mild departure from normality, so the standard errors are at least those of "
    'complete cases. dist="normal" gives the smaller errors that hold if the law is exactly normal.'
)

Fit = TypeVar("Fit", bound=LikelihoodFit)


@dataclass(frozen=True)
class LawEvidence:
    """The fits and tests of one sample, each computed when it is first needed.

    Attributes:
        law: "normal" or "mixture", the law that is weighed against the free one.
    """

    sample: CensoredSample
    law: str = "normal"
    components: int | None = None
    solver: Solver = "newton"

    @cached_property
    def normal(self) -> LawFit:
        with jax.enable_x64(True):
            return fit_normal(self.sample, self.solver)

    @cached_property
    def free(self) -> LawFit:
        with jax.enable_x64(True):
            return fit_free(self.sample, self.solver)

    @cached_property
    def modelled(self) -> LawFit:
        with jax.enable_x64(True):
            return fit_mixture(self.normal, self.components) if self.law == "mixture" else self.normal

    @cached_property
    def contrast(self) -> Contrast:
        with jax.enable_x64(True):
            return against_complete_cases(f"{self.law} law", converged(self.modelled), converged(self.free))

    @cached_property
    def checks(self) -> tuple[Test, ...]:
        with jax.enable_x64(True):
            return normality_checks(converged(self.normal))

    @cached_property
    def independent_censoring(self) -> Test:
        with jax.enable_x64(True):
            return independent_censoring_test(converged(self.modelled))

    def __getstate__(self) -> dict[str, Any]:
        # An optimiser is made of closures, which do not pickle. Every solver finds the same maximum.
        return vars(self) | {"solver": "newton"}


def objection(evidence: LawEvidence) -> str | None:
    """Why the normal law should not be used, or None if the data support it."""
    data = evidence.sample.data
    if not data.side.any():
        return "no row is censored"
    return rejection(evidence, (data.regressor,))


def rejection(evidence: Any, interest: Sequence[str]) -> str | None:
    """Weigh the fits and tests that a `LawEvidence` has. `interest` names the censored regressors' coefficients."""
    data = evidence.sample.data
    if not (evidence.normal.solution.converged and evidence.free.solution.converged):
        return "the normal law could not be fitted and checked"
    if data.survey.df is not None and data.survey.df < _LEAST_CLUSTER_DF:
        return "there are too few clusters to check the normal law"
    failed = [test.hypothesis for test in evidence.checks if not test.pvalue >= _LEVEL]
    if failed:
        return f"the data reject the normal model's assumptions ({'; '.join(failed)})"
    for name in dict.fromkeys((*interest, *data.order)):
        level = _LEVEL / len(interest if name in interest else data.order)
        if not evidence.contrast.test(name).pvalue >= level:
            return f"the normal law and complete cases disagree about {name}"
    return None


def guarded(contrast: Contrast) -> Coefficients:
    """The normal law's estimates, with a covariance that does not rest on that law.

    No test sees a mild departure that still biases the estimates. So each variance is the larger of the
    complete-case one and the normal one plus the squared gap between the two estimates.
    """
    normal, complete = contrast.estimate, contrast.complete
    excess = np.sign(contrast.gap) * np.sqrt(np.maximum(normal.errors**2 + contrast.gap**2 - complete.errors**2, 0.0))
    return replace(normal, covariance=complete.covariance + np.outer(excess, excess))


def converged(fit: Fit) -> Fit:
    if not fit.solution.converged:
        raise ConvergenceError("A fit that this test needs did not converge.")
    return fit

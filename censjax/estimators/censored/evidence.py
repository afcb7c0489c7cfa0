"""A sample's fits under each law and the tests of those laws, each computed when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from censjax.core.likelihood.laws import LAWS
from censjax.core.solve.newton import Solution
from censjax.core.solve.solvers import Solver
from censjax.errors import ConvergenceError, IdentificationError, OptionError
from censjax.estimators.censored import checks
from censjax.estimators.censored.fitting import fit_law, fit_model
from censjax.estimators.censored.flexible import fit_flexible, why_not_flexible
from censjax.estimators.censored.quantile import fit_quantile, why_no_quantile
from censjax.inputs.censored.incidental import require_large_groups
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.fit import LikelihoodFit
from censjax.results.censored.flexible_fit import FlexibleFit
from censjax.results.contrast import Contrast
from censjax.results.result import Test

T = TypeVar("T")

# A mixture is tried on mild evidence, since the BIC then has the last word.
_MIXTURE_LEVEL = 0.05
_SELECTION_LEVEL = 0.01


@dataclass(frozen=True)
class Evidence:
    """`components`, `solver`, `seed` and `quantile` are the options of `mle`."""

    sample: Sample
    components: int | None = None
    solver: Solver = "newton"
    seed: int = 0
    quantile: float | None = None
    _found: dict[tuple, Any] = field(default_factory=dict)

    def fit(self, dist: str) -> LikelihoodFit:
        """`dist` names a law, or is "free" or "quantile"."""
        return self._once(("fit", dist), lambda: self._fit(dist))

    def converged(self, dist: str) -> LikelihoodFit:
        if not (fit := self.fit(dist)).solution.converged:
            raise ConvergenceError(f"This needs the fit with the {dist} law, which did not converge.")
        return fit

    def contrast(self, dist: str, anchor: str) -> Contrast:
        """A law's fit against one that assumes less."""
        other, fit = self.converged(anchor), self.converged(dist)
        return self._once(("contrast", dist, anchor), lambda: checks.against_anchor(f"{dist} law", fit, other))

    def independent_censoring(self, dist: str, variable: int) -> Test:
        return self._once((dist, variable), lambda: checks.independent_censoring_test(self.converged(dist), variable))

    @cached_property
    def checks(self) -> tuple[Test, ...]:
        return checks.normality_checks(self.converged("normal"))

    @cached_property
    def unanchored(self) -> str | None:
        """Why complete cases cannot be relied on, or None."""
        sample = self.sample
        if sample.unanchored:
            return sample.unanchored
        if sample.few_complete_rows:
            return f"only {sample.moments.complete_rows} rows show every regressor"
        if sample.moments.kinds[:, -1].any() and checks.selection_test(self.fit("free")).pvalue < _SELECTION_LEVEL:
            return "which values are missing depends on the outcome, and that biases complete cases"
        return None

    @cached_property
    def no_quantile(self) -> str | None:
        """Why no quantile regression can be fitted, or None."""
        if reason := why_no_quantile(self.sample):
            return reason
        found = fit_quantile(self.sample, self.quantile)
        if isinstance(found, str):
            return found
        self._found["fit", "quantile"] = found
        return None

    @cached_property
    def flexible(self) -> tuple[FlexibleFit, Solution]:
        if reason := why_not_flexible(self.sample):
            raise OptionError(f'dist="flexible" does not suit this model, because {reason}.')
        require_large_groups(self.sample.specification, self.sample.data, self.sample.moments.rows, "flexible")
        return fit_flexible(self.sample)

    @property
    def no_flexible(self) -> str | None:
        """Why the default cannot use the flexible laws, or None."""
        return why_not_flexible(self.sample) or (None if self.flexible[1].converged else "no flexible law converges")

    @cached_property
    def best_law(self) -> tuple[str, str]:
        """The law to use where one is needed, and why."""
        moments = self.sample.moments
        if not moments.kinds[:, 1:].any():
            return "normal", "no value is hidden"
        if not self.fit("normal").solution.converged:
            return "normal", "no other law can start without it"
        names = [checks.law_of(name) for name in self.sample.specification.regressors]
        names += [checks.NORMAL_ERROR] * bool(moments.kinds[-1, 1:].any())
        least = min((test.pvalue for test in self.checks if test.hypothesis in names), default=1.0)
        if least >= _MIXTURE_LEVEL / len(names):
            return "normal", "no score test rejects it in favour of a mixture"
        if self.fit("mixture").model.is_mixture:
            return "mixture", "the BIC prefers it to the normal law"
        return "normal", "no mixture that could be fitted improves the BIC"

    def _fit(self, dist: str) -> LikelihoodFit:
        sample = self.sample
        require_large_groups(sample.specification, sample.data, sample.moments.rows, dist)
        if dist == "quantile":
            if self.no_quantile:
                raise IdentificationError(f"There is no quantile regression, because {self.no_quantile}.")
            return self._found["fit", "quantile"]
        if dist == "free" and sample.unanchored:
            raise IdentificationError(f"There is no complete-case fit, because {sample.unanchored}.")
        if dist == "free" and sample.specification.marked == (0,) and not sample.model.regressors:
            raise IdentificationError(
                "There is no complete-case fit, because dropping rows by their outcome biases it."
            )
        if dist in ("free", "normal"):
            return fit_model(sample, replace(sample.model, law=LAWS.get(dist)), self.solver, self.seed)
        normal = self.fit("normal")
        return fit_law(normal, LAWS[dist], self.components) if normal.solution.converged else normal

    def _once(self, key: tuple, compute: Callable[[], T]) -> T:
        if key not in self._found:
            self._found[key] = compute()
        return self._found[key]

    def __getstate__(self) -> dict[str, Any]:
        # An optimiser is made of closures, which do not pickle. Every solver finds the same maximum.
        return vars(self) | {"solver": "newton"}

"""The evidence about the regressors' law in a joint model, and the rule by which `dist="auto"` acts on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from censjax.core.assembler import Block, block_values
from censjax.core.joint.checks import Bumps
from censjax.core.joint.model import JointRow
from censjax.core.solve.solvers import Solver
from censjax.errors import ConvergenceError, IdentificationError, OptionError
from censjax.estimators.joint.fitting import JointFit, fit_law, fit_mixture
from censjax.estimators.law_checks import against_complete_cases, score_tests
from censjax.estimators.law_choice import converged, rejection
from censjax.estimators.least_squares import least_squares, sandwich
from censjax.inputs.joint.data import JointData
from censjax.inputs.joint.sample import JointSample
from censjax.inputs.rank import compress_columns, redundant
from censjax.results.contrast import Contrast, zero_mean_test
from censjax.results.result import Test

# A mixture is tried on mild evidence, since the BIC then has the last word.
_MIXTURE_LEVEL = 0.05
_SELECTION_LEVEL = 0.01


@dataclass(frozen=True)
class JointEvidence:
    """The fits and tests of one sample, each computed when it is first needed."""

    sample: JointSample
    components: int | None = None
    solver: Solver = "newton"
    seed: int = 0

    @cached_property
    def normal(self) -> JointFit:
        with jax.enable_x64(True):
            return fit_law(self.sample, True, self.solver, self.seed)

    @cached_property
    def free(self) -> JointFit:
        if self.sample.unanchored:
            raise IdentificationError(f"There is no complete-case fit, because {self.sample.unanchored}.")
        with jax.enable_x64(True):
            return fit_law(self.sample, False, self.solver, self.seed)

    @cached_property
    def mixture(self) -> JointFit:
        with jax.enable_x64(True):
            return fit_mixture(self.normal, self.components) if self.normal.solution.converged else self.normal

    @cached_property
    def contrast(self) -> Contrast:
        return self._against_free("normal")

    @cached_property
    def mixture_contrast(self) -> Contrast:
        return self._against_free("mixture")

    @cached_property
    def checks(self) -> tuple[Test, ...]:
        with jax.enable_x64(True):
            return _checks(converged(self.normal))

    @cached_property
    def unanchored(self) -> str | None:
        """Why complete cases cannot be relied on, or None."""
        data = self.sample.data
        if not self.sample.unanchored and data.missing.any() and _selection_test(data).pvalue < _SELECTION_LEVEL:
            return "which values are missing depends on the outcome, and that biases complete cases"
        return self.sample.unanchored

    def choice(self) -> tuple[str, str]:
        """The law that `dist="auto"` uses, and why."""
        data = self.sample.data
        if self.unanchored:
            return self._normal_or_mixture()
        if data.complete.all():
            return "free", "no regressor is hidden in any row"
        try:
            against = rejection(self, [name for name in data.order if name not in data.controls])
        except ConvergenceError:
            against = "the normal law could not be fitted and checked"
        return ("free", against) if against else ("normal", "no test rejects it")

    def _normal_or_mixture(self) -> tuple[str, str]:
        if not self.normal.solution.converged:
            return "normal", "no other law can start without it"
        names = [_law_of(name) for name in self.sample.data.regressors]
        try:
            least = min((test.pvalue for test in self.checks if test.hypothesis in names), default=1.0)
        except OptionError:
            # Too few clusters for the score tests leave the BIC to decide alone.
            least = 0.0
        if least >= _MIXTURE_LEVEL / len(names):
            return "normal", "no score test rejects it in favour of a mixture"
        if self.mixture.model.components > 1:
            return "mixture", "the BIC prefers it to the normal law"
        return "normal", "no mixture that could be fitted improves the BIC"

    def _against_free(self, law: str) -> Contrast:
        with jax.enable_x64(True):
            free = converged(self.free)
            return against_complete_cases(f"{law} law", converged(getattr(self, law)), free)

    def __getstate__(self) -> dict[str, Any]:
        # An optimiser is made of closures, which do not pickle. Every solver finds the same maximum.
        return vars(self) | {"solver": "newton"}


def _law_of(regressor: str) -> str:
    return f"a normal law for {regressor}"


def _checks(fit: JointFit) -> tuple[Test, ...]:
    sample, parts, places = fit.sample, fit.layout.split(fit.solution.params), fit.layout.slices
    names, continuous = sample.data.regressors, fit.model.family == "gaussian"
    checks = {_law_of(name): 3 for name in names} | ({"a normal error": 3} if continuous else {"the outcome's law": 2})
    for name in names:
        checks |= {f"a linear mean for {name}": 4, f"the variance of {name}": 4}
    checks |= {"the error's variance": 4 + len(names)} if continuous else {}
    blocks = [block for pattern in sample.patterns for block in pattern.rows.blocks]
    totals = {key: np.sum([b.designs[key] @ b.weights for b in blocks], axis=0) for key in set(sample.designs.values())}

    def squashed(index: str, coefficients: np.ndarray, block: Block) -> np.ndarray:
        """A bounded function of an index. A whitened design gives its variance from its coefficients."""
        key = sample.designs[index]
        mean = coefficients @ totals[key] / len(sample.data.survey.weights)
        if (variance := coefficients @ coefficients - mean**2) <= 1e-10 * mean**2:
            return np.zeros_like(block.weights)
        return np.tanh((coefficients @ block.designs[key] - mean) / (1.5 * np.sqrt(variance)))

    def moments(row: JointRow, block: Block, scores: np.ndarray) -> np.ndarray:
        found = [np.asarray(block_values(Bumps(row), fit.layout, fit.solution.params, block)).T]
        controls = squashed("gamma", sample.scaling.y_fit + parts["gamma"], block)
        curves = []
        for j in range(len(names)):
            mean = squashed("theta", parts[f"theta_{j}"], block)
            curves.append(np.array([mean, controls, mean**2, controls**2]))
            slope = sample.scaling.constant @ scores[places[f"theta_{j}"]]
            found += [slope * curves[j], scores[places["log_sigma_v"]][j] * curves[j]]
        if continuous:
            seen = np.tanh(block.columns["x"] / 1.5) * (row.hidden == 0)
            found.append(scores[places["log_sigma_e"]] * np.r_[curves[0], seen])
        return np.concatenate(found)

    return score_tests(fit, checks, moments)


def _selection_test(data: JointData) -> Test:
    """Regress the indicator of a missing regressor on the outcome and its square, beside the controls."""
    survey, y = data.survey, data.y.recorded
    y = (y - y.mean()) / y.std()
    design = data.controls | data.proxies | {" y": y, " y squared": np.tanh(y / 2) ** 2}
    dropped = redundant(*compress_columns(design, survey.weights))
    design = {name: column for name, column in design.items() if name not in dropped}
    fit = least_squares(data.missing.any(axis=0) * 1.0, design, survey.weights)
    tested = [place for place, name in enumerate(design) if name in (" y", " y squared")][: survey.df]
    spread = sandwich(fit.influence[tested], survey)
    return zero_mean_test("Wald test", "no selection on y", fit.estimates[tested], spread, spread, survey.df)

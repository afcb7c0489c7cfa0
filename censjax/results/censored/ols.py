"""The result of a least-squares fit with a censored regressor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.results.refit import Recipe
from censjax.results.result import Result


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OLSResult(Result):
    """A least-squares fit. `llf` is the normal log-likelihood of the regression, and NaN for GLS and 2SLS.

    Attributes:
        regressor: the censored regressor's name, or those of several.
        method: the treatment of the censored rows, which `description` puts in words.
    """

    regressor: str
    method: str
    description: str
    _regressors: CensoredRegressors
    # The influence is as large as the design, and a comparison holds seven fits, so it is found when it is asked for.
    _find_influence: Callable[[], np.ndarray] | None = None

    def _row_influence(self) -> np.ndarray:
        return self._find_influence() if self._find_influence else super()._row_influence()

    def _for_bootstrap(self) -> tuple[Recipe | None, np.ndarray]:
        return self._recipe, self._row_influence()

    def _method(self) -> str:
        name = "complete cases" if self.method == "complete_case" else self.method.replace("_", " ")
        return name + ", 2SLS" * ("2SLS" in self.title) if self.regressor else "least squares"

    def _facts(self) -> Mapping[str, str]:
        return {"Censored": self.regressor, "Method": f"{self.method}: {self.description}"} if self.regressor else {}

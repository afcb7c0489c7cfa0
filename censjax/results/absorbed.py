"""The results of fits that absorb effects, and their predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import OptionError
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.effects import Effects, Factor
from censjax.inputs.regressors import EncodedRows
from censjax.inputs.table import Table
from censjax.inputs.within import Within
from censjax.results.censored.ols import OLSResult
from censjax.results.censored.result import MLEResult
from censjax.results.moments.result import SELResult
from censjax.results.predictions import Predicted, Wanted
from censjax.results.result import Result

_DUMMIES = "If the groups are large, write them as C(group) in place of | group."


@dataclass(frozen=True)
class Predictor:
    """The coefficients, with those of any controls for limits, and the estimated effects.

    Attributes:
        ids: for each effect, the values of its columns at each level.
        indices, totals: (n,) each fitted row's index, and the part of it that is the sum of its effects.
    """

    estimates: Mapping[str, float]
    factors: tuple[Factor, ...]
    ids: tuple[list[Any], ...]
    y: np.ndarray
    indices: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, estimates: Mapping[str, float], effects: Effects, table: Table, *by_row: np.ndarray) -> "Predictor":
        places, factors = np.flatnonzero(effects.mask.keep), effects.factors
        ids = tuple([table.ids(name).array[places[own.members]] for name in own.columns] for own in factors)
        return cls(estimates, factors, ids, *by_row)

    @cached_property
    def values(self) -> dict[str, pd.Series]:
        """Each effect by level. All but the first have a mean of zero over the rows."""
        first, *others = Within(self.factors, np.ones(len(self.totals))).values(self.totals)
        means = [own @ factor.totals() / len(self.totals) for own, factor in zip(others, self.factors[1:], strict=True)]
        values = [first + sum(means), *map(np.subtract, others, means)]
        return {
            factor.name: pd.Series(own, _labels(ids, factor), name=factor.name).sort_index()
            for factor, own, ids in zip(self.factors, values, self.ids, strict=True)
        }

    def indices_of(self, rows: EncodedRows, table: Table) -> np.ndarray:
        """(m,) for some new rows of a table. A level that was not fitted gives NaN."""
        index = rows.offset + sum(estimate * rows.columns[name] for name, estimate in self.estimates.items())
        for factor in self.factors:
            levels = _labels([table.ids(name).array[rows.kept] for name in factor.columns], factor)
            index = index + self.values[factor.name].reindex(levels).to_numpy()
        return np.where(rows.known, index, np.nan)


def _labels(ids: list[Any], factor: Factor) -> pd.Index:
    labels = pd.MultiIndex.from_arrays([np.asarray(own) for own in ids], names=factor.columns)
    return labels if len(ids) > 1 else labels.get_level_values(0)


class _NoJointModel:
    """Stands in for the parts of a likelihood fit that a fit with absorbed effects does not have."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise OptionError(f"This needs a model of every row, which a fit that absorbs effects has not. {_DUMMIES}")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AbsorbedResult(Result):
    """What a fit with absorbed effects adds to the result of `mle`, `ols` or `sel`."""

    _predictor: Predictor | None

    def fixed_effects(self) -> dict[str, pd.Series]:
        """Each effect's estimates by level. The one with the most levels holds the intercept."""
        return {name: values.copy() for name, values in self._with_effects.values.items()}

    def as_function(self) -> NoReturn:
        raise OptionError(f"as_function() cannot absorb effects. {_DUMMIES}")

    def _for_replicates(self) -> None:
        return None

    def _predicted(self, data: Any, wanted: Wanted) -> Predicted:
        predictor, link, survey = self._with_effects, self._link, self._survey
        if wanted.slopes:
            raise OptionError(f"Absorbed effects have no errors, so their predictions have no interval. {_DUMMIES}")
        if data is None:
            return Predicted(survey.kept, survey.labels, link.mean(predictor.indices), Recorded.of(predictor.y))
        rows = self._formula("A prediction").encode(data, wanted.outcome)
        return Predicted(rows.kept, rows.labels, link.mean(predictor.indices_of(rows, Table(data))), rows.y)

    def _predicting_parts(self) -> NoReturn:
        raise OptionError("They need the absorbed effects, which say as much of each person or group as its rows do.")

    @property
    def _with_effects(self) -> Predictor:
        if self._predictor is None:
            raise OptionError(f"This fit removes the effects without estimating them, so it cannot predict. {_DUMMIES}")
        return self._predictor


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AbsorbedMLEResult(AbsorbedResult, MLEResult):
    """A fit of `mle`. It has no law for the hidden values, so the members that need one are refused."""

    _estimator: str
    _columns_of: CensoredRegressors
    _fit: Any = field(default_factory=_NoJointModel)
    _evidence: Any = field(default_factory=_NoJointModel)

    @property
    def _regressors(self) -> CensoredRegressors:
        return self._columns_of

    def _method(self) -> str:
        return self._estimator

    def _facts(self) -> Mapping[str, str]:
        facts = {"Censored": ", ".join(self._censoring.index), "Method": self._estimator}
        facts["Log-likelihood"] = "" if np.isnan(self.llf) else f"{self.llf:,.3f}"
        return {label: value for label, value in facts.items() if value}

    def _sections(self, alpha: float) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AbsorbedOLSResult(AbsorbedResult, OLSResult):
    """A fit of `ols`."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AbsorbedSELResult(AbsorbedResult, SELResult):
    """A fit of `sel`, by linear moments."""

    def specification_test(self) -> NoReturn:
        raise OptionError(f"The specification test does not allow for absorbed effects. {_DUMMIES}")

    def efficiency_bounds(self) -> NoReturn:
        raise OptionError(f"The efficiency bounds do not allow for absorbed effects. {_DUMMIES}")

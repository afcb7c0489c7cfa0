"""The kept rows of a conditional-moment model, whichever way it was written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from censjax.errors import DataError, IdentificationError, OptionError
from censjax.inputs.formula.design import require_moderate
from censjax.inputs.limits import MAX_CONDITIONING_VARIABLES
from censjax.inputs.moments.basis import Basis
from censjax.inputs.moments.conditioning import Conditioning
from censjax.inputs.rows import Missing, RowAccount
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Column, Table, is_missing


@dataclass(frozen=True)
class MomentData:
    """What SEL needs to know of a sample, apart from the moment itself.

    Attributes:
        given: X, the exogenous variables.
        always_seen: Z, the endogenous and auxiliary variables that are never missing.
        incomplete: the names of the variables that are.
        observed: (n,) D, True where none of those is missing.
    """

    given: Conditioning
    always_seen: Conditioning
    incomplete: tuple[str, ...]
    observed: np.ndarray
    survey: Survey
    rows: RowAccount
    notes: tuple[str, ...]

    @cached_property
    def everything(self) -> Conditioning:
        """X and then Z."""
        return self.given.joined(self.always_seen)

    @cached_property
    def basis(self) -> Basis:
        """Of a constant and the terms of `everything`."""
        return self.everything.basis(self.survey.weights, lambda own: own.terms)


class MomentRows:
    """Drops the rows whose exogenous variables are missing, and keeps those whose endogenous ones are."""

    def __init__(
        self,
        table: Table,
        exogenous: Mapping[str, Column],
        endogenous: Mapping[str, Column],
        auxiliary: Sequence[str] | str | None,
        survey: SurveyOptions,
        keep_missing: bool,
    ) -> None:
        names = [auxiliary] if isinstance(auxiliary, str) else list(() if auxiliary is None else auxiliary)
        for name in set(names) & {*exogenous, *endogenous}:
            raise OptionError(f"{name!r} is in the model already, so it cannot be auxiliary.")
        self._table, self._survey = table, survey
        self._auxiliary = {name: table.values(name) for name in names}
        self._gaps = {name: is_missing(column) for name, column in endogenous.items()}
        self.notes: tuple[str, ...] = ()
        self.mask = survey.mask(table)
        self.mask.drop_missing({**exogenous, **self._auxiliary})
        survey.drop_unusable(table, self.mask)
        for name, gaps in self._gaps.items():
            if gaps[self.mask.keep].all():
                raise DataError(f"{name!r} is missing in every row.")
        if not keep_missing:
            self.mask.drop_missing(endogenous)

    @property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(name for name, gaps in self._gaps.items() if (gaps & self.mask.keep).any())

    @property
    def observed(self) -> np.ndarray:
        gaps = np.any([np.zeros(self._table.rows, dtype=bool), *self._gaps.values()], axis=0)
        if gaps[self.mask.keep].all():
            raise DataError(f"No row has all of {', '.join(self.incomplete)}.")
        return ~self.mask.select(gaps)

    def drop_unanswered(self, rows: np.ndarray, name: str) -> None:
        """Drop a group of kept rows, defined by exogenous variables, none of which is complete."""
        if (rows == ~self.observed).all():
            raise IdentificationError(
                f"{name} predicts perfectly which rows are missing, so the data say nothing of its effect. Fit only "
                "the complete rows, whose results then hold for their own group alone."
            )
        self.mask.drop_among_kept(rows, f"{name} predicts non-response perfectly")
        self.notes += (f"{name} predicts non-response perfectly, so the rows that it singles out are dropped.",)

    def has_overlap(self, given: Conditioning) -> bool:
        """Whether each level of each discrete variable has a complete row. If not, the first such level is dropped."""
        level = _unanswered_level(given, self.observed)
        if level:
            self.drop_unanswered(level[1], level[0])
        return not level

    def read(self, given: Conditioning, always_seen: Mapping[str, Column], notes: tuple[str, ...] = ()) -> MomentData:
        if (count := len(given.variables)) > MAX_CONDITIONING_VARIABLES:
            raise DataError(f"There are {count} conditioning variables, and the limit is {MAX_CONDITIONING_VARIABLES}.")
        observed, incomplete = self.observed, self.incomplete
        others = Conditioning.of(given.rows, {**always_seen, **self.mask.select_all(self._auxiliary)})
        require_moderate(others.terms)
        if level := _unanswered_level(others, observed):
            raise IdentificationError(
                f"None of the {level[1].sum():,} rows with {level[0]} is complete, so nothing can stand in for "
                "them: the overlap of responders and non-responders is lost."
            )
        survey = self._survey.read(self._table, self.mask)
        missing = f"missing {' or '.join(incomplete)}, modelled"
        rows = self.mask.account({"complete": observed.sum(), Missing(missing): (~observed).sum()})
        return MomentData(given, others, incomplete, observed, survey, rows, self.notes + notes + survey.notes)


def _unanswered_level(variables: Conditioning, observed: np.ndarray) -> tuple[str, np.ndarray] | None:
    """A level at which non-response is certain, in words, with its rows."""
    if observed.all():
        return None
    for name, codes in variables.discrete.items():
        # Even places count each level's incomplete rows, and odd ones its complete rows.
        both = np.bincount(2 * codes.astype(np.intp) + observed, minlength=2 * int(codes.max()) + 2).reshape(-1, 2)
        counts, column = both.sum(axis=1), variables.variables[name]
        # A rare level of a numeric variable can lack a response by chance, and borrows from its neighbours.
        telling = isinstance(column, pd.Categorical) | ((1 - observed.mean()) ** counts < 1e-4)
        for code in np.flatnonzero((both[:, 1] == 0) & telling)[:1]:
            value = column[np.argmax(codes == code)]
            return f"{name} = {value:g}" if isinstance(value, float) else f"{name} = {value}", codes == code
    return None

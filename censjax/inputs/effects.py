"""The levels of a formula's fixed effects: which rows say anything within them, and what they cost in errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from censjax.core.inference.sandwich import Clusters, Crossed
from censjax.inputs.censored.incidental import outnumber
from censjax.inputs.formula.syntax import Effect
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import Survey, SurveyOptions
from censjax.inputs.table import Table
from censjax.inputs.units import intersection


@dataclass(frozen=True)
class Factor:
    """One effect. `codes` (n,) number the rows' levels from 0, and every level has a row."""

    columns: Effect
    codes: np.ndarray
    size: int

    @classmethod
    def of(cls, columns: Effect, codes: np.ndarray) -> "Factor":
        present = np.bincount(codes) > 0
        return cls(columns, codes if present.all() else (np.cumsum(present) - 1)[codes], int(present.sum()))

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @cached_property
    def members(self) -> np.ndarray:
        """(size,) one row of each level."""
        members = np.empty(self.size, dtype=np.intp)
        members[self.codes] = np.arange(len(self.codes))
        return members

    @property
    def is_short(self) -> bool:
        """Whether it has more levels than rows in each, as the people of a panel do."""
        return outnumber(self.size, len(self.codes))

    def totals(self, values: np.ndarray | None = None) -> np.ndarray:
        """(size,) of some values (n,), or the numbers of rows."""
        return np.bincount(self.codes, values, self.size)

    def determines(self, values: np.ndarray) -> bool:
        """Whether some values (n,) are constant within each level."""
        return np.array_equal(values[self.members][self.codes], values)

    def is_nested(self, survey: Survey) -> bool:
        """Whether each level lies within one cluster, in some way of clustering."""
        if not (clusters := survey.clusters) or "clustered" not in survey.kind:
            return False
        ways = (group[clusters.ids] for group in clusters.groups) if isinstance(clusters, Crossed) else [clusters.ids]
        return any(map(self.determines, ways))


@dataclass(frozen=True)
class Effects:
    """The effects of the rows that `mask` keeps. The one with the most levels comes first."""

    factors: tuple[Factor, ...]
    mask: RowMask

    @classmethod
    def of(cls, effects: Sequence[Effect], table: Table, mask: RowMask) -> "Effects":
        codes = (reduce(intersection, (mask.select(table.codes(name)) for name in effect)) for effect in effects)
        return cls._sorted(list(map(Factor.of, effects, codes)), mask)

    @classmethod
    def _sorted(cls, factors: list[Factor], mask: RowMask) -> "Effects":
        return cls(tuple(sorted(factors, key=lambda factor: (-factor.size, factor.name))), mask)

    @property
    def first(self) -> Factor:
        return self.factors[0]

    def without(self, rows: np.ndarray, cause: str) -> "Effects":
        """Without some of the rows (n,)."""
        if not rows.any():
            return self
        (mask := self.mask.copy()).drop_among_kept(rows, cause)
        kept = np.flatnonzero(~rows)
        return self._sorted([Factor.of(factor.columns, factor.codes[kept]) for factor in self.factors], mask)

    def informative(self, pulls: np.ndarray | None = None) -> "Effects":
        """Without the rows that their effects alone fit perfectly, as in fixest. Dropping some can leave more.

        Args:
            pulls: over all the table's rows, as `Family.pull` gives them.
        """
        effects = self
        while True:
            before = effects
            for columns in sorted(factor.columns for factor in self.factors):
                factor = effects._named(columns)
                if (single := factor.totals() == 1).any():
                    effects = effects.without(single[factor.codes], f"alone in its level of {factor.name}")
                if pulls is not None:
                    factor = effects._named(columns)
                    constant = np.abs(factor.totals(effects.mask.select(pulls))) == factor.totals()
                    effects = effects.without(constant[factor.codes], f"{factor.name} predicts the outcome perfectly")
            if effects is before:
                return effects

    def survey(self, options: SurveyOptions, table: Table, by_level: bool = False) -> Survey:
        """The design. If none is stated, the levels of a short first effect are clusters, and with `by_level` any."""
        survey, first = options.read(table, self.mask, absorbing=True), self.first
        if not survey.clusters and (by_level or (first.is_short and options.cov_type in ("robust", "HC0"))):
            # Rows of one person are seldom independent, and errors that take them to be are wrong even if they are.
            clusters, df = Clusters(first.codes, np.zeros(first.size, dtype=np.intp)), first.size - 1
            words = f"{first.size:,} clusters of {first.name}; t with {df:,} df"
            survey = replace(survey, clusters=clusters, df=df, description=words, kind="clustered")
        levels = tuple((factor.name, factor.size) for factor in self.factors)
        return replace(survey, absorbed=levels, lost_df=self.lost_df(survey))

    def lost_df(self, survey: Survey | None = None, among: np.ndarray | None = None) -> int:
        """As fixest counts them, perhaps `among` some rows: an effect that is nested in the clusters costs nothing."""
        counted = (factor for factor in self.factors if not (survey and factor.is_nested(survey)))
        return 1 + sum(int(np.count_nonzero(factor.totals(among))) - 1 for factor in counted)

    def _named(self, columns: Effect) -> Factor:
        return next(factor for factor in self.factors if factor.columns == columns)

"""The times at which rows enter and leave a study, as the families for a time to an event read them."""

from typing import NamedTuple

import numpy as np

from censjax.core.arrays import is_traced
from censjax.core.likelihood.families import Cox, Family
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError, FormulaError, OptionError
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import require_finite
from censjax.inputs.formula.syntax import INTERCEPT, Formula
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table

# The ratio has a knot at every event up to this many, and more from each of these counts of events on.
_KNOTS, _MORE_KNOTS, _MORE_FROM = 12, 6, (1000, 30_000)


class PooledHazard(NamedTuple):
    """Nelson and Aalen's hazard of all the rows, times a basis of K broken lines in the number of events so far.

    As in Efron's approximation, tied events pass one by one, and each of their rows is partly at risk for each.

    Attributes:
        times: (J,) of the events.
        passed: (K, J + 1) the hazard's sum over the first j of those.
        spared: (K, J) the part of a jump that the rows which fail at it do not meet.
        basis: (K, J) its mean over each time's events.
        widths: (J,) the share, up to 1, of the stretch between two knots over which those events spread.
        log_jumps: (J,) the mean log of the hazard for a unit of their weight.
    """

    times: np.ndarray
    passed: np.ndarray
    spared: np.ndarray
    basis: np.ndarray
    widths: np.ndarray
    log_jumps: np.ndarray

    @classmethod
    def of(cls, y: Recorded, entry: np.ndarray | None, weights: np.ndarray, complete: np.ndarray) -> "PooledHazard":
        """The knots follow the events of the `complete` rows, so that those alone can determine the ratio."""
        if not len(failed := np.flatnonzero(~y.hidden)):
            raise DataError("Every row's time is censored, so there is no event to fit.")
        times, place, counts = np.unique(y.value[failed], return_inverse=True, return_counts=True)
        first, (events, shown) = (
            np.cumsum(counts) - counts,
            (np.bincount(place, own[failed]) for own in (weights, complete)),
        )
        place, ranks = np.repeat(np.arange(len(times)), counts), np.arange(len(failed))

        def from_on(moments: np.ndarray) -> np.ndarray:
            leaving = np.bincount(np.searchsorted(times, moments, "right"), weights, len(times) + 1)
            return np.cumsum(leaving[::-1])[-2::-1]

        gone = (ranks - first[place]) / counts[place]
        at_risk = (from_on(y.value) - (0.0 if entry is None else from_on(entry)))[place] - gone * events[place]
        steps, places = (events / counts)[place] / at_risk, ranks[(ranks - first[place] + 0.5) < shown[place]]
        places = places if len(places) >= min(_KNOTS, len(ranks) / 10) else ranks
        size = min(_KNOTS + _MORE_KNOTS * sum(len(places) >= least for least in _MORE_FROM), len(places))
        # Each knot is at an event, which keeps its coefficient away from zero.
        knots = places[np.linspace(0, len(places) - 1, size).round().astype(int)]
        lines = np.array([np.interp(ranks, knots, heights) for heights in np.eye(size)])
        jumps, spared, basis = (np.add.reduceat(lines * own, first, axis=1) for own in (steps, steps * gone, 1.0))
        passed, log_jumps = np.pad(jumps.cumsum(axis=1), ((0, 0), (1, 0))), -np.add.reduceat(np.log(at_risk), first)
        widths = np.minimum((counts - 1) * size / len(ranks), 1.0)
        return cls(times, passed, spared, basis / counts, widths, log_jumps / counts)

    def until(self, times: np.ndarray) -> np.ndarray:
        """(K, n) the hazard's sum up to and at each time."""
        return self.passed[:, np.searchsorted(self.times, times, "right")]

    def columns(self, y: Recorded, entry: np.ndarray | None) -> dict[str, np.ndarray]:
        place = np.minimum(np.searchsorted(self.times, y.value), len(self.times) - 1)
        exposure = self.until(y.value) - self.spared[:, place] * (~y.hidden & (self.times[place] == y.value))
        columns = {"at_event": self.basis[:, place], "exposure": exposure, "tie": self.widths[place]}
        columns["log_jump"] = 1 + self.log_jumps[place]
        return columns if entry is None else columns | {"entry": self.until(entry)}


class FollowUp(NamedTuple):
    """What the fitted rows fix: the family with its size, Cox's pooled hazard, and the spread and mean of entry."""

    family: Family
    pooled: PooledHazard | None
    staggered: bool
    usual_entry: float

    @classmethod
    def of(
        cls, family: Family, y: Recorded, entry: np.ndarray | None, weights: np.ndarray, complete: np.ndarray
    ) -> "FollowUp":
        entered = (False, 0.0) if entry is None else (bool(np.ptp(entry)), float(np.average(entry, weights=weights)))
        if not isinstance(family, Cox):
            return cls(family, None, *entered)
        pooled = PooledHazard.of(y, entry, weights, complete)
        return cls(Cox(len(pooled.basis)), pooled, *entered)

    def record(self) -> tuple[int, bool, float]:
        """It leaves out the pooled hazard, which holds the rows' own times."""
        return self.family.traits, self.staggered, self.usual_entry

    @classmethod
    def restored(cls, family: Family, traits: int, staggered: bool, usual_entry: float) -> "FollowUp":
        return cls(Cox(traits + 1) if isinstance(family, Cox) else family, None, staggered, usual_entry)

    def columns(self, y: Recorded, entry: np.ndarray | None) -> dict[str, np.ndarray]:
        if self.pooled:
            return self.pooled.columns(y, entry)
        if isinstance(self.family, Cox):
            raise OptionError("A saved Cox fit holds no times of events, so it has no residuals.")
        return {} if entry is None else {"entry": entry}


def entry_column(name: str | None, table: Table, mask: RowMask, needed: bool = True) -> dict[str, np.ndarray]:
    """The column of entry times, if there is one. New rows to predict for need none."""
    if name is None or (not needed and name not in table):
        return {}
    mask.drop_missing(column := {name: table.numbers(name)})
    require_finite(mask.select(column[name]), name)
    return column


def check_model(family: Family, entry: str | None, formula: Formula, mixed: bool = False) -> None:
    """`mixed` is whether the outcome is marked so."""
    if entry is not None and not family.is_time:
        raise OptionError('entry= is the time at which follow-up starts, so it needs family="weibull" or "cox".')
    if entry is not None and not isinstance(entry, str):
        raise OptionError(f"entry must be the name of a column, not {type(entry).__name__}.")
    if family.is_time and mixed:
        raise FormulaError("The time to an event cannot be mixed=True. Give each row the time at which it was lost.")
    if not family.has_intercept and (INTERCEPT not in formula.regressors or len(formula.regressors) < 2):
        raise FormulaError("A Cox model needs a regressor, and no '- 1': its baseline hazard holds the constant.")


def check_times(family: Family, name: str, y: Recorded, entry: np.ndarray | None) -> None:
    if isinstance(family, Cox):
        if is_traced(y):
            raise OptionError(
                'as_function() cannot sort new rows into risk sets, as family="cox" needs. Use "weibull".'
            )
        if (y.hidden & (y.side <= 0)).any():
            raise DataError(
                'family="cox" takes times that are seen or right-censored, as in cens(time, flag=alive, upper=time), '
                f'but some of {name!r} lie below a limit or in a bracket. For those use family="weibull".'
            )
    elif faulty(wrong := (y.value <= 0) | (y.value < y.radius)):
        raise DataError(f"A Weibull model needs positive times, but {name!r} is 0 or less in {wrong.sum():,} rows.")
    elif entry is not None and faulty(entry < 0):
        raise DataError(f"A Weibull model starts at time 0, but {(entry < 0).sum():,} rows enter before it.")
    if entry is None:
        return
    # A bracket's lower end carries the rounding of its middle.
    early = (y.value - y.radius) * (y.side >= 0) < entry - 1e-12 * abs(entry)
    if faulty(wrong := early | (~y.hidden & (y.value == entry))):
        raise DataError(
            f"In {wrong.sum():,} rows {name!r} is not after the time of entry. Both count from the same origin, so "
            "with age as the clock the outcome is the age at the end of follow-up."
        )

"""Works out from a variable's values, limits and flag which rows are censored, and checks them against each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from censjax.core.arrays import namespace
from censjax.errors import DataError, FormulaError
from censjax.inputs.faults import ever, faulty, possibly
from censjax.inputs.rows import Missing, RowMask

ARGUMENT = {-1: "lower", 1: "upper"}

# A flagged value may miss its limit by this share, as rounding would make it.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Reading:
    """A censored column in its own units.

    Attributes:
        values: (n,) with a censored row's limit in place of its value.
        side: (n,) -1 below the limit, +1 above it, 0 seen.
        pile: the side at which the mixed model's independently censored rows are recorded.
        limits: by side, a number or (n,) with NaN where a row's limit is not known.
    """

    values: np.ndarray
    side: np.ndarray
    pile: int
    limits: Mapping[int, Any]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Flag:
    """Marks (n,) that are NaN where blank. `signed` ones are sides, and the others are 1 for a censored row.

    `worded` ones were remarks such as "<", which cannot be a code for anything but a side.
    """

    label: str
    marks: np.ndarray
    signed: bool
    worded: bool


@dataclass(frozen=True)
class RawVariable:
    """A censored variable as the data hold it.

    Attributes:
        name: as it stands in a formula.
        written: (n,) the side that text such as "<0.05" states. The row's value is then its limit, or NaN.
        limits: by side, a number or (n,).
        own: the sides whose limit comes from the value itself, as in lower=v.
        blank: (n,) True where the cell is empty, as opposed to holding a missing code.
        layout: what the first data showed of how limits are recorded. It is filled if it is empty.
    """

    label: str
    name: str
    values: np.ndarray
    written: np.ndarray
    limits: Mapping[int, Any]
    own: frozenset[int]
    flag: Flag | None
    mixed: bool
    blank: np.ndarray
    layout: dict[Any, bool] = field(default_factory=dict)

    def read(self, mask: RowMask, fitting: bool, keep_missing: bool) -> Reading:
        values, written, label, xp = self.values, self.written != 0, self.label, namespace(self.values)
        if fitting and not self.limits and not written.any() and not (self.flag and self.flag.signed):
            raise FormulaError(self._how_to_write_a_limit())
        stated = {end: limit for end, limit in self.limits.items() if not (self.flag and end in self.own)}
        if len(stated) == 2 and faulty(crossed := mask.keep & (stated[-1] >= stated[1])):
            raise DataError(f"The lower limit of {label!r} is not below its upper limit in {crossed.sum():,} rows.")

        beyond = np.zeros(len(values), dtype=np.int8)
        for end, limit in stated.items():
            beyond = beyond + np.int8(end) * _at_or_beyond(values, limit, end)
        if self.flag:
            side, notes = self._flagged(self.flag, beyond, mask, fitting)
            sparse = set(self.limits)
        else:
            side, sparse, notes = self._unflagged(beyond)
        side = xp.where(written, self.written, side) if possibly(written) else side

        absent = xp.isnan(values) & (side == 0)
        if fitting and not keep_missing and not self.flag:
            notes += self._check_blanks(mask.keep & absent & self.blank, side, mask)
        if not keep_missing:
            mask.drop(absent, Missing(f"{label} is missing"))
        filled, limits = self._at_limits(side)
        lost = xp.isnan(filled) & (side != 0)
        if fitting and lost.any() and (lost == (side != 0)).all():
            raise DataError(
                f"None of the {lost.sum():,} censored rows of {label!r} has a limit. State it as a number or a column "
                f"that is filled in those rows, as in cens({self.name}, lower=lod, ...)."
            )
        for end in self.limits.keys() - sparse:
            lost |= xp.isnan(self.limits[end]) & ~written & ~absent
        mask.drop(lost, Missing(f"the limit of {label} is missing"))

        if fitting:
            idle = {end: limit for end, limit in stated.items() if not (mask.keep & (side == end)).any()}
            piles = _missed_piles(label, values[mask.keep & ~absent & (side == 0)], idle) if idle else ()
            notes += piles if side[mask.keep].any() else (f"No row of {label} is censored.", *piles)
        has_floor = ever((side < 0) | (limits.get(-1, -np.inf) != -np.inf), self.layout, "floor")
        return Reading(filled, side, -1 if has_floor else 1, limits, notes)

    def _at_limits(self, side: np.ndarray) -> tuple[np.ndarray, dict[int, Any]]:
        """The values with each censored row at its limit, and the limits that are known."""
        values, limits, xp = self.values, dict(self.limits), namespace(self.values)
        for end in ARGUMENT:
            censored = side == end
            if end in self.own and self.flag:
                limits[end] = xp.where(censored, limits[end], np.nan)
            itself = censored & (self.written != 0) & ~xp.isnan(self.values) if end in limits else censored
            if ever(itself, self.layout, f"written {end}"):
                limits[end] = xp.where(itself, self.values, limits.get(end, np.nan))
            if end in limits:
                values = xp.where(censored, limits[end], values)
        return values, limits

    def _unflagged(self, beyond: np.ndarray) -> tuple[np.ndarray, set[int], tuple[str, ...]]:
        """The sides, and those whose limit is filled in only on the censored rows, which then need no value."""
        side, sparse, notes, xp = beyond, set(), tuple[str, ...](), namespace(self.values)
        measured, blank = ~xp.isnan(self.values) & (self.written == 0) & (beyond == 0), self.blank & (beyond == 0)
        for end, limit in self.limits.items():
            if xp is np and np.ndim(limit) and end not in self.layout and measured.any() and not np.isnan(limit).all():
                self.layout[end] = self._is_sparse(np.isnan(limit), measured)
            if self.layout.get(end):
                sparse.add(end)
                implied = blank & ~xp.isnan(limit)
                side = xp.where(implied, end, side).astype(np.int8)
                if xp is np and implied.any():
                    notes += (
                        f"{implied.sum():,} rows of {self.label} have a limit and no value, and count as censored.",
                    )
        return side, sparse, notes

    def _is_sparse(self, no_limit: np.ndarray, measured: np.ndarray) -> bool:
        lacking, having = np.count_nonzero(measured & no_limit), np.count_nonzero(measured & ~no_limit)
        if 0 < having < min(lacking, np.count_nonzero(~no_limit) / 4):
            raise DataError(
                f"{lacking:,} rows of {self.label!r} have a value and no limit, and most rows with a limit are "
                "censored, so dropping the former could bias the fit. If they were detected, add a flag for the "
                "censored rows, since the others then need no limit."
            )
        return not having

    def _check_blanks(self, blank: np.ndarray, side: np.ndarray, mask: RowMask) -> tuple[str, ...]:
        """If a limit catches no row, the blanks may be the censored ones, and dropping those would truncate."""
        for end, limit in self.limits.items() if blank.any() else ():
            gaps = (end * (limit - self.values))[mask.keep]
            if (side == end).any() or not len(gaps := gaps[np.isfinite(gaps)]):
                continue
            message = (
                f"No row of {self.label} reaches its {ARGUMENT[end]} limit, but {blank.sum():,} are blank. If those "
                f"are the censored rows, add flag={self.name}.isna() inside cens()."
            )
            if blank.sum() >= 0.05 * mask.count and 2 * gaps.min() < np.quantile(gaps, 0.25) and not side.any():
                raise DataError(f"{message} If they were never measured, remove them from the data.")
            return (message,)
        return ()

    def _flagged(
        self, flag: Flag, beyond: np.ndarray, mask: RowMask, fitting: bool
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        xp = namespace(self.values)
        known = ~xp.isnan(flag.marks)
        mask.drop(~known & ~xp.isnan(self.values) & (self.written == 0), Missing(f"{flag.label} is missing"))
        marks = xp.where(known, flag.marks, 0).astype(np.int8)
        side = marks if flag.signed else marks * self._nearer_end(flag, mask.keep & (marks != 0) & (self.written == 0))
        usable = mask.keep & (self.written == 0)
        if faulty(opposed := mask.keep & (side * self.written < 0) & flag.signed):
            raise DataError(
                f"In {opposed.sum():,} rows, {flag.label!r} and the text of {self.label!r} give opposite sides."
            )
        for end in ARGUMENT:
            self._check_flag(flag, end, usable & (side == end), usable & (side == 0), beyond, fitting)
        if not fitting:
            return side, ()
        unflagged = int(np.count_nonzero(usable & (beyond != 0) & (side == 0)))
        if unflagged >= 0.05 * mask.count and not side[mask.keep].any() and not self.written.any():
            raise DataError(
                f"The flag {flag.label!r} marks no row, but {unflagged:,} rows of {self.label!r} are at or beyond a "
                "limit. Check how the flag is spelt, or leave it out."
            )
        note = f"{unflagged:,} rows of {self.label} at or beyond a limit are not flagged, and count as seen."
        return side, (note,) * (unflagged > 0) + self._both_tails(flag, side, usable)

    def _nearer_end(self, flag: Flag, flagged: np.ndarray) -> Any:
        if len(self.limits) < 2:
            return np.int8(next(iter(self.limits), 0))
        xp = namespace(self.values)
        to_lower, to_upper = (xp.nan_to_num(xp.abs(self.values - self.limits[end]), nan=np.inf) for end in ARGUMENT)
        # A row with no value is on the side of the only limit that it has.
        lacks_lower, lacks_upper = (~xp.isfinite(self.limits[end]) for end in ARGUMENT)
        if faulty(unclear := flagged & (to_lower == to_upper) & ~lacks_lower & ~lacks_upper):
            raise DataError(
                f"{unclear.sum():,} rows that {flag.label!r} flags are no nearer to one limit than to the other, so "
                "their side is unknown. Give a flag of -1 for below, 0 for measured and 1 for above."
            )
        return xp.where(lacks_lower | (to_upper < to_lower), 1, -1).astype(np.int8)

    def _check_flag(
        self, flag: Flag, end: int, flagged: np.ndarray, seen: np.ndarray, beyond: np.ndarray, fitting: bool
    ) -> None:
        """Refuse a flag that the values contradict."""
        if not possibly(flagged):
            return
        argument, other = ARGUMENT[end], ARGUMENT[-end]
        opposite = f"({flag.label} == 0)" if flag.label.isidentifier() else f"1 - ({flag.label})"
        inverted = f"If the flag marks the measured rows, write flag={opposite}."
        if end not in self.limits and self.limits and faulty(flagged):
            raise FormulaError(
                f"{flag.label!r} puts {flagged.sum():,} rows of {self.label!r} {'below' if end < 0 else 'above'} a "
                f"limit, but cens() has only {other}=. Add {argument}=, which may be {self.name} itself if those rows "
                "hold their limit."
            )
        if end in self.own or end not in self.limits:
            if fitting and _look_swapped(end * self.values[flagged], end * self.values[seen]):
                raise DataError(
                    f"The rows of {self.label!r} that {flag.label!r} flags look like measurements, and the others like "
                    f"{argument} limits. {inverted} If they are {other} limits, say so with {other}=."
                )
            return
        limit = self.limits[end]
        with np.errstate(invalid="ignore"):
            inside = flagged & (end * (limit - self.values) > _ROUNDING * abs(limit))
        # Rows that are hidden at random may hold any value, but some flagged row must then be at the limit.
        if faulty(inside & (not self.mixed or (seen & (beyond == end)).sum() > (flagged & ~inside).sum())):
            row = int(inside.argmax())
            raise DataError(
                f"{flag.label!r} flags {inside.sum():,} rows of {self.label!r} whose value contradicts it, such as "
                f"{self.values[row]:g} with the {argument} limit {np.broadcast_to(limit, inside.shape)[row]:g}. "
                f"{inverted} If it marks both sides, give {other}= too. If those rows hold their own limit, write "
                f"{argument}={self.name}."
            )

    def _both_tails(self, flag: Flag, side: np.ndarray, usable: np.ndarray) -> tuple[str, ...]:
        """Where rows hold their own limit, no value can contradict the flag, but it may still mark both sides."""
        for end in self.own if not flag.signed else ():
            flagged, seen = (end * self.values[usable & (side == kind) & ~np.isnan(self.values)] for kind in (end, 0))
            if len(seen) and (far := int((flagged <= seen.min()).sum())) >= 3 and (flagged >= seen.max()).any():
                return (
                    f"{far:,} flagged rows of {self.label} have a {ARGUMENT[end]} limit past every measured value. If "
                    "they are censored on the other side, give a flag of -1 for below and 1 for above.",
                )
        return ()

    def _how_to_write_a_limit(self) -> str:
        if not self.flag:
            return f"cens({self.name}) needs a limit: lower=, upper= or both."
        name, flag = self.name, self.flag.label
        return (
            f"cens({name}) needs a limit, since the flag says neither where it is nor on which side. Give lower= or "
            f"upper= a number or a column. If a flagged row holds its own limit, write cens({name}, lower={name}, "
            f"flag={flag}). If it holds the limit over √2, as in NHANES, write lower={name} * sqrt(2)."
        )


def _at_or_beyond(values: np.ndarray, limit: Any, end: int) -> np.ndarray:
    beyond = values <= limit if end < 0 else values >= limit
    # A number that was stored in 32 bits differs from the same one typed, or stored in 64.
    with np.errstate(over="ignore", invalid="ignore"):
        short = (xp := namespace(limit)).asarray(limit).astype(np.float32)
        beyond |= values == short
        if np.ndim(limit) and possibly(was_short := xp.array_equal(short, limit, equal_nan=True)):
            beyond |= (values.astype(np.float32) == short) & (limit % 1 != 0) & was_short
    return beyond


def _look_swapped(limits: np.ndarray, measured: np.ndarray) -> bool:
    """Whether supposed upper limits lie below the supposed measurements, all of them or with the latter in piles."""
    limits, measured = limits[~np.isnan(limits)], measured[~np.isnan(measured)]
    if min(len(limits), len(measured)) < 10 or np.median(limits) >= np.median(measured):
        return False
    distinct_limits, distinct_measured = len(np.unique(limits)), len(np.unique(measured))
    piled = 5 * distinct_measured <= min(distinct_limits, len(measured))
    return piled or (limits.max() <= measured.min() and distinct_limits > 3)


def _missed_piles(label: str, values: np.ndarray, limits: Mapping[int, Any]) -> tuple[str, ...]:
    """Point out a pile of values at an end whose limit catches no row. One that the limit just misses is an error."""
    distinct, counts = np.unique(values, return_counts=True)
    notes: tuple[str, ...] = ()
    for direction, limit in limits.items() if len(values) else ():
        end = 0 if direction < 0 else -1
        if counts[end] >= max(3, 3 * np.median(counts)):
            pile = f"{counts[end]:,} rows pile up at {distinct[end]:.12g}"
            if np.ndim(limit) == 0 and 0 < abs(limit - distinct[end]) <= 1e-3 * abs(distinct[end]):
                raise DataError(f"No row of {label!r} reaches the limit {limit:.12g}, but {pile}. Use that limit.")
            which = "lower" if direction < 0 else "upper"
            notes += (f"No row of {label} is at its {which} limit, but {pile}: check the limit.",)
    return notes

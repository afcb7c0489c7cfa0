"""The columns of a table that have gaps: what each says of its variables, and how their draws fill it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import DataError, FormulaError
from censjax.inputs.censored.observations import Limit
from censjax.inputs.censored.variables import Bracket, on_formula_scale
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.markers import Marker, Reading
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table

MOST_LEVELS = 20
"""Of a category with gaps. Each level but one is a variable of the sampler."""

_LARGEST = 1e300
# These leave ten digits of any float.
_HALVINGS = 46


class Variable(NamedTuple):
    """Values on the formula's scale, each between two ends (n,), which are equal where it is seen.

    A `binary` one's ends are 0 or 1. A `bounded` one takes no value beyond those that are seen.
    """

    name: str
    low: np.ndarray
    high: np.ndarray
    binary: bool = False
    bounded: bool = False


class Factor(NamedTuple):
    """A function of the variable with this number, on the formula's scale."""

    variable: int
    function: Callable[[np.ndarray], np.ndarray]


class Product(NamedTuple):
    """A column of the outcome's design: a complete one (n,), times some factors."""

    base: Any = 1.0
    factors: tuple[Factor, ...] = ()

    def times(self, other: "Product") -> "Product":
        return Product(self.base * other.base, self.factors + other.factors)


@dataclass(frozen=True)
class Marked:
    """A variable in `cens` or `interval`. Its `fill`, like the others', takes draws (copies, n) of its variables."""

    marker: Marker
    reading: Reading
    table: Table
    mask: RowMask
    encoder: Encoder

    def __post_init__(self) -> None:
        if self.marker.is_mixed(self.encoder.scope):
            raise FormulaError(
                f"impute cannot tell which rows of {self.marker.name} were lost at random, as mixed=True asks. Set "
                "those to NaN, or use the impute() of a fit of mle."
            )
        if not all(name in self.table for name in self._names):
            raise FormulaError(
                f"impute fills columns of the data, so {self.marker.factor.code} must name them directly. Put any "
                "transform outside the marker, as in log(cens(x, lower=1))."
            )

    @cached_property
    def scaled(self) -> tuple[Recorded, tuple[Limit, ...]]:
        return on_formula_scale(self.marker, self.reading, self.table, self.mask, self.encoder)

    @property
    def variables(self) -> list[Variable]:
        value, side, radius, _ = self.scaled[0]
        ends = (np.where(side == end, end * np.inf, value + end * radius) for end in (-1, 1))
        return [Variable(self.marker.name, *ends)]

    def fill(self, draws: Sequence[np.ndarray]) -> dict[str, Any]:
        """A hidden value in a row that was left out becomes NaN, so that its limit cannot pass for a measurement."""
        (low, high), kept, hidden = self._ends, np.flatnonzero(self.mask.keep), np.flatnonzero(self.scaled[0].hidden)
        filled, rows = np.tile(np.where(low == high, low, np.nan), (len(draws[0]), 1)), kept[hidden]
        values = draws[0][:, hidden]
        if self.marker.factor.tree is not self.marker.call and len(rows):
            values = self._inverted(values, hidden, rows)
        filled[:, rows] = np.clip(values, low[rows], high[rows])
        return dict.fromkeys(self._names, filled)

    @property
    def _names(self) -> list[Any]:
        arguments = ("lower", "upper") if isinstance(self.marker, Bracket) else ("x",)
        return [self.marker.arguments[name].column for name in arguments]

    @property
    def _ends(self) -> list[np.ndarray]:
        """In the column's own units, over all the table's rows."""
        values, side = self.reading.values, self.reading.side
        if isinstance(self.marker, Bracket):
            return [self.reading.limits[end] for end in (-1, 1)]
        return [np.where((side == end) | np.isnan(values), end * np.inf, values) for end in (-1, 1)]

    def _inverted(self, wanted: np.ndarray, hidden: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Undo the transform around the marker, by halving the range of floats that the row allows."""
        others = self.mask.select_all(self.marker.other_columns(self.table, self.encoder.scope))
        transform, recorded = self.encoder.transform(self.marker, others), self.mask.select(self.reading.values)
        # A column with only positive values is taken to stay positive.
        least = 1 / _LARGEST if np.nanmin(recorded) > 0 else -_LARGEST
        anchor = np.nan_to_num(recorded[hidden], nan=np.nanmedian(recorded))
        places, anchor = np.tile(hidden, len(wanted)), np.tile(anchor, len(wanted))
        low, high = (_ranks(np.tile(np.clip(end[rows], least, _LARGEST), len(wanted))) for end in self._ends)
        with np.errstate(all="ignore"):
            rising = transform(anchor + 1e-6 * (np.abs(anchor) + 1e-9), places) > transform(anchor, places)
            for _ in range(_HALVINGS):
                middle = (low >> 1) + (high >> 1)
                found = transform(trial := _floats(middle), places)
                short = np.where(np.isnan(found), trial < anchor, (found < wanted.ravel()) == rising)
                low, high = np.where(short, middle, low), np.where(short, high, middle)
        # Of the two ends, the one nearer to the record is sure to lie in the transform's domain.
        return np.where(_floats(low) < anchor, _floats(high), _floats(low)).reshape(wanted.shape)


@dataclass(frozen=True)
class Measured:
    """A column of numbers (rows,) with gaps. Whole numbers stay whole."""

    name: str
    values: np.ndarray
    mask: RowMask

    @property
    def variables(self) -> list[Variable]:
        values = self.mask.select(self.values)
        ends = (np.where(np.isnan(values), end * np.inf, values) for end in (-1, 1))
        return [Variable(self.name, *ends, bounded=True)]  # type: ignore[misc]

    def fill(self, draws: Sequence[np.ndarray]) -> dict[str, Any]:
        filled, gaps = np.tile(self.values, (len(draws[0]), 1)), np.isnan(self.values)
        values = draws[0][:, gaps[self.mask.keep]]
        filled[:, gaps & self.mask.keep] = values if (self.values[~gaps] % 1).any() else values.round()
        return {self.name: filled}


@dataclass(frozen=True)
class Levels:
    """A category with gaps. From its rarest level on, each binary variable asks whether a row has that level."""

    name: str
    values: Any
    series: pd.Series
    mask: RowMask

    @cached_property
    def codes(self) -> np.ndarray:
        """(n,) the kept rows' levels, or -1."""
        codes = pd.factorize(self.mask.select(self.values))[0]
        if (count := codes.max() + 1) > MOST_LEVELS:
            raise DataError(
                f"{self.name!r} has gaps and {count:,} categories, and impute fills at most {MOST_LEVELS}. Merge "
                "some, or drop the rows that have none."
            )
        return np.append(np.argsort(np.argsort(np.bincount(codes[codes >= 0]), kind="stable")), -1)[codes]

    @property
    def variables(self) -> list[Variable]:
        codes, asked = self.codes, range(self.codes.max())
        return [Variable(self.name, 1.0 * (codes == k), 1.0 * (codes <= k), binary=True) for k in asked]

    def dummies(self, first: int) -> list[Product]:
        """`first` is the number of its first variable."""
        yes, no = ([Factor(first + k, answer) for k in range(self.codes.max())] for answer in (np.positive, _not))
        return [Product(1.0, (*no[:k], *yes[k : k + 1])) for k in range(len(yes) + 1)]

    def fill(self, draws: Sequence[np.ndarray]) -> dict[str, Any]:
        """Each gap takes the cell of a row with its level, which keeps the column's type."""
        kept, gaps = np.flatnonzero(self.mask.keep), self.codes < 0
        donors = kept[~gaps][np.unique(self.codes[~gaps], return_index=True)[1]]
        sources = np.tile(np.arange(len(self.series)), (len(draws[0]), 1))
        sources[:, kept[gaps]] = donors[np.argmax([*draws, np.ones_like(draws[0])], axis=0)[:, gaps]]
        return {self.name: [self.series.array.take(own) for own in sources]}


Gappy = Marked | Measured | Levels


def _not(answer: np.ndarray) -> np.ndarray:
    return 1 - answer


def _ranks(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the floats."""
    return np.sign(values).astype(np.int64) * np.abs(values).view(np.int64)


def _floats(ranks: np.ndarray) -> np.ndarray:
    return np.copysign(np.abs(ranks).view(float), ranks)

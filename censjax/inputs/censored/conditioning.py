"""What each flexible law depends on: the uncensored columns, the other variables' records, and curves in them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from censjax.core.arrays import CACHED_ROWS, fetched, namespace, safe_root
from censjax.core.flexible.series import Sizes, curves
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Pattern
from censjax.core.likelihood.recorded import FAR, Recorded
from censjax.inputs.censored.sample import Sample
from censjax.inputs.formula.names import free_names
from censjax.inputs.formula.syntax import expressions
from censjax.runtime.reduction import Group, Reduction

T = TypeVar("T")

# A direction whose mean square is below this is rounding error among linear columns, and negligible among curves.
_NO_VARIATION = 1e-10
_NO_CURVE = 1e-5
# A row's many derivatives fit a CPU's cache, or an accelerator's memory, in parts of so many rows.
_PART_ROWS, _ACCELERATED_PART_ROWS = CACHED_ROWS // 4, 2**17


class Rows(NamedTuple):
    """Part of a block, with its positions in the sample."""

    pattern: Pattern
    block: Block
    positions: np.ndarray

    def hides(self, j: int) -> bool:
        return (*self.pattern.regressors, self.pattern.outcome)[j]

    def recorded(self, j: int) -> Recorded:
        """Variable j, in internal units."""
        name, place = ("x", j) if j < len(self.pattern.regressors) else ("y", ...)
        parts = ("", "_side", "_radius", "_pile") if self.hides(j) else ("",)
        return Recorded.of(*(self.block.columns[name + part][place] for part in parts))


def split(group: Group, place: int) -> Iterator[Rows]:
    """A block in parts, without those on the host that are all padding."""
    block, positions = group.blocks[place], group.positions[place]
    size = _ACCELERATED_PART_ROWS if group.is_in_jax else _PART_ROWS
    for first in range(0, len(positions) if group.is_in_jax else np.count_nonzero(block.weights), size):
        part = jax.tree.map(lambda array, first=first: array[..., first : first + size], block._replace(shared={}))
        part = part._replace(weights=group.factor * part.weights).sharing(block.shared)
        yield Rows(group.pattern, part, positions[first : first + size])


def each_block(reduction: Reduction, work: Callable[[Group, int], T], resident: bool = False) -> Iterator[T]:
    """The blocks of a sharded group run their compiled programs on this host's devices, in turn."""

    def on_its_device(group: Group, place: int) -> T:
        if not group.sharded or len(devices := jax.local_devices()) == 1:
            return work(group, place)
        with jax.default_device(devices[place % len(devices)]):
            return work(group, place)

    return reduction.map(on_its_device, lambda pattern: True, resident)


def each_part(reduction: Reduction, work: Callable[[Rows], T], resident: bool = False) -> Iterator[T]:
    """`resident` is as in `Reduction.map`."""
    for found in each_block(reduction, lambda group, place: list(map(work, split(group, place))), resident):
        yield from found


def sum_over(reduction: Reduction, work: Callable[[Rows], np.ndarray]) -> np.ndarray:
    return reduction.total(sum(each_part(reduction, lambda rows: fetched(work(rows)), resident=True), np.zeros(())))


def mean_products(sample: Sample, columns: Callable[[Rows], np.ndarray]) -> np.ndarray:
    def products(rows: Rows) -> np.ndarray:
        rooted = columns(rows) * safe_root(rows.block.weights)
        return rooted @ rooted.T

    return sum_over(sample.reduction, products) / sample.moments.rows


@dataclass(frozen=True)
class Conditioning:
    """The series of one variable's law. The law works in units of `spread`, about the variable's linear fit.

    Attributes:
        others: the variables on whose records it depends.
        linear: whitens the given columns, after taking out the constant.
        measured: picks the standardised index and continuous columns from them.
        fitted: gives the linear fit from them.
        tiers: makes the series from the constant, the linear columns and the curves.
        ranks: the widths of those tiers: 1, linear, quadratic and higher.
    """

    variable: int
    others: tuple[int, ...]
    sizes: Sizes
    linear: np.ndarray
    measured: np.ndarray
    fitted: np.ndarray
    spread: float
    tiers: np.ndarray
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, sample: Sample, j: int, earlier: "Conditioning | None" = None) -> "Conditioning":
        """Traced rows take the sizes, and the directions that vary, from an `earlier` fit."""
        count, endogenous = sample.model.regressors, sample.model.endogenous
        # An exogenous regressor's mean serves as an instrument, so it must not depend on an endogenous one.
        others = tuple(i for i in range(count) if i != j and (j == count or i not in endogenous))
        gram = mean_products(sample, lambda rows: _stacked([_given(rows, others), rows.recorded(j).guess()]))
        gram, shared, total = gram[:-1, :-1], gram[:-1, -1], gram[-1, -1]
        xp, known = namespace(gram), earlier and [np.eye(len(gram))[:1], earlier.linear]
        constant, linear = whitened_again(gram, known) if known else in_tiers(gram, [1, len(gram) - 1], _NO_VARIATION)
        fitted = shared @ (constant.T @ constant + linear.T @ linear)
        designs = _design_rows(sample, len(gram))
        # The scaling has taken the controls out of the outcome, but its index needs them.
        index = fitted + sample.scaling.y_fit @ designs["gamma"] * (j == count)
        guesses = np.eye(len(gram))[len(gram) - 3 * len(others) :: 3][: len(others)]
        measured = xp.array([index, *continuous(sample, designs), *guesses]) @ gram @ linear.T
        measured = measured / xp.sqrt(xp.maximum((measured**2).sum(axis=1, keepdims=True), 1e-16)) @ linear
        spread = xp.sqrt(xp.maximum(total - fitted @ shared, _NO_VARIATION))
        sizes = earlier.sizes if earlier else Sizes.of(sample.moments.rows)
        found = cls(j, others, sizes, linear, measured, fitted, spread, np.zeros(0), ())

        widths = [len(tier) for tier in found._raw(np.ones((len(gram), 1)))]
        gram = mean_products(sample, lambda rows: _stacked(found._raw(_given(rows, others))))
        known = earlier and np.split(earlier.tiers, np.cumsum(earlier.ranks)[:-1])
        tiers = whitened_again(gram, known) if known else in_tiers(gram, widths, _NO_CURVE)
        return replace(found, tiers=xp.vstack(tiers), ranks=tuple(map(len, tiers)))

    def block(self, rows: Rows) -> Block:
        """The rows as the law reads them."""
        given, (value, side, radius, pile) = _given(rows, self.others), rows.recorded(self.variable)
        centre = self.fitted @ given
        low, high = (
            (value + end * namespace(given).where(side == end, FAR, radius) - centre) / self.spread for end in (-1, 1)
        )
        columns = {"low": low, "high": high, "pile": 1.0 * pile, "centre": centre, "spread": self.spread + 0 * low}
        if (eta := rows.block.shared.get(f"eta_{self.variable}")) is not None:
            columns["eta"] = eta + 0 * low
        return Block({"series": self.tiers @ _stacked(self._raw(given))}, columns, rows.block.weights, {})

    def _raw(self, given: np.ndarray) -> tuple[np.ndarray, ...]:
        linear = self.linear @ given
        return given[:1], linear, *curves(linear, self.measured @ given, self.sizes)


def _given(rows: Rows, others: tuple[int, ...]) -> np.ndarray:
    """The constant, every design, and for each other variable a guess and whether it lies beyond each limit."""
    records = [part for x in map(rows.recorded, others) for part in (x.guess(), x.side < 0, x.side > 0)]
    designs = rows.block.designs
    one = namespace(rows.positions).ones(len(rows.positions))
    return _stacked([one, *(designs[name] for name in sorted(designs)), *records])


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    return namespace(parts).vstack(parts)


def _design_rows(sample: Sample, size: int) -> dict[str, np.ndarray]:
    """What picks each whitened design from the given columns."""
    names = sorted(sample.scaling.whiteners)
    ends = np.cumsum([1, *(len(sample.scaling.whiteners[name]) for name in names)])
    return dict(zip(names, np.split(np.eye(size), ends)[1:], strict=False))


def continuous(sample: Sample, designs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """What picks the controls that have more than two values, other than a curve in one that is there itself.

    Products are left out, since their columns change with a factor's reference level.
    """
    picks = dict[str, np.ndarray]()
    for key, design in designs.items():
        if len(matrix := sample.scaling.whiteners[key]) == len(sample.names[key]):
            picks |= zip(sample.names[key], namespace(matrix).linalg.solve(matrix, design), strict=True)
    columns = {
        name: column for design in (sample.fitted or sample).data.equations.values() for name, column in design.items()
    }
    factors = {factor.label: factor for factor in expressions(sample.specification.plain_terms)}
    return [
        picks[name]
        for name, factor in factors.items()
        if name in picks
        and (factor.column or not any(node.id in picks for node in free_names(factor.tree)))
        and ((columns[name] > columns[name].min()) & (columns[name] < columns[name].max())).any()
    ]


def in_tiers(gram: np.ndarray, widths: list[int], least: float) -> list[np.ndarray]:
    """For each run of columns, the matrix that whitens what it adds to the earlier runs."""
    found = [np.zeros((0, len(gram)))]
    for own in np.split(np.eye(len(gram)), np.cumsum(widths)[:-1]):
        earlier = np.vstack(found)
        own = own - own @ gram @ earlier.T @ earlier
        sizes, axes = np.linalg.eigh(own @ gram @ own.T)
        found.append((axes[:, sizes > least] / np.sqrt(sizes[sizes > least])).T @ own)
    return found[1:]


def whitened_again(gram: np.ndarray, tiers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The tiers of other rows, whitened by these rows' `gram`. Unlike eigenvectors, that has a derivative."""
    xp, stacked = namespace(gram), np.vstack(tiers)
    white = xp.linalg.solve(xp.linalg.cholesky(stacked @ gram @ stacked.T), stacked)
    return xp.split(white, np.cumsum([len(tier) for tier in tiers])[:-1])

"""Sorts rows into blocks by what they hide, and reduces them to a few with the same cross-products."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, starmap
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import CACHED_ROWS, on_accelerator
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.recorded import Recorded
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.scaling import Columns, Scaling
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.specification import Specification
from censjax.inputs.formula.design import join
from censjax.inputs.rank import compress
from censjax.runtime.devices import in_threads
from censjax.runtime.passes import blocks
from censjax.runtime.reduction import MANY_ROWS, Group, Run

_RUN_BLOCKS = 8
# The smallest block, that of the costliest rows, has so many rows.
_STRETCHES = 32
_CACHED_VALUES = 2**16
_ALIGNMENT = 64


@dataclass(frozen=True)
class Moments:
    """What the checks and the scaling need of some rows. It adds up over a sample's parts.

    Attributes:
        factors: short columns with the weighted cross-products of "all" rows and of the "complete" ones. Under -1
            and +1 are those of the fitted rows whose outcome does not pull η that way.
        counts, weights: by pattern.
        kinds: (K + 1, 5) each variable's rows of each of the `KINDS`.
    """

    factors: dict[str | int, np.ndarray]
    counts: Counter[Pattern]
    weights: Counter[Pattern]
    square_weights: float
    kinds: np.ndarray

    @classmethod
    def of_parts(cls, parts: Sequence["Moments"]) -> "Moments":
        """The sum, with the weights scaled to mean 1."""
        counts, weights = (
            sum((getattr(part, name) for part in parts), Counter[Pattern]()) for name in ("counts", "weights")
        )
        mean, factors = sum(weights.values()) / counts.total(), {}
        for key, first in parts[0].factors.items():
            factors[key] = compress([part.factors[key] for part in parts].__iter__, len(first)) / np.sqrt(mean)
        squares, kinds = sum(part.square_weights for part in parts) / mean**2, np.sum([p.kinds for p in parts], axis=0)
        return cls(factors, counts, Counter({key: total / mean for key, total in weights.items()}), squares, kinds)

    @property
    def rows(self) -> int:
        return self.counts.total()

    @property
    def complete_rows(self) -> int:
        return sum(count for pattern, count in self.counts.items() if pattern.complete)


class ShortColumns(NamedTuple):
    """One of the `Moments.factors`, by name. `terms` are the columns of the shapes' coefficients."""

    features: np.ndarray
    y: np.ndarray
    terms: dict[str, np.ndarray]
    plain: dict[str, np.ndarray]

    @property
    def one(self) -> np.ndarray:
        return self.features[0]

    def named(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: self.plain[name] for name in names}

    def columns(self, designs: Mapping[str, Sequence[str]]) -> Columns:
        matrices = {key: np.array(list(self.named(names).values())) for key, names in designs.items()}
        return Columns(self.features, self.y, np.reshape(list(self.terms.values()), (-1, len(self.y))), matrices)


class _RawRun(NamedTuple):
    """`length` blocks of `size` rows side by side, and perhaps further ones that are all padding."""

    pattern: Pattern
    size: int
    length: int
    positions: np.ndarray
    weights: np.ndarray
    y: Recorded
    x: Recorded
    plain: np.ndarray


class SortedRows:
    """Rows in blocks by pattern, in the data's units but for the standardised regressors."""

    def __init__(self, specification: Specification, data: Observations, model: Model) -> None:
        self._specification, self._data, self._model = specification, data, model
        columns = join(data.equations.values())
        columns.pop("Intercept", None)
        self._place = {name: place for place, name in enumerate(["Intercept", *columns])}
        self._is_large = len(data.survey.weights) > MANY_ROWS and not on_accelerator()
        self._groups = [self._gather(pattern, members, list(columns.values())) for pattern, members in self._patterns()]

    def moments(self, among_complete: bool) -> Moments:
        """`among_complete` says whether the fitted rows are the complete ones, or all."""
        runs, weights, pull = list(chain(*self._groups)), self._data.survey.weights, self._model.family.pull
        size = len(next(self._pooled(runs[0])))

        def factor(chosen: list[_RawRun], kept: Callable = lambda run: True, *done: np.ndarray) -> np.ndarray:
            def gram(run: _RawRun) -> np.ndarray:
                return sum((part @ part.T for part in self._pooled(run, kept(run))), np.zeros(()))

            grams = [*(part @ part.T for part in done), *self._each(gram, list(zip(chosen)))]
            parts = (part for run in chosen for part in self._pooled(run, kept(run)))
            return compress(lambda: chain(done, parts), size, sum(grams, np.zeros((size, size))))

        complete = [run for run in runs if run.pattern.complete]
        factors: dict[str | int, np.ndarray] = {"complete": factor(complete)}
        factors["all"] = factor([r for r in runs if not r.pattern.complete], lambda run: True, factors["complete"])
        fitted, whole = (complete, factors["complete"]) if among_complete else (runs, factors["all"])
        pulls = pull(self._data.y)
        for side in (-1, 1):
            pulled = (pulls == side).any()
            factors[side] = factor(fitted, lambda run, side=side: pull(run.y) != side) if pulled else whole
        counts = Counter({own[0].pattern: sum(int(np.count_nonzero(r.weights)) for r in own) for own in self._groups})
        totals = Counter({own[0].pattern: sum(run.weights.sum() for run in own) for own in self._groups})
        kinds = [list(map(np.count_nonzero, self._data.kinds(j).values())) for j in range(len(self._data.variables))]
        return Moments(factors, counts, totals, np.einsum("n,n->", weights, weights), np.array(kinds))

    def short_columns(self, factor: np.ndarray) -> ShortColumns:
        shapes = self._specification.shapes
        count = shapes.matrix.shape[1]
        rest = iter(factor[count + 1 :])
        terms = {
            name: shape @ factor[:count] if column == "Intercept" else next(rest)
            for shape, names in zip(shapes.matrix, shapes.names, strict=True)
            for column, name in names.items()
        }
        plain = dict(zip(self._place, [factor[0], *rest], strict=True))
        return ShortColumns(factor[:count], factor[count], terms, plain)

    def pack(
        self, designs: Mapping[str, Sequence[str]], scaling: Scaling, shared: dict[str, np.ndarray]
    ) -> tuple[Group, ...]:
        """The rows in internal units, with the columns that `designs` name. This overwrites the sorted rows."""
        places = {key: [self._place[name] for name in names] for key, names in designs.items()}

        def scaled(rank: int, raw: _RawRun) -> Block:
            matrices = {key: _lines(raw.plain, chosen) for key, chosen in places.items()}
            block = scaling.block(self._model, raw.pattern, raw.y, raw.x, matrices, raw.weights).sharing(shared)
            # Most of a sample is its first design, and fresh memory costs more than a copy does.
            for key, white in islice(block.designs.items(), 1):
                block.designs[key] = raw.plain[: len(white)]
                block.designs[key][:] = white
            if sum(raw.pattern.regressors) + raw.pattern.outcome > 2:
                random = np.random.default_rng([rank, *map(int, raw.pattern.regressors)])
                block.columns["scramble"] = random.random(len(raw.weights))
            if not raw.pattern.complete and self._specification.options.missing == "keep":
                block.columns["missing"] = 1.0 * raw.x.missing.any(axis=0)
            if self._data.offset is not None:
                block.columns["offset"] = self._data.offset[raw.positions]
            block.columns.update({name: column[..., raw.positions] for name, column in self._data.timing.items()})
            if self._data.limits[-1] and self._model.family.has_units:
                block = scaling.with_limits(block, raw.y.value, self._data.ends(-1, raw.positions))
            order = np.eye(self._model.regressors)[np.argsort(raw.pattern.regressors, kind="stable")]
            return block.sharing({"order": order} if len(order) > 1 else {})

        def group(own: list[_RawRun]) -> Group:
            packed = self._each(scaled, list(enumerate(own)))
            runs = [Run(rows, raw.size, raw.length) for rows, raw in zip(packed, own, strict=True)]
            parts = [block for run in runs for block in run.blocks()]
            positions = [places for raw in own for places in raw.positions.reshape(-1, raw.size)[: raw.length]]
            return Group(own[0].pattern, parts, positions, runs=runs if self._is_large else ())

        groups, self._groups = tuple(map(group, self._groups)), []
        return groups

    def _patterns(self) -> Iterator[tuple[Pattern, np.ndarray]]:
        *regressors, y = self._data.variables
        hidden = [*(x.hidden for x in regressors), self._model.family.latent(y).hidden]
        parts = [np.arange(len(y.value))]
        for flags in (flags for flags in hidden if flags.any()):
            halves = (rows.compress(own == flag) for rows in parts for own in [flags[rows]] for flag in (False, True))
            parts = [rows for rows in halves if len(rows)]
        for members in parts:
            *own, outcome = (bool(flags[members[0]]) for flags in hidden)
            yield Pattern(tuple(own), outcome), members

    def _gather(self, pattern: Pattern, members: np.ndarray, columns: list[np.ndarray]) -> list[_RawRun]:
        data, shapes, row = self._data, self._specification.shapes, Row.of(self._model, pattern)
        if sum(pattern.regressors) + pattern.outcome > 2:
            # A row's draws follow from its rank, so that the fit does not depend on the order of the data.
            keys = [*(variable.value for variable in data.variables), *columns]
            members = members[np.argsort(sum(np.sin(1 + key[members]) for key in keys))]
        size = CACHED_ROWS // row.cost
        count, length = -(-len(members) // size), _RUN_BLOCKS
        # Each block takes short stretches from all over the sample, and so is a fair one. Padding has no weight.
        stretches = np.resize(members, count * size).reshape(_STRETCHES, count, -1)
        starts = np.arange(_STRETCHES * count).reshape(_STRETCHES, count, 1) * stretches.shape[2]

        def run(first: int, plain: np.ndarray) -> _RawRun:
            chosen = np.arange(first, first + plain.shape[1] // size)
            positions = stretches.swapaxes(0, 1)[chosen % count].ravel()
            real = np.arange(stretches.shape[2]) < len(members) - starts.swapaxes(0, 1)[chosen % count]
            weights = data.survey.weights[positions] * (real & (chosen < count)[:, None, None]).ravel()
            plain[0] = 1.0
            for column, line in zip(columns, plain[1:], strict=True):
                np.take(column, positions, out=line, mode="clip")

            def taken(variable: Recorded, hidden: bool) -> Recorded:
                return Recorded.of(*(part[positions] for part in (variable if hidden else variable[:1])))

            *regressors, y = map(taken, data.variables, (*pattern.regressors, pattern.outcome))
            fields = zip(*map(Recorded.standardised, regressors, shapes.centre, shapes.spread), strict=True)
            x = [np.stack(f) if len(f) > 1 else f[0][None] for f in fields] or np.zeros((4, 0, len(positions)))
            return _RawRun(pattern, size, min(length, count - first), positions, weights, y, Recorded(*x), plain)

        # A large sample's runs share one shape, and so one program.
        firsts, height = range(0, count, length), len(columns) + 1
        if self._is_large:
            return self._each(run, list(zip(firsts, _aligned((len(firsts), height, length * size)), strict=True)))
        return [run(first, np.empty((height, min(length, count - first) * size))) for first in firsts]

    def _pooled(self, raw: _RawRun, kept: np.ndarray | bool = True) -> Iterator[np.ndarray]:
        """Every distinct column once, times the roots of the weights: the features, y, the products and the rest."""
        shapes, guesses = self._specification.shapes, raw.x.value if raw.pattern.complete else raw.x.guess()
        features = [raw.plain[0], *self._model.features(guesses, {"knots": shapes.knots})]
        products = [
            raw.plain[self._place[column]] * (shape @ features)
            for shape, names in zip(shapes.matrix, shapes.names, strict=True)
            for column in names
            if column != "Intercept"
        ]
        leading = np.array([*features, self._model.family.guess(raw.y, shapes.spread[-1]), *products])
        if self._data.offset is not None:
            leading[len(features)] -= self._data.offset[raw.positions]
        roots, height = np.sqrt(raw.weights if kept is True else raw.weights * kept), len(leading) + len(raw.plain) - 1
        for rows in blocks(raw.length * raw.size, max(_CACHED_VALUES // height, 256)):
            pooled = np.empty((height, len(roots[rows])))
            np.multiply(leading[:, rows], roots[rows], out=pooled[: len(leading)])
            np.multiply(raw.plain[1:, rows], roots[rows], out=pooled[len(leading) :])
            yield pooled

    def _each(self, work: Callable, tasks: list[tuple]) -> list:
        """Threads would cost more than they save on a small sample."""
        return list(in_threads(work, tasks) if self._is_large else starmap(work, tasks))


def _lines(matrix: np.ndarray, chosen: list[int]) -> np.ndarray:
    """Some of a matrix's rows, with no copy if they are its first."""
    return matrix[: len(chosen)] if chosen == list(range(len(chosen))) else matrix[chosen]


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """An empty array that XLA can read where it lies. It copies any other."""
    spare = np.empty(math.prod(shape) + _ALIGNMENT // 8)
    return spare[-spare.ctypes.data % _ALIGNMENT // 8 :][: math.prod(shape)].reshape(shape)

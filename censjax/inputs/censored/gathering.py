"""Sorts rows into blocks by what they hide, and reduces them to a few with the same cross-products."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import CACHED_ROWS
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
from censjax.runtime.reduction import Group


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


class _RawBlock(NamedTuple):
    pattern: Pattern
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
        self._groups = [self._gather(pattern, members, list(columns.values())) for pattern, members in self._patterns()]

    def moments(self, among_complete: bool) -> Moments:
        """`among_complete` says whether the fitted rows are the complete ones, or all."""
        blocks, weights, pull = list(chain(*self._groups)), self._data.survey.weights, self._model.family.pull
        size = len(self._pooled(blocks[0]))

        def factor(chosen: list[_RawBlock], kept: Callable = lambda block: True, *done: np.ndarray) -> np.ndarray:
            return compress(lambda: chain(done, (self._pooled(block, kept(block)) for block in chosen)), size)

        complete = [block for block in blocks if block.pattern.complete]
        factors: dict[str | int, np.ndarray] = {"complete": factor(complete)}
        factors["all"] = factor([b for b in blocks if not b.pattern.complete], lambda block: True, factors["complete"])
        fitted, whole = (complete, factors["complete"]) if among_complete else (blocks, factors["all"])
        for side in (-1, 1):
            pulled = (pull(self._data.y) == side).any()
            factors[side] = factor(fitted, lambda block, side=side: pull(block.y) != side) if pulled else whole
        counts = Counter({own[0].pattern: sum(int(np.count_nonzero(b.weights)) for b in own) for own in self._groups})
        totals = Counter({own[0].pattern: sum(block.weights.sum() for block in own) for own in self._groups})
        kinds = [list(map(np.count_nonzero, self._data.kinds(j).values())) for j in range(len(self._data.variables))]
        return Moments(factors, counts, totals, weights @ weights, np.array(kinds))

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
        """The rows in internal units, with the columns that `designs` name."""
        places = {key: [self._place[name] for name in names] for key, names in designs.items()}

        def scaled(rank: int, raw: _RawBlock) -> Block:
            matrices = {key: raw.plain[chosen] for key, chosen in places.items()}
            block = scaling.block(self._model, raw.pattern, raw.y, raw.x, matrices, raw.weights).sharing(shared)
            if sum(raw.pattern.regressors) + raw.pattern.outcome > 2:
                random = np.random.default_rng([rank, *map(int, raw.pattern.regressors)])
                block.columns["scramble"] = random.random(len(raw.weights))
            if not raw.pattern.complete and self._specification.options.missing == "keep":
                block.columns["missing"] = 1.0 * raw.x.missing.any(axis=0)
            if self._data.offset is not None:
                block.columns["offset"] = self._data.offset[raw.positions]
            if self._data.limits[-1] and self._model.family.has_units:
                block = scaling.with_limits(block, raw.y.value, self._data.ends(-1, raw.positions))
            order = np.eye(self._model.regressors)[np.argsort(raw.pattern.regressors, kind="stable")]
            return block.sharing({"order": order} if len(order) > 1 else {})

        def group(own: list[_RawBlock]) -> Group:
            blocks = _on_all_cores(scaled, list(enumerate(own)), len(own))
            return Group(own[0].pattern, blocks, [raw.positions for raw in own])

        return tuple(map(group, self._groups))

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

    def _gather(self, pattern: Pattern, members: np.ndarray, columns: list[np.ndarray]) -> list[_RawBlock]:
        data, shapes, row = self._data, self._specification.shapes, Row.of(self._model, pattern)
        if sum(pattern.regressors) + pattern.outcome > 2:
            # A row's draws follow from its rank, so that the fit does not depend on the order of the data.
            keys = [*(variable.value for variable in data.variables), *columns]
            members = members[np.argsort(sum(np.sin(1 + key[members]) for key in keys))]
        # Each block takes every so many rows, and so is a fair sample. Padding repeats the first rows, with no weight.
        size = CACHED_ROWS // row.cost
        count = -(-len(members) // size)
        positions = np.resize(members, (size, count)).T.copy()
        weights = data.survey.weights[positions] * (np.arange(count * size) < len(members)).reshape(size, count).T
        plain = np.empty((len(columns) + 1, count, size))
        plain[0] = 1.0
        copies = [(column, positions, None, out, "clip") for column, out in zip(columns, plain[1:], strict=True)]
        _on_all_cores(np.take, copies, count)

        def taken(variable: Recorded, hidden: bool) -> Recorded:
            return Recorded.of(*(part[positions] for part in (variable if hidden else variable[:1])))

        *regressors, y = map(taken, data.variables, (*pattern.regressors, pattern.outcome))
        fields = zip(*map(Recorded.standardised, regressors, shapes.centre, shapes.spread), strict=True)
        x = [np.stack(f, 1) if len(f) > 1 else f[0][:, None] for f in fields] or np.zeros((4, count, 0, size))
        ys, xs = map(Recorded, *y), map(Recorded, *x)
        return list(map(_RawBlock, [pattern] * count, positions, weights, ys, xs, plain.swapaxes(0, 1)))

    def _pooled(self, raw: _RawBlock, kept: np.ndarray | bool = True) -> np.ndarray:
        """Every distinct column once, times the roots of the weights: the features, y, the products and the rest."""
        shapes, guesses = self._specification.shapes, raw.x.value if raw.pattern.complete else raw.x.guess()
        features = [raw.plain[0], *self._model.features(guesses, {"knots": shapes.knots})]
        products = [
            raw.plain[self._place[column]] * (shape @ features)
            for shape, names in zip(shapes.matrix, shapes.names, strict=True)
            for column in names
            if column != "Intercept"
        ]
        pooled = np.vstack([*features, self._model.family.guess(raw.y, shapes.spread[-1]), *products, raw.plain[1:]])
        if self._data.offset is not None:
            pooled[len(features)] -= self._data.offset[raw.positions]
        pooled *= np.sqrt(raw.weights if kept is True else raw.weights * kept)
        return pooled


def _on_all_cores(work: Callable, tasks: list[tuple], blocks: int) -> list:
    """Threads would cost more than they save on a single block."""
    return list(in_threads(work, tasks) if blocks > 1 else starmap(work, tasks))

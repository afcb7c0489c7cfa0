"""Checks that a censored regression is identified, and packs its rows, scaled, into blocks by kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, starmap
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from censjax.core.assembler import Block
from censjax.core.likelihood import Rows, block_rows
from censjax.core.normal_search import NEVER_CENSORED
from censjax.core.scaling import Columns, Scaling
from censjax.errors import DataError, IdentificationError, OptionError
from censjax.inputs.censored_data import CensoredData, CensoredReader
from censjax.inputs.rank import compress, redundancy_note, redundant, singled_out
from censjax.runtime.devices import in_threads

EQUATION_TITLES = {
    "gamma": "",
    "theta": "the regressor's equation",
    "eta": "the censoring equation",
    "log_sigma_e": "the error's variance",
    "log_sigma_v": "the regressor's variance",
}


class Size(NamedTuple):
    """A sample's rows, the weight of its seen ones, and the mean square of its weights, whose mean is 1."""

    rows: int
    seen_weight: float
    mean_square_weight: float


@dataclass(frozen=True)
class CensoredSample:
    """A censored regression, ready for the assembler.

    Attributes:
        data: the columns in the data's units, without redundant ones.
        designs: the name, in the blocks, of the design behind each index.
        seen, hidden: the rows of each kind, in internal units.
        all_moments, seen_moments: a few rows in internal units, with the cross-products of all and of the seen rows.
    """

    data: CensoredData
    designs: dict[str, str]
    scaling: Scaling
    seen: Rows
    hidden: Rows
    all_moments: Columns
    seen_moments: Columns
    size: Size

    def sharded(self) -> "CensoredSample":
        return replace(self, seen=replace(self.seen, sharded=True), hidden=replace(self.hidden, sharded=True))

    def unpacked(self) -> Block:
        """All rows in the data's order, in internal units."""
        if self.seen.source is not None:
            raise OptionError(
                "The fitted rows were streamed or spread over hosts. Pass the rows that you want as data."
            )
        blocks, positions = (*self.seen.blocks, *self.hidden.blocks), (*self.seen.positions, *self.hidden.positions)
        real = np.flatnonzero(np.concatenate([block.weights for block in blocks]))
        order = real[np.argsort(np.concatenate(positions)[real])]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., order], *blocks)

    def scaled(self, new: CensoredData) -> Block:
        """New rows of the same model, in internal units."""
        designs = {}
        for key in set(self.designs.values()):
            if absent := [name for name in self.data.equations[key] if name not in new.equations[key]]:
                raise DataError(f"{absent[0]!r} holds numbers in the fitted data, but categories in the new data.")
            designs[key] = np.array([new.equations[key][name] for name in self.data.equations[key]])
        ones = np.ones(len(new.y))
        return _block(self.scaling.apply(Columns(ones, new.y, new.x, designs), self.designs), new, slice(None), ones)


def _block(scaled: Columns, data: CensoredData, rows: np.ndarray | slice, weights: np.ndarray) -> Block:
    columns = {
        "y": scaled.y,
        "x": scaled.x,
        "side": data.side[rows].astype(float),
        "pile": data.pile[rows].astype(float),
    }
    if data.model.independent is not None:
        columns["eta"] = np.full_like(weights, min(-special.ndtri(data.model.independent), NEVER_CENSORED))
    return Block(scaled.designs, columns, weights)


class _Pool:
    """Every distinct column once: the constant, y, x and then the designs' columns."""

    def __init__(self, data: CensoredData) -> None:
        regressors = {name: column for design in data.equations.values() for name, column in design.items()}
        regressors.pop("Intercept", None)
        self.columns = [np.ones(1), data.y, data.x, *regressors.values()]
        self.place = {"Intercept": 0} | {name: place for place, name in enumerate(regressors, 3)}

    def named(self, matrix: np.ndarray, names: Mapping[str, object]) -> dict[str, np.ndarray]:
        return {name: matrix[self.place[name]] for name in names}

    def split(self, matrix: np.ndarray, designs: Mapping[str, Mapping[str, object]]) -> Columns:
        parts = {key: matrix[[self.place[name] for name in names]] for key, names in designs.items()}
        return Columns(matrix[0], matrix[1], matrix[2], parts)


def deal(members: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Deal rows out like cards, so that each block is a fair sample. Returns them, and which are not padding."""
    count = -(-len(members) // size)
    return np.resize(members, (size, count)).T.copy(), (np.arange(count * size) < len(members)).reshape(size, count).T


class _Kind:
    """The rows of one kind, in blocks."""

    def __init__(self, pool: _Pool, members: np.ndarray, survey_weights: np.ndarray) -> None:
        self.positions, real = deal(members, block_rows(len(members)))
        self.weights = survey_weights[self.positions] * real
        self.stacked = np.empty((len(pool.columns), *real.shape))
        self.stacked[0] = 1.0
        copies = [
            (column, self.positions, None, out, "clip")
            for column, out in zip(pool.columns[1:], self.stacked[1:], strict=True)
        ]
        list(in_threads(np.take, copies) if len(self.positions) > 1 else starmap(np.take, copies))

    def weighted_blocks(self) -> Iterator[np.ndarray]:
        return (self.stacked[:, block] * np.sqrt(weights) for block, weights in enumerate(self.weights))


class Gathered:
    """Rows by kind, in the data's units."""

    def __init__(self, data: CensoredData) -> None:
        self._data, self.pool = data, _Pool(data)
        members = (np.flatnonzero(rows) for rows in (data.side == 0, data.side))
        self._kinds = [_Kind(self.pool, rows, data.survey.weights) for rows in members]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Short columns with the weighted cross-products of the seen rows, and of all rows."""
        (seen, hidden), count = self._kinds, len(self.pool.columns)
        among_seen = compress(seen.weighted_blocks, count)
        return among_seen, compress(lambda: chain([among_seen], hidden.weighted_blocks()), count)

    def pack(
        self, equations: Mapping[str, Mapping[str, object]], keys: Mapping[str, str], scaling: Scaling
    ) -> list[Rows]:
        """The seen and the hidden rows in internal units, with the columns that `equations` names."""
        designs = {key: equations[key] for key in keys.values()}

        def block(kind: _Kind, place: int) -> Block:
            scaled = scaling.apply(self.pool.split(kind.stacked[:, place], designs), keys)
            return _block(scaled, self._data, kind.positions[place], kind.weights[place])

        tasks = [[(kind, place) for place in range(len(kind.positions))] for kind in self._kinds]
        return [
            Rows(list(in_threads(block, own)), list(k.positions)) for k, own in zip(self._kinds, tasks, strict=True)
        ]

    def separating(self, among_seen: np.ndarray, among_all: np.ndarray) -> tuple[str, str] | None:
        """A column, with its equation, that varies on its own only among the censored rows."""
        equations = _without_redundant(self._data, self.pool, among_all).equations
        for index in (index for index in equations if index != "eta"):
            for name in redundant(self.pool.named(among_seen, equations[index]), among_seen[0]):
                return name, index
        return None

    def sample(
        self, among_seen: np.ndarray, among_all: np.ndarray, size: Size, notes: Sequence[str] = ()
    ) -> CensoredSample:
        """Check and scale these rows by some moments, which may be those of a larger sample."""
        data = _without_redundant(self._data, self.pool, among_all)
        _check_identified(data, self.pool, among_seen)
        keys = {
            index: next(i for i, d in data.equations.items() if list(d) == list(design))
            for index, design in data.equations.items()
        }
        designs = {key: data.equations[key] for key in keys.values()}
        everyone, seen = self.pool.split(among_all, designs), self.pool.split(among_seen, designs)
        scaling = Scaling.of(everyone, keys)
        seen_rows, hidden_rows = self.pack(data.equations, keys, scaling)
        data, moments = (
            replace(data, notes=(*notes, *data.notes)),
            (scaling.apply(part, keys) for part in (everyone, seen)),
        )
        return CensoredSample(data, keys, scaling, seen_rows, hidden_rows, next(moments), next(moments), size)


def prepare(reader: CensoredReader, notes: tuple[str, ...] = ()) -> CensoredSample:
    data = reader.read()
    check_counts(data)
    gathered = Gathered(data)
    among_seen, among_all = gathered.moments()
    if found := gathered.separating(among_seen, among_all):
        name, index = found
        separated = _separated(name, _without_redundant(data, gathered.pool, among_all), index)
        reader.mask.drop_among_kept(separated, f"{name} predicts censoring perfectly")
        note = f"{name} predicts censoring perfectly, so the rows that it singles out are dropped."
        return prepare(reader, (*notes, note))
    weights = data.survey.weights
    size = Size(len(weights), float(weights @ (data.side == 0)), float(weights @ weights / len(weights)))
    return gathered.sample(among_seen, among_all, size, notes)


def check_counts(data: CensoredData) -> None:
    seen = int(np.count_nonzero(data.side == 0))
    if seen == 0:
        raise DataError(f"Every row of {data.regressor!r} is censored, so its coefficient cannot be estimated.")
    needed = max(len(data.equations["gamma"]) + 1, len(data.equations["theta"]))
    if seen <= needed:
        raise DataError(
            f"There are too few rows: {data.regressor!r} is seen in {seen}, and an equation has {needed} coefficients."
        )


def _without_redundant(data: CensoredData, pool: _Pool, moments: np.ndarray) -> CensoredData:
    dropped = {index: redundant(pool.named(moments, design), moments[0]) for index, design in data.equations.items()}
    notes = tuple(
        redundancy_note(names, EQUATION_TITLES[index])
        for index, names in dropped.items()
        if names and (index == "gamma" or names != dropped["gamma"])
    )
    equations = {
        index: {name: column for name, column in design.items() if name not in dropped[index]}
        for index, design in data.equations.items()
    }
    order = tuple(name for name in data.order if name not in dropped["gamma"])
    return replace(data, equations=equations, order=order, notes=data.notes + notes)


def _separated(name: str, data: CensoredData, index: str) -> np.ndarray:
    """The censored rows that break a linear relation which holds, among the seen rows, for column `name`."""
    seen = data.side == 0
    separated = singled_out(name, data.equations[index], seen)
    if not separated.any() or (separated == ~seen).all():
        raise IdentificationError(
            f"{name!r} predicts censoring perfectly: it does not vary on its own among the rows where "
            f"{data.regressor!r} is seen. Remove it from the model."
        )
    return separated


def _check_identified(data: CensoredData, pool: _Pool, among_seen: np.ndarray) -> None:
    one, y, x = among_seen[:3]
    for index in ("gamma", "theta"):
        if redundant(pool.named(among_seen, data.equations[index]) | {"": x}, one):
            raise IdentificationError(
                f"The coefficient of {data.regressor!r} is not identified: where it is seen, it is constant "
                "or a linear combination of the other regressors."
            )
    if redundant(pool.named(among_seen, data.equations["gamma"]) | {"": x, " ": y}, one):
        raise DataError(f"The regressors fit {data.outcome!r} exactly, so the likelihood has no maximum.")

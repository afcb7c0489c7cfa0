"""Lays a study out as the sampler's arrays, and starts its chains."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from censjax.core.imputation.margins import Margin
from censjax.core.imputation.model import TABLE_POINTS, Gaps, Problem, Slots, further_names
from censjax.core.imputation.sampler import Chain
from censjax.core.inference.sandwich import Clusters
from censjax.core.likelihood.recorded import FAR
from censjax.core.solve.linear import whitener
from censjax.errors import DataError
from censjax.estimators.imputation.margins import Scale, fit_margin
from censjax.inputs.imputation.study import Study
from censjax.inputs.imputation.variables import Variable
from censjax.inputs.rank import compress_columns, redundant
from censjax.runtime.devices import in_threads

# The prior sd of a log stretch: with 95% odds, a tail reaches from half to twice as far as its fitted law says.
_STRETCH_DOUBT = 0.35
# Those of a whitened coefficient, and of a family's further parameters.
_INDEX_DOUBT, _FURTHER_DOUBT = 5.0, 30.0


class Scored(NamedTuple):
    """One variable's rows (n,), as `Gaps` describes them. `sides` are those of the open ends beyond a limit."""

    scale: Scale
    margin: Margin
    low: np.ndarray
    high: np.ndarray
    sides: np.ndarray
    limits: np.ndarray

    @classmethod
    def of(cls, variable: Variable, controls: np.ndarray, weights: np.ndarray) -> "Scored":
        zeros, (_, low, high, binary, bounded) = np.zeros(len(weights)), variable
        if binary:
            centre = zeros + special.ndtri(np.mean(low[low == high]))
            return cls(Scale(), Margin(centre, 1.0, 0.0, 1.0), (low - 1) * FAR, high * FAR, zeros, zeros)
        scale, margin, _ = fit_margin(variable, controls, weights)
        ends = np.array([scale.to_units(low), scale.to_units(high)])
        ends = ends.clip(0.0, 1.0) if bounded else ends
        finite = np.isfinite(ends)
        bottom, top = np.where(finite, margin.score(known := np.where(finite, ends, 0.0)), np.sign(ends) * FAR)
        return cls(scale, margin, bottom, top, 1 * finite[0] - finite[1], known.max(axis=0, where=finite, initial=0.0))


class Layout:
    """A study's `problem`, with the units of its variables and of its outcome."""

    def __init__(self, study: Study, seed: int) -> None:
        self.study, self._seed, weights = study, seed, study.survey.weights
        weights = weights * (weights.sum() / (weights @ weights))
        complete = np.array([np.broadcast_to(column, weights.shape) for column in study.controls])
        controls = _whitener(complete, weights).T @ complete
        self.scored = list(in_threads(Scored.of, [(variable, controls, weights) for variable in study.variables]))
        self._tails = [(j, side) for j, own in enumerate(self.scored) for side in (-1, 1) if (own.sides == side).any()]
        slots, tables = self._tabulated()
        bases = np.transpose([np.broadcast_to(column.base, weights.shape) for column in study.design])
        values = self._filled(np.random.default_rng(seed))[1]
        grid = np.linspace(0, 1, TABLE_POINTS)
        factors = [
            [np.interp(values[:, j], grid, tables[t]) for j, t in zip(*own, strict=True)]
            for own in zip(*slots, strict=True)
        ]
        design = bases * np.prod(factors, axis=1).T
        outcome, white = self._outcome(), _whitener(design.T, weights)
        if (needed := white.shape[1] + len(self._tails)) >= (known := int(outcome["known"].sum())):
            raise DataError(f"There are too few rows: {known} show the outcome, for a model with {needed} parameters.")

        self._start = np.zeros(white.shape[1]), np.zeros(len(further_names(study.family)))
        if study.family.has_units:
            shown, y = design[outcome["known"] > 0] @ white, (outcome["y"] - outcome["offset"])[outcome["known"] > 0]
            slopes = np.linalg.lstsq(shown, y)[0]
            self._start = slopes, np.log([max(np.std(y - shown @ slopes), 1e-3)])
        sizes = len(self._start[0]), len(self._tails), len(self._start[1])
        doubt, clusters = np.repeat([_INDEX_DOUBT, _STRETCH_DOUBT, _FURTHER_DOUBT], sizes), study.survey.clusters
        self.problem = Problem(
            controls=controls.T,
            weights=weights,
            bases=bases,
            slots=slots,
            tables=tables,
            whitener=white,
            continuous=self._gaps(False, slots),
            binary=self._gaps(True, slots),
            outcome=outcome,
            doubt=doubt,
            clusters=clusters if isinstance(clusters, Clusters) else None,
        )

    def started(self, chains: Sequence[int]) -> Chain:
        """These chains side by side. Each starts from its own draw of the margins and of the stretches' prior."""

        def start(number: int) -> Chain:
            rng = np.random.default_rng([self._seed, number])
            scores, values, stretches = self._filled(rng)
            params = np.concatenate([self._start[0], stretches, self._start[1]])
            return Chain(scores, values, params, rng.integers(2**32, size=2, dtype=np.uint32))

        return jax.tree.map(lambda *parts: np.stack(parts), *map(start, chains))

    def _filled(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scores, values and log stretches."""
        stretches, scores, values = _STRETCH_DOUBT * rng.normal(size=len(self._tails)), [], []
        for j, (variable, own) in enumerate(zip(self.study.variables, self.scored, strict=True)):
            centre, rows = own.margin.centre * variable.binary, own.low < own.high
            bottom, top = (special.ndtr((end - centre)[rows]) for end in (own.low, own.high))
            score = own.low.copy()
            score[rows] = centre[rows] + special.ndtri(rng.uniform(bottom, top).clip(1e-9, 1 - 1e-9))
            scores.append(score := score.clip(own.low, own.high))
            factors = np.exp(np.append(stretches, 0.0))[self._tails_of(j)]
            values.append(
                1.0 * (score > 0) if variable.binary else own.limits + factors * (own.margin.value(score) - own.limits)
            )
        return np.transpose(scores), np.transpose(values), stretches

    def _tails_of(self, j: int) -> np.ndarray:
        places = [self._tails.index((j, side)) if (j, side) in self._tails else len(self._tails) for side in (0, 1, -1)]
        return np.array(places)[self.scored[j].sides.astype(int)]

    def _tabulated(self) -> tuple[Slots, np.ndarray]:
        design, grid = self.study.design, np.linspace(0, 1, TABLE_POINTS)
        places = {own: place for place, own in enumerate(dict.fromkeys(f for c in design for f in c.factors), 1)}
        slots = np.zeros((2, len(design), max(len(column.factors) for column in design)), np.int32)
        for c, column in enumerate(design):
            for k, factor in enumerate(column.factors):
                slots[:, c, k] = factor.variable, places[factor]
        tables = [factor.function(self.scored[factor.variable].scale.from_units(grid)) for factor in places]
        return Slots(*slots), np.array([grid**0, *tables])

    def _gaps(self, binary: bool, slots: Slots) -> Gaps | None:
        hidden = {j: np.flatnonzero(own.low < own.high) for j, own in enumerate(self.scored)}
        chosen = [j for j, variable in enumerate(self.study.variables) if variable.binary == binary and len(hidden[j])]
        if not chosen:
            return None
        holds = {j: np.flatnonzero(slots.holding(j)) for j in chosen}
        # A few lengths let similar samples share a program.
        step = 1 << max((most := max(len(hidden[j]) for j in chosen)).bit_length() - 3, 0)
        length, width = -(-most // step) * step, max(map(len, holds.values()))

        def of_variable(j: int) -> Gaps:
            own, rows = self.scored[j], np.resize(hidden[j], length)
            places = np.where(np.arange(length) < len(hidden[j]), rows, len(own.low)).astype(np.int32)
            margin = Margin(own.margin.centre[rows], *(np.ravel(part)[0] for part in own.margin[1:]))
            columns = np.pad(holds[j], (0, width - len(holds[j])), constant_values=len(slots.tables))
            return Gaps(
                j, places, own.low[rows], own.high[rows], self._tails_of(j)[rows], own.limits[rows], margin, columns
            )

        return jax.tree.map(lambda *parts: np.stack(parts), *map(of_variable, chosen))

    def _outcome(self) -> dict[str, np.ndarray]:
        """In units that leave η near zero, where its prior is centred."""
        study, family, y, weights = self.study, self.study.family, self.study.y, self.study.survey.weights
        centre, spread, offset, timing = 0.0, 1.0, study.offset - study.offset.mean(), study.timing
        if family.has_units:
            centre, spread = y.standard(weights)
            offset = offset / spread
        elif family.is_time and family.has_intercept:
            spread = np.exp(np.log(y.value).mean())
            timing = {name: times / spread for name, times in timing.items()}
        elif family.exponential_mean and not family.is_time:
            offset = offset + np.log(y.standard(weights)[0] / np.exp(offset).mean())
        self.y_units = centre, spread
        value, side, radius, _ = y.standardised(centre, spread)
        columns = {"y": value, "known": 1.0 * ~y.missing, "offset": offset, **timing}
        if y.hidden.any():
            radius = np.where(y.hidden, np.minimum(radius, family.far), family.far)
            columns |= {
                name: value + end * np.where(side == end, family.far, radius)
                for name, end in (("low", -1), ("high", 1))
            }
        return columns | ({"hidden": 1.0 * y.hidden} if (y.hidden & ~y.missing).any() else {})


def _whitener(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(p, r) for columns (p, n), of which some may be redundant."""
    short, one = compress_columns({str(place): column for place, column in enumerate(columns)}, weights)
    kept = sorted(map(int, short.keys() - set(redundant(short, one))))
    return np.eye(len(columns))[:, kept] @ whitener(np.array([short[str(place)] for place in kept]), one @ one).T

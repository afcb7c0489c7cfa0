"""Checks that a joint model is identified, and packs its rows, scaled, into blocks by pattern."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from censjax.core.arrays import on_accelerator
from censjax.core.assembler import Block, Layout
from censjax.core.joint.integrals import legendre
from censjax.core.joint.model import JointModel, JointRow, Powers
from censjax.core.joint.scaling import Bounds, JointScaling, scale
from censjax.core.likelihood import Group, Likelihood, Rows, block_rows
from censjax.core.solve.linear import whitener
from censjax.errors import DataError, IdentificationError
from censjax.inputs.censored_sample import deal
from censjax.inputs.formula.design import Design
from censjax.inputs.joint.data import JointData, JointReader, no_scale, require_variation
from censjax.inputs.rank import compress, compress_columns, redundancy_note, redundant, singled_out

# With fewer complete rows than this for each coefficient, their sandwich is too unsteady to anchor anything.
_ROWS_PER_COEFFICIENT = 5


class Pattern(NamedTuple):
    """Rows that hide the same variables."""

    hidden: int
    outcome_hidden: bool
    rows: Rows


@dataclass(frozen=True)
class JointSample:
    """A joint model, ready for the assembler.

    Attributes:
        designs: the names, in the blocks, of the designs of `gamma` and `theta`.
        shapes: (S, F) the data's shapes as combinations of the model's features.
        unanchored: why complete cases cannot be fitted or are inconsistent, or None.
    """

    data: JointData
    model: JointModel
    designs: dict[str, str]
    scaling: JointScaling
    shapes: np.ndarray
    start: dict[str, np.ndarray]
    patterns: tuple[Pattern, ...]
    unanchored: str | None

    def layout(self, model: JointModel, law: bool = True) -> Layout:
        sizes = {name: len(design) for name, design in self.patterns[0].rows.blocks[0].designs.items()}
        return model.layout(sizes, self.designs, law)

    def likelihood(self, model: JointModel, law: bool = True, seed: int = 0, variant: int = 0) -> Likelihood:
        """Without `law`, that of complete cases. Each `variant` integrates with other nodes, to measure the error."""
        random, groups = np.random.default_rng([seed, variant]), []
        for hidden, outcome_hidden, rows in self.patterns if model.components == 1 else self._for_mixtures:
            # Only a row with an integral depends on the rule, and need compile again for a finer one.
            row = JointRow(model, hidden, outcome_hidden, law)
            if not row.approximate:
                row = replace(row, model=replace(model, points=0))
            elif law:
                rule, blocks = legendre(model.points, min(variant, 1)), []
                for block in rows.blocks:
                    shift = {"shift": random.random((row.dimensions - 1, len(block.weights)))} if row.simulated else {}
                    blocks.append(
                        block._replace(columns=block.columns | shift, shared={**(block.shared or {}), **rule})
                    )
                rows = Rows(blocks, rows.positions)
            if law or not hidden:
                groups.append(Group(row, rows))
        return Likelihood(self.layout(model, law), tuple(groups))

    @cached_property
    def _for_mixtures(self) -> tuple[Pattern, ...]:
        """A mixture differentiates each component in many directions, so only smaller blocks fit the cache."""
        if on_accelerator():
            return self.patterns
        return tuple(pattern._replace(rows=_in_eighths(pattern.rows)) for pattern in self.patterns)

    @property
    def coefficient_names(self) -> list[str]:
        """In the order of the parameters."""
        return [*self.data.controls, *(name for shape in self.data.shapes for name in shape.names.values())]


def prepare_joint(
    reader: JointReader, anchor: bool, as_recorded: bool = False, notes: tuple[str, ...] = ()
) -> JointSample:
    """With `anchor`, drop any rows for which complete cases would have no coefficient."""
    data = _without_redundant(reader.read(as_recorded))
    _check_outcome(data)
    linear = [(), *(((j, 1, None),) for j in range(len(data.regressors)))]
    keys = list(dict.fromkeys([*linear, *(feature for shape in data.shapes for feature in shape.curve)]))
    shapes = np.array([[shape.curve.get(key, 0.0) for key in keys] for shape in data.shapes]).reshape(-1, len(keys))

    matrices, names = {}, dict[tuple[str, ...], str]()

    def register(design: Design) -> str:
        if tuple(design) not in names:
            names[tuple(design)] = name = f"design_{len(names)}"
            matrices[name] = np.array(list(design.values()))
        return names[tuple(design)]

    designs = {"gamma": register(data.controls), "theta": register(data.proxies)}
    modifiers = tuple(None if list(s.modifiers) == ["Intercept"] else register(s.modifiers) for s in data.shapes)
    basis = Powers(tuple(keys[len(linear) :])) if len(keys) > len(linear) else None
    model = JointModel(data.family, len(data.regressors), modifiers, data.endogenous, basis)
    shared, weights = {"shapes": shapes, "knots": data.knots}, data.survey.weights
    features = np.array([np.ones(len(weights)), *model.features(data.x.values, shared)])

    terms = {
        shape.names[name]: column * values
        for shape, values in zip(data.shapes, shapes @ features, strict=True)
        for name, column in shape.modifiers.items()
    }
    _check_identified(data, terms)
    unanchored, lost = _anchoring(data, terms)
    if lost and anchor:
        reader.mask.drop_among_kept(
            singled_out(lost, data.controls, data.complete), f"{lost} predicts censoring perfectly"
        )
        if reader.mask.count < len(weights):
            note = f"{lost} predicts censoring perfectly, so the rows that it singles out are dropped."
            return prepare_joint(reader, anchor, as_recorded, (*notes, note))

    scaled = scale(model, data.y, data.x, matrices, designs, shared, features, weights, _whiten)
    patterns = _patterns(model, data, scaled.sample)
    data = replace(data, notes=notes + data.notes)
    return JointSample(data, model, designs, scaled.scaling, shapes, scaled.start, patterns, unanchored)


def _whiten(design: np.ndarray, total_weight: float) -> np.ndarray:
    return whitener(compress(lambda: [design], len(design)), total_weight)


def _redundant(design: Design, weights: np.ndarray) -> list[str]:
    return redundant(*compress_columns(design, weights))


def _without_redundant(data: JointData) -> JointData:
    rows, needed = len(data.survey.weights), max(len(data.order), len(data.proxies) + len(data.regressors))
    if rows <= needed:
        raise DataError(f"There are too few rows: {rows}, for an equation with {needed} coefficients.")
    short, one = compress_columns(data.controls | data.proxies, data.survey.weights)
    controls, proxies = (redundant({n: short[n] for n in design}, one) for design in (data.controls, data.proxies))
    # What the regressors' equation only inherited needs no note of its own.
    inherited = {*data.controls, *(name for shape in data.shapes for name in shape.modifiers)}
    dropped = {"": controls, "the regressors' equation": [name for name in proxies if name not in inherited]}
    return replace(
        data,
        controls={name: column for name, column in data.controls.items() if name not in controls},
        proxies={name: column for name, column in data.proxies.items() if name not in proxies},
        instruments=tuple(name for name in data.instruments if name not in proxies),
        order=tuple(name for name in data.order if name not in controls),
        notes=data.notes + tuple(redundancy_note(names, title) for title, names in dropped.items() if names),
    )


def _check_outcome(data: JointData) -> None:
    y, name = data.y.low, data.outcome
    if data.family in ("logit", "probit") and (wrong := (y != 0) & (y != 1)).any():
        raise DataError(f"A {data.family} needs {name!r} to be 0 or 1, but it holds {y[wrong][0]:g}.")
    if data.family == "poisson" and (wrong := (y < 0) | (y % 1 != 0)).any():
        raise DataError(f"A Poisson model needs {name!r} to be a count, but it holds {y[wrong][0]:g}.")
    if data.y.hidden.any():
        require_variation(name, data.y)
    elif np.ptp(y) == 0:
        raise DataError(f"The outcome {name!r} is {y[0]:g} in every row.")


def _check_identified(data: JointData, terms: Design) -> None:
    weights = data.survey.weights
    if len(data.instruments) < len(data.endogenous):
        raise IdentificationError(
            f"There are {len(data.endogenous)} endogenous regressors, but only {len(data.instruments)} instruments "
            "that are not linear combinations of the other regressors."
        )
    variables = [(n, b, data.proxies) for n, b in zip(data.regressors, map(Bounds, *data.x.bounds), strict=True)]
    for name, bounds, design in [*variables, (data.outcome, data.y, data.controls)]:
        has_low, has_high = np.isfinite(bounds.low), np.isfinite(bounds.high)
        if not (has_low & has_high).any() and "" in _redundant(
            design | {"": bounds.recorded}, weights * (has_low | has_high)
        ):
            raise no_scale(name, "a threshold, which the other regressors determine,")

    guesses = {f" {name}": values for name, values in zip(data.regressors, data.x.values, strict=True)}
    short, one = compress_columns(data.controls | data.proxies | terms | guesses | {"": data.y.recorded}, weights)
    for columns in ([*data.controls, *terms], [*data.proxies, *guesses]):
        for name in redundant({name: short[name] for name in columns}, one):
            hint = ' Give a cr() spline constraints="center".' if "cr(" in name else ""
            raise IdentificationError(
                f"The coefficient of {name.strip()!r} is not identified: as it is recorded, it is constant or a "
                f"linear combination of the other regressors.{hint}"
            )
    if data.family == "gaussian" and redundant({name: short[name] for name in [*data.controls, *terms, ""]}, one):
        raise DataError(f"The regressors fit {data.outcome!r} exactly, so the likelihood has no maximum.")


def _anchoring(data: JointData, terms: Design) -> tuple[str | None, str | None]:
    """Why complete cases are no anchor, if they are not, and the control that alone is to blame, if one is."""
    complete = data.complete
    if data.endogenous:
        return "complete cases are inconsistent with an endogenous regressor", None
    if complete.all():
        return None, None
    if (count := int(complete.sum())) < _ROWS_PER_COEFFICIENT * len(data.order):
        return f"only {count} rows show every regressor" if count else "no row shows every regressor", None
    lost = _redundant(data.controls | terms, data.survey.weights * complete)
    if not lost:
        return None, None
    return f"{lost[-1]} does not vary on its own among complete cases", None if lost[-1] in terms else lost[-1]


def _patterns(model: JointModel, data: JointData, sample: Block) -> tuple[Pattern, ...]:
    hidden = np.r_[data.x.bounds.hidden, [data.y.hidden | (data.family == "probit")]]
    codes = np.zeros(len(sample.weights), dtype=np.int64)
    for bits in hidden:
        # Renumbering keeps the codes small, however many regressors there are.
        codes = 2 * codes + bits
        codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    patterns = []
    for code in range(codes.max() + 1):
        members = np.flatnonzero(codes == code)
        flags = hidden[:, members[0]]
        row = JointRow(model, int(flags[:-1].sum()), bool(flags[-1]))
        if row.simulated:
            # A row's draws follow from its rank, so that the fit does not depend on the order of the data.
            parts = [sample.columns["y"], sample.columns["x"], *sample.designs.values()]
            members = members[np.argsort(np.sin(1 + np.vstack([part[..., members] for part in parts])).sum(axis=0))]
        shared = {**(sample.shared or {}), "order": np.eye(model.regressors)[np.argsort(flags[:-1], kind="stable")]}
        size = block_rows(len(members)) // row.cost
        patterns.append(Pattern(row.hidden, row.outcome_hidden, _deal(sample._replace(shared=shared), members, size)))
    return tuple(patterns)


def _deal(sample: Block, members: np.ndarray, size: int) -> Rows:
    positions, real = deal(members, size)

    def take(arrays: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: np.take(array, rows, axis=-1) for name, array in arrays.items()}

    blocks = [
        Block(take(sample.designs, rows), take(sample.columns, rows), sample.weights[rows] * counted, sample.shared)
        for rows, counted in zip(positions, real, strict=True)
    ]
    return Rows(blocks, list(positions))


def _in_eighths(rows: Rows) -> Rows:
    first, positions = rows.blocks[0], np.concatenate(rows.positions)
    whole = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *(b._replace(shared=None) for b in rows.blocks))
    dealt = _deal(whole._replace(shared=first.shared), np.flatnonzero(whole.weights), max(len(first.weights) // 8, 16))
    return Rows(dealt.blocks, [positions[places] for places in dealt.positions])

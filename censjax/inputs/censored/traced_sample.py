"""A censored regression's sample for traced rows. What a row hides is data, so every group holds all the rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace, safe_root
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.model import Pattern
from censjax.core.likelihood.recorded import Recorded
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.scaling import Columns
from censjax.core.likelihood.stacked import in_blocks
from censjax.core.solve.linear import are_collinear
from censjax.inputs.censored.gathering import Moments
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.sample import Sample, scaled
from censjax.inputs.censored.specification import Selection
from censjax.inputs.faults import faulty
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.survey import Survey
from censjax.inputs.traced.encoder import TracedEncoder
from censjax.runtime.reduction import Group, Reduction


class Records(NamedTuple):
    """The arrays (n,) of some `Observations` that a fit uses. `ends` are the outcome's limits, if it has any."""

    variables: tuple[Recorded, ...]
    columns: NamedColumns
    ends: tuple[Array, Array] | None
    offset: Array | None
    timing: dict[str, Array]

    @classmethod
    def of(cls, sample: Sample, data: Observations) -> "Records":
        variables = tuple(x._replace(value=namespace(x).where(x.missing, 0.0, x.value)) for x in data.variables)
        columns = {name: data.equations[key][name] for key, names in sample.names.items() for name in names}
        ends = data.ends(-1) if data.limits[-1] and sample.model.family.has_units else None
        return cls(variables, columns, ends, data.offset, data.timing)


@dataclass(frozen=True)
class _TracedGroup(Group):
    """One block, in which only the rows of the pattern have weight."""

    cut: tuple[Block, Array] = field(kw_only=True)

    @property
    def stacked(self) -> tuple[Block, Array]:
        return self.cut

    def changed(self, change: Callable[[Block], Block]) -> Group:
        return replace(self, blocks=list(map(change, self.blocks)), cut=(jax.vmap(change)(self.cut[0]), self.cut[1]))


def read_traced(sample: Sample, table: Any, design: Any, lawless: bool) -> tuple[Observations, Selection]:
    """A `TracedTable`'s rows. One may hide a regressor that the fit always saw only if the fit is `lawless`."""
    specification = sample.specification.using(TracedEncoder.of(sample.specification.encoder))
    data = specification.encode(selection := specification.select(table, design, fitting=False))
    for hidden, ways in zip(_hidden(sample, data.variables), _ways(sample, lawless), strict=True):
        faulty((hidden != ways[0]) & (len(ways) == 1))
    return data, selection


def traced_sample(
    sample: Sample,
    records: Records,
    survey: Survey,
    lawless: bool,
    differentiate_units: bool = False,
    by_pattern: bool = False,
) -> tuple[Sample, Array]:
    """The fit's sample with other rows, in units of their own. Also returns whether their designs are collinear.

    Args:
        differentiate_units: whether the estimator depends on the internal units.
        by_pattern: give each pattern a group. Otherwise those that hide equally many regressors share one.
    """
    model, shapes, weights, (*regressors, y) = (
        sample.model,
        sample.specification.shapes,
        survey.weights,
        records.variables,
    )
    count, kept = len(weights), weights > 0
    standard = list(map(Recorded.standardised, regressors, shapes.centre, shapes.spread))
    x = Recorded(*(map(jnp.stack, zip(*standard, strict=True)) if standard else jnp.zeros((4, 0, count))))
    designs = {key: jnp.array([records.columns[name] for name in sample.names[key]]) for key in sample.everyone.designs}

    features = jnp.array([jnp.ones(count), *model.features(x.guess(), {"knots": shapes.knots})])
    pairs = zip(shapes.matrix @ features, shapes.names, strict=True)
    terms = jnp.array([shape * records.columns.get(by, 1.0) for shape, names in pairs for by in names])
    offset = {} if records.offset is None else {"offset": records.offset}
    guess = model.family.guess(y, shapes.spread[-1]) - offset.get("offset", 0.0)
    whole = Columns(features, guess, terms.reshape(-1, count), designs)
    everyone, complete = (
        jax.tree.map(safe_root(own).__mul__, whole) for own in (weights, weights * ~x.hidden.any(axis=0))
    )
    both = (everyone, complete) if differentiate_units else jax.lax.stop_gradient((everyone, complete))
    seen: Array = jnp.array([(~own.hidden & kept).sum() for own in records.variables]) / kept.sum()
    scaling, start = scaled(model, shapes, *both, sample.on_complete, seen)
    collinear = jnp.array(
        [are_collinear(everyone.designs[key], own, everyone.total) for key, own in scaling.whiteners.items()]
    )

    members, hidden = dict[Any, tuple[Pattern, Array]](), jnp.array(_hidden(sample, records.variables))
    for flags in product(*_ways(sample, lawless)):
        key = flags if by_pattern else (sum(flags[:-1]), flags[-1])
        pattern, rows = members.get(key, (Pattern(flags[:-1], flags[-1]), False))
        members[key] = pattern, rows | (kept & (hidden == np.array(flags)[:, None]).all(axis=0))

    places: Array = jnp.arange(count)

    def group(pattern: Pattern, rows: Array) -> Group:
        block, row = (
            scaling.block(model, pattern, y, x, designs, weights * rows).sharing(sample.shared),
            Row.of(model, pattern),
        )
        block = scaling.with_limits(block, y.value, records.ends) if records.ends else block
        block.columns.update(offset | records.timing)
        if model.regressors > 1:
            order = jnp.argsort(x.hidden, axis=0, stable=True)
            block.columns["order"] = 1.0 * (order[:, None] == np.arange(model.regressors)[:, None])
            block.columns["scramble"] = jax.random.uniform(jax.random.key(0), (count,))
        parts, masses = in_blocks((block.designs, block.columns, places), block.weights, -1, row.cost)
        shared = {name: jnp.broadcast_to(own, (len(masses), *np.shape(own))) for name, own in block.shared.items()}
        return _TracedGroup(pattern, [block], [places], cut=(Block(parts[0], parts[1], masses, shared), parts[2]))

    counts, totals = (Counter({p: (own * rows).sum() for p, rows in members.values()}) for own in (1, weights))
    equations = {key: {name: records.columns[name] for name in names} for key, names in sample.names.items()}
    traced = replace(
        sample,
        data=replace(
            sample.data, variables=records.variables, equations=equations, survey=survey, offset=records.offset
        ),
        moments=Moments({}, counts, totals, weights @ weights, sample.moments.kinds),
        everyone=everyone,
        scaling=scaling,
        start=start,
        fitted=sample,
        reduction=Reduction(tuple(group(*own) for own in members.values())),
    )
    return traced, collinear.any()


def _hidden(sample: Sample, variables: tuple[Recorded, ...]) -> list[Array]:
    return [*(x.hidden for x in variables[:-1]), sample.model.family.latent(variables[-1]).hidden]


def _ways(sample: Sample, lawless: bool) -> list[list[bool]]:
    """For each variable, whether it may be seen and whether it may be hidden."""
    flags = zip(*((*pattern.regressors, pattern.outcome) for pattern in sample.moments.counts), strict=True)
    free = [j for j in sample.specification.marked if lawless and j < sample.model.regressors]
    return [sorted({*own, *[True] * (j in free)}) for j, own in enumerate(flags)]

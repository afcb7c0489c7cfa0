"""Fits the flexible law of one variable by penalised likelihood. The data choose how strong the penalties are."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.flexible.series import prior_variances, shape_precision
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, unpack
from censjax.core.solve.implicit import follow
from censjax.core.solve.linear import spectral
from censjax.core.solve.newton import Derivatives, Solution, maximise_sum
from censjax.inputs.censored.conditioning import Conditioning, Rows, each_block, split, sum_over
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.flexible_fit import FittedLaw
from censjax.runtime.flexible import expansion
from censjax.runtime.reduction import Group, Reduction

Climber = Callable[[Reduction, np.ndarray, np.ndarray, float], Solution]
"""Maximises the penalised likelihood of some rows, given the penalty, a start and the rows to tolerate."""

_RADIUS = 0.5
_KEPT_BLOCKS = 6
# A pilot that thins the rows by less than this factor would save nothing.
_LEAST_THINNING = 2.0
# These searches stop within a thousandth of a standard error, and their last step takes them far nearer still.
_TOLERATED_ROWS = 1e9
_PILOT_TOLERATED_ROWS = 1e14


class Range(NamedTuple):
    """The bounds of a prior standard deviation. The lower one is the doubt that remains when the data show nothing."""

    least: float
    most: float


# By tier: the constant, the linear columns, the quadratic ones and the rest. Each bounds that tier's part of an index.
_FREE = Range(30.0, 30.0)
_PRIORS = {
    "location": (_FREE, _FREE, Range(0.08, 4.0), Range(0.04, 2.0)),
    "log_scale": (_FREE, Range(0.06, 1.0), Range(0.05, 1.0), Range(0.04, 1.0)),
    "eta": (Range(3.0, 3.0), Range(0.3, 2.0), Range(0.1, 1.0), Range(0.1, 1.0)),
}
_SHAPE = Range(0.3, 2.0)
# The data judge a shape's prior by the bulk of the law. Tails that no row shows can depart so many times as far.
_TAIL_DOUBT = 4.0
# A tail's mean is convex in its shape, so a linear expansion understates how far a heavier tail would move a slope.
# That matters where only brackets show the shape.
_CONVEXITY = 2.0
# Independent censoring starts at about one row in fifteen.
_FIRST_ETA = 1.5


def fit_flexible_law(sample: Sample, j: int, earlier: Conditioning | None = None) -> FittedLaw:
    """Traced rows need the conditioning of an `earlier` fit."""
    conditioning = Conditioning.of(sample, j, earlier)
    names = ["location", "log_scale", *["eta"] * (j in sample.model.mixed)]
    shape = Index("shape", size=conditioning.sizes.shape)
    layout = ParameterLayout((*(Index(name, "series", len(conditioning.tiers)) for name in names), shape))
    penalties, ranks, (least, most) = _priors(sample, conditioning, layout)
    start = layout.join({i.name: np.eye(i.size)[0] * _FIRST_ETA * (i.name == "eta") for i in layout.indices})
    xp = namespace(penalties)
    start = start * xp.sign(conditioning.tiers[0, 0])
    climb = (_traced_climber if earlier else _climber)(conditioning, layout, sample.reduction)

    loose = xp.tensordot(1 / (least * most), penalties, 1)
    for pilot in map(sample.reduction.thinned, (1, _KEPT_BLOCKS)):
        if sample.reduction.source or any(group.factor > _LEAST_THINNING for group in pilot.groups):
            start = climb(pilot, loose, start, _PILOT_TOLERATED_ROWS).params
    first = climb(sample.reduction, loose, start, _TOLERATED_ROWS)
    information = spectral(lambda curvature: xp.maximum(curvature, 0.0), -first.derivatives.hessian - loose)
    pull = (information + loose) @ first.params
    variances = prior_variances(information, pull, penalties, ranks, least**2, most**2)
    penalty = xp.tensordot(1 / variances, penalties, 1)
    solution = climb(sample.reduction, penalty, xp.linalg.solve(information + penalty, pull), _TOLERATED_ROWS)
    # The outcome checks an exogenous regressor's tails, so that doubt about them costs little and needs no bound.
    checked = j < sample.model.regressors and j not in sample.model.endogenous
    factor = _TAIL_DOUBT if checked else xp.minimum(_TAIL_DOUBT, _SHAPE.most / xp.sqrt(variances[-1]))
    bracketed = checked and sample.moments.kinds[j, 1] > 0
    doubts = (xp.where(layout.mask("shape"), own, 1.0) for own in (factor, factor * (_CONVEXITY if bracketed else 1.0)))
    return FittedLaw(conditioning, layout, solution, penalty, *(penalty * xp.outer(doubt, doubt) for doubt in doubts))


def _penalised(packed: np.ndarray, layout: ParameterLayout, penalty: np.ndarray, params: np.ndarray) -> Derivatives:
    (value, gradient, hessian), pull = unpack(packed, layout), penalty @ params
    return Derivatives(value - pull @ params / 2, gradient - pull, hessian - penalty)


def _traced_climber(conditioning: Conditioning, layout: ParameterLayout, whole: Reduction) -> Climber:
    parts = [rows for group in whole.groups for rows in split(group, 0)]
    blocks, hidden = list(map(conditioning.block, parts)), [rows.hides(conditioning.variable) for rows in parts]

    def objective(params: np.ndarray, memory: None, data: tuple[list[Block], np.ndarray]) -> Derivatives:
        terms = (expansion(own, layout, params, block).packed() for own, block in zip(hidden, data[0], strict=True))
        return _penalised(sum(terms, np.zeros(())), layout, data[1], params)

    def climb(rows: Reduction, penalty: np.ndarray, start: np.ndarray, tolerated: float) -> Solution:
        frozen, start = jax.lax.stop_gradient(((blocks, penalty), start))
        found = maximise_sum(partial(objective, data=frozen), start, None, tolerated, radius=_RADIUS)
        return follow(objective, lambda hessian: jax.numpy.linalg.inv(-hessian), (blocks, penalty), found)

    return climb


def _climber(conditioning: Conditioning, layout: ParameterLayout, whole: Reduction) -> Climber:
    """Only the series of a few blocks are kept between passes, so that memory does not grow with the rows."""
    few = whole.thinned(_KEPT_BLOCKS)

    def blocks(group: Group, place: int) -> list[Block]:
        return [conditioning.block(rows) for rows in split(Group(group.pattern, group.blocks, group.positions), place)]

    kept = {id(block): blocks(group, place) for group in few.groups for place, block in enumerate(group.blocks)}

    def at(reduction: Reduction, params: np.ndarray) -> np.ndarray:
        def of_block(group: Group, place: int) -> np.ndarray:
            hidden = (*group.pattern.regressors, group.pattern.outcome)[conditioning.variable]
            parts = kept.get(id(group.blocks[place])) or blocks(group, place)
            with np.errstate(all="ignore"):
                return group.factor * np.sum([fetched(expansion(hidden, layout, params, b).packed()) for b in parts], 0)

        return reduction.total(np.asarray(sum(each_block(reduction, of_block, resident=True))))

    def climb(rows: Reduction, penalty: np.ndarray, start: np.ndarray, tolerated: float) -> Solution:
        def objective(params: np.ndarray, memory: None) -> Derivatives:
            return _penalised(at(rows, params), layout, penalty, params)

        return maximise_sum(objective, start, None, tolerated, radius=_RADIUS)

    return climb


def _priors(
    sample: Sample, conditioning: Conditioning, layout: ParameterLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's precision (G, p, p) at unit variance, its rank (G,), and its `Range` (2, G)."""
    tier_of = np.repeat(np.arange(4), conditioning.ranks)

    def leveraged(rows: Rows) -> np.ndarray:
        """Weighting by leverage keeps a rare category from taking a scale of zero."""
        series = conditioning.block(rows).designs["series"]
        return series * (rows.block.weights * (1.0 * (tier_of[:, None] == tier_of) @ series**2)) @ series.T

    within, groups = sum_over(sample.reduction, leveraged) / sample.moments.rows, []
    for index in (index for index in layout.indices if index.design):
        for tier, prior in enumerate(_PRIORS[index.name]):
            own = np.flatnonzero(tier_of == tier)
            groups.append((layout.slices[index.name].start + own, within[np.ix_(own, own)], prior))
    groups.append((np.flatnonzero(layout.mask("shape")), shape_precision(conditioning.sizes.shape), _SHAPE))
    axes = np.eye(layout.size)
    penalties = namespace(within).array([axes[places].T @ precision @ axes[places] for places, precision, _ in groups])
    return penalties, np.array([len(group[0]) for group in groups]), np.array([group[2] for group in groups]).T

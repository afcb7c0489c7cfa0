"""Fits the flexible law of one variable by penalised likelihood. The data choose how strong the penalties are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from censjax.core.flexible.series import prior_variances, shape_precision
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout, unpack
from censjax.core.solve.newton import Derivatives, Solution, maximise_sum
from censjax.inputs.censored.conditioning import Conditioning, Rows, each_block, split, sum_over
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.flexible_fit import FittedLaw
from censjax.runtime.flexible import expansion
from censjax.runtime.reduction import Group, Reduction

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


def fit_flexible_law(sample: Sample, j: int) -> FittedLaw:
    conditioning = Conditioning.of(sample, j)
    names = ["location", "log_scale", *["eta"] * (j in sample.model.mixed)]
    shape = Index("shape", size=conditioning.sizes.shape)
    layout = ParameterLayout((*(Index(name, "series", len(conditioning.tiers)) for name in names), shape))
    penalties, ranks, (least, most) = _priors(sample, conditioning, layout)
    start = layout.join({i.name: np.eye(i.size)[0] * _FIRST_ETA * (i.name == "eta") for i in layout.indices})
    start *= np.sign(conditioning.tiers[0, 0])

    log_likelihood = _log_likelihood(conditioning, layout, sample.reduction.thinned(_KEPT_BLOCKS))

    def climb(rows: Reduction, penalty: np.ndarray, start: np.ndarray, tolerated: float) -> Solution:
        def objective(params: np.ndarray, memory: None) -> Derivatives:
            (value, gradient, hessian), pull = log_likelihood(rows, params), penalty @ params
            return Derivatives(value - pull @ params / 2, gradient - pull, hessian - penalty)

        return maximise_sum(objective, start, None, tolerated, radius=0.5)

    loose = np.tensordot(1 / (least * most), penalties, 1)
    for pilot in map(sample.reduction.thinned, (1, _KEPT_BLOCKS)):
        if sample.reduction.source or any(group.factor > _LEAST_THINNING for group in pilot.groups):
            start = climb(pilot, loose, start, _PILOT_TOLERATED_ROWS).params
    first = climb(sample.reduction, loose, start, _TOLERATED_ROWS)
    curvature, axes = np.linalg.eigh(-first.derivatives.hessian - loose)
    information = axes * np.maximum(curvature, 0.0) @ axes.T
    pull = (information + loose) @ first.params
    variances = prior_variances(information, pull, penalties, ranks, least**2, most**2)
    penalty = np.tensordot(1 / variances, penalties, 1)
    solution = climb(sample.reduction, penalty, np.linalg.solve(information + penalty, pull), _TOLERATED_ROWS)
    # The outcome checks an exogenous regressor's tails, so that doubt about them costs little and needs no bound.
    checked = j < sample.model.regressors and j not in sample.model.endogenous
    factor = _TAIL_DOUBT if checked else min(_TAIL_DOUBT, _SHAPE.most / np.sqrt(variances[-1]))
    bracketed = checked and sample.moments.kinds[j, 1] > 0
    doubts = (np.where(layout.mask("shape"), own, 1.0) for own in (factor, factor * (_CONVEXITY if bracketed else 1.0)))
    return FittedLaw(conditioning, layout, solution, penalty, *(penalty * np.outer(doubt, doubt) for doubt in doubts))


def _log_likelihood(conditioning: Conditioning, layout: ParameterLayout, few: Reduction) -> Callable:
    """Only the series of a `few` blocks are kept between passes, so that memory does not grow with the rows."""

    def blocks(group: Group, place: int) -> list[Block]:
        return [conditioning.block(rows) for rows in split(Group(group.pattern, group.blocks, group.positions), place)]

    kept = {id(block): blocks(group, place) for group in few.groups for place, block in enumerate(group.blocks)}

    def at(reduction: Reduction, params: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def of_block(group: Group, place: int) -> np.ndarray:
            hidden = (*group.pattern.regressors, group.pattern.outcome)[conditioning.variable]
            parts = kept.get(id(group.blocks[place])) or blocks(group, place)
            with np.errstate(all="ignore"):
                return group.factor * np.sum([expansion(hidden, layout, params, part).packed() for part in parts], 0)

        return unpack(reduction.total(np.asarray(sum(each_block(reduction, of_block)))), layout)

    return at


def _priors(
    sample: Sample, conditioning: Conditioning, layout: ParameterLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's precision (G, p, p) at unit variance, its rank (G,), and its `Range` (2, G)."""
    tier_of = np.repeat(np.arange(4), conditioning.ranks)

    def leveraged(rows: Rows) -> np.ndarray:
        """Weighting by leverage keeps a rare category from taking a scale of zero."""
        series, products = conditioning.block(rows).designs["series"], np.zeros((len(tier_of),) * 2)
        for own in (tier_of == tier for tier in range(4)):
            products[np.ix_(own, own)] = series[own] * (rows.block.weights * (series[own] ** 2).sum(0)) @ series[own].T
        return products

    within, groups = sum_over(sample.reduction, leveraged) / sample.moments.rows, []
    for index in (index for index in layout.indices if index.design):
        for tier, prior in enumerate(_PRIORS[index.name]):
            own = np.flatnonzero(tier_of == tier)
            groups.append((layout.slices[index.name].start + own, within[np.ix_(own, own)], prior))
    groups.append((np.flatnonzero(layout.mask("shape")), shape_precision(conditioning.sizes.shape), _SHAPE))
    penalties = np.zeros((len(groups), layout.size, layout.size))
    for penalty, (places, precision, _) in zip(penalties, groups, strict=True):
        penalty[np.ix_(places, places)] = precision
    return penalties, np.array([len(group[0]) for group in groups]), np.array([group[2] for group in groups]).T

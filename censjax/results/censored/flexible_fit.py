"""The two steps of a flexible fit in internal units, with errors that allow for both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from typing import ClassVar, NamedTuple

import numpy as np

from censjax.core.arrays import fetched, namespace
from censjax.core.flexible.means import Means, Picked
from censjax.core.inference.sandwich import meat
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout
from censjax.core.likelihood.model import Model
from censjax.core.solve.newton import Solution, equilibrate
from censjax.inputs.censored.conditioning import Conditioning, Rows, each_part, sum_over
from censjax.inputs.censored.sample import Sample
from censjax.results.censored.held import reporting_matrix
from censjax.results.leverage import enlargement
from censjax.runtime.flexible import expansion
from censjax.runtime.forks import computing
from censjax.runtime.kernels import block_values

# A combination of instruments with less than this share of their variance repeats the others.
_REPEATED = 1e-10
# So many rows' worth of the common variance steadies that of a small group.
_POOLED_ROWS = 20
# A move of the laws matters only through the slopes of the next step, so it counts for less in a step's length.
_LAWS_COUNT = 0.1


def _nothing() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass(frozen=True)
class FittedLaw:
    """A maximum of a penalised likelihood.

    Attributes:
        penalty: (p, p) the precision of the prior, which the solution's Hessian includes.
        working_doubt, doubt: (p, p) the variance of the penalty's pull at the true parameters, as the moments' weights
            and as the errors take it.
    """

    conditioning: Conditioning
    layout: ParameterLayout
    solution: Solution
    penalty: np.ndarray
    working_doubt: np.ndarray
    doubt: np.ndarray

    @cached_property
    def inverse(self) -> np.ndarray:
        return namespace(self.penalty).linalg.inv(-self.solution.derivatives.hessian)

    @cached_property
    def working_covariance(self) -> np.ndarray:
        return self.inverse + self.inverse @ (self.working_doubt - self.penalty) @ self.inverse

    def overfit(self, sample: Sample) -> float:
        """The root of Akaike's factor, by which the fitted scores understate the law's error in a small sample."""
        j, xp, used = (
            self.conditioning.variable,
            namespace(self.penalty),
            self.layout.size - (self.inverse @ self.penalty).trace(),
        )
        counts = sample.moments.kinds[j]
        if sample.fitted:
            counts = (xp.array(list(sample.data.kinds(j).values())) & (sample.data.survey.weights > 0)).sum(axis=1)
        # A row beyond a limit says far less than one that is seen or in a closed bracket.
        rows = xp.array([counts[:2].sum(), counts.sum() / 4, 2 * used]).max()
        return ((rows + used) / (rows - used)) ** 0.5

    def scores(self, rows: Rows, block: Block) -> np.ndarray:
        return expansion(rows.hides(self.conditioning.variable), self.layout, self.solution.params, block).scores()


class Evaluation(NamedTuple):
    """Some rows at a fit's parameters.

    Attributes:
        means: (m, B) as `Means` gives them.
        slopes: of the combination that was picked, in each index.
        jacobian: (p, B) the same in each parameter.
        blocks: the rows as each law reads them.
    """

    rows: Rows
    means: np.ndarray
    slopes: dict[str, np.ndarray]
    jacobian: np.ndarray
    blocks: list[Block]


def evaluation(
    model: Model,
    layout: ParameterLayout,
    params: np.ndarray,
    conditionings: Sequence[Conditioning],
    rows: Rows,
    pick: np.ndarray,
    slopes: bool = False,
) -> Evaluation:
    blocks, block, linear = [own.block(rows) for own in conditionings], rows.block, model.family.has_units
    designs = {index.design: block.designs.get(index.design) for index in layout.indices if index.design}
    # A binary outcome is packed as the side of zero on which its latent value lies.
    latent = rows.pattern.outcome and not linear
    columns = {"x": block.columns["x"], "y": 1.0 * (block.columns["y_side"] > 0) if latent else block.columns["y"]}
    columns |= {name: column for name, column in block.columns.items() if name == "offset"}
    for j, own in zip((own.variable for own in conditionings), blocks, strict=True):
        designs[f"{j}:series"] = own.designs["series"]
        columns |= {f"{j}:{name}": column for name, column in own.columns.items()}
    means = Means(model, (*rows.pattern.regressors, rows.pattern.outcome and linear), slopes)
    whole = Block(designs, columns, block.weights, block.shared | {"pick": pick})
    found, values = block_values(Picked(means), layout, params, whole)
    jacobian = namespace(values).vstack([found[i.name] * designs.get(i.design, 1.0) for i in layout.indices])
    return Evaluation(rows, values.T, found, jacobian, blocks)


Terms = Callable[[Evaluation], np.ndarray]
"""Gives the weighted terms (m, B) of a sum, from an evaluation of the residual."""


@dataclass(frozen=True)
class FlexibleFit:
    """The outcome's equation solves Σ weight instruments residual = 0, in the combination that `lever` makes.

    Attributes:
        params: (p,) the k of the outcome's equation, and then each law's, as the outcome has corrected them.
        noise: the variance of the residual where no exogenous regressor has an open end, and where one has.
        information: (k, k) the inverse of the working covariance of the first k.
        lever: (p, q) the change in `params` for each unit of the moments.
        moment_slopes: (q, p) the moments' derivatives in all the parameters.
        residual_products: (k + 1, k + 1) the cross-products of the residual and of its slopes in the first k.
    """

    FOUND_BY_STEPS: ClassVar = ("params", "noise", "information", "lever", "moment_slopes", "residual_products")

    sample: Sample
    laws: tuple[FittedLaw, ...]
    params: np.ndarray
    noise: np.ndarray = field(default_factory=lambda: np.ones(2))
    information: np.ndarray = field(default_factory=_nothing)
    lever: np.ndarray = field(default_factory=_nothing)
    moment_slopes: np.ndarray = field(default_factory=_nothing)
    residual_products: np.ndarray = field(default_factory=_nothing)

    @cached_property
    def model(self) -> Model:
        return replace(self.sample.model, law=None, mixed=())

    @cached_property
    def layout(self) -> ParameterLayout:
        linear, whole = self.model.family.has_units, self.sample.likelihood(self.sample.model).layout
        wanted = ("gamma", "beta") if linear else ("gamma", "beta", "log_sigma_e", "kappa")
        indices = [index for index in whole.indices if index.name.startswith(wanted)]
        for law in self.laws:
            j = law.conditioning.variable
            indices += [Index(f"{j}:{i.name}", f"{j}:{i.design}", i.size) for i in law.layout.indices[:-1]]
            indices += [Index(f"{j}:shape_{k}") for k in range(law.layout["shape"].size)]
        return ParameterLayout(tuple(indices))

    @cached_property
    def outcome_map(self) -> tuple[np.ndarray, np.ndarray]:
        (offset, jacobian), matrix = self.sample.scaling.outcome_map(self.layout), reporting_matrix(self.sample)
        return matrix @ offset, matrix @ jacobian

    @cached_property
    def size(self) -> int:
        """k."""
        return self.layout.size - sum(law.layout.size for law in self.laws)

    @property
    def working_doubt(self) -> np.ndarray:
        """The laws' working covariances along a diagonal."""
        sizes, xp = [law.layout.size for law in self.laws], namespace(self.laws[0].penalty)
        ends = zip(self.laws, np.cumsum(sizes), sizes, strict=True)
        return xp.hstack(
            [xp.pad(law.working_covariance, ((end - own, sum(sizes) - end), (0, 0))) for law, end, own in ends]
        )

    @property
    def axes(self) -> np.ndarray:
        """Each picks one of the `Means`."""
        return np.eye(2 + 2 * self.model.regressors)

    def evaluate(self, rows: Rows, pick: np.ndarray, slopes: bool = False) -> Evaluation:
        conditionings = [law.conditioning for law in self.laws]
        return evaluation(self.model, self.layout, self.params, conditionings, rows, pick, slopes)

    def has_open_end(self, rows: Rows) -> np.ndarray:
        """(B,) whether an exogenous regressor has one."""
        sides = [rows.recorded(j).side != 0 for j in range(self.model.regressors) if j not in self.model.endogenous]
        return reduce(or_, sides, namespace(rows.positions).zeros(len(rows.positions), dtype=bool))

    def instruments(self, found: Evaluation) -> tuple[np.ndarray, np.ndarray]:
        """Those (q, B) of an evaluation of the residual, with the residual's working variance (B,)."""
        model, rows, count, xp = self.model, found.rows, self.model.regressors, namespace(found.means)
        x, columns = found.means[2 : 2 + count], [-found.jacobian[: self.size]]
        variance = xp.where(self.has_open_end(rows), *self.noise[::-1]) * model.family.variance(found.means[1])
        if model.endogenous and model.family.has_units:
            columns = self._excluded(found)
        # Only the law says where the values beyond a limit lie, so the outcome may correct it there.
        opened = [j for j in range(count) if j not in model.endogenous and self.sample.moments.kinds[j, 2:].any()]
        columns += [part * self.has_open_end(rows) for part in columns if opened]
        for j in opened:
            beyond = (rows.recorded(j).side == np.array([[-1], [1]])) * found.slopes["gamma"]
            columns += [beyond, beyond * x[j]]
        return xp.vstack(columns) / variance, variance

    def _excluded(self, found: Evaluation) -> list[np.ndarray]:
        """Those of 2SLS. An endogenous term is also instrumented by its value at the linear first stage."""
        model, block, x = self.model, found.rows.block, list(found.means[2 : 2 + self.model.regressors])
        proxies, xp = block.designs[model.design("theta")], namespace(block.weights)
        ones = xp.ones(len(block.weights))
        for j in model.endogenous:
            x[j] = self.sample.start[f"theta_{j}"] @ proxies
        shapes = self.sample.scaling.shapes @ xp.array([ones, *model.features(x, block.shared)])
        modifiers = [block.designs.get(model.design(f"beta_{t}"), ones[None]) for t in range(model.shapes)]
        return [block.designs["gamma"], proxies, *(shape * own for shape, own in zip(shapes, modifiers, strict=True))]

    def stepped(self, share: float, doubt: np.ndarray) -> tuple["FlexibleFit", float]:
        """The fit after a Gauss-Newton step, and the step's squared length in standard errors.

        It minimises the moments' squared length plus the laws' squared distance from their own fits, each in units
        of its working covariance, which for the laws is `doubt`. They take only this `share` of their step.
        """
        size, xp = self.size, namespace(self.params)

        def sums(rows: Rows) -> np.ndarray:
            found, weights = self.evaluate(rows, self.axes[0]), rows.block.weights
            instruments, variance = self.instruments(found)
            kinds = self.has_open_end(rows) == np.array([[False], [True]])
            stack, residuals = namespace(weights).vstack, found.means[0]
            right = stack([residuals, residuals**2, weights**0, found.jacobian, instruments * variance])
            return stack([kinds, residuals, found.jacobian[:size], instruments]) * weights @ right.T

        by_kind, products, total = xp.split(sum_over(self.sample.reduction, sums), [2, 3 + size])
        moments, (slopes, spread) = total[:, 0], xp.split(total[:, 3:], [self.layout.size], axis=1)
        own, by_laws = xp.split(slopes, [size], axis=1)
        scaled, scale = equilibrate(spread + by_laws @ doubt @ by_laws.T)
        weighting = xp.linalg.pinv(scaled, rtol=_REPEATED, hermitian=True) / xp.outer(scale, scale)
        information = own.T @ weighting @ own
        lever = -xp.linalg.pinv(information, hermitian=True) @ own.T @ weighting
        lever = xp.vstack([lever, -doubt @ by_laws.T @ weighting @ (np.eye(len(own)) + own @ lever)])
        anchor = xp.concatenate([self.params[:size], *(law.solution.params for law in self.laws)])
        step, noise = anchor + lever @ (moments + slopes @ (anchor - self.params)) - self.params, self.noise
        step, of_laws = step[:size], step[size:]
        length = step @ information @ step
        if self.model.family.has_units:
            squares, counts = by_kind[:, 1:3].T
            noise = (squares + _POOLED_ROWS * squares.sum() / counts.sum()) / (counts + _POOLED_ROWS)
        else:
            step = step / xp.maximum(1.0, step @ step) ** 0.5
        of_laws = of_laws * share / xp.maximum(1.0, of_laws @ of_laws) ** 0.5
        length += _LAWS_COUNT * of_laws @ xp.linalg.solve(doubt, of_laws)
        products, step = xp.hstack([products[:, :1], products[:, 3 : 3 + size]]), xp.append(step, of_laws)
        fit = FlexibleFit(self.sample, self.laws, self.params + step, noise, information, lever, slopes, products)
        return fit, length + xp.sum(xp.log(noise / self.noise) ** 2)

    def influence(
        self, gradient: np.ndarray, direct: Terms | None, corrected: bool = False, resident: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows' effects (m, B), with their positions, on what has this `gradient` (m, p) and `direct` terms.

        If `corrected`, the residuals allow for their leverage, and the laws' scores for overfitting.
        `resident` is as in `Reduction.map`.
        """
        through = self._through_laws(gradient)
        if corrected:
            through = [(law, lever * law.overfit(self.sample)) for law, lever in through]

        def of_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
            found = self.evaluate(rows, self.axes[0])
            moves = self.lever @ self.instruments(found)[0] * rows.block.weights
            leverage = namespace(moves).maximum(-(moves * found.jacobian).sum(axis=0), 0.0)
            effect = gradient @ moves * found.means[0] * (enlargement(leverage) if corrected else 1.0)
            for (law, lever), block in zip(through, found.blocks, strict=True):
                effect += lever @ law.scores(rows, block)
            return effect + (direct(found) if direct else 0.0), rows.positions

        return each_part(self.sample.reduction, of_rows, resident)

    def covariance(self, gradient: np.ndarray, direct: Terms | None = None) -> np.ndarray:
        """The sandwich of both steps, plus the variance of the bias that the laws' priors leave."""
        sample, survey = self.sample, self.sample.data.survey
        with computing():
            terms = self.influence(gradient, direct, survey.allows_for_leverage, resident=True)
            spread = fetched(meat(terms, survey.clusters, sample.reduction.total))
        spread *= survey.inflation(sample.moments.rows, len(sample.order))
        return spread + sum(lever @ law.doubt @ lever.T for law, lever in self._through_laws(gradient))

    def _through_laws(self, gradient: np.ndarray) -> list[tuple[FittedLaw, np.ndarray]]:
        """What each law's scores do to a quantity, both on their own and by moving the outcome's equation."""
        whole = gradient + gradient @ self.lever @ self.moment_slopes
        ends = np.cumsum([self.size, *(law.layout.size for law in self.laws)])
        return [
            (law, part @ law.inverse)
            for law, part in zip(self.laws, namespace(whole).split(whole, ends, axis=1)[1:], strict=False)
        ]

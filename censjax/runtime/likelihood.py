"""A model's log-likelihood over a reduction, as an objective for the Python driver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, is_traced, like, namespace, on_accelerator, to_numpy
from censjax.core.inference.sandwich import bread, flat_directions
from censjax.core.likelihood import assembler
from censjax.core.likelihood.assembler import Block, ParameterLayout, unpack
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.search import FLAT, NOISY_ROWS, climb
from censjax.core.likelihood.stacked import StackedLikelihood
from censjax.core.solve.implicit import follow
from censjax.core.solve.newton import Derivatives, Solution, Status, maximise_sum, with_secant_hessian
from censjax.runtime.devices import in_threads, sum_over_devices
from censjax.runtime.forks import computing
from censjax.runtime.kernels import block_derivatives, block_scores, block_terms, run_sum
from censjax.runtime.reduction import Group, Reduction, Run

T = TypeVar("T")

_PILOT_BLOCKS = 6
# A pilot is off by its sampling error anyway, so its tolerance is this much looser.
_ROUGHLY = 1e9
# The last secant step, which is not checked, gains more than this factor.
_NEARLY = 300
_climb_on_device = jax.jit(climb, static_argnames="layout")


@dataclass(frozen=True)
class Likelihood:
    """The sum of a model's row functions. `rule` integrates the rows that have no closed form."""

    model: Model
    layout: ParameterLayout
    reduction: Reduction
    rule: dict[str, np.ndarray] = field(default_factory=dict)

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        total = np.zeros(1 + len(params) + len(params) ** 2)
        for part in (replace(self, reduction=part) for part in self.reduction.parts()):
            if part.groups and part.reduction.on_devices:
                with computing():
                    total += np.asarray(part.stacked.packed(params))
            else:
                total += part._derivatives(params)
        return Derivatives(*unpack(self.reduction.total(total), self.layout))

    def row(self, pattern: Pattern) -> Row:
        return Row.of(self.model, pattern)

    def counts(self, pattern: Pattern) -> bool:
        return pattern.complete or self.model.law is not None

    @property
    def groups(self) -> list[Group]:
        return [group for group in self.reduction.groups if self.counts(group.pattern)]

    @property
    def rows(self) -> list[Row]:
        return [self.row(group.pattern) for group in self.groups]

    @property
    def block_count(self) -> int:
        return sum(len(group.blocks) for group in self.groups)

    @property
    def stacked(self) -> StackedLikelihood:
        """The same sum as a pytree, for work that is compiled whole."""
        self.reduction.require_whole("This option")
        blocks, positions = zip(*(group.stacked for group in self.groups), strict=True)
        rules, spread = tuple(map(self._rule_of, self.rows)), sum_over_devices if self.groups[0].sharded else None
        return StackedLikelihood(self.layout, spread, tuple(self.rows), rules, blocks, positions)

    def each_block(
        self, work: Callable[[Row, Block], T], wanted: Callable[[Row], bool] = lambda row: True, resident: bool = False
    ) -> Iterator[tuple[T, np.ndarray]]:
        """Yield what `work` makes of each of this host's blocks, in NumPy arrays, with the block's positions."""

        def of_block(group: Group, place: int) -> tuple[T, np.ndarray]:
            row = self.row(group.pattern)
            block = group.blocks[place].sharing(self._rule_of(row))
            return like(block.weights, work(row, block)), group.positions[place]

        return self.reduction.map(of_block, lambda p: self.counts(p) and wanted(self.row(p)), resident)

    def terms(
        self, work: Callable[[Row, Block], T], wanted: Callable[[Row], bool] = lambda row: True
    ) -> Iterator[tuple[T, np.ndarray]]:
        """As `each_block`, for the terms of a sum. They stay where the rows are, so `work` must take JAX arrays too."""
        return self.each_block(work, wanted, resident=True)

    def scores(self, params: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block's weighted scores (p, B) with its positions, as `sandwich.meat` takes them."""
        return self.each_block(lambda row, block: self.block_scores(row, params, block))

    def score_products(self, params: np.ndarray) -> np.ndarray | None:
        """The cross-products (p, p) of this host's scores, if there are rows enough to compile a pass for them."""
        if not self._is_large or self.reduction.source or self.reduction.on_devices:
            return None
        return self._over_runs(assembler.block_products, params)

    def block_scores(self, row: Row, params: np.ndarray, block: Block) -> np.ndarray:
        """(p, B). A small sample takes them from the search's own program, and so compiles no other."""
        if self._is_large or namespace(block.weights) is not np:
            return block_scores(row, self.layout, params, block)
        slopes = assembler.slopes_among(block_terms(row, self.layout, params, block), self.layout)
        return assembler.scores_of(slopes, self.layout, block)

    def scores_and_roots(self, row: Row, params: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The scores (p, B) of rows that show every regressor, and their `assembler.information_root`."""
        terms = block_terms(row, self.layout, params, block)
        scores = assembler.scores_of(assembler.slopes_among(terms, self.layout), self.layout, block)
        return scores, assembler.information_root(terms, self.layout, block)

    def thinned(self, blocks: int) -> "Likelihood":
        return replace(self, reduction=self.reduction.thinned(blocks))

    def search(self, start: np.ndarray, rows: int, near: bool = False) -> Solution:
        """Climb from `start`. Unless that is `near` the maximum, a large sample starts on a subsample."""
        if self.is_traced:
            noisy = any(row.approximate for row in self.rows)
            frozen, start = jax.lax.stop_gradient((self.stacked, start))
            return climb(frozen, self.layout, jnp.asarray(start), NOISY_ROWS if noisy else rows)
        streamed = self.reduction.source is not None
        if not near and (streamed or self.block_count > 4 * _PILOT_BLOCKS):
            start = self._after_pilot(start, rows)
        if on_accelerator() and not streamed:
            with computing():
                solution = to_numpy(_climb_on_device(self.stacked, self.layout, start, rows))
        else:
            solution = climb(self, self.layout, start, rows)
        if solution.status == Status.STALLED.value and any(row.approximate for row in self.rows):
            return climb(self, self.layout, solution.params, NOISY_ROWS)
        return solution

    @property
    def is_traced(self) -> bool:
        return is_traced(self.reduction.groups[0].blocks[0].weights)

    def followed(self, solution: Solution) -> Solution:
        """The result of a `search`, as a differentiable function of rows that are traced."""
        if not self.is_traced:
            return solution
        return follow(lambda params, _, data: data(params), partial(bread, flat=FLAT), self.stacked, solution)

    def _after_pilot(self, start: np.ndarray, rows: int) -> np.ndarray:
        blocks = int(np.clip(self.block_count // 20, _PILOT_BLOCKS, 4 * _PILOT_BLOCKS))
        pilot = climb(self.thinned(blocks), self.layout, start, _ROUGHLY * rows)
        if not pilot.converged:
            return start
        # What a subsample leaves undetermined may have run off to a plateau, from which no step leads back.
        lost = flat_directions(pilot.derivatives.hessian, FLAT * rows)
        start = pilot.params + lost @ (start - pilot.params)
        if lost.any() or not self._gradients_pay():
            return start
        cheap = with_secant_hessian(self._first_order, pilot.derivatives.hessian)
        return maximise_sum(cheap, start, None, _NEARLY * rows, max_steps=8, radius=1.0).params

    @property
    def _is_large(self) -> bool:
        return any(group.runs for group in self.reduction.groups)

    def _gradients_pay(self) -> bool:
        """Whether Hessians cost so much more than gradients that it is worth compiling those for each group."""
        costly = self.layout.size >= 24 or len(self.layout.indices) >= 4 * max(len(self.groups), 2)
        on_one_cpu = self._is_large and not (self.reduction.source or self.reduction.on_devices)
        return on_one_cpu and costly and self.block_count > 8 * _PILOT_BLOCKS

    def _first_order(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        packed = self._over_runs(assembler.block_gradient, params)
        return packed[0], packed[1:]

    def _rule_of(self, row: Row) -> dict[str, np.ndarray]:
        """Only a row with an integral gets the rule, so that no other need compile again for a finer one."""
        return self.rule if row.approximate else {}

    def _derivatives(self, params: np.ndarray) -> np.ndarray:
        if self._is_large:
            return self._over_runs(assembler.block_derivatives, params)

        def of_block(group: Group, place: int) -> Array:
            row, block = self.row(group.pattern), group.blocks[place]
            parts = self._fitting_the_cache(Run(block.sharing(self._rule_of(row)), len(block.weights), 1)).blocks()
            found = (block_derivatives(row, self.layout, params, part) for part in parts if part.weights.any())
            return group.factor * sum(found)

        return sum(self.reduction.map(of_block, self.counts), np.zeros(()))

    def _over_runs(self, function: Callable[..., Array], params: np.ndarray) -> np.ndarray:
        def of_run(group: Group, run: Run) -> np.ndarray:
            row = self.row(group.pattern)
            run = self._fitting_the_cache(run._replace(rows=run.rows.sharing(self._rule_of(row))))
            return group.factor * run_sum(function, row, self.layout, params, run)

        return sum(in_threads(of_run, [(group, run) for group in self.groups for run in group.runs]), np.zeros(()))

    def _fitting_the_cache(self, run: Run) -> Run:
        """A mixture differentiates each component in many directions, so it needs smaller blocks."""
        return run.in_eighths() if self.layout.wide and self.model.is_mixture else run

"""A Gibbs sampler for the joint model, whose chains run side by side under `vmap`.

A sweep draws the scores' regression from its conjugate law, and the outcome's parameters with the stretches from the
normal law of one Newton step. Then it proposes each variable's hidden values from their law given the row's other
variables and limits, and accepts them by the outcome's likelihood.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from censjax.core.arrays import Array
from censjax.core.imputation.model import Gaps, Problem, Slots, rows_log_likelihood
from censjax.core.imputation.outcome import next_params
from censjax.core.likelihood.families import Family
from censjax.core.likelihood.normal import truncated_quantile


class Chain(NamedTuple):
    """The scores and values (n, K), the outcome's parameters and the stretches, and the raw bits of a random key."""

    scores: Array
    values: Array
    params: Array
    key: Array


class Regression(NamedTuple):
    """The scores' means (n, K) and precision (K, K)."""

    means: Array
    precision: Array


class Run(NamedTuple):
    """Where some chains ended.

    Attributes:
        trace: (chains, sweeps, p + r) in each sweep, the means of the design's columns and the outcome's parameters.
        outcomes: (chains, n) a draw of the outcome in every row.
    """

    chains: Chain
    trace: Array
    outcomes: Array


@partial(jax.jit, static_argnums=(0, 1))
def run(family: Family, most: int, problem: Problem, chains: Chain, sweeps: Array) -> Run:
    """So many `sweeps`, which are at `most` as many as the trace has room for."""
    width = problem.whitener.shape[1]

    def of_chain(chain: Chain) -> Run:
        def step(turn: Array, state: tuple[Chain, Array]) -> tuple[Chain, Array]:
            chain, means = _sweep(family, problem, state[0])
            return chain, state[1].at[turn].set(jnp.append(means, chain.params[:width]))

        chain, trace = jax.lax.fori_loop(0, sweeps, step, (chain, jnp.zeros((most, len(problem.whitener) + width))))
        return Run(chain, trace, _outcomes(family, problem, chain))

    return jax.vmap(of_chain)(chains)


def _sweep(family: Family, problem: Problem, chain: Chain) -> tuple[Chain, Array]:
    key, *keys = jax.random.split(jax.random.wrap_key_data(chain.key, impl="threefry2x32"), 5)
    regression = _regression(problem, chain.scores, keys[0])
    params = next_params(family, problem, chain.values, chain.params, keys[1])
    values = _restretched(problem, chain.values, problem.parts(family, params - chain.params)[1])
    design = problem.design(values)
    state = chain.scores, values, design @ problem.parts(family, params)[0]
    for gaps, own in zip((problem.continuous, problem.binary), keys[2:], strict=True):
        if gaps is not None:
            update = partial(_update, family, problem, regression, params, gaps is problem.binary)
            state = jax.lax.scan(update, state, (gaps, jax.random.split(own, len(gaps.rows))))[0]
    return Chain(*state[:2], params, jax.random.key_data(key)), design.mean(axis=0)


def _regression(problem: Problem, scores: Array, key: Array) -> Regression:
    """A draw from the normal-Wishart posterior, under a prior that is worth about a row for each variable."""
    (count, width), keys = (scores.shape[1], problem.controls.shape[1]), jax.random.split(key, 3)
    columns, total = jnp.concatenate([problem.controls, scores], axis=1), problem.weights.sum()
    root = jnp.linalg.cholesky((columns.T * problem.weights) @ columns + jnp.eye(width + count))
    # Bartlett's decomposition of the Wishart law.
    chi = jnp.sqrt(jax.random.chisquare(keys[0], total + count + 1 - jnp.arange(count)))
    bartlett = jnp.tril(jax.random.normal(keys[1], (count, count)), -1) + jnp.diag(chi)
    half = solve_triangular(root[width:, width:].T, bartlett)
    noise = solve_triangular(bartlett.T, jax.random.normal(keys[2], (count, width))).T @ root[width:, width:].T
    slopes = solve_triangular(root[:width, :width].T, root[width:, :width].T + noise)
    return Regression(problem.controls @ slopes, half @ half.T)


def _restretched(problem: Problem, values: Array, change: Array) -> Array:
    """The values after the log stretches change by this much. Their scores stay where they are."""
    if (gaps := problem.continuous) is None:
        return values
    place, factors = (gaps.rows, gaps.variables[:, None]), jnp.exp(jnp.append(change, 0.0))[gaps.tails]
    return values.at[place].set(gaps.limits + factors * (values[place] - gaps.limits), mode="drop")


def _update(
    family: Family,
    problem: Problem,
    regression: Regression,
    params: Array,
    binary: bool,
    state: tuple[Array, Array, Array],
    turn: tuple[Gaps, Array],
) -> tuple[tuple[Array, Array, Array], None]:
    """A Metropolis step for one variable's hidden values. `state` holds the scores, the values and each row's index."""
    (scores, values, index), (gaps, key) = state, turn
    (coefficients, stretches, at), rows, j = problem.parts(family, params), gaps.rows, gaps.variables
    line, (share, threshold) = regression.precision[j], jax.random.uniform(key, (2, len(rows)), jnp.float32)
    mean, sd = scores[rows, j] - (scores[rows] - regression.means[rows]) @ line / line[j], line[j] ** -0.5
    score = mean + sd * truncated_quantile((gaps.low - mean) / sd, (gaps.high - mean) / sd, share + 2.0**-25)[0]
    if binary:
        value = 1.0 * (score > 0)
    else:
        stretch = jnp.exp(jnp.append(stretches, 0.0))[gaps.tails]
        value = gaps.limits + stretch * (gaps.margins.value(score) - gaps.limits)

    slots = Slots(*(part[gaps.columns] for part in problem.slots))
    before = values[rows[:, None, None], slots.variables]
    change = problem.factors(jnp.where(slots.variables == j, value[:, None, None], before), slots)
    change = (change - problem.factors(before, slots)) * problem.bases[rows[:, None], gaps.columns]
    moved = index[rows] + change @ coefficients.at[gaps.columns].get(mode="fill", fill_value=0.0)
    outcome = {name: column[..., rows] for name, column in problem.outcome.items()}
    gain = rows_log_likelihood(family, at, outcome, moved) - rows_log_likelihood(family, at, outcome, index[rows])
    taken = jnp.where(jnp.log(threshold) < gain, rows, len(index))
    scores, values = scores.at[taken, j].set(score, mode="drop"), values.at[taken, j].set(value, mode="drop")
    return (scores, values, index.at[taken].set(moved, mode="drop")), None


def _outcomes(family: Family, problem: Problem, chain: Chain) -> Array:
    (coefficients, _, at), outcome = problem.parts(family, chain.params), problem.outcome
    if family.is_time or "low" not in outcome:
        return outcome["y"]
    index, log_sd = problem.design(chain.values) @ coefficients + outcome["offset"], family.log_sd(at)
    shares = jax.random.uniform(jax.random.wrap_key_data(chain.key, impl="threefry2x32"), index.shape)
    if not family.censorable:
        return 1.0 * (shares < family.mean(index, log_sd))
    return jax.vmap(family.quantile, (0, 0, 0, None, 0))(outcome["low"], outcome["high"], index, log_sd, shares)

"""Runs the coverage benchmarks through `monte_carlo`. WORKERS=8 in the environment shares them among 8 processes."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import Any

import jax
import numpy as np
import pandas as pd

import censjax as cj
from censjax.simulate.program import replication_key

Draw = Callable[[int], Any]
"""Gives a replication's sample, from its number."""


def run(draw: Draw, estimators: Mapping[str, Callable], truth: Mapping[str, float], reps: int) -> cj.MonteCarlo:
    """The samples are drawn by NumPy, with seeds made from the number whose key `monte_carlo` passes."""
    with jax.enable_x64(True):
        keys = jax.random.key_data(jax.vmap(replication_key, (None, 0))(0, np.arange(max(reps, 2)))).tolist()
    numbers = {tuple(key): number for number, key in enumerate(keys)}

    def design(key: jax.Array) -> Any:
        return draw(numbers[tuple(jax.random.key_data(key).tolist())])

    return cj.monte_carlo(design, estimators, truth=truth, reps=reps, executor=_workers())


def figures(runs: cj.MonteCarlo, term: str) -> pd.DataFrame:
    """One row an estimator. In `coverage` a fit that failed counts as a miss."""
    table = runs.table(term)
    coverage = table["coverage_95"] * (1 - table["failed"] / runs.reps)
    return table.assign(coverage=coverage, mean_error=runs.errors(term).mean())


def measured(draw: Draw, measure: Callable[[Any], Sequence[float]], names: Sequence[str], reps: int) -> pd.DataFrame:
    """Any numbers that `measure` takes from a sample, with one row a replication. They are NaN where it raised."""
    runs = run(draw, {"": lambda sample: np.array(measure(sample), dtype=float)}, dict.fromkeys(names, 0.0), reps)
    return pd.DataFrame({name: runs.estimates(name)[""] for name in names})


def in_turn(draw: Callable[[np.random.Generator], Any], seed: Any) -> Draw:
    """For samples that follow each other in one generator's stream."""
    states = [np.random.default_rng(seed).bit_generator.state]

    def numbered(number: int) -> Any:
        rng = np.random.default_rng(0)
        for place in range(min(number, len(states) - 1), number + 1):
            rng.bit_generator.state = states[place]
            sample = draw(rng)
            states[place + 1 : place + 2] = [rng.bit_generator.state]
        return sample

    return numbered


@cache
def _workers() -> Executor | None:
    count = int(os.environ.get("WORKERS", "1"))
    return ProcessPoolExecutor(count, mp_context=get_context("spawn")) if count > 1 else None

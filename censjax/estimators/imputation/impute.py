"""`impute`: completed copies of censored and missing data, for any other tool to analyse."""

from numbers import Integral
from typing import Any, Unpack

import jax
import numpy as np
import pandas as pd

from censjax.core.arrays import to_numpy
from censjax.core.imputation.convergence import split_r_hat
from censjax.core.imputation.sampler import Chain, Run, run
from censjax.errors import ConvergenceError, DataError, OptionError
from censjax.estimators.imputation.problem import Layout
from censjax.inputs.censored.specification import ModelOptions
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.imputation.study import Study
from censjax.inputs.options import FitOptions, read_options
from censjax.results.imputations import Imputations
from censjax.runtime.devices import in_threads
from censjax.runtime.programs import Program
from censjax.runtime.progress import fitting

# So many chains run under one vmap, for at most so many sweeps between checks.
_LANES, _ROUND = 5, 100
_MOST_SWEEPS, _LEAST_SWEEPS = 2000, 8
# This allows a quarter of a chain about two independent draws, so its end is some eight of them from its start.
_MOST_R_HAT = 1.25
_run = Program(run, 2)


def impute(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    entry: str | None = None,
    copies: int = 20,
    seed: int = 0,
    sweeps: int | None = None,
    allow_unconverged: bool = False,
    **shared: Unpack[FitOptions],
) -> Imputations:
    """Fill the censored and missing values of a model's variables, in several copies of the data.

    Fit each copy with the markers left out, and combine the fits with `pool`.

    Args:
        formula: the model that you will fit, or one that contains it, with its markers as for `mle`.
        data: a pandas, polars or Arrow frame, or a dict of columns. The copies are pandas frames.
        family, entry: as for `mle`.
        copies: how many. Each comes from its own chain.
        seed: the same one gives the same copies.
        sweeps: how often each chain draws every hidden value. By default they go on until they have converged.
        allow_unconverged: return copies whose chains have not converged, instead of raising.
        shared: the options of every fit, such as `weights`, `cluster` and `strata`. See `help(censjax.FitOptions)`.
    """
    survey, missing_codes = read_options(impute, shared)
    for name, value, least in (("copies", copies, 1), ("seed", seed, 0), ("sweeps", sweeps, _LEAST_SWEEPS)):
        if not (isinstance(value, Integral) and value >= least) and (name, value) != ("sweeps", None):
            raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if survey.freq_weights is not None:
        raise OptionError("Rows that a count repeats would share their draws. Repeat them in the data instead.")
    options = ModelOptions(formula, family, offset=shared.get("offset"), entry=entry)
    study = Study(options, survey.table(data, missing_codes), caller_scope(), survey)
    if not any((variable.low < variable.high).any() for variable in study.variables):
        raise DataError("No regressor has a censored or missing value, so there is nothing to impute.")
    with fitting():
        layout = Layout(study, int(seed))
        last, r_hats, done = _sampled(layout, int(copies), sweeps and int(sweeps))
    convergence = _convergence(layout, r_hats)
    if not (converged := bool((r_hats <= _MOST_R_HAT).all())) and not allow_unconverged:
        worst = convergence["r_hat"].idxmax()
        raise ConvergenceError(
            f"After {done:,} sweeps the chains still disagree about {worst} (R-hat {convergence['r_hat'][worst]:.2f}). "
            "Ask for more sweeps=, or leave out a variable that is nearly always hidden. Pass allow_unconverged=True "
            "to see the copies."
        )
    rows = study.mask.account({"completed": study.mask.count})
    return Imputations(_frames(layout, last, data, int(copies)), convergence, converged, done, rows)


def _sampled(layout: Layout, copies: int, sweeps: int | None) -> tuple[Run, np.ndarray, int]:
    """The chains' last round, the ratio of each quantity that they trace, and the number of sweeps."""

    def advanced(chains: Chain | range, count: int) -> Run:
        started = layout.started(chains) if isinstance(chains, range) else chains
        return to_numpy(_run(layout.study.family, _ROUND, layout.problem, started, np.asarray(count)))

    batches: list[Any] = [range(first, first + _LANES) for first in range(0, copies, _LANES)]
    traces, done = [], 0
    while True:
        count = min(_ROUND, (sweeps or _MOST_SWEEPS) - done)
        runs = list(in_threads(advanced, [(batch, count) for batch in batches]))
        last = jax.tree.map(lambda *parts: np.concatenate(parts), *runs)
        batches, done = [own.chains for own in runs], done + count
        traces.append(last.trace[:, :count])
        r_hats = split_r_hat(np.concatenate(traces, axis=1))
        if not np.isfinite(last.chains.values).all() or not np.isfinite(r_hats).all():
            raise ConvergenceError("The sampler's draws are not finite. Look for extreme values in the data.")
        if done == (sweeps or _MOST_SWEEPS) or (not sweeps and (r_hats <= _MOST_R_HAT).all()):
            return last, r_hats, done


def _convergence(layout: Layout, r_hats: np.ndarray) -> pd.DataFrame:
    study, lines, slots = layout.study, {}, layout.problem.slots
    by_column, by_parameter = np.split(r_hats, [len(study.design)])
    for _, places in study.columns:
        name, low, high, binary, _ = study.variables[places[0]]
        scale = "categories" if binary else "log" if layout.scored[places[0]].scale.logged else "as written"
        lines[name] = np.count_nonzero(low < high), scale, by_column[slots.holding(places[0])].max()
    filled = np.count_nonzero(study.y.hidden) * (study.outcome is not None)
    lines[study.outcome_name] = filled, "outcome", by_parameter.max()
    return pd.DataFrame.from_dict(lines, orient="index", columns=["imputed", "scale", "r_hat"])


def _frames(layout: Layout, last: Run, data: Any, copies: int) -> list[pd.DataFrame]:
    study, table, (centre, spread) = layout.study, layout.study.table, layout.y_units
    draws = [own.scale.from_units(last.chains.values[:copies, :, j]) for j, own in enumerate(layout.scored)]
    tasks = [(column, [draws[j] for j in places]) for column, places in study.columns]
    tasks += [(study.outcome, [centre + spread * last.outcomes[:copies]])] if study.outcome else []
    filled = {name: own for column, values in tasks for name, own in column.fill(values).items()}
    if not isinstance(data, pd.DataFrame):
        data = pd.DataFrame({name: table.stored(name).array for name in table.names}, index=table.index)
    labels = {str(label): label for label in data.columns}
    frames = [data.copy() for _ in range(copies)]
    for name, columns in filled.items():
        for frame, column in zip(frames, columns, strict=True):
            frame[labels[name]] = column
    return frames

"""`describe`: a paper's first table, with detection frequencies and percentiles by group."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy import special

from censjax.core.inference.distributions import critical_value
from censjax.core.inference.kaplan_meier import StepLaw, reverse_kaplan_meier
from censjax.core.inference.sandwich import meat
from censjax.errors import DataError, OptionError
from censjax.inputs.censored.alone import Variable, listed_variables, read_alone
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.limits import check_level_count
from censjax.inputs.options import FitOptions, read_options
from censjax.inputs.table import Table
from censjax.inputs.text import label_of
from censjax.results.description import ABOVE, DETECTED, EVERYONE, Description


def describe(
    variables: str,
    data: Any,
    *,
    by: str | Sequence[str] | None = None,
    percentiles: Sequence[float] = (25, 50, 75, 95),
    intervals: bool = False,
    alpha: float = 0.05,
    digits: int = 3,
    **shared: Unpack[FitOptions],
) -> Description:
    """Tabulate how often each variable was detected, and its percentiles, for all rows and by group.

    The percentiles are Kaplan and Meier's, reversed for lower limits, and so hold when limits differ by row. Each
    variable uses all the rows that have it.

    Args:
        variables: a sum such as "cens(lead, lower=lod) + cens(income, upper=5) + age".
        data: a pandas, polars or Arrow frame, or a dict of columns.
        by: a column whose values are the groups, or a list of columns to take in turn.
        percentiles: each between 0 and 100.
        intervals: print each figure's interval beside it. `tidy()` has them in any case.
        alpha: one minus the level of the intervals.
        digits: the significant digits of the printed percentiles.
        shared: the options of every fit, such as `weights`, `cluster` and `strata`.
    """
    options, missing_codes = read_options(describe, shared)
    levels = np.atleast_1d(percentiles).tolist()
    if not all(isinstance(level, Real) and 1 <= float(level) < 100 for level in levels):
        raise OptionError(f"percentiles must be at least 1 and below 100, as 50 is for the median: {percentiles!r}.")
    if digits not in range(1, 16):
        raise OptionError(f"digits must be a whole number from 1 to 15, not {digits!r}.")
    table, scope, lines, notes = options.table(data, missing_codes), caller_scope(), [], dict[str, None]()
    groups = [(EVERYONE, np.ones(table.rows, dtype=bool)), *_groups(table, by)]
    for term in listed_variables(variables):
        variable = read_alone(term, table, options, scope)
        notes |= dict.fromkeys(variable.notes)
        for group, members in groups:
            if (rows := members[variable.survey.kept]).any():
                about = {"variable": variable.name, "group": group, "rows": int(rows.sum())}
                lines += [
                    about | line for line in (*_shares(variable, rows, alpha), *_ranks(variable, rows, levels, alpha))
                ]
    frame = pd.DataFrame(lines).set_index(["variable", "group", "statistic"])
    weighted = [f"Weighted by {options.weights}."] * (options.weights is not None)
    return Description.of(frame, alpha if intervals else None, int(digits), (*weighted, *notes))


def _groups(table: Table, by: str | Sequence[str] | None) -> Iterator[tuple[str, np.ndarray]]:
    names: Any = () if by is None else by if isinstance(by, list | tuple) else [by]
    for name in names:
        column = pd.Categorical(table.values(name, labels=True))
        check_level_count(len(column.categories), name)
        yield from (
            (f"{name} = {label_of(level)}", column.codes == code) for code, level in enumerate(column.categories)
        )


def _error(variable: Variable, rows: np.ndarray, influence: np.ndarray) -> np.ndarray:
    """Those (m,) of some figures of a group, from its rows' influence. The other rows stay in the design."""
    everyone = np.zeros((len(influence), len(rows)))
    everyone[:, rows] = influence
    return np.sqrt(np.maximum(np.diagonal(meat([(everyone, slice(None))], variable.survey.clusters)), 0.0))


def _shares(variable: Variable, rows: np.ndarray, alpha: float) -> Iterator[dict[str, Any]]:
    """Each interval is symmetric in the log odds."""
    weights, side = variable.survey.weights[rows] / variable.survey.weights[rows].sum(), variable.side[rows]
    kinds = {DETECTED: side >= 0} | ({ABOVE: side > 0} if (variable.side > 0).any() else {})
    for statistic, chosen in kinds.items():
        share, ends = 1.0 if chosen.all() else weights @ chosen, np.full(2, np.nan)
        if 0 < share < 1:
            (error,) = _error(variable, rows, (weights * (chosen - share))[None])
            margin = critical_value(alpha, variable.survey.df) * error / (share * (1 - share))
            ends = special.expit(special.logit(share) + np.array([-margin, margin]))
        yield {"statistic": statistic, "estimate": share, "conf_low": ends[0], "conf_high": ends[1]}


def _ranks(variable: Variable, rows: np.ndarray, levels: list[float], alpha: float) -> Iterator[dict[str, Any]]:
    """The percentiles, with Woodruff's intervals: those of the chance below each, carried back through the law."""
    values, side = variable.recorded.value[rows], variable.recorded.side[rows]
    law, critical = (
        _law(variable.name, values, side, variable.survey.weights[rows]),
        critical_value(alpha, variable.survey.df),
    )
    measured, limits = values[side == 0], {}
    for end, name in ((-1, "lower_limit"), (1, "upper_limit")):
        # What the law cannot place lies beyond the limits that no measured value passes.
        outer = end * values[(side == end) & (end * values >= np.max(end * measured, initial=-np.inf))]
        limits[name] = end * outer.min() if len(outer) else np.nan
    for level in dict.fromkeys(levels):
        place = law.place(level / 100)
        margin = critical * _error(variable, rows, np.array([law.influence(place), law.influence(place + 1)])).max()
        low, high = level / 100 - margin, level / 100 + margin
        ends = law.points[law.place(low)] if low > 0 else -np.inf, law.points[law.place(high)] if high <= 1 else np.inf
        yield {
            "statistic": f"P{level:g}",
            "estimate": law.points[place],
            "conf_low": ends[0],
            "conf_high": ends[1],
        } | limits


def _law(name: str, values: np.ndarray, side: np.ndarray, weights: np.ndarray) -> StepLaw:
    """Limits on one side may differ by row. Those on the other must lie past every other row, as a top code does."""
    for sign in (1, -1):
        own, past = sign * values, sign * side > 0
        if own[past].min(initial=np.inf) >= own[~past].max(initial=-np.inf):
            law = reverse_kaplan_meier(np.where(past, np.inf, own), sign * side < 0, weights)
            return law if sign > 0 else law.mirrored()
    raise DataError(
        f"Both the lower and the upper limits of {name} lie among its measured values, and Kaplan and Meier's "
        "percentiles allow that on one side only. Censor every row at the lowest upper limit."
    )

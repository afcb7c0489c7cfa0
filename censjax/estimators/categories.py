"""`exposure_categories`: groups of an exposure, with the non-detects as the reference."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd

from censjax.core.inference.kaplan_meier import reverse_kaplan_meier
from censjax.errors import DataError, FormulaError, OptionError
from censjax.inputs.censored.alone import Variable, listed_variables, read_alone
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.limits import MAX_LEVELS
from censjax.inputs.options import FitOptions, read_options
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table


def exposure_categories(
    variable: str,
    data: Any,
    *,
    groups: int | Sequence[float] = 3,
    limit: float | str | None = None,
    **shared: Unpack[FitOptions],
) -> pd.Series:
    """A categorical column whose first level, which a formula takes for the reference, holds the non-detects.

    If limits differ by row, a non-detect may exceed another row's measured value. So the reference is every row below
    one common limit, measured or not.

    Args:
        variable: such as "cens(lead, lower=lod)".
        data: a pandas, polars or Arrow frame, or a dict of columns.
        groups: how many equal groups to make of the detected rows, or a list of the values that part them. A group
            holds its upper end. Ties can leave fewer groups.
        limit: the common limit. By default it is the highest of any non-detect. A non-detect with a higher limit than
            this has no known category, and is left blank. "own" makes the non-detects the reference, whatever
            their limits, as many studies do.
        shared: `weights` and `subset` say whose values the groups divide equally. Every row gets its category.
    """
    (options, missing_codes), scope = read_options(exposure_categories, shared), caller_scope()
    term, *others = listed_variables(variable)
    if others:
        raise FormulaError(f"exposure_categories takes one variable, and {variable!r} has {1 + len(others)}.")
    everyone = read_alone(term, table := Table(data, missing_codes), SurveyOptions(), scope)
    name, (values, side, *_) = everyone.name, everyone.recorded
    if not (side < 0).any():
        raise DataError(f"No row of {name} lies below a limit, so there is no reference group. Use pandas.qcut.")
    floor, ceiling = _reference(values, side, limit)
    if isinstance(groups, int | np.integer) and 0 < groups < MAX_LEVELS:
        cuts = _equal_groups(read_alone(term, options.table(data, missing_codes), options, scope), floor, int(groups))
    else:
        cuts = np.asarray(groups)
        if cuts.ndim != 1 or cuts.dtype.kind not in "fiu" or not (np.diff(np.r_[floor, cuts, np.inf]) > 0).all():
            raise OptionError(f"groups must be a count, or rising values above {floor:g}, not {groups!r}.")

    reference = np.where(side < 0, values <= ceiling, values < floor)
    codes = np.where(reference, 0, 1 + np.searchsorted(cuts, values))
    unknown = ((side < 0) & ~reference) | ((side > 0) & (codes <= len(cuts)))
    whole = np.full(table.rows, -1)
    whole[everyone.survey.kept] = np.where(unknown, -1, codes)
    labels = _labels(floor, cuts, plain=np.array_equal(reference, side < 0))
    return pd.Series(pd.Categorical.from_codes(whole, labels, ordered=True), index=table.index, name=name)


def _reference(values: np.ndarray, side: np.ndarray, limit: Any) -> tuple[float, float]:
    """The reference holds the measured values below the first number, and the limits up to the second."""
    limits = values[side < 0]
    if isinstance(limit, str) and limit == "own":
        return float(values[side >= 0].min(initial=limits.max())), np.inf
    if limit is not None and not (isinstance(limit, Real) and limits.min() <= float(limit) < np.inf):
        raise OptionError(f'limit must be "own", or a number no lower than {limits.min():g}, the lowest limit.')
    common = float(limits.max() if limit is None else limit)
    return common, common


def _equal_groups(variable: Variable, floor: float, groups: int) -> np.ndarray:
    values, side, *_ = variable.recorded
    if not (detected := (side >= 0) & (values >= floor)).any():
        raise DataError(f"No row of {variable.name} is detected at {floor:g} or above, so there is nothing to divide.")
    law = reverse_kaplan_meier(values[detected], side[detected] < 0, variable.survey.weights[detected])
    cuts = np.unique([law.points[law.place(part / groups)] for part in range(1, groups)])
    return cuts[cuts < law.points[-1]]


def _labels(limit: float, cuts: np.ndarray, plain: bool) -> list[str]:
    """With as few digits as tell the ends apart. `plain` says that the reference is the non-detects and no others."""
    for digits in range(4, 18):
        ends = [np.format_float_positional(end, digits, fractional=False, trim="-") for end in (limit, *cuts)]
        if len(set(ends)) == len({limit, *cuts}):
            break
    top = f"above {ends[-1]}" if len(cuts) else "detected" if plain else f"{ends[0]} or above"
    return ["not detected" if plain else f"below {ends[0]}", *(f"{a} to {b}" for a, b in pairwise(ends)), top]

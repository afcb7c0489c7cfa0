"""Finds what a sample cannot determine: redundant columns, separated rows and coefficients with no information."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from censjax.errors import DataError, IdentificationError
from censjax.inputs.censored.gathering import Moments, ShortColumns
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.specification import Specification
from censjax.inputs.censored.variables import no_scale
from censjax.inputs.rank import compress_columns, redundancy_note, redundant, relation_gap

Names = dict[str, tuple[str, ...]]
"""The columns of each equation."""

_TITLES = {
    "gamma": "",
    "theta": "the regressor's equation",
    "eta": "the censoring equation",
    "log_sigma_e": "the error's variance",
    "log_sigma_v": "the regressor's variance",
}


class Separation(NamedTuple):
    """Some rows (n,) that a column singles out, and in which `what` has only one result."""

    column: str
    rows: np.ndarray
    what: str


def check_counts(specification: Specification, data: Observations, moments: Moments) -> None:
    needed = max(len(specification.shapes.order), len(data.equations.get("theta", ())))
    if moments.rows <= needed:
        raise DataError(f"There are too few rows: {moments.rows}, for an equation with {needed} coefficients.")
    for name, (seen, *_) in zip(specification.regressors, moments.kinds, strict=False):
        if specification.limits_only and seen <= needed:
            if not seen:
                raise DataError(f"Every row of {name!r} is censored, so its coefficient cannot be estimated.")
            raise DataError(
                f"There are too few rows: {name!r} is seen in {seen}, and an equation has {needed} coefficients."
            )
    if not data.y.hidden.any() and np.ptp(data.y.value) == 0:
        raise DataError(f"The outcome {data.names[-1]!r} is {data.y.value[0]:g} in every row.")


def without_redundant(data: Observations, everyone: ShortColumns, named: Collection[str]) -> tuple[Names, list[str]]:
    """The columns to keep, and notes on the others that have not been `named` already."""
    kept, notes, found = {}, [], dict[tuple[str, ...], list[str]]()
    inherited = {name for key, design in data.equations.items() if key.startswith(("gamma", "beta")) for name in design}
    for equation, design in data.equations.items():
        if (names := tuple(design)) not in found and equation in _TITLES:
            found[names] = redundant(everyone.named(names), everyone.one)
        dropped = found[names] if equation in _TITLES else []
        kept[equation] = tuple(name for name in names if name not in dropped)
        if own := [name for name in dropped if name not in named and (equation == "gamma" or name not in inherited)]:
            notes.append(redundancy_note(own, _TITLES[equation]))
    return kept, notes


def separations(
    specification: Specification,
    data: Observations,
    names: Names,
    short: Mapping,
    moments: Moments,
    among_complete: bool,
) -> Iterator[Separation]:
    """The columns whose coefficients would run off to infinity, or of which the fitted rows say nothing."""

    def candidates(equation: str, subset: str | int, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        design = {name: data.equations[equation][name] for name in names[equation]}
        for name in redundant(short[subset].named(names[equation]), short[subset].one):
            yield name, relation_gap(name, design, rows)

    distinct = {names[e]: e for e in ("log_sigma_v", "theta", "log_sigma_e", "gamma") if e in names}
    for columns, equation in distinct.items() if moments.complete_rows < moments.rows else ():
        if moments.complete_rows <= len(columns):
            continue
        for name, gap in candidates(equation, "complete", data.complete):
            rows, needed = gap != 0, among_complete and equation in ("gamma", "log_sigma_e")
            if needed or any((x.side[rows] != 0).all() for x in data.variables[:-1]):
                if not rows.any() or (rows == ~data.complete).all():
                    raise _perfect(name, "censoring")
                yield Separation(name, rows, "censoring")
    fitted, pulls = data.complete | (not among_complete), specification.family.pull(data.y)
    for side in (-1, 1):
        if (pulls == side).any() and short[side].one.any():
            for name, gap in candidates("gamma", side, fitted & (pulls != side)):
                if np.ptp(np.sign(gap[fitted])) == 1:
                    if (gap[fitted & (pulls == side)] != 0).all():
                        raise _perfect(name, "the outcome")
                    yield Separation(name, gap != 0, "the outcome")


def check_identified(
    specification: Specification, data: Observations, names: Names, short: Mapping, moments: Moments
) -> None:
    everyone, count = short["all"], specification.count
    instruments = [name for name in data.instruments if name in names["theta"]]
    if len(instruments) < len(specification.endogenous):
        raise IdentificationError(
            f"There are {len(specification.endogenous)} endogenous regressors, but only {len(instruments)} instruments "
            "that are not linear combinations of the other regressors."
        )
    for j in (j for j in specification.markers if not moments.kinds[j, :2].any()):
        variable, design = data.variables[j], data.equations["theta" if j < count else "gamma"]
        if "" in redundant(*compress_columns(design | {"": variable.value}, data.survey.weights * ~variable.missing)):
            raise no_scale(data.names[j], "a threshold, which the other regressors determine,")

    # With limits alone, only the exact values give a regressor its scale.
    shown = short["complete"] if specification.limits_only and count == 1 else everyone
    guesses = {f" {name}": values for name, values in zip(specification.regressors, shown.features[1:], strict=False)}
    outcome = shown.named(names["gamma"]) | shown.terms
    for columns, own in ((outcome, shown.terms), (shown.named(names.get("theta", ())) | guesses, guesses)):
        for name in (name for name in redundant(columns, shown.one) if name in own):
            hint = ' Give a cr() spline constraints="center".' if "cr(" in name else ""
            raise IdentificationError(
                f"The coefficient of {name.strip()!r} is not identified: as it is recorded, it is constant or a "
                f"linear combination of the other regressors.{hint}"
            )
    shown = short["complete"] if moments.complete_rows > 2 * len(outcome) else shown
    with_outcome = shown.named(names["gamma"]) | shown.terms | {"": shown.y}
    if specification.family.has_units and "" in redundant(with_outcome, shown.one):
        raise DataError(f"The regressors fit {data.names[-1]!r} exactly, so the likelihood has no maximum.")


def why_no_complete_cases(endogenous: Sequence[int], names: Names, complete: ShortColumns, rows: int) -> str | None:
    """Why complete cases cannot be fitted or are inconsistent, if that is so."""
    design = complete.named(names["gamma"]) | complete.terms
    if endogenous:
        return "complete cases are inconsistent with an endogenous regressor"
    if rows <= len(design):
        return f"only {rows} rows show every regressor" if rows else "no row shows every regressor"
    lost = redundant(design, complete.one)
    return f"{lost[-1]} does not vary on its own among complete cases" if lost else None


def _perfect(name: str, what: str) -> IdentificationError:
    return IdentificationError(
        f"{name!r} predicts {what} perfectly, so its coefficient has no finite estimate. Remove it from the model."
    )

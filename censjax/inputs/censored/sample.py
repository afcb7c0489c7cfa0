"""A censored regression that has been checked, scaled and packed into blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from censjax.core.likelihood.integrals import integration_rule
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.scaling import Columns, Scaling
from censjax.core.likelihood.search import NEVER_CENSORED
from censjax.inputs.censored import identification
from censjax.inputs.censored.gathering import Moments, SortedRows
from censjax.inputs.censored.identification import Names, Separation
from censjax.inputs.censored.incidental import bias_notes, require_large_groups
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.specification import Selection, Shapes, Specification
from censjax.inputs.formula.design import NamedColumns
from censjax.inputs.rows import Censored, RowAccount
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table
from censjax.runtime.likelihood import Likelihood
from censjax.runtime.reduction import Group, Reduction

# Complete cases that are fewer than both of these have a sandwich too unsteady for the default.
_ROWS_PER_COEFFICIENT = 5
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Sample:
    """All that a fit needs.

    Attributes:
        data: the rows in the data's units. If they are streamed or spread over hosts, these are a subsample.
        model: with the normal law.
        names: the columns of each equation, without the redundant ones.
        everyone: short columns with the cross-products of all rows.
        start: starting values by index.
        unanchored: why complete cases cannot be fitted or are inconsistent, or None.
        separated: the table's rows that were dropped for separation, with the causes.
        on_complete: whether the scaling, and whether the start, comes from the complete rows alone.
        fitted: if the rows are traced, the sample whose fit they repeat.
    """

    specification: Specification
    data: Observations
    model: Model
    names: Names
    moments: Moments
    everyone: Columns
    scaling: Scaling
    start: dict[str, np.ndarray]
    unanchored: str | None
    reduction: Reduction
    separated: tuple[tuple[str, np.ndarray], ...] = ()
    on_complete: tuple[bool, bool] = (False, False)
    fitted: "Sample | None" = None

    @property
    def order(self) -> tuple[str, ...]:
        """The outcome equation's coefficient names, as the user sees them."""
        known = set(self.coefficient_names) - (set() if self.model.family.has_intercept else {"Intercept"})
        return tuple(name for name in self.specification.shapes.order if name in known)

    @property
    def interest(self) -> list[str]:
        """Those of them that hold a censored or endogenous regressor."""
        return [name for name in self.order if name not in self.names["gamma"]]

    @property
    def coefficient_names(self) -> list[str]:
        """In the order of the parameters."""
        return [*self.names["gamma"], *(name for names in self.specification.shapes.names for name in names.values())]

    @property
    def held(self) -> tuple[str, ...]:
        """The last columns of γ's design, which control for limits that differ by row."""
        return tuple(name for name in self.names["gamma"] if name in self.data.held)

    @property
    def complete_account(self) -> RowAccount:
        """That of a fit which drops the rows that hide a regressor."""
        rows, moments = self.data.rows, self.moments
        seen, complete = rows.used.get("seen", 0), moments.complete_rows
        if complete == moments.rows:
            return rows
        if complete == seen:
            left_out = [(fate, count) for fate, count in rows.used.items() if fate != "seen"]
            return RowAccount((("seen", seen),), (*rows.dropped.items(), *left_out))
        hidden = Censored("censored at a limit of a regressor, or missing there"), moments.rows - complete
        used = ("seen", seen), (Censored("censored in the outcome only"), complete - seen)
        return RowAccount(used, (*rows.dropped.items(), hidden))

    @property
    def few_complete_rows(self) -> bool:
        return are_few(self.moments.complete_rows, self.moments.rows, self.specification)

    def design(self, equation: str) -> NamedColumns:
        return {name: self.data.equations[equation][name] for name in self.names[equation]}

    def recorded_design(self) -> NamedColumns:
        """The outcome's regressors, with limits and the middles of brackets taken for true values."""
        shapes, columns, x = self.specification.shapes, self.design("gamma"), self.data.variables[:-1]
        if self.model.plain:
            columns[self.interest[0]] = x[0].value
        else:
            columns |= shapes.columns([own.value for own in x], self.data.equations)
        return {name: columns[name] for name in self.order}

    def likelihood(self, model: Model, points: int = 32, seed: int = 0) -> Likelihood:
        return Likelihood(model, model.layout(self.scaling.widths), self.reduction, integration_rule(points, 0, seed))

    @property
    def shared(self) -> dict[str, np.ndarray]:
        """The columns that are the same in every row."""
        knots, fixed = self.specification.shapes.knots, self.specification.options.independent
        shared = {"knots": knots} if len(knots) else {}
        if fixed:
            shared[f"eta_{fixed[0]}"] = np.minimum(-special.ndtri(fixed[1]), NEVER_CENSORED)
        return shared

    def pack(self, rows: SortedRows) -> tuple[Group, ...]:
        """Any rows of this model, in its internal units."""
        return rows.pack({key: self.names[key] for key in self.everyone.designs}, self.scaling, self.shared)


def scaled(
    model: Model, shapes: Shapes, everyone: Columns, complete: Columns, on_complete: tuple[bool, bool], seen: np.ndarray
) -> tuple[Scaling, dict[str, np.ndarray]]:
    """The internal units and the starting values. `seen` is the share of each variable's values that are."""
    fitted, shown = (complete if only else everyone for only in on_complete)
    scaling = Scaling.of(model, fitted, everyone, shapes.matrix, shapes.centre[:-1], shapes.spread[:-1])
    return scaling, scaling.starting_values(model, shown, everyone, seen)


def are_few(complete: int, rows: int, specification: Specification) -> bool:
    return complete < min(_ROWS_PER_COEFFICIENT * len(specification.shapes.order), _LEAST_SHARE * rows)


def fits_complete_cases(dist: str, complete: int, rows: int, specification: Specification) -> bool:
    """Whether a fit with this `dist` is likely to use only the rows that show every regressor."""
    possible = complete > len(specification.shapes.order) and not specification.endogenous
    return possible and (dist == "free" or (dist == "auto" and not are_few(complete, rows, specification)))


def model_of(specification: Specification, names: Names) -> Model:
    """Equations with the same columns share one design."""
    shapes = specification.shapes
    relative = () if specification.family.has_units else ("log_sigma_e",)
    varying = {
        key: own for key, own in names.items() if own != ("Intercept",) or not key.startswith(("beta", *relative))
    }
    first = {own: key for key, own in reversed(varying.items()) if key not in relative}
    equations = tuple((key, key if key in relative else first[own]) for key, own in varying.items())
    model = Model(specification.family, specification.count, len(shapes.names), equations, basis=shapes.basis)
    bare = specification.count == 1 and shapes.names == ({"Intercept": specification.regressors[0]},)
    hidden: dict = {"mixed": specification.mixed, "limits_only": specification.limits_only}
    return replace(model, endogenous=specification.endogenous, bare=bare, **hidden)


def assemble(
    specification: Specification,
    data: Observations,
    dist: str,
    measure: Callable[[SortedRows, bool], Moments] = SortedRows.moments,
    counts: tuple[int, int] | None = None,
    named: Sequence[str] = (),
) -> Sample | Separation:
    """Check and scale some rows, unless a column separates some of them.

    Args:
        measure, counts: give the moments, and the complete and all rows, of a larger sample than `data`.
        named: columns whose loss has been noted already.
    """
    counts = counts or (int(data.complete.sum()), len(data.complete))
    among_complete = fits_complete_cases(dist, *counts, specification)
    require_large_groups(specification, data, counts[not among_complete], "free" if among_complete else "normal")
    rows = SortedRows(specification, data, model_of(specification, {}))
    moments = measure(rows, among_complete)
    identification.check_counts(specification, data, moments)
    short = {key: rows.short_columns(factor) for key, factor in moments.factors.items()}
    names, notes = identification.without_redundant(data, short["all"], (*named, *data.held))
    for separation in identification.separations(specification, data, names, short, moments, among_complete):
        return separation
    identification.check_identified(specification, data, names, short, moments)
    unanchored = identification.why_no_complete_cases(
        specification.endogenous, names, short["complete"], moments.complete_rows
    )

    model, shapes = model_of(specification, names), specification.shapes
    everyone, complete = (
        short[key].columns({key: names[key] for _, key in model.equations}) for key in ("all", "complete")
    )
    enough = among_complete or not are_few(moments.complete_rows, moments.rows, specification)
    on_complete = among_complete and not unanchored, enough and not unanchored
    scaling, start = scaled(model, shapes, everyone, complete, on_complete, moments.kinds[:, 0] / moments.rows)
    data = replace(data, notes=(*data.notes, *notes, *bias_notes(specification, counts[not among_complete])))
    sample = Sample(specification, data, model, names, moments, everyone, scaling, start, unanchored, Reduction(()))
    return replace(sample, reduction=Reduction(sample.pack(rows)), on_complete=on_complete)


def prepare(
    specification: Specification, table: Table, survey: SurveyOptions, dist: str, separated: tuple = ()
) -> tuple[Sample, Selection]:
    """A sample in memory, without the rows that a column separates."""
    columns, notes = list[str](), list[str]()
    while True:
        selection = specification.select(table, survey)
        for cause, rows in separated:
            selection.mask.drop(rows, cause)
        found = assemble(specification, specification.encode(selection), dist, named=columns)
        if isinstance(found, Sample):
            data = replace(found.data, notes=(*notes, *found.data.notes))
            return replace(found, data=data, separated=separated), selection
        cause = f"{_label(found, selection)} predicts {found.what} perfectly"
        rows = selection.mask.keep.copy()
        rows[rows.copy()] = found.rows
        separated += ((cause, rows),)
        notes, columns = [*notes, f"{cause}, so the rows that it singles out are dropped."], [*columns, found.column]
        specification = specification.restarted()


def _label(found: Separation, selection: Selection) -> str:
    """The level that the rows make up, since a reference level has no column of its own."""
    for name, column in selection.mask.select_all(selection.columns).items():
        level = column[np.argmax(found.rows)]
        if name != found.column and np.array_equal(column == level, found.rows):
            return f"{name} = {level}" if isinstance(column, pd.Categorical) else f"{name} = {level:g}"
    return found.column

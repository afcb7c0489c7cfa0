"""From a formula to a linear conditional-moment model, in which endogenous variables may be missing."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from censjax.core.arrays import namespace
from censjax.core.solve.linear import regress, whitener
from censjax.errors import DataError, FormulaError, IdentificationError
from censjax.inputs.binary import binary_outcome_notes
from censjax.inputs.formula.design import NamedColumns, join, needed, require_moderate
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.expressions import Expression, Scope
from censjax.inputs.formula.syntax import Formula, Terms, expressions
from censjax.inputs.moments.basis import mixed
from censjax.inputs.moments.conditioning import FEW_VALUES, Conditioning
from censjax.inputs.moments.data import MomentData, MomentRows
from censjax.inputs.rank import compress_columns, redundancy_note, redundant, singled_out
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Column, MissingCodes, Table, take

# No column can have this name, since backticks quote names.
_OUTCOME = "`"
_FEW_INSTRUMENTS = (
    "There are fewer instruments than endogenous regressors. The coefficients are identified only if those "
    "regressors' means curve differently with the exogenous variables."
)


@dataclass(frozen=True)
class LinearModel:
    """E[y - regressors'β | X] = 0. A column with missing values holds 0 on every incomplete row.

    Attributes:
        endogenous: the names of those regressors.
        controls, excluded: the exogenous regressors, and the instruments that add to them.
        control_variables: the conditioning variables behind the controls.
        control_whitener: (k, k) makes the controls orthonormal on the complete rows.
        has_constant: whether the controls span a constant.
        incomplete: the columns that have missing values, the outcome perhaps among them.
        variables: the raw columns behind the regressors.
        text, missing_codes: the formula and that option, as they were given.
        conditioning: the expression of each exogenous conditioning variable.
        offset, jacobian, scale: with β = offset + jacobian @ θ, the residual over `scale` is well conditioned in θ.
    """

    formula: Formula
    encoder: Encoder
    outcome: str
    y: np.ndarray
    regressors: NamedColumns
    endogenous: tuple[str, ...]
    controls: NamedColumns
    excluded: NamedColumns
    control_variables: frozenset[str]
    control_whitener: np.ndarray
    has_constant: bool
    incomplete: NamedColumns
    variables: dict[str, Column]
    conditioning: dict[str, Expression]
    offset: np.ndarray
    jacobian: np.ndarray
    scale: float
    text: str = ""
    missing_codes: MissingCodes = None

    @property
    def targets(self) -> np.ndarray:
        """(t, n) the columns that have missing values."""
        return namespace(self.y).array(list(self.incomplete.values()))

    def residuals(self, params: np.ndarray) -> np.ndarray:
        """(n,) over `scale`, at the internal parameters θ."""
        coefficients = namespace(params).append(1.0, -self.offset - self.jacobian @ params) / self.scale
        return mixed(coefficients[None], [self.y, *self.regressors.values()], len(self.y))[0]

    def internal_columns(self) -> np.ndarray:
        """(1 + p, n) the outcome and regressors whose residual at θ is the model's, over `scale`."""
        mix = np.block([[1.0, -self.offset], [np.zeros((len(self.offset), 1)), self.jacobian.T]]) / self.scale
        return mixed(mix, [self.y, *self.regressors.values()], len(self.y))


def read_linear_model(
    formula: Formula,
    table: Table,
    scope: Scope,
    auxiliary: Sequence[str] | str | None,
    survey: SurveyOptions,
    keep_missing: bool,
    narrowed: Callable[[RowMask], RowMask] = lambda mask: mask,
) -> tuple[LinearModel, MomentData]:
    """The formula's effects are left to the caller, whose `narrowed` may drop more rows for them."""
    if not formula.regressors:
        raise FormulaError("The formula has no regressor.")
    encoder = Encoder(scope)
    raw, required, modelled = raw_columns(formula, encoder, table)
    rows = MomentRows(table, required, modelled, auxiliary, survey, keep_missing)
    rows.mask = narrowed(rows.mask)
    while (read := _read(formula, raw, rows, table, encoder.restarted())) is None:
        pass
    return replace(read[0], text=formula.text, missing_codes=table.missing_codes), read[1]


def raw_columns(formula: Formula, encoder: Encoder, table: Table) -> tuple[dict[str, Column], ...]:
    """All that the formula reads, then the columns that a row must have, and then those whose gaps can be modelled."""
    exogenous = encoder.read(formula.exogenous + formula.instruments, table, None)
    by_term = {term: encoder.read([term], table, None) for term in (formula.outcome, *formula.endogenous)}
    for term, variables in by_term.items():
        if variables.keys() <= exogenous.keys():
            role = "the outcome" if term == formula.outcome else "endogenous"
            raise FormulaError(
                f"{term} is {role}, so it cannot also appear among the exogenous regressors or instruments. "
                "Put every term of an endogenous variable inside the brackets."
            )
    endogenous = {
        name: column for columns in by_term.values() for name, column in columns.items() if name not in exogenous
    }
    required = needed(formula.exogenous + formula.instruments, exogenous)
    modelled = needed((formula.outcome, *formula.endogenous), endogenous)
    return exogenous | endogenous, required, modelled


class Encoded(NamedTuple):
    """A formula's columns. Those of the `gappy` terms hold 0 on every incomplete row."""

    outcome: str
    y: np.ndarray
    designs: dict[Term, NamedColumns]
    instruments: NamedColumns
    gappy: list[Term]

    def of(self, terms: Terms) -> NamedColumns:
        return join(self.designs.get(term, {}) for term in terms)


def encode(
    formula: Formula,
    encoder: Encoder,
    table: Table,
    variables: Mapping[str, Column],
    gaps: Collection[str],
    observed: np.ndarray,
    complete: Callable[[Column, np.ndarray], Any] = take,
) -> Encoded:
    """`gaps` names the variables that have missing values, and `complete` gives a column on the `observed` rows."""
    count, xp = len(observed), namespace(observed)

    def on_complete_rows(terms: Terms) -> tuple[dict[str, Column], int]:
        names = {name for factor in expressions(terms) for name in factor.columns(table, encoder.scope)}
        return {name: complete(variables[name], observed) for name in names}, int(observed.sum()) if xp is np else count

    def has_gaps(term: object) -> bool:
        return any(name in gaps for factor in expressions([term]) for name in factor.columns(table, encoder.scope))

    def widened(column: np.ndarray) -> np.ndarray:
        if xp is not np:
            return column * observed
        full = np.zeros(count)
        full[observed] = column
        return full

    seen_terms = tuple(term for term in formula.regressors if not has_gaps(term))
    designs = encoder.design(seen_terms, variables, count)
    if len(seen_terms) < len(formula.regressors):
        # How a term's levels are coded depends on its margins and on the other categories.
        factors = {factor for term in formula.regressors if has_gaps(term) for factor in term.factors}
        plain = (t for t in formula.regressors if all(f.column or f.calls("C") for f in expressions([t])))
        related = {*plain, *(term for term in formula.regressors if factors.issuperset(term.factors))}
        terms = tuple(term for term in formula.regressors if term in related)
        partial = encoder.design(terms, *on_complete_rows(terms))
        designs |= {t: {name: widened(c) for name, c in d.items()} for t, d in partial.items() if t not in seen_terms}
    if has_gaps(formula.outcome):
        outcome, y = encoder.outcome(formula.outcome, *on_complete_rows((formula.outcome,)))
        y = widened(y)
    else:
        outcome, y = encoder.outcome(formula.outcome, variables, count)
    exogenous = tuple(dict.fromkeys((*formula.exogenous, *formula.instruments)))
    given = encoder.design(exogenous, variables, count) if formula.instruments else {t: designs[t] for t in exogenous}
    return Encoded(
        outcome, y, designs, join(given.values()), list(filter(has_gaps, (formula.outcome, *formula.endogenous)))
    )


def _read(
    formula: Formula, raw: Mapping[str, Column], rows: MomentRows, table: Table, encoder: Encoder
) -> tuple[LinearModel, MomentData] | None:
    """The model on the kept rows, or None if it had to drop some and must be read again."""
    variables, observed, count, gaps = rows.mask.select_all(raw), rows.observed, rows.mask.count, rows.incomplete
    encoded = encode(formula, encoder, table, variables, gaps, observed)
    outcome, y, instruments = encoded.outcome, encoded.y, encoded.instruments
    controls, endogenous = encoded.of(formula.exogenous), encoded.of(formula.endogenous)
    columns = {name: column for name, column in instruments.items() if name != "Intercept"}
    conditioning, written, control_variables = _conditioning_variables(formula, variables, table, encoder)
    given = Conditioning(count, conditioning, columns)
    require_moderate(columns | endogenous | {outcome: y})
    if not rows.has_overlap(given):
        return None
    if observed.sum() <= len(controls) + len(endogenous):
        raise DataError(
            f"There are too few rows: {observed.sum()} complete, for {len(controls | endogenous)} coefficients."
        )

    short, one = compress_columns(controls | endogenous | instruments | {_OUTCOME: y}, 1.0 * observed)
    lost = redundant({name: short[name] for name in controls}, one)
    if lost and gaps:
        everywhere = redundant(*compress_columns(controls, np.ones(count)))
        for name in (name for name in lost if name not in everywhere):
            rows.drop_unanswered(singled_out(name, controls, observed), name)
            return None
    controls = {name: column for name, column in controls.items() if name not in lost}
    excluded = _check_identified(outcome, list(controls), list(endogenous), list(instruments), short, one)

    regressors = {name: column for name, column in encoded.of(formula.regressors).items() if name not in lost}
    whiten = whitener(np.array([short[name] for name in regressors]), one @ one)
    fit, left = regress(short[_OUTCOME], whiten @ np.array([short[name] for name in regressors]))
    scale = float(np.linalg.norm(left) / np.linalg.norm(one))
    others = {outcome: y} | endogenous
    gappy = [
        name for term in encoded.gappy for name in ([outcome] if term == formula.outcome else encoded.designs[term])
    ]
    model = LinearModel(
        formula=formula,
        encoder=encoder,
        outcome=outcome,
        y=y,
        regressors=regressors,
        endogenous=tuple(endogenous),
        controls=controls,
        excluded={name: instruments[name] for name in excluded},
        control_variables=control_variables,
        control_whitener=whitener(np.array([short[name] for name in controls]).reshape(-1, len(one)), one @ one),
        has_constant=bool(redundant({name: short[name] for name in controls} | {_OUTCOME: one}, one)),
        incomplete={name: others[name] for name in gappy},
        variables=variables,
        conditioning=written,
        offset=whiten.T @ fit,
        jacobian=scale * whiten.T,
        scale=scale,
    )
    always_seen = {name: column for name, column in others.items() if name not in gappy}
    notes = ((redundancy_note(lost),) if lost else ()) + binary_outcome_notes(outcome, y)
    return model, rows.read(given, always_seen, notes + (_FEW_INSTRUMENTS,) * (len(excluded) < len(endogenous)))


def _check_identified(
    outcome: str,
    controls: list[str],
    endogenous: list[str],
    instruments: list[str],
    short: NamedColumns,
    one: np.ndarray,
) -> list[str]:
    """Refuse a model that the complete rows cannot identify. Returns the instruments that add to the controls."""

    def lost(names: list[str]) -> list[str]:
        return redundant({name: short[name] for name in names}, one)

    for name in lost(controls + endogenous):
        raise IdentificationError(
            f"The coefficient of {name!r} is not identified: among the complete rows it is constant or a "
            "linear combination of the other regressors."
        )
    if lost([*controls, *endogenous, _OUTCOME]):
        raise DataError(f"The regressors fit {outcome!r} exactly, so there is no error to estimate.")
    listed = [name for name in instruments if name not in controls]
    useless = lost(controls + listed)
    excluded = [name for name in listed if name not in useless]
    if endogenous and not excluded:
        raise IdentificationError(
            f"The coefficient of {endogenous[0]!r} is not identified: among the complete rows the instruments "
            "are constant or linear combinations of the exogenous regressors."
        )
    return excluded


def _conditioning_variables(
    formula: Formula, variables: Mapping[str, Column], table: Table, encoder: Encoder
) -> tuple[dict[str, Column], dict[str, Expression], frozenset[str]]:
    """The factors of the exogenous terms, without smooth transforms of variables that are there already.

    The other results are their expressions, and the names of those of the controls.
    A factor stays as it is written, since the user vouches for I(distance < 10) and not for distance.
    """
    controls, scope, sources = expressions(formula.exogenous), encoder.scope, dict[str, Expression]()
    factors = [
        (factor, factor.columns(table, scope)) for factor in expressions(formula.exogenous + formula.instruments)
    ]
    bare, written = {factor.column for factor, _ in factors}, {factor.code for factor in controls}
    chosen, of_controls = dict[str, Column](), frozenset[str]()
    for factor, names in factors:
        categorical = [Expression(call.args[0]) for call in factor.calls("C") if call is factor.tree]
        inner = categorical[0] if categorical else factor
        values = variables[inner.column] if inner.column else encoder.evaluate(inner, variables)
        # Smoothing would blur a step, or an instrument that is nothing but a shape in the controls.
        shape = factor.code not in written and {control.column for control in controls}.issuperset(names)
        step = np.ndim(values) == 1 and not _is_polynomial(inner) and len(pd.unique(np.asarray(values))) <= FEW_VALUES
        if not factor.column and bare.issuperset(names) and not shape and not step:
            continue
        if categorical or isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
            chosen[inner.label] = pd.Categorical(values).remove_unused_categories()
        elif isinstance(values, np.ndarray | pd.Series) and values.ndim == 1 and values.dtype.kind in "fiub":
            chosen[inner.label] = np.asarray(values, dtype=float)
        else:
            chosen |= {name: variables[name] for name in names}
        sources |= {
            name: inner if name == inner.label else Expression(ast.Name(name))
            for name in chosen.keys() - sources.keys()
        }
        of_controls = frozenset(chosen) if factor.code in written else of_controls
    return chosen, sources, of_controls


def _is_polynomial(expression: Expression) -> bool:
    """A square can take few values about one origin and many about another, and is no step about either."""
    arithmetic = (
        ast.BinOp,
        ast.UnaryOp,
        ast.Add,
        ast.Sub,
        ast.Mult,
        ast.Pow,
        ast.USub,
        ast.Name,
        ast.Constant,
        ast.Load,
    )
    wrappers = expression.calls("I")
    return all(isinstance(node, arithmetic) or node in wrappers for node in ast.walk(expression.tree))

"""Splits a formula into its outcome, regressors and instruments."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from formulaic.parser.types import Factor, Term

from censjax.errors import FormulaError
from censjax.inputs.formula.expressions import Expression
from censjax.inputs.formula.parser import parse_terms, written_terms

Terms = tuple[Term, ...]

INTERCEPT = Term([Factor("1", eval_method="literal")])


@dataclass(frozen=True)
class Formula:
    """`outcome ~ exogenous + [endogenous ~ instruments]`.

    Attributes:
        regressors: exogenous and endogenous terms in the order of their coefficients.
        instruments: the excluded instruments.
    """

    outcome: Term
    regressors: Terms
    endogenous: Terms
    instruments: Terms

    @property
    def exogenous(self) -> Terms:
        return tuple(term for term in self.regressors if term not in self.endogenous)

    @property
    def has_marker(self) -> bool:
        return any(map(is_marked, expressions([self.outcome, *self.regressors])))


def is_marked(expression: Expression) -> bool:
    return bool(expression.calls("cens") or expression.calls("interval"))


def parse_formula(text: str) -> Formula:
    # What is no string may not be hashable, and is refused further on.
    return (_formula if isinstance(text, str) else _formula.__wrapped__)(text)


@lru_cache(maxsize=256)
def _formula(text: str) -> Formula:
    parsed = parse_terms(text)
    if not hasattr(parsed, "lhs"):
        raise FormulaError(f"The formula {text!r} has no outcome. Write it as 'y ~ x'.")
    if hasattr(parsed.lhs, "deps") or len(parsed.lhs) != 1 or len(next(iter(parsed.lhs)).factors) != 1:
        raise FormulaError(f"The left side of {text!r} must be one variable. Put arithmetic inside I(...).")

    stages = getattr(parsed.rhs, "deps", ())
    written = parsed.rhs.root if stages else parsed.rhs
    if any(hasattr(stage.rhs, "deps") for stage in stages):
        raise FormulaError("Brackets for instruments cannot be nested.")
    if any(factor.expr.endswith("_hat") for term in written if not term.origin for factor in term.factors):
        raise FormulaError("Put interactions of an endogenous regressor inside its brackets: [x + x:w ~ z + z:w].")
    endogenous = written_terms(term for stage in stages for term in stage.lhs)
    instruments = tuple(t for t in written_terms(t for stage in stages for t in stage.rhs) if t != INTERCEPT)
    for term in set(endogenous) & {*instruments, *written_terms(term for term in written if not term.origin)}:
        raise FormulaError(f"{term} is listed as both endogenous and exogenous.")
    if stages and not instruments:
        raise FormulaError("The brackets name no instrument. Write them as [x ~ z].")
    regressors = _by_degree(written_terms(term.origin or term for term in written))
    _check_names(regressors + instruments)
    for call in (call for factor in expressions(regressors) for call in factor.calls("C")):
        if is_marked(Expression(call)):
            raise FormulaError(
                f"{Expression(call).code}: a censored variable cannot be a category. Use its code's column."
            )
    return Formula(written_terms(parsed.lhs)[0], regressors, endogenous, instruments)


def parse_right_side(text: str, option: str) -> Terms:
    """Read an option such as `proxy="age + C(region)"`."""
    parsed = parse_terms(text.strip().removeprefix("~") if isinstance(text, str) else text)
    if hasattr(parsed, "lhs") or hasattr(parsed, "deps"):
        raise FormulaError(f"{option} takes only the right side of a formula, such as 'age + C(region)'.")
    _check_names(terms := written_terms(parsed.root))
    return _by_degree(terms)


def expressions(terms: Iterable[Term]) -> list[Expression]:
    """The distinct factors of some terms, constants aside."""
    factors = dict.fromkeys(factor for term in terms for factor in term.factors)
    return [expression for expression in map(expression_of, factors) if expression is not None]


def expression_of(factor: Factor) -> Expression | None:
    """None for a constant, such as the intercept."""
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        return None
    return _expression(f"`{factor.expr}`" if factor.eval_method is Factor.EvalMethod.LOOKUP else factor.expr)


_expression = lru_cache(maxsize=4096)(Expression.parse)


def _check_names(terms: Terms) -> None:
    for factor in expressions(terms):
        subjects = [factor.tree, *(call.args[0] for call in factor.calls("cens") if call is factor.tree and call.args)]
        if any(Expression(subject).column == "Intercept" for subject in subjects):
            raise FormulaError("The constant is named Intercept. Rename that column, or write it as I(Intercept).")


def _by_degree(terms: Iterable[Term]) -> Terms:
    return tuple(sorted(terms, key=lambda term: term.degree))

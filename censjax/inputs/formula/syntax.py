"""Splits a formula into its outcome, regressors and instruments. All of formulaic's parser stays behind this."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Factor, Term

from censjax.errors import FormulaError
from censjax.inputs.formula.expressions import Expression

Terms = tuple[Term, ...]

INTERCEPT = Term([Factor("1", eval_method="literal")])

_PARSER = DefaultFormulaParser(feature_flags={"twosided", "multistage"})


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
    parsed = _parse(text)
    if not hasattr(parsed, "lhs"):
        raise FormulaError(f"The formula {text!r} has no outcome. Write it as 'y ~ x'.")
    if hasattr(parsed.lhs, "deps") or len(parsed.lhs) != 1 or len(next(iter(parsed.lhs)).factors) != 1:
        raise FormulaError(f"The left side of {text!r} must be one variable. Put arithmetic inside I(...).")

    stages = getattr(parsed.rhs, "deps", ())
    written = parsed.rhs.root if stages else parsed.rhs
    if any(hasattr(stage.rhs, "deps") for stage in stages):
        raise FormulaError("Brackets for instruments cannot be nested.")
    endogenous = tuple(dict.fromkeys(term for stage in stages for term in stage.lhs))
    instruments = tuple(dict.fromkeys(t for stage in stages for t in stage.rhs if t != INTERCEPT))
    for term in set(endogenous) & {*instruments, *(term for term in written if not term.origin)}:
        raise FormulaError(f"{term} is listed as both endogenous and exogenous.")
    if any(f"{term}_hat" in map(str, other.factors) and not other.origin for term in endogenous for other in written):
        raise FormulaError("Put interactions of an endogenous regressor inside its brackets: [x + x:w ~ z + z:w].")
    if stages and not instruments:
        raise FormulaError("The brackets name no instrument. Write them as [x ~ z].")
    regressors = _by_degree(term.origin or term for term in written)
    for call in (call for factor in expressions(regressors) for call in factor.calls("C")):
        if is_marked(Expression(call)):
            raise FormulaError(
                f"{Expression(call).code}: a censored variable cannot be a category. Use its code's column."
            )
    return Formula(next(iter(parsed.lhs)), regressors, endogenous, instruments)


def parse_right_side(text: str, option: str) -> Terms:
    """Read an option such as `proxy="age + C(region)"`."""
    parsed = _parse(text.strip().removeprefix("~") if isinstance(text, str) else text)
    if hasattr(parsed, "lhs") or hasattr(parsed, "deps"):
        raise FormulaError(f"{option} takes only the right side of a formula, such as 'age + C(region)'.")
    return _by_degree(parsed.root)


def expressions(terms: Iterable[Term]) -> list[Expression]:
    """The distinct factors of some terms, constants aside."""
    factors = dict.fromkeys(factor for term in terms for factor in term.factors)
    return [
        Expression.parse(f"`{factor.expr}`" if factor.eval_method is Factor.EvalMethod.LOOKUP else factor.expr)
        for factor in factors
        if factor.eval_method is not Factor.EvalMethod.LITERAL
    ]


def _by_degree(terms: Iterable[Term]) -> Terms:
    return tuple(sorted(terms, key=lambda term: term.degree))


def _parse(text: str) -> Any:
    if not isinstance(text, str):
        raise FormulaError(f"A formula must be a string such as 'y ~ x', not {type(text).__name__}.")
    return _parse_string(text)


@lru_cache(maxsize=256)
def _parse_string(text: str) -> Any:
    try:
        return _PARSER.get_terms(text)
    except (FormulaicError, SyntaxError, NotImplementedError) as error:
        raise FormulaError(f"Cannot read the formula {text!r}: {str(error).splitlines()[0]}") from error

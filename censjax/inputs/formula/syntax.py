"""Splits a formula into its outcome, regressors, instruments and effects."""

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from formulaic.parser.types import Factor, Term

from censjax.errors import FormulaError, OptionError
from censjax.inputs.formula.expressions import Expression
from censjax.inputs.formula.names import NAME_OR_TEXT
from censjax.inputs.formula.parser import MISPLACED_BAR, parse_terms, split_at, written_terms

Terms = tuple[Term, ...]

Effect = tuple[str, ...]
"""The columns whose combinations of values are the levels of a fixed effect."""

INTERCEPT = Term([Factor("1", eval_method="literal")])


@dataclass(frozen=True)
class Formula:
    """`outcome ~ exogenous + [endogenous ~ instruments] | effects`.

    Attributes:
        regressors: exogenous and endogenous terms in the order of their coefficients.
        instruments: the excluded instruments.
    """

    text: str
    outcome: Term
    regressors: Terms
    endogenous: Terms
    instruments: Terms
    effects: tuple[Effect, ...] = ()

    @property
    def exogenous(self) -> Terms:
        return tuple(term for term in self.regressors if term not in self.endogenous)

    @property
    def has_marker(self) -> bool:
        return any(map(is_marked, expressions([self.outcome, *self.regressors])))

    def absorbing(self, absorbed: Collection[Effect]) -> "Formula":
        """With only these effects, which may have been written as regressors. The others become dummies."""
        if not self.effects and not absorbed:
            return self
        dummies = [":".join(f"C(`{name}`)" for name in own) for own in self.effects if own not in absorbed]
        named = " + ".join(":".join(f"`{name}`" for name in own) for own in absorbed)
        found = parse_formula(" + ".join([split_at(self.text, "|")[0], "1", *dummies]) + f" | {named}" * bool(named))
        moved = set(absorbed) - set(self.effects)
        return replace(found, regressors=tuple(term for term in found.regressors if effect_of(term) not in moved))

    def less(self, offset: str | None) -> "Formula":
        """With an offset taken from the outcome, as suits a linear model."""
        if offset is None:
            return self
        outcome, shift = ("".join(own.code for own in expressions([t])) for t in (self.outcome, parse_offset(offset)))
        return parse_formula("~".join([f"I({outcome} - ({shift})) ", *split_at(self.text, "~")[1:]]))


def parse_offset(text: str) -> Term:
    if not isinstance(text, str):
        raise OptionError(f'offset must be a column or a formula such as "log(years)", not {type(text).__name__}.')
    if is_marked(expression := Expression.parse(text)):
        raise OptionError("An offset cannot be censored. Make that variable a regressor.")
    plain = expression.column or isinstance(getattr(expression.tree, "func", None), ast.Name)
    return parse_right_side(expression.code if plain else f"I({expression.code})", "offset")[-1]


def effect_of(term: Term) -> Effect | None:
    """The columns of a term such as `g` or `C(g):C(h)`, or None if it is anything else."""
    subjects = [
        next((Expression(call.args[0]) for call in factor.calls("C") if call is factor.tree and call.args), factor)
        for factor in expressions([term])
    ]
    return tuple(str(own.column) for own in subjects) if subjects and all(own.column for own in subjects) else None


def _effects(text: str) -> tuple[Effect, ...]:
    # fixest writes an interaction of effects as a^b.
    parsed = parse_terms(
        re.sub(rf"{NAME_OR_TEXT.pattern}|\^", lambda match: ":" if match[0] == "^" else match[0], text)
    )
    if hasattr(parsed, "lhs") or hasattr(parsed, "deps"):
        raise FormulaError(MISPLACED_BAR)
    effects = {}
    for term in (term for term in written_terms(parsed.root) if term != INTERCEPT):
        if not (effect := effect_of(term)):
            raise FormulaError(f"After the | come columns of ids and their interactions, and {term} is neither.")
        effects[frozenset(effect)] = effect
    if not effects:
        raise FormulaError("The formula names no effect after its |.")
    return tuple(effects.values())


def is_marked(expression: Expression) -> bool:
    return bool(expression.calls("cens") or expression.calls("interval"))


def parse_formula(text: str) -> Formula:
    # What is no string may not be hashable, and is refused further on.
    return (_formula if isinstance(text, str) else _formula.__wrapped__)(text)


@lru_cache(maxsize=256)
def _formula(text: str) -> Formula:
    model, *after = split_at(text, "|") if isinstance(text, str) else [text]
    if len(after) > 1:
        raise FormulaError(MISPLACED_BAR)
    parsed = parse_terms(model)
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
    return Formula(text, written_terms(parsed.lhs)[0], regressors, endogenous, instruments, *map(_effects, after))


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

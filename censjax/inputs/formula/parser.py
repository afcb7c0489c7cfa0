"""All of formulaic's parser stays behind this module. It sees only aliases, so no name can confuse it."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, OrderedSet, Term, Token

from censjax.errors import FormulaError
from censjax.inputs.formula.expressions import Expression
from censjax.inputs.formula.names import NAME_OR_TEXT, alias, unaliased
from censjax.inputs.limits import check_size

MISPLACED_BAR = "A | comes once, before the absorbed effects. Write instruments in brackets: y ~ w + [x ~ z] | person."


def parse_terms(text: str) -> Any:
    """formulaic's structure of aliased terms, for `written_terms` to translate."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula must be a string such as 'y ~ x', not {type(text).__name__}.")
    return _parse(text)


def split_at(text: str, sign: str) -> list[str]:
    """The parts of a formula between the places where a sign stands outside all brackets and quotes."""
    hidden, depth, cuts = NAME_OR_TEXT.sub(lambda match: " " * len(match[0]), text), 0, [-1]
    for place, character in enumerate(hidden):
        depth += (character in "([{") - (character in ")]}")
        cuts += [place] * (character == sign and not depth)
    return [text[start + 1 : end] for start, end in pairwise([*cuts, len(text)])]


def written_terms(aliased: Iterable[Term]) -> tuple[Term, ...]:
    terms = [Term(map(_written, term.factors)) for term in dict.fromkeys(aliased)]
    kinds: dict[str, Any] = {}
    for factor in (factor for term in terms for factor in term.factors):
        if kinds.setdefault(factor.expr, factor.eval_method) is not factor.eval_method:
            raise FormulaError(f"{factor.expr} is both a column and a formula. Write the column as I(`{factor.expr}`).")
    return tuple(terms)


def _written(factor: Factor) -> Factor:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        return factor
    expression = Expression.parse(unaliased(factor.expr))
    # formulaic tells factors apart by their text, and 1 is the intercept's.
    if expression.column in (None, "1"):
        return Factor(expression.code, eval_method="python")
    return Factor(expression.label, eval_method="lookup")


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    try:
        tokens = tokenize(NAME_OR_TEXT.sub(lambda match: alias(match[0]), text))
        return _PARSER.get_terms(" ".join(map(_aliased, tokens)))
    except (FormulaicError, SyntaxError, NotImplementedError, RecursionError) as error:
        raise FormulaError(f"Cannot read the formula {text!r}: {unaliased(str(error).splitlines()[0])}") from error


def _aliased(token: Token) -> str:
    text = unaliased(token.token)
    if token.kind is Token.Kind.OPERATOR and "|" in text:
        raise FormulaError(MISPLACED_BAR)
    if text == ".":
        raise FormulaError("A formula has no . for all the other columns. Name each of them.")
    if token.kind is Token.Kind.PYTHON and text.startswith("."):
        raise FormulaError(f"Put a chain of calls inside I(...), since {text} cannot start a term.")
    if token.kind is Token.Kind.NAME and text[0] in "'\"":
        raise FormulaError(f"Write a column's name in backticks, not quotes: `{text[1:-1]}`.")
    if token.kind is Token.Kind.NAME and "`" not in text:
        text = f"`{text}`"
    if token.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
        return alias(Expression.parse(text).code)
    return "%in%" if text == "in" else text


def _product(multiply: Callable[..., Any], left: Any, right: Any) -> Any:
    if len(left) == 1 and left == right:
        raise _no_power(left)
    if len(left) * len(right) > 10_000:
        check_size(1, len(left) * len(right), "an interaction")
    check_size(1, len(terms := multiply(left, right)), "an interaction")
    return terms


def _power(_: Callable[..., Any], terms: Any, exponent: Any) -> Any:
    """Interactions up to some order. formulaic would list all the ordered products first."""
    written = str(next(iter(exponent), ""))
    if len(terms) == 1:
        raise _no_power(terms)
    if len(exponent) != 1 or not written.isdecimal() or int(written) < 1:
        raise FormulaError("The order of interactions must be a positive whole number, as in (a + b + c)**2.")
    order, result = min(int(written), len(terms)), terms
    check_size(1, sum(math.comb(len(terms), k) for k in range(1, order + 1)), f"the interactions of order {written}")
    for _order in range(order - 1):
        result = OrderedSet(earlier * term for earlier in result for term in terms)
    return result


def _difference(subtract: Callable[..., Any], left: Any, right: Any) -> Any:
    for term in written_terms(term for term in right if term.degree and term not in left):
        raise FormulaError(f"A minus removes a term, and {term} is not among them. For arithmetic write I(a - b).")
    return subtract(left, right)


def _no_power(terms: Any) -> FormulaError:
    (term,) = written_terms(terms)
    return FormulaError(f"In a formula, {term} times itself is only {term}. For a power write I({term}**2).")


class _Operators(DefaultOperatorResolver):
    """Refuses operations that would lose a term in silence, or make too many."""

    @property
    def operators(self) -> list[Any]:
        guards = {"*": _product, ":": _product, "**": _power, "^": _power, "-": _difference}
        operators = super().operators
        for operator in operators:
            if operator.arity == 2 and operator.symbol in guards:
                operator._to_terms = partial(guards[operator.symbol], operator._to_terms)
        return operators


_PARSER = DefaultFormulaParser(operator_resolver=_Operators(), feature_flags={"twosided", "multistage"})

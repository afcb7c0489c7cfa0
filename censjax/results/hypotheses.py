"""Reads restrictions on coefficients, such as "educ = 0" or "a / b = 1, c = 2"."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.solve.restricted import Restriction
from censjax.errors import OptionError
from censjax.runtime.forks import computing

Hypothesis: TypeAlias = str | Sequence[str] | Mapping[str, float] | Callable[[dict[str, Array]], Array]
"""Equations in the coefficients' names, a dict of values, or a JAX function that is zero under the null."""

_FUNCTIONS = {"exp": jnp.exp, "log": jnp.log, "sqrt": jnp.sqrt}
_ARITHMETIC = (
    ast.Expression,
    ast.BinOp,
    ast.UnaryOp,
    ast.Call,
    ast.Name,
    ast.Constant,
    ast.Tuple,
    ast.Compare,
)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub, ast.UAdd, ast.Eq, ast.Load)


def read_hypothesis(hypothesis: Hypothesis, names: Sequence[str]) -> tuple[str, Callable[[np.ndarray], Restriction]]:
    """Return the hypothesis in words, and a map from the coefficients (k,) to the restriction's derivatives."""
    if callable(hypothesis):
        given = hypothesis
        return "the given function is 0", _differentiated(lambda b: given(dict(zip(names, b, strict=True))))
    if isinstance(hypothesis, Mapping):
        hypothesis = [f"`{name}` = {float(value)!r}" for name, value in hypothesis.items()]
    text = hypothesis if isinstance(hypothesis, str) else ", ".join(hypothesis)
    gaps = _equations(text, names)
    code = compile(ast.fix_missing_locations(ast.Expression(ast.Tuple(gaps, ast.Load()))), "<hypothesis>", "eval")

    def function(coefficients: Array) -> Any:
        # `_equations` has let through only arithmetic on these names.
        try:
            return eval(code, {"__builtins__": {}} | _FUNCTIONS | {f"_b{i}": b for i, b in enumerate(coefficients)})
        except (ArithmeticError, TypeError) as error:
            raise OptionError(f"Cannot evaluate the hypothesis {text!r}: {error}.") from error

    linear = all(_degree(gap) <= 1 for gap in gaps)
    return text.replace("`", ""), _linear(function, len(names)) if linear else _differentiated(function)


def _equations(text: str, names: Sequence[str]) -> list[ast.expr]:
    """Each equation as its left side minus its right."""
    # Longer names go first, so that log(x) is not read as the logarithm of a coefficient x.
    either = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    # A number is a number, even if a column has it for a name.
    bare = rf"(?<![\w.])(?![\d.]+(?:[^\w.:\[]|$))({either})(?![\w.])"
    code = re.sub(rf"`({either})`|{bare}", lambda m: f" _b{names.index(m[1] or m[2])} ", text)
    advice = f"Write equations such as '{names[-1]} = 0', separated by commas. The coefficients are {', '.join(names)}."
    try:
        tree = ast.parse(re.sub("=+", "==", code).replace("^", "**").strip(), mode="eval")
    except SyntaxError as error:
        raise OptionError(f"Cannot read the hypothesis {text!r}. {advice}") from error
    known = {*_FUNCTIONS, *(f"_b{i}" for i in range(len(names)))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id not in known:
            raise OptionError(f"The hypothesis names {node.id!r}, which is not a coefficient. {advice}")
        is_text = isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
        if is_text or not isinstance(node, _ARITHMETIC + _OPERATORS):
            raise OptionError(f"Cannot read the hypothesis {text!r}. {advice}")

    gaps: list[ast.expr] = []
    for part in tree.body.elts if isinstance(tree.body, ast.Tuple) else [tree.body]:
        sides = [part.left, *part.comparators] if isinstance(part, ast.Compare) else [part, ast.Constant(0)]
        gaps += [ast.BinOp(side, ast.Sub(), sides[-1]) for side in sides[:-1]]
    return gaps


def _degree(node: ast.expr) -> int:
    """0 for a constant, 1 for an expression linear in the coefficients, and more for any other."""
    if isinstance(node, ast.UnaryOp):
        return _degree(node.operand)
    if not isinstance(node, ast.BinOp):
        return 0 if isinstance(node, ast.Constant) else 1 if isinstance(node, ast.Name) else 2
    left, right = _degree(node.left), _degree(node.right)
    if isinstance(node.op, ast.Add | ast.Sub):
        return max(left, right)
    return (
        left + right
        if isinstance(node.op, ast.Mult)
        else left + 2 * right
        if isinstance(node.op, ast.Div)
        else 2 * (left + right)
    )


def _linear(function: Callable[[Array], Any], size: int) -> Callable[[np.ndarray], Restriction]:
    # An imaginary step reads off the slopes exactly, however large the constants are.
    at_axes = np.array([function(1j * axis) for axis in np.eye(size)], dtype=complex)
    offset, slopes = at_axes[0].real, at_axes.imag.T
    return lambda b: Restriction(offset + slopes @ b, slopes, np.zeros((len(offset), size, size)))


def _differentiated(function: Callable[[Array], Any]) -> Callable[[np.ndarray], Restriction]:
    def stacked(coefficients: Array) -> Array:
        return jnp.hstack(jax.tree.leaves(function(coefficients)), dtype=float).ravel()

    derivatives = jax.jit(lambda b: (stacked(b), jax.jacfwd(stacked)(b), jax.hessian(stacked)(b)))

    def restrict(coefficients: np.ndarray) -> Restriction:
        with computing():
            return Restriction(*map(np.asarray, derivatives(coefficients)))

    return restrict

"""Reads restrictions on coefficients, such as "a / b = 1, c = 2", and functions of them, such as "a + a:w"."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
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

Contrasts: TypeAlias = str | Sequence[str] | Mapping[str, Any] | Callable[[dict[str, Array]], Array]
"""Expressions in the coefficients' names, a JAX function, a dict of those by label, or a dict of weights by name."""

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


def read_contrasts(
    contrasts: Contrasts, names: Sequence[str], estimates: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The labels, the values (m,) at the estimates, and the slopes (m, k) there."""
    labels, values, slopes = list[str](), list[float](), list[np.ndarray]()
    for label, contrast in _by_label(contrasts):
        at = read_hypothesis(contrast, names)[1](estimates)
        if label is None and isinstance(contrast, str):
            own = [contrast.replace("`", "").strip()] if len(at.value) == 1 else _spelt_out(contrast, names)
        else:
            label = "contrast" if label is None else label
            own = [label] if len(at.value) == 1 else [f"{label}[{place}]" for place in range(len(at.value))]
        for name, value, slope in zip(own, at.value, at.jacobian, strict=True):
            if not np.isfinite([value, *slope]).all():
                raise OptionError(f"The contrast {name!r} is undefined at the estimates.")
            if not slope.any():
                raise OptionError(f"The contrast {name!r} depends on no coefficient.")
        labels, values, slopes = labels + own, [*values, *at.value], [*slopes, *at.jacobian]
    return labels, np.array(values), np.array(slopes)


def _by_label(contrasts: Contrasts) -> list[tuple[str | None, Any]]:
    if isinstance(contrasts, Mapping) and contrasts and all(isinstance(w, Real) for w in contrasts.values()):
        contrasts = " + ".join(f"{float(weight)!r} * `{name}`" for name, weight in contrasts.items())
    found: list[tuple[str | None, Any]]
    if isinstance(contrasts, Mapping):
        found = [(str(label), contrast) for label, contrast in contrasts.items()]
    else:
        found = [(None, contrast) for contrast in (contrasts if isinstance(contrasts, list | tuple) else [contrasts])]
    if not found or not all(isinstance(contrast, str) or callable(contrast) for _, contrast in found):
        raise OptionError('Write a contrast in the names of the coefficients, as in "x + x:w", or as a function.')
    return found


def _spelt_out(text: str, names: Sequence[str]) -> list[str]:
    codes = (ast.unparse(gap).removesuffix(" - 0") for gap in _equations(text, names))
    return [re.sub(r"_b(\d+)", lambda match: names[int(match[1])], code) for code in codes]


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

"""The functions that every formula has."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from censjax.errors import FormulaError
from censjax.inputs.limits import MAX_DEGREE, check_size


@dataclass(frozen=True)
class Category:
    """Values that `C` has marked as labels, with formulaic's options for coding them."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def _bounded(name: str) -> Callable[..., Any]:
    """A basis that refuses to make too many columns, and notes its own kind beside its knots."""
    basis = TRANSFORMS[name]
    signature = inspect.signature(basis)

    def bounded(*args: Any, _state: dict[str, Any], **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        degree, knots = given.get("degree", 1 if name == "poly" else 3), given.get("knots")
        columns = given.get("df") or degree + (0 if knots is None else len(knots))
        check_size(len(given["x"]), columns, f"{name}()")
        if degree > MAX_DEGREE:
            raise FormulaError(f"{name}() has degree {degree:,}, and the limit is {MAX_DEGREE}.")
        result = basis(*args, _state=_state, **kwargs)
        if "knots" in _state:
            _state |= {"function": name, "degree": degree}
        return result

    bounded.__is_stateful_transform__ = True  # type: ignore[attr-defined]
    return bounded


def _hashed(data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False) -> Category:
    check_size(len(data), levels, "hashed()")
    return Category(np.asarray(TRANSFORMS["hashed"](data, levels)), contrasts, range(levels), spans_intercept)


BUILT_IN: Mapping[str, Any] = {
    **{name: value for name, value in TRANSFORMS.items() if name != "Q"},
    **{name: _bounded(name) for name in ("bs", "cr", "cc", "poly")},
    **{kind.__name__: kind for kind in (int, float, bool, str)},
    "cs": _bounded("cr"),
    "C": Category,
    "hashed": _hashed,
    # formulaic's raises its argument to the tenth power.
    "exp10": lambda exponent: np.power(10.0, exponent),
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "abs": np.abs,
    "inf": np.inf,
}

# `from math import log` or `from numpy import *` is no wish to replace the formula's log or poly.
_NAMESAKES = ("math", "cmath", "numpy", "jax", "formulaic", "patsy", "sympy")


def function_named(name: str, scope: Mapping[str, Any]) -> Any:
    """The caller's function of that name, or else the built-in one, or None."""
    own = scope.get(name)
    library = str(getattr(own, "__module__", "")).partition(".")[0]
    return own if callable(own) and not (name in BUILT_IN and library in _NAMESAKES) else BUILT_IN.get(name)

"""Reads the programs that JAX traces."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_OWN_RULES = tuple(str(Path(file).parents[up]) for file, up in ((jax.__file__, 0), (__file__, 1)))
_NOT_SMOOTH = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), "a comparison"),
    **{name: f"{name}()" for name in ("abs", "sign", "floor", "ceil", "round", "sort", "argmax", "argmin")},
    **dict.fromkeys(("max", "min", "clamp", "reduce_max", "reduce_min"), "a maximum or minimum"),
}


class _UnreadableError(Exception):
    """Part of a program is Python code, such as a callback, whose doings cannot be known."""


def fingerprint(program: ClosedJaxpr) -> object:
    """A value that is equal only for programs with the same operations and the same numbers in them."""
    try:
        return _digest(program, {})
    except _UnreadableError:
        return object()


def _digest(program: Any, known: dict[int, bytes]) -> bytes:
    if id(program) not in known:
        jaxpr, digest = getattr(program, "jaxpr", program), hashlib.sha256()
        places: dict[Any, int] = {}

        def variables(listed: Any) -> list[Any]:
            return [(v.aval, v.val if isinstance(v, Literal) else places.setdefault(v, len(places))) for v in listed]

        steps = [getattr(program, "consts", ()), variables(jaxpr.constvars), variables(jaxpr.invars)]
        steps += [(e.primitive.name, _settings(e), variables(e.invars), variables(e.outvars)) for e in jaxpr.eqns]
        for part in _parts([*steps, variables(jaxpr.outvars)], known):
            digest.update(b"%d:%b" % (len(part), part))
        known[id(program)] = digest.digest()
    return known[id(program)]


def _settings(equation: Any) -> dict[str, Any]:
    """A derivative rule is Python code. JAX's and censjax's own follow from the function that they belong to."""
    if "callback" in equation.primitive.name:
        raise _UnreadableError
    # A batching rule changes how values are computed, and not what they are.
    if equation.primitive.name == "custom_vmap_call":
        return {name: value for name, value in equation.params.items() if name != "rule"}
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return equation.params
    inner = equation.params["call_jaxpr"]
    source = inner.jaxpr.debug_info.func_src_info or ""
    if not source.partition(" at ")[2].startswith(_OWN_RULES):
        raise _UnreadableError
    return {source: inner}


def _parts(value: Any, known: dict[int, bytes]) -> Iterator[bytes]:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield _digest(value, known)
    elif isinstance(value, list | tuple | dict):
        yield b"%d items" % len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _parts(item, known)
    elif isinstance(value, jax.core.Tracer):
        raise _UnreadableError
    elif hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        yield f"{value.dtype}{value.shape}".encode()
        yield np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    else:
        yield f"{value!r}{id(value) if isinstance(value, FunctionType | MethodType) else ''}".encode()


def depends_on(program: ClosedJaxpr, argument: int) -> bool:
    """Whether one argument of a program reaches any of its results."""
    reached = {program.jaxpr.invars[argument]}

    def reaches(variables: Any) -> bool:
        return any(not isinstance(variable, Literal) and variable in reached for variable in variables)

    for equation in program.jaxpr.eqns:
        reached.update(equation.outvars if reaches(equation.invars) else ())
    return reaches(program.jaxpr.outvars)


def not_smooth_in(program: ClosedJaxpr, argument: int) -> list[str]:
    """The operations with a jump or a kink that one argument of a program reaches, in words."""
    found: list[str] = []

    def follow(jaxpr: Any, reached: set[Any]) -> None:
        for equation in jaxpr.eqns:
            inputs = [not isinstance(variable, Literal) and variable in reached for variable in equation.invars]
            if any(inputs):
                reached.update(equation.outvars)
                found.extend(filter(None, [_NOT_SMOOTH.get(equation.primitive.name)]))
                # A function with a derivative rule of its own, such as softplus, is smooth whatever it is made of.
                if equation.primitive.name in ("jit", "pjit"):
                    inner = equation.params["jaxpr"].jaxpr
                    follow(inner, {variable for variable, used in zip(inner.invars, inputs, strict=True) if used})

    follow(program.jaxpr, {program.jaxpr.invars[argument]})
    return list(dict.fromkeys(found))

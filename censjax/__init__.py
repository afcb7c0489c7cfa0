"""Regression with censored or missing data, on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from censjax.errors import (
    CensjaxError,
    ConvergenceError,
    DataError,
    FormulaError,
    IdentificationError,
    OptionError,
    PrecisionError,
)

if TYPE_CHECKING:
    from censjax import core
    from censjax.estimators.mle import mle
    from censjax.results.censored import MLEResult
    from censjax.results.result import Result, Test

__version__ = "0.1.0"

__all__ = [
    "CensjaxError",
    "ConvergenceError",
    "DataError",
    "FormulaError",
    "IdentificationError",
    "MLEResult",
    "OptionError",
    "PrecisionError",
    "Result",
    "Test",
    "core",
    "mle",
]

# JAX and pandas take a second to import, which `censjax --help` should not pay.
_HOMES = {
    "MLEResult": "results.censored",
    "Result": "results.result",
    "Test": "results.result",
    "mle": "estimators.mle",
}


def __getattr__(name: str) -> Any:
    if name == "core":
        return import_module("censjax.core")
    if name not in _HOMES:
        raise AttributeError(f"module 'censjax' has no attribute {name!r}")
    return getattr(import_module(f"censjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

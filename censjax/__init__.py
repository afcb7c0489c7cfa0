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
    from censjax.estimators.compare import compare
    from censjax.estimators.mle import mle
    from censjax.estimators.ols import censoring_bias_test, ols
    from censjax.estimators.sel import sel
    from censjax.estimators.sensitivity import sensitivity
    from censjax.estimators.theory import efficiency, expansion_bias
    from censjax.results.censored import MLEResult
    from censjax.results.comparison import CensoredComparison, Comparison
    from censjax.results.ols import OLSResult
    from censjax.results.result import Result, Test
    from censjax.results.sel import SELResult

__version__ = "0.1.0"

__all__ = [
    "CensjaxError",
    "CensoredComparison",
    "Comparison",
    "ConvergenceError",
    "DataError",
    "FormulaError",
    "IdentificationError",
    "MLEResult",
    "OLSResult",
    "OptionError",
    "PrecisionError",
    "Result",
    "SELResult",
    "Test",
    "censoring_bias_test",
    "compare",
    "core",
    "efficiency",
    "expansion_bias",
    "mle",
    "ols",
    "sel",
    "sensitivity",
]

# JAX and pandas take a second to import, which `censjax --help` should not pay.
_HOMES = {
    "CensoredComparison": "results.comparison",
    "Comparison": "results.comparison",
    "MLEResult": "results.censored",
    "OLSResult": "results.ols",
    "Result": "results.result",
    "SELResult": "results.sel",
    "Test": "results.result",
    "censoring_bias_test": "estimators.ols",
    "compare": "estimators.compare",
    "efficiency": "estimators.theory",
    "expansion_bias": "estimators.theory",
    "mle": "estimators.mle",
    "ols": "estimators.ols",
    "sel": "estimators.sel",
    "sensitivity": "estimators.sensitivity",
}


def __getattr__(name: str) -> Any:
    if name == "core":
        return import_module("censjax.core")
    if name not in _HOMES:
        raise AttributeError(f"module 'censjax' has no attribute {name!r}")
    return getattr(import_module(f"censjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

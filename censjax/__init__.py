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
from censjax.version import __version__ as __version__

if TYPE_CHECKING:
    from censjax import core
    from censjax.estimators.categories import exposure_categories
    from censjax.estimators.censored.mle import mle
    from censjax.estimators.censored.ols import censoring_bias_test, ols
    from censjax.estimators.censored.sensitivity import sensitivity
    from censjax.estimators.censored.theory import efficiency, expansion_bias
    from censjax.estimators.compare import compare
    from censjax.estimators.describe import describe
    from censjax.estimators.imputation.impute import impute
    from censjax.estimators.loading import load
    from censjax.estimators.moments.sel import sel
    from censjax.estimators.own_mle import likelihood
    from censjax.estimators.pooling import pool
    from censjax.inputs.files.parquet import stream
    from censjax.inputs.files.reader import read
    from censjax.inputs.options import FitOptions
    from censjax.report import plot
    from censjax.report.adapters import for_maketables, for_summary_col
    from censjax.report.cells import TextTable
    from censjax.report.tables import table
    from censjax.results.censored.flexible import FlexibleResult
    from censjax.results.censored.ols import OLSResult
    from censjax.results.censored.result import JointResult, MLEResult
    from censjax.results.censored.survival import SurvivalResult
    from censjax.results.comparison import CensoredComparison, Comparison
    from censjax.results.description import Description
    from censjax.results.estimate import Estimate
    from censjax.results.imputations import Imputations
    from censjax.results.moments.result import SELResult
    from censjax.results.pooled import PooledResult
    from censjax.results.result import Result, Test
    from censjax.results.saved import SavedResult
    from censjax.simulate.checkpoint import load_monte_carlo
    from censjax.simulate.designs import Design, design
    from censjax.simulate.engine import monte_carlo
    from censjax.simulate.grid import MonteCarloGrid
    from censjax.simulate.replications import replicate
    from censjax.simulate.runs import MonteCarlo

__all__ = [
    "CensjaxError",
    "CensoredComparison",
    "Comparison",
    "ConvergenceError",
    "DataError",
    "Description",
    "Design",
    "Estimate",
    "FitOptions",
    "FlexibleResult",
    "FormulaError",
    "IdentificationError",
    "Imputations",
    "JointResult",
    "MLEResult",
    "MonteCarlo",
    "MonteCarloGrid",
    "OLSResult",
    "OptionError",
    "PooledResult",
    "PrecisionError",
    "Result",
    "SELResult",
    "SavedResult",
    "SurvivalResult",
    "Test",
    "TextTable",
    "censoring_bias_test",
    "compare",
    "core",
    "describe",
    "design",
    "efficiency",
    "expansion_bias",
    "exposure_categories",
    "for_maketables",
    "for_summary_col",
    "impute",
    "likelihood",
    "load",
    "load_monte_carlo",
    "mle",
    "monte_carlo",
    "ols",
    "plot",
    "pool",
    "read",
    "replicate",
    "sel",
    "sensitivity",
    "stream",
    "table",
]

# JAX and pandas take a second to import, which `censjax --help` should not pay.
_MODULES = {"core": "core", "plot": "report.plot"}
_HOMES = {
    "stream": "inputs.files.parquet",
    "FitOptions": "inputs.options",
    "likelihood": "estimators.own_mle",
    "Design": "simulate.designs",
    "design": "simulate.designs",
    "monte_carlo": "simulate.engine",
    "MonteCarlo": "simulate.runs",
    "MonteCarloGrid": "simulate.grid",
    "load_monte_carlo": "simulate.checkpoint",
    "replicate": "simulate.replications",
    "CensoredComparison": "results.comparison",
    "Comparison": "results.comparison",
    "JointResult": "results.censored.result",
    "FlexibleResult": "results.censored.flexible",
    "MLEResult": "results.censored.result",
    "SurvivalResult": "results.censored.survival",
    "OLSResult": "results.censored.ols",
    "Estimate": "results.estimate",
    "Result": "results.result",
    "SELResult": "results.moments.result",
    "Test": "results.result",
    "censoring_bias_test": "estimators.censored.ols",
    "compare": "estimators.compare",
    "efficiency": "estimators.censored.theory",
    "expansion_bias": "estimators.censored.theory",
    "for_maketables": "report.adapters",
    "for_summary_col": "report.adapters",
    "impute": "estimators.imputation.impute",
    "Imputations": "results.imputations",
    "mle": "estimators.censored.mle",
    "ols": "estimators.censored.ols",
    "pool": "estimators.pooling",
    "PooledResult": "results.pooled",
    "read": "inputs.files.reader",
    "sel": "estimators.moments.sel",
    "sensitivity": "estimators.censored.sensitivity",
    "table": "report.tables",
    "SavedResult": "results.saved",
    "load": "estimators.loading",
    "TextTable": "report.cells",
    "Description": "results.description",
    "exposure_categories": "estimators.categories",
    "describe": "estimators.describe",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"censjax.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'censjax' has no attribute {name!r}")
    return getattr(import_module(f"censjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

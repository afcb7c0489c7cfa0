"""Finds the columns of a file that a model reads, so that no others are loaded."""

import ast
from collections.abc import Mapping
from itertools import chain
from typing import Any

from censjax.inputs.files.selection import table_of_names
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.listed import require_listed
from censjax.inputs.formula.syntax import expressions, parse_formula, parse_offset, parse_right_side
from censjax.inputs.subset import parse_condition

_TERMS = ("proxy", "censoring", "regressor_variance", "error_variance")
_NAMES = ("entry", "weights", "freq_weights", "strata", "pool", "substitute", "known_mean")


def needed_columns(formula: str, options: Mapping[str, Any], names: list[str]) -> list[str]:
    """The columns that a formula and its options use, given the names of all the file's columns."""
    parsed, table, scope = parse_formula(formula), table_of_names(names), Scope()
    terms = [parsed.outcome, *parsed.regressors, *parsed.instruments]
    terms += [term for option in _TERMS if option in options for term in parse_right_side(options[option], option)]
    terms += [parse_offset(options["offset"])] if "offset" in options else []
    factors = expressions(terms) + ([parse_condition(options["subset"])] if "subset" in options else [])
    require_listed(factors)
    needed = [*options.get("cluster", ()), *(name for effect in parsed.effects for name in effect)]
    for factor in factors:
        needed += [factor.column] if factor.column else factor.columns(table, scope)
        # A column may also be named in quotes, as in lower="limit".
        constants = (node.value for node in ast.walk(factor.tree) if isinstance(node, ast.Constant))
        needed += [value for value in constants if isinstance(value, str) and value in table]
    for value in (options.get(option) for option in _NAMES):
        needed += [value] if isinstance(value, str) else []
    if "replicate_weights" in options:
        from censjax.inputs.replicates import replicate_columns

        needed += chain(*replicate_columns(options["replicate_weights"], names))
    codes = options.get("missing_codes")
    return [*needed, *options.get("auxiliary", ()), *(codes if isinstance(codes, Mapping) else ())]

"""The part of a summary that sets the normal law's estimates beside those which assume less."""

from collections.abc import Mapping, Sequence

from censjax.report import text
from censjax.results.result import Coefficients, Test

_LEVEL = 0.05


def side_by_side(fits: Mapping[str, Coefficients], terms: Sequence[str]) -> str:
    columns = [
        (heading, [text.number(values[fit.names.index(term)]) for term in terms])
        for name, fit in fits.items()
        for heading, values in ((f"{name}\nestimate", fit.estimates), ("std. err.", fit.errors))
    ]
    return text.grid(terms, columns, "Under each assumption")


def gain(own: Coefficients, normal: Coefficients, terms: Sequence[str], tests: Sequence[Test]) -> str:
    """One line on what the normal law would gain, and on whether its tests pass, with Bonferroni's correction."""
    savings = [1 - normal.errors[normal.names.index(term)] / own.errors[own.names.index(term)] for term in terms]
    least, most = (f"{max(saving, 0.0):.0%}" for saving in (min(savings), max(savings)))
    amount = most if least == most else f"{least} to {most}"
    effect = f"would cut the standard error{'s' * (len(terms) > 1)} by {amount}"
    effect = "would gain no precision" if most == "0%" else effect
    if not tests:
        return f'dist="normal" {effect}, but its law is untested.'
    passed = min(test.pvalue for test in tests) * len(tests) >= _LEVEL
    return f'dist="normal" {effect}. {"These tests pass" if passed else "These tests reject its law"}.'

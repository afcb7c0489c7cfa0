"""The ways to pass one fit or several to a table or a plot."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from censjax.errors import OptionError
from censjax.results.comparison import Comparison
from censjax.results.result import Result

Fits: TypeAlias = Result | Comparison | Mapping[Any, Result] | Sequence[Result]


def named_fits(fits: Fits) -> dict[str, Result]:
    """The fits by name. Those that have none are numbered."""
    if isinstance(fits, Comparison):
        return fits.fits
    if isinstance(fits, Mapping):
        named = {str(name): fit for name, fit in fits.items()}
    else:
        named = {f"({place})": fit for place, fit in enumerate(fits if isinstance(fits, Sequence) else [fits], 1)}
    if not named or not all(isinstance(fit, Result) for fit in named.values()):
        raise OptionError("Expected a fit, a list or dict of fits, or the result of compare.")
    return named

"""The ways to pass one fit or several to a table or a plot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from censjax.errors import OptionError
from censjax.report.protocols import Tabulated

Fit: TypeAlias = Any
"""A result. This layer lies below the results, and knows them only by the frames and arrays that they hand out."""

Fits: TypeAlias = Any
"""A fit, a list or dict of fits, or a comparison."""


def is_comparison(fits: Fits) -> bool:
    return hasattr(fits, "baseline") and hasattr(fits, "fits")


def named_fits(fits: Fits, adapt: Callable[[Any], Fit | None] = lambda other: None) -> dict[str, Fit]:
    """The fits by name. Those that have none are numbered. `adapt` may make a fit of anything else."""
    if is_comparison(fits):
        return fits.fits
    if isinstance(fits, Mapping):
        named = {str(name): fit for name, fit in fits.items()}
    else:
        named = {f"({place})": fit for place, fit in enumerate(fits if isinstance(fits, Sequence) else [fits], 1)}
    named = {name: fit if isinstance(fit, Tabulated) else adapt(fit) for name, fit in named.items()}
    if not named or not all(isinstance(fit, Tabulated) for fit in named.values()):
        raise OptionError("Expected a fit, a list or dict of fits, or the result of compare.")
    return named

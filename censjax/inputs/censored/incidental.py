"""Keeps dummies for many small groups out of nonlinear fits, which they bias however many groups there are.

Each group's coefficient is estimated from its own few rows. Only in least squares and in a Poisson regression does that
noise leave the other coefficients alone. Elsewhere it biases them by about one part in the rows of a group.
"""

from formulaic.parser.types import Term

from censjax.core.likelihood.families.family import Binary
from censjax.core.likelihood.families.gaussian import Gaussian
from censjax.core.likelihood.families.poisson import Poisson
from censjax.errors import IdentificationError
from censjax.inputs.censored.observations import Observations
from censjax.inputs.censored.specification import Specification
from censjax.inputs.formula.syntax import Effect, effect_of

LARGE_GROUP = 30
"""Groups with this many rows on average may get dummies in any fit."""

_FEW_LEVELS = 10


class SmallGroupsError(IdentificationError):
    """`effects` are those of the terms at fault that could be absorbed instead."""

    def __init__(self, message: str, effects: tuple[Effect, ...] = ()) -> None:
        super().__init__(message)
        self.effects = effects


def outnumber(levels: int, rows: int) -> bool:
    """Whether there are more groups than rows in each, so that a bias of that order matters beside the errors."""
    return levels >= _FEW_LEVELS and levels**2 > rows


def are_small(levels: int, rows: int) -> bool:
    return outnumber(levels, rows) and rows < LARGE_GROUP * levels


def small_groups(name: str, levels: int, rows: int, effects: tuple[Effect, ...] = ()) -> SmallGroupsError:
    return SmallGroupsError(
        f"{name} has {levels:,} levels with {rows / levels:.1f} rows each, and this fit needs {LARGE_GROUP}. With "
        "fewer, estimating an effect for each level biases it, however many levels there are. Small groups suit the "
        "default fit of a linear, logit or Poisson model whose regressors are exogenous and not in brackets. A linear "
        "model's outcome may be censored too, at limits that every row states. For instruments, use sel.",
        effects,
    )


def require_large_groups(specification: Specification, data: Observations, rows: int, dist: str) -> None:
    """For a fit of so many `rows`. `dist` names its law, or is "free" or "quantile"."""
    small = {term: count for term, count in _levels(specification) if are_small(count, rows)}
    if small and not _is_immune(specification, data, dist):
        term, levels = next(iter(small.items()))
        raise small_groups(str(term), levels, rows, tuple(filter(None, map(effect_of, small))))


def _levels(specification: Specification) -> list[tuple[Term, int]]:
    return [(term, specification.encoder.level_count(term)) for term in specification.formula.regressors]


def _is_immune(specification: Specification, data: Observations, dist: str) -> bool:
    family, options = type(specification.family), specification.options
    plain = family in (Gaussian, Poisson) and not data.y.hidden.any() and options.error_variance is None
    nothing_to_model = bool(data.complete.all()) and (family is Gaussian or not specification.endogenous)
    return plain and (dist == "free" or (dist == "normal" and nothing_to_model))


def bias_notes(specification: Specification, rows: int) -> tuple[str, ...]:
    """For a binary outcome, whose slopes such dummies inflate the most."""
    return tuple(
        f"With {rows / count:.0f} rows a level, the dummies of {term} inflate the slopes by about "
        f"{count / rows:.1%}. To avoid that, absorb them: | {':'.join(effect)}."
        for term, count in _levels(specification)
        if isinstance(specification.family, Binary) and outnumber(count, rows) and (effect := effect_of(term))
    )

"""Profile confidence sets inside a compiled fit."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from censjax.core.arrays import Array
from censjax.core.inference.profile import Profile, confidence_set
from censjax.core.solve.newton import Objective, Solution
from censjax.errors import OptionError


@dataclass(frozen=True)
class Profiles:
    """Asks a fit for profile confidence sets. Static under `jit`.

    Attributes:
        coefficients: their places among the fit's coefficients.
        calibrate: whether to scale the ratio so that it agrees with the sandwich.
    """

    coefficients: tuple[int, ...]
    levels: tuple[float, ...] = (0.95,)
    calibrate: bool = True

    def __post_init__(self) -> None:
        for name in ("coefficients", "levels"):
            object.__setattr__(self, name, tuple(np.atleast_1d(getattr(self, name)).tolist()))
        if not all(0 < level < 1 for level in self.levels):
            raise OptionError(f"Confidence levels must lie between 0 and 1, not {self.levels}.")


class ProfileSets(NamedTuple):
    """Confidence sets for c coefficients at l levels. They are not differentiable.

    Attributes:
        coefficients: (c,).
        levels: (l,).
        pieces: (c, l, 3, 2) the ends, perhaps infinite, of up to three intervals. The middle one holds the
            estimate, and is NaN only if the search failed. The others are NaN where they do not exist.
    """

    coefficients: Array
    levels: Array
    pieces: Array


def profile_sets(
    request: Profiles | None,
    objective: Objective,
    best: Solution,
    estimates: Array,
    jacobian: Array,
    bread: Array,
    covariance: Array,
    radius: float = float("inf"),
) -> ProfileSets | None:
    """The sets of coefficients that move with the solver's parameters by `jacobian`."""
    if request is None:
        return None
    if not all(0 <= place < len(estimates) for place in request.coefficients):
        raise OptionError(f"The fit has {len(estimates)} coefficients, so it cannot profile {request.coefficients}.")
    estimates, jacobian, bread, covariance = jax.lax.stop_gradient((estimates, jacobian, bread, covariance))

    def one(task: tuple[Array, Array]) -> Array:
        place, critical = task
        direction = jacobian[place]
        factor = covariance[place, place] / (direction @ bread @ direction) if request.calibrate else 1.0
        return estimates[place] + confidence_set(Profile(objective, best, direction, bread, factor * critical, radius))

    places, criticals = np.meshgrid(
        request.coefficients, special.chdtri(1, 1 - np.array(request.levels)), indexing="ij"
    )
    pieces = jax.lax.map(one, (jnp.asarray(places.ravel()), jnp.asarray(criticals.ravel())))
    return ProfileSets(
        jnp.asarray(request.coefficients), jnp.asarray(request.levels), pieces.reshape(*places.shape, 3, 2)
    )

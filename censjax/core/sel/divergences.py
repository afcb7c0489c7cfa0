"""What SEL's inner problem may minimise in place of the empirical likelihood ratio.

Each neighbourhood moves its weights w to the nearest probabilities p under which the moments have mean zero:

    empirical     Σ w log(w / p)
    exponential   Σ p log(p / w) = -log(1 - max_λ Σ w (1 - exp(-λ'ρ)))
    euclidean     Σ (p - w)² / 2, which has the closed form in `euclidean`
"""

from dataclasses import replace

import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.sel.neighbours import Neighbourhoods
from censjax.errors import check_choice

TITLES = {
    "empirical": "smoothed empirical likelihood",
    "euclidean": "smoothed Euclidean likelihood",
    "exponential": "smoothed exponential tilting",
}

# Outside the hull the tilted weights add up to nothing. A smaller sum than this counts as that.
_LEAST_TILTED = 1e-9
# Below this λ'ρ the exponential continues as a parabola, so that a long trial step cannot overflow.
_STEEPEST = -25.0


def measured_by(near: Neighbourhoods, divergence: str) -> Neighbourhoods:
    check_choice("divergence", divergence, tuple(TITLES))
    return replace(near, divergence=divergence)


def reported(near: Neighbourhoods, value: Array) -> Array:
    """The objective on its own scale, from the solvers' value, which for the Euclidean one is n times as large."""
    return value / namespace(near).count_nonzero(near.rows.mass) if near.divergence == "euclidean" else value


def tilted_pairs(w: Array, index: Array) -> tuple[Array, Array, Array]:
    """w (1 - exp(-λ'ρ)), with its first derivative in λ'ρ and minus its second."""
    base = jnp.where(index > _STEEPEST, index, _STEEPEST)
    below, change = index - base, jnp.expm1(-base)
    bend = w * (1 + change)
    return below * bend * (1 - below / 2) - w * change, bend * (1 - below), bend


def tilted_distance(maximum: Array) -> tuple[Array, Array, Array]:
    """Each neighbourhood's distance, its derivative in the inner `maximum`, and whether zero is inside the hull."""
    inside = maximum < 1 - _LEAST_TILTED
    maximum = jnp.where(inside, maximum, 1 - _LEAST_TILTED)
    return -jnp.log1p(-maximum), 1 / (1 - maximum), inside

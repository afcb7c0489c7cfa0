"""Product kernels between a tile of anchors and a tile of rows."""

import jax.numpy as jnp

from censjax.core.arrays import Array

REACH = {"gaussian": 39.0, "epanechnikov": 1.0, "triangular": 1.0, "uniform": 1.0}
"""The distance, in bandwidths, beyond which each kernel is exactly zero in float64."""

# A row exactly one bandwidth away, as on a grid, must not fall in or out of a window by rounding.
_EDGE = 1e-9


def kernel_between(kernel: str, centres: Array, spread: Array, points: Array) -> Array:
    """K (A, R), with a peak of 1, for centres (d, A) with bandwidths `spread` (A,) and points (d, R)."""
    inverse = 1 / spread[:, None]
    if kernel == "gaussian" and len(points) > 2:
        squares = (centres**2).sum(axis=0)[:, None] + (points**2).sum(axis=0) - 2 * centres.T @ points
        return jnp.exp(-0.5 * inverse**2 * squares)

    gaps = [(centre[:, None] - point) * inverse for centre, point in zip(centres, points, strict=True)]
    result = jnp.ones((centres.shape[1], points.shape[1]))
    if kernel == "gaussian":
        return result * jnp.exp(-0.5 * sum(gap**2 for gap in gaps))
    for gap in gaps:
        if kernel == "uniform":
            result *= jnp.abs(gap) <= 1 + _EDGE
        else:
            height = 1 - (gap**2 if kernel == "epanechnikov" else jnp.abs(gap))
            result *= jnp.where(height > _EDGE, height, 0.0)
    return result

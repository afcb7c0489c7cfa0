"""Least squares and whitening, in NumPy or traced."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, is_traced, namespace

# A column this many times as large as what the others leave of it is their combination, up to rounding.
_COLLINEAR = 1e11


def regress(target: Array, design: Array) -> tuple[Array, Array]:
    """Least squares of (m,) or (K, m) on a well-scaled (k, m). Returns the coefficients and the residuals."""
    xp = namespace(target, design)
    gram = design @ design.T
    # The ridge keeps starting values finite when a column is empty on these rows.
    coefficients = xp.linalg.solve(gram + 1e-15 * xp.trace(gram) * xp.eye(len(gram)), design @ target.T).T
    return coefficients, target - coefficients @ design


def whitener(design: Array, total_weight: Array) -> Array:
    """The matrix T (k, k) that gives T @ design orthogonal rows with a mean square of one."""
    xp = namespace(design)
    factor = xp.linalg.qr(design.T, mode="r") / xp.sqrt(total_weight)
    return xp.linalg.inv(factor * xp.sign(xp.diagonal(factor))[:, None]).T


def are_collinear(design: Array, whitener: Array, total_weight: Array = 1.0) -> Array:
    """Whether the rows of a design (k, n) are, judged by its whitener."""
    xp = namespace(design, whitener)
    return ~(xp.abs(whitener * xp.sqrt((design**2).sum(axis=1) / total_weight)).max(initial=0.0) < _COLLINEAR)


def spectral(function: Callable[[Array], Array], matrix: Array) -> Array:
    """Apply a function to the eigenvalues of a symmetric matrix."""
    return (_traced_spectral if is_traced(matrix) else _spectral)(function, matrix)


def _spectral(function: Callable[[Array], Array], matrix: Array) -> Array:
    values, axes = namespace(matrix).linalg.eigh(matrix)
    return axes * function(values) @ axes.T


_traced_spectral = jax.custom_jvp(_spectral, nondiff_argnums=(0,))


@_traced_spectral.defjvp
def _spectral_jvp(
    function: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """By divided differences, since eigenvectors have no derivative where eigenvalues are equal."""
    values, axes = jnp.linalg.eigh(primals[0])
    (images, rates), gaps = jax.jvp(function, (values,), (jnp.ones_like(values),)), values[:, None] - values
    apart = jnp.abs(gaps) > 1e-8 * jnp.abs(values).max()
    slopes = jnp.where(apart, (images[:, None] - images) / jnp.where(apart, gaps, 1.0), rates)
    return axes * images @ axes.T, axes @ (slopes * (axes.T @ tangents[0] @ axes)) @ axes.T


def square_root(covariance: Array) -> Array:
    """R (k, k) with R R' equal to a matrix that has no negative variance."""
    xp = namespace(covariance)
    if is_traced(covariance):
        # Unlike eigenvectors, this has a derivative where two variances are equal.
        return xp.linalg.cholesky(covariance + 1e-15 * xp.trace(covariance) * xp.eye(len(covariance)))
    variances, axes = xp.linalg.eigh(covariance)
    return axes * xp.sqrt(xp.maximum(variances, 0.0))

"""Least squares and whitening, in NumPy or traced."""

from censjax.core.arrays import Array, namespace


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

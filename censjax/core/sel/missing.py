"""The transformed moment ρ = μ + D (g - μ) / π, and the regressions that estimate π and μ."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, add_at, fetched, is_traced, namespace
from censjax.core.sel.neighbours import Neighbourhoods, local_means, with_mass
from censjax.core.solve.implicit import follow
from censjax.core.solve.newton import Derivatives, Solution, maximise


class Smoother(Protocol):
    """A regression that is linear in its target: a pytree that maps values (..., n) to fitted values."""

    def __call__(self, values: Array) -> Array: ...


class KernelSmoother(NamedTuple):
    """Nadaraya-Watson, or cell means. `home` (n,) is each row's anchor, as the anchors were given."""

    near: Neighbourhoods
    home: Array

    def __call__(self, values: Array) -> Array:
        xp = namespace(values)
        means = xp.asarray(local_means(self.near, self.near.arrange(values)))
        return means[..., xp.asarray(self.near.anchor_place)[self.home]]

    def among(self, rows: Array) -> "KernelSmoother":
        """The same regression, fitted only where `rows` (n,) is 1."""
        # A nonlinear moment's curvature is pulled back through this regression.
        near = replace(self.near, reversible=True)
        return self._replace(near=with_mass(near, near.rows.mass * near.arrange(rows)))


class CellSmoother(NamedTuple):
    """Cell means, given each row's cell (n,) and weight (n,), and each cell's total weight (c,)."""

    cells: Array
    weights: Array
    totals: Array

    @classmethod
    def of(cls, cells: Array, weights: Array, count: int) -> "CellSmoother":
        return cls(cells, weights, add_at(namespace(cells, weights).zeros((1, count)), cells, weights[None])[0])

    def __call__(self, values: Array) -> Array:
        xp, weighted = namespace(values, self), (values * self.weights).reshape(-1, len(self.cells))
        sums = add_at(xp.zeros((len(weighted), len(self.totals))), self.cells, weighted)
        return (sums / xp.where(self.totals > 0, self.totals, 1.0))[:, self.cells].reshape(values.shape)

    def among(self, rows: Array) -> "CellSmoother":
        """The same regression, fitted only where `rows` (n,) is 1."""
        return self.of(self.cells, self.weights * rows, len(self.totals))


class SeriesSmoother(NamedTuple):
    """Least squares on a basis (k, n) with weights (n,), given the inverse (k, k) of their Gram matrix."""

    basis: Array
    weights: Array
    inverse: Array

    @classmethod
    def of(cls, basis: Array, weights: Array) -> "SeriesSmoother":
        return cls(basis, weights, _inverse(fetched(_gram(basis, weights))))

    def __call__(self, values: Array) -> Array:
        return self.coefficients(values) @ self.basis

    def coefficients(self, values: Array) -> Array:
        """(..., k) for values (..., n)."""
        return (values * self.weights) @ self.basis.T @ self.inverse

    def leverages(self) -> Array:
        """(n,) the share of each row's own value in its fit."""
        return self.weights * namespace(self.basis).einsum("kn,kn->n", self.inverse @ self.basis, self.basis)


class Missing(NamedTuple):
    """What turns g into ρ.

    Attributes:
        observed: (n,) D, which is 1 where every variable of the moment is seen.
        probability: (n,) π.
        regression: fits μ on the observed rows. None means μ = 0: plain inverse-probability weighting.
    """

    observed: Array
    probability: Array
    regression: Smoother | None

    def transform(self, moments: Array) -> Array:
        """ρ from g, both (..., n). What g holds on the other rows does not matter."""
        xp = namespace(moments, self.observed, self.probability)
        seen = self.observed > 0
        moments = xp.where(seen, moments, 0.0)
        fitted = 0.0 if self.regression is None else self.regression(moments)
        return fitted + (moments - fitted) * (seen / xp.where(seen, self.probability, 1.0))


def smoothed_missing(observed: Array, for_response: Smoother, for_moment: KernelSmoother | CellSmoother) -> Missing:
    """Estimate π with one kernel or cell regression, and prepare μ with another."""
    observed = namespace(observed).asarray(observed, dtype=float)
    return Missing(observed, for_response(observed[None])[0], for_moment.among(observed))


def fit_logit(
    basis: Array, observed: Array, weights: Array, start: Array | None = None, tolerance: float = 1e-10
) -> tuple[Array, Solution]:
    """A weighted logit of D (n,) on a basis (k, n), to a `tolerance` for each row. Returns π and the solution."""
    xp, data = namespace(basis, observed, weights), (basis, observed, weights)
    start, traced = xp.zeros(len(basis)) if start is None else start, is_traced(data)
    frozen, start = jax.lax.stop_gradient((data, start)) if traced else (data, start)
    tolerance *= xp.count_nonzero(weights)

    def derivatives(own: tuple[Array, Array, Array], at: Array) -> Derivatives:
        return logit_derivatives(*own, at)

    solution = maximise(lambda at, _: derivatives(frozen, at), start, tolerance=tolerance, max_steps=60)
    if traced:
        solution = follow(lambda at, _, own: derivatives(own, at), lambda h: _inverse(-h), data, solution)
    return logit_chance(solution.params @ basis), solution


def logit_chance(index: Array) -> Array:
    return 0.5 + 0.5 * namespace(index).tanh(0.5 * index)


def logit_derivatives(basis: Array, observed: Array, weights: Array, coefficients: Array) -> Derivatives:
    xp, index = namespace(basis, observed, weights, coefficients), coefficients @ basis
    odds = xp.exp(-xp.abs(index))
    value = weights @ (observed * index - xp.maximum(index, 0.0) - xp.log1p(odds))
    curvature = _gram(basis, weights * odds / (1 + odds) ** 2)
    return Derivatives(value, basis @ (weights * (observed - logit_chance(index))), -curvature)


def _inverse(gram: Array) -> Array:
    return namespace(gram).linalg.pinv(gram, rtol=1e-11, hermitian=True)


def _gram(basis: Array, weights: Array) -> Array:
    if namespace(basis, weights) is jnp:
        return (basis * weights) @ basis.T
    # Blocks spare NumPy a second copy of the basis.
    parts = (
        basis[:, first : first + 4096] * weights[first : first + 4096] ** 0.5 for first in range(0, len(weights), 4096)
    )
    return sum(part @ part.T for part in parts)

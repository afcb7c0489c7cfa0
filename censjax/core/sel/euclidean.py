"""The Euclidean inner problem, as smoothemplik defines it.

A neighbourhood's distance is m'Ω⁻¹m / 2k. Here m is its mean moment under the kernel's weights, k is the number of rows
that have any weight, and Ω is the plain covariance of those rows' moments. The solvers work on n times the distance,
which is no smaller than the other divergences, so that their tolerances hold.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.sel.multipliers import moment_scale, solve_each
from censjax.core.sel.neighbours import Neighbourhoods, row_sums
from censjax.core.solve.newton import Derivatives

# A variance below this share of the whole sample's is rounding.
_CONSTANT = 1e-12


class Windows(NamedTuple):
    """Of the moments and then their Jacobian, which lie along an axis of length 1 + p.

    Attributes:
        local: (q, 1 + p, M) their means under the kernel's weights.
        plain: (q, 1 + p, M) their means over the k rows.
        covariance: (q, q, 1 + p, M) that of the moments with them, over those rows.
        rows: (M,) k.
        factor: (M,) n / k.
        varies: whether no moment is constant in a neighbourhood that counts.
    """

    local: Array
    plain: Array
    covariance: Array
    rows: Array
    factor: Array
    varies: Array

    @classmethod
    def of(cls, near: Neighbourhoods, moments: Array, jacobian: Array) -> "Windows":
        def term(w: Array, _: None, rows: tuple[Array, Array]) -> tuple[Any, None]:
            both, inside = rows[0], (w > 0) * rows[1]
            products = row_sums(inside, both[:, :1, None] * both)
            return (row_sums(w, both), row_sums(inside, both), products, inside.sum(axis=1)), None

        both = jnp.concatenate([moments[:, None], jacobian], axis=1)
        local, sums, products, rows = near.sweep(term, None, (both, near.rows.mass))[0]
        rows = jnp.where(rows > 0, rows, 1.0)
        plain = sums / rows
        covariance, least = products / rows - plain[:, :1, None] * plain, _CONSTANT * moment_scale(near, moments) ** 2
        varies = (jnp.einsum("qqm->qm", covariance[:, :, 0]) > least[:, None]) | (near.anchors.weights == 0)
        return cls(local, plain, covariance, rows, jnp.count_nonzero(near.rows.mass) / rows, varies.all())

    @property
    def multipliers(self) -> Array:
        """(q, M) Ω⁻¹m."""
        return solve_each(self.covariance[:, :, 0], self.local[:, 0])

    def value(self, near: Neighbourhoods) -> Array:
        return -0.5 * (self.local[:, 0] * self.multipliers).sum(axis=0) @ (near.anchors.weights * self.factor)


def euclidean_derivatives(near: Neighbourhoods, moments: Array, jacobian: Array) -> tuple[Derivatives, Array]:
    """As `sel_derivatives`. The memory holds n / k times the multipliers and times their response."""
    windows = Windows.of(near, moments, jacobian)
    multipliers, outer, moving = (
        windows.multipliers,
        near.anchors.weights * windows.factor,
        windows.covariance[:, :, 1:],
    )
    mixed = windows.local[:, 1:] - jnp.einsum("qrpm,rm->qpm", moving + moving.swapaxes(0, 1), multipliers)
    response = solve_each(windows.covariance[:, :, 0], mixed)
    centres = jnp.einsum("qam,qm->am", windows.plain, multipliers)

    def term(w: Array, anchors: tuple[Array, Array, Array, Array], mass: Array) -> tuple[None, Any]:
        multipliers, weighted, rows, centre = anchors
        even = (w > 0) * mass / rows[:, None]
        return None, (weighted @ (w + even * centre[:, None]), (weighted[:, None] * multipliers) @ even)

    direct, stiffness = near.sweep(term, (multipliers, multipliers * outer, windows.rows, centres[0]), near.rows.mass)[
        1
    ]
    pull = (stiffness * moments).sum(axis=1) - direct
    hessian = jnp.einsum("qpn,qrn->pr", jacobian, (stiffness[:, :, None] * jacobian).sum(axis=1))
    hessian -= (centres[1:] * outer) @ centres[1:].T + jnp.einsum("qpm,qrm->pr", mixed * outer, response)
    gradient, memory = (
        jnp.einsum("qpn,qn->p", jacobian, pull),
        (multipliers * windows.factor, response * windows.factor),
    )
    return Derivatives(windows.value(near), gradient, (hessian + hessian.T) / 2, memory, windows.varies), pull

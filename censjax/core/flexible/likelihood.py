"""The log-likelihood of a flexible law over a block, with its derivatives. It runs in NumPy or traced.

A row depends on the shape through two quantities: g at each end or, for a seen value, g and its slope. Autodiff works
on that small function, whose program is the same for every shape and formula. The chain rule does the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array, namespace
from censjax.core.flexible.law import eta_of, log_hidden, log_scales, slopes_of, spline
from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.core.likelihood.normal import log_cdf, log_pdf


@partial(jax.jit, static_argnums=(0, 1))
def row_terms(hidden: bool, mixed: bool, columns: Array) -> Array:
    """(13, B) each row's weighted value, gradient and Hessian in the two quantities and η.

    Args:
        columns: (5, B) the two quantities, η, `pile` and the weights.
    """

    def of_row(point: list[Array], pile: Array) -> Array:
        first, second, eta = point
        at, row = {"eta": eta} if mixed else {}, {"pile": pile}
        if hidden:
            return log_hidden(first, second, at, row)
        return log_pdf(first, 0.0) + jnp.log(second) + (log_cdf(eta) if mixed else 0.0)

    def terms(column: Array) -> list[Array]:
        *point, pile, weight = column
        first_order = jax.value_and_grad(lambda point: of_row(point, pile))
        value, slopes = first_order(point)
        bends = [
            jax.jvp(lambda own, i=i: first_order([*point[:i], own, *point[i + 1 :]])[1], (point[i],), (1.0,))[1]
            for i in range(3)
        ]
        return [weight * term for term in (value, *slopes, *bends[0], *bends[1], *bends[2])]

    return jnp.array(jax.vmap(terms, in_axes=1)(columns))


class Expansion(NamedTuple):
    """A block's rows at some parameters of the law, whose indices are `location`, `log_scale`, any `eta` and `shape`.

    Attributes:
        terms: as `row_terms` gives them.
        t: (2, B) the standardised ends.
        bases: for each quantity, what takes the slope's coefficients to it and to its two derivatives in t.
        log_scale: as `log_scales` gives it.
        slopes: as `slopes_of` gives them.
        seen: (B,) the weights of the rows if they are seen, and else zeros.
    """

    series: Array
    terms: Array
    t: Array
    bases: list[list[Array]]
    log_scale: tuple[Array, Array, Array]
    slopes: tuple[Array, Array, Array]
    seen: Array
    fits_eta: bool

    @classmethod
    def of(
        cls, hidden: bool, layout: ParameterLayout, params: Array, block: Block, run: Callable = row_terms
    ) -> "Expansion":
        """`run` may be a compiled copy of `row_terms`."""
        xp, parts, series, row = namespace(params, block), layout.split(params), block.designs["series"], block.columns
        slopes, shape = slopes_of(parts["shape"]), spline(layout["shape"].size)
        at = {name: part @ series for name, part in parts.items() if name != "shape"}
        log_scale, eta = log_scales(at["log_scale"]), eta_of(at, row)
        t = (xp.array([row["low"], row["high"]]) - at["location"]) * xp.exp(-log_scale[0])
        bases = [shape.bases(end, 3) for end in t] if hidden else [(own := shape.bases(t[0], 4))[:3], own[1:]]
        further = (0 * block.weights,) * 2 if eta is None else (eta, row["pile"])
        terms = run(
            hidden, eta is not None, xp.array([*(slopes[0] @ own[0] for own in bases), *further, block.weights])
        )
        return cls(series, terms, t, bases, log_scale, slopes, block.weights * (not hidden), "eta" in at)

    def scores(self) -> Array:
        """(p, B) each row's weighted gradient."""
        indices, shape = self._first_order(self._derivative(1))
        parts = [*(self.series * index for index in indices), self.slopes[1][:, None] * shape]
        return namespace(self.terms).concatenate(parts)

    def packed(self) -> Array:
        """The sum over the rows with its derivatives, as `assembler.unpack` reads them."""
        xp, series, (_, rate, bend) = namespace(self.terms), self.series, self.log_scale
        pulls, curvatures = self.terms[1:3], self.terms[4:].reshape(3, 3, -1)
        rises, moves = self._derivative(1), self._moves()
        indices, shape = self._first_order(rises)

        # How each index changes the two quantities and η, and thereby the row's slopes in those three.
        changes = xp.concatenate([moves * rises, 0 * moves[:, :1]], axis=1)
        changes = [*changes, xp.array([0 * rate, 0 * rate, rate**0])][: len(indices)]
        responses = [(curvatures * change).sum(axis=1) for change in changes]
        # The quantities are curved in t, and t in the location and log scale.
        bent, along = pulls * self._derivative(2), pulls * rises
        own = {(a, b): (bent * moves[a] * moves[b]).sum(axis=0) for a, b in ((0, 0), (0, 1), (1, 1))}
        own[0, 1] -= rate * indices[0]
        own[1, 1] += (rate * rate - bend) * (along * self.t).sum(axis=0) - bend * self.seen

        (low, low_rise, _), (high, high_rise, _) = self.bases
        count, cells = len(indices), {}
        for a, response in enumerate(responses):
            for b in range(a, count):
                cells[a, b] = series * ((response * changes[b]).sum(axis=0) + own.get((a, b), 0.0)) @ series.T
            crossed = response[0] * low + response[1] * high
            if a < len(moves):
                crossed += pulls[0] * moves[a, 0] * low_rise + pulls[1] * moves[a, 1] * high_rise
            cells[a, count] = series @ crossed.T * self.slopes[1]
        half = low @ (curvatures[0, 0] / 2 * low + curvatures[0, 1] * high).T + curvatures[1, 1] / 2 * high @ high.T
        total = shape.sum(axis=1)
        cells[count, count] = (half + half.T) * xp.outer(*[self.slopes[1]] * 2) + xp.diag(total * self.slopes[2])
        parts = range(count + 1)
        hessian = xp.block([[cells[a, b] if a <= b else cells[b, a].T for b in parts] for a in parts])
        value = self.terms[0].sum() - self.seen @ self.log_scale[0]
        return xp.concatenate([value[None], *(series @ i for i in indices), total * self.slopes[1], hessian.ravel()])

    def _derivative(self, order: int) -> Array:
        """(2, B) of each quantity in its t."""
        return namespace(self.terms).array([self.slopes[0] @ own[order] for own in self.bases])

    def _moves(self) -> Array:
        """(2, 2, B) the derivatives in the location, and then in the log scale's index, of each t."""
        xp, (log_scale, rate, _) = namespace(self.terms), self.log_scale
        return -xp.array([[xp.exp(-log_scale)] * 2, rate * self.t])

    def _first_order(self, rises: Array) -> tuple[list[Array], Array]:
        """The rows' slopes (B,) in each linear index, and (K, B) in the coefficients of g's slope."""
        pulls = self.terms[1:3]
        location, scale = (self._moves() * (pulls * rises)).sum(axis=1)
        indices = [location, scale - self.seen * self.log_scale[1], *[self.terms[3]] * self.fits_eta]
        return indices, pulls[0] * self.bases[0][0] + pulls[1] * self.bases[1][0]

"""Powell's censored quantile regression, smoothed so that Newton's method and a sandwich apply.

A row whose quantile q lies d inside its limits has the score clip(y - q, -c, c) + (2τ - 1) c, with c = clip(d, 0, h).
Its window never crosses a limit, so a hidden outcome counts exactly as its true value would. A row's weight fades to
zero as q nears a limit. The objective is the integral of that score, over the bandwidth h.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.pieces import by_component
from censjax.core.likelihood.recorded import FAR
from censjax.core.likelihood.rows import Row

# Hall and Sheather's rule suits the density alone. This much more gains precision, and biases little beside it.
_WIDENING = 1.5


class Window(NamedTuple):
    """Outcomes with their limits, and the half-width of their windows where no limit is near."""

    y: Array
    low: Array
    high: Array
    width: Array

    @classmethod
    def of(cls, row: Scalars) -> "Window":
        xp, low, high = namespace(dict(row)), row.get("y_low", -FAR), row.get("y_high", FAR)
        # Near a limit, rounding pulls a quantile to the limit or to the next value. With this inset the two cancel.
        inset = xp.minimum(row["step"], high - low) / 4
        low, high = low + inset, high - inset
        return cls(xp.clip(row["y"], low, high), low, high, xp.minimum(row["bandwidth"], (high - low) / 2))

    def room(self, q: Array) -> Array:
        """d, which is negative beyond a limit."""
        return namespace(self, q).minimum(q - self.low, self.high - q)

    def reach(self, q: Array) -> Array:
        """c."""
        return namespace(self, q).clip(self.room(q), 0.0, self.width)

    def integral(self, q: Array, level: Array) -> Array:
        """Of the score in q. It has one part for the stretch next to each limit, and one for that between them."""
        xp, (y, low, high, width) = namespace(self, q), self

        def beside(room: Array, outcome: Array, share: Array) -> Array:
            reach = xp.clip(room, 0.0, width)
            return share * reach**2 - xp.maximum(reach - outcome / 2, 0.0) ** 2

        residual = y - xp.clip(q, low + width, high - width)
        clipped = xp.clip(residual, -width, width)
        middle = -clipped * (residual - clipped / 2) - (2 * level - 1) * width * residual
        return middle + beside(q - low, y - low, level) + beside(high - q, high - y, 1 - level)

    def curvature(self, q: Array, level: Array) -> Array:
        """Minus the score's derivative in q."""
        xp, reach = namespace(self, q), self.reach(q)
        within = xp.abs(self.y - q) < reach
        growth = ((reach > 0) & (reach < self.width)) * xp.sign(self.low + self.high - 2 * q)
        return within - growth * (xp.sign(self.y - q) * ~within + 2 * level - 1)


@dataclass(frozen=True)
class OutcomeIndex:
    """η for a row that shows every regressor. It is linear in the parameters, so its gradient is the row's design."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        piece = by_component(self.row.model, at, columns)[1]
        return piece.outcome_index(self.row.model, columns["x"], columns) + at.get("curves", 0.0)


@dataclass(frozen=True)
class QuantileRow(Row):
    """Its shared columns are the `level` τ, the `bandwidth`, the outcome's rounding `step` and a `tether`.

    The objective is flat in q beyond a limit, and between the outcomes of a small group. The tether is a faint pull
    towards the recorded outcome, which leads back from the first and picks one point of the second.
    """

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        q, window = OutcomeIndex(self)(at, row), Window.of(row)
        return window.integral(q, row["level"]) / row["bandwidth"] - row["tether"] * (1 + (window.y - q) ** 2) ** 0.5


def window_share(level: float, rows: Array, coefficients: int) -> Array:
    """The share of the rows that the windows should hold. It shrinks so fast that the smoothing's bias vanishes."""
    normal = NormalDist()
    z = normal.inv_cdf(level)
    constant = 1.5 * (normal.inv_cdf(0.975) * normal.pdf(z)) ** 2 / (2 * z**2 + 1)
    half = _WIDENING * (constant * max(coefficients / 3, 1) ** 0.5 / rows) ** (1 / 3)
    return 2 * namespace(rows).minimum(half, 0.7 * min(level, 1 - level))

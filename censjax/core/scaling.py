"""Moves a censored regression to internal units, in which every parameter has the same scale."""

from collections.abc import Mapping
from typing import NamedTuple

from censjax.core.arrays import Array, namespace
from censjax.core.assembler import Layout
from censjax.core.solve.linear import regress, whitener


class Columns(NamedTuple):
    """The columns of a censored regression, over m rows.

    Only their weighted cross-products matter to scaling and starting values. So the rows may be the
    data, each times the root of its weight, or the few rows of a triangular factor of those.

    Attributes:
        one: (m,) the constant.
        y: (m,).
        x: (m,).
        designs: each (k, m).
    """

    one: Array
    y: Array
    x: Array
    designs: dict[str, Array]


class Scaling(NamedTuple):
    """The map to internal units: y' = (y - W'a) / y_scale, x' = (x - x_shift) / x_scale, whitened designs.

    Attributes:
        whiteners: each design's T.
        constants: the coefficients on each whitened design that come closest to the constant.
        outcome_fit: a, on the whitened design of the outcome equation.
    """

    whiteners: dict[str, Array]
    constants: dict[str, Array]
    outcome_fit: Array
    y_scale: Array
    x_shift: Array
    x_scale: Array

    @classmethod
    def of(cls, columns: Columns, designs: Mapping[str, str]) -> "Scaling":
        """Measure the columns. `designs` names the design behind each index."""
        xp = namespace(columns)
        total = columns.one @ columns.one
        whiteners = {name: whitener(design, total) for name, design in columns.designs.items()}
        white = {name: whiteners[name] @ design for name, design in columns.designs.items()}
        constants = {name: design @ columns.one / total for name, design in white.items()}
        outcome_fit, y_left = regress(columns.y, white[designs["gamma"]])

        # Shifting x leaves the model as it is only if both of its equations have a constant.
        shiftable = xp.minimum(*(constants[designs[name]] @ constants[designs[name]] for name in ("gamma", "theta")))
        x_shift = xp.where(shiftable > 1 - 1e-13, columns.x @ columns.one / total, 0.0)
        x_left = columns.x - x_shift * columns.one
        y_scale, x_scale = xp.sqrt(y_left @ y_left / total), xp.sqrt(x_left @ x_left / total)
        return cls(whiteners, constants, outcome_fit, y_scale, x_shift, x_scale)

    def apply(self, columns: Columns, designs: Mapping[str, str]) -> Columns:
        """Put columns in internal units."""
        white = {name: self.whiteners[name] @ design for name, design in columns.designs.items()}
        y = (columns.y - self.outcome_fit @ white[designs["gamma"]]) / self.y_scale
        return Columns(columns.one, y, (columns.x - self.x_shift * columns.one) / self.x_scale, white)

    def restoring(self, layout: Layout) -> tuple[Array, Array]:
        """The offset (p,) and Jacobian (p, p) that take internal parameters to the data's units."""
        xp = namespace(self)
        design_of = {index.name: index.design for index in layout.indices if index.design}
        constant = {name: self.constants[design] for name, design in design_of.items()}

        slopes = layout.split(xp.eye(layout.size))
        slopes["beta"] = slopes["beta"] * self.y_scale / self.x_scale
        slopes["gamma"] = slopes["gamma"] * self.y_scale - self.x_shift * constant["gamma"][:, None] * slopes["beta"]
        offsets = layout.split(xp.zeros(layout.size)) | {
            "gamma": self.outcome_fit,
            "log_sigma_e": xp.log(self.y_scale) * constant.get("log_sigma_e", 1.0),
        }
        if "theta" in slopes:
            slopes["theta"] = slopes["theta"] * self.x_scale
            offsets["theta"] = self.x_shift * constant["theta"]
            offsets["log_sigma_v"] = xp.log(self.x_scale) * constant.get("log_sigma_v", 1.0)
        for name, design in design_of.items():
            slopes[name] = self.whiteners[design].T @ slopes[name]
            offsets[name] = self.whiteners[design].T @ offsets[name]
        return layout.join(offsets), layout.join(slopes)

    def log_jacobian(self, total_weight: Array, seen_weight: Array) -> Array:
        """What to add to an internal log-likelihood to get that of the data."""
        xp = namespace(self)
        return -total_weight * xp.log(self.y_scale) - seen_weight * xp.log(self.x_scale)

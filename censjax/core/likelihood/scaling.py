"""Moves a model to internal units, in which every parameter has the same scale. It runs in NumPy or traced."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Block, Index, ParameterLayout
from censjax.core.likelihood.model import Model, Pattern
from censjax.core.likelihood.recorded import FAR, Recorded
from censjax.core.likelihood.scalar_algebra import cholesky
from censjax.core.solve.linear import regress, whitener

# A design spans another if what it leaves unexplained has at most this share of the other's mean square.
_SPANNED = 1e-14


class Columns(NamedTuple):
    """The columns of a model over m rows, with hidden values guessed.

    Only their weighted cross-products matter to scaling and starting values. So the rows may be the
    data, each times the root of its weight, or the few rows of a triangular factor of those.

    Attributes:
        features: (F, m) the constant, the standardised regressors and the basis.
        y: (m,) the family's guess at η.
        terms: (T, m) each shape times each column of its design.
        designs: each (k, m).
    """

    features: Array
    y: Array
    terms: Array
    designs: dict[str, Array]

    @property
    def one(self) -> Array:
        return self.features[0]

    @property
    def total(self) -> Array:
        return self.one @ self.one


class Scaling(NamedTuple):
    """The map to internal units: whitened designs, standardised regressors, and y' = (y - W'a) / y_scale.

    Attributes:
        whiteners: each design's T.
        constants: the coefficients on each whitened design that come closest to the constant.
        y_fit: a, on the whitened W and in units of `y_scale`.
        x_centre, x_spread: (K,). The centre is 0 unless both W and Z hold a constant.
        shapes: (S, F) the shapes, recombined to be far from collinear.
        jacobian: takes the leading parameters to the outcome's coefficients, γ and then each βt.
    """

    whiteners: dict[str, Array]
    constants: dict[str, Array]
    y_fit: Array
    y_scale: Array
    x_centre: Array
    x_spread: Array
    shapes: Array
    jacobian: Array

    @classmethod
    def of(
        cls, model: Model, fitted: Columns, everyone: Columns, shapes: Array, centre: Array, spread: Array
    ) -> "Scaling":
        """The outcome's equation takes its units from the `fitted` rows, so that a row left out has no say."""
        xp, names = namespace(everyone), [model.design(equation) for equation in model.outcome_equations]
        relative = "" if model.family.has_units else model.design("log_sigma_e")
        own = {"", *names, *[model.design("log_sigma_e")] * model.family.has_units}
        rows = {name: fitted if name in own else everyone for name in ("", *everyone.designs)}
        whiteners = {name: whitener(part.designs[name], part.total) for name, part in rows.items() if name}
        # Only ratios of a binary outcome's spread are identified. Without the constant, it is 1 at the design's mean.
        whiteners |= {relative: whiteners[relative][1:]} if relative else {}

        def white(name: str, part: Columns) -> Array:
            return whiteners[name] @ part.designs[name] if name else part.one[None]

        @cache
        def span(name: str, by: str) -> Array:
            """The coefficients of one whitened design on another."""
            if name == by:
                return np.eye(len(whiteners[name]) if name else 1)
            return white(name, rows[by]) @ white(by, rows[by]).T / rows[by].total if by else span(by, name).T

        def spanned(name: str, by: str) -> Array:
            if name == by or model.plain:
                return 1.0
            whole = white(name, everyone)
            return xp.sum((whole - span(name, by) @ white(by, everyone)) ** 2) <= _SPANNED * xp.sum(whole**2)

        y_fit, y_scale, controls = xp.zeros(len(whiteners["gamma"])), xp.ones(()), white("gamma", fitted)
        if model.family.has_units:
            y_fit = controls @ fitted.y / fitted.total
            y_scale = xp.sqrt(xp.sum((fitted.y - y_fit @ controls) ** 2) / fitted.total)

        def inner(left: Array, right: Array) -> Array:
            # This leaves the kernel's one shape as the standardised regressor itself.
            if model.plain:
                return xp.sum(left * right)
            return (left @ fitted.features) @ (right @ fitted.features) / fitted.total

        shapes, recipes = _orthonormal(shapes, len(fitted.features), inner, lambda t, s: spanned(names[t], names[s]))
        lines = [xp.hstack([recipes[t][s] * span(b, a).T for t, b in enumerate(names)]) for s, a in enumerate(names)]
        jacobian = xp.vstack([whiteners[n].T @ line if n else line for n, line in zip(names, lines, strict=True)])
        constants = {name: span("", name)[0] for name in whiteners}
        return cls(whiteners, constants, y_fit / y_scale, y_scale, centre, spread, shapes, y_scale * jacobian)

    @property
    def widths(self) -> dict[str, int]:
        return {name: len(matrix) for name, matrix in self.whiteners.items()}

    def constant(self, index: Index) -> Array:
        """The parameters that make an index 1."""
        return self.constants[index.design] if index.design else np.ones(1)

    def whitened(self, designs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: self.whiteners[name] @ design for name, design in designs.items()}

    def block(
        self, model: Model, pattern: Pattern, y: Recorded, x: Recorded, designs: Mapping[str, Array], weights: Array
    ) -> Block:
        """Rows in internal units, for a standardised x (K, B). They need not hide all that `pattern` does."""
        xp, white, y = namespace(y, x, weights), self.whitened(designs), model.family.latent(y)
        if model.family.has_units:
            value = y.value / self.y_scale - self.y_fit @ white["gamma"]
            y = y._replace(value=value, radius=y.radius / self.y_scale if pattern.outcome else y.radius)
        columns = {"x": x.value, "y": y.value}
        hidden = [("x", x, FAR)] * (not pattern.complete) + [("y", y, model.family.far)] * pattern.outcome
        for name, part, far in hidden:
            # A seen value gets open ends, which keeps it finite in a row function that is masked out.
            radius = xp.where(part.hidden, xp.minimum(part.radius, far), far)
            columns |= {f"{name}_side": 1.0 * part.side, f"{name}_radius": radius, f"{name}_pile": 1.0 * part.pile}
        return Block(white, columns, weights, {} if model.plain else {"shapes": self.shapes})

    def with_limits(self, block: Block, y: Array, ends: tuple[Array, Array]) -> Block:
        """With the ends (B,) between which the outcome is seen. They and `y` are in the data's units."""
        xp, far = namespace(y), FAR * self.y_scale
        low, high = (block.columns["y"] + xp.clip(end - y, -far, far) / self.y_scale for end in ends)
        return block._replace(columns=block.columns | {"y_low": low, "y_high": high})

    def outcome_map(self, layout: ParameterLayout) -> tuple[Array, Array]:
        """The offset (k,) and Jacobian (k, p) of the outcome's coefficients."""
        padding = (0, 0), (0, layout.size - len(self.jacobian))
        return self.jacobian[:, : len(self.y_fit)] @ self.y_fit, namespace(self).pad(self.jacobian, padding)

    def equation_map(self, index: Index) -> tuple[Array, Array]:
        """The offset and matrix that take another index's parameters to the data's units."""
        xp, (equation, _, j) = namespace(self), index.name.rpartition("_")
        shift, factor = 0.0, 1.0
        if equation == "theta":
            shift, factor = self.x_centre[int(j)], self.x_spread[int(j)]
        elif equation != "eta":
            shift = xp.log(self.y_scale if index.name == "log_sigma_e" else self.x_spread[int(j)])
        matrix = self.whiteners[index.design].T if index.design else xp.eye(1)
        return shift * matrix @ self.constant(index), factor * matrix

    def log_jacobian(self, y_seen: Array, x_seen: Array) -> Array:
        """What to add to an internal log-likelihood, given the total weights of the seen values."""
        xp = namespace(self)
        return -y_seen * xp.log(self.y_scale) - xp.sum(x_seen * xp.log(self.x_spread))

    def starting_values(self, model: Model, shown: Columns, everyone: Columns, seen_shares: Array) -> dict[str, Array]:
        """By index: least squares on the rows `shown` for the outcome, and on all for the regressors."""
        xp, count, layout, known = namespace(self), model.regressors, model.layout(self.widths), len(self.y_fit)
        controls, recipes = shown.designs["gamma"], self.jacobian[:, known:].T / self.y_scale
        white = self.whiteners["gamma"] @ controls
        terms = recipes[:, :known] @ controls + recipes[:, known:] @ shown.terms
        outcome, left = regress(shown.y / self.y_scale - self.y_fit @ white, xp.concatenate([white, terms]))
        levels = {"log_sigma_e": 0.5 * xp.log(left @ left / shown.total) if model.family.has_units else 0.0}
        levels |= {f"eta_{j}": 0.3 + seen_shares[j] for j in model.mixed}
        start = {name: outcome[layout.slices[name]] for name in model.outcome_equations}
        if count:
            proxies = self.whiteners[model.design("theta")] @ everyone.designs[model.design("theta")]
            guesses = everyone.features[1 : count + 1]
            # A traced design is whitened on all the rows, which saves compiling a solve.
            theta = regress(guesses, proxies)[0] if xp is np else guesses @ proxies.T / everyone.total
            left = guesses - theta @ proxies
            root = cholesky(left @ left.T / everyone.total + 1e-8 * np.eye(count))
            start |= {f"theta_{j}": theta[j] for j in range(count)}
            levels |= {f"log_sigma_v_{j}": xp.log(root[j][j]) for j in range(count)}
            levels |= {f"lower_{i}_{j}": root[i][j] / root[i][i] for i in range(count) for j in range(i)}
        return {i.name: levels.get(i.name, 0.0) * self.constant(i) for i in layout.indices} | start


def _orthonormal(shapes: Array, size: int, inner: Callable, spanned: Callable) -> tuple[Array, list[Array]]:
    """Recombine the shapes to be far from collinear. Returns them, and the recipes of the constant and of each."""
    done, recipes = [np.eye(size)[0]], list(np.eye(len(shapes) + 1))
    for t in range(1, len(recipes)):
        shape, recipe = shapes[t - 1], recipes[t]
        for s in range(t):
            # Taking out an earlier shape leaves the model as it is only if that shape's design spans this one's.
            overlap = spanned(t, s) * inner(shape, done[s])
            shape, recipe = shape - overlap * done[s], recipe - overlap * recipes[s]
        length = inner(shape, shape) ** 0.5
        done.append(shape / length)
        recipes[t] = recipe / length
    return namespace(done).stack(done)[1:], recipes

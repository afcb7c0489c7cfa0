"""Moves a joint model to internal units, and finds its starting values. It runs in NumPy or traced."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.assembler import Block, Layout
from censjax.core.joint.model import FAR, JointModel
from censjax.core.solve.linear import regress, whitener


class Bounds(NamedTuple):
    """Values that lie between two ends, which are equal if the value is seen and infinite where they are open."""

    low: Array
    high: Array

    @property
    def hidden(self) -> Array:
        return self.low != self.high

    @property
    def recorded(self) -> Array:
        """The value, the bracket's middle or the limit, and 0 where both ends are open."""
        xp = namespace(self)
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        return (xp.where(has_low, self.low, 0.0) + xp.where(has_high, self.high, 0.0)) / (1 + (has_low & has_high))


class Standardised(NamedTuple):
    """Variables (K, n) less a `centre` (K, 1) and over a `spread` (K, 1). `values` guesses the hidden ones."""

    bounds: Bounds
    values: Array
    centre: Array
    spread: Array

    @classmethod
    def of(cls, bounds: Bounds, weights: Array) -> "Standardised":
        xp = namespace(bounds, weights)
        has_low, has_high, recorded = xp.isfinite(bounds.low), xp.isfinite(bounds.high), bounds.recorded
        known = has_low | has_high
        shares = weights * known / (known @ weights)[:, None]
        centre = _constant(xp.sum(shares * recorded, axis=1, keepdims=True))
        spread = _constant(xp.sqrt(xp.sum(shares * (recorded - centre) ** 2, axis=1, keepdims=True)))
        values = known * (recorded - centre) / spread + 0.5 * (has_low * 1.0 - has_high)
        return cls(bounds, values, centre, spread)


class JointScaling(NamedTuple):
    """The map from internal parameters back to the data's units.

    Attributes:
        offset, jacobian: give the outcome's coefficients, γ and then each βt, from as many leading parameters.
        whitener: T of the regressors' design Z.
        constant: the coefficients on the whitened Z that give the constant.
        y_fit: the coefficients on the whitened W that were taken out of y, in units of `y_scale`.
    """

    offset: Array
    jacobian: Array
    whitener: Array
    constant: Array
    y_fit: Array
    y_scale: Array
    x_centre: Array
    x_spread: Array

    def log_jacobian(self, y_seen: Array, x_seen: Array) -> Array:
        """What to add to an internal log-likelihood, given the total weights of the seen values."""
        xp = namespace(self)
        return -y_seen * xp.log(self.y_scale) - xp.sum(x_seen * xp.log(self.x_spread))


class Scaled(NamedTuple):
    """A sample in internal units, with starting values by index. Its rows still need an `order` and a rule."""

    sample: Block
    start: dict[str, Array]
    scaling: JointScaling


def scale(
    model: JointModel,
    y: Bounds,
    x: Standardised,
    matrices: Mapping[str, Array],
    designs: Mapping[str, str],
    shared: Mapping[str, Array],
    features: Array,
    weights: Array,
    whiten: Callable[[Array, Array], Array] = whitener,
) -> Scaled:
    """Scale a sample. The map is a constant to JAX, since the fit does not depend on it.

    Args:
        matrices: each design (k, n) by name. `designs` names those of `gamma` and `theta`.
        shared: `shapes` (S, F), each user's term as a combination of `features` (F, n), and what the basis needs.
        weights: (n,) with mean 1.
    """
    xp, rows = namespace(y, x, weights), len(weights)
    root = _constant(xp.sqrt(weights / rows))
    whiteners = {name: whiten(_constant(matrix) * root, 1.0) for name, matrix in matrices.items()}
    white = {name: whiteners[name] @ matrix for name, matrix in matrices.items()}
    rooted: dict[str | None, Array] = {None: root[None], **{name: _constant(m) * root for name, m in white.items()}}
    outcome_designs = [designs["gamma"], *model.modifiers]
    features = _constant(features)

    spans = {(a, b): rooted[a] @ rooted[b].T for a in set(outcome_designs) for b in set(outcome_designs)}
    shapes, mixing = _orthonormal(shared["shapes"], features * root, outcome_designs, spans)
    columns, target, y_fit, y_scale = _outcome(model, y, white[designs["gamma"]], weights)
    slopes = xp.block(
        [
            [mixing[t][s] * spans[own, other] for t, other in enumerate(outcome_designs)]
            for s, own in enumerate(outcome_designs)
        ]
    )
    ends = np.cumsum([0, *(len(rooted[name]) for name in outcome_designs)])
    restore = [whiteners[name].T if name else xp.eye(1) for name in outcome_designs]
    jacobian = y_scale * xp.concatenate([matrix @ slopes[ends[s] : ends[s + 1]] for s, matrix in enumerate(restore)])
    offset = jacobian[:, : ends[1]] @ y_fit

    terms = [rooted[name] * (shape @ features) for name, shape in zip(model.modifiers, shapes[1:], strict=True)]
    coefficients, left = regress(_constant(target) * root, xp.concatenate([rooted[designs["gamma"]], *terms]))
    names = ["gamma", *(f"beta_{t}" for t in range(len(model.modifiers)))]
    start = {name: coefficients[ends[s] : ends[s + 1]] for s, name in enumerate(names)}
    start |= {"log_sigma_e": 0.5 * xp.log(left @ left), "kappa": xp.zeros(len(model.endogenous))}
    proxies = rooted[designs["theta"]]
    if model.regressors:
        start |= _law_start(_constant(x.values) * root, proxies)

    columns |= {"x": x.values} | _ends("x", x.bounds, x.centre, x.spread)
    sample = Block(white, columns, weights, {**shared, "shapes": shapes[1:]})
    law = whiteners[designs["theta"]], proxies @ root
    return Scaled(sample, start, JointScaling(offset, jacobian, *law, y_fit, y_scale, x.centre[:, 0], x.spread[:, 0]))


def outcome_map(scaling: JointScaling, layout: Layout) -> tuple[Array, Array]:
    """The offset (k,) and Jacobian (k, p) of the outcome's coefficients."""
    xp = namespace(scaling)
    return scaling.offset, xp.pad(scaling.jacobian, ((0, 0), (0, layout.size - len(scaling.offset))))


def _constant(array: Array) -> Array:
    return jax.lax.stop_gradient(array) if isinstance(array, jax.Array) else array


def _ends(name: str, bounds: Bounds, centre: Array, spread: Array) -> dict[str, Array]:
    """A seen value gets open ends, which keeps it finite in a row function that is masked out."""
    xp, hidden, ends = namespace(bounds, centre), bounds.hidden, {}
    for end, values, far in (("low", bounds.low, -FAR), ("high", bounds.high, FAR)):
        finite = hidden & xp.isfinite(values)
        ends[f"{name}_{end}"] = xp.where(finite, (xp.where(finite, values, 0.0) - centre) / spread, far)
    return ends


def _orthonormal(
    shapes: Array, features: Array, designs: list[str | None], spans: Mapping[tuple, Array]
) -> tuple[Array, list[Array]]:
    """Recombine the constant and the shapes to be far from collinear. Returns them, and each one's recipe."""
    xp, gram = namespace(shapes, features), features @ features.T
    done, recipes = [xp.eye(len(gram))[0]], list(xp.eye(len(designs)))
    for t in range(1, len(designs)):
        shape, recipe = shapes[t - 1], recipes[t]
        for s in range(t):
            # Taking out an earlier shape leaves the model as it is only if that shape's design spans this one's.
            span = spans[designs[t], designs[s]]
            overlap = (xp.sum(span**2) > len(span) * (1 - 1e-12)) * (shape @ gram @ done[s])
            shape, recipe = shape - overlap * done[s], recipe - overlap * recipes[s]
        size = xp.sqrt(shape @ gram @ shape)
        done.append(shape / size)
        recipes[t] = recipe / size
    return xp.stack(done), recipes


def _outcome(
    model: JointModel, y: Bounds, controls: Array, weights: Array
) -> tuple[dict[str, Array], Array, Array, Array]:
    """The outcome's columns, a stand-in for η to take starting values from, and what was taken out of y."""
    xp = namespace(y, controls)
    if model.family != "gaussian":
        value, columns = y.low, {"y": y.low}
        if model.family == "probit":
            columns |= {"y_low": FAR * (value - 1), "y_high": FAR * value}
        target = xp.log(value + 0.5) if model.family == "poisson" else (2 * value - 1) * (1 + (model.family == "logit"))
        return columns, target, xp.zeros(len(controls)), xp.ones(())
    guess = Standardised.of(Bounds(y.low[None], y.high[None]), weights)
    values = xp.where(y.hidden, guess.centre[0] + guess.spread[0] * guess.values[0], y.recorded)
    fit = _constant(controls @ (values * weights) / len(weights))
    fitted = fit @ controls
    size = _constant(xp.sqrt(weights @ (values - fitted) ** 2 / len(weights)))
    scaled = (values - fitted) / size
    return {"y": scaled} | _ends("y", y, fitted, size), scaled, fit / size, size


def _law_start(values: Array, proxies: Array) -> dict[str, Array]:
    """Least squares of the guessed regressors on a whitened design. Both carry the roots of the weights."""
    xp, count = namespace(values, proxies), len(values)
    theta = values @ proxies.T
    root = xp.linalg.cholesky(values @ values.T - theta @ theta.T + 1e-8 * xp.eye(count))
    sds = xp.diagonal(root)
    scalars = {"log_sigma_v": xp.log(sds), "lower": (root / sds[:, None])[np.tril_indices(count, -1)]}
    return scalars | {f"theta_{j}": theta[j] for j in range(count)}

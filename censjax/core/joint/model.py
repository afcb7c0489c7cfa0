"""The row function of the joint model.

    x = Θ Z + v,   η = W'γ + Σt (Bt'βt) st(x) + κ'v,   y ~ family(η)

x holds K regressors, and v is normal or a mixture of normals. Each shape st is a combination of the features
(1, x, basis(x)), and its slope may vary with a design Bt. Any of y and x may be known only to lie in an interval.

The indices are `gamma`, `beta_t`, `log_sigma_e`, `kappa`, `theta_j`, the covariance's `log_sigma_v` and `lower`,
and a mixture's `logit`, `shift` and `log_ratio`. The columns are `y` and `x`, their ends `y_low`, `y_high`, `x_low`
and `x_high`, the permutation `order` that puts the seen regressors first, the matrix `shapes`, and a `Rule`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array, namespace
from censjax.core.assembler import Index, Layout
from censjax.core.joint.integrals import log_box, log_integral, log_sum
from censjax.core.joint.small import Matrix, Vector, cholesky, dot, gram, listed, plus, times, transposed
from censjax.core.normal import log_between, log_pdf
from censjax.core.normal_model import Scalars

FAMILIES = ("gaussian", "logit", "probit", "poisson")
MOST_HIDDEN = 6
"""The most regressors that one row may hide."""

FAR = 1e4
"""Stands for an open end, in internal units. Unlike infinity it keeps derivatives finite."""

Atom = tuple[int, int, int | None]
"""A regressor, a power and perhaps a knot: x ** power, or max(x - knot, 0) ** power."""


@dataclass(frozen=True)
class Powers:
    """Features that are products of atoms. They span polynomials, splines and products of regressors."""

    features: tuple[tuple[Atom, ...], ...]

    def __call__(self, x: Array, row: Mapping[str, Array]) -> list[Array]:
        values = []
        for first, *others in self.features:
            values.append(self._atom(first, x, row))
            for atom in others:
                values[-1] = values[-1] * self._atom(atom, x, row)
        return values

    @staticmethod
    def _atom(atom: Atom, x: Array, row: Mapping[str, Array]) -> Array:
        j, power, knot = atom
        return (x[j] if knot is None else namespace(x).maximum(x[j] - row["knots"][knot], 0.0)) ** power


@dataclass(frozen=True)
class JointModel:
    """All that is static about a model.

    Attributes:
        regressors: K, the number of censored regressors.
        modifiers: for each shape, the name of the design Bt, or None if its slope is constant.
        endogenous: the regressors that are correlated with the outcome's error.
        basis: maps x (K,) and the row to the features beyond 1 and x. None if η is linear in x.
        points: the nodes of a quadrature. A simulation has about twice as many draws.
    """

    family: str
    regressors: int
    modifiers: tuple[str | None, ...]
    endogenous: tuple[int, ...] = ()
    basis: Callable[[Array, Mapping[str, Array]], Sequence[Array]] | None = None
    components: int = 1
    points: int = 32

    def layout(self, sizes: Mapping[str, int], designs: Mapping[str, str], law: bool = True) -> Layout:
        """The parameters, outcome first. `designs` names those of `gamma` and `theta`, and `sizes` their widths."""
        count, extra = self.regressors, self.components - 1
        indices = [Index("gamma", designs["gamma"], sizes[designs["gamma"]])]
        indices += [Index(f"beta_{t}", name, sizes[name] if name else 1) for t, name in enumerate(self.modifiers)]
        scalars = {"log_sigma_e": int(self.family == "gaussian")}
        if law and count:
            scalars |= {"kappa": len(self.endogenous), "log_sigma_v": count, "lower": count * (count - 1) // 2}
        indices += [Index(name, None, size) for name, size in scalars.items()]
        if law and count:
            indices += [Index(f"theta_{j}", designs["theta"], sizes[designs["theta"]]) for j in range(count)]
            indices += [Index("logit", None, extra), *(Index(n, None, extra * count) for n in ("shift", "log_ratio"))]
        return Layout(tuple(index for index in indices if index.size), wide=True)

    @property
    def closed_form(self) -> bool:
        """Whether the regressors and the latent outcome are jointly normal."""
        return self.basis is None and self.family in ("gaussian", "probit")

    def features(self, x: Array, row: Mapping[str, Array]) -> list[Array]:
        """Those after the constant, for x (K,) or (K, n)."""
        return [*(x[j] for j in range(self.regressors)), *(self.basis(x, row) if self.basis else ())]


class Law(NamedTuple):
    """The law of v: components with `weights` (C,), each with a mean and the root of a covariance.

    In a mixture each entry of `offset` and `root` is (C,). The components share their correlations.
    """

    weights: Array
    offset: Vector
    root: Matrix

    @classmethod
    def of(cls, model: JointModel, at: Scalars) -> "Law":
        count, lower = model.regressors, iter(listed(at.get("lower", [])))
        sds = [jnp.exp(log_sd) for log_sd in listed(at["log_sigma_v"])]
        weights: Array = np.ones(1)
        offset = [0.0] * count
        if model.components > 1:
            # The first component is the origin of the others' traits.
            axes = np.eye(model.components)[1:]
            weights, shifts, log_ratios = jnp.exp(dot(listed(at["logit"]), axes)), at["shift"], at["log_ratio"]
            weights = weights / weights.sum()
            moves = [dot(listed(shifts)[j::count], axes) for j in range(count)]
            offset = [sd * (move - jnp.sum(weights * move)) for sd, move in zip(sds, moves, strict=True)]
            sds = [sd * jnp.exp(dot(listed(log_ratios)[j::count], axes)) for j, sd in enumerate(sds)]
        root = [
            [sd * next(lower) if j < i else sd if j == i else 0.0 for j in range(count)] for i, sd in enumerate(sds)
        ]
        return cls(weights, offset, root)

    @property
    def covariance(self) -> Array:
        """(K, K) of the whole mixture."""
        moments = gram([[offset, *line] for offset, line in zip(self.offset, self.root, strict=True)])
        return jnp.array([[jnp.sum(self.weights * moment) for moment in line] for line in moments])

    def loadings(self, model: JointModel, at: Scalars) -> Vector:
        """κ. An exogenous regressor gets the loading that leaves it uncorrelated with the error."""
        kappa = dict(zip(model.endogenous, listed(at.get("kappa", [])), strict=True))
        if kappa and (others := [j for j in range(model.regressors) if j not in kappa]):
            lines = self.covariance[np.array(others)]
            shared = lines[:, np.array(model.endogenous)] @ jnp.array(list(kappa.values()))
            kappa |= zip(others, -jnp.linalg.solve(lines[:, np.array(others)], shared), strict=True)
        return [kappa.get(j, 0.0) for j in range(model.regressors)]


def regressor_means(model: JointModel, at: Scalars) -> Vector:
    return [at[f"theta_{j}"] for j in range(model.regressors)]


def feature_slopes(model: JointModel, at: Scalars, row: Scalars) -> Vector:
    """The coefficients of η on the constant and the features."""
    return times(transposed(row["shapes"]), [at[f"beta_{t}"] for t in range(len(model.modifiers))])


def outcome_index(model: JointModel, at: Scalars, row: Scalars, x: Vector, kappa: Vector = ()) -> Array:
    """η at the regressors x. Without `kappa` it leaves out the term κ'v."""
    index = at["gamma"] + dot(feature_slopes(model, at, row), [1.0, *model.features(x, row)])
    return index + dot(kappa, plus(x, regressor_means(model, at), -1.0)) if model.endogenous else index


@dataclass(frozen=True)
class JointRow:
    """The log-likelihood of a row that hides so many regressors, and perhaps the outcome.

    Which regressors they are is in the data, so that all such patterns share one program. A probit's outcome
    counts as hidden. Without `law` it is the likelihood of the outcome given regressors that are all seen.
    """

    model: JointModel
    hidden: int
    outcome_hidden: bool
    law: bool = True

    def __call__(self, at: Scalars, row: Scalars) -> Array:
        model = self.model
        if not (self.law and model.regressors):
            return self._outcome(outcome_index(model, at, row, row["x"]), at, row)
        law = Law.of(model, at)
        logs = self.component(at, row, law.offset, law.root, law.loadings(model, at))
        return logs if model.components == 1 else log_sum(logs, law.weights)

    @property
    def dimensions(self) -> int:
        """Those of the row's integral."""
        return self.hidden + (self.outcome_hidden and self.model.closed_form)

    @property
    def simulated(self) -> bool:
        return self.dimensions > 2

    @property
    def approximate(self) -> bool:
        return self.simulated or (self.hidden > 0 and not self.model.closed_form)

    @property
    def cost(self) -> int:
        """By how much a block must shrink, against one in closed form, for its nodes to fit the cache."""
        if self.model.closed_form:
            return 32 if self.simulated else 8 if self.dimensions == 2 else 1
        return 128 if self.hidden > 1 else 8 if self.hidden else 1

    def component(self, at: Scalars, row: Scalars, offset: Vector, root: Matrix, kappa: Vector) -> Array:
        """The log-likelihood if v is normal with this mean and root, or one for each law if their entries are (C,)."""
        if jnp.ndim(root[0][0]):
            axes = jax.tree.map(lambda entry: 0 if jnp.ndim(entry) else None, (offset, root))
            return jax.vmap(lambda offset, root: self.component(at, row, offset, root, kappa), axes)(offset, root)
        model, count = self.model, self.model.regressors
        seen, order = count - self.hidden, np.eye(count).tolist()
        if seen and self.hidden:
            order = [list(line) for line in row["order"]]
            root = cholesky(gram([times(transposed(root), line) for line in order]))
        back, mean, x = transposed(order), plus(regressor_means(model, at), offset), list(row["x"])

        # In this order, the seen regressors fix the first innovations and so shift the hidden ones' mean.
        value, innovations = 0.0, list[Array]()
        for i, residual in enumerate(times(order[:seen], plus(x, mean, -1.0))):
            innovations.append((residual - dot(root[i], innovations)) / root[i][i])
            value += log_pdf(innovations[i], 0.0) - jnp.log(root[i][i])
        if not self.hidden:
            return value + self._outcome(outcome_index(model, at, row, x, kappa), at, row)

        mean = plus(mean, times(back, times(root, innovations)))
        low, high = (times(order[seen:], plus(list(row[end]), mean, -1.0)) for end in ("x_low", "x_high"))
        root, back = [line[seen:] for line in root[seen:]], [line[seen:] for line in back]
        if not model.closed_form:

            def log_density(u: Vector) -> Array:
                return self._outcome(
                    outcome_index(model, at, row, plus(mean, times(back, times(root, u))), kappa), at, row
                )

            return value + log_integral(log_density, low, high, root, row)

        centre, slopes = outcome_index(model, at, row, mean, kappa), plus(feature_slopes(model, at, row)[1:], kappa)
        through = times(transposed(root), times(transposed(back), slopes))
        covariance = gram([*root, [*through, jnp.exp(at.get("log_sigma_e", 0.0))]])
        if self.outcome_hidden:
            return value + log_box([*low, row["y_low"] - centre], [*high, row["y_high"] - centre], covariance, row)
        *shared, variance = covariance.pop()
        pull, residual = [entry / variance for entry in shared], row["y"] - centre
        given = [plus(line[:-1], shared, -factor) for line, factor in zip(covariance, pull, strict=True)]
        value += log_pdf(residual, 0.5 * jnp.log(variance))
        return value + log_box(plus(low, pull, -residual), plus(high, pull, -residual), given, row)

    def _outcome(self, index: Array, at: Scalars, row: Scalars) -> Array:
        if self.model.family == "logit":
            return -_softplus((1 - 2 * row["y"]) * index)
        if self.model.family == "poisson":
            # A far node must not overflow, as its weight of zero would then give NaN.
            return row["y"] * index - jnp.exp(jnp.minimum(index, 100.0)) - jax.lax.lgamma(row["y"] + 1)
        log_sd = at.get("log_sigma_e", 0.0)
        if self.outcome_hidden:
            return log_between((row["y_low"] - index) * jnp.exp(-log_sd), (row["y_high"] - index) * jnp.exp(-log_sd))
        return log_pdf(row["y"] - index, log_sd)


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jnp.maximum(z, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))

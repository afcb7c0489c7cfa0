"""The static description of a censored regression.

    x = Θ Z + v,   η = W'γ + Σt (Bt'βt) st(x) + κ'v,   y ~ family(η, σe)

x holds K regressors, and v follows a law. Each shape st is a combination of the features (1, x, basis(x)), and its
slope may vary with a design Bt. Any of y and x may be hidden beyond a limit or in a bracket. A mixed variable is
also hidden when Q'η + s < 0, with s standard normal. Variables are numbered from 0, and the outcome is number K.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from censjax.core.arrays import Array, namespace
from censjax.core.likelihood.assembler import Index, ParameterLayout, Scalars
from censjax.core.likelihood.families import Family
from censjax.core.likelihood.laws import NORMAL, Law

MOST_HIDDEN = 6
"""The most regressors that one row may hide."""

Atom = tuple[int, int, int | None]
"""A regressor, a power and perhaps a knot: x ** power, or max(x - knot, 0) ** power."""


@dataclass(frozen=True)
class Powers:
    """Features that are products of atoms. They span polynomials, splines and products of regressors."""

    features: tuple[tuple[Atom, ...], ...]

    def __call__(self, x: Array, row: Scalars) -> list[Array]:
        values = []
        for first, *others in self.features:
            values.append(self._atom(first, x, row))
            for atom in others:
                values[-1] = values[-1] * self._atom(atom, x, row)
        return values

    @staticmethod
    def _atom(atom: Atom, x: Array, row: Scalars) -> Array:
        j, power, knot = atom
        return (x[j] if knot is None else namespace(x).maximum(x[j] - row["knots"][knot], 0.0)) ** power


class Pattern(NamedTuple):
    """Which regressors some rows hide, and whether they hide the outcome. A probit's latent outcome is hidden."""

    regressors: tuple[bool, ...]
    outcome: bool

    @property
    def complete(self) -> bool:
        return not any(self.regressors)


@dataclass(frozen=True)
class Model:
    """All that is static about a model. It does not depend on the designs' widths.

    Attributes:
        regressors: K.
        shapes: the number of shapes.
        equations: pairs of an equation and the name of its design. They are `gamma`, whose design has that name,
            `beta_t`, `theta`, `eta`, `log_sigma_e` and `log_sigma_v`. One that has no design is a constant.
        law: that of v. None leaves it free, so that only rows which show every regressor count.
        error_law: that of a continuous outcome's error, which is independent of v.
        endogenous: the regressors that are correlated with the outcome's error.
        mixed: the variables that may also be hidden independently of their value.
        basis: maps x (K,) and the row to the features beyond 1 and x. None if η is linear in x.
        bare: whether there is one regressor, which is itself the only shape and has a constant slope.
        limits_only: whether every hidden value is a regressor beyond a limit.
        explains_outcome: False for the law of the regressors on their own.
    """

    family: Family
    regressors: int
    shapes: int
    equations: tuple[tuple[str, str], ...]
    law: Law | None = NORMAL
    error_law: Law = NORMAL
    endogenous: tuple[int, ...] = ()
    mixed: tuple[int, ...] = ()
    basis: Callable[[Array, Scalars], Sequence[Array]] | None = None
    bare: bool = False
    limits_only: bool = False
    explains_outcome: bool = True

    def design(self, equation: str) -> str:
        return dict(self.equations).get(equation, "")

    @property
    def outcome_equations(self) -> list[str]:
        return ["gamma", *(f"beta_{t}" for t in range(self.shapes))]

    @property
    def modelled(self) -> int:
        """The number of regressors that have a law."""
        return self.regressors if self.law else 0

    @property
    def is_mixture(self) -> bool:
        return max((self.law or NORMAL).size, self.error_law.size) > 1

    @property
    def closed_form(self) -> bool:
        """Whether the hidden regressors and the latent outcome are jointly normal, within a component."""
        return not self.explains_outcome or (self.basis is None and self.family.latent_normal)

    @property
    def plain(self) -> bool:
        """Whether this is a linear regression on one exogenous regressor with limits, which has a faster kernel."""
        linear = self.family.has_units and self.family.latent_normal
        return linear and self.bare and self.limits_only and not self.endogenous

    def layout(self, widths: Mapping[str, int]) -> ParameterLayout:
        """The parameters, with the outcome's coefficients first."""
        count, names = self.modelled, list[tuple[str, str]]()
        if self.explains_outcome:
            scaled = self.family.has_units or bool(self.design("log_sigma_e"))
            names += [(name, name) for name in self.outcome_equations + ["log_sigma_e"] * scaled]
            names += [(f"baseline_{t}", "trait") for t in range(self.family.traits)]
            names += [(f"trait_e_{t}", "trait") for t in range(self.error_law.trait_count(1))]
            names += [(f"kappa_{j}", "kappa") for j in self.endogenous if count]
        names += [(f"{equation}_{j}", equation) for equation in ("theta", "log_sigma_v") for j in range(count)]
        names += [(f"lower_{i}_{j}", "lower") for i in range(count) for j in range(i)]
        names += [(f"eta_{j}", "eta") for j in self.mixed if j in self.variables]
        names += [(f"trait_v_{t}", "trait") for t in range(self.law.trait_count(count) if self.law else 0)]
        designs = [(name, self.design(equation)) for name, equation in names]
        return ParameterLayout(tuple(Index(n, d, widths[d] if d else 1) for n, d in designs), wide=not self.plain)

    @property
    def variables(self) -> list[int]:
        """Those whose law the likelihood holds."""
        return [*range(self.modelled), *[self.regressors] * self.explains_outcome]

    def features(self, x: Array, row: Scalars) -> list[Array]:
        """Those after the constant, for x (K,) or (K, n)."""
        return [*(x[j] for j in range(self.regressors)), *(self.basis(x, row) if self.basis else ())]

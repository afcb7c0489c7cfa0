"""A fit's objective around its maximum, for likelihood-ratio tests and profile intervals."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from censjax.core.inference.profile import Crossing, Profile, confidence_set, next_crossing
from censjax.core.solve.newton import Derivatives, Objective, Solution, equilibrate
from censjax.core.solve.restricted import Restriction, maximise_restricted
from censjax.errors import ConvergenceError
from censjax.runtime.forks import computing

Pieces = tuple[tuple[float, float], ...]
"""A confidence set as intervals in rising order. An end may be infinite."""


@dataclass(frozen=True)
class HostObjective:
    """An objective that is a pytree, held in NumPy arrays so that pickling cannot cost them their 64 bits."""

    objective: Any

    @cached_property
    def on_device(self) -> Any:
        return jax.block_until_ready(jax.device_put(self.objective))

    def __call__(self, params: np.ndarray, memory: Any) -> Derivatives:
        return self.on_device(params, memory)

    def __getstate__(self) -> dict[str, Any]:
        return {"objective": self.objective}


@dataclass(frozen=True)
class Surface:
    """An objective in internal parameters u, whose reported coefficients are `offset + jacobian @ u`.

    Attributes:
        bread: (p, p) the inverse of -H at `best`.
    """

    objective: Objective
    best: Solution
    offset: np.ndarray
    jacobian: np.ndarray
    bread: np.ndarray
    radius: float = float("inf")
    _sets: dict[tuple[int, float], Pieces] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def around(cls, objective: Objective, best: Solution, offset: np.ndarray, jacobian: np.ndarray) -> "Surface":
        """Take the bread from the solution's Hessian, which may be singular if the solve failed."""
        scaled, scale = equilibrate(np.nan_to_num(-best.derivatives.hessian))
        return cls(objective, best, offset, jacobian, np.linalg.pinv(scaled, hermitian=True) / np.outer(scale, scale))

    @property
    def coefficients(self) -> np.ndarray:
        return self.offset + self.jacobian @ self.best.params

    @property
    def hessian_covariance(self) -> np.ndarray:
        """The covariance of the coefficients that the raw likelihood ratio implies."""
        return self.jacobian @ self.bread @ self.jacobian.T

    def ratio(self, restrict: Callable[[np.ndarray], Restriction]) -> float:
        """Twice the loss of objective under a restriction on the coefficients. Infinite outside the hull."""

        def internal(params: np.ndarray) -> Restriction:
            value, slopes, hessians = restrict(self.offset + self.jacobian @ params)
            return Restriction(value, slopes @ self.jacobian, self.jacobian.T @ hessians @ self.jacobian)

        with computing():
            found = maximise_restricted(
                self.objective, internal, self.best, self.bread, tolerance=1e-8, radius=self.radius
            )
        if not np.isfinite(found.params).all():
            raise ConvergenceError("No coefficients near the estimate satisfy the hypothesis.")
        if np.isfinite(found.derivatives.value) and not found.derivatives.exact:
            return np.inf
        if not found.converged:
            raise ConvergenceError("The fit under the hypothesis did not converge. Use wald_test instead.")
        return max(0.0, float(2 * (self.best.derivatives.value - found.derivatives.value)))

    def confidence_set(self, coefficient: int, critical: float) -> Pieces:
        """The values of one coefficient at which the raw profile ratio is at most `critical`."""
        if (coefficient, critical) not in self._sets:
            profile = Profile(self.objective, self.best, self.jacobian[coefficient], self.bread, critical, self.radius)
            with computing():
                pieces = self.coefficients[coefficient] + confidence_set(profile)
            if np.isnan(pieces[1]).any():
                raise ConvergenceError('A restricted fit did not converge. Use method="wald" instead.')
            self._sets[coefficient, critical] = tuple(map(tuple, pieces[~np.isnan(pieces[:, 0])].tolist()))
        return self._sets[coefficient, critical]

    def region(self, pair: tuple[int, int], critical: float, points: int) -> np.ndarray:
        """(points, 2) where rays from the estimate first leave the joint set of two coefficients, or NaN."""
        slopes, centre = self.jacobian[list(pair)], self.coefficients[list(pair)]
        root = np.linalg.cholesky(slopes @ self.bread @ slopes.T)
        standard = np.linalg.solve(root, slopes)
        boundary = np.empty((2, points // 2, 2))
        for place, angle in enumerate(np.linspace(0, np.pi, points // 2, endpoint=False)):
            along, across = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            profile = self._on_plane(across @ standard, along @ standard, critical)
            with computing():
                start = Crossing(np.zeros(()), profile.best)
                distances = np.array([sign * next_crossing(profile, sign, start).distance for sign in (1, -1)])
            steps = np.where(np.isfinite(distances), distances, np.nan) * profile.half_width
            boundary[:, place] = centre + np.outer(steps, root @ along)
        return boundary.reshape(-1, 2)

    def _on_plane(self, normal: np.ndarray, direction: np.ndarray, critical: float) -> Profile:
        """The profile of one combination of the parameters, while another stays at its estimate."""
        plane = np.linalg.qr(normal[:, None], mode="complete")[0][:, 1:]

        def restricted(found: Derivatives) -> Derivatives:
            return found._replace(gradient=plane.T @ found.gradient, hessian=plane.T @ found.hessian @ plane)

        def objective(free: np.ndarray, memory: Any) -> Derivatives:
            return restricted(self.objective(self.best.params + plane @ free, memory))

        best = self.best._replace(params=np.zeros(plane.shape[1]), derivatives=restricted(self.best.derivatives))
        pulled = self.bread @ normal
        bread = plane.T @ (self.bread - np.outer(pulled, pulled) / (normal @ pulled)) @ plane
        return Profile(objective, best, plane.T @ direction, bread, critical, self.radius)

"""Rewrites polynomials and splines of censored regressors in truncated powers, which JAX can integrate."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np

from censjax.core.joint.model import Atom
from censjax.errors import FormulaError
from censjax.inputs.formula.expressions import Scope
from censjax.inputs.formula.markers import Marker

Curve = dict[tuple[Atom, ...], float]
"""Coefficients by feature, in the standardised regressors. The empty feature is the constant."""

_STAND_IN = "_censored_"
_MAX_DEGREE = 6


class CurveReader:
    """Reads the functions of some regressors, and collects their knots.

    Args:
        markers: each regressor, on the scale of its law.
        samples: each one's values in the formula's units, from which a basis learns its knots.
    """

    def __init__(
        self, markers: list[Marker], samples: list[np.ndarray], centre: np.ndarray, spread: np.ndarray, scope: Scope
    ) -> None:
        self._markers, self._samples, self._centre, self._spread, self._scope = markers, samples, centre, spread, scope
        self.knots: list[float] = []

    def read(self, use: Marker, j: int) -> dict[str, Curve]:
        """The columns, by name, of a factor that holds regressor j."""
        centre, spread, sample = float(self._centre[j]), float(self._spread[j]), self._samples[j]
        if use.factor.code == self._markers[j].factor.code:
            return {use.name: {(): centre, ((j, 1, None),): spread}}
        outer, state = use.factor.replacing(self._markers[j].factor.tree, ast.Name(_STAND_IN)), dict[str, Any]()
        refusal = FormulaError(
            f"{use.name} is not supported: beside its other uses, {self._markers[j].name} can enter only through a "
            f"polynomial of degree up to {_MAX_DEGREE} or a spline (poly, bs or cr) that involves no other column."
        )

        def columns(values: np.ndarray) -> dict[str, np.ndarray]:
            return _named(use.name, outer.evaluate({_STAND_IN: values}, self._scope, state))

        try:
            columns(sample)
        except FormulaError as error:
            raise FormulaError(f"{refusal} {error}") from None
        knots = np.unique([knot for learnt in state.values() for knot in learnt.get("knots", ())])
        ends = np.unique([*knots, *([] if len(knots) else [sample.min(), sample.max()])])
        try:
            reach = 2 * np.ptp(ends)
            found = columns(grid := _between([ends[0] - reach, *ends, ends[-1] + reach]))
        except FormulaError:
            # A B-spline is undefined past its outer knots, so its outer pieces carry on into the hidden range.
            found, knots = columns(grid := _between(ends)), knots[1:-1]

        points, targets = (grid - centre) / spread, np.array(list(found.values())).T
        places, knots = range(len(self.knots), len(self.knots) + len(knots)), (knots - centre) / spread
        for degree in range(1, _MAX_DEGREE + 1) if np.isfinite(targets).all() else ():
            basis = np.c_[points[:, None] ** np.arange(degree + 1), np.maximum(points[:, None] - knots, 0) ** degree]
            norms, levels = np.linalg.norm(basis, axis=0), targets.mean(axis=0)
            solved = np.linalg.lstsq(basis / norms, targets - levels)[0] / norms[:, None]
            allowed = 1e-9 * np.ptp(targets, axis=0) + 1e-14 * np.abs(levels)
            if (np.abs(basis @ solved + levels - targets) <= allowed).all():
                solved[0] += levels
                atoms: list[Atom] = [(j, power, None) for power in range(1, degree + 1)]
                features = [(), *((atom,) for atom in atoms), *(((j, degree, place),) for place in places)]
                self.knots += knots.tolist()
                return {name: dict(zip(features, c, strict=True)) for name, c in zip(found, solved.T, strict=True)}
        raise refusal


def multiply(curves: Iterable[Curve]) -> Curve:
    result: Curve = defaultdict(float)
    for parts in product(*(curve.items() for curve in curves)):
        feature = tuple(sorted((atom for atoms, _ in parts for atom in atoms), key=str))
        result[feature] += float(np.prod([coefficient for _, coefficient in parts]))
    return dict(result)


def _between(ends: Any) -> np.ndarray:
    """Chebyshev points inside each piece."""
    fractions = (1 + np.cos(np.pi * (np.arange(24) + 0.5) / 24)) / 2
    return (np.asarray(ends)[:-1, None] + np.diff(ends)[:, None] * fractions).ravel()


def _named(name: str, values: Any) -> dict[str, np.ndarray]:
    """Label an expression's columns as formulaic does."""
    if not isinstance(values, Mapping):
        array = np.asarray(values, dtype=float)
        if array.ndim == 1:
            return {name: array}
        values = dict(enumerate(array.T, 1))
    return {f"{name}[{key}]": np.asarray(column, dtype=float) for key, column in values.items()}

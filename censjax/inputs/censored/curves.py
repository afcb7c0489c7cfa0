"""Rewrites polynomials and splines of censored regressors in truncated powers, which JAX can integrate."""

import ast
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from censjax.core.likelihood.model import Atom, Powers
from censjax.core.likelihood.recorded import Recorded
from censjax.errors import FormulaError
from censjax.inputs.formula.encoder import Encoder, Spline
from censjax.inputs.formula.markers import Marker

Curve = dict[tuple[Atom, ...], Any]
"""Coefficients by feature, in the standardised regressors. The empty feature is the constant."""

_STAND_IN = "_censored_"
_MAX_DEGREE = 6


class CurveReader:
    """Reads the functions of some regressors, and collects their knots.

    Attributes:
        stated: the keys of the bases that the formula fixes whatever the data, as with given knots and bounds.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.knots, self.stated = encoder, list[float](), set[str]()

    def read(
        self, use: Marker, variable: Marker, j: int, recorded: Recorded, centre: float, spread: float
    ) -> dict[str, Curve]:
        """The columns, by name, of a factor that holds regressor j."""
        if use.factor.code == variable.factor.code:
            return {use.name: {(): centre, ((j, 1, None),): spread}}
        # A basis learns from the exact values and the middles of brackets, or from the limits if there are neither.
        located = (recorded.side == 0) & ~recorded.missing
        sample = recorded.value[located if located.any() else ~recorded.missing]
        outer, key = use.factor.replacing(variable.factor.tree, ast.Name(_STAND_IN)), use.factor.code
        refusal = (
            f"{use.name} is not supported: beside its other uses, {variable.name} can enter only through a "
            f"polynomial of degree up to {_MAX_DEGREE} or a spline (poly, bs or cr) that involves no other column."
        )

        def columns(points: np.ndarray, encoder: Encoder = self._encoder) -> np.ndarray:
            values = encoder.evaluate(outer, {_STAND_IN: centre + spread * points}, key)
            return np.column_stack(list(_named(use.name, values).values()))

        try:
            names = list(_named(use.name, self._encoder.evaluate(outer, {_STAND_IN: sample}, key)))
        except FormulaError as error:
            raise FormulaError(f"{refusal} {error}") from None
        splines = [spline._replace(knots=(spline.knots - centre) / spread) for spline in self._encoder.splines(key)]
        inner = splines[0].knots if splines else (sample - centre) / spread
        grid = np.linspace(inner.min(), inner.max(), 101)[1:-1]
        with suppress(FormulaError):
            if np.allclose(columns(grid, self._encoder.restarted()), columns(grid), 1e-12):
                self.stated.add(key)
        # A B-spline is undefined past its outer knots, so its outer pieces carry on into the hidden range.
        wider = grid.mean() + 5 * (grid - grid.mean())
        with suppress(FormulaError):
            grid = wider if np.isfinite(columns(wider)).all() or not splines else grid
        exact = columns(grid)
        for curve in [self._spline(splines[0], j, columns)] if splines else _polynomials(j, grid, exact):
            values = Powers(tuple(curve)[1:])({j: grid}, {"knots": self.knots})
            gap = np.abs(np.c_[grid**0, *values] @ np.array(list(curve.values())) - exact)
            if (gap <= 1e-9 * np.ptp(exact, axis=0) + 1e-14 * np.abs(exact).max(axis=0)).all():
                return {name: {feature: c[place] for feature, c in curve.items()} for place, name in enumerate(names)}
        raise FormulaError(refusal)

    def _spline(self, stored: Spline, j: int, columns: Any) -> Curve:
        """The first piece's polynomial, and at each knot the jumps in the highest derivatives."""
        from scipy.interpolate import BSpline, CubicSpline

        knots, repeats = np.unique(stored.knots, return_counts=True)
        degree = stored.degree
        natural = stored.function != "bs"
        if natural:
            spline = CubicSpline(knots, columns(knots), bc_type="natural")
        else:
            width = columns(knots[:2].mean(keepdims=True)).shape[1]
            spline = BSpline(stored.knots, np.eye(len(stored.knots) - degree - 1)[:, -width:], degree)

        def taylor(point: float, power: int) -> np.ndarray:
            """A natural spline goes on as a line past its ends."""
            straight = natural and power > 1 and not knots[0] <= point < knots[-1]
            return spline(point, power) / math.factorial(power) * (not straight)

        orders = range(2 if natural else degree + 1)
        first = [
            sum(taylor(knots[0], n) * math.comb(n, k) * (-knots[0]) ** (n - k) for n in orders[k:]) for k in orders
        ]
        curve: Curve = {((j, power, None),) if power else (): values for power, values in enumerate(first)}
        for knot, count in list(zip(knots, repeats, strict=True))[slice(None) if natural else slice(1, -1)]:
            for power in range(max(degree - int(count), 0) + 1, degree + 1):
                curve[((j, power, len(self.knots)),)] = taylor(knot, power) - taylor(np.nextafter(knot, -np.inf), power)
            self.knots.append(knot)
        return curve


def multiply(curves: Iterable[Curve]) -> Curve:
    result: Curve = defaultdict(float)
    for parts in product(*(curve.items() for curve in curves)):
        feature = tuple(sorted((atom for atoms, _ in parts for atom in atoms), key=str))
        result[feature] += float(np.prod([coefficient for _, coefficient in parts]))
    return dict(result)


def _polynomials(j: int, grid: np.ndarray, values: np.ndarray) -> Iterable[Curve]:
    """Those of each degree that pass through as many evenly spaced points."""
    for degree in range(1, _MAX_DEGREE + 1) if np.isfinite(values).all() else ():
        chosen = np.linspace(0, len(grid) - 1, degree + 1).astype(int)
        solved = np.linalg.solve(polynomial.polyvander(grid[chosen], degree), values[chosen])
        yield {((j, power, None),) if power else (): line for power, line in enumerate(solved)}


def _named(name: str, values: Any) -> dict[str, np.ndarray]:
    """Label an expression's columns as formulaic does."""
    if not isinstance(values, Mapping):
        array = np.asarray(values, dtype=float)
        if array.ndim == 1:
            return {name: array}
        values = dict(enumerate(array.T, 1))
    return {f"{name}[{key}]": np.asarray(column, dtype=float) for key, column in values.items()}

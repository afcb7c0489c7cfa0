"""One simulated population for every joint model, and each model's formula and true coefficients."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

CUTS = np.array([-np.inf, -1.0, -0.2, 0.5, 1.3, np.inf])
A, B, C = "cens(a, upper=0.7)", "cens(b, lower=-0.6)", "cens(c, lower=-0.7, upper=1.5)"


def population(rows: int, seed: int = 0, skewed: bool = False) -> pd.DataFrame:
    """Three correlated regressors, each about 30% beyond its limits, and an outcome for each model."""
    rng = np.random.default_rng(seed)
    w, z, e, *innovations = rng.normal(size=(6, rows))
    if skewed:
        innovations[0] = (rng.chisquare(6, rows) - 6) / 12**0.5
    v = np.linalg.cholesky([[1, 0.5, 0.3], [0.5, 1, -0.2], [0.3, -0.2, 1]]) @ innovations
    a, b, c, d = 0.5 * w + v[0], -0.3 * w + v[1], 0.2 * w + v[2], 0.3 * w + 0.8 * z + v[0]
    base, place, threshold = 1 + a + 0.5 * w, np.searchsorted(CUTS, a), rng.uniform(-1, 1, rows)
    index, exact = -0.2 + 0.8 * a + 0.5 * w, rng.random(rows) < 0.4
    columns = {
        "y": base + e,
        "y_two": base - 0.5 * b + e,
        "y_three": base - 0.5 * b + 0.7 * c + e,
        "y_endogenous": 1 + d + 0.5 * w + 0.6 * v[0] + e,
        "y_product": base + 0.4 * a * w + e,
        "y_square": base - 0.3 * a**2 + e,
        "logit": 1.0 * (index + rng.logistic(size=rows) > 0),
        "probit": 1.0 * (index + e > 0),
        "count": rng.poisson(np.exp(index)),
        "lo": CUTS[place - 1],
        "hi": CUTS[place],
        "some_lo": np.where(exact, a, CUTS[place - 1]),
        "some_hi": np.where(exact, a, CUTS[place]),
        "above": np.where(a > threshold, threshold, np.nan),
        "below": np.where(a > threshold, np.nan, threshold),
        # High outcomes lose their regressor more often, which is missingness at random.
        "gappy": np.where(rng.random(rows) < np.where(base + e > 1.5, 0.5, 0.1), np.nan, a),
    }
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": d, "w": w, "z": z} | columns)


class Case(NamedTuple):
    formula: str
    truth: dict[str, float]
    options: dict[str, Any]


def _case(formula: str, truth: dict[str, float], **options: Any) -> Case:
    return Case(formula, truth | {"w": 0.5}, options)


# A cubic B-spline's coefficients are the function's blossom at three knots in a row. The first is the intercept's.
_PIECES = "knots=[0], lower_bound=-2, upper_bound=1, extrapolation='extend'"
_KNOTS = [-2, -2, -2, 0, 1, 1, 1]
_BLOSSOM = [
    (p + q + r) / 3 - 0.1 * (p * q + p * r + q * r) for p, q, r in zip(_KNOTS, _KNOTS[1:], _KNOTS[2:], strict=False)
]
_SPLINE = np.subtract(_BLOSSOM[1:], _BLOSSOM[0])

CASES = {
    "two regressors": _case(f"y_two ~ {A} + {B} + w", {"a": 1, "b": -0.5}),
    "three regressors": _case(f"y_three ~ {A} + {B} + {C} + w", {"a": 1, "b": -0.5, "c": 0.7}),
    "brackets": _case("y ~ interval(lo, hi) + w", {"interval(lo, hi)": 1}),
    "brackets and values": _case("y ~ interval(some_lo, some_hi) + w", {"interval(some_lo, some_hi)": 1}),
    "0-1 censoring": _case("y ~ interval(above, below) + w", {"interval(above, below)": 1}),
    "endogenous": _case("y_endogenous ~ w + [cens(d, upper=0.7) ~ z]", {"d": 1}),
    "tobit": _case("cens(y, lower=0) ~ a + w", {"a": 1}),
    "both censored": _case(f"cens(y, lower=0) ~ {A} + w", {"a": 1}),
    "logit": _case(f"logit ~ {A} + w", {"a": 0.8}, family="logit"),
    "probit": _case(f"probit ~ {A} + w", {"a": 0.8}, family="probit"),
    "poisson": _case(f"count ~ {A} + w", {"a": 0.8}, family="poisson"),
    "interaction": _case(f"y_product ~ {A} * w", {"a": 1, "a:w": 0.4}),
    "square": _case(f"y_square ~ {A} + I({A} ** 2) + w", {"a": 1, "I(a ** 2)": -0.3}),
    "spline": _case(
        f"y_square ~ bs({A}, {_PIECES}) + w",
        {f"bs(a, {_PIECES})[{k + 1}]": c for k, c in enumerate(_SPLINE)},
    ),
    "missing": _case("y ~ cens(gappy, upper=0.7) + w", {"gappy": 1}, missing="keep"),
}

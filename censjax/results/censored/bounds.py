"""Manski and Tamer's bounds, which need no law for the values inside closed brackets.

A true value lies within a radius of its bracket's middle. So a regression on the middles errs by at most the sum,
over the rows, of each row's pull on a coefficient times its radius and the size of that variable's slope.
"""

import numpy as np
import pandas as pd

from censjax.errors import OptionError
from censjax.inputs.censored.conditioning import Rows, sum_over
from censjax.inputs.censored.sample import Sample


def why_no_bounds(sample: Sample) -> str | None:
    model, kinds = sample.model, sample.moments.kinds
    if not kinds[:, 1].any():
        return "no value lies in a closed bracket"
    if model.basis or not model.family.has_units:
        return "they hold for a regression that is linear in the bracketed variables"
    if kinds[[*model.endogenous, -1], 2:].any():
        return "an open end of the outcome or of an endogenous regressor allows any value"
    return None


def manski_tamer_bounds(sample: Sample) -> pd.DataFrame:
    """They come from the rows with no open end, since selection on an exogenous regressor does no harm."""
    if reason := why_no_bounds(sample):
        raise OptionError(f"There are no bounds, because {reason}.")
    model, scaling = sample.model, sample.scaling
    offset, jacobian = scaling.outcome_map(sample.likelihood(model).layout)
    jacobian, controls = jacobian[:, : len(jacobian)], len(sample.names["gamma"])

    def columns(rows: Rows) -> tuple[np.ndarray, ...]:
        """The outcome, regressors and instruments at the middles, the outcome's and terms' radii, and the weights."""
        *x, y = map(rows.recorded, range(model.regressors + 1))
        designs, ones = rows.block.designs, np.ones((1, len(y.value)))
        own = [designs.get(model.design(f"beta_{t}"), ones) for t in range(model.shapes)]
        shapes = scaling.shapes @ np.vstack([ones, *(part.value for part in x)])
        regressors = np.vstack([designs["gamma"], *(shape * design for shape, design in zip(shapes, own, strict=True))])
        instruments, radii = regressors, [y.radius]
        if model.endogenous:
            exogenous = [part.value for j, part in enumerate(x) if j not in model.endogenous]
            given = np.vstack([designs[model.design("theta")], *exogenous])
            instruments = np.vstack([given * column for column in np.vstack([ones, *own])])
        for t, shape in enumerate(
            np.abs(sample.specification.shapes.matrix[:, 1:]) @ [part.radius for part in x] if x else ()
        ):
            key = model.design(f"beta_{t}")
            radii.append(
                shape / scaling.y_scale * np.abs(np.linalg.solve(scaling.whiteners[key], own[t]) if key else ones)
            )
        closed = np.all([part.side == 0 for part in (*x, y)], axis=0)
        return y.value, regressors, instruments, np.vstack(radii), rows.block.weights * closed

    def products(rows: Rows) -> np.ndarray:
        y, regressors, instruments, _, weights = columns(rows)
        return instruments * weights @ np.vstack([y, regressors, instruments]).T

    shared, slopes, gram = np.split(sum_over(sample.reduction, products), [1, 1 + len(jacobian)], axis=1)
    fitted = slopes.T @ np.linalg.pinv(gram, 1e-10, hermitian=True)
    if np.linalg.matrix_rank(fitted @ slopes, rtol=1e-9, hermitian=True) < len(jacobian):
        raise OptionError("There are no bounds, because the closed brackets alone do not determine every coefficient.")
    lever = jacobian @ np.linalg.solve(fitted @ slopes, fitted)

    def pulls(rows: Rows) -> np.ndarray:
        _, _, instruments, radii, weights = columns(rows)
        return np.abs(lever @ instruments) * weights @ radii.T

    ends = _ends(offset + lever @ shared[:, 0], sum_over(sample.reduction, pulls), controls)
    return pd.DataFrame(ends, pd.Index(sample.coefficient_names, name="term"), ["lower", "upper"]).loc[
        list(sample.order)
    ]


def _ends(middle: np.ndarray, pulls: np.ndarray, controls: int) -> np.ndarray:
    """(k, 2) the range of b under |b - middle| ≤ pulls @ (1, |slopes|), where the slopes follow the controls in b."""
    fixed, per_slope = pulls[:, 0], pulls[:, 1:]
    if np.abs(np.linalg.eigvals(per_slope[controls:])).max(initial=0.0) >= 1:
        return np.tile([-np.inf, np.inf], (len(middle), 1))
    largest = np.linalg.solve(np.eye(per_slope.shape[1]) - per_slope[controls:], (np.abs(middle) + fixed)[controls:])
    own = np.r_[np.zeros(controls), np.diagonal(per_slope[controls:])]
    margin, signs = fixed + per_slope @ largest - own * np.r_[np.zeros(controls), largest], np.array([-1, 1])
    ends = middle[:, None] + signs * margin[:, None]
    return ends / (1 - signs * np.sign(ends) * own[:, None])

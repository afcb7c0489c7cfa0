"""The semiparametric information in the censored rows (Rigobon and Stoker, section 2.5)."""

from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from censjax.core.arrays import Array
from censjax.core.hidden_law import hidden_moments
from censjax.core.normal import log_pdf
from censjax.core.normal_model import Scalars
from censjax.errors import DataError, check_choice
from censjax.results.fitted_law import FittedLaw


def semiparametric_information(law: FittedLaw, max_degree: int) -> pd.DataFrame:
    """The share of each coefficient's squared score that the scores of a polynomial added to g1 leave unexplained."""
    check_choice("max_degree", max_degree, tuple(range(9)))
    sample, data, scaling = law.sample, law.sample.data, law.sample.scaling
    if not data.side.any():
        raise DataError(f"No row of {data.regressor!r} is censored.")
    rows = jax.tree.map(lambda array: array[..., data.side != 0], sample.unpacked())
    found = law.evaluate(_scores, rows)
    root, key = np.sqrt(rows.weights), sample.designs["gamma"]

    # The chain rule takes the scores of the indices to those of the coefficients, in the data's units.
    controls = np.linalg.solve(scaling.whiteners[key], rows.designs[key])
    scores = dict(zip(data.equations["gamma"], controls * found["gamma"], strict=True))
    scores[data.regressor] = scaling.x_scale * found["beta"] + scaling.x_shift * found["gamma"]
    interest = np.array([scores[name] * root for name in data.order]).T

    indices = [(index - index.mean()) / index.std() for index in found["indices"].T if index.std() > 1e-9]
    sides = [rows.columns["side"] == side for side in np.unique(rows.columns["side"])]
    basis, shares = [], {"known": np.ones(len(data.order))}
    for degree in range(int(max_degree) + 1):
        basis += [np.prod([np.ones_like(root), *f], axis=0) for f in combinations_with_replacement(indices, degree)]
        if degree == 1:
            basis += [rows.columns["x"], *(column for design in rows.designs.values() for column in design)]
        nuisance = np.array([column * side * found["g1"] * root for column in basis for side in sides]).T
        nuisance /= np.maximum(np.linalg.norm(nuisance, axis=0), 1e-300)
        left = interest - nuisance @ np.linalg.lstsq(nuisance, interest, rcond=1e-10)[0]
        shares[f"degree {degree}"] = (left**2).sum(axis=0) / np.maximum((interest**2).sum(axis=0), 1e-300)
    return pd.DataFrame(shares, index=list(data.order)).T.rename_axis("g1")


def _scores(at: Scalars, row: Scalars) -> dict[str, Array]:
    """The derivatives of equation 17 in β, W'γ and g1, and the indices of which g1 is a function."""
    mean, variance = hidden_moments(at, row)
    log_sd = 0.5 * jnp.log(at["beta"] ** 2 * variance + jnp.exp(2 * at["log_sigma_e"]))

    def log_density(free: Scalars) -> Array:
        return log_pdf(row["y"] - free["gamma"] - free["beta"] * free["g1"], log_sd)

    indices = jnp.array([at["theta"] - row["x"], at["log_sigma_v"], at.get("eta", 0.0)])
    return jax.grad(log_density)({"beta": at["beta"], "gamma": at["gamma"], "g1": mean}) | {"indices": indices}

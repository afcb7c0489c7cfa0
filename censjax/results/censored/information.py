"""The semiparametric information in the censored rows (Rigobon and Stoker, section 2.5)."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd

from censjax.errors import DataError, check_choice
from censjax.results.censored.predictions import FittedRows


def semiparametric_information(rows: FittedRows, max_degree: int) -> pd.DataFrame:
    """The share of each coefficient's squared score that the scores of a polynomial added to g1 leave unexplained."""
    check_choice("max_degree", max_degree, tuple(range(9)))
    fit, sample, (x, y) = rows.fit, rows.fit.sample, rows.data.variables
    if not (hidden := x.hidden).any():
        raise DataError(f"No row of {rows.data.names[0]!r} is censored.")

    def index(equation: str, name: str) -> np.ndarray:
        offset, jacobian = (
            fit.equation_map(name) if name in fit.layout.slices else (np.zeros(1), np.zeros(fit.layout.size))
        )
        columns = list(sample.design(equation).values()) if equation in sample.names else [np.ones(len(hidden))]
        return ((offset + jacobian @ fit.solution.params) @ np.array(columns))[hidden]

    # These are the scores of equation 17, a regression on g1 whose variance is held fixed.
    (mean, variance), slopes = (part[hidden, 0] for part in rows.regressor_moments(False)), fit.coefficients
    columns = {name: column[hidden] for name, column in sample.design("gamma").items()} | {sample.interest[0]: mean}
    design = np.array([columns[name] for name in sample.order])
    beta = slopes.estimates[slopes.names.index(sample.interest[0])]
    spread = beta**2 * variance + np.exp(2 * index("log_sigma_e", "log_sigma_e"))
    score = (y.value[hidden] - slopes.estimates @ design) / spread * np.sqrt(rows.data.survey.weights[hidden])
    interest = (design * score).T

    indices = [
        index("theta", "theta_0") - x.value[hidden],
        index("log_sigma_v", "log_sigma_v_0"),
        index("eta", "eta_0"),
    ]
    indices = [(index - index.mean()) / index.std() for index in indices if index.std() > 1e-9 * np.abs(index).max()]
    sides = [x.side[hidden] == side for side in np.unique(x.side[hidden])]
    basis, shares = [], {"known": np.ones(len(design))}
    for degree in range(int(max_degree) + 1):
        basis += [np.prod([np.ones_like(score), *f], axis=0) for f in combinations_with_replacement(indices, degree)]
        if degree == 1:
            plain = {name: column for equation in sample.names for name, column in sample.design(equation).items()}
            basis += [
                column[hidden] - column[hidden].mean()
                for column in (x.value, *plain.values())
                if np.ptp(column[hidden])
            ]
        nuisance = np.array([column * side * score for column in basis for side in sides]).T
        nuisance /= np.maximum(np.linalg.norm(nuisance, axis=0), 1e-300)
        left = interest - nuisance @ np.linalg.lstsq(nuisance, interest, rcond=1e-10)[0]
        shares[f"degree {degree}"] = (left**2).sum(axis=0) / np.maximum((interest**2).sum(axis=0), 1e-300)
    return pd.DataFrame(shares, index=list(sample.order)).T.rename_axis("g1")

"""How strong the instruments are, and how to combine weak ones."""

from typing import NamedTuple

import numpy as np

from censjax.estimators.moments.instrumental import Slopes, System

# Below the first of these first-stage Fs the instruments are weak. A 5% Wald test keeps its size only from about the
# second on (Lee, McCrary, Moreira and Porter).
_STRONG = 50.0
_SAFE_FOR_WALD = 100.0


class Strength(NamedTuple):
    """The least first-stage F, after discounts for many instruments and few clusters."""

    least: float

    @classmethod
    def of(cls, system: System) -> "Strength":
        # Each further instrument adds to the bias of two-stage least squares.
        discount = _few_clusters(system) / max(1.0, len(system.reduced_form.instruments) / 3)
        return cls(float(first_stages(system).min(initial=np.inf) * discount))

    @property
    def is_weak(self) -> bool:
        return self.least < _STRONG

    @property
    def suits_wald(self) -> bool:
        return self.least >= _SAFE_FOR_WALD


def first_stages(system: System, plain: bool = False) -> np.ndarray:
    """(m,) each regressor's robust first-stage F, given the others (Sanderson and Windmeijer).

    With `plain` it takes no account of leverage, like other packages.
    """
    form = system.reduced_form
    form = form._replace(enlargement=np.broadcast_to(1.0, len(system.weights))) if plain else form
    stages = form.coefficients[:, 1:]
    (instruments, count), sizes = stages.shape, np.maximum(np.linalg.norm(stages, axis=0), 1e-300)
    strengths, stages = np.zeros(count), stages / sizes
    for place in range(count if instruments >= count else 0):
        others, contrast = np.arange(count) != place, np.ones(count)
        contrast[others] = -np.linalg.lstsq(stages[:, others], stages[:, place])[0]
        spread = system.covariance(system.scores(form, np.eye(instruments), np.r_[0.0, contrast / sizes]))
        # A first stage that fits exactly has no noise at all.
        total, spread = stages @ contrast, spread + 1e-24 * np.eye(instruments)
        strengths[place] = total @ np.linalg.lstsq(spread, total)[0] / (instruments - count + 1)
    return strengths


def limited_information(system: System) -> tuple[Slopes, tuple[float, float]]:
    """The slopes from the combinations of instruments that LIML takes, which weak ones do not bias.

    The covariance of the reduced form is taken as the Kronecker product nearest to the robust one. Also returns the
    two smallest roots of its rank test, on which a conditional likelihood-ratio test rests.
    """
    form = system.reduced_form
    count, width = form.coefficients.shape
    spread = system.covariance(*(system.scores(form, np.eye(count), column) for column in np.eye(width)))
    spread = spread.reshape(width, count, width, count)

    by_column = _inverse_root(np.einsum("aibi->ab", spread) / count)
    between = np.einsum("aibj,ab->ij", spread, by_column.T @ by_column) / width
    # Few clusters cannot tell the variances of many instruments apart.
    doubt = min(1.0, 2 * count / (system.survey.df or int(np.count_nonzero(system.weights))))
    by_instrument = _inverse_root((1 - doubt) * between + doubt * np.eye(count))
    by_column = _inverse_root(np.einsum("aibj,ij->ab", spread, by_instrument.T @ by_instrument) / count)
    axes, roots, _ = np.linalg.svd(by_instrument @ form.coefficients @ by_column.T, full_matrices=False)
    larger, smaller = roots[-2:] ** 2 * _few_clusters(system)
    return system.combining(by_instrument.T @ axes[:, :-1]), (smaller, larger)


def _few_clusters(system: System) -> float:
    """What takes a Wald statistic of all the instruments to its F law, as in Hotelling's test."""
    df, count = system.survey.df, len(system.reduced_form.instruments)
    return 1.0 if df is None else max(df - count + 1, 0.01) / df


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """T with T Σ T' = I."""
    scale = np.sqrt(np.maximum(np.diagonal(covariance), 1e-300))
    variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    return (axes / np.sqrt(np.maximum(variances, 1e-12))).T / scale

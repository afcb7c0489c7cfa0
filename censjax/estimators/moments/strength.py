"""How strong the instruments are, and how to combine weak ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from censjax.core.arrays import fetched, is_traced, namespace
from censjax.core.solve.linear import square_root
from censjax.core.solve.newton import equilibrate
from censjax.estimators.moments.instrumental import ReducedForm, Slopes, System
from censjax.estimators.moments.regression import enlarged_by

# Below the first of these first-stage Fs the instruments are weak. A 5% Wald test keeps its size only from about the
# second on (Lee, McCrary, Moreira and Porter).
_STRONG = 50.0
_SAFE_FOR_WALD = 100.0
_DOUBT = 10.0


class Strength(NamedTuple):
    """The least effective first-stage F (Montiel Olea and Pflueger), less for many instruments or few clusters."""

    least: float

    @classmethod
    def of(cls, system: System) -> "Strength":
        # Each further instrument adds to the bias of two-stage least squares.
        discount = _few_clusters(system) / max(1.0, len(system.reduced_form.instruments) / 3)
        # Unlike a Wald statistic, this is not at the mercy of the one level whose variance came out smallest.
        stages = _stages(system, system.reduced_form)
        strengths = [total @ total / spread.trace() * len(total) / spare for total, spread, spare in stages]
        identified = len(system.reduced_form.instruments) >= len(system.columns) - 1
        least = namespace(strengths).array(strengths or [np.inf if identified else 0.0]).min() * discount
        return cls(least if is_traced(least) else float(least))

    @property
    def is_weak(self) -> bool:
        return self.least < _STRONG

    @property
    def suits_wald(self) -> bool:
        return self.least >= _SAFE_FOR_WALD


def first_stages(system: System) -> np.ndarray:
    """(m,) each regressor's robust first-stage F. Like other packages, it takes no account of leverage."""
    form = system.reduced_form._replace(enlargement=enlarged_by(None, system.weights))
    strengths = [total @ np.linalg.lstsq(spread, total)[0] / spare for total, spread, spare in _stages(system, form)]
    return np.array(strengths) if strengths else np.zeros(len(system.columns) - 1)


def _stages(system: System, form: ReducedForm) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Each regressor's first stage (l,) given the others, with its covariance and df (Sanderson and Windmeijer)."""
    stages, xp = form.coefficients[:, 1:], namespace(form.coefficients)
    (instruments, count), sizes = stages.shape, xp.maximum(xp.linalg.norm(stages, axis=0), 1e-300)
    stages = stages / sizes
    for place in range(count if instruments >= count else 0):
        others, contrast = np.eye(count)[np.arange(count) != place], np.eye(count)[place]
        contrast = contrast - xp.linalg.pinv(stages @ others.T) @ stages[:, place] @ others if count > 1 else contrast
        spread = system.covariance(system.scores(form, np.eye(instruments), xp.append(0.0, contrast / sizes)))
        # A first stage that fits exactly has no noise at all.
        yield stages @ contrast, spread + 1e-24 * np.eye(instruments), instruments - count + 1


def limited_information(system: System) -> tuple[Slopes, tuple[float, float]]:
    """The slopes from the combinations of instruments that LIML takes, which weak ones do not bias.

    The covariance of the reduced form is taken as the Kronecker product nearest to the robust one. Also returns the
    two smallest roots of its rank test, on which a conditional likelihood-ratio test rests.
    """
    form = system.reduced_form
    (count, width), xp = form.coefficients.shape, namespace(form.coefficients)
    spread = system.covariance(*(system.scores(form, np.eye(count), column) for column in np.eye(width)))
    spread = spread.reshape(width, count, width, count)

    by_column = _inverse_root(xp.einsum("aibi->ab", spread) / count)
    between = xp.einsum("aibj,ab->ij", spread, by_column.T @ by_column) / width
    # Few clusters, or levels with few rows, cannot tell the variances of many instruments apart.
    sparseness = fetched(((form.lever * form.instruments).sum(axis=0) ** 2).sum()) / count
    doubt = xp.minimum(1.0, xp.maximum(2 * count / (system.survey.df or np.inf), _DOUBT * sparseness))
    by_instrument = _inverse_root((1 - doubt) * between + doubt * np.eye(count))
    by_column = _inverse_root(xp.einsum("aibj,ij->ab", spread, by_instrument.T @ by_instrument) / count)
    axes, roots, _ = xp.linalg.svd(by_instrument @ form.coefficients @ by_column.T, full_matrices=False)
    larger, smaller = roots[-2:] ** 2 * _few_clusters(system)
    return system.combining(by_instrument.T @ axes[:, :-1]), (smaller, larger)


def _few_clusters(system: System) -> float:
    """What takes a Wald statistic of all the instruments to its F law, as in Hotelling's test."""
    df, count = system.survey.df, len(system.reduced_form.instruments)
    return 1.0 if df is None else max(df - count + 1, 0.01) / df


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """T with T Σ T' = I."""
    if is_traced(covariance):
        scaled, scale = equilibrate(covariance)
        return namespace(scaled).linalg.inv(square_root(scaled + 1e-12 * np.eye(len(scale)))) / scale
    scale = np.sqrt(np.maximum(np.diagonal(covariance), 1e-300))
    variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    return (axes / np.sqrt(np.maximum(variances, 1e-12))).T / scale

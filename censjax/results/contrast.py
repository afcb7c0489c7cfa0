"""Hausman tests: whether two estimates of the same coefficients differ by more than chance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from censjax.core.inference.distributions import adjusted_pvalue, joint_pvalue
from censjax.core.solve.newton import equilibrate
from censjax.errors import OptionError
from censjax.inputs.survey import Survey
from censjax.results.result import Coefficients, Test


@dataclass(frozen=True)
class Contrast:
    """An estimate beside one that assumes less, which `anchor` names.

    Attributes:
        covariance: (k, k) of their difference, from the difference of their influence functions. Unlike a
            difference of covariances, it holds under heteroskedasticity, weights and clusters.
        shift: (k,) a direction in which the two differ even if both are right, as a mean and a quantile do.
    """

    name: str
    estimate: Coefficients
    complete: Coefficients
    covariance: np.ndarray
    df: int | None
    anchor: str = "complete cases"
    shift: np.ndarray | None = None

    @property
    def gap(self) -> np.ndarray:
        return self.estimate.estimates - self.complete.estimates

    def test(self, terms: Sequence[str] | str) -> Test:
        names, terms = self.complete.names, [terms] if isinstance(terms, str) else list(terms)
        if not terms or not set(terms) <= set(names):
            raise OptionError(f"terms must name some of the coefficients {', '.join(names)}, not {terms}.")
        chosen = [names.index(term) for term in terms]
        square = np.ix_(chosen, chosen)
        which = "every coefficient" if len(set(terms)) == len(names) > 1 else ", ".join(terms)
        which = "every slope" if len(terms) > 1 and set(names) - set(terms) == {"Intercept"} else which
        words = f"{self.name} = {self.anchor}, for {which}"
        lines, errors = np.eye(len(chosen)), self.complete.errors
        shift = np.zeros_like(errors) if self.shift is None else self.shift / errors
        if np.abs(shift[chosen]).max() > 1e-6 * np.abs(shift).max():
            lines = linalg.null_space(shift[None, chosen]).T / errors[chosen]
        if not len(lines):
            raise OptionError(f"{which} is a mean under the {self.name}, and a quantile in the {self.anchor}.")
        spread, reference = (lines @ matrix[square] @ lines.T for matrix in (self.covariance, self.complete.covariance))
        return zero_mean_test("Hausman test", words, lines @ self.gap[chosen], spread, reference + spread, self.df)


def zero_mean_test(
    name: str, hypothesis: str, values: np.ndarray, covariance: np.ndarray, reference: np.ndarray, df: int | None
) -> Test:
    """Test that `values` have mean zero, leaving out directions whose variance is nothing beside `reference`'s."""
    if df is not None and len(values) > df:
        raise OptionError(f"The clusters give {df} degrees of freedom, too few to test {len(values)} restrictions.")
    white = _standardiser(covariance, reference)
    count, statistic = len(white), float(np.sum((white @ values) ** 2))
    return Test(name, hypothesis, statistic, count, joint_pvalue(statistic, count, df) if count else 1.0)


def design_adjusted_test(
    name: str,
    hypothesis: str,
    values: np.ndarray,
    unclustered: np.ndarray,
    reference: np.ndarray,
    clustered: np.ndarray,
    survey: Survey,
) -> Test:
    """The test for independent rows, with Rao and Scott's second-order correction for the design.

    A Wald test would invert a covariance that a few clusters estimate badly, and lose much of its power.
    """
    white = _standardiser(unclustered, reference)
    count, statistic, effects = len(white), float(np.sum((white @ values) ** 2)), white @ clustered @ white.T
    if not count:
        return Test(name, hypothesis, 0.0, 0, 1.0)
    df = survey.df if survey.clusters else None
    total, squares, freedom = np.trace(effects), np.sum(effects**2), 1.0 if df else count
    if df and df > 1:
        # Noise spreads the estimated effects apart, so their unevenness comes from unbiased Wishart moments.
        freedom = np.clip(((df + 1) * total**2 - 2 * squares) / max(df * squares - total**2, 1e-300), 1, count)
    pvalue = adjusted_pvalue(statistic * freedom / total, freedom, df)
    return Test(name, hypothesis, float(statistic * count / total), count, pvalue)


def _standardiser(covariance: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """(r, k) takes values to uncorrelated ones of variance 1."""
    scaled, scale = equilibrate(reference)
    sizes, axes = np.linalg.eigh(scaled)
    white = (axes[:, sizes > 1e-12] / np.sqrt(sizes[sizes > 1e-12])).T / scale
    variances, axes = np.linalg.eigh(white @ covariance @ white.T)
    kept = variances > 1e-7
    return (axes[:, kept] / np.sqrt(variances[kept])).T @ white

"""Hausman tests: whether two estimates of the same coefficients differ by more than chance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from censjax.core.inference.distributions import joint_pvalue
from censjax.core.solve.newton import equilibrate
from censjax.errors import OptionError
from censjax.results.result import Coefficients, Test


@dataclass(frozen=True)
class Contrast:
    """An estimate beside the complete-case one.

    Attributes:
        covariance: (k, k) of their difference, from the difference of their influence functions. Unlike a
            difference of covariances, it holds under heteroskedasticity, weights and clusters.
    """

    name: str
    estimate: Coefficients
    complete: Coefficients
    covariance: np.ndarray
    df: int | None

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
        words = f"{self.name} = complete cases, for {which}"
        spread, reference = self.covariance[square], self.complete.covariance[square]
        return zero_mean_test("Hausman test", words, self.gap[chosen], spread, reference + spread, self.df)


def zero_mean_test(
    name: str, hypothesis: str, values: np.ndarray, covariance: np.ndarray, reference: np.ndarray, df: int | None
) -> Test:
    """Test that `values` have mean zero, leaving out directions whose variance is nothing beside `reference`'s."""
    if df is not None and len(values) > df:
        raise OptionError(f"The clusters give {df} degrees of freedom, too few to test {len(values)} restrictions.")
    scaled, scale = equilibrate(reference)
    sizes, axes = np.linalg.eigh(scaled)
    white = (axes[:, sizes > 1e-12] / np.sqrt(sizes[sizes > 1e-12])).T / scale
    variances, axes = np.linalg.eigh(white @ covariance @ white.T)
    kept = variances > 1e-7
    count, statistic = int(kept.sum()), float(np.sum((axes.T @ white @ values)[kept] ** 2 / variances[kept]))
    return Test(name, hypothesis, statistic, count, joint_pvalue(statistic, count, df) if count else 1.0)

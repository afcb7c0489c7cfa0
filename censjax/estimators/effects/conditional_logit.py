"""Chamberlain's conditional logit: the likelihood of which rows of a group are cases, given how many are.

Any effect may be given to a group, since it cancels. With the one that makes the expected count S the observed count k,
the likelihood is that of independent rows over P(S = k), and that chance is near the mode of its law. So a short
Fourier sum gives it to rounding error, for groups of any size:

    P(S = k) = (1 / M) Σm ω^(-mk) Πt (1 - qt + qt ω^m).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np
from scipy import special

from censjax.core.solve.newton import Derivatives
from censjax.estimators.effects.slopes import Slopes, climb, whitened
from censjax.inputs.effects import Factor
from censjax.inputs.formula.design import NamedColumns

# Counts that lie this many standard deviations, and then this many more, from the mean have a chance below rounding.
_SPREADS, _MARGIN = 9.0, 25.0
_ROUNDING = 1e-17
# The expected count need only be near the observed one.
_NEAR, _MOST_STEPS = 0.05, 200


def conditional_logit(
    y: np.ndarray, design: NamedColumns, offset: np.ndarray, groups: Factor, weights: np.ndarray
) -> Slopes:
    """Every group has both outcomes and one weight."""
    columns, jacobian = whitened(design, weights)
    order = np.argsort(groups.codes, kind="stable")
    in_order = replace(groups, codes=groups.codes[order])
    likelihood = ConditionalLogit(y[order], columns[:, order], offset[order], in_order, weights[groups.members])
    surface = climb(likelihood, np.zeros(len(columns)), len(y), jacobian, design)
    scores = np.empty_like(columns)
    scores[:, order] = likelihood.scores(surface.best.params) * weights[order]
    return Slopes(surface, jacobian @ surface.bread @ scores, float(surface.best.derivatives.value))


@dataclass(frozen=True)
class ConditionalLogit:
    """An objective, on rows sorted by group. `design` (k, n) is centred in each, and `weights` has one entry each."""

    y: np.ndarray
    design: np.ndarray
    offset: np.ndarray
    groups: Factor
    weights: np.ndarray

    def __call__(self, params: np.ndarray, memory: None = None) -> Derivatives:
        loglik, chances, hessian = self._given_counts(params)
        gradient = self.design @ ((self.y - chances) * self.weights[self.groups.codes])
        return Derivatives(loglik @ self.weights, gradient, hessian)

    def scores(self, params: np.ndarray) -> np.ndarray:
        """(k, n) the groups' unweighted scores, shared among their rows as the profile likelihood shares them."""
        chances = self._given_counts(params)[1]
        variances = np.maximum(chances * (1 - chances), 1e-12)
        centres = self._totals(self.design * variances) / self.groups.totals(variances)
        return (self.design - centres[:, self.groups.codes]) * (self.y - chances)

    def _given_counts(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's log-likelihood, each row's chance of being a case, and the Hessian."""
        groups, codes, design, cases = self.groups, self.groups.codes, self.design, self.groups.totals(self.y)
        index = self._levelled(params @ design + self.offset, cases)
        q = special.expit(index)
        # An odd number of frequencies keeps every factor from zero, and they come in conjugate pairs.
        halves = np.ceil(np.minimum(groups.totals(), _SPREADS * groups.totals(q * (1 - q)) ** 0.5 + _MARGIN) / 2)

        def frequencies() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            """Each one's term (G,) of P(S = k), and its rows' tilted chances (n,)."""
            yield 1 / (2 * halves + 1), q
            for m in count(1):
                angles = 2 * np.pi * m / (2 * halves + 1) * (m <= halves)
                turned = q * np.exp(1j * angles)[codes]
                factors = 1 - q + turned
                terms = np.multiply.reduceat(factors, self._firsts) * np.exp(-1j * angles * cases) * (m <= halves)
                if not np.abs(terms).max() > _ROUNDING:
                    return
                yield terms / (halves + 0.5), turned / factors

        chances, own, parts = np.zeros(len(q)), np.zeros(len(q)), []
        for terms, tilted in frequencies():
            weighed = terms[codes] * tilted
            chances, own = chances + weighed.real, own + (weighed * (1 - tilted)).real
            parts.append((terms, self._totals(design * tilted)))
        total = np.sum([terms.real for terms, _ in parts], axis=0)
        products = sum((sums * (terms / total * self.weights) @ sums.T).real for terms, sums in parts)
        chances, own = chances / total[codes], own / total[codes]
        means = self._totals(design * chances)
        hessian = means * self.weights @ means.T - products - design * (own * self.weights[codes]) @ design.T
        return groups.totals(special.log_expit((2 * self.y - 1) * index)) - np.log(total), chances, hessian

    def _levelled(self, index: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """The index plus the effects at which each group expects its cases, by Newton's method within a bracket."""
        groups, sizes = self.groups, self.groups.totals()
        index = index - (groups.totals(index) / sizes)[groups.codes]
        effects, reach = special.logit(cases / sizes), np.sqrt(groups.totals(index**2))
        low, high = effects - reach, effects + reach
        for _ in range(_MOST_STEPS):
            q = special.expit(index + effects[groups.codes])
            if not (far := np.abs(gaps := cases - groups.totals(q)) > _NEAR).any():
                break
            low, high = np.where(gaps > 0, effects, low), np.where(gaps < 0, effects, high)
            trial = effects + gaps / np.maximum(groups.totals(q * (1 - q)), 1e-12)
            effects = np.where(far, np.where((low < trial) & (trial < high), trial, (low + high) / 2), effects)
        return index + effects[groups.codes]

    def _totals(self, values: np.ndarray) -> np.ndarray:
        """(..., G) of values (..., n), which may be complex."""
        return np.add.reduceat(values, self._firsts, axis=-1)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.groups.codes, prepend=-1))

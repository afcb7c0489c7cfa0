"""Finds the curves and interactions that a linear regression lacks.

The candidates are Legendre polynomials of ranks and their products, which are bounded. No choice depends on the
order, signs, origins or base levels of the variables, or on the order of the rows.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.polynomial import legendre

from censjax.core.arrays import fetched, is_traced, namespace
from censjax.core.sel.missing import SeriesSmoother
from censjax.estimators.moments.regression import regressed
from censjax.inputs.moments.basis import whitened
from censjax.inputs.moments.conditioning import Feature
from censjax.inputs.moments.data import MomentData
from censjax.runtime.passes import filled, summed

Term: TypeAlias = tuple[int, ...]
"""The factors of a product, as rows of `Curves.factors` in rising order."""

T = TypeVar("T")

SEARCH_ROWS = 32_768
_BINS_EACH_SIDE = 2048
_SEARCH_BLOCK = 2048
_SHORTLIST = 16
_MAX_TERMS = 40
_ROWS_PER_TERM = 30


class Curves:
    """The candidates on an even sample of the rows, which is all of them unless they are many.

    It remembers what a fit chose from the data, so that a refit can make the same choices.

    Attributes:
        rows: that sample.
        factors: (f, m) each feature's polynomials there.
    """

    def __init__(self, features: list[Feature], guide: np.ndarray, complete: int) -> None:
        """`guide` (n,) is any column that tells rows apart and that recoding leaves as it is."""
        self._variables, self._columns = [set(f.variables) for f in features], [f.values for f in features]
        self.rows, self._choices = _even_sample(self._columns, guide), dict[str, Any]()
        self._ranks = [_Ranks(self.sampled(column), int(np.clip(complete**0.2, 2, 8))) for column in self._columns]
        counts = np.array([len(ranks.polynomials) for ranks in self._ranks], dtype=int)
        firsts = np.cumsum(counts) - counts
        self._feature = np.repeat(np.arange(len(counts)), counts)
        self._degree = np.arange(counts.sum()) - firsts[self._feature] + 1
        self.factors = np.empty((counts.sum(), min(len(guide), SEARCH_ROWS)))
        for ranks, first, count in zip(self._ranks, firsts, counts, strict=True):
            ranks.polynomials.take(ranks.of_sample, axis=1, out=self.factors[first : first + count], mode="clip")

    @classmethod
    def of(cls, data: MomentData, residuals: np.ndarray) -> "Curves":
        """In all that is always seen. `residuals` (q, n) are any of the model's, and matter only on complete rows."""
        xp = namespace(residuals)
        sizes = xp.abs(xp.where(data.observed, residuals, 0.0))
        guide = (sizes / xp.maximum(sizes.mean(axis=1, keepdims=True), 1e-300)).sum(axis=0) + data.observed
        pairs = _first_stage_residuals(data)
        varied = [bool(left.values.var() > 1e-12 * feature.values.var()) for feature, left in pairs]
        features = data.everything.features + [left for (_, left), kept in zip(pairs, varied, strict=True) if kept]
        curves = cls(features, guide + data.survey.weights / np.pi, int(data.observed.sum()))
        curves.once("varied", lambda: varied)
        return curves

    def without_rows(self) -> "Curves":
        """All that `again` needs."""
        twin = copy.copy(self)
        twin._columns, twin.factors = [], self.factors[:, :0].copy()
        return twin

    def again(self, data: MomentData, rows: np.ndarray | slice) -> "Curves":
        """The same functions and choices, for traced data and a sample of its `rows`."""
        pairs, twin = zip(_first_stage_residuals(data), self._choices["varied"], strict=True), copy.copy(self)
        twin._columns = [f.values for f in data.everything.features + [left for (_, left), kept in pairs if kept]]
        twin.rows = rows
        return twin

    def once(self, name: str, choose: Callable[[], T]) -> T:
        """Make a choice from the data, unless it has been made."""
        if name not in self._choices:
            self._choices[name] = choose()
        return self._choices[name]

    def sampled(self, values: np.ndarray) -> np.ndarray:
        """(..., m) from (..., n)."""
        return fetched(values[..., self.rows])

    def on_sample(self, terms: Sequence[Term]) -> np.ndarray:
        """(t, m)."""
        if is_traced(self._columns):
            return self.sampled(self.beside(namespace(self._columns).zeros((0, len(self._columns[0]))), terms))
        products = [self.factors[list(term)].prod(axis=0) for term in terms]
        return np.array(products).reshape(len(terms), self.factors.shape[1])

    def beside(self, base: np.ndarray, terms: Sequence[Term]) -> np.ndarray:
        """A base (k, n) and then the terms, on all rows."""
        if not terms:
            return base
        factors = sorted({factor for term in terms for factor in term})
        places = dict(zip(factors, self._feature[factors], strict=True))

        def part(rows: slice) -> np.ndarray:
            xp, used = namespace(base, self._columns[places[factors[0]]]), sorted(set(places.values()))
            bins = {place: self._ranks[place].bins(xp.asarray(self._columns[place][rows])) for place in used}
            found = {
                f: xp.take(self._ranks[p].polynomials[self._degree[f] - 1], bins[p], mode="clip")
                for f, p in places.items()
            }
            return xp.vstack([base[:, rows], *(reduce(mul, (found[f] for f in term)) for term in terms)])

        return filled(len(base) + len(terms), base.shape[1], part)

    def uses_only(self, term: Term, among: Collection[str]) -> bool:
        return all(self._variables[self._feature[factor]].issubset(among) for factor in term)

    def select(
        self,
        purpose: str,
        base: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        among: Collection[str],
        chosen: Sequence[Term] = (),
    ) -> list[Term]:
        """Add terms in the variables `among` to a regression of (t, m) on a base (k, m) and the terms `chosen`.

        Each must pass the Bayesian information criterion, and be more than the best of so many would be by chance.
        The search is made once for each `purpose`.
        """
        return self.once(purpose, lambda: self._searched(base, targets, weights, among, chosen))

    def _searched(
        self, base: np.ndarray, targets: np.ndarray, weights: np.ndarray, among: Collection[str], chosen: Sequence[Term]
    ) -> list[Term]:
        allowed = np.flatnonzero([self._variables[place].issubset(among) for place in self._feature])
        chosen, rows = list(chosen), int(np.count_nonzero(weights))
        most, spread = min(_MAX_TERMS, rows // _ROWS_PER_TERM), targets.var(axis=1)
        while len(chosen) < most and len(allowed):
            fit = SeriesSmoother.of(np.concatenate([base, self.on_sample(chosen)]), weights)
            left = targets - fit(targets)
            left = whitened(left[left**2 @ weights > 1e-12 * spread * weights.sum()], weights)
            if not len(left):
                break
            terms, tries = self._shortlist(fit, left, allowed, chosen)
            values = self.on_sample(terms)
            needed = np.maximum(np.log(rows), 2 * np.log(tries)) + 2 * (len(left) - 1)
            added = _forward(values - fit(values), values**2 @ weights, left, weights, needed, most - len(chosen))
            if not added:
                break
            chosen += [terms[place] for place in added]
        return chosen

    def _shortlist(
        self, fit: SeriesSmoother, left: np.ndarray, allowed: np.ndarray, chosen: list[Term]
    ) -> tuple[list[Term], np.ndarray]:
        """The most promising terms, with the number of candidates of each one's kind. No product is formed."""
        weights, scores = fit.weights, left * fit.weights
        # A low polynomial is nearly linear, so only what the regression leaves of it can be compared.

        def cross(rows: slice) -> tuple[np.ndarray, ...]:
            singles = self.factors[allowed, rows]
            others = np.concatenate([fit.basis[:, rows], left[:, rows]]) * weights[rows]
            return singles @ others.T, singles**2 @ weights[rows]

        products, sizes = summed(len(weights), cross, _SEARCH_BLOCK)
        shared, totals = np.split(products, [len(fit.basis)], axis=1)
        spare = sizes - np.einsum("fk,fk->f", shared @ fit.inverse, shared)
        gains = (totals**2).sum(axis=1) / np.where(spare > 1e-8 * sizes, spare, np.inf)
        found: dict[Term, tuple[float, float]] = {
            (int(allowed[place]),): (gains[place], len(allowed)) for place in np.argsort(-gains)[:_SHORTLIST]
        }

        low = allowed[self._degree[allowed] <= (3 if len(allowed) <= 100 else 2)]
        parents: list[Term] = [(int(factor),) for factor in low]
        parents += [t for t in chosen if len(t) < 3 and t not in parents and np.isin(t, allowed).all()]
        grown = self.on_sample(parents[len(low) :])

        def pairs(rows: slice) -> tuple[np.ndarray, ...]:
            partners = self.factors[low, rows]
            first = np.concatenate([partners, grown[:, rows]])
            return (first * scores[:, None, rows]) @ partners.T, (first**2 * weights[rows]) @ (partners**2).T

        totals, sizes = summed(len(weights), pairs, _SEARCH_BLOCK)
        gains = (totals**2).sum(axis=0) / (sizes + 1e-300)
        gains[: len(low)][self._feature[low, None] == self._feature[low]] = 0
        for row, parent in zip(gains[len(low) :], parents[len(low) :], strict=True):
            row[np.isin(self._feature[low], self._feature[list(parent)])] = 0
        # A product can arise in up to three ways.
        for place in np.argsort(-gains, axis=None)[: 3 * _SHORTLIST]:
            row, column = divmod(place, len(low))
            if gains[row, column] > 0:
                found.setdefault(tuple(sorted((*parents[row], int(low[column])))), (gains[row, column], gains.size / 2))
        best = sorted((term for term in found if term not in chosen), key=lambda term: -found[term][0])[:_SHORTLIST]
        return best, np.array([found[term][1] for term in best])


class _Ranks:
    """A column's mid-ranks on (-1, 1), in fine bins that lie alike on either side of its median.

    Attributes:
        polynomials: (d, bins) of those ranks, from degree 1 up.
    """

    def __init__(self, sample: np.ndarray, highest: int) -> None:
        self._centre = np.median(1.0 * sample)
        distances = np.abs(sample - self._centre)
        self._scale = np.median(distances) or distances.mean() or 1.0
        self.of_sample = self.bins(sample)
        counts = np.bincount(self.of_sample, minlength=2 * _BINS_EACH_SIDE + 1)
        ranks = (2 * np.cumsum(counts) - counts) / len(sample) - 1
        self.polynomials = legendre.legvander(ranks, min(highest, int(np.count_nonzero(counts)) - 1)).T[1:]

    def bins(self, column: np.ndarray) -> np.ndarray:
        centred = column - self._centre
        # An irrational width keeps whole numbers off the edges of the bins.
        centred /= abs(centred) + np.sqrt(2) * self._scale
        return (centred * _BINS_EACH_SIDE + (_BINS_EACH_SIDE + 0.5)).astype(np.intp)


def _first_stage_residuals(data: MomentData) -> list[tuple[Feature, Feature]]:
    """Each continuous Z, and what X leaves of it. An error's mean often follows that, where Z would need many terms."""
    seen = [feature for feature in data.always_seen.features if feature.variables[0] in data.always_seen.continuous]
    if not seen or not data.incomplete:
        return []
    basis, names, _ = data.basis
    exogenous = basis[: 1 + sum(name in data.given.terms for name in names[1:])]
    values, weights = namespace(basis).array([feature.values for feature in seen]), data.survey.weights
    _, residuals = regressed(SeriesSmoother(exogenous, weights, np.eye(len(exogenous)) / weights.sum()), values)
    return [(feature, Feature(feature.variables, left)) for feature, left in zip(seen, residuals, strict=True)]


def _forward(
    candidates: np.ndarray, sizes: np.ndarray, left: np.ndarray, weights: np.ndarray, needed: np.ndarray, most: int
) -> list[int]:
    """The candidates that join a regression, best first, while one's robust squared t value is what it `needed`."""
    added: list[int] = []
    while len(added) < most:
        squares, scores = candidates**2, left * weights
        spare, totals = squares @ weights, ((candidates @ scores.T) ** 2).sum(axis=1)
        passing = (spare > 1e-8 * sizes) & (totals > needed * (squares @ (scores**2).mean(axis=0)))
        if not passing.any() or (left * scores).sum() < 1e-10 * weights.sum():
            break
        # Candidates that would add the same span tie, and their order decides in place of rounding.
        best = int(np.argmax(totals / np.where(passing, spare, np.inf) * (1 - 1e-7 * np.arange(len(spare)))))
        axis = candidates[best] / np.sqrt(spare[best])
        candidates, left = (part - np.outer(part @ (axis * weights), axis) for part in (candidates, left))
        added.append(best)
    return added


def _even_sample(columns: list[np.ndarray], guide: np.ndarray) -> np.ndarray | slice:
    count = len(guide)
    if count <= SEARCH_ROWS:
        return slice(None)
    # The sum of the guide's regressions on each column tells cells apart, whatever their signs and origins.
    xp, centred = namespace(guide), guide - guide.mean()
    origins = np.array([column[0] for column in columns], dtype=float)[:, None]

    def shifted(rows: slice) -> np.ndarray:
        return xp.array([column[rows] for column in columns]).reshape(len(columns), len(guide[rows])) - origins

    def sums(rows: slice) -> tuple[np.ndarray, ...]:
        block = shifted(rows)
        return block.sum(axis=1), xp.einsum("fn,fn->f", block, block), block @ centred[rows]

    totals, squares, products = summed(count, sums)
    slopes = products / np.maximum(squares - totals**2 / count, 1e-300)
    key = filled(1, count, lambda rows: slopes @ shifted(rows) + centred[rows] / np.sqrt(count))[0]
    return np.sort(fetched(xp.argsort(key)[((np.arange(SEARCH_ROWS) + 0.5) * (count / SEARCH_ROWS)).astype(int)]))

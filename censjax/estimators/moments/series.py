"""Series estimates of π and μ: a logit and a linear regression on a basis that the data choose.

The basis holds every variable linearly. Legendre polynomials of ranks and their products, which are
bounded, join it when they help to predict either response or the moment.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import special

from censjax.core.sel.missing import SeriesSmoother, fit_logit

Factor = tuple[int, int]
"""A variable's place and the degree of its polynomial."""

_SEARCH_ROWS = 30_000
_MAX_CANDIDATES = 600
_MAX_CHOSEN = 40
# π's linear terms level off beyond this many standard deviations, so that no outlier gets a huge weight.
_LEVEL = 4.0


@dataclass(frozen=True)
class SeriesFit:
    """π (n,), with smoothers on π's basis and on μ's.

    Attributes:
        projection: regresses on π's basis with the logit's information as weights.
        slopes: the logit's coefficient on each variable, in standard units.
    """

    probability: np.ndarray
    projection: SeriesSmoother
    regression: SeriesSmoother
    slopes: dict[str, float]
    description: str


def fit_series(
    columns: Mapping[str, np.ndarray], for_response: int, observed: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> SeriesFit:
    """Fit π on the first `for_response` columns (n,), and prepare μ on all. `targets` (t, n) guide μ's basis."""
    observed, count = 1.0 * observed, len(observed)
    standard = np.array([(c - c.mean()) / (c.std() or 1.0) for c in columns.values()]).reshape(-1, count)
    some = _search_rows(standard, observed)
    knots = [_rank_knots(column) for column in standard[:, some]]

    def response_basis(rows: np.ndarray | slice, extra: np.ndarray) -> np.ndarray:
        levelled = _LEVEL * np.tanh(standard[:for_response, rows] / _LEVEL)
        return np.concatenate([np.ones((1, levelled.shape[1])), levelled, extra])

    def moment_basis(rows: np.ndarray | slice, extra: np.ndarray) -> np.ndarray:
        return np.concatenate([np.ones((1, extra.shape[1])), standard[:, rows], extra])

    candidates = _candidates([len(values) for values, _ in knots], int(observed.sum()))
    allowed = np.array([all(place < for_response for place, _ in term) for term in candidates], dtype=bool)
    values = _evaluate(candidates, standard[:, some], knots)
    # The Bayesian information criterion, eased by the share of the rows that the search sees.
    penalty = np.log(count) * values.shape[1] / count

    linear = response_basis(some, values[:0])
    chance, _ = fit_logit(linear, observed[some], weights[some])
    information = np.maximum(chance * (1 - chance), 1e-9)
    working = (observed[some] - chance) / information
    chosen = _forward(linear, values * allowed[:, None], working, information * weights[some], penalty, 1.0)
    for target in targets[:, some]:
        chosen += _forward(moment_basis(some, values[chosen]), values, target, (observed * weights)[some], penalty)
    chosen = chosen[:_MAX_CHOSEN]

    start = fit_logit(response_basis(some, values[chosen][allowed[chosen]]), observed[some], weights[some])[1].params
    extra = _evaluate([candidates[place] for place in chosen], standard, knots)
    basis = response_basis(slice(None), extra[allowed[chosen]])
    probability, solution = fit_logit(basis, observed, weights, start)
    return SeriesFit(
        probability,
        SeriesSmoother.of(basis, weights * probability * (1 - probability)),
        SeriesSmoother.of(moment_basis(slice(None), extra), weights * observed),
        dict(zip(list(columns)[:for_response], solution.params[1:], strict=False)),
        f"logit and linear series, with {len(chosen)} nonlinear terms",
    )


def _search_rows(standard: np.ndarray, observed: np.ndarray) -> np.ndarray | slice:
    """An even sample of the rows, which does not depend on their order."""
    if len(observed) <= _SEARCH_ROWS:
        return slice(None)
    order = np.argsort(np.sqrt(2 + np.arange(len(standard))) @ standard + 1e3 * observed)
    return order[np.linspace(0, len(order) - 1, _SEARCH_ROWS).astype(int)]


def _rank_knots(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Up to about 100 values, with their mid-ranks on (-1, 1)."""
    values, counts = np.unique(column, return_counts=True)
    ranks = (2 * np.cumsum(counts) - counts) / len(column) - 1
    kept = np.unique(np.linspace(0, len(values) - 1, 100).round().astype(int))
    return values[kept], ranks[kept]


def _candidates(distinct: list[int], complete: int) -> list[tuple[Factor, ...]]:
    """Main effects, pairs and, if there is room, triples. Their degree grows with the sample."""
    degree = int(np.clip(complete**0.2, 2, 8))
    # A polynomial of degree 1 in the rank is not linear in a variable with more than two values.
    factors = [(place, d) for place, size in enumerate(distinct) for d in range(1, min(degree, size - 1) + 1)]
    terms: list[tuple[Factor, ...]] = [(factor,) for factor in factors if distinct[factor[0]] > 2]
    for size, total in [(2, 2), (2, 3), (3, 3), *((2, total) for total in range(4, degree + 1))]:
        low = [factor for factor in factors if factor[1] <= total - size + 1]
        if special.comb(len(low), size) > 50 * _MAX_CANDIDATES:
            break
        more = [t for t in combinations(low, size) if sum(d for _, d in t) == total and len(dict(t)) == size]
        terms += more if total == 2 or len(terms) + len(more) <= min(_MAX_CANDIDATES, complete / 4) else []
    return terms[:_MAX_CANDIDATES]


def _evaluate(
    terms: list[tuple[Factor, ...]], standard: np.ndarray, knots: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    factors = {factor for term in terms for factor in term}
    ranks = {place: np.interp(standard[place], *knots[place]) for place in {place for place, _ in factors}}
    polynomials = {(place, degree): special.eval_legendre(degree, ranks[place]) for place, degree in factors}
    values = np.ones((len(terms), standard.shape[1]))
    for row, term in zip(values, terms, strict=True):
        for factor in term:
            row *= polynomials[factor]
    return values


def _forward(
    base: np.ndarray,
    candidates: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    penalty: float,
    variance: float | None = None,
) -> list[int]:
    """Add candidates to a weighted regression, best first, while each one's squared t value exceeds `penalty`."""
    # Rows with no weight are left out of the one large product.
    counted, size = weights > 0, len(base)
    rooted = np.concatenate([part[:, counted] for part in (base, candidates, target[None])])
    rooted *= np.sqrt(weights[counted])
    whole = rooted @ rooted.T
    shared, sizes, chosen = whole[:size, size:], np.diagonal(whole)[size:], list[int]()
    gram = whole[size:, size:] - shared.T @ np.linalg.pinv(whole[:size, :size], rtol=1e-11, hermitian=True) @ shared
    while len(chosen) < min(_MAX_CHOSEN, len(candidates), np.count_nonzero(weights) / 30):
        spare = np.diagonal(gram)
        usable = spare > 1e-8 * sizes
        gains = np.where(usable, gram[-1] ** 2 / np.where(usable, spare, 1.0), 0.0)[:-1]
        best = int(np.argmax(gains))
        if not usable[-1] or gains[best] <= penalty * (variance or spare[-1] / weights.sum()):
            break
        chosen.append(best)
        gram = gram - np.outer(gram[best], gram[best]) / gram[best, best]
    return chosen

"""Fits a mixture of normals for one censored regressor."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from censjax.core.assembler import Layout
from censjax.core.likelihood import Group, Likelihood
from censjax.core.mixture import TRAITS, component_count, mixture_hidden_row, mixture_layout, mixture_seen_row
from censjax.estimators.law_fit import LawFit, first_guess, fit_from
from censjax.estimators.mixture_search import Traits, best_mixture


def fit_mixture(normal: LawFit, count: int | None) -> LawFit:
    rows, _, mean_square_weight = normal.sample.size
    return best_mixture(_Mixtures(normal), count, rows, mean_square_weight)


@dataclass(frozen=True)
class _Mixtures:
    normal: LawFit

    def likelihood(self, components: int) -> Likelihood:
        sample, layout = self.normal.sample, mixture_layout(self.normal.layout, components)
        return Likelihood(layout, (Group(mixture_seen_row, sample.seen), Group(mixture_hidden_row, sample.hidden)))

    def starts(self, smaller: LawFit, layout: Layout) -> Iterator[np.ndarray]:
        parts, normal = smaller.layout.split(smaller.solution.params), self.normal
        if "eta" in parts:
            # The smaller fit may have parked η at infinity.
            parts["eta"] = normal.layout.split(first_guess(normal.sample, normal.layout))["eta"]
        for traits, base in _traits(smaller.layout, smaller.solution.params).splits():
            named = {f"{name}_{k}": traits[t][k] for t, name in enumerate(TRAITS) for k in range(len(traits.logits))}
            yield layout.join(parts | named | {"log_sigma_v": parts["log_sigma_v"] + base * self._constant})

    def log_widths(self, layout: Layout, params: np.ndarray) -> np.ndarray:
        """Where log σv varies over the rows, these are at its mean."""
        return layout.split(params)["log_sigma_v"] @ self._constant + _traits(layout, params).log_ratios

    def fit(self, components: int, likelihood: Likelihood, start: np.ndarray) -> LawFit:
        return fit_from(self.normal.sample, likelihood, start, near=True)

    @property
    def _constant(self) -> np.ndarray:
        design = self.normal.sample.designs.get("log_sigma_v")
        return self.normal.sample.scaling.constants[design] if design else np.ones(1)


def _traits(layout: Layout, params: np.ndarray) -> Traits:
    """They come last among the parameters."""
    first = layout.size - len(TRAITS) * (component_count(layout) - 1)
    table = np.r_[np.zeros(len(TRAITS)), params[first:]].reshape(-1, len(TRAITS))
    return Traits(table[:, 0], table[:, 1:2], table[:, 2:])

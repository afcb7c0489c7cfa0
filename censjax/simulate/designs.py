"""The built-in simulation designs, with the estimators that go with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from censjax import core
from censjax.core.arrays import Array, computed_once
from censjax.errors import OptionError, check_choice

Sample = dict[str, Array]
Estimator = Callable[[Any], Any]
"""A function of one sample. It returns a fit, its estimates, or a pair of estimates and standard errors."""


@dataclass(frozen=True)
class Design:
    """A data-generating process. Calling it with a JAX random key gives one sample.

    Attributes:
        truth: the true coefficients by name. Estimates that have no names are taken in its order.
        estimators: those that `monte_carlo` runs unless it is given others.
    """

    simulate: Callable[..., Any]
    truth: Mapping[str, float]
    estimators: Mapping[str, Estimator] = field(default_factory=dict)

    def __call__(self, key: Array, **parameters: Any) -> Any:
        return self.simulate(key, **parameters)


def design(name: str, n: int = 1000, levels: tuple[float, ...] = (0.95,)) -> Design:
    """A built-in design with n rows, unless a grid gives `n` other values.

    Args:
        name: "missing_discrete" or "missing_continuous", whose estimators are full-sample ("FS") and
            validation-sample ("VS") SEL; or "bound", "independent" or "mixed" censoring, fitted by "MLE".
        levels: those of SEL's profile intervals for the slope. Pass () for none.
    """
    check_choice("name", name, ("missing_discrete", "missing_continuous", *_CENSORING))
    if not isinstance(n, Integral) or n < 20:
        raise OptionError(f"n must be a whole number of at least 20, not {n!r}.")
    if name in _CENSORING:
        simulate = partial(_censored_sample, *_CENSORING[name], n=n)
        truth = {"x": 1.0, "Intercept": 1.0, "w0": 0.5, "w1": -0.5}
        return Design(simulate, truth, {"MLE": partial(_fit_censored, mixed=name != "bound")})
    discrete = name == "missing_discrete"
    fit = partial(_fit_in_cells if discrete else _fit_smoothly, core.Profiles((1,), levels) if levels else None)
    estimators = {"FS": partial(fit, True), "VS": partial(fit, False)}
    return Design(partial(_missing_sample, discrete, n=n), {"Intercept": 1.0, "z": 1.0}, estimators)


# The lower limit, and the intercept of the probit for escaping independent censoring.
_CENSORING = {"bound": (0.0, float("inf")), "independent": (-50.0, 0.6), "mixed": (0.0, 1.0)}


def _normals(key: Array, shape: tuple[int, int]) -> Array:
    return computed_once(jax.random.uniform(key) < 1, lambda: jax.random.normal(key, shape))


def _censored_sample(limit: float, escape: float, key: Array, n: int) -> Sample:
    w0, w1, v, e, s = _normals(key, (5, n))
    x = 0.5 + 0.5 * w0 - 0.3 * w1 + v
    hidden = (x <= limit) | (escape + 0.2 * w0 + s < 0)
    W = jnp.column_stack([jnp.ones(n), w0, w1])
    return {"y": 1 + x + 0.5 * w0 - 0.5 * w1 + e, "x": jnp.where(hidden, limit, x), "side": -1 * hidden, "W": W}


def _fit_censored(sample: Sample, mixed: bool) -> core.CensoredFit:
    return core.fit_censored(**sample, mixed=mixed)


def _missing_sample(discrete: bool, key: Array, n: int) -> Sample:
    """y = 1 + z + σ(x) u, where u and z's error v have variances 1 and 2 and covariance 1."""
    normal_key, uniform_key = jax.random.split(key)
    (u, e), (place, luck) = _normals(normal_key, (2, n)), jax.random.uniform(uniform_key, (2, n))
    if discrete:
        x = 1.0 * (place < 0.6)
        z, sigma, chance = 1.0 * (x + u + e > 0), 4 - 3 * x, 0.25 + 0.65 * x
    else:
        x = place
        z, sigma, chance = 1 + x + u + e, jnp.sqrt((x + 1 / 3) ** 2 + 1 / 15), 0.95 - 0.7 * norm.cdf((x - 0.1) / 0.5)
    return {"y": jnp.where(luck < chance, 1 + z + sigma * u, jnp.nan), "z": z, "x": x}


def _fit_in_cells(profiles: core.Profiles | None, full: bool, sample: Sample) -> core.SELFit:
    """The slides' estimator: π from the cells of x, and μ from those of z and x."""
    x, both = sample["x"].astype(int), (sample["x"] + 2 * sample["z"]).astype(int)
    near = core.cell_neighbourhoods(x, 2)
    by_x, by_both = core.KernelSmoother(near, x), core.KernelSmoother(core.cell_neighbourhoods(both, 4), both)
    return _fit_slope(sample, near, core.smoothed_missing(~jnp.isnan(sample["y"]), by_x, by_both), full, profiles)


def _fit_smoothly(profiles: core.Profiles | None, full: bool, sample: Sample) -> core.SELFit:
    """Sixteen evenly spaced neighbourhoods of x, with series estimates of π(x) and μ(z, x)."""
    x, z, observed = sample["x"], sample["z"], 1.0 * ~jnp.isnan(sample["y"])
    anchors = core.Anchors((jnp.arange(16) + 0.5) / 16, jnp.full(16, len(x) / 16))
    near = core.neighbourhoods(x, max(1.5 * len(x) ** -0.3, 0.07), "epanechnikov", anchors=anchors)
    powers = (2 * x - 1) ** jnp.arange(3)[:, None]
    probability, _ = core.fit_logit(powers, observed, jnp.ones_like(x))
    regression = core.SeriesSmoother.of(jnp.concatenate([powers, powers * z]), observed)
    return _fit_slope(sample, near, core.Missing(observed, probability, regression), full, profiles)


def _fit_slope(
    sample: Sample, near: core.Neighbourhoods, missing: core.Missing, full: bool, profiles: core.Profiles | None
) -> core.SELFit:
    # With π = 1 and no μ, an incomplete row has a moment of 0, which is the same as dropping it.
    missing = missing if full else core.Missing(missing.observed, jnp.ones_like(missing.probability), None)
    regressors = jnp.column_stack([jnp.ones_like(sample["z"]), sample["z"]])
    return core.fit_linear_sel(sample["y"], regressors, near, missing=missing, profiles=profiles)

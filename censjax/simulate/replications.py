"""`replicate`: the tables of the two source papers, from the general estimators."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from censjax import core
from censjax.core.arrays import Array
from censjax.core.likelihood.normal import log_cdf, mills
from censjax.errors import OptionError, check_choice
from censjax.estimators.censored.ols import ols
from censjax.estimators.censored.theory import efficiency
from censjax.runtime.forks import computing
from censjax.simulate.designs import Sample, design
from censjax.simulate.engine import monte_carlo

STUDIES = {
    "missing_discrete": (2000, 10_000),
    "missing_continuous": (2000, 1000),
    "censoring_efficiency": (200_000, 1),
    "printed_likelihood": (10_000, 20),
}
"""Each study's default rows and replications."""


def replicate(name: str, n: int | None = None, reps: int | None = None, seed: int = 0, **options: Any) -> pd.DataFrame:
    """Reproduce a published table.

    Args:
        name: "missing_discrete" (both tables of Cosma, Kostyrka and Tripathi's slides), "missing_continuous",
            "censoring_efficiency" (Rigobon and Stoker's Table 1) or "printed_likelihood" (their equation 53,
            as printed and as corrected).
        n, reps: the rows and replications. Each study has its own defaults.
        options: passed on to `monte_carlo`, such as `checkpoint` or `executor`.
    """
    check_choice("name", name, tuple(STUDIES))
    n, reps = (default if given is None else given for given, default in zip((n, reps), STUDIES[name], strict=True))
    if name == "censoring_efficiency":
        if options.keys() - {"progress"} or reps < 1:
            raise OptionError(f"{name} takes only n, seed and at least one replication.")
        rng = np.random.default_rng(seed)
        return pd.concat([_table_one(n, rng) for _ in range(reps)]).groupby(level=[0, 1, 2], sort=False).mean()
    if name == "printed_likelihood":
        mixed = design("mixed", n)
        estimators = {"corrected": mixed.estimators["MLE"], "printed": _fit_as_printed}
        return monte_carlo(mixed, estimators, reps=reps, seed=seed, **options).table(baseline="corrected")
    return monte_carlo(design(name, n, levels=(0.9, 0.95, 0.99)), reps=reps, seed=seed, **options).table()


def _as_printed(params: core.CensoredParams, row: Mapping[str, Array]) -> Array:
    """Equation (53), which leaves out log Φ(Z'η) on the seen rows."""
    corrected = core.censored_loglik(params, **{name: value[None] for name, value in row.items()}, pile=-1)[0]
    return corrected - (row["side"] == 0) * log_cdf(row["W"] @ params.eta)


def _fit_as_printed(sample: Sample) -> core.CensoredFit:
    """That likelihood rises as η falls without limit, so it is maximised over the rest with Φ(Z'η) = 0."""
    corrected = core.fit_censored(**sample, mixed=True)
    never_seen = jnp.zeros(sample["W"].shape[1]).at[0].set(-30.0)

    def loglik(params: core.CensoredParams, row: Mapping[str, Array]) -> Array:
        return _as_printed(params._replace(eta=never_seen), row)

    fit = core.fit_mle(loglik, corrected.params._replace(eta=None), sample)
    size = len(corrected.coef)
    coefficients = jnp.append(fit.params.beta, fit.params.gamma)
    return corrected._replace(coef=coefficients, cov=fit.cov[:size, :size], status=fit.status)


def _table_one(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """The variance of `ols` on uncensored data over its variance under top-coding, beside the exact figure."""
    rows = {}
    for correlation in (None, 0.5, 0.9):
        rho, (w, v, e) = correlation or 0.0, rng.normal(size=(3, n))
        sd = np.sqrt(1 - rho**2)
        x = rho * w + sd * v
        frame = pd.DataFrame({"y": 1 + x + (w if correlation else 0) + e, "x": x, "w": w})
        formula = partial("y ~ cens(x, upper={}){control}".format, control=" + w" if correlation else "")
        uncensored, exact = ols(formula(np.inf), frame).bse, efficiency(correlation=correlation)
        for share, procedure in exact.index:
            limit = float(special.ndtri(1 - share))
            with computing():
                frame["g1"] = rho * w + sd * np.asarray(jax.jit(mills)((rho * w - limit) / sd))
            options: dict[str, Any] = {"method": "proxy", "known_mean": "g1"} if procedure == "known_mean" else {}
            ratio = (uncensored / ols(formula(limit), frame, **options).bse) ** 2
            rows[str(correlation or "no control"), share, procedure] = {
                "beta": ratio["x"],
                "phi": ratio.get("w", np.nan),
                **exact.loc[share, procedure].add_suffix("_exact"),
            }
    return pd.DataFrame(rows).T.rename_axis(["correlation", "share", "procedure"])

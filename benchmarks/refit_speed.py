"""Times a batch of `as_function()` beside a Python loop over the same default fits, for each replication.

With --loop-only it also runs on a release that has no `as_function`.
"""

import argparse
from functools import partial

import jax
import numpy as np
from scipy.special import expit
from timing import best_time, machine

import censjax as cj

CONTROLS = "w0 + w1 + w2"
DEFAULTS = {
    "mle, censored regressor": lambda data: cj.mle(f"y ~ cens(x, lower=0) + {CONTROLS}", data),
    "sel, missing outcomes": lambda data: cj.sel(f"gappy ~ {CONTROLS} + [x ~ z]", data),
    "mle, censored outcome": lambda data: cj.mle(f"cens(y, lower=0.5) ~ x + {CONTROLS}", data),
    "mle, censored endogenous regressor": lambda data: cj.mle(f"v ~ {CONTROLS} + [cens(x, lower=0) ~ z]", data),
}


def simulate(rows: int, seed: int = 0) -> dict[str, np.ndarray]:
    """x is exogenous for y, and endogenous for v, whose noise grows with z. `gappy` is v with a quarter missing."""
    rng = np.random.default_rng(seed)
    w0, w1, w2, z, u, e = rng.normal(size=(6, rows))
    x = 0.5 + 0.5 * w0 + z + u
    mean = 1 + x + 0.5 * w0 - 0.5 * w1
    v = mean + (0.5 * u + e) * np.exp(0.4 * z)
    gappy = np.where(rng.random(rows) < expit(1 + 0.4 * x), v, np.nan)
    return {"w0": w0, "w1": w1, "w2": w2, "z": z, "x": x, "y": mean + e, "v": v, "gappy": gappy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--fits", type=int, default=len(DEFAULTS), help="time only the first so many kinds of fit")
    parser.add_argument("--loop-only", action="store_true")
    options = parser.parse_args()
    samples = [simulate(options.rows, seed) for seed in range(options.batch)]
    print(f"{options.rows:,} rows, batches of {options.batch}. {machine()}")
    for name, fit in list(DEFAULTS.items())[: options.fits]:
        looped, _ = best_time(lambda fit=fit: [fit(sample).bse for sample in samples[:10]])
        words = f"{name}: loop {100 * looped:.1f} ms"
        if not options.loop_only:
            with jax.enable_x64(True):
                batch = jax.device_put({key: np.stack([sample[key] for sample in samples]) for key in samples[0]})
                refit = partial(jax.jit(jax.vmap(fit(samples[0]).as_function())), batch)
                seconds, found = best_time(lambda refit=refit: jax.device_get(refit()))
            words += f", batch {1000 * seconds / options.batch:.2f} ms, {found.converged.sum()} converged"
        print(words, flush=True)


if __name__ == "__main__":
    main()

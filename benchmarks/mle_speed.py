"""Times the mixed MLE beside plain JAX, from a DataFrame to standard errors, after compilation."""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm
from scipy import optimize
from timing import best_time, in_new_process, machine, peak_gigabytes

import censjax as cj

# Four for gradients, one for the Hessian and one for the sandwich.
PASSES = 6


def simulate(rows: int, controls: int, seed: int = 0, independent: bool = True) -> pd.DataFrame:
    """About 30% of x is below its limit of 0, and with `independent` another 15% is hidden at random."""
    rng = np.random.default_rng(seed)
    W = rng.normal(size=(controls, rows))
    index = W.sum(axis=0) / np.sqrt(controls)
    x = 0.6 + 0.5 * index + rng.normal(size=rows)
    y = 1 + x + 0.5 * index + rng.normal(size=rows)
    hidden = (x < 0) | (independent & (0.8 + 0.3 * index + rng.normal(size=rows) < 0))
    return pd.DataFrame({"y": y, "x": np.where(hidden, 0.0, x)} | {f"w{i}": w for i, w in enumerate(W)})


def with_censjax(frame: pd.DataFrame) -> tuple[float, float]:
    formula = "y ~ cens(x, lower=0, mixed=True) + " + " + ".join(frame.columns[2:])
    fit = cj.mle(formula, frame, dist="normal")
    return fit.params["x"], fit.bse["x"]


def plain_loss(params: jax.Array, y: jax.Array, x: jax.Array, W: jax.Array) -> jax.Array:
    """The mean negative log-likelihood, as a researcher would write it in JAX."""
    beta, sigma_e, sigma_v = params[0], jnp.exp(params[1]), jnp.exp(params[2])
    controls, m, q = (W @ part for part in jnp.split(params[3:], 3))
    seen = norm.logpdf(y, controls + beta * x, sigma_e) + norm.logpdf(x, m, sigma_v) + norm.logcdf(q)
    s, r = jnp.sqrt(beta**2 * sigma_v**2 + sigma_e**2), y - controls - beta * m
    below = norm.cdf(0.0, m + beta * sigma_v**2 * r / s**2, sigma_v * sigma_e / s)
    hidden = norm.logpdf(r, 0.0, s) + jnp.log(norm.cdf(-q) + norm.cdf(q) * below)
    return -jnp.where(x > 0, seen, hidden).mean()


plain_gradient, plain_hessian = jax.jit(jax.value_and_grad(plain_loss)), jax.jit(jax.hessian(plain_loss))


def with_plain_jax(frame: pd.DataFrame) -> tuple[float, float]:
    """L-BFGS-B from least-squares starting values. It computes only the inverse Hessian, not the sandwich."""
    y, x, W = frame["y"].to_numpy(), frame["x"].to_numpy(), np.c_[np.ones(len(frame)), frame.iloc[:, 2:]]
    outcome, regressor = np.linalg.lstsq(np.c_[x, W][x > 0], y[x > 0])[0], np.linalg.lstsq(W, x)[0]
    start = np.r_[outcome[0], 0, 0, outcome[1:], regressor, 1, np.zeros(W.shape[1] - 1)]
    with jax.enable_x64(True):
        data = jax.device_put((y, x, W))
        options = {"ftol": 1e-13, "gtol": 1e-7}
        best = optimize.minimize(plain_gradient, start, data, jac=True, method="L-BFGS-B", options=options)
        return best.x[0], np.sqrt(np.linalg.inv(plain_hessian(best.x, *data))[0, 0] / len(y))


def floor(frame: pd.DataFrame) -> tuple[float, float]:
    """The seconds that one core needs to read the data once, and to take the normal tails of one pass."""
    from censjax.core.likelihood.normal import log_cdf

    values, tails = np.ascontiguousarray(frame.to_numpy()).ravel(), len(frame) + int((frame["x"] <= 0).sum())
    with jax.enable_x64(True):
        points = jnp.asarray(np.resize(frame["y"], (tails // 4096, 4096)))
        total = jax.jit(lambda points: jax.lax.scan(lambda sums, z: (sums + log_cdf(z), None), points[0], points)[0])
        return best_time(values.max)[0], best_time(lambda: total(points).block_until_ready())[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--controls", type=int, default=9)
    parser.add_argument("--only", choices=["censjax", "plain"], help="time one side in this process")
    options = parser.parse_args()
    if options.only:
        frame = simulate(options.rows, options.controls)
        fit = with_censjax if options.only == "censjax" else with_plain_jax
        seconds, (estimate, error) = best_time(lambda: fit(frame))
        print(seconds, peak_gigabytes(), estimate, error)
        return

    print(f"{options.rows:,} rows, {options.controls} controls in all three equations. {machine()}")
    sizes, times = ["--rows", str(options.rows), "--controls", str(options.controls)], {}
    for side in ("censjax", "plain"):
        times[side], memory, estimate, error = map(float, in_new_process(__file__, *sizes, "--only", side).split())
        print(f"{side:8} {times[side]:7.3f} s  {memory:5.2f} GB  estimate {estimate:.6f} ({error:.6f})")
    print(f"censjax is {times['plain'] / times['censjax']:.1f}x as fast")
    reading, tails = floor(simulate(options.rows, options.controls))
    least = PASSES * (reading + tails) / (os.cpu_count() or 1)
    print(f"A pass reads for {reading:.4f} s and takes tails for {tails:.4f} s, so {PASSES} need {least:.3f} s in all")


if __name__ == "__main__":
    main()

"""Times `monte_carlo` for each replication, after compilation, beside R and beside a loop of SciPy fits."""

import argparse
import time

import jax
import numpy as np
import pandas as pd
from scipy import optimize, special
from timing import in_r, machine, peak_gigabytes

import censjax as cj
from censjax.simulate.program import replication_key


def samples(design: "cj.Design", count: int) -> list[dict[str, np.ndarray]]:
    with jax.enable_x64(True):
        return [jax.device_get(design(replication_key(0, replication))) for replication in range(count)]


def each_replication(design: "cj.Design", reps: int) -> tuple[float, "cj.MonteCarlo"]:
    """The cost of more replications. The fixed cost of tracing a run is timed apart and left out."""
    seconds = []
    for count in (64, 64, 64 + reps):
        began = time.perf_counter()
        runs = cj.monte_carlo(design, reps=count, progress=False)
        seconds.append(time.perf_counter() - began)
    print(f"  first run of 64: {seconds[0]:.1f} s; again: {seconds[1]:.1f} s")
    return (seconds[2] - seconds[1]) / reps, runs


def with_scipy(y: np.ndarray, x: np.ndarray, side: np.ndarray, W: np.ndarray) -> float:
    """BFGS with numerical gradients, from least-squares starting values."""
    seen = side == 0

    def loss(params: np.ndarray) -> float:
        beta, (sigma_e, sigma_v) = params[0], np.exp(params[1:3])
        controls, m, q = params[3:].reshape(3, -1) @ W.T
        s, r = np.hypot(beta * sigma_v, sigma_e), y - controls - beta * m
        below = special.ndtr(-(m + beta * sigma_v**2 * r / s**2) * s / (sigma_v * sigma_e))
        escape = special.ndtr(q)
        squares = ((y - controls - beta * x) / sigma_e) ** 2 + ((x - m) / sigma_v) ** 2
        hidden = np.log(s / (1 - escape + escape * below)) + (r / s) ** 2 / 2
        return np.where(seen, np.log(sigma_e * sigma_v / escape) + squares / 2, hidden).mean()

    outcome, regressor = np.linalg.lstsq(np.c_[x, W][seen], y[seen])[0], np.linalg.lstsq(W, x)[0]
    return optimize.minimize(loss, np.r_[outcome[0], 0, 0, outcome[1:], regressor, 1, 0, 0], method="BFGS").x[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    rscript = parser.parse_args().rscript
    print(f"{machine()}\nDiscrete design, n = 2,000, both estimators with 95% profile intervals")
    design = cj.design("missing_discrete", 2000)
    ours, runs = each_replication(design, 4000)
    print(f"  censjax {1e3 * ours:.2f} ms; first estimates {runs.estimates().iloc[0].round(5).tolist()}")
    frames = pd.concat([pd.DataFrame(sample).assign(replication=r) for r, sample in enumerate(samples(design, 20))])
    if theirs := in_r(rscript, "smoothemplik_cells.R", frames):
        print(f"  R {1e3 * theirs[0]:.1f} ms, {theirs[0] / ours:.0f}x; first estimates {np.round(theirs[1::3], 5)}")

    print("Mixed MLE, n = 1,000")
    design = cj.design("mixed", 1000)
    ours, runs = each_replication(design, 4000)
    print(f"  censjax {1e3 * ours:.2f} ms; first estimate {runs.estimates().iloc[0, 0]:.5f}")
    drawn, began = samples(design, 40), time.perf_counter()
    estimates = [with_scipy(**sample) for sample in drawn]
    loop = (time.perf_counter() - began) / len(drawn)
    print(f"  SciPy {1e3 * loop:.1f} ms, {loop / ours:.0f}x; first estimate {estimates[0]:.5f}")
    before = peak_gigabytes()
    cj.monte_carlo(design, reps=12_000, progress=False)
    print(f"  peak memory {before:.2f} GB, and {peak_gigabytes():.2f} GB after three times the replications")


if __name__ == "__main__":
    main()

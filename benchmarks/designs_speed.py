"""Times absorbed effects beside PyFixest, and replicate weights beside one fit."""

import argparse
import time
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from effects_coverage import simulate
from timing import best_time, machine

import censjax as cj

REPLICATED = {
    "linear": partial(cj.mle, "y ~ cens(x, upper=0.6) + w + z"),
    "logit": partial(cj.mle, "logit ~ cens(x, upper=0.6) + w + z", family="logit"),
    "quantile": partial(cj.mle, "cens(y, upper=1) ~ x + w + z"),
    "sel": partial(cj.sel, "gappy ~ w + [x ~ z]"),
}


def effects(rows: int, people: int) -> None:
    """Each person has half of the 20 years, on average, and the rows come in no order."""
    import pyfixest

    panel = simulate(people, 20, 0).sample(rows, random_state=0)[["y", "x", "w", "z", "person", "year"]]
    for label, right, frame in (
        ("No censoring", "x", panel),
        ("Top-coded", "cens(x, upper=0.6)", panel.query("x < 0.6")),
    ):
        fit = partial(cj.mle, f"y ~ {right} + w + z | person + year", panel, cluster="person")
        rival = partial(pyfixest.feols, "y ~ x + w + z | person + year", frame, vcov={"CRV1": "person"})
        (ours, found), (theirs, expected) = best_time(fit), best_time(rival)
        np.testing.assert_allclose([found.params, found.bse], [expected.coef(), expected.se()], rtol=1e-5)
        tracemalloc.start()
        fit()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{label}: {ours:.3f} s, PyFixest {theirs:.3f} s, ratio {ours / theirs:.2f}; {peak / rows:.0f} bytes a row"
        )


def replicates(rows: int, count: int, names: list[str]) -> None:
    rng = np.random.default_rng(0)
    frame = simulate(rows, 1, 0).assign(wt=rng.uniform(0.5, 3, rows))
    shipped = pd.DataFrame({f"rep{r}": frame["wt"] * rng.exponential(size=rows) for r in range(count)})
    frame = pd.concat([frame, shipped], axis=1)
    for name in names:
        fit = partial(REPLICATED[name], frame, weights="wt")
        one, batch = best_time(fit, 7)[0], partial(fit, replicate_weights="rep*", replicate_type="bootstrap")
        began = time.perf_counter()
        batch()
        first, many = time.perf_counter() - began, best_time(batch, 2)[0]
        print(
            f"{name}: one fit {one:.4f} s, {count} replicates {many:.3f} s, ratio {many / one:.1f}; first {first:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["effects", "replicates"])
    parser.add_argument("--fits", nargs="+", choices=list(REPLICATED), default=list(REPLICATED))
    options = parser.parse_args()
    print(machine())
    if options.work == "effects":
        effects(1_000_000, 100_000)
    else:
        replicates(10_000, 200, options.fits)


if __name__ == "__main__":
    main()

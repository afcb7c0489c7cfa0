"""Times every public feature, cold and warm and with peak memory, at several sizes. It prints a Markdown table.

Each feature and number of controls gets a new process, which goes through the sizes in rising order. So the
first size's cold time has all the compilation, and a later one only what its new shapes need.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow.csv
from timing import in_new_process, machine, peak_gigabytes

import censjax as cj
from censjax.cli import main as command_line


def simulate(rows: int, controls: int) -> pd.DataFrame:
    """Controls of mixed kinds, with every sort of censored and missing column."""
    rng = np.random.default_rng([rows, controls])
    laws = (rng.standard_normal, lambda n: 2.0 * (rng.random(n) < 0.3) - 0.6, lambda n: rng.gamma(4, 0.5, n) - 2)
    frame = pd.DataFrame({f"w{i}": laws[i % 3](rows) for i in range(controls)})
    index, (z, v, u, e) = frame.sum(axis=1).to_numpy() / controls**0.5, rng.normal(size=(4, rows))
    x, second = 0.5 + 0.4 * index + 0.7 * z + v, 0.4 + 0.3 * v + u
    y = 0.5 * x + 0.3 * second + 0.4 * index + e
    lost = rng.random(rows) < 0.15
    columns = {
        "y": y,
        "x": x,
        "z": z,
        "second": second,
        "piled": np.where(lost, 0, x),
        "lo": np.floor(x),
        "hi": np.floor(x) + 1,
    }
    columns |= {"binary": 1.0 * (y > 0.5), "holed": np.where(rng.random(rows) < 0.6 + 0.3 * np.tanh(x), y, np.nan)}
    return frame.assign(**columns, psu=np.arange(rows) // 20, wt=rng.uniform(1, 2, rows))


Work = Callable[[], object]
WITHOUT_CONTROLS = ("core.fit_linear_sel, cells", "monte_carlo, 4 mixed fits")


def features(frame: pd.DataFrame, folder: Path) -> dict[str, Callable[[], Work]]:
    """Each feature's set-up, which is not timed, returns its work."""
    names = [name for name in frame if name[0] == "w" and name != "wt"]
    controls = " + ".join(names)
    bound, iv = f"y ~ cens(x, lower=0) + {controls}", f"holed ~ [x ~ z] + {controls}"

    def fit(function: Callable[..., object], formula: str, **options: object) -> Callable[[], Work]:
        return lambda: lambda: function(formula, frame, **options)

    def after(make: Work, use: Callable[..., object]) -> Callable[[], Work]:
        def set_up() -> Work:
            result = make()
            return lambda: use(result)

        return set_up

    def normal() -> object:
        return cj.mle(bound, frame, dist="normal")

    def moment(p: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
        return row["y"] - p[0] - p[1] * row["x"] - sum(p[2 + i] * row[name] for i, name in enumerate(names))

    def arrays() -> tuple[np.ndarray, ...]:
        x = frame["x"].to_numpy()
        return frame["y"].to_numpy(), np.maximum(x, 0), -1 * (x < 0), np.c_[np.ones(len(x)), frame[names]]

    def core_censored(data: tuple[np.ndarray, ...]) -> object:
        with jax.enable_x64(True):
            return jax.block_until_ready(cj.core.fit_censored(*data))

    def core_sel(data: tuple[np.ndarray, ...]) -> object:
        y, x, _, W = data
        with jax.enable_x64(True):
            near = cj.core.cell_neighbourhoods(np.clip(4 * frame["z"].to_numpy() + 8, 0, 15).astype(int), 16)
            return jax.block_until_ready(cj.core.fit_linear_sel(y, np.c_[W[:, 0], x], near))

    def saved() -> str:
        frame.to_parquet(folder / "data.parquet")
        return str(folder / "data.parquet")

    def saved_as_text() -> Path:
        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame[["y", "x", *names]]), folder / "data.csv")
        return folder / "data.csv"

    def run_command(path: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert command_line(["mle", path, bound, "--no-cache"]) == 0

    # A result remembers its profile intervals, so each call asks for another level.
    levels, start = iter(np.linspace(0.04, 0.06, 9)), np.zeros(len(names) + 2)
    design = cj.design("mixed", len(frame))
    return {
        "mle": fit(cj.mle, bound),
        "mle, normal mixed": fit(cj.mle, f"y ~ cens(piled, lower=0, mixed=True) + {controls}", dist="normal"),
        "mle, survey": fit(cj.mle, bound, dist="normal", weights="wt", cluster="psu"),
        "mle, mixture": fit(cj.mle, bound, dist="mixture"),
        "mle, two regressors": fit(cj.mle, f"{bound} + cens(second, lower=0)", dist="normal"),
        "mle, brackets": fit(cj.mle, f"y ~ interval(lo, hi) + {controls}", dist="normal"),
        "mle, endogenous": fit(cj.mle, f"y ~ [cens(x, lower=0) ~ z] + {controls}", dist="normal"),
        "mle, logit": fit(cj.mle, f"binary ~ cens(x, lower=0) + {controls}", dist="normal", family="logit"),
        "mle, profile interval": after(normal, lambda result: result.conf_set("x", next(levels))),
        "mle, 10 bootstrap draws": after(normal, lambda result: result.bootstrap(10)),
        "mle, predict, impute, influence": after(normal, lambda r: (r.predict(frame), r.impute(2), r.influence())),
        "mle, stream": after(saved, lambda path: cj.mle(bound, cj.stream(path), dist="normal")),
        "ols, proxy": fit(cj.ols, bound, method="proxy"),
        "compare": fit(cj.compare, bound),
        "sel, missing outcomes": fit(cj.sel, iv),
        "sel, function": lambda: lambda: cj.sel(moment, frame, given=["z", *names], start=start),
        "sel, summary": after(lambda: cj.sel(iv, frame), lambda result: result.summary(next(levels))),
        "likelihood": lambda: lambda: cj.likelihood(lambda p, row: -(moment(p, row) ** 2), frame, start=start),
        "core.fit_censored": after(arrays, core_censored),
        "core.fit_linear_sel, cells": after(arrays, core_sel),
        "monte_carlo, 4 mixed fits": lambda: lambda: cj.monte_carlo(design, reps=4, progress=False),
        "read, CSV": after(saved_as_text, cj.read),
        "command line, Parquet": after(saved, run_command),
    }


def measure(name: str, controls: int, sizes: list[int]) -> list[str]:
    """One cell a size, with cold seconds, warm seconds and peak gigabytes. Then the growth to the last size."""
    cells, costs = [], []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            work, seconds = features(simulate(rows, controls), Path(folder))[name](), []
            while len(seconds) < 2 or (len(seconds) < 4 and sum(seconds[1:]) < 2):
                began = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - began)
        costs.append(np.array([min(seconds[1:]), peak_gigabytes()]))
        cells.append(f"{seconds[0]:.3g} / {costs[-1][0]:.3g} / {costs[-1][1]:.1f}")
    return [*cells, "{:.1f} / {:.1f}".format(*costs[-1] / costs[-2:][0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--controls", type=int, nargs="+", default=[3, 50])
    parser.add_argument("--only", nargs="+", help="the features whose names hold one of these words")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.here, options.controls[0], options.rows)))
        return
    print(f"{machine()}. Cold seconds / warm seconds / peak GB.\n")
    print("| Feature | Controls | " + " | ".join(f"{rows:,} rows" for rows in options.rows) + " | Growth |")
    print("|---" * (3 + len(options.rows)) + "|")
    for name in features(simulate(100, 1), Path()):
        if not any(word in name for word in options.only or [""]):
            continue
        for controls in options.controls[: 1 if name in WITHOUT_CONTROLS else None]:
            settings = ["--controls", str(controls), "--rows", *map(str, options.rows)]
            cells = json.loads(in_new_process(__file__, "--here", name, *settings))
            print(f"| {name} | {'' if name in WITHOUT_CONTROLS else controls} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

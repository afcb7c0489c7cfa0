"""Clocks and memory gauges that the benchmarks share."""

import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pandas as pd

T = TypeVar("T")


def best_time(work: Callable[[], T], repeats: int = 3) -> tuple[float, T]:
    """The shortest of some runs after one that compiles, in seconds, with the result."""
    result, times = work(), []
    for _ in range(repeats):
        del result
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
    return min(times), result


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_new_process(script: str, *arguments: str) -> str:
    """Run a script afresh, so that its time and memory are its own, and return what it printed."""
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def in_r(rscript: str, script: str, frame: pd.DataFrame, *arguments: str) -> list[float] | None:
    """The numbers that an R script of this folder prints for some data, or None if R or its package is absent."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder) / "sample.csv", index=False)
        try:
            done = subprocess.run(
                [rscript, Path(__file__).with_name(script), path, *arguments], capture_output=True, text=True
            )
        except FileNotFoundError:
            print(f"{rscript} was not found, so R was not timed.")
            return None
    if done.returncode:
        print(f"R was not timed: {done.stderr.strip()}")
        return None
    return [float(word) for word in done.stdout.split()]


def machine() -> str:
    import jax

    device = jax.devices()[0].device_kind
    return f"Python {platform.python_version()}, JAX {jax.__version__}, {device}, {os.cpu_count()} cores"

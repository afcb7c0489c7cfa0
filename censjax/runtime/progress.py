"""The setting in which a fit runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from tqdm import tqdm

from censjax.core.solve.newton import ON_STEP

_QUIET_SECONDS = 5


@contextmanager
def fitting() -> Iterator[None]:
    """Work in 64 bits and, at a terminal or in a notebook, count the solver's steps once a fit grows long."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    layout = "Fitting: {n} steps in {elapsed}"
    with jax.enable_x64(True), tqdm(bar_format=layout, delay=_QUIET_SECONDS, leave=False, disable=not watched) as bar:
        token = ON_STEP.set(bar.update)
        try:
            yield
        finally:
            ON_STEP.reset(token)

"""The setting in which a fit runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tqdm import tqdm

from censjax.runtime.forks import computing

_QUIET_SECONDS = 5


def is_watched() -> bool:
    """Whether a bar would go to a terminal or a notebook, and not to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def fitting() -> Iterator[None]:
    """Work in 64 bits and, at a terminal or in a notebook, show the time that a long fit has taken."""
    watched, done = is_watched(), Event()

    def tick() -> None:
        with tqdm(bar_format="Fitting: {elapsed}", delay=_QUIET_SECONDS, leave=False) as bar:
            while not done.wait(0.5):
                bar.update()

    # A thread of its own keeps the clock going while JAX compiles.
    clock = Thread(target=tick, daemon=True)
    if watched:
        clock.start()
    try:
        with computing():
            yield
    finally:
        done.set()
        if watched:
            clock.join()

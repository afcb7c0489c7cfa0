"""Refuses to work in a forked process, where JAX would wait for ever for threads that only the parent has."""

import os

from censjax.errors import OptionError

USE_SPAWN = 'Start the workers with multiprocessing.get_context("spawn"), or pass that as mp_context=.'

_first_user: list[int] = []


def require_own_process() -> None:
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        raise OptionError(f"This process was forked after a fit, and JAX cannot run in it. {USE_SPAWN}")

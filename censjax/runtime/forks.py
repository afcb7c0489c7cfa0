"""Refuses to work in a forked process, where JAX would wait for ever for threads that only the parent has."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

from censjax.errors import OptionError

USE_SPAWN = 'Start the workers with multiprocessing.get_context("spawn"), or pass that as mp_context=.'

_first_user: list[int] = []


def computing() -> AbstractContextManager[Any]:
    """The setting for all work with JAX outside the core: 64 bits, in a process where JAX can run."""
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        raise OptionError(f"This process was forked after a fit, and JAX cannot run in it. {USE_SPAWN}")
    return jax.enable_x64(True)

"""Runs the code paths for a GPU on the CPU, and counts the bytes that they bring back to the host."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import jax.numpy as jnp


@contextmanager
def accelerator_paths():
    modules = [module for name, module in sys.modules.items() if name.startswith("censjax.")]
    with ExitStack() as stack:
        for module in (module for module in modules if "on_accelerator" in vars(module)):
            stack.enter_context(mock.patch.object(module, "on_accelerator", lambda: True))
        yield


@contextmanager
def returned_bytes():
    """Yields a list of the sizes of the JAX arrays that NumPy has read. It needs Python 3.12."""
    kind, sizes = type(jnp.zeros(())), []
    read = kind.__array__

    def counted(array, *arguments, **options):
        sizes.append(array.nbytes)
        with mock.patch.object(kind, "__buffer__", shared):
            return read(array, *arguments, **options)

    def refused(array, flags):
        raise BufferError

    # On a CPU, NumPy would share the memory by the buffer protocol, unseen. A GPU has none.
    shared = kind.__buffer__
    with mock.patch.object(kind, "__buffer__", refused), mock.patch.object(kind, "__array__", counted):
        yield sizes

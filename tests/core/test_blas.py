from contextlib import ExitStack

from threadpoolctl import threadpool_info, threadpool_limits

from censjax.runtime.blas import _libraries, blas_threads_at_most


def counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_overlapping_limits_give_the_threads_back():
    _libraries.cache_clear()
    with threadpool_limits(2), ExitStack() as first, ExitStack() as second:
        before = counts()
        for stack in (first, second):
            stack.enter_context(blas_threads_at_most(1))
        first.close()
        assert counts() <= {1}
        second.close()
        assert counts() == before

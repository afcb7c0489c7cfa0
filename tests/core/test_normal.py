import jax
import mpmath
import numpy as np
import pytest

from censjax.core.likelihood.normal import log_between, log_cdf

POINTS = [-1e4, -300.0, -37.7, -26.6, -1e-9, 0.0, 1e-9, 30.0, *np.linspace(-12, 12, 38)]


@pytest.mark.parametrize("order", [0, 1, 2])
def test_log_cdf_matches_mpmath(order):
    function = log_cdf
    for _ in range(order):
        function = jax.grad(function)
    with mpmath.workdps(250):
        expected = [float(mpmath.diff(lambda t: mpmath.log(mpmath.ncdf(t)), z, order)) for z in POINTS]
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(np.array(POINTS)), expected, rtol=1e-13)


@pytest.mark.parametrize("ends", [(9.0, 10.0), (-10.0, -9.0), (-0.3, 0.2), (1.0, 1.001), (-300.0, -40.0), (-2.0, 30.0)])
def test_an_interval_keeps_its_digits_and_two_derivatives_in_the_tails(ends):
    def exact(low, high):
        return mpmath.log(mpmath.ncdf(high) - mpmath.ncdf(low))

    with mpmath.workdps(250):
        orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
        expected = [float(mpmath.diff(exact, ends, order)) for order in orders]
    found = np.concatenate([np.ravel(part) for part in with_derivatives(np.array(ends))])
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-100)
    assert ends != (9, 10) or found[0] == pytest.approx(-43.6282, abs=5e-5)


@jax.jit
def with_derivatives(ends):
    def function(ends):
        return log_between(*ends)

    return function(ends), jax.grad(function)(ends), jax.hessian(function)(ends)

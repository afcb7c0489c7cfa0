import jax
import mpmath
import numpy as np
import pytest

from censjax.core.normal import log_cdf

POINTS = [-1e4, -300.0, -37.7, -26.6, -20.001, -19.999, -8.0, -1.0, 0.0, 0.3, 5.0, 9.0, 30.0]


@pytest.mark.parametrize("order", [0, 1, 2])
def test_log_cdf_matches_mpmath(order):
    function = log_cdf
    for _ in range(order):
        function = jax.grad(function)
    with mpmath.workdps(250):
        expected = [float(mpmath.diff(lambda t: mpmath.log(mpmath.ncdf(t)), z, order)) for z in POINTS]
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(np.array(POINTS)), expected, rtol=1e-10)

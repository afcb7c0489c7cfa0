import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from censjax.core.solve.newton import Derivatives, Status, maximise


def objective_of(function, convert):
    derivatives = jax.jit(lambda p: (function(p), jax.grad(function)(p), jax.hessian(function)(p)))
    return lambda params, _: Derivatives(*map(convert, derivatives(params)))


def rosenbrock(p):
    return -jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


def test_both_drivers_take_the_same_path_up_rosenbrock():
    start = np.array([-1.2, 1.0, 0.5])
    host = maximise(objective_of(rosenbrock, np.asarray), start, tolerance=1e-14)
    traced = maximise(objective_of(rosenbrock, jnp.asarray), jnp.asarray(start), tolerance=1e-14)
    assert host.converged and traced.converged and host.steps == traced.steps
    np.testing.assert_allclose([host.params, traced.params], 1, atol=1e-10)
    assert optimize.rosen(host.params) < 1e-18


def test_convergence_is_free_of_units():
    units = np.array([1e-9, 1.0, 1e9])
    found = maximise(objective_of(lambda p: rosenbrock(p / units), np.asarray), 0.2 * units, tolerance=1e-14)
    np.testing.assert_allclose(found.params, units, rtol=1e-10)


def test_steps_out_of_the_domain_are_taken_back():
    found = maximise(objective_of(lambda p: jnp.log(p[0]) - p[0], np.asarray), np.array([50.0]), tolerance=1e-14)
    np.testing.assert_allclose(found.params, 1)


@pytest.mark.parametrize(
    ("start", "status"),
    [(-1.0, Status.NOT_FINITE), (1.0, Status.TOO_MANY_STEPS)],
    ids=["undefined", "unbounded"],
)
def test_failure_is_a_status(start, status):
    objective = objective_of(lambda p: jnp.log(p[0]), np.asarray)
    assert maximise(objective, np.array([start]), tolerance=1e-14, max_steps=30).status == status

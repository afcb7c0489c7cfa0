"""The core under crossed JAX transforms."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import censored_arrays, censored_frame
from sel_samples import columns, iv_frame, linear

from censjax import core

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import jaxopt

N = 120
CENSORED = [censored_arrays(censored_frame(N, seed, lower=0), 0) for seed in range(2)]
INCOMPLETE = [columns(iv_frame(N, seed, response=lambda f: 0.8)) for seed in range(2)]


def stacked(samples):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *samples)


def censored_fit(t, sample):
    """An estimate and its variance, as the data and the weights move with t."""
    y, x, side, W = sample
    fit = core.fit_censored(y + t * x**2, x, side, W, weights=jnp.exp(t * W[:, 1]))
    return fit.coef[0] + 10 * fit.cov[0, 0]


def censored_likelihood(t, sample):
    params = core.CensoredParams(1 + t, jnp.ones(3), t * jnp.ones(3), t, -t, jnp.array([1, t, 0]))
    return core.censored_loglik(params, *sample).sum()


def sel_inputs(t, data):
    observed = 1.0 * ~jnp.isnan(data["y"])
    basis = jnp.stack([jnp.ones(N), data["x"], data["z"]])
    missing = core.Missing(observed, jnp.full(N, 0.8), core.SeriesSmoother.of(basis, observed))
    return core.neighbourhoods(data["x"], 0.3 + t, weights=jnp.exp(t * data["x"])), missing


def sel_fit(t, data):
    """The same, as the data, the weights and the bandwidth move."""
    near, missing = sel_inputs(t, data)
    regressors = jnp.column_stack([jnp.ones(N), data["z"]])
    fit = core.fit_linear_sel(data["y"] + t * data["x"] ** 2, regressors, near, missing=missing)
    return fit.params[1] + 10 * fit.cov[1, 1]


def sel_value(t, data):
    near, missing = sel_inputs(t, data)
    params = jnp.array([1 + t, 1 - t])
    rho = core.transformed_moment(params, linear, data, missing)
    return core.sel_objective(params, linear, data, near, missing=missing) + (rho**2).mean()


@pytest.mark.parametrize(
    ("function", "samples"),
    [(censored_fit, CENSORED), (censored_likelihood, CENSORED), (sel_fit, INCOMPLETE), (sel_value, INCOMPLETE)],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_derivatives_of_a_batch_match_finite_differences_to_second_order(function, samples):
    plain, step = jax.jit(function), 1e-3
    values = np.array([[plain(t, sample) for t in (-step, 0.0, step)] for sample in samples])

    def total(ts):
        return jax.vmap(function)(ts, stacked(samples)).sum()

    first, second = jax.jit(lambda ts: jax.jvp(jax.grad(total), (ts,), (jnp.ones(2),)))(jnp.zeros(2))
    np.testing.assert_allclose(first, (values[:, 2] - values[:, 0]) / (2 * step), rtol=1e-3)
    np.testing.assert_allclose(second, np.diff(values, 2)[:, 0] / step**2, rtol=5e-3)


def test_vmap_of_grad_reaches_a_value_that_the_moment_closes_over():
    data = columns(iv_frame(N))
    near = core.neighbourhoods(data["x"], 0.3)

    def slope(scale):
        return core.fit_sel(
            lambda p, row: row["y"] - p["a"] - scale * p["b"] * row["z"], {"a": 0, "b": 0}, data, near
        ).params["b"]

    values, slopes = jax.vmap(jax.value_and_grad(slope))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(slopes, -values / np.array([1, 2]), rtol=1e-6)


def test_new_data_do_not_trace_a_likelihood_again():
    traces = []

    def loglik(mean, row):
        traces.append(1)
        return -((row - mean) ** 2)

    core.fit_mle(loglik, 0.0, np.arange(5.0))
    count = len(traces)
    assert core.fit_mle(loglik, 1.0, np.arange(5.0) + 2).params == pytest.approx(4)
    assert len(traces) == count <= 2


def test_influence_and_bootstrap_of_a_mean():
    values = np.random.default_rng(0).normal(size=N)
    clusters = core.Clusters(np.arange(N) // 4, np.zeros(N // 4, dtype=int))

    def fit(weights):
        return core.fit_mle(lambda mean, row: -((row - mean) ** 2), 0.0, values, weights, clusters=clusters)

    np.testing.assert_allclose(core.influence(lambda w: fit(w).params, N), (values - values.mean()) / N, atol=1e-12)
    draws = core.bootstrap(lambda w: fit(w).params, jax.random.key(0), N, 2000, clusters)
    assert draws.var() == pytest.approx(fit(np.ones(N)).cov.item(), rel=0.1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("solver", ["lbfgs", optax.adam(0.02), jaxopt.BFGS], ids=["lbfgs", "adam", "jaxopt"])
def test_every_solver_does_the_work_and_reaches_the_same_optimum(solver):
    newton, other = core.fit_censored(*CENSORED[0]), core.fit_censored(*CENSORED[0], solver=solver)
    assert other.converged and other.steps <= 3 < newton.steps
    np.testing.assert_allclose(other.coef, newton.coef, rtol=1e-8)


def test_a_neural_network_trains_on_the_objective():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    data, near = {"x": x, "y": np.sin(2 * x) + 0.3 * rng.normal(size=400)}, core.neighbourhoods(x, 0.3, "epanechnikov")

    def network(layers, x):
        return jnp.tanh(x * layers[0]["w"] + layers[0]["b"]) @ layers[1]["w"]

    layers, optimiser = [{"w": np.full(8, 2.0), "b": np.linspace(-4, 4, 8)}, {"w": np.zeros(8)}], optax.adam(0.02)

    def step(carry, _):
        loss = jax.grad(lambda p: -core.sel_objective(p, lambda p, row: row["y"] - network(p, row["x"]), data, near))
        updates, state = optimiser.update(loss(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (layers, _), _ = jax.lax.scan(step, (layers, optimiser.init(layers)), length=600)
    assert np.mean((jax.vmap(network, (None, 0))(layers, x) - np.sin(2 * x)) ** 2) < 0.02

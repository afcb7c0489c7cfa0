import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from samples import censored_arrays, censored_frame, integrated_loglik
from scipy import integrate, stats

import censjax as cj
from censjax import core

N = 600


def parameters(eta):
    gamma, theta = np.array([1.0, 0.4, -0.6]), np.array([0.3, 0.5, -0.2])
    return core.CensoredParams(0.8, gamma, theta, np.log(0.9), np.log(1.2), eta)


def mixed_sample(seed=0, independent=0.2):
    return censored_arrays(censored_frame(N, seed, lower=0, upper=2, independent=independent), 0, 2)


@pytest.mark.parametrize("eta", [None, np.array([0.7, 0.2, -0.1])], ids=["bound", "mixed"])
def test_loglik_matches_quadrature(eta):
    y, x, side, W = mixed_sample()
    p = parameters(eta)
    escape = 1.0 if eta is None else stats.norm.cdf(W @ eta)
    expected = integrated_loglik(y, x, side, W @ p.gamma, p.beta, W @ p.theta, 0.9, 1.2, escape)
    np.testing.assert_allclose(core.censored_loglik(p, y, x, side, W), expected, atol=1e-9)


def test_mixed_likelihood_integrates_to_one():
    def density(y, x, side):
        W = np.tile([1.0, 0.3, -0.4], (y.size, 1))
        p = parameters(np.array([0.7, 0.2, -0.1]))
        return np.exp(core.censored_loglik(p, y.ravel(), x.ravel(), np.full(y.size, side), W, pile=-1)).reshape(y.shape)

    ys, xs = np.linspace(-12, 14, 201), np.linspace(0, 2, 201)
    seen = integrate.simpson(integrate.simpson(density(*np.meshgrid(ys, xs), 0), x=ys), x=xs)
    piles = [integrate.simpson(density(ys, np.full_like(ys, limit), side), x=ys) for limit, side in ((0, -1), (2, 1))]
    assert seen + sum(piles) == pytest.approx(1, abs=1e-8)


def test_fit_is_the_maximum_and_its_sandwich_is_the_whole_vector_one():
    data = mixed_sample()
    weights = np.random.default_rng(1).uniform(0.5, 3, N)
    fit = core.fit_censored(*data, mixed=True, weights=weights)
    flat, unravel = ravel_pytree(fit.params)

    def rows(flat):
        return weights / weights.mean() * core.censored_loglik(unravel(flat), *data)

    scores = jax.jit(jax.jacfwd(rows))(flat)
    inverse = np.linalg.inv(jax.jit(jax.hessian(lambda flat: rows(flat).sum()))(flat))
    assert fit.converged and not fit.boundary
    np.testing.assert_allclose(scores.sum(axis=0), 0, atol=1e-8)
    np.testing.assert_allclose(fit.loglik, rows(flat).sum(), rtol=1e-12)
    np.testing.assert_allclose(fit.cov, (inverse @ scores.T @ scores @ inverse)[:4, :4], atol=1e-8)


def test_batch_matches_the_formula_fits_and_survives_a_bad_replication():
    frames = [censored_frame(N, seed, lower=0, independent=0.2 * (seed % 2)) for seed in range(10)]
    batch = [np.stack(arrays) for arrays in zip(*(censored_arrays(frame, 0) for frame in frames), strict=True)]
    batch[0][-1, 0] = np.nan
    fits = jax.jit(jax.vmap(lambda *arrays: core.fit_censored(*arrays, mixed=True)))(*batch)

    assert fits.status[-1] == core.Status.NOT_FINITE and fits.converged[:-1].all()
    assert fits.boundary.any() and not fits.boundary.all()
    for r, frame in enumerate(frames[:-1]):
        single = cj.mle("y ~ cens(x, lower=0, mixed=True) + w0 + w1", frame, dist="normal")
        order = ["x", "Intercept", "w0", "w1"]
        assert single.boundary == fits.boundary[r]
        np.testing.assert_allclose(fits.coef[r], single.params[order], rtol=1e-6)
        np.testing.assert_allclose(fits.cov[r], single.cov_params().loc[order, order], rtol=1e-4, atol=1e-9)


def test_estimate_and_error_are_differentiable_in_the_data():
    y, x, side, W = mixed_sample()

    def summary(shift):
        fit = core.fit_censored(y + shift * x**2, x, side, W)
        return jnp.array([fit.coef[0], fit.cov[0, 0]])

    np.testing.assert_allclose(jax.jacfwd(summary)(0.0), (summary(1e-4) - summary(-1e-4)) / 2e-4, rtol=1e-4)


def test_core_refuses_32_bit_mode():
    with jax.enable_x64(False), pytest.raises(cj.PrecisionError, match="jax_enable_x64"):
        core.fit_censored(*mixed_sample())


def test_wrong_shapes_are_named():
    y, x, side, W = mixed_sample()
    with pytest.raises(cj.DataError, match="W must have the shape"):
        core.fit_censored(y, x, side, W.T)

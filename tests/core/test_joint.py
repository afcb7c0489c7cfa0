"""The joint model's integrals and its array-level entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from joint_samples import CASES, population
from scipy import integrate, optimize, special, stats

from censjax import DataError, OptionError, core, mle
from censjax.core.likelihood.integrals import integration_rule, log_box, log_pair

RECTANGLES = [
    (-1e4, 0.3, -0.5, 1e4, 0.6),
    (-0.4, 1.1, -1.0, 0.2, -0.3),
    (-1e4, 0.0, -1e4, 0.1, 0.0),
    (-1e4, 1.0, -1e4, 0.5, 0.98),
    (2.0, 1e4, -1e4, -1.0, 0.9),
    (9.0, 10.0, 8.0, 1e4, 0.5),
    (30.0, 1e4, -1e4, -25.0, 0.2),
]


def rectangle(a, b, c, d, rho):
    """Adaptive quadrature of the log probability, scaled by the integrand's peak."""

    def logs(u):
        low, high = (c - rho * u) / np.sqrt(1 - rho**2), (d - rho * u) / np.sqrt(1 - rho**2)
        bottom, top = special.log_ndtr(np.where(low + high > 0, [-high, -low], [low, high]))
        return stats.norm.logpdf(u) + top + np.log1p(-np.exp(bottom - top))

    grid = np.linspace(max(a, -40), min(b, 40), 4001)
    peak, at = logs(grid).max(), grid[logs(grid).argmax()]
    area = integrate.quad(lambda u: np.exp(logs(u) - peak), max(a, at - 9), min(b, at + 9), epsabs=0, epsrel=1e-12)
    return peak + np.log(area[0])


def test_a_rectangle_and_its_gradient_match_adaptive_quadrature():
    function = jax.jit(jax.value_and_grad(lambda point: log_pair(*point)))
    for point in np.array(RECTANGLES):
        value, gradient = function(point)
        assert value == pytest.approx(rectangle(*point), rel=1e-9, abs=1e-9)
        slopes = [(rectangle(*point + step) - rectangle(*point - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


def test_the_simulator_is_unbiased_for_six_hidden_values():
    # With every correlation at one half, the chance that all of k values are negative is 1 / (k + 1).
    def simulate(scramble):
        return log_box(
            [-1e4] * 6, [0.0] * 6, (0.5 + 0.5 * np.eye(6)).tolist(), integration_rule(32) | {"scramble": scramble}
        )

    chances = np.exp(jax.jit(jax.vmap(simulate))(np.random.default_rng(0).random(400)))
    assert chances.mean() == pytest.approx(1 / 7, rel=1e-3)
    assert chances.std() < 0.01 / 7


def arrays(seed):
    frame = population(300, seed)
    low, high = np.minimum(frame["a"], 0.7).to_numpy(), np.where(frame["a"] < 0.7, frame["a"], np.inf)
    return frame["y"].to_numpy(), low, high, np.c_[np.ones(300), frame["w"]]


def test_batches_and_gradients_agree_with_the_one_regressor_core():
    def slope(y, low, high, W):
        fit = core.fit_joint(y, (low, high), W)
        return fit.coef[0], fit

    batch = [np.stack(parts) for parts in zip(*map(arrays, range(3)), strict=True)]
    batch[0][2, 0] = np.nan
    gradient = jax.jit(jax.vmap(jax.grad(slope, argnums=(0, 1, 2), has_aux=True)))
    (by_y, by_low, by_high), fits = gradient(*batch)
    assert fits.converged.tolist() == [True, True, False]

    y, low, high, W = arrays(0)
    plain = core.fit_censored(y, low, np.isinf(high), W)
    for name in ("coef", "cov", "loglik"):
        np.testing.assert_allclose(getattr(fits, name)[0], getattr(plain, name), rtol=1e-8)
    np.testing.assert_allclose(fits.params.theta[0, 0], plain.params.theta, rtol=1e-8)
    np.testing.assert_allclose(fits.params.covariance[0, 0, 0], jnp.exp(2 * plain.params.log_sigma_v), rtol=1e-8)

    step = 1e-5 * np.random.default_rng(0).normal(size=(2, 300))
    up, down = (core.fit_censored(y + s[0], low + s[1], np.isinf(high), W).coef[0] for s in (step, -step))
    assert by_y[0] @ step[0] + (by_low[0] + by_high[0]) @ step[1] == pytest.approx(float(up - down) / 2, rel=1e-5)


def test_a_tobit_needs_no_censored_regressor():
    y, _, _, W = arrays(0)
    fit = core.fit_joint((np.where(y > 0, y, -np.inf), np.maximum(y, 0)), None, W)

    def loss(params):
        law = stats.norm(W @ params[:2], params[2])
        return -np.where(y > 0, law.logpdf(y), law.logcdf(0)).sum()

    best = optimize.minimize(loss, np.ones(3), method="Nelder-Mead", tol=1e-9)
    np.testing.assert_allclose([*fit.coef, fit.params.sigma_e, -fit.loglik], [*best.x, best.fun], rtol=1e-6)


@pytest.mark.parametrize("name", ["logit", "probit", "poisson", "endogenous", "square", "interaction"])
def test_other_families_bases_and_instruments_match_the_formula_fits(name):
    frame, (formula, _, options) = population(400), CASES[name]
    x, W = frame["d" if name == "endogenous" else "a"], np.c_[np.ones(400), frame["w"]]
    extras = {
        "endogenous": {"Z": np.c_[W, frame["z"]], "endogenous": [0]},
        "square": {"basis": jnp.square},
        "interaction": {"modifiers": {0: W}},
    }
    y, ends = frame[formula.split()[0]].to_numpy(), (np.minimum(x, 0.7).to_numpy(), np.where(x < 0.7, x, np.inf))
    fit, expected = (
        core.fit_joint(y, ends, W, **options, **extras.get(name, {})),
        mle(formula, frame, dist="normal", **options),
    )
    order = [*expected.params.index.drop(["Intercept", "w"]), "Intercept", "w"]
    assert fit.converged and fit.loglik == pytest.approx(expected.llf, abs=1e-5)
    np.testing.assert_allclose(fit.coef, expected.params[order], atol=1e-5)
    np.testing.assert_allclose(fit.cov, expected.cov_params().loc[order, order], rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(fit.params.theta[0], expected.equations["regressor"]["estimate"], atol=1e-5)
    assert (fit.integration_error < 1e-4).all()


def test_bad_shapes_and_options_are_named():
    y, low, high, W = arrays(0)
    with pytest.raises(DataError, match="W must have 300 rows"):
        core.fit_joint(y, (low, high), W[1:])
    with pytest.raises(OptionError, match="needs a Z"):
        core.fit_joint(y, (low, high), W, endogenous=[0])
    with pytest.raises(OptionError, match="censored outcome"):
        core.fit_joint((y, y), (low, high), W, family="logit")


def test_three_regressors_trace_through_the_simulator():
    x, y = np.zeros((50, 3)), np.zeros(50)
    fit = jax.eval_shape(core.fit_joint, y, (x, x), np.ones((50, 1)))
    assert fit.coef.shape == (4,) and fit.params.covariance.shape == (3, 3)

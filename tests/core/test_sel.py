import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from sel_samples import MOMENTS, REFERENCE, columns, iv_frame, linear, reference_case

import censjax as cj
from censjax import core


def arrays(name):
    case, frame = reference_case(name)
    near = core.neighbourhoods(frame[case["conditioning"]].to_numpy(), np.array(case["bandwidth"]), case["kernel"])
    return case, columns(frame), near


def assert_matches_points(case, objective):
    both = jax.jit(jax.value_and_grad(objective))
    for point in case["points"]:
        value, gradient = both(np.array(point["theta"], dtype=float))
        np.testing.assert_allclose(np.r_[value, gradient], [point["sel"], *point["gradient"]], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", MOMENTS)
def test_values_gradients_and_maximisers_match_r(name):
    case, data, near = arrays(name)
    assert_matches_points(case, lambda theta: core.sel_objective(theta, MOMENTS[name], data, near))
    size = len(case["true_theta"])
    for start in (np.zeros(size), np.full(size, 8.0), np.full(size, -3.0)):
        fit = core.fit_sel(MOMENTS[name], start, data, near)
        assert fit.converged
        np.testing.assert_allclose([*fit.params, fit.value], [*case["fit"]["theta"], case["fit"]["sel"]], atol=1e-8)


def test_autodiff_hessian_matches_r():
    case, data, near = arrays("c_two_moments")
    hessian = jax.hessian(core.sel_objective)(np.array(case["fit"]["theta"]), MOMENTS["c_two_moments"], data, near)
    np.testing.assert_allclose(hessian, case["fit"]["hessian_fd"], atol=1e-3)


@pytest.mark.parametrize("variant", ["validation", "full_pi_zx", "full_pi_x"])
def test_missing_outcomes_in_cells_match_r(variant):
    case, frame = reference_case(f"d_discrete_{variant}")
    data, x, zx = columns(frame), frame["x"].to_numpy(), (2 * frame["z"] + frame["x"]).to_numpy()
    near = core.cell_neighbourhoods(x, 2)
    by_x, by_zx = core.KernelSmoother(near, x), core.KernelSmoother(core.cell_neighbourhoods(zx, 4), zx)
    missing = core.smoothed_missing(data["d"], by_zx if variant == "full_pi_zx" else by_x, by_zx)
    if variant == "validation":
        missing = missing._replace(regression=None)
    assert_matches_points(case, lambda theta: core.sel_objective(theta, linear, data, near, missing=missing))
    fit = core.fit_sel(linear, np.zeros(2), data, near, missing=missing)
    np.testing.assert_allclose(fit.params, case["fit"]["theta"], atol=1e-8)


@pytest.mark.parametrize("case", REFERENCE["weighted_el"], ids=lambda case: case["note"])
def test_weighted_empirical_likelihood_matches_r(case):
    z, weights = np.array(case["z"], dtype=float), np.array(case["weights"], dtype=float)
    near = core.cell_neighbourhoods(np.zeros(len(z)), 1, weights)
    value = core.sel_objective(0.0, lambda mean, row: row - mean, z, near, strict=True) * weights.mean()
    assert value == (pytest.approx(case["logelr"], abs=1e-8) if case["hull_ok"] else -np.inf)


KERNELS = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "triangular": lambda u: np.maximum(1 - np.abs(u), 0),
    "uniform": lambda u: np.abs(u) <= 1,
}


def dense_weights(x, bandwidth, kernel, sampling):
    closeness = KERNELS[kernel]((x[:, None] - x) / bandwidth) * sampling
    return closeness / closeness.sum(axis=1, keepdims=True)


def dense_sel(rho, w, outer):
    def inner(w):
        r, w = rho[w > 0], w[w > 0]
        ends = np.array([-1 / r.max(), -1 / r.min()]) * (1 - 1e-14)
        slopes = [w @ (r / (1 + end * r)) for end in ends]
        # With weights far below rounding error, the maximum sits at an end of the domain.
        root = ends[0] if slopes[0] < 0 else ends[1] if slopes[1] > 0 else None
        root = optimize.brentq(lambda m: w @ (r / (1 + m * r)), *ends, xtol=1e-15) if root is None else root
        return w @ np.log1p(root * r)

    return -outer @ [inner(row) for row in w]


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_with_weights_a_gap_and_zero_moments(kernel):
    rng = np.random.default_rng(3)
    x = np.r_[rng.random(300), 3 + rng.random(300)]
    rho = rng.standard_t(5, 600) * (rng.random(600) < 0.7) + 0.0
    sampling = np.where(rng.random(600) < 0.05, 1e-12, rng.uniform(1, 3, 600))
    bandwidth = 0.05 if kernel == "gaussian" else 0.2
    near = core.neighbourhoods(x, bandwidth, kernel, weights=sampling)
    expected = dense_sel(rho, dense_weights(x, bandwidth, kernel, sampling), sampling / sampling.mean())
    assert core.sel_objective(1.0, lambda scale, row: scale * row, rho, near) == pytest.approx(expected, abs=1e-6)


def test_sandwich_matches_the_dense_formula():
    data = columns(iv_frame(300))
    sampling = np.random.default_rng(1).uniform(0.5, 2, 300)
    near = core.neighbourhoods(data["x"], 0.3, "epanechnikov", weights=sampling)
    fit = core.fit_sel(linear, np.zeros(2), data, near)

    w, rho = dense_weights(data["x"], 0.3, "epanechnikov", sampling), np.asarray(linear(fit.params, data))
    local = (w @ np.c_[np.ones(300), data["z"]]) / (w @ rho**2)[:, None]
    scores = (w.T * sampling / sampling.mean()) @ local * rho[:, None]
    inverse = np.linalg.inv(jax.hessian(core.sel_objective)(fit.params, linear, data, near))
    np.testing.assert_allclose(fit.cov, inverse @ scores.T @ scores @ inverse, rtol=1e-5)


def test_batch_matches_a_loop_and_reports_each_failure():
    frames = [columns(iv_frame(200, seed)) for seed in range(4)]
    frames[2]["x"] = np.r_[9.0, frames[2]["x"][1:-2], -9.0, -19.0]
    frames[3]["y"] = np.r_[np.nan, frames[3]["y"][1:]]

    @jax.jit
    def fit(data):
        return core.fit_sel(linear, jnp.zeros(2), data, core.neighbourhoods(data["x"], 0.3, "epanechnikov"))

    batch = jax.vmap(fit)(jax.tree.map(lambda *leaves: np.stack(leaves), *frames))
    assert batch.status.tolist() == [0, 0, core.Status.OUTSIDE_HULL, core.Status.NOT_FINITE]
    for r in range(2):
        np.testing.assert_allclose(batch.params[r], fit(frames[r]).params, rtol=1e-9)
        np.testing.assert_allclose(batch.cov[r], fit(frames[r]).cov, rtol=1e-6)


def test_data_must_have_the_neighbourhoods_rows():
    data = columns(iv_frame(200))
    with pytest.raises(cj.DataError, match="built for 100"):
        core.sel_objective(np.ones(2), linear, data, core.neighbourhoods(data["x"][:100], 0.3))

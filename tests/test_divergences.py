"""Euclidean likelihood and exponential tilting in SEL's inner problem."""

import json

import jax
import numpy as np
import pytest
from samples import DATA
from scipy import optimize, special
from sel_samples import MOMENTS, columns, iv_frame, linear, reference_case

import censjax as cj
from censjax import core

EUCLIDEAN = json.loads((DATA / "euclidean_reference.json").read_text())


@pytest.fixture(autouse=True)
def in_64_bits():
    with jax.enable_x64(True):
        yield


def arrays(name):
    case, frame = reference_case(name)
    near = core.neighbourhoods(frame[case["conditioning"]].to_numpy(), np.array(case["bandwidth"]), case["kernel"])
    return case, columns(frame), near


@pytest.mark.parametrize("name", MOMENTS)
def test_euclidean_values_match_smoothemplik(name):
    _, data, near = arrays(name)
    points = np.array(EUCLIDEAN[name]["points"], dtype=float)
    values = [core.sel_objective(point, MOMENTS[name], data, near, divergence="euclidean") for point in points]
    np.testing.assert_allclose(values, EUCLIDEAN[name]["values"], rtol=1e-8)


def test_tilting_matches_a_direct_minimisation_and_knows_the_hull():
    z, cells = np.random.default_rng(0).exponential(size=90), np.arange(90) % 3
    near = core.cell_neighbourhoods(cells, 3)

    def value(mean):
        return core.sel_objective(mean, lambda mean, row: row - mean, z, near, strict=True, divergence="exponential")

    def least(gaps):
        return optimize.minimize_scalar(lambda tilt: special.logsumexp(tilt * gaps, b=1 / 30)).fun

    for mean in (0.3, 1.0, 2.0):
        assert value(mean) == pytest.approx(30 * sum(least(z[cells == cell] - mean) for cell in range(3)), rel=1e-9)
    assert value(-0.1) == -np.inf


@pytest.mark.parametrize("divergence", ["euclidean", "exponential"])
def test_a_fit_has_the_maximum_and_the_curvature_of_its_objective(divergence):
    case, frame = reference_case("c_two_moments")
    _, data, near = arrays("c_two_moments")
    moment, start = MOMENTS["c_two_moments"], np.array(case["true_theta"], dtype=float)
    fit = cj.sel(moment, frame, given="x", start=start, bandwidth=0.2, divergence=divergence)
    both = jax.jit(jax.value_and_grad(lambda at: core.sel_objective(at, moment, data, near, divergence=divergence)))
    top, scale = fit.params.to_numpy(), len(frame) if divergence == "euclidean" else 1
    assert fit.llf == pytest.approx(float(both(top)[0]), rel=1e-8) and np.abs(scale * both(top)[1]).max() < 1e-5
    hessian = np.array([both(top + step)[1] - both(top - step)[1] for step in 1e-5 * np.eye(4)]) / 2e-5
    np.testing.assert_allclose(fit._surface.hessian_covariance, np.linalg.inv(-scale * hessian), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("divergence", ["euclidean", "exponential"])
def test_the_errors_are_those_of_reweighting(divergence):
    frame = iv_frame(1500)
    fit = cj.sel("y ~ [z ~ x]", frame, bandwidth=0.2, kernel="epanechnikov", anchors=30, divergence=divergence)
    assert divergence in fit.title.lower() and abs(fit.params["z"] - 1) < 3 * fit.bse["z"]
    assert fit.bootstrap(150)["z"].std() == pytest.approx(fit.bse["z"], rel=0.15)
    low, high = fit.conf_set("z")[0]
    assert high - low == pytest.approx(2 * 1.96 * fit.bse["z"], rel=0.05)


def test_a_divergence_asks_for_the_conditional_moments():
    frame = iv_frame(controls=1)
    assert cj.sel("y ~ w0 + [z ~ x]", frame, divergence="euclidean").moments == "conditional"
    for options in ({"divergence": "hellinger"}, {"moments": "linear"}, {"cov_type": "hessian"}):
        with pytest.raises(cj.OptionError, match=r"divergence|Euclidean"):
            cj.sel("y ~ w0 + [z ~ x]", frame, **{"divergence": "euclidean"} | options)
    with pytest.raises(cj.OptionError, match="divergence"):
        core.fit_sel(linear, np.zeros(2), *arrays("a_linear_iv_gaussian")[1:], divergence="hellinger")

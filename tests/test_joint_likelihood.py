"""Each joint model's likelihood, row by row, against brute-force integration of its textbook density."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from joint_samples import CASES, A, B, population
from scipy import interpolate, special, stats

from censjax.core.likelihood.laws import NORMAL, Mixture
from censjax.core.likelihood.natural import natural
from censjax.inputs.censored.sample import prepare
from censjax.inputs.censored.specification import ModelOptions, Specification
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table
from censjax.runtime.kernels import block_values

FRAME = population(600)
SPLINE = interpolate.BSpline([-2] * 4 + [0] + [1] * 4, np.eye(5)[:, 1:], 3)


def linear(x, w):
    return [1, *x, w]


def case(name, columns=linear):
    return pytest.param(CASES[name].formula, CASES[name].options, columns, id=name)


MODELS = [
    *map(case, ["two regressors", "brackets and values", "0-1 censoring", "missing", "both censored"]),
    *map(case, ["logit", "probit", "poisson", "three regressors"]),
    case("endogenous", lambda x, w: [1, w, *x]),
    case("interaction", lambda x, w: [1, *x, w, x[0] * w]),
    case("square", lambda x, w: [1, *x, x[0] ** 2, w]),
    case("spline", lambda x, w: [1, *SPLINE(x[0]).T, w]),
    pytest.param(
        f"count ~ {A} * {B} + w",
        {"family": "poisson"},
        lambda x, w: [1, *x, w, x[0] * x[1]],
        id="poisson with a product",
    ),
    pytest.param(
        f"y_endogenous ~ {B} + w + [cens(d, upper=0.7) ~ z]",
        {"components": 2},
        lambda x, w: [1, x[0], w, x[1]],
        id="mixture with one endogenous regressor of two",
    ),
]


def outcome_density(family, low, high, index, sigma):
    if family == "poisson":
        return stats.poisson.pmf(low, np.exp(np.minimum(index, 30)))
    if family != "gaussian":
        return (special.expit if family == "logit" else special.ndtr)((2 * low - 1) * index)
    if low == high:
        return stats.norm.pdf(low, index, sigma)
    return special.ndtr((high - index) / sigma) - special.ndtr((low - index) / sigma)


def ends_of(variable, row):
    value, side, radius, _ = (part[row] for part in variable)
    return -np.inf if side < 0 else value - radius, np.inf if side > 0 else value + radius


def brute_force(family, data, row, coefficients, found, columns):
    """Integrate the density of (y, x) over the row's hidden regressors, on a dense grid."""
    ends = np.clip([ends_of(x, row) for x in data.variables[:-1]], -9, 9)
    hidden = int((ends[:, 0] < ends[:, 1]).sum())
    nodes, weights = special.roots_legendre({3: 36, 2: 100}.get(hidden, 400))
    rules = [([a], [1.0]) if a == b else (a + (b - a) * (nodes + 1) / 2, weights * (b - a) / 2) for a, b in ends]
    x, volumes = (np.array(list(product(*parts))) for parts in zip(*rules, strict=True))

    v = x - found.theta @ [column[row] for column in data.equations["theta"].values()]
    index = sum(
        c * column for c, column in zip(coefficients, columns(x.T, data.equations["gamma"]["w"][row]), strict=True)
    )
    index = index + (0 if found.kappa is None else v @ found.kappa)
    # The components share one matrix of correlations, which the whole covariance then implies.
    within = found.covariance - found.means.T * found.weights @ found.means
    correlations = within / (found.sds.T * found.weights @ found.sds)
    law = sum(
        weight * stats.multivariate_normal(mean, correlations * np.outer(sds, sds)).pdf(v)
        for weight, mean, sds in zip(found.weights, found.means, found.sds, strict=True)
    )
    outcome = outcome_density(family, *ends_of(data.y, row), index, found.sigma_e)
    return np.log(np.sum(volumes.prod(axis=1) * law * outcome))


@pytest.mark.parametrize(("formula", "options", "columns"), MODELS)
def test_every_pattern_of_hidden_values_matches_brute_force(formula, options, columns):
    family, missing = options.get("family", "gaussian"), options.get("missing", "drop")
    specification = Specification(ModelOptions(formula, family, missing), caller_scope())
    sample, _ = prepare(specification, Table(FRAME), SurveyOptions(), "normal")
    model, data, scaling = (
        replace(sample.model, law=Mixture(2) if "components" in options else NORMAL),
        sample.data,
        sample.scaling,
    )
    likelihood = sample.likelihood(model)
    layout, traits = likelihood.layout, {f"trait_v_{t}": trait for t, trait in enumerate([0.3, 1.0, -0.5, -0.4, 0.2])}
    params = layout.join(sample.start | traits) + np.random.default_rng(0).normal(0, 0.1, layout.size)
    offset, jacobian = scaling.outcome_map(layout)
    by_name, parts = dict(zip(sample.coefficient_names, offset + jacobian @ params, strict=True)), layout.split(params)
    maps = {name: scaling.equation_map(layout[name]) for name in parts if name.startswith("theta")}
    found = natural(model, {name: part[0] for name, part in parts.items()}, scaling)
    found = found._replace(theta=np.array([offset + matrix @ parts[name] for name, (offset, matrix) in maps.items()]))

    def first_rows(row, block):
        return block_values(row, layout, params, block)[:6], 5e-3 if row.simulated else 1e-5 if model.basis else 1e-8

    checked = set()
    for (values, rough), positions in likelihood.thinned(1).each_block(first_rows):
        for value, row in zip(values, positions, strict=False):
            *x_seen, y_seen = (not variable.hidden[row] for variable in data.variables)
            expected = brute_force(family, data, row, [by_name[name] for name in sample.order], found, columns)
            assert value + scaling.log_jacobian(y_seen, np.array(x_seen)) == pytest.approx(expected, abs=float(rough))
            checked.add((*x_seen, y_seen))
    assert len(checked) == len(sample.reduction.groups)
    if found.kappa is not None and model.regressors == 2:
        assert (found.covariance @ found.kappa)[0] == pytest.approx(0, abs=1e-12)

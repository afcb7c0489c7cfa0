"""Every feature with every kind of model, against brute-force integration of what the fit reports.

Each model has all the equations that have a meaning for it, so that one fit serves every feature.
"""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from samples import assert_same_fit
from scipy import special, stats

import censjax as cj
from censjax.core.likelihood.families import FAMILIES
from censjax.results.censored.predictions import FittedRows

ROWS = 1500
# The law of each family's outcome, given its index and its error's standard deviation.
OUTCOMES = {
    "gaussian": lambda index, sd: stats.norm(index, sd),
    "logit": lambda index, sd: stats.bernoulli(special.expit(index / sd)),
    "probit": lambda index, sd: stats.bernoulli(special.ndtr(index / sd)),
    "poisson": lambda index, sd: stats.poisson(np.exp(np.minimum(index, 30))),
}
LIMITS = {"a": (-1, -1.1), "b": (1, 0.8), "y": (-1, 0.0)}


class Case(NamedTuple):
    """`marked` and `mixed` name variables among a, b and y."""

    family: str
    marked: str
    mixed: str = ""
    endogenous: bool = False
    curved: bool = False

    @property
    def limits(self):
        return LIMITS | ({"y": (1, 3)} if self.family == "poisson" else {})

    @property
    def modelled(self):
        return [name for name in "ab" if name in self.marked or (name == "a" and self.endogenous)]

    def formula(self, **moved):
        def term(name):
            side, limit = self.limits[name][0], moved.get(name, self.limits[name][1])
            marker = f"cens({name}, {'lower' if side < 0 else 'upper'}={limit}, mixed={name in self.mixed})"
            return marker if name in self.marked else name

        a = f"{term('a')} + I({term('a')} ** 2)" if self.curved else term("a")
        return f"{term('y')} ~ {f'[{a} ~ z]' if self.endogenous else a} + {term('b')} + w"

    @property
    def options(self):
        options = {"family": self.family} | ({"error_variance": "w"} if self.family != "poisson" else {})
        return options | ({"regressor_variance": "w"} if self.modelled else {})


CASES = {
    **{family: Case(family, "a", "a") for family in OUTCOMES},
    "two markers": Case("gaussian", "ab", "ab"),
    "curve": Case("gaussian", "a", "a", curved=True),
    "tobit": Case("gaussian", "y", "y"),
    "both censored": Case("gaussian", "ay", "a"),
    "censored count": Case("poisson", "y"),
    "tobit with instruments": Case("gaussian", "y", endogenous=True),
    "probit with instruments": Case("probit", "", endogenous=True),
    "no marker": Case("logit", ""),
}
every_model = pytest.mark.parametrize("name", CASES)


def index_of(slopes, a, b, w):
    return slopes["Intercept"] + slopes["a"] * a + slopes.get("I(a ** 2)", 0) * a**2 + slopes["b"] * b + slopes["w"] * w


def truth_of(case):
    return {"Intercept": 0.3, "a": 0.6, "b": -0.4, "w": 0.5} | ({"I(a ** 2)": -0.2} if case.curved else {})


@cache
def simulated(name):
    """The frame as it is recorded, and the true values."""
    case, rng = CASES[name], np.random.default_rng(list(CASES).index(name))
    w, z, first, second = rng.normal(size=(4, ROWS))
    w, v = w - w.mean(), np.exp(0.2 * w) * np.array([first, 0.5 * ("b" in case.marked) * first + second])
    true = pd.DataFrame({"a": 0.5 * w + 0.8 * z * case.endogenous + v[0], "b": -0.3 * w + v[1], "w": w, "z": z})
    index = index_of(truth_of(case), true["a"], true["b"], w) + 0.5 * v[0] * case.endogenous
    true["y"] = OUTCOMES[case.family](index, np.exp(0.3 * w)).rvs(random_state=rng) * 1.0
    frame = true.copy()
    for variable in case.marked:
        side, limit = case.limits[variable]
        lost = (0.9 + 0.3 * w + rng.normal(size=ROWS) < 0) & (variable in case.mixed)
        frame[variable] = np.where(lost | (side * (true[variable] - limit) >= 0), limit, true[variable])
    return frame, true


@cache
def fitted(name):
    return cj.mle(CASES[name].formula(), simulated(name)[0], dist="normal", **CASES[name].options)


class BruteForce:
    """One row's density, on a grid over its hidden regressors, from the fit's labelled equations."""

    def __init__(self, name, row):
        self.case, self.fit, self.row = CASES[name], fitted(name), row
        self.tables = {title: table["estimate"] for title, table in equations_of(name).items()}
        grids = [self.nodes(variable) for variable in "ab"]
        self.a, self.b = (grid.ravel() for grid in np.meshgrid(grids[0][0], grids[1][0], indexing="ij"))
        self.prior, self.v = reduce(np.outer, (weights for _, weights in grids)).ravel(), np.zeros(1)
        if names := self.case.modelled:
            self.v = np.array([getattr(self, n) - self.linear("regressor", n) for n in names])
            sds = np.exp([self.linear("regressor_log_sd", n) for n in names])
            rho = self.tables.get("scale", {}).get("correlation[a, b]", 0.0)
            covariance = np.outer(sds, sds) * (rho + (1 - rho) * np.eye(len(names)))
            self.prior = self.prior * stats.multivariate_normal(cov=covariance).pdf(self.v.T)
        kappa = self.tables.get("endogeneity", {}).get("kappa", 0.0)
        index = index_of(self.fit.params, self.a, self.b, row["w"]) + kappa * self.v[0]
        self.outcome = OUTCOMES[self.case.family](index, np.exp(self.linear("error_log_sd")))

    def linear(self, title, variable=None, default=0.0):
        table = self.tables.get(f"{title}[{variable}]", self.tables.get(title))
        return default if table is None else sum(slope * self.row.get(term, 1.0) for term, slope in table.items())

    def escape(self, variable):
        return special.ndtr(self.linear("censoring", variable, np.inf)) if variable in self.case.mixed else 1.0

    def hidden(self, variable):
        return variable in self.case.marked and self.row[variable] == self.case.limits[variable][1]

    def nodes(self, variable):
        value, escape = self.row[variable], self.escape(variable)
        if not self.hidden(variable):
            return np.array([value]), np.array([escape])
        (nodes, weights), side = special.roots_legendre(70), self.case.limits[variable][0]
        nodes, weights = 6 * (nodes + 1), 6 * weights
        return value + side * np.r_[nodes, -nodes], np.r_[weights, (1 - escape) * weights]

    @property
    def joint(self):
        y, law = self.row["y"], self.outcome
        if not self.hidden("y"):
            return self.prior * self.escape("y") * (law.pdf(y) if self.case.family == "gaussian" else law.pmf(y))
        beyond = law.cdf(y) if self.case.limits["y"][0] < 0 else law.sf(y - 1)
        return self.prior * (1 - self.escape("y") * (1 - beyond))

    def outcome_cdf(self, value):
        """Of a hidden outcome, given the row."""
        (side, limit), law, escape = self.case.limits["y"], self.outcome, self.escape("y")
        beyond = law.cdf(min(value, limit)) if side < 0 else np.maximum(law.cdf(value) - law.cdf(limit - 1), 0)
        return self.prior @ (escape * beyond + (1 - escape) * law.cdf(value)) / self.joint.sum()


@cache
def equations_of(name):
    return fitted(name).equations


def test_no_family_is_left_out():
    # Times to an event have their own integrals, in test_survival.py.
    assert {*OUTCOMES, "weibull", "cox"} == set(FAMILIES)


@every_model
def test_the_truth_is_recovered(name):
    case, fit, tables = CASES[name], fitted(name), equations_of(name)
    truth = pd.Series(truth_of(case))[fit.params.index]
    assert ((fit.params - truth).abs() < 3.5 * fit.bse).all() and (fit.bse < 0.2).all()
    slopes = {"censoring": 0.3, "error_log_sd": 0.3, "regressor_log_sd": 0.2}
    found = [
        (slopes[kind], table.loc["w"]) for title, table in tables.items() if (kind := title.split("[")[0]) in slopes
    ]
    assert len(found) == len(case.mixed) + (case.family != "poisson") + len(case.modelled)
    assert all(abs(row["estimate"] - slope) < 3.5 * row["std_error"] < 1 for slope, row in found)


@every_model
def test_the_likelihood_and_predictions_match_brute_force(name):
    fit, frame = fitted(name), simulated(name)[0].iloc[::25]
    rows = [BruteForce(name, row) for row in frame.to_dict("records")]
    means = [row.prior @ row.outcome.mean() / row.prior.sum() for row in rows]
    np.testing.assert_allclose(fit.predict()[frame.index], means, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(fit.predict(frame.drop(columns="y")), means, rtol=1e-4, atol=1e-5)
    for variable in CASES[name].modelled:
        expected = [row.joint @ getattr(row, variable) / row.joint.sum() for row in rows]
        np.testing.assert_allclose(pd.DataFrame(fit.expected_regressor(frame))[variable], expected, atol=1e-5)

    # The engine's sum over these rows, at the estimates, is brought to the data's units as `llf` is.
    own, scaling = FittedRows.of(fit._fit, frame), fit._fit.sample.scaling
    *x_seen, y_seen = (~variable.hidden for variable in own.data.variables)
    logs = own.evaluate(lambda row: row) - y_seen * np.log(scaling.y_scale)
    logs -= np.log(scaling.x_spread) @ np.reshape(x_seen, (-1, len(frame)))
    np.testing.assert_allclose(logs, [np.log(row.joint.sum()) for row in rows], atol=1e-5)


@every_model
def test_imputations_are_like_the_true_values(name):
    case, fit, (frame, true) = CASES[name], fitted(name), simulated(name)
    if not case.marked:
        with pytest.raises(cj.OptionError, match="no hidden value"):
            fit.impute()
        return
    copies = fit.impute(8, seed=1)
    completed = [frame.assign(**copies[m] if len(case.marked) > 1 else {case.marked: copies[m]}) for m in range(1, 9)]
    for variable in case.marked:
        (side, limit), values = case.limits[variable], np.array([copy[variable] for copy in completed])
        hidden = (frame[variable] == limit).to_numpy()
        assert (values[:, ~hidden] == frame[variable].to_numpy()[~hidden]).all()
        assert (side * (values[:, hidden] - limit) >= 0).all() == (variable not in case.mixed)

        def moments(data, variable=variable, hidden=hidden):
            return data[["a", "b", "y", "w"]].assign(one=1.0)[hidden].mul(data[variable][hidden], axis=0)

        each = pd.DataFrame([moments(copy).mean() for copy in completed])
        assert ((each.mean() - moments(true).mean()).abs() < 4 * np.hypot(moments(true).sem(), each.std())).all()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.marked])
def test_draws_at_the_estimates_have_the_law_of_brute_force(name, monkeypatch):
    case, fit, frame, repeats = CASES[name], fitted(name), simulated(name)[0], 400
    monkeypatch.setitem(vars(fit._fit), "covariance", 0 * fit._fit.covariance)
    for variable in case.marked:
        rows = frame[frame[variable] == case.limits[variable][1]].head(10)
        drawn = pd.DataFrame(fit.impute(1, data=rows.loc[rows.index.repeat(repeats)])[1])
        values = drawn.iloc[:, case.marked.index(variable)].to_numpy().reshape(-1, repeats)
        for row, own in zip((BruteForce(name, row) for row in rows.to_dict("records")), values, strict=True):
            if variable == "y":
                found = np.mean(own <= np.median(own))
                assert found == pytest.approx(row.outcome_cdf(np.median(own)), abs=4.5 * 0.5 / repeats**0.5)
            else:
                for power in (1, 2):
                    expected = row.joint @ getattr(row, variable) ** power / row.joint.sum()
                    assert abs(np.mean(own**power) - expected) < 4.5 * stats.sem(own**power)


@every_model
def test_marginal_effects_are_the_true_means_slopes(name):
    case, true = CASES[name], simulated(name)[1]
    v = (true["a"] - 0.5 * true["w"] - 0.8 * true["z"]) * case.endogenous

    def mean(data):
        index = index_of(truth_of(case), data["a"], data["b"], data["w"]) + 0.5 * v
        return OUTCOMES[case.family](index, np.exp(0.3 * data["w"])).mean().mean()

    effects = fitted(name).marginal_effects()
    for variable in "abw":
        slope = (mean(true.assign(**{variable: true[variable] + 1e-6})) - mean(true)) / 1e-6
        assert abs(effects["estimate"][variable] - slope) < 3.5 * effects["std_error"][variable] < 0.6 * abs(slope)


@every_model
def test_streams_and_devices_give_the_same_fit(name, tmp_path):
    case, fit, frame = CASES[name], fitted(name), simulated(name)[0]
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=800)
    streamed = cj.mle(case.formula(), cj.stream(tmp_path, part_rows=800), dist="normal", **case.options)
    for other in (streamed, cj.mle(case.formula(), frame, dist="normal", devices="local", **case.options)):
        assert_same_fit(other, fit, 1e-6)
        assert other.llf == pytest.approx(fit.llf, abs=1e-6) and other.rows == fit.rows
    np.testing.assert_allclose(streamed.marginal_effects()["std_error"], fit.marginal_effects()["std_error"], rtol=1e-5)


@every_model
def test_sensitivity_is_refitting(name):
    case, frame = CASES[name], simulated(name)[0]
    if not case.marked:
        with pytest.raises(cj.OptionError, match="the formula has none"):
            cj.sensitivity(case.formula(), frame, lower=[0], **case.options)
        return
    side, limit = case.limits[variable := case.marked[-1]]
    limits = {"lower" if side < 0 else "upper": [limit, limit - side * (1 if case.family == "poisson" else 0.2)]}
    table = cj.sensitivity(case.formula(), frame, variable=variable, term="w", **limits, **case.options)
    moved = cj.mle(case.formula(**{variable: table.index[1]}), frame, dist="normal", **case.options)
    np.testing.assert_allclose(table["normal"], [fitted(name).params["w"], moved.params["w"]], rtol=1e-6)
    assert table["censored"].is_monotonic_increasing and table["normal"].nunique() == 2

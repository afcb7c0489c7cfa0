"""Fits every treatment of a censored regressor to the same rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import ConvergenceError, DataError, OptionError, check_choice
from censjax.estimators.joint.comparison import compare_joint
from censjax.estimators.law_choice import LawEvidence
from censjax.estimators.mle import exogenous_sample, mle_result, needs_joint_model, refuse_in_joint_model
from censjax.estimators.practices import METHODS, Practices
from censjax.inputs.censored_data import CensoredData, CensoredModel, CensoredReader
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.joint.data import JointData, JointReader
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes, Table
from censjax.results.censored import MLEResult
from censjax.results.comparison import CensoredComparison
from censjax.results.result import Result


def compare_censored(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    missing: str = "drop",
    substitute: float | str | None = None,
    known_mean: float | str | None = None,
    assume: str = "normal",
    mixture: bool = False,
    proxy: str | None = None,
    censoring: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    cov_type: str = "robust",
    missing_codes: MissingCodes = None,
) -> CensoredComparison:
    check_choice("assume", assume, ("normal", "independent"))
    if cov_type != "robust":
        raise OptionError('compare needs cov_type="robust", as most of its estimators fit a misspecified model.')
    table, survey = Table(data, missing_codes), SurveyOptions(weights, cluster, strata)
    if needs_joint_model(formula, family, missing):
        others = {"substitute": substitute, "known_mean": known_mean, "censoring": censoring}
        refuse_in_joint_model(others | {"assume": None if assume == "normal" else assume})
        return compare_joint(
            JointReader(formula, family, proxy, missing, table, caller_scope(), survey), mixture, _facts
        )
    model = CensoredModel(formula, proxy, censoring, missing_codes=missing_codes)
    reader = CensoredReader(model, table, caller_scope(), survey)
    sample = exogenous_sample(reader)
    practices, evidence = Practices(reader, sample, substitute, known_mean, assume), LawEvidence(sample)

    estimators: dict[str, Callable[[], Result]] = {method: partial(practices.result, method) for method in METHODS}
    estimators["mle_normal"] = partial(mle_result, evidence, "normal")
    if mixture:
        estimators["mle_mixture"] = partial(mle_result, LawEvidence(sample, "mixture"), "mixture")
    estimators["mle"] = partial(mle_result, evidence, "auto")
    fits, notes = {}, list(sample.data.notes)
    for name, estimator in estimators.items():
        try:
            fits[name] = estimator()
        except (ConvergenceError, DataError) as error:
            # A fault in what the user supplied is theirs to see, but a default may just not suit the data.
            if isinstance(error, DataError) and (substitute is not None or known_mean is not None):
                raise
            notes.append(f"{name} is left out. {error}")

    term, bias = sample.data.regressor, practices.bias_contrast()
    tests = [bias.test(term)]
    # A few clusters cannot support the joint test.
    with suppress(OptionError):
        tests.append(bias.test(sample.data.order))
    with suppress(ConvergenceError):
        tests.append(evidence.contrast.test(term))
    return CensoredComparison(
        title="Estimators for a censored regressor",
        term=term,
        baseline="complete_case",
        tests=tuple(tests),
        notes=(*notes, _reading(fits.get("mle"))),
        _fits=fits,
        _facts=_facts(sample.data),
        _shares=_shares(sample.data, reader.mask.select(reader.reading.side)),
    )


def _reading(default: Result | None) -> str:
    advice = "A small error is no sign of a small bias: naive, dummy, substitute and tail_mean are biased in general."
    if not isinstance(default, MLEResult):
        return advice
    return f"{advice} The estimate to report is mle, which uses the {default.dist} law, because {default.reason}."


def _facts(data: CensoredData | JointData) -> dict[str, str]:
    facts = {"Outcome": data.outcome, "Standard errors": data.survey.description, "Weights": data.survey.weight_name}
    facts["Rows dropped"] = "; ".join(f"{cause} ({count:,})" for cause, count in data.rows.dropped.items())
    return {label: value for label, value in facts.items() if value}


def _shares(data: CensoredData, side: np.ndarray) -> pd.DataFrame:
    kinds = {"at the lower limit": side < 0, "at the upper limit": side > 0, "censored": side != 0, "seen": side == 0}
    members = np.array([*kinds.values(), np.ones_like(side, dtype=bool)])
    shares = pd.DataFrame({"rows": members.sum(axis=1), "share": members.mean(axis=1)}, index=[*kinds, "total"])
    if data.survey.weight_name:
        shares["weighted_share"] = members @ data.survey.weights / len(side)
    return shares

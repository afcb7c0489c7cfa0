"""Fits every treatment of a model's censoring to the same rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from censjax.errors import ConvergenceError, DataError, IdentificationError, OptionError, check_choice
from censjax.estimators.censored.default import default_evidence
from censjax.estimators.censored.evidence import Evidence
from censjax.estimators.censored.labelling import censoring_counts, mle_result
from censjax.estimators.censored.ols import ols_result
from censjax.estimators.censored.treatments import METHODS, Treatments
from censjax.inputs.censored.sample import Sample, prepare
from censjax.inputs.censored.specification import ModelOptions, Selection, Specification
from censjax.inputs.formula.expressions import caller_scope
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.limits import check_memory
from censjax.inputs.options import FitOptions, read_options
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import Table
from censjax.results.comparison import CensoredComparison
from censjax.results.result import Result

_NAIVE = "naive takes limits and the middles of brackets for true values, and is biased in general."
_BIASED = "A small error is no sign of a small bias: naive, dummy, substitute and tail_mean are biased in general."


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
    **shared: Unpack[FitOptions],
) -> CensoredComparison:
    survey, missing_codes = read_options(compare_censored, shared)
    check_choice("assume", assume, ("normal", "independent"))
    if survey.cov_type == "hessian":
        raise OptionError(
            'compare needs a sandwich, not cov_type="hessian", as most of its estimators fit a misspecified model.'
        )
    options = ModelOptions(
        formula, family, missing, proxy, censoring, missing_codes=missing_codes, offset=shared.get("offset")
    )
    table, specification = survey.table(data, missing_codes), Specification(options, caller_scope())
    if parse_formula(formula).effects and (within := _absorbed(specification, table, survey, substitute, known_mean)):
        return within
    sample, selection = prepare(specification, table, survey, "auto")
    check_memory(sample.moments.rows, len(sample.order), "compare")
    evidence, supplied = Evidence(sample), substitute is not None or known_mean is not None
    default = mle_result(default_evidence(evidence, selection), "auto")
    term = next(iter([*sample.interest, *sample.order[1:], *sample.order]))
    estimators: dict[str, Callable[[], Result]] = {}
    tests = [default.hausman_test, default.exogeneity_test]
    if plain := sample.model.plain and not sample.unanchored:
        treatments = Treatments(sample, substitute, known_mean, assume)
        estimators, bias = (
            {method: partial(ols_result, treatments, selection, method) for method in METHODS},
            treatments.bias_contrast(),
        )
        tests = [partial(bias.test, term), partial(bias.test, sample.order), *tests]
    elif supplied or assume != "normal":
        raise OptionError(
            "substitute=, known_mean= and assume= belong to the least-squares treatments, which are defined for a "
            "linear regression on one exogenous regressor with limits."
        )
    else:
        estimators |= {"complete_case": partial(mle_result, evidence, "free")} if default.regressors else {}
        estimators["naive"] = partial(_naive, sample, selection)
    for law in ("normal", "mixture")[not default.regressors : 1 + bool(mixture)]:
        estimators[f"mle_{law}"] = partial(mle_result, evidence, law)

    fits, notes, found = {}, list(default.notes), []
    for name, estimator in estimators.items():
        try:
            fits[name] = estimator()
        except (ConvergenceError, DataError, IdentificationError) as error:
            # A fault in what the user supplied is theirs to see, but a default may just not suit the data.
            if isinstance(error, DataError) and supplied:
                raise
            notes.append(f"{name} is left out. {error}")
    for test in tests:
        # Not every model has each test, and a few clusters cannot support a joint one.
        with suppress(ConvergenceError, IdentificationError, OptionError):
            found.append(test())
    advice = f"The estimate to report is mle ({default.table_facts()['Method']}), because {default.reason}."
    return CensoredComparison(
        title="Estimators for censored data",
        term=term,
        baseline="complete_case"
        if "complete_case" in fits and default.table_facts()["Method"] == "complete cases"
        else "mle",
        tests=tuple(found),
        notes=(*notes, f"{_BIASED if plain else _NAIVE} {advice}"),
        _fits=fits | {"mle": default},
        _facts=_facts(sample),
        _censored=", ".join(censoring_counts(sample).index),
        _shares=_shares(sample, selection),
    )


def _absorbed(
    specification: Specification, table: Table, survey: SurveyOptions, substitute: Any, known_mean: Any
) -> CensoredComparison | None:
    """The estimators that need no law, if the default absorbs the formula's effects."""
    from censjax.estimators.censored.absorbed import LeastSquaresWithin, absorbed_default, absorbing, can_absorb

    if (default := absorbed_default(specification, table, survey)) is None:
        return None
    sample, selection = prepare(absorbing(specification), table, survey, "auto")
    fits: dict[str, Any]
    term, tests = next(iter([*sample.interest, *default.params.index])), []
    if plain := sample.model.plain:
        within = LeastSquaresWithin.of(specification, table, survey, substitute, known_mean)
        methods = [method for method in METHODS if can_absorb(method, known_mean)]
        fits, tests = {method: within.result(method) for method in methods}, [within.bias_contrast().test(term)]
    else:
        naive = absorbed_default(specification, table, survey, censoring=None, as_recorded=True)
        fits = {"naive": naive} if naive else {}
    laws = "The fits that need a law are left out, since they cannot absorb effects."
    return CensoredComparison(
        title="Estimators for censored data",
        term=term,
        baseline="mle",
        tests=tuple(tests),
        notes=(*default.notes, laws, f"{_BIASED if plain else _NAIVE} The estimate to report is mle."),
        _fits=fits | {"mle": default},
        _facts={label: value for label, value in default.facts().items() if label not in ("Method", "Log-likelihood")},
        _censored=", ".join(censoring_counts(sample).index),
        _shares=_shares(sample, selection),
    )


def _naive(sample: Sample, selection: Selection) -> Result:
    options = replace(sample.specification.options, missing="drop", censoring=None, as_recorded=True)
    specification = Specification(options, sample.specification.encoder.scope)
    naive, _ = prepare(specification, selection.table, selection.survey, "auto", sample.separated)
    return replace(mle_result(Evidence(naive), "auto"), title="A fit that ignores the censoring", notes=(_NAIVE,))


def _facts(sample: Sample) -> dict[str, str]:
    data = sample.data
    facts = {"Outcome": data.names[-1], "Standard errors": data.survey.description, "Weights": data.survey.weight_name}
    facts["Rows dropped"] = "; ".join(f"{cause} ({count:,})" for cause, count in data.rows.dropped.items())
    return {label: value for label, value in facts.items() if value}


def _shares(sample: Sample, selection: Selection) -> pd.DataFrame:
    """One variable with limits is counted by its sides in its own units, and any others on the formula's scale."""
    data = sample.data
    if sample.model.plain:
        side = selection.mask.select(selection.readings[0].side)
        kinds = {"at the lower limit": side < 0, "at the upper limit": side > 0, "censored": side != 0}
        kinds |= {"seen": side == 0, "total": side == side}
    else:
        marked = [(data.names[j], data.kinds(j)) for j in sample.specification.marked]
        kinds = {f"{name}, {kind}": rows for name, own in marked for kind, rows in own.items() if rows.any()}
    members = np.array(list(kinds.values()))
    shares = pd.DataFrame({"rows": members.sum(axis=1), "share": members.mean(axis=1)}, index=list(kinds))
    return (
        shares.assign(weighted_share=members @ data.survey.weights / members.shape[1])
        if data.survey.weight_name
        else shares
    )

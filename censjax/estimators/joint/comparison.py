"""Fits every treatment of a joint model's censoring to the same rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from censjax.errors import ConvergenceError, IdentificationError, OptionError
from censjax.estimators.joint.evidence import JointEvidence
from censjax.estimators.joint.labelled import censoring_counts, joint_result
from censjax.inputs.joint.data import JointReader
from censjax.inputs.joint.sample import prepare_joint
from censjax.inputs.rows import Censored, RowAccount
from censjax.results.comparison import CensoredComparison
from censjax.results.joint import JointResult

_NAIVE = "naive takes limits and the middles of brackets for true values, and is biased in general."


def compare_joint(reader: JointReader, mixture: bool, facts: Callable[..., dict[str, str]]) -> CensoredComparison:
    evidence = JointEvidence(prepare_joint(reader, anchor=True))
    data = evidence.sample.data
    estimators: dict[str, Callable[[], JointResult]] = {}
    if data.regressors:
        estimators["complete_case"] = partial(_complete_case, evidence)
    estimators["naive"] = partial(_naive, reader, data.missing.any(axis=0))
    for law in ("normal", "mixture")[: bool(data.regressors) * (1 + mixture)]:
        estimators[f"mle_{law}"] = partial(joint_result, evidence, law)
    default, fits, notes = joint_result(evidence, "auto"), {}, []
    for name, estimator in estimators.items():
        try:
            fits[name] = estimator()
        except (ConvergenceError, IdentificationError) as error:
            notes.append(f"{name} is left out. {error}")

    tests = []
    with suppress(ConvergenceError, IdentificationError, OptionError):
        tests += [default.hausman_test()] if data.regressors else []
    with suppress(OptionError):
        tests.append(default.exogeneity_test())
    terms = [name for name in data.order if name not in data.controls] or [*data.order[1:], *data.order]
    counts = censoring_counts(data)
    shares = counts.stack().rename("rows").to_frame().query("rows > 0")
    shares = shares.set_axis([f"{name}, {kind}" for name, kind in shares.index])
    law = f", which uses the {default.dist} law, because {default.reason}" if data.regressors else ""
    return CensoredComparison(
        title="Estimators for censored data",
        term=terms[0],
        baseline="complete_case" if "complete_case" in fits and not evidence.unanchored else "mle",
        tests=tuple(tests),
        notes=(*default.notes, *notes, f"{_NAIVE} The estimate to report is mle{law}."),
        _fits=fits | {"mle": default},
        _facts=facts(data),
        _censored=", ".join(counts.index),
        _shares=shares.assign(share=shares["rows"] / len(data.survey.weights)),
    )


def _complete_case(evidence: JointEvidence) -> JointResult:
    """The free fit, with the rows that it leaves out counted as dropped."""
    result, complete = joint_result(evidence, "free"), evidence.sample.data.complete
    left_out = (Censored("censored at a limit of a regressor, or missing there"), int((~complete).sum()))
    return replace(result, rows=RowAccount((("seen", int(complete.sum())),), (*result.rows.dropped.items(), left_out)))


def _naive(reader: JointReader, missing: np.ndarray) -> JointResult:
    """It drops rows from the reader, so it runs after the other estimators' sample has been read."""
    reader.mask.drop_among_kept(missing, "a regressor is missing")
    sample = prepare_joint(reader, anchor=False, as_recorded=True)
    result = joint_result(JointEvidence(sample), "normal" if sample.data.endogenous else "auto")
    return replace(result, title="A fit that ignores the censoring", notes=(_NAIVE,))

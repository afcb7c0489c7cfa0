"""The rule by which `dist="auto"` makes the fewest assumptions that identify the model."""

from dataclasses import replace

from censjax.estimators.censored.evidence import Evidence
from censjax.inputs.censored.sample import prepare
from censjax.inputs.censored.specification import Selection, Specification


def default_law(evidence: Evidence) -> tuple[str, str]:
    """What to assume of the hidden values, and why. No test of a law has a say in it."""
    sample = evidence.sample
    kinds, outcome = sample.moments.kinds, sample.data.names[-1]
    if evidence.unanchored:
        return _with_a_law(evidence, evidence.unanchored)
    if kinds[:-1, 1].any():
        return _with_a_law(evidence, "a regressor comes in brackets")
    if kinds[-1, 1:].any() and sample.model.family.has_units:
        if evidence.no_quantile:
            return _with_a_law(evidence, evidence.no_quantile)
        return "quantile", f"it needs no law for {outcome}"
    if not sample.model.regressors:
        return "normal", "the family fixes the outcome's law" if kinds[-1, 1:].any() else "no value is hidden"
    if not kinds[:-1, 1:].any():
        return "free", "no regressor is hidden in any row"
    return "free", "they assume nothing about the hidden values"


def default_evidence(plain: Evidence, selection: Selection) -> Evidence:
    """The same rows with the default's controls for limits that differ by row, if there are any."""
    sample = plain.sample
    limits = (limit.value for own in sample.data.limits[:-1] for limit in own)
    if all((limit == limit.flat[0]).all() for limit in limits):
        return plain
    options = replace(sample.specification.options, hold_limits=True)
    specification = Specification(options, sample.specification.encoder.scope)
    return Evidence(prepare(specification, selection.table, selection.survey, "auto", sample.separated)[0])


def _with_a_law(evidence: Evidence, reason: str) -> tuple[str, str]:
    """Some law is needed, for this reason."""
    if not evidence.no_flexible:
        return "flexible", reason
    dist, why = evidence.best_law
    return dist, "; ".join(dict.fromkeys([reason, evidence.no_flexible, why]))

"""The rule by which `dist="auto"` chooses what to assume of the hidden values."""

from censjax.estimators.censored.evidence import Evidence


def default_law(evidence: Evidence) -> tuple[str, str]:
    """The law, and why it is used."""
    moments = evidence.sample.moments
    if not evidence.sample.model.regressors:
        return "normal", "dropping the rows whose outcome is censored would bias the fit"
    if evidence.unanchored:
        return evidence.best_law
    if moments.complete_rows == moments.rows:
        return "free", "no regressor is hidden in any row"
    return "free", "complete cases assume nothing about the hidden regressors"

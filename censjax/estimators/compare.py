"""`compare`: every estimator of a model, side by side."""

from typing import Any

from censjax.estimators.censored_comparison import compare_censored
from censjax.results.comparison import Comparison


def compare(formula: str, data: Any, **options: Any) -> Comparison:
    """Fit every method of `ols`, the normal MLE and the default `mle` to the same rows.

    Args:
        options: `weights`, `cluster`, `strata`, `missing_codes`, `proxy` and `censoring` as in `mle`;
            `substitute`, `known_mean` and `assume` as in `ols`; and `mixture=True` to add the mixture MLE.
    """
    return compare_censored(formula, data, **options)

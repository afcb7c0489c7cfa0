"""`compare`: every estimator of a model, side by side."""

from typing import Any

from censjax.errors import OptionError
from censjax.estimators.censored.comparison import compare_censored
from censjax.estimators.moments.comparison import compare_missing
from censjax.estimators.moments.sel import sel
from censjax.inputs.formula.syntax import parse_formula
from censjax.inputs.options import keywords_of
from censjax.results.comparison import Comparison


def compare(formula: str, data: Any, **options: Any) -> Comparison:
    """Fit every estimator that suits a formula.

    With a `cens` marker these are the methods of `ols`, the normal MLE and the default `mle`. The options
    are those of every fit; `proxy` and `censoring` as in `mle`; `substitute`,
    `known_mean` and `assume` as in `ols`; and `mixture=True` to add the mixture MLE. For the other models
    of `mle`, which take its `family` and `missing` too, they are complete cases, the naive fit and the MLEs.

    Without a marker they are complete-case 2SLS, validation-sample SEL, inverse-probability weighting and
    efficient SEL. The options are those of `sel`.
    """
    censored = parse_formula(formula).has_marker
    known = keywords_of(compare_censored if censored else sel)
    for option in options.keys() - known:
        raise OptionError(f"compare has no option {option!r} for this formula. It takes {', '.join(sorted(known))}.")
    return (compare_censored if censored else compare_missing)(formula, data, **options)

"""The options that every fit shares, declared once."""

import difflib
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Any, TypedDict

from censjax.inputs.subset import Subset
from censjax.inputs.survey import SurveyOptions
from censjax.inputs.table import MissingCodes


class FitOptions(TypedDict, total=False):
    """The keywords of `mle`, `ols`, `sel`, `likelihood`, `compare`, `sensitivity` and `censoring_bias_test`.

    Attributes:
        subset: the subpopulation, as a condition such as "age >= 65" or as True or False for each row. The clusters
            and strata stay those of the whole sample.
        weights: the column of sampling weights.
        freq_weights: the column that says how many times each row was observed.
        cluster: the column of cluster ids, which are nested in strata, or a list of them to cluster in several ways.
        strata: the column of stratum ids.
        replicate_weights: the columns of replicate weights, in a list or as a pattern such as "repwt*", in which *
            stands for their number. "wt*:mm*" multiplies two sets of columns. They stand in for clusters and strata.
        replicate_type: "bootstrap", "jackknife", "brr" or "sdr", for successive differences.
        fay: Fay's factor for "brr", such as 0.5.
        replicate_scale: what multiplies each replicate's squared deviation, in place of the type's own factor: one
            number, or one for each replicate.
        cov_type: "robust" is the sandwich, which for a regression allows for leverage and takes t quantiles. "HC0"
            is the plain sandwich, "HC1" is Stata's, and "hessian" is the inverse information.
        offset: for a formula, a term whose coefficient is fixed at 1, such as "log(years)" for a rate.
        missing_codes: values that mean missing: a list for all variables, or a dict of lists by column.
    """

    subset: Any
    weights: str | None
    freq_weights: str | None
    cluster: str | Sequence[str] | None
    strata: str | None
    replicate_weights: str | Sequence[str] | None
    replicate_type: str | None
    fay: float | None
    replicate_scale: float | Sequence[float] | None
    cov_type: str
    offset: str | None
    missing_codes: MissingCodes


def keywords_of(fit: Callable) -> set[str]:
    """A fit's own keywords and the shared ones."""
    own = (name for name, parameter in signature(fit).parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY)
    return {*own, *FitOptions.__annotations__}


def read_options(fit: Callable, shared: FitOptions) -> tuple[SurveyOptions, MissingCodes]:
    """Refuse a keyword that `fit` does not take, as Python would if they were all in its signature."""
    for name in shared.keys() - FitOptions.__annotations__.keys():
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, keywords_of(fit), 1))
        raise TypeError(f"{fit.__name__}() got an unexpected keyword argument {name!r}.{hint}")
    design: dict = {name: value for name, value in shared.items() if name not in ("missing_codes", "offset")}
    if design.get("subset") is not None:
        design["subset"] = Subset.of(design["subset"])
    return SurveyOptions(**design), shared.get("missing_codes")

"""The options that every fit shares."""

import pytest
from samples import censored_frame

import censjax as cj

FORMULA = "y ~ cens(x, lower=0) + w0"


@pytest.mark.parametrize("name", ["mle", "ols", "sel", "likelihood", "sensitivity", "censoring_bias_test"])
def test_an_unknown_keyword_is_a_type_error_with_a_hint(name):
    required = {"start": 0.0} if name == "likelihood" else {}
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'clusters'.*'cluster'"):
        getattr(cj, name)(FORMULA, {}, clusters="psu", **required)


def test_compare_passes_the_kind_of_errors_on():
    frame = censored_frame(200, lower=0)
    compared = cj.compare(FORMULA, frame, cov_type="HC1").fits["complete_case"]
    assert compared.bse["x"] == pytest.approx(cj.ols(FORMULA, frame, cov_type="HC1").bse["x"])

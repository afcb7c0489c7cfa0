"""Where the joint models meet `compare` and marginal effects."""

import numpy as np
import pytest
from joint_samples import population

import censjax as cj


def test_compare_keeps_one_basis_and_counts_each_fits_rows():
    frame = population(600, 0)
    plain = cj.compare("y ~ cens(a, upper=0.3) + w", frame)
    curved = cj.compare("y ~ poly(cens(a, upper=0.3), 1) + w", frame)
    assert curved.table().loc["naive", "expansion_bias"] == pytest.approx(plain.table().loc["naive", "expansion_bias"])
    for name in ("naive", "complete_case"):
        assert curved[name].table_facts() == plain[name].table_facts()


def test_a_line_written_as_a_polynomial_keeps_its_own_origin():
    frame = population(600, 0)
    frame["line"] = (frame["a"] - (seen := frame["a"][frame["a"] < 0.3]).mean()) / seen.std(ddof=0) / len(seen) ** 0.5
    curved = cj.mle("y ~ 0 + poly(cens(a, upper=0.3), 1) + w", frame)
    np.testing.assert_allclose(curved.params, cj.mle("y ~ 0 + line + w", frame.loc[seen.index]).params, rtol=1e-8)


def test_marginal_effects_refuse_a_category_that_is_coded_twice():
    frame = population(600, 0).assign(g=np.arange(600) % 2)
    with pytest.raises(cj.OptionError, match="coded one way"):
        cj.mle("y ~ C(g) + C(g):cens(a, upper=0.3)", frame, dist="free").marginal_effects()

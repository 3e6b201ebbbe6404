import numpy as np
import pytest
from scipy import stats

import convlab
from tests.inference import cases
from tests.inference.cases import R_REFERENCE, RATES, SPLIT_PLOT, assert_close, get_fit


@pytest.mark.parametrize("case", R_REFERENCE["means"], ids=cases.format_case_id)
def test_means_and_tukey_comparisons_match_emmeans(case):
    fit, options = cases.get_case_fit(case), {"by": case["by"], "at": case["at"] or None}
    assert_close(fit.marginal_means(case["names"], **options), case["means"], rtol=2e-4)
    assert_close(fit.pairwise(case["names"], **options), case["pairs"], rtol=2e-4, atol=2e-5)


def test_rates_apply_the_offset_and_match_emmeans():
    fit = get_fit(RATES, "cbpp", family="poisson")
    assert_close(
        fit.marginal_means("period", df="asymptotic").drop(columns="df"),
        R_REFERENCE["rates"],
        rtol=2e-4,
    )
    pairs = fit.pairwise("period", df="asymptotic")[["estimate", "se", "p_value"]]
    assert_close(pairs, R_REFERENCE["rate_pairs"], rtol=2e-4, atol=2e-5)
    per_head = fit.marginal_means("period", at={"size": 1}, scale="link")["estimate"]
    assert_close(per_head.iloc[0], fit.fixef.iloc[0])


def test_bonferroni_adjustment_and_index_labels():
    fit = get_fit(SPLIT_PLOT, "uneven")
    unadjusted, bonferroni = (
        fit.pairwise("recipe", adjust=method) for method in ("none", "bonferroni")
    )
    assert list(unadjusted.index) == ["A - B", "A - C", "B - C"]
    assert_close(bonferroni["p_value"], np.minimum(3 * unadjusted["p_value"], 1))
    half_width = stats.t.isf(0.025 / 3, unadjusted["df"]) * unadjusted["se"]
    assert_close(bonferroni["upper"], unadjusted["estimate"] + half_width)
    assert fit.marginal_means(["recipe", "temperature"]).index.names == ["recipe", "temperature"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "recipes"}, "Did you mean 'recipe'"),
        ({"names": "recipe", "by": "recipe"}, "twice"),
        ({"names": "recipe", "at": {"recipe": ["A", "D"]}}, "level 'D'"),
        ({"names": "recipe", "at": {"recipe": "A"}}, "one value"),
        ({"names": "recipe", "adjust": "sidak"}, "adjust is one of"),
        ({"names": "recipe", "level": 95}, "probability"),
    ],
)
def test_pairwise_rejects_invalid_arguments(options, message):
    with pytest.raises(convlab.ConvlabError, match=message):
        get_fit(SPLIT_PLOT, "uneven").pairwise(**options)

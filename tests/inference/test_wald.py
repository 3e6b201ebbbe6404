import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from tests.inference import cases
from tests.inference.cases import (
    HERDS,
    R_REFERENCE,
    SLOPES,
    SPLIT_PLOT,
    assert_close,
    get_fit,
    load_table,
)


def assert_same_tests(actual, expected):
    """Compare test tables, with p-values on the log scale since small ones amplify errors."""
    expected = np.array(expected, dtype=float).reshape(actual.shape)
    assert_close(actual.iloc[:, :-1], expected[:, :-1], rtol=2e-4)
    assert_close(np.log(actual["p_value"]), np.log(expected[:, -1]), rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("case", R_REFERENCE["tests"], ids=cases.format_case_id)
def test_coefficients_and_terms_match_lmertest(case):
    fit = cases.get_case_fit(case)
    assert_same_tests(fit.coefficients(), case["coefficients"])
    assert_same_tests(fit.anova(type=2), case["type2"])
    assert_same_tests(fit.anova(type=3), case["type3"])


def test_reference_cases_include_zero_variance_and_singular_covariance():
    assert get_fit("Reaction ~ Days + x + (x | Subject)", "sleepstudy").verdict.status == "boundary"
    assert get_fit("Yield ~ 1 + (1 | Batch)", "Dyestuff2").verdict.status == "boundary"


@pytest.mark.parametrize("name", ["uneven", "gappy"])
@pytest.mark.parametrize("scheme", ["sum", "helmert", "poly", "SAS"])
def test_terms_do_not_depend_on_the_contrasts(name, scheme):
    recoded_fit = convlab.fit(
        SPLIT_PLOT, load_table(name), contrasts={"recipe": scheme, "temperature": scheme}
    )
    default_fit = get_fit(SPLIT_PLOT, name)
    assert_close(recoded_fit.anova(3), default_fit.anova(3))
    assert_close(recoded_fit.anova(2)["statistic"], default_fit.anova(2)["statistic"])


def test_type_3_tests_a_nesting_factor_as_a_crossed_one():
    nested = get_fit(SPLIT_PLOT.replace("*", "/"), "uneven").anova(3)
    assert_close(nested.loc["recipe"], get_fit(SPLIT_PLOT, "uneven").anova(3).loc["recipe"])


@pytest.mark.parametrize("operator", ["+", "*", "/"])
def test_without_an_intercept_the_first_factor_is_tested_by_its_marginal_means(operator):
    fit = get_fit(f"angle ~ 0 + recipe {operator} temperature + (1 | recipe:replicate)", "uneven")
    cells = load_table("uneven").drop_duplicates(["recipe", "temperature"])
    rows = pd.DataFrame(fit.model.design.encoder.build_full_matrix(cells))
    means = rows.groupby(cells["recipe"].astype(str).to_numpy()).mean().to_numpy()
    assert_close(fit.anova(3).loc["recipe"], fit.contrast(means, joint=True))


def test_type_2_compares_weighted_means_of_nesting_factor():
    fit = get_fit(SPLIT_PLOT.replace("*", "/"), "uneven")
    rows = pd.DataFrame(fit.model.design.fixed)
    means = rows.groupby(load_table("uneven")["recipe"].astype(str).to_numpy()).mean().to_numpy()
    weighted = fit.contrast(means[1:] - means[0], joint=True)
    assert_close(fit.anova(2).loc["recipe", "statistic"], weighted["statistic"])


@pytest.mark.parametrize("name", ["uneven", "gappy"])
@pytest.mark.parametrize(
    "fixed", ["a / b", "0 + a + b", "0 + a * b", "a:x + b:x", "0 + c + a:b", "a:b + b:c"]
)
def test_terms_do_not_depend_on_the_order_of_the_levels(name, fixed):
    data = load_table(name).astype({"recipe": str, "temperature": str})
    data = data.assign(a=data["recipe"], b="t" + data["temperature"], c=data["w"] > 1)
    renamed = data.replace({"a": {"A": "Z"}, "b": {"t175": "z"}})
    first, second = (
        convlab.fit(f"angle ~ {fixed} + (1 | recipe:replicate)", table_variant)
        for table_variant in (data, renamed)
    )
    for test_type in 2, 3:
        columns = ["numerator_df", "statistic"]
        assert_close(first.anova(test_type)[columns], second.anova(test_type)[columns])


def test_reduced_rank_contrasts_match_numeric_covariate():
    data = load_table("uneven").assign(t=lambda d: d["temperature"].astype(int) - 200)
    linear = {"temperature": np.arange(-25, 26, 10)[:, None]}
    recoded_fit = convlab.fit(SPLIT_PLOT, data, contrasts=linear)
    numeric = convlab.fit(SPLIT_PLOT.replace("temperature", "t"), data)
    assert_close(recoded_fit.anova(3)["statistic"], numeric.anova(3)["statistic"])


def test_anova_is_invariant_to_covariate_scale_and_origin():
    rescaled_fit = convlab.fit(
        SLOPES, load_table("sleepstudy").assign(Days=lambda d: 1e9 + 86400 * d["Days"])
    )
    assert_close(rescaled_fit.anova(), get_fit(SLOPES, "sleepstudy").anova(), rtol=1e-4)


@pytest.mark.parametrize("model", cases.FAMILIES)
def test_frequencies_match_repeated_rows(model):
    frequency_fit, repeated_fit = cases.fit_with_frequencies_and_repeated_rows(*model)
    assert_same_tests(frequency_fit.coefficients(), repeated_fit.coefficients())
    assert_same_tests(frequency_fit.anova(2), repeated_fit.anova(2))


def test_asymptotic_tests_of_terms_are_wald_chi_squared_tests():
    fit = get_fit(
        "cbind(incidence, size - incidence) ~ period * x + (1 | herd)", "cbpp", family="binomial"
    )
    beta, covariance = fit.fixef.to_numpy(), fit.fixef_covariance

    def compute_wald_statistic(columns):
        return beta[columns] @ np.linalg.solve(covariance[np.ix_(columns, columns)], beta[columns])

    tests = fit.anova(2, df="asymptotic")
    assert np.isinf(tests["df"]).all()
    assert_close(
        tests.loc["period:x", "p_value"], stats.chi2.sf(compute_wald_statistic([5, 6, 7]), 3)
    )
    assert_close(
        tests.loc["x", "statistic"],
        compute_wald_statistic([4, 5, 6, 7]) - compute_wald_statistic([5, 6, 7]),
    )
    z = get_fit(HERDS, "cbpp", family="binomial").coefficients(df="asymptotic")
    assert_close(z["p_value"], 2 * stats.norm.sf(abs(z["estimate"] / z["se"])))


def test_contrasts_match_lmertest_in_every_input_form():
    fit, named = get_fit(SLOPES, "sleepstudy"), {"(Intercept)": 1, "Days": 9}
    for weights in [1, 9], named, pd.Series(named), [named], {"a": named}, pd.DataFrame([named]):
        assert_close(fit.contrast(weights), R_REFERENCE["contrast"], rtol=1e-3)
    assert list(fit.contrast({"week": {"Days": 7}, "end": named}).index) == ["week", "end"]
    assert_same_tests(fit.contrast([[1, 0], [1, 9], [2, 9]], joint=True), R_REFERENCE["joint"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"days": 1}, "Did you mean 'Days'"),
        ([1], "needs 2"),
        ([0, 0], "not zero"),
        ("Days", "such as"),
    ],
)
def test_contrast_rejects_invalid_weights(weights, message):
    with pytest.raises(convlab.ConvlabError, match=message):
        get_fit(SLOPES, "sleepstudy").contrast(weights)


def test_a_model_without_fixed_effects_has_empty_tables():
    fit = get_fit("Reaction ~ 0 + (1 | Subject)", "sleepstudy")
    assert fit.coefficients().empty
    assert fit.anova().empty

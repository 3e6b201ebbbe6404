import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from tests.inference.cases import R_REFERENCE, RATES, SLOPES, assert_close, get_fit, load_table

INTERCEPTS = "Reaction ~ Days + (1 | Subject)"


def compute_last_comparison(reduced, full, name="sleepstudy"):
    return convlab.compare(get_fit(reduced, name), get_fit(full, name)).iloc[-1]


def test_fixed_effects_comparison_uses_ml_and_matches_lme4():
    reduced = get_fit("Reaction ~ 1 + (Days | Subject)", "sleepstudy")
    result = convlab.compare(get_fit(SLOPES, "sleepstudy"), reduced, small_sample=False)
    assert list(result.index) == [1, 0]
    assert set(result["criterion"]) == {"ML"}
    numbers = result.loc[:, "parameters":"p_value"]
    assert_close(numbers, R_REFERENCE["compared"])


def test_random_slope_comparison_uses_reml_and_chi_squared_mixture():
    result = compute_last_comparison(INTERCEPTS, SLOPES)
    deviance_difference = (
        get_fit(INTERCEPTS, "sleepstudy").deviance - get_fit(SLOPES, "sleepstudy").deviance
    )
    assert (result["criterion"], result["test"]) == ("REML", "boundary mixture")
    assert_close(result["p_value"], stats.chi2.sf(deviance_difference, [1, 2]).mean())


@pytest.mark.parametrize(
    ("reduced", "full", "test"),
    [
        ("Days + (Days || Subject)", "Days + (Days | Subject)", "chi-squared"),
        ("Days + (1 | Subject)", "Days + (Days || Subject)", "boundary mixture"),
        ("Days + (1 | Subject)", "poly(Days, 2) + (1 | Subject)", "chi-squared"),
        ("offset(10 * Days) + (1 | Subject)", "Days + (1 | Subject)", "chi-squared"),
        ("x + (1 | Subject)", "poly(Days, 2) + (1 | Subject)", "not nested"),
        ("Days + (1 | Days)", "Days + (Days | Subject)", "not nested"),
        ("Days + (Days | Subject)", "Days + (I(Days - 4) | Subject)", "equivalent"),
    ],
)
def test_nesting_is_detected_from_model_matrices(reduced, full, test):
    result = compute_last_comparison(f"Reaction ~ {reduced}", f"Reaction ~ {full}")
    assert result["test"] == test
    assert np.isnan(result["p_value"]) == (test in ("not nested", "equivalent"))


def test_compound_symmetry_is_interior_to_unstructured_covariance():
    symmetric = "angle ~ recipe + (1 | replicate / recipe)"
    result = compute_last_comparison(symmetric, "angle ~ recipe + (0 + recipe | replicate)", "cake")
    assert (result["test"], result["df"]) == ("chi-squared", 4)


def test_zero_variance_estimate_has_p_value_one():
    assert compute_last_comparison(SLOPES, f"{SLOPES} + (1 | Days)")["p_value"] == 1


def test_poisson_is_on_boundary_of_negative_binomial():
    formula = "TICKS ~ YEAR + (1 | BROOD)"
    fits = [
        get_fit(formula, "grouseticks", family=family)
        for family in ("poisson", "negative_binomial")
    ]
    expected = stats.chi2.sf(fits[0].deviance - fits[1].deviance, 1) / 2
    assert_close(convlab.compare(*fits)["p_value"].iloc[1], expected)


def test_compare_rejects_different_observations():
    data, fit = load_table("sleepstudy"), get_fit(SLOPES, "sleepstudy")
    for other, message in [
        (convlab.fit(SLOPES, data.assign(Days=data["Days"].mask(data.index == 5))), "180 and 179"),
        (get_fit("log(Reaction) ~ Days + (1 | Subject)", "sleepstudy"), "responses"),
        (get_fit(SLOPES, "sleepstudy", weights="w"), "weights"),
        (get_fit(SLOPES, "sleepstudy", frequencies="w"), "frequencies"),
        (SLOPES, "two or more fits"),
    ]:
        with pytest.raises(convlab.ConvlabError, match=message):
            convlab.compare(fit, other)
    with pytest.raises(convlab.ConvlabError, match="density"):
        convlab.compare(get_fit(RATES, "cbpp"), get_fit(RATES, "cbpp", family="poisson"))


def test_zero_correlation_is_interior_with_uncentred_covariate():
    data = convlab.datasets.load("sleepstudy").query("Days < 6").eval("year = Days + 2015")
    fits = [convlab.fit(f"Reaction ~ year + (year {bar} Subject)", data) for bar in ("||", "|")]
    assert convlab.compare(*fits)["test"].iloc[1] == "chi-squared"


def test_table_names_models_and_families():
    fits = {
        family: get_fit("TICKS ~ YEAR + (1 | BROOD)", "grouseticks", family=family)
        for family in ("negative_binomial", "poisson")
    }
    table = convlab.compare(**fits)
    assert list(table.index) == list(table["family"]) == ["poisson", "negative_binomial"]
    assert set(table["link"]) == {"log"}


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("arm_count", [2, 3])
def test_few_balanced_clusters_give_the_exact_f_test(arm_count, reml):
    rng, g = np.random.default_rng(1), np.arange(48) % 6
    y = 2 * rng.normal(size=6)[g] + rng.normal(size=48)
    data = pd.DataFrame({"g": g, "arm": g % arm_count, "y": y})
    fits = [convlab.fit(f"y ~ {x} + (1 | g)", data, reml=reml) for x in ("1", "factor(arm)")]
    result = convlab.compare(*fits).iloc[1]
    cluster_means = data.groupby("g")["y"].mean().to_numpy().reshape(-1, arm_count)
    assert result["test"] == "F-calibrated"
    assert_close(result["denominator_df"], 6 - arm_count, rtol=1e-4)
    assert_close(result["p_value"], stats.f_oneway(*cluster_means.T).pvalue, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
def test_separated_cell_is_tested_by_the_limiting_deviance():
    data = load_table("cbpp").assign(incidence=lambda d: d["incidence"] * (d["period"] != "4"))
    formulas = [RATES.replace("period", x) for x in ("1", "period", "period + x")]
    fits = [convlab.fit(formula, data, family="poisson", quadrature=1) for formula in formulas]
    others = data[data["period"] != "4"]
    limits = [
        convlab.fit(formula, others, family="poisson", quadrature=1) for formula in formulas[1:]
    ]
    table = convlab.compare(*fits)
    assert [fit.verdict.status for fit in fits[1:]] == ["no_optimum"] * 2
    assert_close(table["deviance"], [fit.deviance for fit in (fits[0], *limits)])
    assert list(table["df"].iloc[1:]) == [3, 1]
    assert_close(table["aic"] - table["deviance"], [4, 10, 12])
    assert_close(table["p_value"].iloc[2], convlab.compare(*limits)["p_value"].iloc[1], rtol=1e-3)


@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
@pytest.mark.parametrize("reml", [True, False])
def test_fixed_effects_that_absorb_the_groups_are_not_calibrated(reml):
    formulas = (f"Reaction ~ {fixed} + (1 | Subject)" for fixed in ("1", "factor(Subject)"))
    table = convlab.compare(*(get_fit(formula, "sleepstudy", reml=reml) for formula in formulas))
    assert table["test"].iloc[1] == "chi-squared"

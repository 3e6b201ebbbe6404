from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import convlab
from tests.inference import cases
from tests.inference.cases import (
    HERDS,
    R_REFERENCE,
    RATES,
    SLOPES,
    assert_close,
    get_fit,
    load_table,
)

NEW_DATA = pd.DataFrame({"Days": [0, 4.5, 12], "Subject": [308, 335, 372]}, index=list("abc"))


def test_predictions_and_coefficients_match_lme4():
    fit = get_fit(SLOPES, "sleepstudy")
    assert_close(fit.predict(NEW_DATA), R_REFERENCE["predicted"])
    assert_close(fit.predict(NEW_DATA[["Days"]], groups=False), R_REFERENCE["population"])
    assert_close(fit.coef["Subject"], R_REFERENCE["coef"], atol=1e-4)
    mean = fit.predict({"Days": [9]}, groups=False, interval="confidence")
    assert_close(mean, np.take(R_REFERENCE["contrast"], [0, 1, 5, 6]))


@pytest.mark.parametrize("model", cases.FAMILIES)
def test_fitted_rows_passed_as_new_data_give_same_predictions(model):
    frequency_fit, repeated_fit = cases.fit_with_frequencies_and_repeated_rows(*model)
    expected = frequency_fit.predict(interval="confidence")
    assert_close(expected["estimate"], frequency_fit.fitted)
    assert_close(
        repeated_fit.predict(load_table(model[1]).loc[expected.index], interval="confidence"),
        expected,
    )
    assert (
        (expected["lower"] < expected["estimate"]) & (expected["estimate"] < expected["upper"])
    ).all()
    link = frequency_fit.predict(scale="link")
    assert_close(
        frequency_fit.model.family.link.compute_mean(link.to_numpy()), frequency_fit.fitted
    )


def test_prediction_errors_match_henderson_equations_for_new_level_pairs():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"a": rng.integers(15, size=130), "b": rng.integers(12, size=130)})
    data = data.assign(x=rng.normal(5, 2, 130), w=rng.uniform(1, 3, 130))

    def build_random_columns(name, count):
        return np.einsum("ri,rj->rij", np.eye(count)[data[name]], fixed).reshape(130, -1)

    fixed = np.column_stack([np.ones(130), data["x"]])
    columns = np.hstack([fixed, build_random_columns("a", 15), build_random_columns("b", 12)])
    data["y"] = columns @ rng.normal(size=56) + 0.3 * rng.normal(size=130)
    fit = convlab.fit("y ~ x + (x | a) + (x | b)", data[:100], weights="w")
    first, second = (np.linalg.inv(each) for each in fit.covariances)
    prior = linalg.block_diag(np.zeros((2, 2)), *[first] * 15, *[second] * 12)
    weighted = columns[:100].T * data["w"][:100].to_numpy() / fit.dispersion
    covariance = np.linalg.inv(weighted @ columns[:100] + prior)
    variances = np.einsum("ri,ij,rj->r", columns, covariance, columns)

    predict = partial(fit.predict, df="asymptotic")
    predicted = predict(data, interval="confidence")
    assert_close(predicted["estimate"], columns @ covariance @ weighted @ data["y"][:100])
    assert_close(predicted["se"] ** 2, variances)
    assert_close(predict(interval="confidence")["se"] ** 2, variances[:100])
    prediction_variances = predict(data, interval="prediction", weights="w")["se"] ** 2
    assert_close(prediction_variances, variances + fit.dispersion / data["w"])
    new_level_prediction = fit.predict(
        data.assign(b=99), new_groups="population", interval="prediction", weights="w"
    )
    assert_close(
        fit.predict(data.drop(columns="b"), groups="a", interval="prediction", weights="w"),
        new_level_prediction,
    )


@pytest.mark.parametrize("information", ["observed", "expected"])
def test_prediction_errors_use_the_information_of_the_fit(information):
    options = {"family": "gamma", "link": "log", "information": information, "quadrature": 1}
    fit = get_fit("Reaction ~ Days + (1 | Subject)", "sleepstudy", **options)
    design = fit.model.design
    ratios = 1.0 if information == "expected" else design.response / fit.fitted.to_numpy()
    random = np.eye(18)[design.terms[0].codes]
    weighted = random.T * ratios / fit.dispersion
    conditional = np.linalg.inv(weighted @ random + np.eye(18) / fit.theta.iloc[0] ** 2)
    adjusted = design.fixed - random @ conditional @ weighted @ design.fixed
    expected = random @ conditional @ random.T + adjusted @ fit.fixef_covariance @ adjusted.T
    actual = fit.predict(scale="link", interval="confidence", df="asymptotic")["se"] ** 2
    assert_close(actual, expected.diagonal())


def test_new_level_requires_new_groups_option_and_adds_variance():
    fit, new_data = get_fit(SLOPES, "sleepstudy"), NEW_DATA.assign(Subject="new")
    with pytest.raises(convlab.ConvlabError, match="new level 'new' at index a"):
        fit.predict(new_data)
    rows = np.column_stack([np.ones(3), new_data["Days"]])
    variances = np.diag(rows @ (fit.fixef_covariance + fit.covariances[0].to_numpy()) @ rows.T)
    predicted = fit.predict(
        new_data, new_groups="population", interval="confidence", df="asymptotic"
    )
    assert_close(predicted[["estimate", "se"]].T, [R_REFERENCE["population"], np.sqrt(variances)])


def test_predict_reuses_fitted_transforms_and_keeps_incomplete_rows():
    fit = get_fit("Reaction ~ poly(Days, 2) + (scale(Days) | Subject)", "sleepstudy")
    new_data = load_table("sleepstudy").iloc[[3, 50, 7]].assign(Days=[3, np.nan, 7])
    assert_close(fit.predict(new_data), [fit.fitted.iloc[3], np.nan, fit.fitted.iloc[7]])
    assert fit.predict(new_data, interval="prediction").index.equals(new_data.index)


def test_intervals_for_new_counts_are_quantiles_of_the_mixture():
    fit = get_fit(RATES, "cbpp", family="poisson")
    new_data = pd.DataFrame({"period": [1], "size": [200], "herd": [7]})
    eta, se = fit.predict(new_data, scale="link", interval="confidence").iloc[0, :2]
    rates = np.exp(stats.norm.ppf((np.arange(2000) + 0.5) / 2000, eta, se))
    limits = fit.predict(new_data, interval="prediction")[["lower", "upper"]].to_numpy()
    assert_close(stats.poisson.cdf(limits, rates[:, None]).mean(axis=0), [0.025, 0.975], atol=0.007)


def test_binomial_prediction_interval_requires_trials():
    fit = get_fit(HERDS, "cbpp", family="binomial")
    new_data = {"period": [1, 1], "herd": [7, 7], "n": [1, 500]}
    with pytest.raises(convlab.ConvlabError, match="weights="):
        fit.predict(new_data, interval="prediction")
    single_trial, many_trials = fit.predict(new_data, interval="prediction", weights="n")[
        ["lower", "upper"]
    ].to_numpy()
    assert single_trial.tolist() == [0, 1]
    assert_close(many_trials, fit.predict(new_data, interval="confidence").iloc[0, 2:], atol=0.02)


def test_row_with_zero_trials_is_omitted_from_predictions():
    data = load_table("cbpp")
    data.loc[0, ["incidence", "size"]] = 0
    limits = convlab.fit(HERDS, data, family="binomial").predict(interval="prediction")
    assert limits.index.tolist() == data.index[1:].tolist()


def test_predict_rejects_unseen_levels_and_empty_cells():
    fit = get_fit(cases.SPLIT_PLOT, "gappy")
    for recipe, message in ("D", "level 'D'"), ("B", "not estimable"):
        with pytest.raises(convlab.ConvlabError, match=message):
            fit.predict({"recipe": [recipe], "temperature": [195]}, groups=False)


def test_coef_includes_random_slope_without_fixed_effect():
    fit = get_fit("Reaction ~ 1 + (Days || Subject)", "sleepstudy")
    coefficients, effects = fit.coef["Subject"], fit.ranef["Subject"]
    assert_close(coefficients["Days"], effects["Days"])
    assert_close(coefficients["(Intercept)"], effects["(Intercept)"] + fit.fixef.iloc[0])


def test_weights_do_not_add_trials_to_cbind_response():
    rng, g = np.random.default_rng(0), np.arange(60) // 6
    successes = rng.binomial(8, 1 / (1 + np.exp(rng.normal(size=10)[g])))
    data = {"g": g, "hits": successes, "w": np.full(60, 5)}
    fit = convlab.fit("cbind(hits, 8 - hits) ~ 1 + (1 | g)", data, family="binomial", weights="w")
    actual = fit.predict(interval="prediction")
    assert (8 * actual[["lower", "upper"]] % 1 == 0).all(axis=None)
    binomial = np.sqrt(actual["estimate"] * (1 - actual["estimate"]) / 8)
    assert actual["se"].tolist() == pytest.approx(binomial.tolist(), rel=0.08)


def test_prediction_interval_is_truncated_to_link_domain():
    rng, g = np.random.default_rng(0), np.arange(200) // 10
    y = rng.gamma(400, np.exp(rng.normal(0, 0.5, 20))[g] / 400)
    fit = convlab.fit("y ~ 1 + (1 | g)", {"g": g, "y": y}, family="gamma")
    mean, sd = fit.fixef.iloc[0], np.hypot(fit.theta.iloc[0], fit.se.iloc[0])
    eta = stats.truncnorm(-mean / sd, np.inf, mean, sd)
    actual = fit.predict(
        {"g": [0]}, groups=False, interval="prediction", level=0.8, df="asymptotic"
    ).iloc[0]
    assert stats.norm.cdf(-mean / sd) > 1e-3
    assert [actual["lower"], actual["upper"]] == pytest.approx(1 / eta.ppf([0.9, 0.1]), rel=0.04)


def test_interval_for_a_new_group_matches_the_t_interval_of_the_group_means():
    """With negligible noise, six group means in two arms give a regression with 4 df."""
    rng, g = np.random.default_rng(0), np.arange(18) // 3
    means = rng.normal(size=6)
    data = {"g": g, "arm": g % 2, "y": means[g] + 1e-4 * rng.normal(size=18)}
    fit, arms = convlab.fit("y ~ arm + (1 | g)", data), means.reshape(3, 2)
    half_width = stats.t.ppf(0.975, 4) * np.sqrt(arms.var(axis=0, ddof=1).mean() * (1 + 1 / 3))
    expected = arms[:, 0].mean() + np.array([-half_width, half_width])
    for interval in "prediction", "confidence":
        table = fit.predict({"arm": [0], "g": [9]}, new_groups="population", interval=interval)
        assert_close(table[["lower", "upper"]].iloc[0], expected, atol=1e-3)

"""The default tests and intervals, which allow for the error in the estimated variances."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import convlab
from tests.inference.cases import HERDS, SLOPES, assert_close, get_fit, load_table
from tests.inference.dense_working_model import DenseModel, build_covariance_terms

CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)
TICKS = "TICKS ~ YEAR + (1 | BROOD) + (1 | LOCATION)"
GENERALIZED_MODELS = [
    (HERDS, "cbpp", {"family": "binomial", "link": "cloglog"}),
    (TICKS, "grouseticks", {"family": "negative_binomial"}),
    (SLOPES, "sleepstudy", {"family": "gamma", "link": "log", "weights": "w"}),
]


def simulate_counts(cluster_count, sd, mean=20.0, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(6 * cluster_count) // 6
    y = rng.poisson(mean * np.exp(sd * rng.normal(size=cluster_count)[g]))
    return pd.DataFrame({"y": y, "g": g, "arm": g % 2, "x": np.arange(len(g)) % 2})


def build_dense_terms(fit):
    """Return ψ, the derivatives of the working V in ψ, and the constant part of V."""
    values, matrices = build_covariance_terms(fit)
    mean, weights = fit.fitted.to_numpy(), fit.model.likelihood.observations.weights
    match fit.model.family.name:
        case "gamma":
            return [*values, fit.dispersion], [*matrices, np.diag(1 / weights)], 0.0
        case "negative_binomial":
            return [*values, fit.dispersion], [*matrices, np.eye(len(mean))], np.diag(1 / mean)
        case _:
            derivative = -(1 - mean) * np.log1p(-mean)
            return values, matrices, np.diag(mean * (1 - mean) / (weights * derivative**2))


@pytest.mark.parametrize(("formula", "name", "options"), GENERALIZED_MODELS)
def test_generalized_correction_matches_dense_formula(formula, name, options):
    fit = convlab.fit(formula, load_table(name).head(180), quadrature=1, **options)
    fixed, (values, *terms) = fit.model.design.fixed, build_dense_terms(fit)
    original = DenseModel(fixed, values, *terms)
    corrected = DenseModel(fixed, values + original.compute_restricted_step(), *terms)
    ratios, axes = np.linalg.eig(corrected.covariance @ np.linalg.inv(original.covariance))
    rescaling = np.real(axes * ratios**0.5 @ np.linalg.inv(axes))
    table, expected = fit.coefficients(), rescaling @ fit.fixef_covariance @ rescaling.T
    if formula == SLOPES:
        expected += corrected.compute_kenward_roger_covariance() - corrected.covariance
    assert_close(table["se"] ** 2, expected.diagonal(), 1e-4)
    assert_close(table["df"], corrected.compute_df(), 1e-3)
    assert_close(fit.coefficients("asymptotic")["se"], fit.se)


@pytest.mark.parametrize("mean", [1e6, 1e10])
def test_large_counts_give_t_test_of_cluster_means(mean):
    data = simulate_counts(8, 0.5, mean)
    row = convlab.fit("y ~ arm + x + (1 | g)", data, family="poisson").coefficients().loc["arm"]
    means = np.log(data.groupby("g")["y"].mean().to_numpy())
    expected = stats.ttest_ind(means[1::2], means[::2])
    assert_close(row[["df", "statistic", "p_value"]], [6, *expected], rtol=2e-4)


def test_correction_vanishes_with_many_clusters():
    fit = convlab.fit("y ~ arm + x + (1 | g)", simulate_counts(2000, 0.5), family="poisson")
    table = fit.coefficients()
    assert_close(table["se"], fit.se, rtol=1e-3)
    assert table["df"].min() > 1990


@pytest.mark.parametrize("random", ["(1 | g)", "(x | g)"])
def test_underdispersed_clusters_keep_zero_variance_and_finite_df(random):
    data = simulate_counts(8, 0).assign(y=np.tile([18, 22, 20, 20, 22, 18], 8))
    fit = convlab.fit(f"y ~ arm * x + {random}", data, family="poisson")
    row = fit.contrast({"arm": 1, "arm:x": 0.5})
    assert_close(row["se"], fit.contrast({"arm": 1, "arm:x": 0.5}, df="asymptotic")["se"])
    assert_close(row["df"], 6, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
def test_one_cluster_in_each_arm_gives_no_test_of_arm():
    fit = convlab.fit("y ~ arm + x + (1 | g)", simulate_counts(2, 1.0), family="poisson")
    assert fit.coefficients()["p_value"].isna().tolist() == [True, True, False]
    assert not fit.confint().loc["g.(Intercept)", "upper"] < 1e3


def test_sd_has_no_upper_limit_if_too_few_clusters_inform_it():
    """Each cluster either has its own coefficient, or has a constant response."""
    g = np.arange(40) // 5
    data = {"g": g, "kind": np.minimum(g, 4), "y": np.where(g < 4, np.arange(40) % 2, g % 2)}
    with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
        fit = convlab.fit("y ~ factor(kind) + (1 | g)", data, family="binomial")
    with pytest.warns(convlab.ConvergenceWarning, match="no upper limits"):
        lower, upper = fit.confint(parameters="g.(Intercept)").iloc[0]
    assert (lower, upper) == (fit.confint("profile", parameters="g.(Intercept)").iloc[0, 0], np.inf)


@pytest.mark.parametrize("model", [(SLOPES, "sleepstudy", {}), GENERALIZED_MODELS[0]])
def test_default_interval_inverts_default_test(model):
    fit = get_fit(*model[:2], **model[2])
    name, p_value = fit.fixef.index[1], fit.coefficients()["p_value"].iloc[1]
    limits = fit.confint(level=1 - p_value, parameters=name)
    assert np.abs(limits.to_numpy()).min() < 1e-6 * fit.se[name]


def test_gaussian_variance_intervals_profile_reml_criterion():
    fit = get_fit("Yield ~ 1 + (1 | Batch)", "Dyestuff")

    def compute_increase(sd, sigma):
        return fit.model.deviance([sd / sigma], dispersion=sigma**2) - fit.deviance

    _, sds, sigmas = fit.confint().to_numpy()
    options = {"bounds": (5, 200), "method": "bounded"}
    increases = [
        *(optimize.minimize_scalar(lambda x, v=v: compute_increase(v, x), **options) for v in sds),
        *(optimize.minimize_scalar(compute_increase, args=(v,), **options) for v in sigmas),
    ]
    assert_close([each.fun for each in increases], [CRITICAL_DEVIANCE] * 4, atol=1e-3)


@pytest.mark.parametrize("family", ["gamma", "negative_binomial"])
def test_generalized_variance_intervals_profile_restricted_deviance(family):
    data = simulate_counts(6, 0.6).assign(w=1.0)
    data["y"] = np.ceil(data["y"] * np.random.default_rng(1).gamma(6, 1 / 6, len(data)))
    options = {"family": family, "link": "log", "weights": "w", "quadrature": 1}
    fit = convlab.fit("y ~ arm + (1 | g)", data, **options)
    _, matrices, constant = build_dense_terms(fit)

    def compute_criterion(parameters):
        *fixef, sd, dispersion = parameters
        dense = DenseModel(fit.model.design.fixed, [sd**2, abs(dispersion)], matrices, constant)
        restriction = -np.linalg.slogdet(dense.covariance)[1]
        return fit.model.deviance([sd], fixef, abs(dispersion)) + restriction

    def minimize_with_fixed_entry(index, value):
        def compute_constrained(free):
            return compute_criterion(np.insert(free, index, value))

        return optimize.minimize(compute_constrained, np.delete(best.x, index), tol=1e-2).fun

    best = optimize.minimize(compute_criterion, [*fit.fixef, *fit.theta, fit.dispersion], tol=1e-2)
    limits = fit.confint().to_numpy()
    for index, side in (2, 1), (3, 0):
        increase = minimize_with_fixed_entry(index, limits[index, side]) - best.fun
        assert increase == pytest.approx(CRITICAL_DEVIANCE, abs=2e-3)


def test_summary_json_and_tidy_use_and_name_the_same_method():
    fit = get_fit(HERDS, "cbpp", family="binomial")
    summary = fit.summary(tests=3, intervals="auto")
    exported = summary.to_dict()
    assert (exported["df_method"], exported["interval_method"]) == ("satterthwaite", "auto")
    assert exported["coefficients"] == fit.tidy().set_index("term").to_dict("index")
    assert exported["confint"] == fit.confint().to_dict("index")
    assert exported["se"] == fit.se.to_dict()
    for text in summary.methods(), " ".join(str(summary).split()):
        assert "corrected for the bias of the ML variances" in text
        assert "REML-like correction" in text
    uncorrected = str(fit.summary(tests=3, df="asymptotic"))
    assert "z value" in uncorrected and "Chisq" in uncorrected


def test_default_uses_kenward_roger_only_where_a_correlation_inflates_the_errors():
    """`arm` affects only the intercepts, so its estimate borrows from the slopes."""
    rng, g = np.random.default_rng(1), np.repeat(np.arange(8), 6)
    data = pd.DataFrame({"g": g, "arm": g % 2, "t": np.tile([-1, 0, 1], 16)})
    effects = rng.normal(size=(2, 8))
    data["y"] = effects[0, g] + 0.7 * effects[1, g] * data.t + rng.normal(size=48)
    for fixed, expected in ("arm + t", "kenward-roger"), ("arm * t", "satterthwaite"):
        fit = convlab.fit(f"y ~ {fixed} + (t | g)", data)
        pd.testing.assert_frame_equal(fit.coefficients(), fit.coefficients(expected))
        assert fit.summary().to_dict()["df_method"] == expected


def test_default_correlation_interval_matches_bartletts_test_of_known_effects():
    """With negligible noise the effects are observed, and the profile is that of their r."""
    rng, g, t = np.random.default_rng(0), np.repeat(np.arange(9), 4), np.tile([-1, 1], 18)
    effects = rng.normal(size=(2, 9))
    data = {"g": g, "t": t, "y": effects[0, g] + effects[1, g] * t + 1e-4 * rng.normal(size=36)}
    limits = convlab.fit("y ~ t + (t | g)", data).confint(parameters="g.t.(Intercept)").iloc[0]
    r = np.corrcoef(effects)[0, 1]
    statistics = 6.5 * np.log((1 - r * limits) ** 2 / ((1 - r**2) * (1 - limits**2)))
    assert statistics.tolist() == pytest.approx([3.8415] * 2, rel=2e-3)


def test_default_binomial_sd_interval_contains_the_ml_profile():
    data, formula = convlab.datasets.load("cbpp"), "cbind(incidence, size - incidence) ~ (1 | herd)"
    fit = convlab.fit(formula, data, family="binomial")
    default, ml = (fit.confint(method).iloc[-1] for method in ("auto", "profile"))
    assert default["lower"] == ml["lower"] and default["upper"] > ml["upper"]

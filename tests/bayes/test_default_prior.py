import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from convlab import bayes
from experiments import bayes_coverage
from tests.bayes.dense_reference import simulate_crossed_data


def get_prior_parameters(prior):
    scales = [each.scale for each in prior.variance_priors.values()]
    return np.concatenate([prior.mean, prior.covariance.to_numpy().ravel(), scales])


def test_default_prior_matches_stated_formulas():
    """Balanced groups, so the SD of the group means comes from a regression on those means."""
    data = bayes_coverage.simulate_data(bayes_coverage.DESIGNS["gaussian_large_sd"], 100, seed=0)
    fit = convlab.fit("y ~ x + (1 | g)", data)
    prior, x, means = bayes.prior(fit), fit.model.design.fixed, data.groupby("g").mean()
    squares = ((means["y"] - means.groupby("x")["y"].transform("mean")) ** 2).sum()
    scale = prior.variance_priors["g.(Intercept)"].scale
    assert scale == pytest.approx(np.sqrt(squares / stats.chi2.ppf(0.1, 2)), rel=1e-3)
    expected = 2.5**2 * data["y"].var(ddof=0) * np.linalg.inv(x.T @ x / len(x))
    np.testing.assert_allclose(prior.covariance, expected)
    np.testing.assert_allclose(prior.mean, [data["y"].mean(), 0])
    np.testing.assert_allclose(prior.weight, fit.se**2 / (fit.se**2 + prior.sd**2))


@pytest.mark.parametrize("effect", [0, 12])
def test_count_prior_widens_only_to_contain_large_effect(effect):
    data = bayes_coverage.simulate_data(bayes_coverage.DESIGNS["poisson"], effect, seed=0)
    prior_sd = bayes.prior("y ~ x + (1 | g)", data, family="poisson").sd["x"]
    log_ratio = np.log(data.groupby("x")["y"].mean() + 0.1).diff().iloc[1]
    assert prior_sd == pytest.approx(max(2.5 / data["x"].std(ddof=0), log_ratio), rel=0.1)


def test_inverse_link_prior_follows_units_of_response():
    data = simulate_crossed_data()
    seconds, milliseconds = (
        get_prior_parameters(bayes.prior(f"{y} ~ (1 | g)", data, family="gamma", link="inverse"))
        for y in ("time", "I(1000 * time)")
    )
    np.testing.assert_allclose(milliseconds, seconds * [1e-3, 1e-6, 1e-3, 1], rtol=1e-3)


@pytest.mark.parametrize("is_separated", [False, True])
def test_binomial_prior_ignores_layout(is_separated):
    counts = pd.DataFrame({"g": np.arange(8) // 2, "x": [0, 1] * 4, "n": [9, 30, 12, 7] * 2})
    counts["s"] = np.array([2, 20, 7, 3, 1, 12, 8, 6]) * (counts["x"] if is_separated else 1)
    rows = pd.concat(
        [counts.assign(y=1, n=counts["s"]), counts.assign(y=0, n=counts["n"] - counts["s"])],
        ignore_index=True,
    )
    layouts = [
        ("y", rows.loc[rows.index.repeat(rows["n"])], {}),
        ("y", rows, {"frequencies": "n"}),
        ("y", rows, {"weights": "n"}),
        ("I(s / n)", counts, {"weights": "n"}),
        ("cbind(s, n - s)", counts, {}),
    ]
    expected, *others = (
        get_prior_parameters(bayes.prior(f"{y} ~ x + (x || g)", data, family="binomial", **options))
        for y, data, options in layouts
    )
    np.testing.assert_allclose(others, [expected] * 4, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "response", "option"),
    [
        ("gaussian", "y", "frequencies"),
        ("gamma", "time", "frequencies"),
        ("poisson", "events", "frequencies"),
        ("negative_binomial", "events", "weights"),
    ],
)
def test_prior_of_other_families_ignores_layout(family, response, option):
    data, formula = simulate_crossed_data(), f"{response} ~ x + (1 | g)"
    options = {"family": family, "link": "identity" if family == "gaussian" else "log"}
    expected = bayes.prior(formula, data.loc[data.index.repeat(data["count"])], **options)
    actual = bayes.prior(formula, data, **options, **{option: "count"})
    np.testing.assert_allclose(*map(get_prior_parameters, (actual, expected)), rtol=1e-3)


def test_gaussian_variance_priors_ignore_fixed_effects():
    data = simulate_crossed_data()
    small, large = (
        get_prior_parameters(bayes.prior("y ~ x + w + (x | g)", table))[-3:]
        for table in (data, data.assign(y=data["y"] + 500 * data["x"] - 80 * data["w"]))
    )
    np.testing.assert_allclose(large, small, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "effects"),
    [("gaussian_small_sd", (1, 3, 5, 8, 1000)), ("binary", (1, 3, 4, 30)), ("poisson", (1, 3, 6))],
)
def test_lower_limit_rises_with_effect(name, effects):
    design = bayes_coverage.DESIGNS[name]
    limits = [bayes_coverage.compute_interval(design, effect, seed=1)[0] for effect in effects]
    assert (np.diff(limits) > 0).all()

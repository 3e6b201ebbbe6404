import numpy as np
import pandas as pd
import pytest

import convlab
from convlab import ConvlabError, bayes
from convlab.bayes import icm
from tests.bayes import dense_reference

DATA = dense_reference.simulate_crossed_data()
RECALIBRATED = {"Subject.(Intercept)": 1345.591, "Subject.Days_c": 29.36, "Residual": 709.531}


@pytest.mark.parametrize(
    ("variances", "slope", "subject"),
    [("fixed", 10.3626, [340.1957, 19.6601]), (RECALIBRATED, 10.3748, [339.9487, 19.1842])],
)
def test_sleepstudy_matches_reference_values(sleep, variances, slope, subject):
    mode = bayes.mode(sleep, 0.01, variances)
    np.testing.assert_allclose(mode.fixef, [298.5079, slope], atol=6e-5)
    np.testing.assert_allclose(mode.coef["Subject"].loc["308"], subject, atol=2e-4)
    assert mode.kind == "exact posterior mean"
    assert mode.direct_steps == 0


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * w + (x | g) + (1 | h)", {"weights": "weight", "frequencies": "count"}),
        ("y ~ x + offset(w) + (1 | g/h)", {}),
        ("y ~ 1 + (0 + x | g) + (1 | g)", {"reml": False}),
        ("y ~ 0 + (1 | g)", {}),
        ("weight ~ x + (x | g) + (1 | h)", {}),  # singular
    ],
)
def test_gaussian_mode_matches_dense_solution(formula, options):
    fit = convlab.fit(formula, DATA, **options)
    mode = bayes.mode(fit, 0.05)
    actual = np.append(
        mode.fixef, dense_reference.concatenate_effects(fit.model.design, mode.ranef)
    )
    np.testing.assert_allclose(
        actual, dense_reference.compute_gaussian_posterior(fit, mode.prior)[0], atol=1e-7
    )
    assert "exact posterior mean" in str(mode)
    assert "(exact)" in str(bayes.sample(fit, variances="fixed", draws=100, seed=1))


def test_coefficients_include_group_level_predictors():
    mode = bayes.mode(convlab.fit("y ~ x * w + weight + (x | g)", DATA))
    w, gamma = DATA.groupby("g")["w"].first().to_numpy(), mode.fixef
    means = [gamma["(Intercept)"] + gamma["w"] * w, gamma["x"] + gamma["x:w"] * w]
    np.testing.assert_allclose(mode.coef["g"] - mode.ranef["g"], np.transpose(means))


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("binary", "binomial", "logit"),
        ("binary", "binomial", "cloglog"),
        ("events", "poisson", "log"),
        ("events", "negative_binomial", "log"),
        ("time", "gamma", "log"),
        ("time", "gamma", "inverse"),
    ],
)
def test_generalized_mode_is_stationary(response, family, link):
    fit = convlab.fit(f"{response} ~ x + w + (1 | g) + (1 | h)", DATA, family=family, link=link)
    mode, design = bayes.mode(fit, 0.1), fit.model.design
    effects, z = (
        dense_reference.concatenate_effects(design, mode.ranef),
        dense_reference.build_random_design(design),
    )
    eta = design.fixed @ mode.fixef + z @ effects
    family, mean = fit.model.family, fit.model.family.link.compute_mean(eta)
    score = (
        (design.response - mean)
        / family.compute_variance(mean, fit.dispersion)
        * family.link.compute_mean_derivative(eta)
    )
    expected_shift = mode.prior.covariance @ (design.fixed.T @ score)
    np.testing.assert_allclose(mode.fixef - mode.prior.mean, expected_shift, atol=1e-7)
    np.testing.assert_allclose(
        effects, dense_reference.build_effects_covariance(fit) @ z.T @ score, atol=1e-7
    )
    assert mode.kind == "posterior mode"


def test_contraction_rate_matches_trace():
    mode = bayes.mode(convlab.fit("y ~ x + (1 | g)", DATA))
    distances = mode.trace["distance"].to_numpy()
    assert distances[-2] / distances[-3] == pytest.approx(mode.rate, rel=0.02)
    assert mode.last_change == np.abs(mode.trace[["(Intercept)", "x"]].diff().iloc[-1]).max()


def test_rate_near_one_switches_to_newton_steps(sleep):
    tiny = {"Subject.(Intercept)": 1e-8, "Subject.Days_c": 1e-8, "Residual": 700}
    mode = bayes.mode(sleep, 0.5, tiny)
    assert mode.rate > 1 - 1e-8
    assert "solved for directly" in " ".join(str(mode).split())
    pooled = bayes.mode(sleep, 0.5, dict.fromkeys(tiny, 0) | {"Residual": 700})
    np.testing.assert_allclose(mode.fixef, pooled.fixef, rtol=1e-8)
    assert not pooled.ranef["Subject"].to_numpy().any()


def test_mode_is_equivariant_to_scale_origin_order_and_labels():
    transformed = DATA.sample(frac=1, random_state=1)
    transformed = transformed.assign(
        y=1e-6 * transformed.y, x=1e4 * (transformed.x + 2000), g="g" + (-transformed.g).astype(str)
    )
    first = bayes.mode(convlab.fit("y ~ x + (x | g) + (1 | h)", DATA))
    second = bayes.mode(convlab.fit("y ~ x + (1 | h) + (x | g)", transformed))
    assert second.fixef["x"] * 1e10 == pytest.approx(first.fixef["x"], rel=1e-5)
    scales = [mode.prior.variance_priors["g.(Intercept)"].scale for mode in (first, second)]
    assert scales[1] * 1e6 == pytest.approx(scales[0])


def test_extreme_variance_ratio_matches_classical_fit():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(8), 50), rng.normal(size=400)
    y = 1e3 * rng.normal(size=8)[g] + 1e-3 * (x + rng.normal(size=400))
    fit = convlab.fit("y ~ x + (1 | g)", pd.DataFrame({"g": g, "x": x, "y": y}))
    np.testing.assert_array_less(np.abs(bayes.mode(fit, 1e-9).fixef - fit.fixef), 1e-5 * fit.se)
    posterior = bayes.sample(fit, draws=1500, seed=1)
    assert posterior.mean["sd(Residual)"] == pytest.approx(fit.sigma, rel=0.01)


def test_row_budget_limits_sweeps(sleep, monkeypatch):
    by_sweeps = bayes.mode(sleep)
    monkeypatch.setattr(icm, "MAX_SWEPT_ROWS", 180)
    by_newton = bayes.mode(sleep)
    assert by_sweeps.direct_steps == 0
    assert (by_newton.iterations, by_newton.direct_steps) == (2, 1)
    np.testing.assert_allclose(by_newton.coef["Subject"], by_sweeps.coef["Subject"], atol=1e-7)


def test_sensitivity_shrinks_by_prior_weight(sleep):
    result = bayes.sensitivity(sleep, [0.01, 0.5])
    np.testing.assert_allclose(
        result.table["Days_c"], sleep.fixef["Days_c"] * np.array([0.99, 0.5])
    )
    assert len(result.plot().axes) == 2
    assert "5.234" in str(result)


def test_invalid_mode_arguments_raise(sleep):
    with pytest.raises(ConvlabError, match=r"bayes\.sample"):
        bayes.mode(sleep).confint()
    for variances, message in [
        ("sampled", r"bayes\.sample"),
        ("free", "'free'"),
        ({"Residual": 1}, "lacks 'Subject"),
        (RECALIBRATED | {"Subject.Days_c": -1}, "negative"),
        (RECALIBRATED | {"Residual": 0}, "above zero"),
    ]:
        with pytest.raises(ConvlabError, match=message):
            bayes.mode(sleep, variances=variances)
    with pytest.raises(ConvlabError, match="too large for its variances"):
        bayes.mode(convlab.Model("y ~ (x | g)", DATA), variances=[1, 1.1, 1, 1])


def test_explicit_fitted_variances_match_default():
    fit = convlab.fit("y ~ x + (x | g) + (1 | h)", DATA)
    mode = bayes.mode(fit.model, variances=fit.variance_components["variance"])
    np.testing.assert_allclose(mode.coef["g"], bayes.mode(fit).coef["g"], atol=1e-8)

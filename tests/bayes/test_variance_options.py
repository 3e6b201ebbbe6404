import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import convlab
from convlab import ConvlabError, bayes
from convlab.bayes import variance_mode
from tests.bayes.dense_reference import build_random_design, simulate_crossed_data


def test_recalibrated_variances_reproduce_lmebayes_manual(sleep):
    mode = bayes.mode(sleep, 0.01, "recalibrated")
    np.testing.assert_allclose(mode.fixef, [298.5079, 10.3748], atol=5e-5)
    np.testing.assert_allclose(mode.coef["Subject"].loc["308"], [339.9487, 19.1842], atol=5e-5)
    posterior = bayes.sample(sleep, 0.01, "recalibrated", draws=20, seed=1)
    np.testing.assert_allclose(posterior.variances.iloc[0], mode.variances)


def test_recalibrated_variances_treat_frequencies_as_repeated_rows():
    data, formula = simulate_crossed_data(), "y ~ x * w + (x || g)"
    repeated = data.loc[data.index.repeat(data["count"])]
    actual = bayes.mode(formula, data, frequencies="count", variances="recalibrated")
    expected = bayes.mode(formula, repeated, variances="recalibrated")
    np.testing.assert_allclose(actual.variances, expected.variances, rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "row_count", "message"),
    [
        ("y ~ (1 | g) + (1 | h)", 150, "one grouping factor"),
        ("y ~ x + (x | g)", 150, "uncorrelated"),
        ("y ~ x + (1 | g)", 150, "'x' is neither"),
        ("y ~ (1 | g)", 20, "level '.*' of 'g'"),
    ],
)
def test_recalibration_refuses_other_models(formula, row_count, message):
    with pytest.raises(ConvlabError, match=message):
        bayes.mode(formula, simulate_crossed_data(row_count=row_count), variances="recalibrated")


def test_boundary_avoiding_mode_matches_closed_form():
    """With equal group means and flat priors, σ² + mτ² = σ²(J − 1)/(J − 2) at the mode."""
    y = np.random.default_rng(0).normal(size=(6, 5))
    y -= y.mean(axis=1, keepdims=True)
    fit = convlab.fit("y ~ (1 | g)", {"y": y.ravel(), "g": np.repeat(np.arange(6), 5)})
    prior = bayes.prior(fit, sd=1e4, variances=bayes.HalfT(1e6))
    mode = bayes.mode(fit, variances="boundary-avoiding", prior=prior)
    residual_variance = (y**2).sum() / 28
    assert fit.verdict.status == "boundary"
    np.testing.assert_allclose(mode.variances, residual_variance / np.array([20, 1]), rtol=1e-3)


def test_boundary_avoiding_mode_maximizes_wishart_penalized_likelihood():
    data = simulate_crossed_data(row_count=60)
    fit = convlab.fit("time ~ weight + (weight | g)", data)
    prior = bayes.prior(fit, variances=bayes.HalfT(1e6))
    x, z = fit.model.design.fixed, build_random_design(fit.model.design)

    def compute_loss(parameters):
        factor = np.array([[parameters[0], 0], parameters[1:3]])
        covariance = z @ np.kron(np.eye(12), factor @ factor.T) @ z.T
        covariance += x @ prior.covariance.to_numpy() @ x.T + parameters[3] ** 2 * np.eye(60)
        log_likelihood = stats.multivariate_normal.logpdf(data["time"], x @ prior.mean, covariance)
        return -log_likelihood - np.log(abs(np.linalg.det(factor)))

    a, b, c, sigma = optimize.minimize(compute_loss, [0.5, 0, 0.5, 1]).x
    mode = bayes.mode(fit, variances="boundary-avoiding", prior=prior)
    assert mode.converged
    np.testing.assert_allclose(mode.variances, [a * a, a * b, b * b + c * c, sigma**2], rtol=2e-3)


@pytest.fixture(scope="module")
def singular_binomial():
    data = pd.DataFrame({"g": range(6), "s": [19, 20, 21, 20, 22, 18]})
    return convlab.fit("cbind(s, 50 - s) ~ (1 | g)", data, family="binomial")


def test_binomial_boundary_avoiding_mode_matches_quadrature(singular_binomial):
    prior, successes = bayes.prior(singular_binomial), singular_binomial.model.design.response[:, 0]
    intercepts, (nodes, weights) = np.linspace(-2, 1, 200), special.roots_hermitenorm(30)

    def compute_loss(sd):
        means = special.expit(intercepts[:, None] + sd * nodes)
        likelihoods = (stats.binom.pmf(successes[:, None, None], 50, means) @ weights).prod(axis=0)
        marginal = likelihoods @ stats.norm.pdf(intercepts, prior.mean.iloc[0], prior.sd.iloc[0])
        return -np.log(marginal * sd * stats.t.pdf(sd / 2.5, 3))

    expected = optimize.minimize_scalar(compute_loss, bounds=(0.01, 1)).x
    mode = bayes.mode(singular_binomial, variances="boundary-avoiding")
    assert singular_binomial.verdict.status == "boundary"
    assert mode.variances.iloc[0] ** 0.5 == pytest.approx(expected, rel=0.01)


def test_unlocated_variance_mode_warns(singular_binomial, monkeypatch):
    monkeypatch.setattr(variance_mode, "CONVERGED_DISTANCE", 0)
    with pytest.warns(convlab.ConvergenceWarning, match="variances was not located"):
        assert not bayes.mode(singular_binomial, variances="boundary-avoiding").converged

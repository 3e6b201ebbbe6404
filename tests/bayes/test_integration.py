"""Small posteriors against direct numerical integration, with SciPy's densities."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import convlab
from convlab import bayes
from tests.bayes.dense_reference import assert_mean

pytestmark = pytest.mark.filterwarnings("error::convlab.ConvergenceWarning")
GROUP = np.repeat(np.arange(4), 3)
COUNTS = np.array([0, 0, 1, 2, 5, 3, 0, 1, 0, 9, 4, 6.0])
RESPONSE_AND_DENSITY = {
    "binomial": (COUNTS > 0, lambda y, eta, _: stats.bernoulli.pmf(y, special.expit(eta))),
    "poisson": (COUNTS, lambda y, eta, _: stats.poisson.pmf(y, np.exp(eta))),
    "negative_binomial": (
        COUNTS,
        lambda y, eta, alpha: stats.nbinom.pmf(y, 1 / alpha, 1 / (1 + alpha * np.exp(eta))),
    ),
    "gamma": (
        COUNTS + 0.5,
        lambda y, eta, phi: stats.gamma.pdf(y, 1 / phi, scale=phi * np.exp(eta)),
    ),
}


def integrate_posterior(family, sds, dispersions, log_prior=0.0):
    """Return the posterior on an intercept × SD × dispersion grid, integrating over each η."""
    y, density = RESPONSE_AND_DENSITY[family]
    intercepts, etas = np.linspace(-5, 6, 67), np.linspace(-30, 30, 1201)
    population_density = stats.norm.pdf(etas, intercepts[:, None, None], sds[:, None])
    row_densities = density(y[:, None, None], etas[:, None], np.array(dispersions)) * np.ones(
        len(dispersions)
    )
    group_likelihoods = row_densities.reshape(4, 3, len(etas), -1).prod(axis=1)
    weights = np.prod([population_density @ group for group in group_likelihoods], axis=0)
    weights *= stats.norm.pdf(intercepts, 0.5, 1.5)[:, None, None] * np.exp(log_prior)
    return np.meshgrid(intercepts, sds, dispersions, indexing="ij"), weights / weights.sum()


def build_model_and_prior(family):
    data = pd.DataFrame({"g": GROUP, "y": RESPONSE_AND_DENSITY[family][0].astype(float)})
    model = convlab.Model(
        "y ~ (1 | g)", data, family=family, link="log" if family == "gamma" else None
    )
    return model, bayes.prior(model, mean=0.5, sd=1.5, variances=bayes.HalfT(1, 7))


def assert_moments(draws, grid, weights, ess):
    mean = (grid * weights).sum()
    assert_mean(draws, mean, ess)
    assert_mean((draws - mean) ** 2, ((grid - mean) ** 2 * weights).sum(), ess)


@pytest.mark.parametrize("family", RESPONSE_AND_DENSITY)
def test_fixed_variance_draws_match_integration(family):
    model, prior = build_model_and_prior(family)
    dispersion = {"gamma": [0.7], "negative_binomial": [0.7]}.get(family, [])
    posterior = bayes.sample(model, None, [2.25, *dispersion], draws=20_000, seed=1, prior=prior)
    grids, weights = integrate_posterior(family, np.array([1.5]), [0.7])
    assert_moments(posterior.fixef["(Intercept)"], grids[0], weights, None)
    assert posterior.guarantee.kind == "estimated bound"
    assert 0 < posterior.guarantee.bound <= 0.01
    table = posterior.comparison.iloc[0]
    assert abs(table["z"]) > 4.5, "the Laplace approximation should be visibly wrong here"
    assert abs(table["pilot_mean"] - table["mean"]) < 0.25 * posterior.sd.iloc[0]
    assert not posterior.is_self_test


@pytest.mark.parametrize("family", RESPONSE_AND_DENSITY)
def test_sampled_variance_draws_match_integration(family):
    model, prior = build_model_and_prior(family)
    sds, sqrt_dispersions = np.arange(0.05, 9, 0.1), np.ones(1)
    if model.family.dispersion_name:
        sqrt_dispersions = np.arange(0.04, 3.5, 0.08)
    log_prior = stats.t.logpdf(sds, 7)[:, None] + stats.t.logpdf(sqrt_dispersions, 7)
    grids, weights = integrate_posterior(family, sds, sqrt_dispersions**2, log_prior)
    posterior = bayes.sample(model, draws=4000, seed=1, prior=prior)
    ess = posterior.summary()["ess_bulk"].min()
    assert_moments(posterior.fixef["(Intercept)"], grids[0], weights, ess)
    assert_moments(posterior.parameters["sd(g.(Intercept))"], grids[1], weights, ess)
    if model.family.dispersion_name:
        assert_moments(posterior.parameters.iloc[:, 2] ** 0.5, grids[2] ** 0.5, weights, ess)


@pytest.mark.parametrize("variance_prior", [bayes.HalfT(3, 7), bayes.InverseGamma(3, 10)])
def test_gaussian_boundary_posterior_matches_closed_form(variance_prior):
    """Dyestuff2's classical variance is zero. Being balanced, its likelihood has a closed form."""
    data = convlab.datasets.load("Dyestuff2")
    fit = convlab.fit("Yield ~ (1 | Batch)", data)
    prior = bayes.prior(fit, mean=4, sd=2, variances=variance_prior)
    posterior = bayes.sample(fit, draws=16_000, seed=2, prior=prior)

    sd, sigma = np.meshgrid(np.arange(0.01, 15, 0.02), np.arange(1.01, 9, 0.02))
    means = data.groupby("Batch")["Yield"].transform("mean")
    within, between = ((data["Yield"] - means) ** 2).sum(), ((means - means.mean()) ** 2).sum()
    total = sigma**2 + 5 * sd**2
    log_density = -12 * np.log(sigma**2) - within / sigma**2 / 2 - 2.5 * np.log(total)
    log_density += stats.norm.logpdf(means.mean(), 4, np.sqrt(4 + total / 30)) - between / total / 2
    for value in sd, sigma:
        if isinstance(variance_prior, bayes.HalfT):
            log_density += stats.t.logpdf(value, 7, scale=3)
        else:
            log_density += stats.invgamma.logpdf(value**2, 3, scale=10) + np.log(value)
    weights = special.softmax(log_density)
    ess = posterior.summary()["ess_bulk"].min()
    assert ess > 5000
    assert_moments(posterior.parameters["sd(Batch.(Intercept))"], sd, weights, ess)
    assert_moments(posterior.parameters["sd(Residual)"], sigma, weights, ess)
    assert_mean(posterior.parameters["sd(Batch.(Intercept))"] < 0.2, weights[sd < 0.2].sum(), ess)
    data_weight = 4 / (4 + total / 30)
    assert_mean(
        posterior.fixef.iloc[:, 0], 4 + (weights * data_weight).sum() * (means.mean() - 4), ess
    )

import numpy as np
import pytest
from scipy import integrate, linalg, stats

import convlab
from convlab import ConvergenceWarning, ConvlabError, bayes
from convlab.bayes import conjugate
from tests.bayes import dense_reference


@pytest.mark.parametrize("method", ["exact", "gibbs"])
@pytest.mark.parametrize("formula", ["y ~ x * w + (x | g) + (1 | h)", "weight ~ x + (x | g)"])
def test_draws_match_dense_posterior(formula, method):
    fit = convlab.fit(formula, dense_reference.simulate_crossed_data())
    posterior = bayes.sample(fit, 0.05, "fixed", method, draws=20_000, seed=1)
    draws = np.hstack([posterior.fixef, *map(posterior.group_draws, posterior.ranef)])
    mean, covariance = dense_reference.compute_gaussian_posterior(fit, posterior.prior)
    dense_reference.assert_mean(draws, mean)
    scale = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal())) + 1e-12
    np.testing.assert_allclose(np.cov(draws.T) / scale, covariance / scale, atol=0.045)
    assert posterior.guarantee.kind == {"exact": "exact", "gibbs": "proven bound"}[method]
    assert posterior.guarantee.bound <= 0.01
    assert posterior.is_self_test


def compute_centred_gibbs_moments(fit, prior, sweeps):
    """For y ~ x + (1 | g), return the rates and γ's covariance after `sweeps` and at the limit."""
    covariance = dense_reference.compute_gaussian_posterior(fit, prior)[1]
    centring = np.eye(len(covariance))
    centring[2:, 0] = 1
    precision = np.linalg.inv(centring @ covariance @ centring.T)
    p11, p12, p22 = precision[:2, :2], precision[:2, 2:], precision[2:, 2:]
    chain_covariance = np.zeros((2, 2))
    for _ in range(sweeps):
        to_groups, to_population = np.linalg.solve(p22, p12.T), np.linalg.solve(p11, p12)
        chain_covariance = to_population @ (
            to_groups @ chain_covariance @ to_groups.T + np.linalg.inv(p22)
        ) @ to_population.T + np.linalg.inv(p11)
    return (
        linalg.eigvalsh(p12 @ np.linalg.solve(p22, p12.T), p11),
        chain_covariance,
        covariance[:2, :2],
    )


@pytest.mark.parametrize("sweeps", [1, 2, 5])
def test_bound_exceeds_exact_total_variation(sweeps):
    fit = convlab.fit(
        "y ~ x + (1 | g)", dense_reference.simulate_crossed_data().assign(x=lambda d: d.x + 3)
    )
    mode = bayes.mode(fit)
    precision = mode.analysis.icm_result.precision
    rates, chain_covariance, limit = compute_centred_gibbs_moments(fit, mode.prior, sweeps)
    np.testing.assert_allclose(precision.contraction_rates, rates, atol=1e-9)

    deviations = conjugate.run_gibbs_chains(precision, sweeps, 100_000, np.random.default_rng(0))
    deviations = deviations @ fit.model.likelihood.fixed_basis.inverse.T
    np.testing.assert_allclose(
        linalg.eigvalsh(np.cov(deviations.T), chain_covariance), 1, atol=0.02
    )

    grid = np.linspace(-7, 7, 1001)
    chain_densities = [
        stats.norm.pdf(grid, 0, ratio**0.5) for ratio in linalg.eigvalsh(chain_covariance, limit)
    ]
    difference = np.abs(
        np.outer(*chain_densities) - np.outer(stats.norm.pdf(grid), stats.norm.pdf(grid))
    )
    distance = integrate.trapezoid(integrate.trapezoid(difference, grid), grid) / 2
    assert (
        distance
        < conjugate.bound_total_variation(precision.contraction_rates, sweeps)
        < 1.6 * distance
    )


def test_sweep_count_is_minimal_for_tolerance(sleep):
    for tolerance in 1e-2, 1e-6, 1e-20:
        posterior = bayes.sample(sleep, None, "fixed", "gibbs", 100, 1, tolerance=tolerance)
        rates, sweeps = (
            posterior.analysis.icm_result.precision.contraction_rates,
            posterior.guarantee.sweeps,
        )
        assert 0 < posterior.guarantee.bound <= tolerance
        assert conjugate.bound_total_variation(rates, sweeps - 1) > tolerance


def test_slow_gibbs_raises_and_auto_samples_exactly(sleep):
    tiny = {"Subject.(Intercept)": 1e-3, "Subject.Days_c": 30, "Residual": 700}
    with pytest.raises(ConvlabError, match="2,000 sweeps"):
        bayes.sample(sleep, variances=tiny, method="gibbs")
    assert bayes.sample(sleep, variances=tiny, seed=1).method == "exact"


def test_self_test_detects_biased_sampler(sleep, monkeypatch):
    original = conjugate.run_gibbs_chains
    monkeypatch.setattr(conjugate, "run_gibbs_chains", lambda *args: original(*args) + 1.5)
    with pytest.warns(ConvergenceWarning, match="self-test failed"):
        bayes.sample(sleep, variances="fixed", method="gibbs", seed=1)

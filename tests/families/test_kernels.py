"""The compiled kernels against SciPy's densities, over several blocks of rows."""

import numpy as np
import pytest
from scipy import special, stats

from convlab.families import resolve_family
from tests.families.designs import make_design

pytestmark = pytest.mark.filterwarnings("error")

ROW_COUNT = 1300


@pytest.mark.parametrize("max_trials", [1, 3])
def test_logit_expansion_matches_scipy(max_trials):
    rng, family = np.random.default_rng(0), resolve_family("binomial")
    eta = rng.normal(0, 4, (ROW_COUNT, 3)).T  # Not C-contiguous.
    trials, mean = rng.integers(1, max_trials + 1, ROW_COUNT), special.expit(eta)
    successes = rng.binomial(trials, mean)
    responses = np.stack([successes, trials - successes], axis=-1)
    observations = family.build_observations(make_design(responses[0]), responses)
    total, score, information = family.expand_log_likelihood(eta, observations, 1.0)
    expected_total = stats.binom.logpmf(successes, trials, mean).sum(axis=-1)
    np.testing.assert_allclose(total, expected_total, rtol=1e-13)
    np.testing.assert_allclose(score, successes - trials * mean, atol=1e-14)
    np.testing.assert_allclose(information, trials * mean * special.expit(-eta), rtol=1e-14)


def test_poisson_expansion_matches_scipy():
    rng, family = np.random.default_rng(0), resolve_family("poisson")
    eta, weights = rng.normal(size=(ROW_COUNT, 3)).T, rng.uniform(0.5, 2, ROW_COUNT)
    mean = np.exp(eta)
    y = rng.poisson(mean)
    observations = family.build_observations(make_design(y[0], weights=weights), y)
    total, score, information = family.expand_log_likelihood(eta, observations, 1.0)
    np.testing.assert_allclose(total, stats.poisson.logpmf(y, mean) @ weights, rtol=1e-13)
    np.testing.assert_allclose(score, weights * (y - mean), atol=1e-13)
    np.testing.assert_allclose(information, weights * mean, rtol=1e-14)


@pytest.mark.parametrize("name", ["binomial", "poisson"])
def test_kernel_rejects_mismatched_eta(name):
    family = resolve_family(name)
    observations = family.build_observations(make_design([0, 1]))
    with pytest.raises(ValueError, match=r"`eta` has shape \(3,\)"):
        family.expand_log_likelihood(np.zeros(3), observations, 1.0)

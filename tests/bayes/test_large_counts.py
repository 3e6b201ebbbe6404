"""With large Poisson counts each group's η is known almost exactly.

The standard error of a difference between two arms is then SD × √(1/n₁ + 1/n₂), in the numbers of
groups. It is the curvature that remains after terms as large as the total count have cancelled.
"""

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab import bayes
from convlab.bayes.classical import ClassicalFit
from tests.bayes.dense_reference import assert_mean

pytestmark = pytest.mark.filterwarnings("error::convlab.ConvergenceWarning")
GROUP_ARMS = np.repeat([0, 1], [4, 8])
SE_PER_SD = (1 / 4 + 1 / 8) ** 0.5


@pytest.fixture(scope="module", params=[1e4, 1e9])
def data(request):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(12), 10)
    group_etas = 0.8 * GROUP_ARMS + 1.2 * rng.normal(size=12)
    y = rng.poisson(request.param * np.exp(group_etas[g]))
    return pd.DataFrame({"g": g, "arm": GROUP_ARMS[g], "y": y})


@pytest.fixture(scope="module")
def model(data):
    return convlab.Model("y ~ arm + (1 | g)", data, family="poisson")


@pytest.fixture(scope="module")
def arm_difference(data):
    log_means = np.log(data.groupby("g")["y"].mean())
    return log_means[GROUP_ARMS == 1].mean() - log_means[GROUP_ARMS == 0].mean()


def test_null_covariance_matches_group_level_formula(model):
    classical = ClassicalFit(model)
    se = np.linalg.norm(classical.compute_null_covariance_factor()[1])
    assert se == pytest.approx(classical.null_estimate.theta.iloc[0] * SE_PER_SD, rel=1e-3)


def test_fixed_variance_posterior_matches_group_level_formula(model, arm_difference):
    options = {"variances": [1.2**2], "prior": bayes.prior(model, sd=1e3)}
    posterior = bayes.sample(model, draws=4000, seed=1, tolerance=0.05, **options)
    assert posterior.mode.converged
    assert posterior.mode.fixef["arm"] == pytest.approx(arm_difference, abs=1e-3)
    standardized = (posterior.fixef["arm"] - arm_difference) / (1.2 * SE_PER_SD)
    assert_mean(standardized, 0)
    assert_mean(standardized**2, 1)


def test_sampled_variance_posterior_matches_group_level_formula(model, arm_difference):
    posterior = bayes.sample(model, draws=4000, seed=1, prior=bayes.prior(model, sd=1e3))
    sds, ess = posterior.parameters["sd(g.(Intercept))"], posterior.summary()["ess_bulk"].min()
    standardized = (posterior.fixef["arm"] - arm_difference) / (sds * SE_PER_SD)
    assert_mean(standardized, 0, ess)
    assert_mean(standardized**2, 1, ess)


def test_default_prior_scales_group_level_standard_error(data):
    fit = convlab.fit("y ~ arm + (1 | g)", data, family="poisson")
    prior = bayes.prior(fit)
    se = prior.sd["arm"] / (1 / prior.weight["arm"] - 1) ** 0.5
    assert se == pytest.approx(fit.theta.iloc[0] * SE_PER_SD, rel=0.005)

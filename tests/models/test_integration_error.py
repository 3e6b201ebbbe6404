"""Predicted distances from the exact optimum, where they are close to the limit."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import convlab
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.estimate_batch import SingleEstimate
from convlab.models.fitting import run_optimizer
from convlab.models.integration_error import minimize_accurately, predict_integration_errors
from convlab.models.likelihood.expectation_propagation.sampling import PosteriorSampler
from tests.api.binary_data import compute_exact_deviance, minimize_exact_deviance


def fit_laplace(terms, level_count, level_size, sd, seed):
    rng = np.random.default_rng(seed)
    g, h = np.divmod(np.arange(level_count * level_size), level_size)
    x = rng.normal(size=len(g))
    eta = -1 + 0.5 * x + sd * rng.normal(size=level_count)[g]
    eta += ("| h" in terms) * 1.5 * rng.normal(size=level_size)[h]
    data = pd.DataFrame({"y": rng.binomial(1, special.expit(eta)), "x": x, "g": g, "h": h})
    return run_optimizer(convlab.Model(f"y ~ x + {terms}", data, family="binomial")).estimate


def test_borderline_distance_is_resolved_to_two_percent():
    estimate = fit_laplace("(1 | g)", 200, 10, 1.0, seed=0)
    model, parameters = estimate.model, estimate.parameter_values
    gap = compute_exact_deviance(model, parameters) - minimize_exact_deviance(model, parameters).fun
    (error,) = predict_integration_errors(SingleEstimate(estimate), limit=gap**0.5)
    assert abs(error.distance - gap**0.5) < error.uncertainty < 0.02 * gap**0.5


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_uncertainty_covers_error_near_singular_covariance(seed):
    """The slope's variance is near zero, where the deviance can be far from quadratic."""
    estimate = fit_laplace("(x | g)", 30, 6, 1.5, seed)
    (expected,) = minimize_accurately(estimate.model.integrate_accurately(), [estimate]).distances
    (error,) = predict_integration_errors(SingleEstimate(estimate), limit=expected)
    assert abs(error.distance - expected) < error.uncertainty < np.inf


def test_check_measures_distance_that_boundary_makes_unpredictable():
    """The Newton step predicts 2.3 standard errors, where the distance is 0.3."""
    estimate = fit_laplace("(x | g)", 30, 6, 1.5, seed=3)
    (expected,) = minimize_accurately(estimate.model.integrate_accurately(), [estimate]).distances
    verdict = assess_estimate(estimate)
    assert verdict.ok and verdict.integration_error.distance == pytest.approx(expected, abs=0.01)


def test_borderline_sampling_runs_once_and_stops_at_draw_limit(monkeypatch):
    optimum = SingleEstimate(fit_laplace("(1 | g) + (1 | h)", 20, 15, 2.5, seed=0))
    draw_counts, generate = [], PosteriorSampler.generate_chain_gradients

    def record_draws(sampler):
        for draw_count, gradients in generate(sampler):
            draw_counts.append(draw_count)
            yield draw_count, gradients

    (rough,) = predict_integration_errors(optimum, limit=5.0)
    monkeypatch.setattr(PosteriorSampler, "generate_chain_gradients", record_draws)
    predict_integration_errors(optimum, rough.distance, max_draw_count=80)
    assert draw_counts == [20, 40, 80]


def test_unmeasured_error_is_reported_as_bound():
    """Zero counts under the identity link rule out Monte Carlo, so EP's error is only bounded."""
    rng = np.random.default_rng(0)
    g, h = np.divmod(np.arange(60), 5)
    mean = 1.2 + 0.7 * rng.normal(size=12)[g] + 0.4 * rng.normal(size=5)[h]
    data = pd.DataFrame({"y": rng.poisson(np.maximum(mean, 0)), "g": g, "h": h})
    options = {"family": "poisson", "link": "identity", "quadrature": "accurate"}
    verdict = convlab.fit("y ~ 1 + (1 | g) + (1 | h)", data, **options).verdict
    assert "by at most about 0." in verdict.checks.detail["approximation"]

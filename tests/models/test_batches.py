"""A batch equals its members taken one at a time, and no call mutates an earlier result."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convlab
from convlab.convergence.assessment import assess_convergence
from convlab.models.diagnostics.degeneracy import MixedModelAnalysis
from convlab.models.diagnostics.verdict import assess_estimate, search_globally
from convlab.models.estimate import Estimate
from convlab.models.warm_start import prepare_start
from convlab.optimizers.batch import BatchRecord, select_members, take_members
from convlab.optimizers.hessian import compute_hessian
from convlab.optimizers.solver import minimize

ROW_COUNT = 90
CASES = {
    "gaussian_one_factor": ("(x | g)", {"reml": False, "weights": "w"}),
    "gaussian_crossed": ("(x || g) + (1 | h)", {}),
    "binomial": ("(1 | g) + (1 | h)", {"family": "binomial"}),
    "poisson": ("(x | g)", {"family": "poisson"}),
    "negative_binomial": ("(1 | g)", {"family": "negative_binomial", "information": "expected"}),
    "gamma": ("(1 | g) + (1 | h)", {"family": "gamma", "link": "log", "weights": "w"}),
    "quadrature": ("(1 | g)", {"family": "negative_binomial", "quadrature": 3}),
}
EFFECT_SDS = (0.7, 0.0, 1.5, 0.3)
"""One for each response. They need different numbers of iterations, and one is on the boundary."""
THETA_MULTIPLIERS = np.array([1.0, 0.0, 2.5, 0.05])
pytestmark = pytest.mark.filterwarnings("error")
parametrize_case = pytest.mark.parametrize("case", CASES)


def simulate_response(rng, family, eta):
    match family:
        case "binomial":
            return (rng.logistic(eta) > 1).astype(float)
        case "poisson":
            return rng.poisson(np.exp(eta))
        case "negative_binomial":
            return rng.poisson(rng.gamma(3, np.exp(eta) / 3))
        case "gamma":
            return rng.gamma(5, np.exp(eta) / 5)
    return rng.normal(eta, 0.5)


@cache
def build_model_and_responses(case):
    (terms, options), rng = CASES[case], np.random.default_rng(2)
    g, h, x = np.arange(ROW_COUNT) % 10, rng.integers(5, size=ROW_COUNT), rng.normal(size=ROW_COUNT)
    effects = rng.normal(size=10)[g] + 0.5 * rng.normal(size=10)[g] * x + rng.normal(0, 0.5, 5)[h]
    eta = 1 + 0.3 * x + np.outer(EFFECT_SDS, effects)
    responses = simulate_response(rng, options.get("family"), eta).astype(float)
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    table = pd.DataFrame({"y": responses[0], "x": x, "g": g, "h": h, "w": weights})
    return convlab.Model(f"y ~ x + {terms}", table, **options), responses


def build_points(likelihood, multipliers):
    """Return the conventional start with its θ scaled by each of `multipliers`."""
    parameters = np.tile(likelihood.build_conventional_start(), (len(multipliers), 1))
    parameters[:, : len(likelihood.random.theta_names)] *= np.c_[multipliers]
    return likelihood.convert_to_points(parameters)


def get_member(batch, index, member_count):
    return take_members(batch, np.array([index]), member_count)


def assert_same_evaluation(actual, expected):
    """Compare two finite batches of one. Rounding may differ, as BLAS depends on the shape."""
    assert_allclose(actual.value, expected.value, rtol=1e-12)
    for name in "gradient", "fixef", "effects", "dispersion":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7, 1e-7, err_msg=name)
    for name in "value_error", "gradient_error":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-3, err_msg=name)


def assert_same_minimum(likelihood, actual, expected):
    """Compare two solver results, each a batch of one."""
    assert actual.is_converged[0] and expected.is_converged[0]
    assert_allclose(actual.evaluation.value, expected.evaluation.value, rtol=0, atol=1e-9)
    parameters = [likelihood.convert_to_parameters(x.evaluation.point) for x in (actual, expected)]
    assert_allclose(*parameters, rtol=1e-5, atol=1e-5)


@parametrize_case
def test_batch_of_points_equals_single_points(case):
    likelihood, count = build_model_and_responses(case)[0].likelihood, len(THETA_MULTIPLIERS)
    points = build_points(likelihood, THETA_MULTIPLIERS)
    batch = likelihood.evaluate(points)
    information, hessian = likelihood.compute_information(batch), compute_hessian(likelihood, batch)
    result = minimize(likelihood, batch)
    for index in range(count):
        single = likelihood.evaluate(get_member(points, index, count))
        assert_same_evaluation(get_member(batch, index, count), single)
        assert_allclose(information[index], likelihood.compute_information(single)[0], 1e-7, 1e-7)
        assert_allclose(hessian[index], compute_hessian(likelihood, single)[0], 1e-4, 1e-4)
        expected = minimize(likelihood, single)
        assert_same_minimum(likelihood, get_member(result, index, count), expected)


def minimize_and_assess(likelihood, points):
    result = minimize(likelihood, prepare_start(likelihood, points))
    assessments, _ = assess_convergence(
        likelihood, result.evaluation, analysis=MixedModelAnalysis(likelihood)
    )
    return result, assessments


@parametrize_case
def test_batch_of_responses_equals_single_responses(case):
    model, responses = build_model_and_responses(case)
    likelihood, count = model.likelihood.replace_design(model.design, responses), len(responses)
    points = build_points(model.likelihood, np.linspace(0.5, 1.5, count))
    batch = likelihood.evaluate(points)
    result, assessments = minimize_and_assess(likelihood, points)
    for index, response in enumerate(responses):
        single = model.likelihood.replace_design(replace(model.design, response=response))
        point = get_member(points, index, count)
        assert_same_evaluation(get_member(batch, index, count), single.evaluate(point))
        expected, (assessment,) = minimize_and_assess(single, point)
        assert_same_minimum(likelihood, get_member(result, index, count), expected)
        assert assessments[index].status == assessment.status
        assert assessments[index].boundary == assessment.boundary


@pytest.mark.parametrize("case", ["gaussian_one_factor", "gaussian_crossed"])
def test_gaussian_batch_mixes_double_and_extended_precision(case):
    model, responses = build_model_and_responses(case)
    effects = np.random.default_rng(0).normal(size=10)[model.design.terms[0].codes]
    responses = responses + np.outer([0, 1e5, 0, 1e4], effects)
    likelihood, count = model.likelihood.replace_design(model.design, responses), len(responses)
    points = build_points(model.likelihood, [1, 1e5, 0.5, 1e4])
    variance_ratios = 1 + (points.singular_values**2).sum(axis=1)
    assert likelihood.needs_extended_precision(variance_ratios).tolist() == [False, True] * 2
    batch = likelihood.evaluate(points)
    result = minimize(likelihood, batch)
    for index, response in enumerate(responses):
        single = model.with_response(response).likelihood
        expected = single.evaluate(get_member(points, index, count))
        actual = get_member(batch, index, count)
        assert_allclose(actual.value, expected.value, rtol=1e-12)
        assert_allclose(actual.value_error, expected.value_error, rtol=1e-3)
        assert_allclose(actual.gradient, expected.gradient, rtol=1e-5, atol=1e-5)
        minimum = minimize(single, expected)
        assert result.is_converged[index] and minimum.is_converged[0]
        assert result.evaluation.value[index] == pytest.approx(
            minimum.evaluation.value[0], abs=1e-7
        )


@parametrize_case
@pytest.mark.parametrize("uses_warm_start", [False, True])
def test_infinite_members_do_not_affect_finite_members(case, uses_warm_start):
    model, responses = build_model_and_responses(case)
    likelihood, count = model.likelihood.replace_design(model.design, responses), len(responses)
    points = build_points(model.likelihood, [1, 1, 0.5, 2])
    warm_start = likelihood.evaluate(points) if uses_warm_start else None
    is_finite = np.array([False, True, False, True])
    overflowing = np.where(is_finite[:, None], 1.3 * points.singular_values, 1e200)
    with np.errstate(over="ignore"):
        batch = likelihood.evaluate(points._replace(singular_values=overflowing), warm_start)
    assert_array_equal(batch.value[~is_finite], np.inf)
    result = minimize(likelihood, select_members(batch, is_finite))
    for rank, index in enumerate(np.flatnonzero(is_finite)):
        single = model.with_response(responses[index]).likelihood
        expected = single.evaluate(get_member(batch.point, index, count))
        assert_same_evaluation(get_member(batch, index, count), expected)
        assert_same_minimum(likelihood, get_member(result, rank, 2), minimize(single, expected))


def collect_arrays(value):
    """Yield every array in a batch, including those of its cached attributes."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | BatchRecord):
        for field in value if isinstance(value, tuple) else list(vars(value).values()):
            yield from collect_arrays(field)


def copy_arrays(batch):
    """Return each array of `batch` with a copy of its current contents."""
    return [(array, array.copy()) for array in collect_arrays(batch)]


@parametrize_case
@pytest.mark.parametrize("member_count", [1, 4])
def test_later_calls_do_not_mutate_evaluation(case, member_count):
    model, responses = build_model_and_responses(case)
    likelihood = model.likelihood
    evaluation = likelihood.evaluate(build_points(likelihood, THETA_MULTIPLIERS[:member_count]))
    snapshots = copy_arrays(evaluation)
    snapshots += copy_arrays((evaluation.gradient, evaluation.effects, evaluation))

    likelihood.evaluate(evaluation.point, evaluation)
    likelihood.compute_information(evaluation)
    evaluation.compute_conditional_covariance()
    prepare_start(likelihood, evaluation.point)
    result = minimize(likelihood, evaluation)
    snapshots += copy_arrays(result)
    assess_convergence(likelihood, evaluation, analysis=MixedModelAnalysis(likelihood))
    assess_convergence(likelihood, result.evaluation, 1e-6, hessian=result.hessian)
    minimize(likelihood, result.evaluation, hessian=result.hessian)
    likelihood.replace_design(model.design, responses).evaluate(evaluation.point)

    assert len(snapshots) > 20
    for array, contents in snapshots:
        assert_array_equal(array, contents)


@parametrize_case
def test_later_calls_do_not_mutate_verdict(case):
    model, responses = build_model_and_responses(case)
    estimate = Estimate(model, model.evaluate_likelihood(np.full(len(model.theta_names), 2.0)))
    verdict = assess_estimate(estimate)
    expected, standard_errors = copy.deepcopy(verdict.to_dict()), verdict.optimum.se.copy()
    snapshots = copy_arrays((estimate.evaluation, verdict.optimum.evaluation))
    assert verdict.status == "not_converged"

    assert search_globally(assess_estimate(estimate, tolerance=1e3), 2, False).has_converged
    assert assess_estimate(verdict.optimum, tolerance=1e-4).has_converged
    model.with_response(responses[1]).deviance(verdict.witness)

    np.testing.assert_equal(verdict.to_dict(), expected)
    np.testing.assert_equal(assess_estimate(estimate).to_dict(), expected)
    assert verdict.optimum.se.equals(standard_errors)
    for array, contents in snapshots:
        assert_array_equal(array, contents)

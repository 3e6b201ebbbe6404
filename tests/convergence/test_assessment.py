"""The verdict on plain functions, with no model."""

import numpy as np
import pytest

from convlab.convergence.assessment import assess_convergence
from convlab.optimizers.euclidean import FunctionObjective


def assess_points(function, gradient, points, **options):
    objective = FunctionObjective(function, gradient)
    return assess_convergence(objective, objective.evaluate(np.array(points, float)), **options)


def test_distance_equals_mahalanobis_distance_of_normal_mean():
    precision = np.linalg.inv([[4.0, 1.0], [1.0, 0.5]])
    points = np.array([[0, 0], [0.002, 0.001], [0.2, 0], [3, -5]])
    assessments, optima = assess_points(
        lambda x: 100 + x @ precision @ x, lambda x: 2 * precision @ x, points
    )
    assert [each.status for each in assessments] == ["converged"] * 2 + ["not_converged"] * 2
    expected = np.vecdot(points, points @ precision)
    assert [each.gap for each in assessments] == pytest.approx(expected, rel=1e-4)
    assert [each.one_step_gap for each in assessments] == pytest.approx(expected, rel=1e-4)
    assert optima.evaluation.point == pytest.approx(np.zeros((4, 2)), abs=1e-5)


@pytest.mark.parametrize(("tolerance", "expected"), [(0.01, "not_converged"), (0.1, "converged")])
def test_status_depends_on_tolerance(tolerance, expected):
    (assessment,), _ = assess_points(
        lambda x: x @ x, lambda x: 2 * x, [[0.05]], tolerance=tolerance
    )
    assert assessment.status == expected


def test_stationary_saddle_is_not_converged():
    (assessment,), optimum = assess_points(
        lambda x: (x[0] ** 2 - 1) ** 2, lambda x: 4 * x * (x**2 - 1), [[0.0]]
    )
    assert (assessment.status, assessment.one_step_gap) == ("not_converged", np.inf)
    assert assessment.gap == pytest.approx(1)
    assert abs(optimum.evaluation.point[0, 0]) == pytest.approx(1, abs=1e-5)


def test_ridge_is_unidentified_and_names_its_parameters():
    (assessment,), _ = assess_points(
        lambda x: (x[0] + x[2]) ** 2 + x[1] ** 2,
        lambda x: 2 * np.array([x[0] + x[2], x[1], x[0] + x[2]]),
        [[1, 0, -1]],
    )
    assert (assessment.status, assessment.ridge) == ("unidentified", ("x[0]", "x[2]"))


def test_unbounded_function_has_no_optimum():
    (assessment,), _ = assess_points(lambda x: -x[0], lambda x: -np.ones(1), [[0.0]])
    assert (assessment.status, assessment.gap) == ("no_optimum", np.inf)
    assert "before it could confirm" in assessment.cause

"""The trust-region solver and its parts on plain functions, with no model."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

from convlab.optimizers import hessian
from convlab.optimizers.batch import BatchCollector, replace_members, select_members
from convlab.optimizers.euclidean import FunctionObjective
from convlab.optimizers.objective import QuadraticModel
from convlab.optimizers.quasi_newton import HessianApproximation
from convlab.optimizers.solver import SolverSettings, minimize
from convlab.optimizers.trust_region import compute_newton_decrease, solve_subproblem

ROSENBROCK = FunctionObjective(rosen, rosen_der)


def minimize_from(objective, points, **settings):
    start = objective.evaluate(np.array(points, float))
    return minimize(objective, start, SolverSettings(**settings))


@pytest.mark.parametrize("eigenvalues", [(1, 4), (0, 1), (-1, 2), (-3, -1)])
def test_subproblem_solution_is_no_worse_than_grid_search(eigenvalues):
    gradients = np.array([(0, 0), (0, 0.5), (0.3, -0.2), (5, 5)], float)
    matrix = np.diag(eigenvalues).astype(float)
    angles, radii = np.meshgrid(np.linspace(0, 2 * np.pi, 200), np.linspace(0, 0.97, 50))
    grid = np.column_stack([(radii * np.cos(angles)).ravel(), (radii * np.sin(angles)).ravel()])
    steps = solve_subproblem(QuadraticModel(gradients, np.stack([matrix] * 4)), np.ones(4))
    for gradient, vector, length, decrease in zip(gradients, *steps, strict=True):
        assert length == pytest.approx(np.linalg.norm(vector))
        assert decrease == pytest.approx(-vector @ gradient - vector @ matrix @ vector / 2)
        assert length <= 1.03
        assert -decrease <= (grid @ gradient + grid**2 @ eigenvalues / 2).min() + 1e-12


def test_newton_decrease_is_infinite_unless_hessian_is_finite_and_positive():
    hessians = np.array([np.diag([2.0, 8.0]), np.diag([2.0, -1.0]), np.full((2, 2), np.nan)])
    decrease = compute_newton_decrease(QuadraticModel(np.tile([2.0, 4.0], (3, 1)), hessians))
    assert decrease == pytest.approx([2.0, np.inf, np.inf])


@pytest.mark.parametrize(
    ("stencil", "step", "tolerance"),
    [
        (hessian.FORWARD, 1e-6, 1e-5),
        (hessian.FORWARD_SECOND_ORDER, 1e-4, 1e-7),
        (hessian.CENTRAL, 1e-4, 1e-7),
        (hessian.CENTRAL_EIGHTH_ORDER, 1e-2, 1e-12),
    ],
)
def test_finite_difference_hessian_matches_closed_form(stencil, step, tolerance):
    points = np.random.default_rng(0).normal(size=(3, 4))
    evaluation, steps = ROSENBROCK.evaluate(points), np.full(3, step)
    actual = hessian.compute_hessian(ROSENBROCK, evaluation, stencil=stencil, step=steps)
    expected = np.array([rosen_hess(point) for point in points])
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


def test_hessian_uses_backward_differences_at_edge_of_domain():
    objective = FunctionObjective(lambda x: x[0] ** 4 if x[0] <= 1 else np.inf, lambda x: 4 * x**3)
    actual = hessian.compute_hessian(objective, objective.evaluate(np.array([[1.0], [0.5]])))
    assert actual.ravel() == pytest.approx([12, 3], rel=1e-5)


def test_batch_members_follow_same_iterates_as_alone():
    starts = np.random.default_rng(1).normal(0, 2, (12, 2))
    together = minimize_from(ROSENBROCK, starts)
    assert together.is_converged.all()
    assert together.evaluation.point == pytest.approx(np.ones((12, 2)), abs=1e-5)
    for start, point in zip(starts, together.evaluation.point, strict=True):
        assert np.array_equal(minimize_from(ROSENBROCK, [start]).evaluation.point[0], point)


def test_solver_leaves_saddle_point():
    objective = FunctionObjective(
        lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2,
        lambda x: np.array([2 * x[0], 4 * x[1] * (x[1] ** 2 - 1)]),
    )
    result = minimize_from(objective, [[0, 0]])
    assert result.is_converged[0]
    assert np.abs(result.evaluation.point[0]) == pytest.approx([0, 1], abs=1e-5)


def test_only_selected_members_skip_confirmation():
    objective = FunctionObjective(
        lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2,
        lambda x: np.array([2 * x[0], 4 * x[1] * (x[1] ** 2 - 1)]),
    )
    saddles = objective.evaluate(np.array([[1e-9, 0.0], [-1e-9, 0.0]]))
    inexact = HessianApproximation.from_matrix(np.stack([np.eye(2)] * 2), drift=np.inf)
    settings = SolverSettings(can_skip_confirmation=lambda current: current.point[:, 0] > 0)
    result = minimize(objective, saddles, settings, inexact)
    assert result.is_converged.all()
    assert result.evaluation.value == pytest.approx([1, 0], abs=1e-9)


def test_solver_changes_only_free_coordinates():
    result = minimize_from(ROSENBROCK, [[2, 0]], free_indices=np.array([-1]))
    assert result.is_converged[0]
    assert result.evaluation.point[0] == pytest.approx([2, 4])


def test_solver_reports_failure_after_max_steps():
    trials = []
    result = minimize_from(ROSENBROCK, [[-1.2, 1]], max_steps=3, callback=trials.append)
    assert not result.is_converged[0]
    assert len(trials) == 3


def test_solver_rejects_undefined_trial_points():
    objective = FunctionObjective(
        lambda x: 50 * x[0] - np.log(x[0]) if x[0] > 0 else np.nan, lambda x: 50 - 1 / x
    )
    result = minimize_from(objective, [[3.0]])
    assert result.is_converged[0]
    assert result.evaluation.point[0] == pytest.approx(0.02, rel=1e-4)


def test_replace_members_leaves_its_arguments_unchanged():
    batch, mask = (np.arange(4.0), "shared"), np.array([False, True, False, True])
    replaced = replace_members(batch, mask, select_members((-batch[0], "shared"), mask))
    assert (replaced[0].tolist(), replaced[1]) == ([0, -1, 2, -3], "shared")
    assert batch[0].tolist() == [0, 1, 2, 3]


def test_collector_restores_original_order():
    collector = BatchCollector(3)
    collector.collect(np.array([False, False, True]), np.array([0, 0, 30]))
    collector.collect(np.array([True, True]), np.array([10, 20]))
    assert collector.is_complete
    assert collector.assemble().tolist() == [10, 20, 30]


def test_edge_of_domain_with_small_gradient_is_not_converged():
    objective = FunctionObjective(
        lambda x: 1e-3 * (x[0] - 1) ** 2 if x[0] <= 0 else np.inf, lambda x: 2e-3 * (x - 1)
    )
    assert not minimize_from(objective, [[-1.0]]).is_converged[0]


def test_approximate_hessian_cannot_confirm_saddle_point():
    class ThinObjective(FunctionObjective):
        def approximate_hessian(self, evaluation):
            return np.tile(np.eye(2), (len(evaluation), 1, 1))

    objective = ThinObjective(
        lambda x: x[0] ** 4 - x[0] ** 2 if abs(x[1]) < 1e-7 else np.inf,
        lambda x: np.array([4 * x[0] ** 3 - 2 * x[0], 0.0]),
    )
    assert not minimize_from(objective, [[0, 0]]).is_converged[0]


def test_cholesky_path_agrees_with_eigenvalues(monkeypatch):
    rng = np.random.default_rng(2)
    roots = rng.normal(size=(4, 30, 40))
    hessians = roots @ roots.mT - np.array([0, 0, 20, 0])[:, None, None] * np.eye(30)
    model = QuadraticModel(rng.normal(size=(4, 30)), hessians)
    radius = np.array([100, 0.01, 1, 100])  # interior, on the boundary, indefinite, interior

    def solve():
        return *solve_subproblem(model, radius), compute_newton_decrease(model)

    actual = solve()
    monkeypatch.setattr("convlab.optimizers.trust_region._MIN_CHOLESKY_DIMENSION", 31)
    for values, expected in zip(actual, solve(), strict=True):
        assert values == pytest.approx(expected, rel=1e-8)
    assert np.isinf(actual[-1]).tolist() == [False, False, True, False]

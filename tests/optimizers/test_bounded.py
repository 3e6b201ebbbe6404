"""Tests of the bound-constrained optimizers on plain functions."""

import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
from scipy.optimize import nnls

from convlab.errors import ConvlabError
from convlab.optimizers import BOUNDED, LBFGSB, Bobyqa, NelderMead, Nlminb
from tests.optimizers.objectives import (
    R_ANSWERS,
    compute_anova_theta,
    compute_reml,
    compute_rosenbrock,
    compute_rosenbrock_gradient,
    make_problem,
    record_calls,
)

OPTIMIZERS = [optimizer_class() for optimizer_class in BOUNDED.values()]
all_optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=list(BOUNDED))


def make_least_squares_problem(seed, size):
    """Return a random non-negative least-squares problem and its solution by SciPy's nnls."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(3 * size, size)), 3 * rng.normal(size=3 * size)
    problem = make_problem(
        lambda x: 100 + ((a @ x - b) ** 2).sum(),
        np.ones(size),
        gradient=lambda x: 2 * a.T @ (a @ x - b),
    )
    return problem, nnls(a, b)[0]


@all_optimizers
def test_reml_optimum_is_the_anova_estimate(optimizer):
    outcome = optimizer.minimize(make_problem(compute_reml, [1, 1]))
    assert outcome.claims_success
    assert compute_reml(outcome.x) - compute_reml(compute_anova_theta()) < 1e-4


@all_optimizers
def test_unconstrained_rosenbrock_is_minimized(optimizer):
    outcome = optimizer.minimize(
        make_problem(compute_rosenbrock, [-1.2, 1], -np.inf, compute_rosenbrock_gradient)
    )
    assert compute_rosenbrock(outcome.x) - 1000 < 1e-4


@all_optimizers
@pytest.mark.parametrize("start", [0, 1e-12, 1, 30, -1])
def test_scalar_problem_converges_from_any_start(optimizer, start):
    outcome = optimizer.minimize(make_problem(lambda x: 5 + 50 * (x[0] - 2.345) ** 2, [start]))
    assert outcome.x == pytest.approx([2.345], abs=0.01)


@all_optimizers
@pytest.mark.parametrize("seed", range(5))
def test_iterates_are_feasible_and_start_is_not_mutated(optimizer, seed):
    problem, expected = make_least_squares_problem(seed, 2)
    objective, points = record_calls(problem.objective)
    outcome = optimizer.minimize(make_problem(objective, problem.start))
    assert np.min(points) >= 0
    assert problem.objective(outcome.x) - problem.objective(expected) < 1e-3
    assert any((outcome.x == point).all() for point in points)
    assert (problem.start == 1).all()


@pytest.mark.parametrize("optimizer_class", [LBFGSB, Nlminb])
@pytest.mark.parametrize("gradient", ["exact", "numerical"])
@pytest.mark.parametrize("seed", range(10))
def test_gradient_methods_attain_bounds_exactly(optimizer_class, gradient, seed):
    problem, expected = make_least_squares_problem(seed, 6)
    outcome = optimizer_class(gradient=gradient).minimize(problem)
    assert outcome.claims_success
    assert ((outcome.x == 0) == (expected == 0)).all()
    assert outcome.x == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("optimizer_class", [LBFGSB, Nlminb])
def test_gradient_option_selects_gradient_source(optimizer_class):
    gradient, calls = record_calls(compute_rosenbrock_gradient)
    problem = make_problem(compute_rosenbrock, [2, 2], gradient=gradient)
    optimizer_class(gradient="numerical").minimize(problem)
    assert not calls
    optimizer_class().minimize(problem)
    assert calls


@all_optimizers
@pytest.mark.parametrize("undefined_value", [np.inf, np.nan])
@pytest.mark.parametrize("start", [[1, 1], [1.49, 1.49], [0.2, 1.4]])
def test_non_finite_values_do_not_prevent_convergence(optimizer, undefined_value, start):
    def objective(x):
        return 10 + 20 * ((x - [1.3, 1.2]) ** 2).sum() if x.max() < 1.5 else undefined_value

    assert optimizer.minimize(make_problem(objective, start)).x == pytest.approx(
        [1.3, 1.2], abs=5e-3
    )


@all_optimizers
def test_infinite_start_reports_failure(optimizer):
    outcome = optimizer.minimize(make_problem(lambda x: np.inf, [1, 2]))
    assert not outcome.claims_success
    assert "not finite" in outcome.message
    assert list(outcome.x) == [1, 2]


@all_optimizers
@pytest.mark.parametrize("limit", [1, 2, 7])
def test_evaluation_limit_is_enforced(optimizer, limit):
    objective, points = record_calls(compute_rosenbrock)
    problem = make_problem(objective, [3, 1], gradient=compute_rosenbrock_gradient)
    outcome = replace(optimizer, max_evaluations=limit).minimize(problem)
    assert (outcome.claims_success, outcome.message) == (False, "evaluation limit reached")
    assert len(points) == limit
    assert compute_rosenbrock(outcome.x) <= compute_rosenbrock(problem.start)


@all_optimizers
@pytest.mark.parametrize("error", [KeyboardInterrupt(), ConvlabError("no"), RuntimeError("no")])
@pytest.mark.parametrize("failing_call", [1, 2, 8])
def test_exceptions_propagate(optimizer, error, failing_call):
    def raise_error(x):
        if len(points) >= failing_call:
            raise error
        return compute_rosenbrock(x)

    objective, points = record_calls(raise_error)
    with pytest.raises(type(error)) as raised:
        optimizer.minimize(make_problem(objective, [3, 1]))
    assert raised.value is error
    assert len(points) == failing_call


@all_optimizers
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "many", None, True])
def test_invalid_option_is_named_in_error(optimizer, value):
    for field in fields(optimizer):
        with pytest.raises(ConvlabError, match=f"{optimizer.name}: {field.name} must be"):
            replace(optimizer, **{field.name: value})


@pytest.mark.parametrize(("seed", "size"), [(3, 3), (4, 3), (11, 3), (11, 6)])
def test_simplex_does_not_degenerate_at_bound(seed, size):
    """In each case, nlopt's own bound handling leaves a coordinate at zero incorrectly."""
    problem, expected = make_least_squares_problem(seed, size)
    assert NelderMead().minimize(problem).x == pytest.approx(expected, abs=1e-4)


@all_optimizers
def test_first_evaluation_is_at_start(optimizer):
    objective, points = record_calls(lambda x: x @ x)
    optimizer.minimize(make_problem(objective, [0, 0.3, 2, -4], [0, 0, 1, -np.inf]))
    assert points[0] == pytest.approx([0, 0.3, 2, -4])


def test_nelder_mead_result_matches_lme4():
    outcome = NelderMead().minimize(make_problem(compute_reml, [1, 1]))
    assert outcome.x == pytest.approx(R_ANSWERS["nelder_mead"], abs=1e-4)


def test_nelder_mead_scales_initial_steps_by_standard_errors():
    objective, points = record_calls(lambda x: x @ x)
    standard_errors = np.array([np.nan, 0.003, 4.0, 1e6, np.inf, 0.0])
    problem = replace(
        make_problem(objective, np.zeros(6), -np.inf), standard_errors=standard_errors
    )
    NelderMead(max_evaluations=7).minimize(problem)
    assert np.array(points[1:]) == pytest.approx(np.diag([0.02, 0.0006, 0.8, 2, 2, 0.02]))


def test_nelder_mead_scales_tolerance_by_standard_errors():
    expected, scales = np.array([3e-6, -2e-7]), np.array([1e-6, 1e-7])
    problem = make_problem(lambda x: (((x - expected) / scales) ** 2).sum(), [0, 0], -np.inf)
    outcome = NelderMead().minimize(replace(problem, standard_errors=scales))
    assert outcome.x / scales == pytest.approx(expected / scales, abs=1e-3)


def test_nlminb_reports_false_convergence_on_a_wrong_gradient():
    problem = make_problem(
        compute_rosenbrock, [3, 1], gradient=lambda x: -compute_rosenbrock_gradient(x)
    )
    outcome = Nlminb().minimize(problem)
    assert (outcome.claims_success, outcome.message) == (False, "false convergence")


def test_nlminb_reports_singular_convergence_on_negligible_gradient():
    problem = make_problem(lambda x: 1e12 - 50 * x[0], [1], gradient=lambda x: np.array([-50.0]))
    outcome = Nlminb().minimize(problem)
    assert (outcome.claims_success, outcome.message) == (False, "singular convergence")


def test_nlminb_reports_x_convergence_where_the_minimum_is_zero():
    problem = make_problem(
        lambda x: (x[0] ** 2 - 2) ** 2, [3], gradient=lambda x: 4 * x * (x**2 - 2)
    )
    assert Nlminb().minimize(problem).message == "X-convergence"


def test_nlminb_enforces_iteration_limit():
    outcome = Nlminb(max_iterations=2).minimize(make_problem(compute_rosenbrock, [3, 1]))
    assert (outcome.claims_success, outcome.message) == (False, "iteration limit reached")


@pytest.mark.parametrize(
    ("reference_name", "optimizer", "problem", "extra_count"),
    [
        (
            "nlminb_exact",
            Nlminb(),
            make_problem(compute_rosenbrock, [-1.2, 1], -5, compute_rosenbrock_gradient),
            0,
        ),
        ("nlminb_numerical", Nlminb(), make_problem(compute_reml, [1, 1]), 5),
        ("bobyqa", Bobyqa(), make_problem(compute_reml, [1, 1]), 0),
    ],
)
def test_evaluation_points_match_r(reference_name, optimizer, problem, extra_count):
    """R's nlminb makes `extra_count` final evaluations that do not affect its result."""
    objective, points = record_calls(problem.objective)
    optimizer.minimize(replace(problem, objective=objective))
    expected = np.array(R_ANSWERS[reference_name])
    assert len(expected) - len(points) == extra_count
    assert np.array(points) == pytest.approx(expected[: len(points)], abs=1e-4)


def test_libraries_are_imported_lazily():
    code = "import sys, convlab.optimizers; assert not {'nlopt', 'scipy.optimize'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)

import numpy as np
import pytest

from convlab.convergence.finite_differences import (
    compute_finite_differences,
    compute_richardson_hessian,
    estimate_rounding_noise,
)
from tests.optimizers.objectives import R_ANSWERS, compute_reml, record_calls

WEIGHTS = np.array([0.5, -1.0, 0.8])


def compute_exponential_plus_quadratic(x):
    return np.exp(WEIGHTS[: len(x)] @ x) + x @ x


@pytest.mark.parametrize("x", [[0.7], [0.0, 1.0], [1.0, -0.5, 2.0]])
def test_derivatives_match_closed_form_with_expected_evaluation_count(x):
    x, n = np.array(x), len(x)
    w = WEIGHTS[:n]
    hessian = np.exp(w @ x) * np.outer(w, w) + 2 * np.eye(n)

    function, points = record_calls(compute_exponential_plus_quadratic)
    gradient, estimate = compute_finite_differences(function, x)
    assert gradient == pytest.approx(np.exp(w @ x) * w + 2 * x, abs=1e-7)
    assert estimate.matrix == pytest.approx(hessian, abs=1e-5)
    assert estimate.eigenvalues == pytest.approx(np.linalg.eigvalsh(hessian), abs=1e-5)
    assert estimate.evaluations == len(points) == 2 * n * n + 1

    function, points = record_calls(compute_exponential_plus_quadratic)
    estimate = compute_richardson_hessian(function, x)
    assert estimate.matrix == pytest.approx(hessian, abs=1e-9 if x.all() else 1e-4)
    assert estimate.evaluations == len(points) == 4 * n * (n + 1) + 1


def test_finite_differences_match_lme4():
    gradient, estimate = compute_finite_differences(compute_reml, np.array([1.0, 2.0]))
    assert gradient == pytest.approx(R_ANSWERS["differences"]["gradient"], abs=1e-7)
    assert estimate.matrix == pytest.approx(np.array(R_ANSWERS["differences"]["Hessian"]), abs=1e-4)


def test_richardson_hessian_reproduces_truncation_error_of_numderiv():
    def compute_oscillation(x):
        return np.sin(20 * x).sum() + np.exp(x[0] * x[1] + x[1] * x[2])

    matrix = compute_richardson_hessian(compute_oscillation, np.array([2, -1.5, 0.5])).matrix
    assert matrix == pytest.approx(np.array(R_ANSWERS["richardson"]), abs=1e-9)
    assert abs(matrix[0, 0] - (-400 * np.sin(40) + 2.25 * np.exp(-3.75))) > 1e-5


@pytest.mark.filterwarnings("error")
def test_infinite_value_in_stencil_gives_nan():
    def compute_bounded_quadratic(x):
        return x @ x if x[0] <= 1 else np.inf

    x = np.ones(2)
    assert np.isnan(compute_finite_differences(compute_bounded_quadratic, x)[1].eigenvalues).all()
    assert np.isnan(compute_richardson_hessian(compute_bounded_quadratic, x).eigenvalues).all()
    assert np.isnan(estimate_rounding_noise(compute_bounded_quadratic, x))


@pytest.mark.parametrize("offset", [1e3, 1e6, 1e9])
def test_noise_of_single_rounding_matches_uniform_distribution(offset):
    noise = estimate_rounding_noise(
        lambda x: offset + compute_exponential_plus_quadratic(x),
        np.array([1.0, 0.0, 2.0]),
        points=200,
    )
    assert noise / (np.spacing(offset) / np.sqrt(12)) == pytest.approx(1, abs=0.15)


def test_steep_smooth_function_has_negligible_noise():
    assert estimate_rounding_noise(lambda x: np.log1p(1e6 * x[0] ** 2), np.array([1e-3])) < 1e-15

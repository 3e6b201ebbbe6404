"""The trust-region subproblem: minimization of a quadratic model within a ball."""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.optimizers.batch import replace_members, select_members
from convlab.optimizers.objective import Evaluation, Parametrization, QuadraticModel

_RADIUS_TOLERANCE = 0.03
"""Relative error allowed in the length of a boundary step. The radius is itself only a
heuristic."""
_MAX_ITERATIONS = 20
_MIN_SHIFT = 1e-100
"""Keeps H + λI invertible without changing any step."""
_ZERO_CURVATURE = 1e-9
"""An eigenvalue above minus this is zero but for rounding, as along a ridge."""
_MIN_CHOLESKY_DIMENSION = 24
"""From this dimension, a Cholesky factor for each member costs less than a batch's eigenvalues."""


class Step(NamedTuple):
    """A solution of the subproblem, with the decrease of the quadratic model along it."""

    vector: Matrix
    length: Vector
    predicted_decrease: Vector


def build_quadratic_model[E: Evaluation](
    parametrization: Parametrization[E],
    evaluation: E,
    hessian: Tensor,
    margin: Matrix | float = 1.0,
) -> QuadraticModel:
    """Return the model in steps, with `hessian` increased by `margin` times its error bound.

    The margin prevents finite-difference error from being mistaken for negative curvature.
    """
    increased, error = hessian.copy(), margin * evaluation.hessian_error
    increased.reshape(len(hessian), -1)[:, :: hessian.shape[-1] + 1] += error
    return parametrization.pull_back(evaluation, increased)


def compute_newton_decrease(model: QuadraticModel) -> Vector:
    """Return g'H⁻¹g / 2, or infinity where H has negative curvature or is not finite."""
    is_finite = np.isfinite(model.hessian).all(axis=(1, 2))
    if model.hessian.shape[1] >= _MIN_CHOLESKY_DIMENSION:
        largest = np.abs(model.hessian).sum(axis=2).max(axis=1)
        shifts = _ZERO_CURVATURE + np.spacing(largest)
        decrease = _solve_by_cholesky(model, shifts).predicted_decrease
        return np.where(is_finite & (decrease >= 0), decrease, np.inf)
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_finite[:, None, None], model.hessian, 0))
    eigenvalues += _ZERO_CURVATURE + np.spacing(np.abs(eigenvalues[:, -1:]))
    decrease = (np.vecmat(model.gradient, eigenvectors) ** 2 / eigenvalues).sum(axis=1) / 2
    return np.where(is_finite & (eigenvalues[:, 0] > 0) & (decrease >= 0), decrease, np.inf)


def solve_subproblem(
    model: QuadraticModel, radius: Vector, free_indices: Indices | None = None
) -> Step:
    """Minimize a finite `model` over steps no longer than `radius` (Moré and Sorensen, 1983).

    The solution is −(H + λI)⁻¹g for the least λ ≥ 0 that makes H + λI positive semidefinite and the
    step short enough. Entries of the step that are not among `free_indices` are zero.
    """
    if free_indices is not None:
        hessian = model.hessian[:, free_indices[:, None], free_indices]
        step = solve_subproblem(QuadraticModel(model.gradient[:, free_indices], hessian), radius)
        vector = np.zeros(model.gradient.shape)
        vector[:, free_indices] = step.vector
        return step._replace(vector=vector)

    if model.hessian.shape[1] < _MIN_CHOLESKY_DIMENSION:
        return _solve_by_eigenvalues(model, radius)
    step = _solve_by_cholesky(model, np.zeros(len(radius)))
    if not (needs_shift := ~(step.length <= radius)).any():
        return step
    shifted = _solve_by_eigenvalues(*select_members((model, radius), needs_shift))
    return replace_members(step, needs_shift, shifted)


def _solve_by_cholesky(model: QuadraticModel, shifts: Vector) -> Step:
    """Return the Newton step for H + `shifts` × I, or NaN where that is not positive definite."""
    from scipy.linalg.lapack import dposv

    vector, identity = np.empty(model.gradient.shape), np.eye(model.gradient.shape[1])
    for out, gradient, hessian, shift in zip(vector, *model, shifts, strict=True):
        _, solution, status = dposv(hessian + shift * identity, -gradient)
        out[:] = np.nan if status else solution
    return Step(vector, np.sqrt(np.vecdot(vector, vector)), np.vecdot(model.gradient, vector) / -2)


def _solve_by_eigenvalues(model: QuadraticModel, radius: Vector) -> Step:
    eigenvalues, eigenvectors = np.linalg.eigh(model.hessian)
    gradient = np.vecmat(model.gradient, eigenvectors)
    shifted = eigenvalues - np.minimum(eigenvalues[:, :1], 0)
    # Newton's method on the secular equation 1/|x(λ)| = 1/radius rises monotonically to its root
    # from this lower bound, at which no single component of x is longer than the radius.
    shift = (np.abs(gradient) / radius[:, None] - shifted).max(axis=1, initial=_MIN_SHIFT)
    for _ in range(_MAX_ITERATIONS):
        diagonal = shifted + shift[:, None]
        vector = -gradient / diagonal
        length = np.sqrt(np.vecdot(vector, vector))
        is_too_long = length > (1 + _RADIUS_TOLERANCE) * radius
        if not is_too_long.any():
            break
        derivative = np.where(is_too_long, np.vecdot(vector, vector / diagonal), np.inf)
        shift = shift + (length / radius - 1) * length**2 / derivative

    # The hard case: the gradient is orthogonal to the direction of negative curvature, as at a
    # saddle point. The step is extended along that direction to the boundary of the region.
    is_hard_case = (eigenvalues[:, 0] < 0) & (length < (1 - _RADIUS_TOLERANCE) * radius)
    if is_hard_case.any():
        extended = np.sqrt(np.abs(radius**2 - length**2 + vector[:, 0] ** 2))
        vector[:, 0] = np.where(is_hard_case, np.copysign(extended, vector[:, 0]), vector[:, 0])
        length = np.where(is_hard_case, radius, length)
    decrease = -np.vecdot(vector, gradient + eigenvalues * vector / 2)
    return Step(np.matvec(eigenvectors, vector), length, decrease)

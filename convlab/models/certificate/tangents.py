"""Affine upper bounds on 1/r², at finite and at infinite variances: steps 1 and 5 of the proof."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from convlab.arrays import EPSILON, Matrix, Tensor, Vector
from convlab.covariance.evaluation import SpectralParameters
from convlab.linalg.dense import compute_schur_complement
from convlab.linalg.precision import DOUBLE
from convlab.models.level_information import compute_max_information
from convlab.models.likelihood.gaussian import GaussianEvaluation, GaussianLikelihood

ORTHOGONALITY_TOLERANCE = 1e-12
"""The cosine below which a vector counts as orthogonal to a column of X or Z."""
ERROR_SAFETY_FACTOR = 4.0
"""Multiplies the likelihood's error bounds, which are approximate."""
_MIN_RELATIVE_RIDGE = 1e-12
"""Keeps the preconditioner factorizable if columns are dependent."""
_MIN_RELATIVE_STEP = 1e-14
"""A shorter search direction is rounding error, and need not lie in the span of the columns."""
_MAX_ITERATION_COUNT = 40
"""Two or three suffice, and a few more for each nearly dependent combination of columns."""


class Tangents(NamedTuple):
    """A batch of bounds ν log r²(Σ) ≥ `value` − ν log(1 + ⟨`slope`, Σ − `origin`⟩)."""

    value: Vector
    value_error: Vector
    origin: Tensor
    slope: Tensor
    slope_error: Tensor
    """A bound on the absolute error of each entry of `slope`."""

    def compute_bound(self, covariances: np.ndarray, df: float) -> np.ndarray:
        """Return the bounds at `covariances`, which are broadcast against the tangents."""
        change = covariances - self.origin
        increase = (self.slope * change + self.slope_error * np.abs(change)).sum(axis=(-2, -1))
        return self.value - df * np.log1p(increase)


def sum_residual_products(evaluation: GaussianEvaluation) -> Tensor:
    """Return the sum over levels of u u' / r², for the spherical effects u."""
    modes = np.ascontiguousarray(evaluation.orthonormal_modes[:, -1:])
    return evaluation.likelihood.random.symbolic.sum_level_products(modes, modes)


def compute_tangents(evaluation: GaussianEvaluation, products: Tensor) -> Tangents:
    """Return the tangents at a finite `evaluation`, given its `sum_residual_products`."""
    likelihood, point = evaluation.likelihood, evaluation.point
    inverse_factor = point.eigenvectors / point.singular_values[:, None, :]
    slope = inverse_factor @ products @ inverse_factor.mT
    norms = np.sqrt(np.abs(slope.diagonal(axis1=1, axis2=2)))
    relative_error = ERROR_SAFETY_FACTOR * (evaluation.gradient_error + EPSILON)
    return Tangents(
        likelihood.df * np.log(evaluation.penalized_squares),
        ERROR_SAFETY_FACTOR * evaluation.value_error,
        point.factor @ point.factor.mT,
        slope,
        relative_error[:, None, None] * norms[:, :, None] * norms[:, None, :],
    )


def _choose_ridge(sum_of_squares: Vector | float) -> Vector | float:
    """Return a ridge above the rounding error of a whitened column's `sum_of_squares`."""
    return sum_of_squares * (_MIN_RELATIVE_RIDGE + ERROR_SAFETY_FACTOR * EPSILON * sum_of_squares)


class LimitTangentSolver:
    """Computes tangents where some variances are infinite, for one response of `likelihood`.

    The vector x is the residual of a penalized least-squares fit in which the terms with infinite
    variances have no penalty. It is found by conjugate gradients on the rows, preconditioned by
    the same fit with a tiny penalty on those terms.
    """

    def __init__(self, likelihood: GaussianLikelihood, response_index: int) -> None:
        self._likelihood, self._response_index = likelihood, response_index
        self.max_information = compute_max_information(likelihood)

    @cached_property
    def _weighted_rows(self) -> tuple[Matrix, Matrix, Vector]:
        """The values of Z, the columns of X and the least-squares residual, all times √weight."""
        likelihood, index = self._likelihood, self._response_index
        design, weights = likelihood.select_design(index), likelihood.observations.total_weights
        values = likelihood.random.compute_values()
        fixed = likelihood.fixed_basis.transform_columns(design.fixed)
        response = design.response if design.offset is None else design.response - design.offset
        residual = response - likelihood.least_squares[index] @ fixed
        if weights is not None:
            for array in values, fixed, residual:
                array *= np.sqrt(weights)
        return values, fixed, residual

    def compute_tangents(self, points: SpectralParameters) -> Tangents:
        """Return tangents that do not depend on the infinite variances of `points`.

        A tangent's value is −inf if no x was found that is orthogonal to those terms' columns.
        """
        likelihood, (_, _, response) = self._likelihood, self._weighted_rows
        x, products, is_orthogonal = self._compute_residuals(points)
        squares, is_finite = np.vecdot(x, x), np.isfinite(points.singular_values)
        norm_product = np.sqrt(squares * (response @ response))
        overlap = x @ response - ORTHOGONALITY_TOLERANCE * norm_product
        is_valid = is_orthogonal & (overlap > 0)
        value = np.where(is_valid, likelihood.df * np.log(overlap**2 / squares), -np.inf)
        is_kept = is_finite[:, :, None] & is_finite[:, None, :] & is_valid[:, None, None]
        slope = np.where(is_kept, products / squares[:, None, None], 0.0)
        error = np.full(len(x), ERROR_SAFETY_FACTOR * ORTHOGONALITY_TOLERANCE * likelihood.df)
        slope_error = ORTHOGONALITY_TOLERANCE * np.abs(slope)
        return Tangents(value, error, np.zeros(slope.shape), slope, slope_error)

    def _compute_residuals(self, points: SpectralParameters) -> tuple[Matrix, Tensor, np.ndarray]:
        """Return each x, the sum over levels of (Z'x)(Z'x)', and whether x is orthogonal."""
        likelihood, (values, fixed, response) = self._likelihood, self._weighted_rows
        symbolic, row_count = likelihood.random.symbolic, likelihood.observation_count
        is_infinite = np.isinf(points.singular_values)
        largest_sds = _choose_ridge(np.maximum(self.max_information, 1.0)) ** -0.5
        sds = np.minimum(points.singular_values, largest_sds)
        penalty = np.eye(sds.shape[1]) * ~is_infinite[:, None, :]

        random_products, mixed, dense = likelihood.get_cross_products(DOUBLE)
        factor = points._replace(singular_values=sds).factor
        factorization = likelihood.random.solver.factorize(random_products, factor)
        fixed_z = factorization.substitute_forward(mixed[:1])[:, :-1].copy()
        gram = dense[:1, :-1, :-1] + _choose_ridge(row_count) * np.eye(len(fixed))
        schur_complement = compute_schur_complement(gram, fixed_z)

        # The residual and the search direction are stacked as (rows, penalized spherical effects).
        residual = np.zeros((len(sds), len(response) + symbolic.column_count))
        x, shifts = np.split(residual, [len(response)], axis=1)
        x[:], previous = response, np.zeros(residual.shape)
        for iteration in range(_MAX_ITERATION_COUNT + 1):
            projections = symbolic.project_vectors(values, x[:, None])
            fixed_projections = x @ fixed.T
            products = symbolic.sum_level_products(projections, projections)
            limit = ORTHOGONALITY_TOLERANCE**2 * np.vecdot(x, x)
            is_small = products.diagonal(axis1=1, axis2=2) <= limit[:, None] * self.max_information
            is_orthogonal = (is_small | ~is_infinite).all(axis=1)
            is_orthogonal &= np.vecdot(fixed_projections, fixed_projections) <= limit * row_count
            is_active = ~is_orthogonal | (iteration == 0)
            if iteration == _MAX_ITERATION_COUNT or not is_active.any():
                break

            z = factorization.substitute_forward(projections, shifts[:, None])[:, 0]
            reduced = fixed_projections - np.matvec(fixed_z, z)
            fixed_step = np.linalg.solve(schur_complement, reduced[..., None])[..., 0]
            step = factorization.substitute_backward((z - np.vecmat(fixed_step, fixed_z))[:, None])
            fitted = fixed_step @ fixed
            symbolic.add_effects(values, symbolic.apply_factor(factor, step)[:, 0], fitted)
            direction = np.hstack([fitted, symbolic.apply_factor(penalty, step)[:, 0]])
            direction -= np.vecdot(direction, previous)[:, None] * previous
            norms = np.linalg.norm(direction, axis=1)
            is_active &= norms > _MIN_RELATIVE_STEP * np.linalg.norm(x, axis=1)
            previous = direction / np.where(is_active, norms, np.inf)[:, None]
            residual -= np.vecdot(residual, previous)[:, None] * previous
        return x, products, is_orthogonal

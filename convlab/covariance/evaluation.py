"""Points and gradients of a function of a block-diagonal covariance matrix."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.optimizers.objective import Evaluation

ZERO_SINGULAR_VALUE = 1e-30
"""Represents a zero singular value, so that ∂deviance/∂Σ can be found by dividing by it."""
SNAP_THRESHOLD = 1e-4
"""After a step, a singular value below this fraction of its natural scale is set to zero. If that
is wrong, the gradient in Σ shows it."""


class SpectralParameters(NamedTuple):
    """A batch of points: Σ = U diag(s)² U', block-diagonal over terms, and the other parameters."""

    eigenvectors: Tensor
    """(B, k, k) U."""
    singular_values: Matrix
    """(B, k) s, in descending order within each correlated block."""
    unconstrained: Matrix
    """(B, r) parameters that have no constraints, such as fixed effects."""
    correlations: Matrix | None = None
    """(B, c) in a constrained model, the correlation parameters among θ. A singular Σ may not
    determine them."""

    @property
    def factor(self) -> Tensor:
        """The square root Λ = U diag(s) of Σ."""
        return self.eigenvectors * self.singular_values[:, None, :]


class CovariancePattern(NamedTuple):
    """The entries of Σ's lower triangle that can be nonzero."""

    rows: Indices
    columns: Indices
    level_counts: Vector
    """For each row of Σ, the number of independent draws from it in the data."""

    def restrict(self, matrices: Tensor, ridge: float = 0.0) -> Tensor:
        """Return the entries of symmetric `matrices` that are in the pattern, plus `ridge` × I."""
        rows, columns, restricted = self.rows, self.columns, np.zeros(matrices.shape)
        entries = matrices[:, rows, columns] + ridge * (rows == columns)
        restricted[:, rows, columns] = restricted[:, columns, rows] = entries
        return restricted


class ScoreTerms(NamedTuple):
    """The gradient of a deviance. With G = ∂deviance/∂Σ, Λ'GΛ = `trace_term` − `quadratic_term`.

    Both terms are kept because each has full relative accuracy as a singular value tends to zero.
    """

    trace_term: Tensor
    """(B, k, k) the effective degrees of freedom of the effects, summed over levels."""
    quadratic_term: Tensor
    """(B, k, k) the outer products of the spherical effects, summed over levels."""
    unconstrained: Matrix
    """(B, r) the gradient in the unconstrained parameters."""


class Basis(NamedTuple):
    """A batch of invertible matrices, with their inverses."""

    matrix: Tensor
    inverse: Tensor


class TangentFrame(NamedTuple):
    """The coordinates of a constrained Σ, at a batch of points."""

    retractions: tuple[Any, ...]
    """Each block's result of `CovarianceStructure.build_retraction`."""
    directions: Tensor
    """(B, d, k, k) the orthogonal changes in τ⁻¹U'ΣUτ⁻¹ for a unit of each coordinate."""
    squared_norms: Matrix
    """(B, d) their squared Frobenius norms."""


class StepDerivatives(NamedTuple):
    """The first and second derivatives of a step in Σ, at a batch of points."""

    jacobian: Tensor
    """(B, coordinates, steps) the derivative of the coordinates of Σ."""
    curvature: Tensor
    """(B, steps, steps) the part of the objective's Hessian in steps that its gradient causes."""


class CovarianceCoordinates(Protocol):
    """What an evaluation needs from its parametrization."""

    is_constrained: bool
    coordinate_level_counts: Vector

    def build_frame(self, evaluation: SpectralEvaluation) -> TangentFrame:
        """Return the coordinates at `evaluation`, if `is_constrained`."""

    def differentiate_step(self, evaluation: SpectralEvaluation) -> StepDerivatives:
        """Return the derivatives of a step from `evaluation`."""


class SpectralEvaluation(Evaluation, ABC):
    """An evaluation at `SpectralParameters`, and the coordinates that it defines.

    The first coordinates are x_ij, one for each entry i ≥ j of the pattern. Each is a change of
    τ_i τ_j x_ij (E_ij + E_ji) in U'ΣU, where τ is `natural_scales` and E_ij has a single 1, at
    (i, j). A diagonal entry therefore changes by 2τ_i² x_ii. The other coordinates are changes in
    the unconstrained parameters along the columns of `unconstrained_basis`.

    If a structure constrains the entries of Σ, the directions of `frame` replace those entries.
    """

    point: SpectralParameters
    plateau_description: ClassVar[str]
    """The phrase of `describe_boundary` for a member with `is_on_plateau`."""

    @property
    @abstractmethod
    def pattern(self) -> CovariancePattern:
        """The free entries of Σ."""

    @property
    @abstractmethod
    def parametrization(self) -> CovarianceCoordinates:
        """The parametrization that defines the coordinates."""

    @cached_property
    def frame(self) -> TangentFrame:
        """The coordinates of a constrained Σ."""
        return self.parametrization.build_frame(self)

    @cached_property
    def step_derivatives(self) -> StepDerivatives:
        """The solver and the verdict share these, for every Hessian at this point."""
        return self.parametrization.differentiate_step(self)

    @property
    @abstractmethod
    def score_terms(self) -> ScoreTerms:
        """The exact gradient."""

    @property
    def unconstrained_basis(self) -> Basis:
        """(B, r, r) the change in the unconstrained parameters for a unit of each coordinate."""
        count, size = self.point.unconstrained.shape
        identity = np.broadcast_to(np.eye(size), (count, size, size))
        return Basis(identity, identity)

    @cached_property
    def covariance_gradient(self) -> Tensor:
        """(B, k, k) U'GU."""
        terms, singular_values = self.score_terms, self.point.singular_values
        products = singular_values[:, :, None] * singular_values[:, None, :]
        return (terms.trace_term - terms.quadratic_term) / products

    @cached_property
    def natural_scales(self) -> Matrix:
        """(B, k) τ = √(s² + the sampling variance of one level's effect), for each eigenvector.

        The deviance depends on s through s/τ. A level with sampling variance v contributes
        s²/(s² + v) to the trace term, so the mean contribution divided by s² is 1/τ². Without
        information on an eigenvector τ would be infinite, so τ² is capped at the total variance,
        1 + tr Σ.
        """
        variances = self.point.singular_values**2
        trace_term = self.score_terms.trace_term.diagonal(axis1=1, axis2=2)
        precisions = trace_term / (self.pattern.level_counts * variances)
        return np.fmax(precisions, 1 / (1 + variances.sum(axis=1, keepdims=True))) ** -0.5

    @property
    def scale_products(self) -> Tensor:
        """(B, k, k) τ_i τ_j."""
        return self.natural_scales[:, :, None] * self.natural_scales[:, None, :]

    @property
    def scaled_gradient(self) -> Tensor:
        """(B, k, k) the derivative in the scaled covariance τ⁻¹U'ΣUτ⁻¹."""
        return self.covariance_gradient * self.scale_products

    @property
    def spherical_directions(self) -> Tensor:
        """(B, d, k, k) the D for which each direction of `frame` changes Σ by ΛDΛ'."""
        ratios = self.natural_scales / self.point.singular_values
        return self.frame.directions * (ratios[:, :, None] * ratios[:, None, :])[:, None]

    @cached_property
    def entry_scales(self) -> Matrix:
        """(B, entries) τ_i τ_j for each entry of the pattern."""
        rows, columns, _ = self.pattern
        return self.natural_scales[:, rows] * self.natural_scales[:, columns]

    @cached_property
    def gradient(self) -> Matrix:  # type: ignore[override]
        """(B, d) the gradient in the coordinates."""
        return self.scale_gradient(self.covariance_gradient, self.score_terms.unconstrained)

    def replace_gradient(self, gradient: Matrix) -> Self:
        """Return a copy with another `gradient` in the same coordinates, for a quadratic model."""
        rows, columns, _ = self.pattern
        if self.parametrization.is_constrained:
            _, directions, squared_norms = self.frame
            weights = (gradient - self.gradient)[:, : directions.shape[1]] / squared_norms
            change = np.einsum("ba,baij->bij", weights, directions) / self.scale_products
            covariance_gradient = self.covariance_gradient + change
        else:
            covariance_gradient = np.zeros(self.point.eigenvectors.shape)
            entries = gradient[:, : len(rows)] / (2 * self.entry_scales)
            covariance_gradient[:, rows, columns] = covariance_gradient[:, columns, rows] = entries
        other = copy.copy(self)
        vars(other).update(gradient=gradient, covariance_gradient=covariance_gradient)
        vars(other).pop("step_derivatives", None)
        return other

    def scale_gradient(self, covariance_gradient: Tensor, unconstrained_gradient: Matrix) -> Matrix:
        """Convert a gradient in U'ΣU and the unconstrained parameters to these coordinates."""
        rows, columns, _ = self.pattern
        if self.parametrization.is_constrained:
            scaled = covariance_gradient * self.scale_products
            entries = np.einsum("...aij,...ij->...a", self.frame.directions, scaled)
        else:
            entries = 2 * self.entry_scales * covariance_gradient[:, rows, columns]
        if not unconstrained_gradient.size:
            return entries
        others = np.vecmat(unconstrained_gradient, self.unconstrained_basis.matrix)
        return np.concatenate([entries, others], axis=1)

    @property
    def spherical_entry_scales(self) -> Matrix:
        """(B, entries) each coordinate as a multiple of the change Λ(E_ij + E_ji)Λ' in Σ."""
        rows, columns, _ = self.pattern
        singular_values = self.point.singular_values
        return self.entry_scales / (singular_values[:, rows] * singular_values[:, columns])

    @property
    def hessian_error(self) -> Matrix:
        """Return the base error times the level count in Σ's coordinates, and 0 in the others.

        A second derivative in Σ is a difference of terms of the order of the level count, so its
        error does not shrink with its value. The other coordinates are assumed to have no such
        cancellation. Their error is then relative, and cannot change the sign of the curvature.
        """
        level_counts = self.parametrization.coordinate_level_counts
        sizes = np.zeros(self.gradient.shape[1])
        sizes[: len(level_counts)] = level_counts
        return super().hessian_error * sizes

    @property
    def location_error(self) -> Vector:
        """Return the base error times the square root of the largest level count.

        The standard error of a coordinate of Σ is inversely proportional to that square root.
        """
        return super().location_error * self.pattern.level_counts.max() ** 0.5

"""Structures Σ = DRD, for a diagonal matrix D of SDs and R from a family of correlations.

θ holds the SDs and then the parameters of R, as in lme4. Steps reach every bound smoothly:

- A parameter of R is the cosine of an angle, scaled to its range, and steps change the angle.
- A common SD changes linearly, as its sign has no effect.
- One of several SDs cannot change sign, so it follows the hyperbola √(t² + c²) − c in a step t.

On a bound the gradient in a step is zero, and the curvature has the sign of the derivative towards
the interior. Some parameters may then have no effect on Σ, as ρ has none at Σ = 0, although they
determine that derivative. `undetermined` chooses them, so that any direction of descent appears.
"""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.correlation import build_correlation
from convlab.covariance.evaluation import SNAP_THRESHOLD, ZERO_SINGULAR_VALUE
from convlab.covariance.structure import CovarianceStructure, Eigenbasis
from convlab.covariance.undetermined import choose_equivalent_parameters, find_descent_from_zero

_ROUNDING_THRESHOLD = 1e-12
"""An SD below this fraction of the largest is the rounding error of a zero."""
_HYPERBOLA_WIDTH = 0.25
"""c, relative to the SD's unit or to the largest SD. Beyond a few times c, steps are linear."""
_MIN_TANGENT_SD = 1e-3
"""Tangents are taken where each SD is at least this many units, because they vanish with it."""


class Retraction(NamedTuple):
    """The map from steps to a `ScaledCorrelation`: a batch of points, and the unit of each step."""

    sds: Matrix
    """(B, n) the SDs among θ."""
    parameters: Matrix
    """(B, m) those of R."""
    sd_basis: Tensor
    """(B, k, n) maps `sds` to the diagonal of D."""
    sd_units: Matrix
    widths: Matrix
    """(B, n) c."""
    sensitivities: Matrix
    """(B, m) the change in the scaled Σ for a unit change in each parameter of R, at least 1."""
    scaling: Tensor
    """(B, k, k) τ⁻¹U', which maps Σ to the scaled covariance."""
    matrix: Tensor
    """(B, k, k) R."""
    angles: Matrix
    angle_units: Matrix
    """(B, m) the change in each of `angles` that moves the scaled Σ by about 1."""


class ScaledCorrelation(CovarianceStructure):
    """The structure `name`, one of `correlation.CORRELATIONS`.

    Parameters
    ----------
    name, size
        The structure, and the number of columns.
    is_observed
        Whether each column is nonzero in some row. One that is not only marks a gap between
        visits, and has no SD of its own.

    Attributes
    ----------
    correlation
        The family of R.
    sd_count
        The number of SDs in θ.
    """

    def __init__(self, name: str, size: int, is_observed: Mask | None = None) -> None:
        self.correlation, self.is_homogeneous = build_correlation(name, size)
        self.name, self.whitening = name, "scalar" if self.is_homogeneous else "diagonal"
        self.correlation_count = self.correlation.parameter_count
        self.is_correlated = self.correlation_count > 0
        super().__init__(size)
        has_sd = np.ones(size, bool) if is_observed is None else is_observed.copy()
        has_sd[0], has_sd[1:] = True, has_sd[1:] & (not self.is_homogeneous)
        self._sd_rows = np.flatnonzero(has_sd)
        self.sd_count = len(self._sd_rows)
        self.sd_basis = np.eye(self.sd_count)[has_sd.cumsum() - 1]

    def summarize_parameters(self) -> tuple[Indices, Indices]:
        rows, columns = self.correlation.rows, self.correlation.columns
        return np.append(self._sd_rows, rows), np.append(self._sd_rows, columns)

    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        sds = ["*"] if self.is_homogeneous else [labels[row] for row in self._sd_rows.tolist()]
        return sds + self.correlation.name_parameters(labels)

    @cached_property
    def lower_bounds(self) -> Vector:  # type: ignore[override]
        return np.append(np.zeros(self.sd_count), self.correlation.lower_bounds)

    @cached_property
    def upper_bounds(self) -> Vector:  # type: ignore[override]
        return np.append(np.full(self.sd_count, np.inf), self.correlation.upper_bounds)

    def _split_parameters(self, theta: Matrix) -> tuple[Matrix, Matrix]:
        """Return the diagonal of D and the parameters of R, at the nearest θ within the bounds."""
        sds, parameters = np.abs(theta[..., : self.sd_count]), theta[..., self.sd_count :]
        return sds @ self.sd_basis.T, self.correlation.clip_parameters(parameters)

    def build_factor(self, theta: Matrix) -> Tensor:
        sds, parameters = self._split_parameters(theta)
        return sds[..., None] * self.correlation.build_factor(parameters)

    def extract_sds(self, factor: Tensor) -> Matrix:
        """Return the SDs among θ, for a square root of Σ."""
        variances = np.vecdot(factor, factor)
        if self.is_homogeneous:
            return np.sqrt(variances.sum(axis=-1, keepdims=True) / self.size)
        sds = np.sqrt(variances[..., self._sd_rows])
        return sds * (sds > _ROUNDING_THRESHOLD * sds.max(axis=-1, keepdims=True))

    def extract_parameters(self, factor: Tensor, correlations: Matrix | None = None) -> Matrix:
        """`correlations` are the parameters of R, which Σ need not determine, if they are known."""
        sds = self.extract_sds(factor)
        if correlations is None:
            norms = np.sqrt(np.vecdot(factor, factor))[..., None]
            is_zero = norms <= _ROUNDING_THRESHOLD * norms.max(axis=-2, keepdims=True)
            rows = factor / np.where(is_zero, np.inf, norms)
            matrix = rows @ rows.mT + is_zero * np.eye(self.size)
            correlations = self.correlation.extract_parameters(matrix)
        return np.concatenate([sds, correlations], axis=-1)

    def report_parameters(self, factor: Tensor, correlations: Matrix | None = None) -> Matrix:
        sds, parameters = np.split(
            self.extract_parameters(factor, correlations), [self.sd_count], -1
        )
        matrix = self.correlation.build_matrix(self.correlation.clip_parameters(parameters))
        values = matrix[..., self.correlation.rows, self.correlation.columns]
        is_defined = np.count_nonzero(sds @ self.sd_basis.T, axis=-1, keepdims=True) > 1
        return np.concatenate([sds, np.where(is_defined, values, np.nan)], axis=-1)

    def differentiate_covariance(self, theta: Matrix) -> Tensor:
        """Return ∂Σ/∂θ, as (..., parameters, k, k)."""
        sds, parameters = self._split_parameters(theta)
        derivatives = self.correlation.differentiate_matrix(parameters)
        basis = self.sd_basis * np.where(theta[..., None, : self.sd_count] < 0, -1.0, 1.0)
        return _apply_product_rule(
            basis, sds, self.correlation.build_matrix(parameters), derivatives
        )

    def compute_gradient(
        self, theta: Matrix, covariance_gradient: Tensor, factor_gradient: Tensor
    ) -> Matrix:
        derivatives = self.differentiate_covariance(theta)
        return np.einsum("...aij,...ij->...a", derivatives, covariance_gradient)

    def select_zero_axes(self, is_negligible: Mask) -> Mask:
        """Steps already end exactly on a bound, so no singular value is changed afterwards."""
        return np.zeros_like(is_negligible)

    def build_retraction(self, basis: Eigenbasis) -> Retraction:
        eigenvectors, singular_values, scales, gradient, parameters = basis
        factor = eigenvectors * (singular_values * (singular_values > ZERO_SINGULAR_VALUE))[:, None]
        theta = self.extract_parameters(factor, parameters)
        sds, parameters = theta[:, : self.sd_count], theta[:, self.sd_count :]
        sd_basis = self.sd_basis[None].repeat(len(theta), axis=0)
        scaling = eigenvectors.mT / scales[:, :, None]
        column_units = np.vecdot(scaling.mT, scaling.mT) ** -0.5
        is_bound = (theta <= self.lower_bounds) | (theta >= self.upper_bounds)
        for member in set(is_bound.nonzero()[0].tolist()) if self.is_correlated else ():
            if gradient is None or not np.isfinite(gradient[member]).all():
                continue
            own = scaling[member].T @ gradient[member] @ scaling[member]
            if sds[member].any():
                arguments = self.sd_basis @ sds[member], parameters[member], own
                parameters[member] = choose_equivalent_parameters(self.correlation, *arguments)
            else:
                units = None if self.is_homogeneous else column_units[member]
                sd_basis[member] = 0.0
                sd_basis[member, :, 0], parameters[member] = find_descent_from_zero(
                    self.correlation, parameters[member], own, units
                )

        matrix = self.correlation.build_matrix(parameters)
        ray = scaling * sd_basis[:, None, :, 0]
        sd_units = np.vecdot(ray @ matrix, ray).max(axis=1, keepdims=True) ** -0.5
        widths = np.zeros(sds.shape)
        if not self.is_homogeneous:
            own_units = column_units[:, self._sd_rows]
            sd_units = np.where(sds.any(axis=1, keepdims=True), own_units, sd_units)
            largest = (sds / sd_units).max(axis=1, keepdims=True)
            widths = _HYPERBOLA_WIDTH * sd_units * np.minimum(largest, 1.0)
        scaled = (scaling * np.matvec(sd_basis, sds)[:, None, :])[:, None]
        changes = scaled @ self.correlation.approximate_derivatives(parameters) @ scaled.mT
        sensitivities = np.maximum(np.abs(changes).max(axis=(2, 3), initial=0.0), 1.0)
        angles = self.correlation.convert_to_angles(parameters)
        sizes = sensitivities * self.correlation.half_widths
        angle_units = 1 / (sizes * np.sin(angles) + np.sqrt(sizes))
        units = sd_basis, sd_units, widths, sensitivities
        return Retraction(sds, parameters, *units, scaling, matrix, angles, angle_units)

    def build_tangents(self, retraction: Retraction) -> Tensor:
        sds = np.hypot(retraction.sds, _MIN_TANGENT_SD * retraction.sd_units) @ self.sd_basis.T
        spanning = self.correlation.span_tangents(retraction.parameters)
        tangents = _apply_product_rule(self.sd_basis, sds, retraction.matrix, spanning)
        return retraction.scaling[:, None] @ tangents @ retraction.scaling[:, None].mT

    def measure_bound_distances(
        self, retraction: Retraction, theta: Matrix
    ) -> tuple[Matrix, Matrix]:
        """Return the distance of `theta` from its nearer bounds, and those bounds.

        A distance is on the scale of a singular value, relative to its natural scale.
        """
        sds, parameters = theta[:, : self.sd_count], theta[:, self.sd_count :]
        lower, upper = self.correlation.lower_bounds, self.correlation.upper_bounds
        bounds = np.where(parameters - lower < upper - parameters, lower, upper)
        distances = np.sqrt(np.abs(parameters - bounds) * retraction.sensitivities)
        distances = np.concatenate([sds / retraction.sd_units, distances], axis=1)
        return distances, np.concatenate([0 * sds, bounds], axis=1)

    def move_parameters(self, retraction: Retraction, step: Matrix) -> Matrix:
        """Return θ after `step`. A parameter that ends next to a bound is set to it."""
        sds, widths = retraction.sds, retraction.widths
        t = np.sqrt(sds * (sds + 2 * widths)) + retraction.sd_units * step[:, : self.sd_count]
        sds = t * t / np.maximum(np.hypot(t, widths) + widths, sys.float_info.min)
        angles = retraction.angles + retraction.angle_units * step[:, self.sd_count :]
        parameters = self.correlation.convert_from_angles(angles)
        theta = np.concatenate(
            [np.matvec(retraction.sd_basis, sds)[:, self._sd_rows], parameters], 1
        )
        distances, bounds = self.measure_bound_distances(retraction, theta)
        # The deviance is linear in one of several SDs, so it resolves far smaller values.
        if not self.is_homogeneous:
            relative_sds = distances[:, : self.sd_count]
            largest = np.minimum(relative_sds.max(axis=1, keepdims=True), 1.0)
            distances[:, : self.sd_count] = np.sqrt(relative_sds * largest)
        return np.where(distances < SNAP_THRESHOLD, bounds, theta)

    def apply_step(self, basis: Retraction, step: Matrix) -> Tensor:
        return self.build_factor(self.move_parameters(basis, step))

    def differentiate_covariance_step(
        self, retraction: Retraction, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        sds, _, sd_basis, sd_units, widths, _, scaling, matrix, angles, units = retraction
        radii = np.where(widths > 0, sds + widths, 1.0)
        slopes = sd_units * np.where(widths > 0, np.sqrt(sds * (sds + 2 * widths)) / radii, 1.0)
        basis, diagonal = sd_basis * slopes[:, None, :], np.matvec(sd_basis, sds)
        derivatives = self.correlation.differentiate_in_angles(angles) * units[:, :, None, None]
        jacobian = _apply_product_rule(basis, diagonal, matrix, derivatives)

        gradient = scaling.mT @ gradient @ scaling
        weighted, sd_indices = 2 * gradient * matrix, np.arange(self.sd_count)
        own, others = slice(self.sd_count), slice(self.sd_count, None)
        curvature = np.empty((len(sds), *[jacobian.shape[1]] * 2))
        curvature[:, own, own] = basis.mT @ weighted @ basis
        sd_gradient = np.vecmat(np.matvec(weighted, diagonal), sd_basis)
        curvature[:, sd_indices, sd_indices] += sd_gradient * (sd_units * widths) ** 2 / radii**3
        mixed = np.matvec(2 * gradient[:, None] * derivatives, diagonal[:, None]) @ basis
        curvature[:, others, own], curvature[:, own, others] = mixed, mixed.mT
        gradient = gradient * diagonal[:, :, None] * diagonal[:, None, :]
        in_angles = self.correlation.compute_angle_curvature(angles, gradient)
        curvature[:, others, others] = in_angles * units[:, :, None] * units[:, None, :]
        return scaling[:, None] @ jacobian @ scaling[:, None].mT, curvature

    def describe_bounds(self, theta: Vector, name: str, labels: Sequence[str]) -> list[str]:
        """Return a phrase for each way in which `theta`, of the term `name`, is on a bound."""
        is_zero = theta[: self.sd_count] == 0
        if is_zero.all():
            return [f"the variance of every effect of {name} is zero"]
        phrases = [f"the variance of {name}.{labels[i]} is zero" for i in self._sd_rows[is_zero]]
        if not self.is_homogeneous and np.count_nonzero(~is_zero) == 1:
            return phrases
        return phrases + self.correlation.describe_boundary(theta[self.sd_count :], name)


class SeriesCovariance(ScaledCorrelation):
    """The covariance of two successive visits, which defines that of a long AR(1) series."""

    def __init__(self) -> None:
        super().__init__("ar1", 2)

    def build_retraction(self, basis: Eigenbasis) -> Retraction:
        """The gradient at Σ = 0 holds only for the point's own ρ, so no other is chosen here."""
        return super().build_retraction(basis._replace(gradient=None))


def _apply_product_rule(basis: Tensor, sds: Matrix, matrix: Tensor, changes: Tensor) -> Tensor:
    """Return the changes in DRD as `sds` move along each column of `basis`, then as R `changes`."""
    half = basis.mT[..., None] * (matrix * sds[..., None, :])[..., None, :, :]
    products = sds[..., None, :, None] * sds[..., None, None, :]
    return np.concatenate([half + half.mT, products * changes], axis=-3)

"""The expected information about the variance parameters of a working model, under REML.

For directions a and b in which V is linear, it is tr(PV̇ₐPV̇ᵦ), with P = V⁻¹ − V⁻¹XΦX'V⁻¹. That is
minus the Hessian of log|V| + log|X'V⁻¹X|. Computed directly it needs all of C⁻¹, which is dense. So
it is taken from differences of the exact gradient, which needs only the selected inverse.
"""

from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Matrix, Tensor
from convlab.covariance.spectral import Diagonal
from convlab.covariance.structure import CovarianceStructure
from convlab.inference.small_sample.linearized_series import (
    LinearizedCovariance,
    constrain_eigenvalues,
)
from convlab.inference.small_sample.working_model import (
    MarginalCovariance,
    WorkingModel,
    append_diagonal_entry,
)
from convlab.models.estimate_batch import EstimateBatch

MIN_INFORMATION = 1e-6
"""Less information along a unit direction, where about 1 is usual, is finite-difference error."""
_MIN_GRADIENT_ERROR, _MAX_GRADIENT_ERROR = 1e-15, 1e-4
"""Bounds on the gradient's relative rounding error, whose cube root is the difference step."""
_PROBE_SHIFT = 1.01
"""A symmetric matrix of unit norm plus this multiple of the identity is positive definite."""


class Information(NamedTuple):
    """The eigendecomposition of the information, with directions in scaled coordinates."""

    eigenvalues: Matrix
    directions: Tensor
    """(B, d, *Ψ.shape)."""


class _TangentSpace(NamedTuple):
    """The changes that one structure allows. Fields that vary have a leading batch axis."""

    directions: Tensor
    """Symmetric matrices, orthonormal under the trace product."""
    roots: Tensor
    """Differences add multiples of FF' for each F of these, which is feasible on the boundary."""
    weights: Matrix
    """Each direction as a combination of the FF'."""


class VarianceCoordinates:
    """Scaled coordinates S for Ψ = BSB', in which a unit is about one standard error.

    The methods use a covariance structure only through its tangent space at the estimate. They are
    therefore invariant to its parametrization, and apply to any structure.

    Attributes
    ----------
    basis
        B, whose columns are along the eigenvectors of the estimated Ψ.
    root
        The diagonal square root of S at the estimate.
    directions : (B, d, *Ψ.shape)
        An orthonormal basis of the changes in S that the structures allow.
    """

    def __init__(self, estimates: EstimateBatch) -> None:
        self.model = model = WorkingModel(estimates)
        evaluation, size = estimates.evaluation, len(model.values)
        axes = evaluation.point.eigenvectors[:, :size, :size]
        sds = evaluation.point.singular_values[:, :size]
        scales = evaluation.natural_scales[:, :size]
        counts, blocks = model.random.pattern.level_counts, model.random.parametrization.blocks
        retractions = (
            evaluation.frame.retractions if evaluation.parametrization.is_constrained else None
        )
        parts = [
            (block.span, _span_tangent_space(block.structure, retractions and retractions[index]))
            for index, block in enumerate(blocks)
        ]
        if model.has_dispersion:
            log_slopes = model.compute_weights(model.dispersion)[1]
            axes, sds = (
                append_diagonal_entry(axes, 1.0),
                np.column_stack([sds, model.dispersion**0.5]),
            )
            scales = np.column_stack([scales, np.average(log_slopes, 1, model.counts) ** -0.5])
            counts = np.append(counts, model.counts.sum())
            parts.append((slice(size, size + 1), _span_tangent_space(Diagonal(1), None)))
        units, identity = (scales / counts**0.25)[:, None], np.eye(len(counts))
        self.basis, self.root = axes * units, identity * sds[:, None] / units

        directions = [identity[:, span] @ part.directions @ identity[span] for span, part in parts]
        self.directions = np.concatenate(
            [np.broadcast_to(each, (len(estimates), *each.shape[-3:])) for each in directions],
            axis=1,
        )
        self._probes = [
            (
                identity[:, span] * counts[span] ** 0.25 @ part.roots,
                part.weights / counts[span.start] ** 0.5,
            )
            for span, part in parts
        ]

    def build_covariance(self, root: Tensor) -> MarginalCovariance:
        """Return V where S = `root` `root`'.

        For a long series, V is linearized at the estimate, as it is for a short one. If that cannot
        be definite, V is that of an AR(1) series. The eigenvalues of its block then do not fall
        below their estimates, as a scoring step can overshoot to ρ = 1, which has no innovations.
        """
        if self.model.random.series and root is not self.root:
            root, origin, axes = root.copy(), self.basis @ self.root, [0, 1]
            units, own = np.linalg.norm(self.basis[:, :2, :2], axis=1), root[:, axes, axes]
            root[:, :2, :2], estimated = 0.0, self.root[:, axes, axes]
            variances = constrain_eigenvalues((units * estimated) ** 2, (units * own) ** 2)
            if variances is not None:
                root[:, axes, axes] = variances**0.5 / units
                return LinearizedCovariance(self.model, self.basis @ root, origin)
            root[:, axes, axes] = np.maximum(own, estimated)
        return MarginalCovariance(self.model, self.basis @ root)

    def compute_information(self, root: Tensor, covariance: MarginalCovariance) -> Information:
        """Return the information where S = `root` `root`', given the `covariance` there."""
        if self.model.random.series:
            basis = self.basis[:, None]
            matrix = covariance.simulate_information(basis @ self.directions @ basis.mT)
        else:
            matrix = self._differentiate_gradient(root, covariance)
        eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.mT) / 2)
        return Information(eigenvalues, np.einsum("bda,bdij->baij", eigenvectors, self.directions))

    def _differentiate_gradient(self, root: Tensor, covariance: MarginalCovariance) -> Tensor:
        """Return the information by differences, which needs V to be linear in Ψ."""

        def compute_gradient(at: MarginalCovariance) -> Matrix:
            gradient = at.compute_determinant_gradient() + at.restriction_gradient
            return compute_components(self.directions, self.basis.mT @ gradient @ self.basis)

        def differentiate_gradient(added: Tensor) -> Matrix:
            near, far = (
                compute_gradient(self.build_covariance(np.concatenate([root, columns], axis=2)))
                for columns in (np.sqrt(multiple * step[:, :, None]) * added for multiple in (1, 2))
            )
            return (3 * gradient - 4 * near + far) / (2 * step)

        error, gradient = covariance.factorization.relative_error, compute_gradient(covariance)
        step = np.cbrt(np.clip(error, _MIN_GRADIENT_ERROR, _MAX_GRADIENT_ERROR))[:, None]
        rows = [
            weights
            @ np.stack([differentiate_gradient(each) for each in np.moveaxis(roots, -3, 0)], axis=1)
            for roots, weights in self._probes
        ]
        return np.concatenate(rows, axis=1)

    def standardize_directions(self, information: Information) -> Tensor:
        """Return directions in Ψ along which the information is the identity.

        A direction without information becomes very long. A contrast whose variance depends on it
        then has no degrees of freedom, and other contrasts are unaffected.
        """
        lengths, basis = (
            np.maximum(information.eigenvalues, MIN_INFORMATION) ** -0.5,
            self.basis[:, None],
        )
        return basis @ (lengths[..., None, None] * information.directions) @ basis.mT


def compute_components(directions: Tensor, matrices: Tensor) -> Matrix:
    """Return the trace product of each member's matrix with each of its `directions`."""
    return np.einsum("bdij,bij->bd", directions, matrices)


def _span_tangent_space(structure: CovarianceStructure, retraction: Any) -> _TangentSpace:
    """Return the tangent space of `retraction`. A structure with free entries needs none."""
    rows, columns, identity = structure.rows, structure.columns, np.eye(structure.size)
    basis = structure.build_entry_directions()
    basis /= np.linalg.norm(basis, axis=(1, 2), keepdims=True)
    if structure.has_free_entries:
        vectors = np.maximum(identity[rows], identity[columns])
        entries = vectors[:, rows] * vectors[:, columns]
        weights = np.linalg.solve(entries.T, basis[:, rows, columns].T).T
        return _TangentSpace(basis, vectors[:, :, None], weights)
    orthonormal = np.linalg.qr(
        np.einsum("eij,bdij->bed", basis, structure.build_tangents(retraction))
    ).Q
    directions = np.tensordot(orthonormal.mT, basis, 1)
    identities = np.broadcast_to(identity, (len(directions), 1, *identity.shape))
    roots = np.linalg.cholesky(
        np.concatenate([directions + _PROBE_SHIFT * identity, identities], 1)
    )
    count = directions.shape[1]
    weights = np.column_stack([np.eye(count), np.full(count, -_PROBE_SHIFT)])
    return _TangentSpace(directions, roots, weights)

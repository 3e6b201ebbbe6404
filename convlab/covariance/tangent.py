"""The parametrization of a Σ whose structure constrains its entries.

An AR(1) term with 29 visits has 435 entries and two parameters. Its coordinates are therefore an
orthogonal basis of the structure's tangent space at the current point, together with the identity
matrix. Adding a multiple of the identity makes any change positive semidefinite, so that finite
differences are feasible on the boundary. Coordinates are still linear in Σ, and the curvature of
the structure enters through the full gradient in Σ, which costs no more than its projection.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import (
    ZERO_SINGULAR_VALUE,
    SpectralEvaluation,
    SpectralParameters,
    StepDerivatives,
    TangentFrame,
)
from convlab.covariance.householder import orthonormalize_rows
from convlab.covariance.parametrization import (
    BOUNDARY_THRESHOLD,
    NEAR_BOUNDARY_THRESHOLD,
    CovarianceBlock,
    SpectralParametrization,
    build_slices,
    select_eigenbasis,
)
from convlab.covariance.scaled_correlation import ScaledCorrelation
from convlab.optimizers.batch import choose_members

_DIRECTION_NORM = 2.0
"""The Frobenius norm of a direction, which is that of a free diagonal entry's."""
_PROBE_SHIFT = 1.01 * _DIRECTION_NORM
"""A direction plus this multiple of the identity is positive definite."""
_PROBE_SCALE = 0.25
"""Gives that sum a largest eigenvalue of about 1, so that `hessian_error` bounds its error."""
_RANDOM_WALK_RHO = 1 - 1e-6
"""A larger ρ counts as 1. Under REML it can approach 1 while the SD grows without limit."""
_RANK_TOLERANCE = 1e-14
"""A singular value below this fraction of its block's largest is the rounding error of a zero."""


class _Spans(NamedTuple):
    """The positions of one block."""

    block: CovarianceBlock
    coordinates: slice
    steps: slice
    correlations: slice


class TangentParametrization(SpectralParametrization):
    """Coordinates along tangents, for `blocks` of which at least one is constrained.

    Points record the `correlations` of each `ScaledCorrelation`, which a singular Σ can leave open.
    """

    is_constrained = True

    def __init__(self, blocks: Sequence[CovarianceBlock]) -> None:
        super().__init__(blocks)
        structures = [block.structure for block in blocks]
        counts = [min(len(each.rows), len(each.lower_bounds) + 1) for each in structures]
        correlations = build_slices([each.correlation_count for each in structures])
        spans = blocks, build_slices(counts), self.parameter_spans, correlations
        self._spans = [_Spans(*each) for each in zip(*spans, strict=True)]
        self._scaled = [
            (index, each, each.block.structure)
            for index, each in enumerate(self._spans)
            if isinstance(each.block.structure, ScaledCorrelation)
        ]
        self.correlation_indices = np.array(
            [
                index
                for _, steps, own in (each[1:] for each in self._spans)
                for index in range(steps.stop - own.stop + own.start, steps.stop)
            ],
            int,
        )
        self.coordinate_level_counts = np.repeat([each.level_count for each in blocks], counts)
        block_rows = np.zeros((len(blocks), self.size))
        for row, block in zip(block_rows, blocks, strict=True):
            row[block.span] = 1.0
        self._coordinate_rows = block_rows.repeat(counts, axis=0)

    def build_point(
        self, factor: Tensor, unconstrained: Matrix, theta: Matrix | None = None
    ) -> SpectralParameters:
        correlations = np.empty((len(factor), len(self.correlation_indices)))
        for _, (block, _, steps, own), structure in self._scaled:
            own_theta = (
                structure.extract_parameters(factor[:, block.span])
                if theta is None
                else theta[:, steps]
            )
            parameters = own_theta[:, structure.sd_count :]
            correlations[:, own] = structure.correlation.clip_parameters(parameters)
        point = super().build_point(factor, unconstrained)
        for _, (block, *_), _ in self._scaled:
            own_values = point.singular_values[:, block.span]
            is_zero = own_values < _RANK_TOLERANCE * own_values.max(axis=1, keepdims=True)
            own_values[is_zero] = ZERO_SINGULAR_VALUE
        return point._replace(correlations=correlations)

    def build_frame(self, evaluation: SpectralEvaluation) -> TangentFrame:
        gradient, correlations = evaluation.scaled_gradient, evaluation.point.correlations
        directions = np.zeros((len(evaluation), len(self._coordinate_rows), self.size, self.size))
        retractions = []
        for block, coordinates, _, own in self._spans:
            structure, span = block.structure, block.span
            basis = select_eigenbasis(evaluation, span)._replace(
                gradient=gradient[:, span, span],
                correlations=None if correlations is None else correlations[:, own],
            )
            retractions.append(retraction := structure.build_retraction(basis))
            if coordinates.stop - coordinates.start == len(structure.rows):
                directions[:, coordinates, span, span] = structure.build_entry_directions()
            else:
                tangents = structure.build_tangents(retraction)
                directions[:, coordinates, span, span] = _orthogonalize(structure, tangents)
        return TangentFrame(tuple(retractions), directions, (directions**2).sum(axis=(2, 3)))

    def apply_step(self, evaluation: SpectralEvaluation, step: Matrix) -> SpectralParameters:
        point = self._move_unconstrained(evaluation, step[:, self.parameter_count :])
        if not (changes_covariance := step[:, : self.parameter_count].any(axis=1)).any():
            return point
        factor, theta = np.zeros(point.eigenvectors.shape), np.zeros(step.shape)
        for (block, _, own, _), retraction in zip(
            self._spans, evaluation.frame.retractions, strict=True
        ):
            structure, span = block.structure, block.span
            if isinstance(structure, ScaledCorrelation):
                theta[:, own] = structure.move_parameters(retraction, step[:, own])
                factor[:, span, span] = structure.build_factor(theta[:, own])
            else:
                factor[:, span, span] = structure.apply_step(retraction, step[:, own])
        moved = self._snap_to_zero(self.build_point(factor, point.unconstrained, theta), evaluation)
        return choose_members(changes_covariance, moved, point)

    def differentiate_step(self, evaluation: SpectralEvaluation) -> StepDerivatives:
        frame, gradient = evaluation.frame, evaluation.scaled_gradient
        jacobian, curvature = self._allocate_step_derivatives(evaluation)
        for (block, coordinates, steps, _), retraction in zip(
            self._spans, frame.retractions, strict=True
        ):
            span = block.span
            changes, curvature[:, steps, steps] = block.structure.differentiate_covariance_step(
                retraction, gradient[:, span, span]
            )
            products = _multiply_entries(frame.directions[:, coordinates, span, span], changes)
            jacobian[:, coordinates, steps] = products / frame.squared_norms[:, coordinates, None]
        return StepDerivatives(jacobian, curvature)

    def perturb_coordinate(
        self, evaluation: SpectralEvaluation, coordinate: Indices, size: Vector
    ) -> SpectralParameters:
        """A direction D of Σ is perturbed by adding a multiple of the positive definite D + cI."""
        count = len(self._coordinate_rows)
        change = np.zeros(evaluation.gradient.shape)
        change[np.arange(len(change)), coordinate] = size
        point = self._move_unconstrained(evaluation, change[:, count:])
        if not (sizes := np.abs(change[:, :count]).sum(axis=1)).any():
            return point
        indices = np.abs(change[:, :count]).argmax(axis=1)
        directions = evaluation.frame.directions[np.arange(len(change)), indices]
        root = np.linalg.cholesky(_PROBE_SCALE * (directions + _PROBE_SHIFT * self._identity))
        scales = evaluation.natural_scales * self._coordinate_rows[indices] * sizes[:, None] ** 0.5
        added = (point.eigenvectors * scales[:, None, :]) @ root
        factor = np.concatenate([point.factor, added], axis=2)
        moved = super().build_point(factor, point.unconstrained)
        return choose_members(sizes > 0, moved._replace(correlations=point.correlations), point)

    def _compute_covariance_displacement(
        self, origin: SpectralEvaluation, target: SpectralEvaluation
    ) -> Matrix:
        scales, frame = origin.natural_scales, origin.frame
        factor = origin.point.eigenvectors.mT @ target.point.factor / scales[:, :, None]
        own = (origin.point.singular_values / scales)[:, None] ** 2 * self._identity
        change = (factor @ factor.mT - own)[:, None]
        return _multiply_entries(frame.directions, change)[:, :, 0] / frame.squared_norms

    def _build_covariance_transport(
        self, source: SpectralEvaluation, target: SpectralEvaluation, scaled_rotation: Tensor
    ) -> Tensor:
        """The part of the gradient that is normal to the source's tangents is lost."""
        rotation, frame = scaled_rotation[:, None], source.frame
        rotated = rotation @ frame.directions @ rotation.mT
        return _multiply_entries(target.frame.directions, rotated) / frame.squared_norms[:, None]

    def _measure_bound_distances(
        self, evaluation: SpectralEvaluation, index: int, structure: ScaledCorrelation
    ) -> tuple[Matrix, Matrix, Matrix]:
        """Return the θ of block `index`, its distances from its nearer bounds, and those bounds."""
        retraction = evaluation.frame.retractions[index]
        theta = np.concatenate([retraction.sds, retraction.parameters], axis=1)
        return theta, *structure.measure_bound_distances(retraction, theta)

    def is_near_boundary(self, evaluation: SpectralEvaluation) -> Mask:
        is_near = super().is_near_boundary(evaluation)
        for index, _, structure in self._scaled:
            distances = self._measure_bound_distances(evaluation, index, structure)[1]
            is_near |= ((distances > 0) & (distances < NEAR_BOUNDARY_THRESHOLD)).any(axis=1)
        return is_near

    def describe_boundary(self, evaluation: SpectralEvaluation) -> list[tuple[str, ...]]:
        descriptions = super().describe_boundary(evaluation)
        for index, (block, *_), structure in reversed(self._scaled):
            theta, distances, bounds = self._measure_bound_distances(evaluation, index, structure)
            is_bound = distances < BOUNDARY_THRESHOLD
            if structure.name == "ar1":
                is_bound[:, -1] |= theta[:, -1] > _RANDOM_WALK_RHO
            for member in np.flatnonzero(is_bound.any(axis=1)):
                own = np.where(is_bound, bounds, theta)[member]
                phrases = structure.describe_bounds(own, block.name, block.labels)
                descriptions[member] = (*phrases, *descriptions[member])
        return descriptions


def build_parametrization(blocks: Sequence[CovarianceBlock]) -> SpectralParametrization:
    """Return the parametrization that suits the structures of `blocks`."""
    is_free = all(block.structure.has_free_entries for block in blocks)
    return (SpectralParametrization if is_free else TangentParametrization)(blocks)


def _multiply_entries(left: Tensor, right: Tensor) -> Tensor:
    """Return the (B, a, b) Frobenius products of matrices (B, a, k, k) and (B, b, k, k)."""
    return left.reshape(*left.shape[:2], -1) @ right.reshape(*right.shape[:2], -1).mT


def _orthogonalize(structure: Any, tangents: Tensor) -> Tensor:
    """Return orthogonal symmetric matrices that span the identity, which is first, and `tangents`.

    Where the tangents are linearly dependent, other matrices of the pattern complete the set.
    """
    rows, columns = structure.rows, structure.columns
    weights = np.where(rows == columns, 1.0, 2**0.5)
    entries = np.empty((len(tangents), tangents.shape[1] + 1, len(rows)))
    entries[:, 0], entries[:, 1:] = rows == columns, tangents[:, :, rows, columns] * weights
    orthonormal = orthonormalize_rows(entries)
    orthonormal[:, 0] = np.abs(orthonormal[:, 0])
    directions = np.zeros((*entries.shape[:2], *tangents.shape[2:]))
    directions[:, :, rows, columns] = _DIRECTION_NORM * orthonormal / weights
    directions[:, :, columns, rows] = directions[:, :, rows, columns]
    return directions

"""The `Parametrization` of a block-diagonal covariance matrix and unconstrained parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import (
    SNAP_THRESHOLD,
    ZERO_SINGULAR_VALUE,
    CovariancePattern,
    SpectralEvaluation,
    SpectralParameters,
    StepDerivatives,
    TangentFrame,
)
from convlab.covariance.structure import CovarianceStructure, Eigenbasis
from convlab.optimizers.batch import choose_members
from convlab.optimizers.objective import Parametrization, QuadraticModel

BOUNDARY_THRESHOLD = 1e-3
"""A singular value below this fraction of its natural scale is reported as zero: it accounts for a
millionth of the variance that the data show along its eigenvector."""
NEAR_BOUNDARY_THRESHOLD = 0.05
"""Below this fraction, an inexact minimum could be on the wrong side of the boundary threshold."""


@dataclass(frozen=True, eq=False)
class CovarianceBlock:
    """One named diagonal block of Σ."""

    structure: CovarianceStructure
    span: slice
    """Its rows and columns in Σ."""
    level_count: float
    describe_rank_deficiency: Callable[[Matrix], list[str]]
    """Returns phrases for a singular block, given a square root of it with full column rank."""
    name: str = ""
    labels: Sequence[str] = ()
    """The names of its term and of its rows, for a structure that describes its own bounds."""


def build_slices(lengths: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


class SpectralParametrization(Parametrization[SpectralEvaluation]):
    """Steps are those of each block's structure in turn, then the unconstrained coordinates.

    Attributes
    ----------
    blocks
        The blocks, in the order of θ. Their spans partition the rows of Σ in any order.
    pattern
        The entries of all blocks, in the order of the coordinates.
    parameter_spans
        Each block's entries of θ, which are also its entries of a step.
    is_constrained
        Whether a structure constrains the entries of Σ; see `tangent`.
    coordinate_level_counts
        For each coordinate of Σ, the level count of its block.
    """

    is_constrained = False
    correlation_indices: Indices = np.empty(0, int)
    """The entries of θ that are a point's `correlations`."""

    def __init__(self, blocks: Sequence[CovarianceBlock]) -> None:
        self.blocks, structures = tuple(blocks), [block.structure for block in blocks]
        self.size = sum(structure.size for structure in structures)
        self._identity, level_counts = np.eye(self.size)[None], np.empty(self.size)
        for block in blocks:
            level_counts[block.span] = block.level_count
        none = np.empty(0, int)  # a model with a residual covariance may have no block
        self.pattern = CovariancePattern(
            np.concatenate([none, *(each.span.start + each.structure.rows for each in blocks)]),
            np.concatenate([none, *(each.span.start + each.structure.columns for each in blocks)]),
            level_counts,
        )
        self.coordinate_level_counts = level_counts[self.pattern.rows]
        self._coordinate_spans = build_slices([len(each.rows) for each in structures])
        self.parameter_spans = build_slices([len(each.lower_bounds) for each in structures])
        self.parameter_count = sum(len(each.lower_bounds) for each in structures)
        self.correlated_spans = [
            block.span
            for block in blocks
            if block.structure.is_correlated and block.structure.size > 1
        ]

    def build_frame(self, evaluation: SpectralEvaluation) -> TangentFrame:
        raise TypeError("The coordinates of an unconstrained Σ are its entries.")

    def build_point(
        self, factor: Tensor, unconstrained: Matrix, theta: Matrix | None = None
    ) -> SpectralParameters:
        """Return the points whose Σ has the diagonal blocks of `factor` `factor`'.

        `theta`, if it is known, supplies the correlations that a singular Σ does not determine.
        """
        singular_values = np.sqrt(np.vecdot(factor, factor))
        eigenvectors = self._identity.repeat(len(factor), axis=0)
        for span in self.correlated_spans:
            decomposition = np.linalg.svd(factor[:, span], full_matrices=False)
            eigenvectors[:, span, span], singular_values[:, span] = decomposition[:2]
        singular_values = np.maximum(singular_values, ZERO_SINGULAR_VALUE)
        return SpectralParameters(eigenvectors, singular_values, unconstrained)

    def build_identity_point(self) -> SpectralParameters:
        """Return Σ = I with no other parameter, as a batch of one."""
        correlations = np.zeros((1, len(self.correlation_indices))) if self.is_constrained else None
        ones, others = np.ones((1, self.size)), np.empty((1, 0))
        return SpectralParameters(self._identity.copy(), ones, others, correlations)

    def project_point(self, factor: Tensor, unconstrained: Matrix) -> SpectralParameters:
        """Return points near a block-diagonal square `factor` that satisfy every structure."""
        projected = np.zeros(factor.shape)
        for block in self.blocks:
            span = block.span
            projected[:, span, span] = block.structure.project(factor[:, span, span])
        return self.build_point(projected, unconstrained)

    def apply_step(self, evaluation: SpectralEvaluation, step: Matrix) -> SpectralParameters:
        point = self._move_unconstrained(evaluation, step[:, self.parameter_count :])
        changes_covariance = step[:, : self.parameter_count].any(axis=1)
        if not changes_covariance.any():
            return point
        factor = np.zeros(point.eigenvectors.shape)
        for block, own in zip(self.blocks, self.parameter_spans, strict=True):
            basis = select_eigenbasis(evaluation, block.span)
            factor[:, block.span, block.span] = block.structure.apply_step(basis, step[:, own])
        moved = self._snap_to_zero(self.build_point(factor, point.unconstrained), evaluation)
        return choose_members(changes_covariance, moved, point)

    def _snap_to_zero(
        self, moved: SpectralParameters, evaluation: SpectralEvaluation
    ) -> SpectralParameters:
        """Set the negligible singular values of `moved` to zero, in place."""
        is_zero = self._find_zero_axes(moved, SNAP_THRESHOLD * evaluation.natural_scales)
        moved.singular_values[is_zero] = ZERO_SINGULAR_VALUE
        return moved

    def _find_zero_axes(self, point: SpectralParameters, thresholds: Matrix) -> Mask:
        """Return which singular values are within `thresholds`, and can be zero in their block."""
        is_zero = point.singular_values <= thresholds
        for block in self.blocks if is_zero.any() else ():
            is_zero[:, block.span] = block.structure.select_zero_axes(is_zero[:, block.span])
        return is_zero

    def _move_unconstrained(
        self, evaluation: SpectralEvaluation, step: Matrix
    ) -> SpectralParameters:
        point = evaluation.point
        if not step.size:
            return point
        change = np.matvec(evaluation.unconstrained_basis.matrix, step)
        return point._replace(unconstrained=point.unconstrained + change)

    def _allocate_step_derivatives(self, evaluation: SpectralEvaluation) -> StepDerivatives:
        count, step_count = len(evaluation), self.parameter_count
        jacobian = np.zeros((count, len(self.coordinate_level_counts), step_count))
        return StepDerivatives(jacobian, np.zeros((count, step_count, step_count)))

    def differentiate_step(self, evaluation: SpectralEvaluation) -> StepDerivatives:
        """Return the derivatives of `apply_step` at a zero step."""
        jacobian, curvature = self._allocate_step_derivatives(evaluation)
        scaled_gradient = evaluation.scaled_gradient
        for block, coordinates, steps in zip(
            self.blocks, self._coordinate_spans, self.parameter_spans, strict=True
        ):
            span = block.span
            jacobian[:, coordinates, steps], curvature[:, steps, steps] = (
                block.structure.differentiate_step(
                    select_eigenbasis(evaluation, span), scaled_gradient[:, span, span]
                )
            )
        return StepDerivatives(jacobian, curvature)

    def pull_back(self, evaluation: SpectralEvaluation, hessian: Tensor) -> QuadraticModel:
        jacobian, curvature = evaluation.step_derivatives
        _, count, step_count = jacobian.shape

        def convert_rows(matrices: Tensor) -> Tensor:
            """The other parameters' steps are their coordinates."""
            converted = jacobian.mT @ matrices[:, :count]
            if count == matrices.shape[1]:
                return converted
            return np.concatenate([converted, matrices[:, count:]], axis=1)

        converted = convert_rows(convert_rows(hessian).mT)
        converted[:, :step_count, :step_count] += curvature
        return QuadraticModel(convert_rows(evaluation.gradient[:, :, None])[:, :, 0], converted)

    def perturb_coordinate(
        self, evaluation: SpectralEvaluation, coordinate: Indices, size: Vector
    ) -> SpectralParameters:
        """An entry (i, j) of Σ is perturbed by adding |size| vv', with v = τ_i e_i ± τ_j e_j.

        Unlike a change of that entry alone, this is feasible at a singular Σ.
        """
        rows, columns, _ = self.pattern
        change = np.zeros(evaluation.gradient.shape)
        change[np.arange(len(change)), coordinate] = size
        point = self._move_unconstrained(evaluation, change[:, len(rows) :])
        members, entries = np.nonzero(change[:, : len(rows)])
        if not len(members):
            return point
        direction, root_size = np.zeros(point.singular_values.shape), np.abs(size[members]) ** 0.5
        direction[members, columns[entries]] = np.copysign(root_size, size[members])
        direction[members, rows[entries]] = root_size
        column = np.matvec(point.eigenvectors, direction * evaluation.natural_scales)
        factor = np.concatenate([point.factor, column[:, :, None]], axis=2)
        moved = self.build_point(factor, point.unconstrained)
        return choose_members(direction.any(axis=1), moved, point)

    def _compute_covariance_displacement(
        self, origin: SpectralEvaluation, target: SpectralEvaluation
    ) -> Matrix:
        rows, columns, _ = self.pattern
        factor = origin.point.eigenvectors.mT @ target.point.factor
        entries = (factor @ factor.mT)[:, rows, columns]
        # A diagonal coordinate x_ii changes its entry by 2τ_i² x_ii.
        diagonal_change = (entries - origin.point.singular_values[:, rows] ** 2) / 2
        return np.where(rows == columns, diagonal_change, entries) / origin.entry_scales

    def compute_displacement(
        self, origin: SpectralEvaluation, target: SpectralEvaluation
    ) -> Matrix:
        entries = self._compute_covariance_displacement(origin, target)
        change = target.point.unconstrained - origin.point.unconstrained
        if not change.size:
            return entries
        others = np.matvec(origin.unconstrained_basis.inverse, change)
        return np.concatenate([entries, others], axis=1)

    def transport_gradient(self, source: SpectralEvaluation, target: SpectralEvaluation) -> Matrix:
        rotation = target.point.eigenvectors.mT @ source.point.eigenvectors
        rotated = rotation @ source.covariance_gradient @ rotation.mT
        return target.scale_gradient(rotated, source.score_terms.unconstrained)

    def _build_covariance_transport(
        self, source: SpectralEvaluation, target: SpectralEvaluation, scaled_rotation: Tensor
    ) -> Tensor:
        """The scaled gradient G becomes MGM', where M is `scaled_rotation`.

        Written out for entry (i, j), entry (k, l) of G has the coefficient M_ik M_jl, plus
        M_il M_jk if it is off the diagonal.
        """
        rows, columns, _ = self.pattern
        by_row, by_column = scaled_rotation[:, rows], scaled_rotation[:, columns]
        entries = by_row[..., rows] * by_column[..., columns]
        return entries + (rows > columns) * by_row[..., columns] * by_column[..., rows]

    def build_transport(self, source: SpectralEvaluation, target: SpectralEvaluation) -> Tensor:
        rotation = target.point.eigenvectors.mT @ source.point.eigenvectors
        scaled = rotation * target.natural_scales[:, :, None] / source.natural_scales[:, None, :]
        entries = self._build_covariance_transport(source, target, scaled)
        (count, dimension), size = source.gradient.shape, entries.shape[1]
        if dimension == size:
            return entries
        transport = np.zeros((count, dimension, dimension))
        transport[:, :size, :size] = entries
        others = source.unconstrained_basis.inverse @ target.unconstrained_basis.matrix
        transport[:, size:, size:] = others.mT
        return transport

    def is_near_boundary(self, evaluation: SpectralEvaluation) -> Mask:
        singular_values = evaluation.point.singular_values
        is_small = singular_values < NEAR_BOUNDARY_THRESHOLD * evaluation.natural_scales
        return (is_small & (singular_values > ZERO_SINGULAR_VALUE)).any(axis=1)

    def describe_boundary(self, evaluation: SpectralEvaluation) -> list[tuple[str, ...]]:
        point, is_on_plateau = evaluation.point, evaluation.is_on_plateau
        is_nonzero = ~self._find_zero_axes(point, BOUNDARY_THRESHOLD * evaluation.natural_scales)
        descriptions: list[tuple[str, ...]] = [()] * len(evaluation)
        for member in np.flatnonzero(~is_nonzero.all(axis=1) | is_on_plateau):
            phrases, root = [], point.eigenvectors[member] * point.singular_values[member]
            for block in self.blocks:
                if not (kept := is_nonzero[member, block.span]).all():
                    factor = root[block.span, block.span][:, kept]
                    phrases += block.describe_rank_deficiency(factor)
            if is_on_plateau[member]:
                phrases.append(evaluation.plateau_description)
            descriptions[member] = tuple(phrases)
        return descriptions


def select_eigenbasis(evaluation: SpectralEvaluation, span: slice) -> Eigenbasis:
    """Return the block `span` of the points of `evaluation`."""
    eigenvectors, singular_values = evaluation.point[:2]
    return Eigenbasis(
        eigenvectors[:, span, span], singular_values[:, span], evaluation.natural_scales[:, span]
    )

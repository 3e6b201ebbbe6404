"""A cache of the evaluations at the cells' vertices and centres, which neighbours share."""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.models.certificate.cells import CellGeometry
from convlab.models.certificate.tangents import (
    ERROR_SAFETY_FACTOR,
    LimitTangentSolver,
    Tangents,
    compute_tangents,
    sum_residual_products,
)
from convlab.models.level_information import estimate_evaluation_cost, estimate_row_pass_cost
from convlab.models.likelihood.gaussian import GaussianEvaluation
from convlab.optimizers.batch import (
    concatenate_batches,
    replace_members,
    select_members,
    split_range,
    take_members,
)

_BOOKKEEPING_SECONDS = 2.5e-5
"""The nominal cost of the cache and the bounds, for each point."""
_LIMIT_ROW_PASS_COUNT = 10
"""A tangent at an infinite variance takes about this many passes over the rows."""
_MAX_BATCH_ROWS = 400_000
"""Limits the memory of a batch of tangents at infinite variances."""


class PointSummaries(NamedTuple):
    """What the bounds need from a batch of points. A value that is not defined is NaN."""

    concave_part: Vector
    """A(Σ), the deviance less ν log r²."""
    block_derivatives: Matrix
    """(B, 2) the derivatives of A along the eigenvectors of the 2×2 block, or 0 without one."""
    derivative_error: Vector
    """The error of `block_derivatives`, relative to the largest value that they could have."""
    tangents: Tangents


def estimate_point_cost(evaluation: GaussianEvaluation) -> float:
    """Return the nominal seconds that the search spends on each finite point."""
    return estimate_evaluation_cost(evaluation.likelihood) + _BOOKKEEPING_SECONDS


def estimate_limit_weight(evaluation: GaussianEvaluation) -> int:
    """Return the number of evaluations as which a tangent at an infinite variance counts."""
    row_cost = _LIMIT_ROW_PASS_COUNT * estimate_row_pass_cost(evaluation.likelihood)
    return 1 + round(row_cost / estimate_point_cost(evaluation))


class PointCache:
    """Evaluates each point once, for the response of `reference`, a batch of one.

    Attributes
    ----------
    evaluation_count
        The evaluations so far, with tangents at infinite variances weighted by their cost.
    lowest
        The lowest evaluation so far, `reference` included.
    """

    def __init__(self, reference: GaussianEvaluation, geometry: CellGeometry) -> None:
        self.likelihood, self.geometry = reference.likelihood, geometry
        self.lowest, self.evaluation_count = reference, 0
        self._response_index = int(reference.response_indices[0])
        self.limit_solver = LimitTangentSolver(self.likelihood, self._response_index)
        self._limit_weight = estimate_limit_weight(reference)
        self._indices: dict[bytes, int] = {}
        self._summaries: list[PointSummaries] = []

    def look_up(self, points: Tensor, max_evaluations: float) -> np.ndarray | None:
        """Return the indices of `points`, (..., d), and evaluate those that are new.

        If `evaluation_count` would exceed `max_evaluations`, evaluate nothing and return None.
        """
        dimension, indices = points.shape[-1], self._indices
        keys = np.ascontiguousarray(points).view(f"V{8 * dimension}").ravel().tolist()
        new_keys = [key for key in dict.fromkeys(keys) if key not in indices]
        new_points = np.frombuffer(b"".join(new_keys)).reshape(-1, dimension)
        is_limit = np.isinf(new_points).any(axis=1)
        count = self.evaluation_count + int(np.where(is_limit, self._limit_weight, 1).sum())
        if count > max_evaluations:
            return None
        self.evaluation_count = count

        order = np.argsort(is_limit, kind="stable").tolist()
        indices.update({new_keys[each]: index for index, each in enumerate(order, len(indices))})
        batch_size = self.likelihood.max_batch_size
        limit_batch_size = min(batch_size, 1 + _MAX_BATCH_ROWS // len(self.likelihood.design.fixed))
        for selected, summarize, size in (
            (new_points[~is_limit], self._summarize_finite, batch_size),
            (new_points[is_limit], self._summarize_limits, limit_batch_size),
        ):
            chunks = split_range(len(selected), size)
            self._summaries += [summarize(selected[chunk]) for chunk in chunks]
        self._summaries = [concatenate_batches(self._summaries)]
        return np.fromiter(map(indices.__getitem__, keys), int).reshape(points.shape[:-1])

    @property
    def summaries(self) -> PointSummaries:
        """The summaries of all points, in the order of their indices."""
        return self._summaries[0]

    def _summarize_finite(self, coordinates: Matrix) -> PointSummaries:
        count, points = len(coordinates), self.geometry.build_parameters(coordinates)
        responses = np.full(count, self._response_index)
        evaluation = self.likelihood.evaluate_responses(points, responses)
        if evaluation.value[index := evaluation.value.argmin()] < self.lowest.value[0]:
            self.lowest = take_members(evaluation, index[None], count)
        if (is_finite := np.isfinite(evaluation.value)).all():
            return self._summarize_evaluation(evaluation)
        undefined = self._build_undefined(count)
        if not is_finite.any():
            return undefined
        defined = self._summarize_evaluation(select_members(evaluation, is_finite))
        return replace_members(undefined, is_finite, defined)

    def _summarize_evaluation(self, evaluation: GaussianEvaluation) -> PointSummaries:
        products, derivatives = sum_residual_products(evaluation), np.zeros((len(evaluation), 2))
        tangents = compute_tangents(evaluation, products)
        if (block := self.geometry.block) is not None:
            trace_term, modes = evaluation.inverse_blocks.trace_term, evaluation.orthonormal_modes
            if self.likelihood.is_restricted:  # as in `score_terms`, without copies of the modes
                all_products = self.likelihood.random.symbolic.sum_level_products(modes, modes)
                trace_term = trace_term - (all_products - products)
            traces = trace_term.diagonal(axis1=1, axis2=2)
            derivatives = traces[:, block] / evaluation.point.singular_values[:, block] ** 2
        error = ERROR_SAFETY_FACTOR * evaluation.gradient_error
        return PointSummaries(evaluation.value - tangents.value, derivatives, error, tangents)

    def _summarize_limits(self, coordinates: Matrix) -> PointSummaries:
        tangents = self.limit_solver.compute_tangents(self.geometry.build_parameters(coordinates))
        return self._build_undefined(len(coordinates))._replace(tangents=tangents)

    def _build_undefined(self, count: int) -> PointSummaries:
        vector = np.full(count, np.nan)
        matrices = np.full((count, self.geometry.size, self.geometry.size), np.nan)
        tangents = Tangents(vector, vector, matrices, matrices, matrices)
        return PointSummaries(vector, np.full((count, 2), np.nan), vector, tangents)

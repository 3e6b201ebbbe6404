"""The lower bound on each cell, steps 2 to 4 of the proof, and the axis along which to split it."""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.models.certificate.cells import CellGeometry, Cells
from convlab.models.certificate.points import PointCache
from convlab.models.certificate.tangents import Tangents

NO_AXIS = -1
"""The split axis of a cell whose bound no split would improve."""
_MAX_COORDINATE = 26.0
"""No unbounded interval is split beyond this, where variance ratio × rows per level is 2e11."""
_MIN_WIDTH = 1e-9
"""In a narrower interval the bound's error is rounding error."""
_TAIL_DOMINANCE = 8.0
"""An unbounded axis is split if the error exceeds this multiple of the bounded axes' estimates,
which can be that much too small in a wide cell."""


class CellBounds(NamedTuple):
    """The result of bounding a batch of cells."""

    cells: Cells
    rounding_error: Vector
    """The amount by which each bound was lowered for rounding."""
    split_axis: Indices


def _take_tangents(tangents: Tangents, indices: np.ndarray) -> Tangents:
    return Tangents(*(array[indices] for array in tangents))


def bound_cells(cells: Cells, indices: np.ndarray, cache: PointCache) -> CellBounds:
    """Bound the deviance in `cells`, given the `indices` in `cache` of their `list_points`."""
    summaries, df, members = cache.summaries, cache.likelihood.df, np.arange(len(indices))
    vertices, tangents = indices[:, :-1], _take_tangents(summaries.tangents, indices[:, -1:])
    covariances = summaries.tangents.origin[vertices]
    concave_parts = summaries.concave_part[vertices]
    convex_parts = tangents.compute_bound(covariances, df)
    tangent_errors = summaries.tangents.value[vertices] - convex_parts
    values = concave_parts + convex_parts
    apex_errors = np.zeros(values.shape)
    if cache.geometry.block is not None:
        is_apex = cache.geometry.vertex_positions[:, -1] == 2
        apex_values = _bound_apexes(cells, vertices[:, is_apex], tangents, cache)
        apex_errors = np.maximum(values[:, is_apex] - apex_values, 0.0).repeat(3, axis=1)
        values[:, is_apex] = apex_values

    values[np.isnan(values)] = -np.inf
    errors = summaries.tangents.value_error[vertices] + tangents.value_error
    bounds = np.where(np.isfinite(values), values - errors, -np.inf)
    lowest = bounds.argmin(axis=1)
    vertex = members, lowest
    edge_errors = _estimate_edge_errors(vertices, lowest, cache)
    vertex_tangents = _take_tangents(summaries.tangents, vertices[vertex])
    tail_axes = _choose_tail_axes(cells, vertex_tangents, cache.geometry)
    axes = _choose_split_axes(
        cells, edge_errors, tangent_errors[vertex], apex_errors[vertex], tail_axes, cache.geometry
    )
    bounded = cells._replace(bound=np.maximum(cells.bound, bounds[vertex]))
    return CellBounds(bounded, np.nan_to_num(errors[vertex]), axes)


def _bound_apexes(
    cells: Cells, midpoints: np.ndarray, tangents: Tangents, cache: PointCache
) -> Matrix:
    """Return a lower bound on A − ν log ℓ at the apex over each of the arcs' `midpoints`."""
    geometry, summaries, block = cache.geometry, cache.summaries, cache.geometry.block
    assert block is not None
    variances = geometry.compute_variances(geometry.list_points(cells)[:, 2:-1:3])
    start, stop = cells.lower[:, -1:], cells.upper[:, -1:]
    half_width = (stop - start) / 2
    delta = variances[..., -1] * np.sin(half_width) ** 2 / np.cos(2 * half_width)
    max_information = cache.limit_solver.max_information[block.start]
    mu = max_information / (1 + variances[..., -2] * max_information)
    level_count = cache.likelihood.parametrization.pattern.level_counts[block.start]
    increase = bound_apex_increase(delta, mu, summaries.block_derivatives[midpoints])
    increase -= 2 * delta * mu * level_count * summaries.derivative_error[midpoints]

    cos, sin = np.cos(start + stop), np.sin(start + stop)
    reflection = np.stack([cos, sin, sin, -cos], axis=-1).reshape(-1, 1, 2, 2)
    apexes = summaries.tangents.origin[midpoints]
    apexes[..., block, block] += delta[..., None, None] * reflection
    convex_parts = tangents.compute_bound(apexes, cache.likelihood.df)
    return np.fmax(summaries.concave_part[midpoints] + increase + convex_parts, -np.inf)


def bound_apex_increase(delta: np.ndarray, mu: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """Return step 4's lower bound on A(apex) − A(M). `derivatives` ends in the axis (t_v, t_w)."""
    radius, along, across = delta * mu, derivatives[..., 0], derivatives[..., 1]
    remainder = radius * (along + across) / (2 * (1 - radius))
    return np.where(radius < 1, delta * (along - across - remainder), -np.inf)


def _estimate_edge_errors(vertices: np.ndarray, lowest: Indices, cache: PointCache) -> Matrix:
    """Estimate the tangent's error along each axis, from the edges at each cell's `lowest` vertex.

    For a quadratic, the error at the centre is an eighth of the sum of the errors that each end's
    tangent has at the other end.
    """
    summaries = cache.summaries
    members = np.arange(len(vertices))[:, None]
    positions = cache.geometry.edge_ends[:, lowest]
    ends = _take_tangents(summaries.tangents, vertices[members, positions])
    errors = ends.value[::-1] - ends.compute_bound(ends.origin[::-1], cache.likelihood.df)
    return np.abs(errors.sum(axis=0)) / 8


def _choose_split_axes(
    cells: Cells,
    edge_errors: Matrix,
    tangent_error: Vector,
    apex_error: Vector,
    tail_axis: Indices,
    geometry: CellGeometry,
) -> Indices:
    """Return the axis that causes most of the error at each lowest vertex, or `NO_AXIS`."""
    scores = np.where(geometry.find_unbounded_axes(cells), 0.0, edge_errors)
    explained_error = np.maximum(_TAIL_DOMINANCE * scores.sum(axis=1), apex_error)
    is_tail_dominant = np.isinf(cells.upper).any(axis=1) & ~(tangent_error < explained_error)
    scores[:, -1] += apex_error
    scores[cells.upper - cells.lower < _MIN_WIDTH] = 0.0
    bounded_axis = np.where(scores.max(axis=1) > 0, scores.argmax(axis=1), NO_AXIS)
    return np.where(is_tail_dominant, tail_axis, bounded_axis)


def _choose_tail_axes(cells: Cells, tangents: Tangents, geometry: CellGeometry) -> Indices:
    """Return the unbounded axis along which r² falls fastest at `tangents`, or `NO_AXIS`."""
    size, coefficients = geometry.size, geometry.coefficients
    lower = cells.lower[:, :size]
    is_splittable = np.isinf(cells.upper[:, :size]) & (lower < _MAX_COORDINATE)
    rates = np.vecdot(tangents.slope, tangents.origin)[:, coefficients]
    rates += tangents.slope[:, coefficients, coefficients] / geometry.rows_per_level
    if geometry.block is not None:
        # c and ρ share the block's rate. If both are unbounded, the lower one is split.
        rates[:, -2:] = rates[:, -2:].sum(axis=1, keepdims=True)
        is_splittable[:, -2] &= ~(is_splittable[:, -1] & (lower[:, -1] < lower[:, -2]))
    axes = np.where(is_splittable, rates, -1.0).argmax(axis=1)
    return np.where(is_splittable.any(axis=1), axes, NO_AXIS)

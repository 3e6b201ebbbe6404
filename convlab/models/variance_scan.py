"""A grid search for the other local minima of a deviance, along its variances.

A level with information m contributes log(σ² + 1/m) + e²/(σ² + 1/m) to the deviance, where e is its
least-squares effect. Each such term has one minimum in σ², and so has their sum if no m exceeds
twice another. With more unequal levels, the large and the small ones can each have their own.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.models.level_information import estimate_evaluation_cost, extract_level_information
from convlab.models.likelihood.gaussian import GaussianEvaluation
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.one_way import approximate_deviance, compute_axis_information
from convlab.optimizers.batch import split_range, take_members

_MAX_BALANCED_RATIO = 2.0
"""A design counts as balanced if the information of its levels differs by at most this ratio."""
_GRID_RATIOS = 1.6, 2.5, 4.0
"""The ratio between successive variances in a grid of one, two and three dimensions."""
_MIN_SCALED_VARIANCE, _MAX_SCALED_VARIANCE = 0.2, 20.0
"""A grid starts where the largest level barely resolves its effect, and ends where all do."""
_MIN_INFORMATION = 0.03
"""Levels with less than this fraction of an average row's information do not extend the grid."""
_MAX_UNCONDITIONAL_SECONDS = 0.01
"""The nominal cost up to which a grid is evaluated without consulting the approximate deviance."""
_MAX_AFFORDABLE_SECONDS = 0.2
"""The nominal cost up to which a grid is evaluated merely because a variance is weakly known."""
_DISTANT_RATIO, _MIN_SAFE_RISE = 4.0, 30.0
"""A variance is well known if changing it by this ratio raises the deviance by this much."""
_MAX_ROTATION_GAIN = 5.0
"""The farthest grid point within this deviance of the minimum is a start for a correlated block."""
_MAX_APPROXIMATION_ERROR = 10.0
"""The allowance for the working model's error in the difference between two deviances."""
_MAX_START_COUNT = 4
"""A flat deviance has many grid minima, which are rounding error."""
_MAX_GRID_POINTS = 200_000
"""Bounds the memory of the grids of the members that are scanned together."""


class ScaleStarts(NamedTuple):
    """Starting points along the eigenvectors of the members of a batch of minima."""

    members: Indices
    """The member to which each start belongs."""
    singular_values: Matrix


def find_scan_starts(minimum: GaussianEvaluation) -> Iterator[ScaleStarts]:
    """Yield the other local minima of a grid through each member of `minimum`.

    The grid varies the variances along the eigenvectors of Σ, and includes zero. It is omitted for
    balanced designs. Unless it is cheap, it is used only if an approximate deviance along some
    eigenvector is ambiguous. If it is expensive, it is reduced to the lines along those.
    """
    likelihood, variances = minimum.likelihood, minimum.point.singular_values**2
    information = compute_axis_information(minimum, extract_level_information(likelihood))
    (count, size), ranges = variances.shape, _compute_ranges(information)
    is_unbalanced = (ranges[..., 1] > _MAX_BALANCED_RATIO * ranges[..., 0]).any(axis=1)
    if not is_unbalanced.any():
        return

    cost, grid_cost = estimate_evaluation_cost(likelihood), np.full(count, np.inf)
    if size <= len(_GRID_RATIOS):
        grid_axes = _build_axes(ranges, variances, _GRID_RATIOS[size - 1])
        grid_cost = cost * np.isfinite(grid_axes).sum(axis=2).prod(axis=1)
    uses_grid = is_unbalanced & (grid_cost <= _MAX_UNCONDITIONAL_SECONDS)
    is_ambiguous = np.zeros((count, size), bool)
    if (is_expensive := is_unbalanced & ~uses_grid).any():
        lines, lengths = _build_lines(ranges, variances, _GRID_RATIOS[0])
        is_ambiguous = _find_ambiguous_axes(
            minimum, information, lines, lengths, cost * lengths <= _MAX_AFFORDABLE_SECONDS
        )
        is_ambiguous &= is_expensive[:, None]
        uses_grid |= is_ambiguous.any(axis=1) & (grid_cost <= _MAX_AFFORDABLE_SECONDS)
    if uses_grid.any():
        yield from _scan_grids(minimum, uses_grid, list(grid_axes.swapaxes(0, 1)))
    is_ambiguous &= ~uses_grid[:, None]
    for axis in np.flatnonzero(is_ambiguous.any(axis=0)):
        axes = list(variances.T[:, :, None])
        axes[axis] = _build_axes(ranges, variances)[:, axis]
        yield from _scan_grids(minimum, is_ambiguous[:, axis], axes)


def find_working_model_starts(minimum: LaplaceEvaluation) -> Iterator[ScaleStarts]:
    """Yield the points near which a generalized model's deviance may have other minima.

    Along each eigenvector of Σ, the deviance is approximated by that of a one-way layout with the
    working weights at the modes. That needs no evaluation of the likelihood.
    """
    likelihood, current = minimum.likelihood, minimum.point.singular_values
    blocks = likelihood.random.symbolic.extract_level_blocks(minimum.modes.cross_products)
    information = compute_axis_information(minimum, blocks)
    ranges = _compute_ranges(information)
    is_unbalanced = (ranges[..., 1] > _MAX_BALANCED_RATIO * ranges[..., 0]) & (ranges[..., 0] >= 0)
    if not is_unbalanced.any():
        return
    variances = current[:, : len(information)] ** 2
    lines, modes = _build_axes(ranges, variances), minimum.modes.iterate.spherical_effects
    deviances = np.add(*approximate_deviance(minimum, modes, information, lines))
    lines, variances = lines[:, :, None], variances[:, :, None, None]
    deviances = np.where(np.isinf(lines), np.inf, deviances)
    own = np.where(lines == variances, deviances, 0.0).sum(axis=3, keepdims=True)
    is_start = find_local_minima(deviances.reshape(-1, lines.shape[-1])).reshape(deviances.shape)
    is_start &= (deviances < own + _MAX_APPROXIMATION_ERROR) & is_unbalanced[:, :, None, None]
    # A minimum counts if a ridge separates it from the current variance, or if it is both distant
    # and much lower. The approximation displaces the current minimum a little.
    above = np.maximum.accumulate(np.where(lines >= variances, deviances, -np.inf), axis=3)
    below = np.where(lines <= variances, deviances, -np.inf)[..., ::-1]
    peaks = np.maximum(above, np.maximum.accumulate(below, axis=3)[..., ::-1])
    is_lower = _is_distant(lines, variances) & (deviances < own - _MAX_APPROXIMATION_ERROR)
    is_start &= (peaks > np.maximum(deviances, own)) | is_lower
    members, axes, indices = np.nonzero(is_start.any(axis=2))
    starts = current[members]
    starts[np.arange(len(starts)), axes] = lines[members, axes, 0, indices] ** 0.5
    yield ScaleStarts(members, starts)


def _build_lines(ranges: Tensor, variances: Matrix, ratio: float) -> tuple[Tensor, Indices]:
    """Return zero and a geometric sequence with this `ratio` for each of `variances`, as rows.

    `ranges` holds the smallest and the largest information of each one's levels. The second result
    is the number of entries of each row that its variance needs.
    """
    smallest = np.maximum(ranges[..., 0], _MIN_INFORMATION)
    has_information = ranges[..., 1] > 0
    starts = _MIN_SCALED_VARIANCE / np.where(has_information, ranges[..., 1], _MIN_SCALED_VARIANCE)
    stops = np.maximum(_MAX_SCALED_VARIANCE / smallest, ratio * variances)
    lengths = np.ceil(np.log(stops / starts) / math.log(ratio)).clip(0).astype(int) + 2
    lines = starts[..., None] * ratio ** np.arange(-1.0, lengths.max() - 1)
    lines[..., 0] = ZERO_SINGULAR_VALUE**2
    return lines, lengths * has_information


def _build_axes(ranges: Tensor, variances: Matrix, ratio: float = _GRID_RATIOS[0]) -> Tensor:
    """Return the needed entries of `_build_lines` with `variances` among them, padded with inf."""
    (lines, lengths), own = _build_lines(ranges, variances, ratio), variances[..., None]
    is_needed = (np.arange(lines.shape[-1]) < lengths[..., None]) & (lines != own)
    return np.sort(np.concatenate([np.where(is_needed, lines, np.inf), own], axis=-1))


def _compute_ranges(information: list[Matrix]) -> Tensor:
    """Return the (B, k, 2) smallest and largest information of the levels."""
    return np.array([(each.min(axis=1), each.max(axis=1)) for each in information]).transpose(
        2, 0, 1
    )


def _is_distant(lines: Tensor, variances: Tensor) -> Mask:
    return (lines * _DISTANT_RATIO < variances) | (lines > _DISTANT_RATIO * variances)


def _scan_grids(
    minimum: GaussianEvaluation, mask: Mask, axes: list[Matrix]
) -> Iterator[ScaleStarts]:
    """Yield the other local minima on the product of `axes`, for the members in `mask`."""
    selected = np.flatnonzero(mask)
    axes = [axis[:, : np.isfinite(axis[mask]).sum(axis=1).max()] for axis in axes]
    point_count = math.prod(axis.shape[1] for axis in axes)
    for chunk in split_range(len(selected), max(_MAX_GRID_POINTS // point_count, 1)):
        members = selected[chunk]
        owners, starts = _find_grid_minima(minimum, members, [axis[members] for axis in axes])
        yield ScaleStarts(members[owners], starts)


def _find_grid_minima(
    minimum: GaussianEvaluation, members: Indices, axes: list[Matrix]
) -> ScaleStarts:
    """Return the lowest other local minima on the product of `axes`, which have a row a member."""
    likelihood, shape = minimum.likelihood, [axis.shape[1] for axis in axes]
    indices = np.indices(shape).reshape(len(shape), -1)
    grid = np.sqrt(
        np.stack([axis[:, own] for axis, own in zip(axes, indices, strict=True)], axis=2)
    )
    values = np.full(grid.shape[:2], np.inf)
    rows, columns = np.nonzero(np.isfinite(grid).all(axis=2))
    for chunk in split_range(len(rows), likelihood.max_batch_size):
        owners, entries = members[rows[chunk]], (rows[chunk], columns[chunk])
        eigenvectors, _, unconstrained, _ = take_members(minimum.point, owners, len(minimum))
        points = SpectralParameters(eigenvectors, grid[entries], unconstrained)
        values[entries] = likelihood.evaluate_responses(
            points, minimum.response_indices[owners]
        ).value
    is_known = (np.abs(grid / minimum.point.singular_values[members, None] - 1) < 1e-5).all(axis=2)
    is_start = find_local_minima(values.reshape(-1, *shape)).reshape(values.shape)
    if likelihood.parametrization.correlated_spans:
        # The grid does not rotate Σ, so a minimum with other eigenvectors shows as a low region.
        distances = np.abs(indices[:, None] - indices[:, is_known.argmax(axis=1), None]).sum(axis=0)
        distances *= values < minimum.value[members, None] + _MAX_ROTATION_GAIN
        is_start[np.arange(len(members)), distances.argmax(axis=1)] |= distances.max(axis=1) > 1
    values[~is_start | is_known] = np.inf
    lowest = np.argsort(values, axis=1)[:, :_MAX_START_COUNT]
    owners, ranks = np.nonzero(np.isfinite(np.take_along_axis(values, lowest, axis=1)))
    return ScaleStarts(owners, grid[owners, lowest[owners, ranks]])


def find_local_minima(values: np.ndarray) -> Mask:
    """Return the finite entries of a batch of grids that no neighbour, even diagonal, is below."""
    lowest = values.copy()
    for axis in range(1, values.ndim):
        view = lowest.swapaxes(0, axis)
        pair_minima = np.minimum(view[:-1], view[1:])
        view[:-1] = pair_minima
        np.minimum(view[1:], pair_minima, out=view[1:])
    return (values == lowest) & np.isfinite(values)


def _find_ambiguous_axes(
    minimum: GaussianEvaluation,
    information: list[Matrix],
    lines: Tensor,
    lengths: Indices,
    is_strict: Mask,
) -> Mask:
    """Return the (B, k) eigenvectors along which the deviance may have a distant minimum.

    It may if its approximation on `lines` has several minima or, where `is_strict`, rises little.
    A member uses as many entries of `lines` as the largest of its `lengths`.
    """
    modes, variances = minimum.orthonormal_modes[:, -1], minimum.point.singular_values**2
    log_determinant, changes = approximate_deviance(minimum, modes, information, lines)
    with np.errstate(divide="ignore", invalid="ignore"):
        deviances = log_determinant + minimum.likelihood.df * np.log(1 + changes)
    is_padding = np.arange(lines.shape[-1]) >= lengths.max(axis=1)[:, None, None, None]
    is_ambiguous = ~(np.isfinite(deviances) | is_padding).all(axis=(2, 3))
    deviances = np.where(is_padding, np.inf, deviances)
    minimum_counts = find_local_minima(deviances.reshape(-1, lines.shape[-1])).sum(axis=1)
    is_ambiguous |= (minimum_counts.reshape(deviances.shape[:3]) > 1).any(axis=2)
    is_low = (deviances < deviances.min(axis=3, keepdims=True) + _MIN_SAFE_RISE).any(axis=2)
    is_weak = (is_low & _is_distant(lines, variances[..., None])).any(axis=2)
    return is_ambiguous | (is_strict & is_weak)
